"""Takes some channels of a graph, in any order and perhaps more than once, and fits every layer to their new count."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from operator import mul

import numpy as np
import onnx_ir as ir

from netkiln.model.graph import Array, attribute, constant_of, input_of, set_attributes, shape_of
from netkiln.ops import VIEWS, infer_shapes, operator_of
from netkiln.ops.axes import padded
from netkiln.ops.channels import Coupling, line_along, varying_axes
from netkiln.ops.shapes import ShapeError
from netkiln.passes.editor import Editor, remove_dead, replace_constant, resize_to
from netkiln.passes.idioms.assignments import ASSIGNED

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
        if node.op_type == "Pad" and node.outputs[0] in before:
            _pad(editor, node, roots[coupling.numbers[node.outputs[0]]], pick)
        if source in before and (axes := np.flatnonzero(np.not_equal(before[source], shape_of(source)))).size:
            axis = int(axes[0])
            line = np.broadcast_to(line_along(coupling.numbers[source], axis), before[source][axis])
            edges = np.cumsum([0, *np.bincount(pick(roots[line]), minlength=len(line))])
            if reason := obstacle(node, axis):
                raise ShapeError(node, reason)
            if refit := _REFITS.get(node.op_type):
                refit(editor, node, _Change(axis, edges, roots[coupling.numbers[node.outputs[0]]]))
        infer_shapes(node)
    remove_dead(graph)


def obstacle(node: ir.Node, axis: int) -> str | None:
    """Why a layer that only moves values cannot follow a new length of this axis of its input, if it cannot."""
    operator = operator_of(node)
    if operator.channels != "moved" or axis not in operator.axes(node):
        return None
    steps = constant_of(input_of(node, 4)) if node.op_type == "Slice" else None
    if steps is not None and (steps[_sliced(node, axis)] != 1).any():
        return "it takes channels at a stride"
    follows = node.op_type in (*_REFITS, *VIEWS, "Concat", "SpaceToDepth", "Tile")
    return None if follows else "it takes channels by their positions"


def _pad(editor: Editor, node: ir.Node, roots: Array, pick: Pick) -> None:
    """The channels that a Pad adds may change where its input's do not."""
    sides = padded(node)
    for axis in sides.keys() & varying_axes(roots):
        taken, (ahead, behind) = pick(line_along(roots, axis)), sides[axis]
        sides[axis] = int((taken < ahead).sum()), int((taken >= roots.shape[axis] - behind).sum())
    if sides != padded(node):
        node.resize_inputs(min(len(node.inputs), 3))
        editor.set_input(node, 1, "pads", np.array([sides.get(at, (0, 0)) for at in range(roots.ndim)]).T.ravel())


@dataclass(frozen=True)
class _Change:
    """Of a node's first input. The node's outputs still have their old shapes."""

    axis: int
    # Where each old edge between two positions on the axis now lies.
    edges: Array
    # The roots of the first output's channels.
    passed_on: Array

    @property
    def length(self) -> int:
        return int(self.edges[-1])


def _groups(editor: Editor, node: ir.Node, change: _Change) -> None:
    if (groups := attribute(node, "group", 1)) > 1:
        set_attributes(node, group=groups * change.length // (len(change.edges) - 1))


def _reshape(editor: Editor, node: ir.Node, change: _Change) -> None:
    """Where they vary along several axes of the output, the channels lie in the last that holds any part of them."""
    old, stated, count = shape_of(node.outputs[0]), np.array(constant_of(node.inputs[1])), len(change.edges) - 1
    if len(holders := varying_axes(change.passed_on)) != 1:
        start = int(np.prod(shape_of(node.inputs[0])[: change.axis]))
        end, spans = start * count, enumerate(zip(accumulate(old, mul, initial=1), old, strict=False))
        holders = [at for at, (first, n) in spans if (first < end and first * n > start) or first == first * n == end]
        holders = [at for at in holders if old[at] > 1 or start == end]
    if not holders or old[holders[-1]] * change.length % count:
        raise ShapeError(node, "it spreads the channels over several axes")
    if stated[holders[-1]] > 0:
        stated[holders[-1]] = old[holders[-1]] * change.length // count
        editor.set_input(node, 1, "shape", stated)


def _expand(editor: Editor, node: ir.Node, change: _Change) -> None:
    stated, axis = np.array(constant_of(node.inputs[1])), change.axis - len(shape_of(node.inputs[0]))
    if -axis <= len(stated):
        stated[axis] = 1
        editor.set_input(node, 1, "shape", stated)


def _resize(editor: Editor, node: ir.Node, change: _Change) -> None:
    resize_to(editor, node, change.axis, change.length)


def _unpool(editor: Editor, node: ir.Node, change: _Change) -> None:
    if (shape := constant_of(input_of(node, 2))) is not None:
        editor.set_input(node, 2, "shape", np.where(np.arange(len(shape)) == change.axis, change.length, shape))


def _split(editor: Editor, node: ir.Node, change: _Change) -> None:
    if attribute(node, "axis", 0) % len(shape_of(node.inputs[0])) == change.axis:
        cuts = np.cumsum([0, *(shape_of(value)[change.axis] for value in node.outputs)])
        set_attributes(node, num_outputs=None)
        editor.set_input(node, 1, "split", np.diff(change.edges[cuts]))


def _slice(editor: Editor, node: ir.Node, change: _Change) -> None:
    own, count = _sliced(node, change.axis), len(change.edges) - 1
    for index, role in ((1, "starts"), (2, "ends")) if own.any() else ():
        bounds = np.asarray(constant_of(node.inputs[index]))
        moved = change.edges[np.where(bounds < 0, bounds + count, bounds).clip(0, count)]
        editor.set_input(node, index, role, np.where(own, moved, bounds).astype(bounds.dtype))
        # The bounds have followed, and channels do not change with the input's size.
        node.metadata_props.pop(ASSIGNED, None)


def _sliced(node: ir.Node, axis: int) -> Array:
    """Which of a Slice's bounds are for this axis."""
    axes = constant_of(input_of(node, 3))
    axes = np.arange(shape_of(node.inputs[1])[0]) if axes is None else axes
    return np.asarray(axes % len(shape_of(node.inputs[0])) == axis)


_REFITS: dict[str, Callable[[Editor, ir.Node, _Change], None]] = {
    "Conv": _groups,
    "ConvTranspose": _groups,
    "Expand": _expand,
    "MaxUnpool": _unpool,
    "Reshape": _reshape,
    "Resize": _resize,
    "Slice": _slice,
    "Split": _split,
}
