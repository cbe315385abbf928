"""Takes some channels of a graph, in any order and perhaps more than once, and fits every layer to their new count."""

from collections.abc import Callable
from itertools import accumulate
from operator import mul

import numpy as np
import onnx_ir as ir

from netkiln.model.graph import Array, attribute, constant_of, input_of, set_attributes, shape_of
from netkiln.ops import infer_shapes
from netkiln.ops.channels import Coupling
from netkiln.ops.shapes import ShapeError
from netkiln.passes.editor import Editor, remove_dead, replace_constant

# From the roots of the channels along an axis, the positions that the axis is to hold.
Pick = Callable[[Array], Array]


def take_channels(graph: ir.Graph, coupling: Coupling, pick: Pick) -> None:
    """Changes the graph in place. Raises ShapeError where a layer cannot follow, and the graph is then of no use.

    Channels must stay within the parts that a Split or a Slice takes.
    """
    roots, editor = coupling.roots(), Editor(graph)

    def changes(numbers: Array) -> bool:
        return not np.array_equal(pick(roots[numbers.ravel()]), np.arange(numbers.size))

    for node, needed in coupling.fixed:
        if changes(needed):
            raise ShapeError(node, "its weights are computed, or it needs these very channels")
    for weight in (weight for weight in coupling.weights if changes(weight.numbers)):
        if (array := constant_of(weight.node.inputs[weight.index])) is None:
            raise ShapeError(weight.node, "its weights are quantized or computed")
        replace_constant(graph, weight.node, weight.index, array.take(pick(roots[weight.numbers]), weight.axis))

    before = {value: shape_of(value) for value in coupling.numbers}
    for node in graph:
        source = node.inputs[0] if node.inputs else None
        if source in before and (axes := np.flatnonzero(np.not_equal(before[source], shape_of(source)))).size:
            axis = int(axes[0])
            line = np.broadcast_to(_line(coupling.numbers[source], axis), before[source][axis])
            edges = np.cumsum([0, *np.bincount(pick(roots[line]), minlength=len(line))])
            if refit := _REFITS.get(node.op_type):
                refit(editor, node, axis, edges)
        infer_shapes(node)
    remove_dead(graph)


def _line(numbers: Array, axis: int) -> Array:
    """Along an axis, at the first position of the others."""
    return np.asarray(np.moveaxis(numbers, axis, -1).reshape(-1, numbers.shape[axis])[0])


# Each function below is given the axis of the node's first input that has changed, and where each old edge between two
# positions on it now lies. The node's outputs still have their old shapes.


def _depthwise(editor: Editor, node: ir.Node, axis: int, edges: Array) -> None:
    if attribute(node, "group", 1) > 1:
        set_attributes(node, group=int(edges[-1]))


def _reshape(editor: Editor, node: ir.Node, axis: int, edges: Array) -> None:
    """The channels lie in the last axis of the output that holds any part of them."""
    old, stated = shape_of(node.outputs[0]), np.array(constant_of(node.inputs[1]))
    start = int(np.prod(shape_of(node.inputs[0])[:axis]))
    end, spans = start * (len(edges) - 1), enumerate(zip(accumulate(old, mul, initial=1), old, strict=False))
    holders = [place for place, (first, n) in spans if (first < end and first * n > start) or first == first * n == end]
    holders = [place for place in holders if old[place] > 1 or start == end]
    if not holders or old[holders[-1]] * edges[-1] % (len(edges) - 1):
        raise ShapeError(node, "it spreads the channels over several axes")
    if stated[holders[-1]] > 0:
        stated[holders[-1]] = old[holders[-1]] * edges[-1] // (len(edges) - 1)
        editor.set_input(node, 1, "shape", stated)


def _resize(editor: Editor, node: ir.Node, axis: int, edges: Array) -> None:
    if (sizes := constant_of(input_of(node, 3))) is not None:
        axes = np.array(attribute(node, "axes") or range(len(sizes))) % len(shape_of(node.inputs[0]))
        editor.set_input(node, 3, "sizes", np.where(axes == axis, edges[-1], sizes))


def _split(editor: Editor, node: ir.Node, axis: int, edges: Array) -> None:
    if attribute(node, "axis", 0) % len(shape_of(node.inputs[0])) == axis:
        cuts = np.cumsum([0, *(shape_of(value)[axis] for value in node.outputs)])
        set_attributes(node, num_outputs=None)
        editor.set_input(node, 1, "split", np.diff(edges[cuts]))


def _slice(editor: Editor, node: ir.Node, axis: int, edges: Array) -> None:
    starts, ends, axes, steps = (constant_of(input_of(node, index)) for index in range(1, 5))
    assert starts is not None and ends is not None
    own = (np.arange(len(starts)) if axes is None else axes) % len(shape_of(node.inputs[0])) == axis
    if steps is not None and (steps[own] != 1).any():
        raise ShapeError(node, "it takes channels at a stride")
    count = len(edges) - 1
    for index, role, bounds in ((1, "starts", starts), (2, "ends", ends)) if own.any() else ():
        moved = edges[np.where(bounds < 0, bounds + count, bounds).clip(0, count)]
        editor.set_input(node, index, role, np.where(own, moved, bounds).astype(bounds.dtype))


_REFITS: dict[str, Callable[[Editor, ir.Node, int, Array], None]] = {
    "Conv": _depthwise,
    "ConvTranspose": _depthwise,
    "Reshape": _reshape,
    "Resize": _resize,
    "Slice": _slice,
    "Split": _split,
}
