"""How each kind of layer is made to read a Transpose's input instead of its output."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from netkiln.formats.tensorflow.exchange import UNNAMED
from netkiln.model.graph import Array, attribute, computed_inputs, constant_of, input_of, set_attributes, shape_of
from netkiln.ops import ELEMENTWISE, infer_shapes
from netkiln.passes.editor import Editor

# A Transpose's `perm`: axis i of the source's layout is axis order[i] as stored.
Order = tuple[int, ...]


def order_of(value: ir.Value | None) -> Order | None:
    node = value.producer() if value is not None else None
    if node is None or node.op_type != "Transpose":
        return None
    return tuple(attribute(node, "perm") or reversed(range(len(shape_of(value)))))


def inverse(order: Sequence[int]) -> Order:
    return tuple(np.argsort(order).tolist())


class Sinker(Editor):
    def __init__(self, graph: ir.Graph) -> None:
        super().__init__(graph)
        self.before_convolutions: set[ir.Node] = set()
        for node in reversed(graph):
            if any(
                later.op_type.startswith("Conv") or later in self.before_convolutions for later in node.successors()
            ):
                self.before_convolutions.add(node)

    def sink(self, node: ir.Node) -> None:
        if node.op_type == "Transpose":
            self._merge(node)
            return
        if node.op_type not in _RULES or (order := self._order_to_work_in(node)) is None:
            return
        if (result := _RULES[node.op_type](self, node, order)) is None:
            return
        infer_shapes(node)
        for output in node.outputs if result != tuple(sorted(result)) else ():
            restore = self.node("Transpose", [None], f"{UNNAMED}{node.name}", perm=result)
            self.graph.insert_after(node, restore)
            output.replace_all_uses_with(restore.outputs[0], replace_graph_outputs=True)
            restore.replace_input_with(0, output)
            infer_shapes(restore)

    def before(
        self, reader: ir.Node, op_type: str, operands: Sequence[ir.Value | Array], **attributes: Any
    ) -> ir.Value:
        name = f"{UNNAMED}{reader.name}"
        inputs = [self.constant(name, item) if isinstance(item, np.ndarray) else item for item in operands]
        self.graph.insert_before(reader, node := self.node(op_type, inputs, name, **attributes))
        infer_shapes(node)
        return node.outputs[0]

    def read_stored(self, node: ir.Node, order: Order, index: int = 0) -> None:
        """Makes an operand arrive in the layout that `order` would transpose to the present one."""
        value = node.inputs[index]
        assert value is not None
        if missing := len(order) - len(shape_of(value)):
            value = self.before(node, "Unsqueeze", [value, np.arange(missing)])
        wanted = inverse(order)
        if (own := order_of(value)) and (leader := value.producer()) and leader.inputs[0] is not None:
            value, wanted = leader.inputs[0], tuple(own[axis] for axis in wanted)
        is_as_wanted = wanted == tuple(sorted(wanted))
        node.replace_input_with(index, value if is_as_wanted else self.before(node, "Transpose", [value], perm=wanted))

    def _order_to_work_in(self, node: ir.Node) -> Order | None:
        shape = shape_of(node.outputs[0])
        computed = computed_inputs(node)
        if node.op_type in _BROADCASTING or node.op_type == "Concat":
            # The largest operand decides, so that only small ones are transposed to match.
            full = [value for value in computed if len(shape_of(value)) == len(shape)]
            largest = max(full, key=lambda value: (math.prod(shape_of(value)), bool(order_of(value))), default=None)
            return order_of(largest) if node.op_type != "Concat" else next(filter(None, map(order_of, full)), None)
        if computed != [node.inputs[0]]:
            return None
        # A map that is given an axis for channels can as well get it in the place where a convolution wants it.
        gains_channels = node.op_type == "Unsqueeze" and shape == (*shape_of(computed[0]), 1) and len(shape) == 4
        return order_of(computed[0]) or ((0, 1, 2) if gains_channels and node in self.before_convolutions else None)

    def _merge(self, node: ir.Node) -> None:
        source, order = node.inputs[0], order_of(node.outputs[0])
        if source is None or order is None:
            return
        if (first := order_of(source)) and (leader := source.producer()):
            source, order = leader.inputs[0], tuple(first[axis] for axis in order)
            node.replace_input_with(0, source)
            set_attributes(node, perm=order)
        if source is not None and order == tuple(sorted(order)):
            self.bypass(node, source)


def _broadcasting(sinker: Sinker, node: ir.Node, order: Order) -> Order:
    for index, value in enumerate(node.inputs):
        if value is not None and (math.prod(shape_of(value)) > 1 or order_of(value)):
            sinker.read_stored(node, order, index)
    return order


def _along_axis(sinker: Sinker, node: ir.Node, order: Order) -> Order:
    default = {"Split": 0, "QuantizeLinear": 1, "DequantizeLinear": 1}.get(node.op_type, -1)
    if not node.op_type.endswith("Linear") or shape_of(node.inputs[1]):
        set_attributes(node, axis=order[attribute(node, "axis", default)])
    for index in range(len(node.inputs) if node.op_type == "Concat" else 1):
        sinker.read_stored(node, order, index)
    return order


def _without(order: Order, axes: Sequence[int]) -> Order:
    """The order that is left once these stored axes are gone."""
    return inverse(inverse([axis for axis in order if axis not in axes]))


def _picking(sinker: Sinker, node: ir.Node, order: Order) -> Order | None:
    rank = len(shape_of(node.outputs[0]))
    if rank > len(order):
        return None
    axis = order[attribute(node, "axis", 0)]
    set_attributes(node, axis=axis)
    sinker.read_stored(node, order)
    return order if rank == len(order) else _without(order, [axis])


def _reducing(sinker: Sinker, node: ir.Node, order: Order) -> Order | None:
    given = constant_of(input_of(node, 1))
    if given is None or not given.size:
        return None
    axes = sorted(order[axis] for axis in given)
    sinker.set_input(node, 1, "axes", np.array(axes, np.int64))
    sinker.read_stored(node, order)
    return order if len(shape_of(node.outputs[0])) == len(order) else _without(order, axes)


def _with_axes(sinker: Sinker, node: ir.Node, order: Order) -> Order:
    """Slice and Pad both have their axes as a fourth input."""
    bounds, axes = constant_of(node.inputs[1]), constant_of(input_of(node, 3))
    assert bounds is not None
    if node.op_type == "Pad" and axes is None:
        sinker.set_input(node, 1, "pads", bounds.reshape(2, -1)[:, inverse(order)].ravel())
    else:
        listed = range(len(bounds)) if axes is None else axes
        sinker.set_input(node, 3, "axes", np.array([order[axis] for axis in listed], bounds.dtype))
    sinker.read_stored(node, order)
    return order


def _tile(sinker: Sinker, node: ir.Node, order: Order) -> Order:
    sinker.set_input(node, 1, "repeats", np.take(np.asarray(constant_of(node.inputs[1])), inverse(order)))
    sinker.read_stored(node, order)
    return order


def _layout_with(fixed: Sequence[int], rank: int) -> list[int]:
    """All axes in a stored order that keeps `fixed` in theirs: channels first, if that does."""
    channels_first = [0, rank - 1, *range(1, rank - 1)]
    if rank > 2 and [axis for axis in channels_first if axis in fixed] == list(fixed):
        return channels_first
    return [*(axis for axis in range(rank) if axis not in fixed), *fixed]


def _unsqueeze(sinker: Sinker, node: ir.Node, order: Order) -> Order:
    rank = len(shape_of(node.outputs[0]))
    added = [axis % rank for axis in np.asarray(constant_of(node.inputs[1])).tolist()]
    kept = [axis for axis in range(rank) if axis not in added]
    result = inverse(_layout_with([kept[axis] for axis in inverse(order)], rank))
    sinker.set_input(node, 1, "axes", np.array(sorted(result[axis] for axis in added), np.int64))
    sinker.read_stored(node, order)
    return result


def _reshape(sinker: Sinker, node: ir.Node, order: Order) -> Order | None:
    """Axes that are split or merged move together. It is worth it only if a convolution is still to come."""
    before, after = shape_of(node.inputs[0]), shape_of(node.outputs[0])
    groups = sorted(_groups(before, after), key=lambda group: min(order[axis] for axis in group[0]))
    if len(groups) < 2 or node not in sinker.before_convolutions:
        return None
    read, written = ([axis for group in groups for axis in group[side]] for side in (0, 1))
    in_place = read == sorted(read, key=order.__getitem__)
    sinker.read_stored(node, order if in_place else inverse(_layout_with(read, len(before))))
    layout = _layout_with(written, len(after))
    sinker.set_input(node, 1, "shape", np.array([after[axis] for axis in layout], np.int64))
    return inverse(layout)


def _groups(before: Sequence[int], after: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements before and after a reshape, less those of extent 1."""
    ends = sorted(set(np.cumprod(before).tolist()) & set(np.cumprod(after).tolist()) - {1})

    def run(shape: Sequence[int], start: int, end: int) -> list[int]:
        return [axis for axis, count in enumerate(np.cumprod(shape)) if start < count <= end and shape[axis] > 1]

    return [(run(before, start, end), run(after, start, end)) for start, end in zip([1, *ends], ends, strict=False)]


_BROADCASTING = ELEMENTWISE | {"Cast", "Identity"}
_REDUCTIONS = ("Mean", "Sum", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp")
_RULES: dict[str, Callable[[Sinker, ir.Node, Order], Order | None]] = {
    **dict.fromkeys(_BROADCASTING, _broadcasting),
    **dict.fromkeys(("Concat", "Split", "Softmax", "LogSoftmax", "QuantizeLinear", "DequantizeLinear"), _along_axis),
    **dict.fromkeys(("ArgMax", "ArgMin", "Gather"), _picking),
    **dict.fromkeys(("Squeeze", *(f"Reduce{kind}" for kind in _REDUCTIONS)), _reducing),
    **dict.fromkeys(("Slice", "Pad"), _with_axes),
    "Tile": _tile,
    "Unsqueeze": _unsqueeze,
    "Reshape": _reshape,
}
