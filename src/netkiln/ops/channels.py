"""Which channels of which tensors and weights must change together.

Each channel gets a number where it is made, which follows it through the layers that only move values. Numbers are
joined where channels meet, as the terms of a sum do. A gain, a new order or a removal then applies to all of a set.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from netkiln.model.graph import Array, attribute, constant_of, input_of, lengths_of, shape_of
from netkiln.ops import OPERATORS, operator_of, stored_form
from netkiln.ops.axes import padded
from netkiln.ops.evaluate import Evaluator
from netkiln.ops.weights import channel_axis, outputs_first


class DisjointSets:
    """Sets of the numbers from 0. The least of each set stands for it."""

    def __init__(self, size: int = 0) -> None:
        self._parents = np.arange(size)

    def roots(self) -> Array:
        while (self._parents[self._parents] != self._parents).any():
            self._parents = self._parents[self._parents]
        return self._parents

    def join(self, first: Array, second: Array) -> None:
        """Joins the elements of two arrays that broadcast together, pair by pair."""
        first, second = (array.ravel() for array in np.broadcast_arrays(first, second))
        while (apart := (roots := self.roots())[first] != roots[second]).any():
            first, second = roots[first[apart]], roots[second[apart]]
            self._parents[np.maximum(first, second)] = np.minimum(first, second)

    def join_all(self, *arrays: Array) -> None:
        for array in arrays:
            self.join(array, arrays[0].flat[0])

    def join_across(self, numbers: Array, *axes: int) -> Array:
        """Joins the elements that share their position along `axes`, and returns one of each."""
        kept = [axis % max(1, numbers.ndim) for axis in axes]
        first = numbers[tuple(slice(None if index in kept else 1) for index in range(numbers.ndim))]
        self.join(numbers, first)
        return np.asarray(first)


@dataclass(frozen=True)
class WeightAxis:
    """An axis of a node's input, and the channel that each position along it belongs to."""

    node: ir.Node
    index: int
    axis: int
    numbers: Array


class Coupling(DisjointSets):
    def __init__(self) -> None:
        super().__init__()
        # For each tensor, the numbers of its channels, shaped to broadcast to it.
        self.numbers: dict[ir.Value, Array] = {}
        self.weights: list[WeightAxis] = []
        # The channels whose count and order a node cannot do without.
        self.fixed: list[tuple[ir.Node, Array]] = []
        self._evaluate = Evaluator()

    def start(self, value: ir.Value, axis: int | None) -> Array:
        """Numbers the channels along an axis. With none, the whole tensor counts as one channel."""
        shape = lengths_of(value)
        lengths = [n or 1 if axis is not None and at == axis % len(shape) else 1 for at, n in enumerate(shape)]
        new = len(self._parents) + np.arange(np.prod(lengths, dtype=int))
        self._parents, self.numbers[value] = np.append(self._parents, new), new.reshape(lengths)
        return new

    def passed_on(self, node: ir.Node, sources: Sequence[ir.Value]) -> list[Array]:
        """The numbers that the outputs get from `sources`. Joins the channels that meet on the way."""
        operator, numbers, shape = operator_of(node), self.numbers[sources[0]], shape_of(node.outputs[0])
        if operator.channels == "moved":
            whole = {value: np.broadcast_to(self.numbers[value], shape_of(value)).astype("f4") for value in sources}
            arrays = [whole[value] if value in whole else constant_of(value) for value in node.inputs]
            return [compact(array).astype(np.int64) for array in self._evaluate(node, arrays)]
        if operator.channels == "kept":
            mixed = operator.axes(node)
            numbers = self.join_across(numbers, *(axis for axis in range(numbers.ndim) if axis not in mixed))
            return [numbers if numbers.ndim == len(shape) else numbers.squeeze(tuple(mixed))] * len(node.outputs)
        for value in sources[1:]:
            self.join(numbers, self.numbers[value])
            numbers = np.maximum(numbers, self.numbers[value])
        return [compact(np.array(numbers, ndmin=len(shape)))] * len(node.outputs)

    def follow(self, node: ir.Node) -> None:
        """Carries the numbers through a node, and notes the weights that belong to them.

        Channels that are `filtered` end at weights that make new ones, unless the layer has groups. `moved` ones go
        where their values go. `kept` ones pass along the axes that the node leaves alone. Operands meet by `broadcast`,
        or `per channel` where constants lie along axis 1.
        """
        rule = OPERATORS[node.op_type].channels if node.op_type in OPERATORS else "fixed"
        sources = [value for value in node.inputs if value in self.numbers]
        first_only = sources == [node.inputs[0]]
        has_filters = rule == "filtered" and len(shape_of(node.inputs[1])) > 1 and not attribute(node, "transA")
        if has_filters and first_only:
            self._filter(node)
        elif rule in ("broadcast", "per channel") and sources:
            self._meet(node, sources, per_channel=rule == "per channel")
        elif node.op_type == "Pad" and first_only and (axis := self._padded_axis(node)) is not None:
            before, own = padded(node)[axis][0], self.along(sources[0], axis)
            self.join(self.start(node.outputs[0], axis)[before : before + len(own)], own)
        elif first_only and rule == "kept" and operator_of(node).kind == "quantization":
            self.numbers[node.outputs[0]] = self.numbers[sources[0]]
            self.fixed += [(node, self.numbers[sources[0]])] * len(operator_of(node).axes(node))
        elif rule == "kept" and node.inputs[0] in sources:
            if any(self.numbers[sources[0]].shape[axis] > 1 for axis in operator_of(node).axes(node)):
                self._restart(node, None)
            else:
                self.numbers.update(zip(node.outputs, self.passed_on(node, sources[:1]), strict=True))
                # The indices of an unpooling put each channel where it was pooled from.
                if operator_of(node).kind == "pooling" and sources[1:] == [input_of(node, 1)]:
                    self.join(self.along(sources[0], 1), self.along(sources[1], 1))
        elif rule == "moved" and (len(sources) == len(node.inputs) if node.op_type == "Concat" else first_only):
            self.numbers.update(zip(node.outputs, self.passed_on(node, sources), strict=True))
        else:
            self._restart(node, channel_axis(node))
            self.fixed += [(node, self.numbers[value]) for value in (*sources, *node.outputs) if value.name]

    def _padded_axis(self, node: ir.Node) -> int | None:
        """That of the channels, if a Pad adds constant ones."""
        assert node.inputs[0] is not None
        axes, sides = varying_axes(self.numbers[node.inputs[0]]), padded(node)
        adds = (
            len(axes) == 1 and min(sides.get(axes[0], [-1])) >= 0 and attribute(node, "mode", "constant") == "constant"
        )
        return axes[0] if adds else None

    def _restart(self, node: ir.Node, axis: int | None) -> None:
        for value in node.outputs:
            if value.name:
                self.start(value, axis if shape_of(value) else None)

    def along(self, value: ir.Value | None, axis: int) -> Array:
        """One number for each position along an axis. Joins those that share a position."""
        assert value is not None
        return np.broadcast_to(self.join_across(self.numbers[value], axis).ravel(), shape_of(value)[axis])

    def _filter(self, node: ir.Node) -> None:
        axis, groups = channel_axis(node), attribute(node, "group", 1)
        read, made = self.along(node.inputs[0], axis), self.start(node.outputs[0], axis)
        if groups > 1:
            # A group of filters and the channels that it reads stand or fall together.
            for side in (read, made):
                self.join(side.reshape(groups, -1), made.reshape(groups, -1)[:, :1])
            self.weights.append(WeightAxis(node, 1, 0, made if outputs_first(node) else read))
        else:
            sides = (0, 1) if outputs_first(node) else (-1, -2) if axis < 0 else (1, 0)
            self.weights += [WeightAxis(node, 1, sides[0], made), WeightAxis(node, 1, sides[1], read)]
        if (bias := input_of(node, 2)) is not None and shape_of(bias)[-1:] == made.shape:
            self.weights.append(WeightAxis(node, 2, -1, made))

    def _meet(self, node: ir.Node, sources: list[ir.Value], *, per_channel: bool) -> None:
        # One map that serves all channels, such as a sum over them, is coupled to none.
        widest = max((self.numbers[value] for value in sources), key=np.size)
        varied = [axis - widest.ndim for axis, length in enumerate(widest.shape) if length > 1]
        met = [value for value in sources if not varied or any(_spans(value, axis) for axis in varied)]
        self.numbers.update(zip(node.outputs, self.passed_on(node, met), strict=True))
        for index, value in enumerate(node.inputs):
            if value is None or value in sources:
                continue
            if per_channel:
                self.weights.append(WeightAxis(node, index, 0, self.along(node.outputs[0], 1)))
            for axis in () if per_channel else varied:
                if _spans(value, axis):
                    self.weights.append(WeightAxis(node, index, axis, self.along(node.outputs[0], axis)))


def couple(graph: ir.Graph) -> Coupling:
    coupling = Coupling()
    for value in graph.inputs:
        coupling.start(value, 1 if len(shape_of(value)) > 1 else None)
    for node in graph:
        if stored_form(node.outputs[0]) is None:
            coupling.follow(node)
    return coupling


def _spans(value: ir.Value, axis: int) -> bool:
    """Whether an operand is longer than 1 along an axis, which is counted from the end."""
    return -axis <= len(shape_of(value)) and shape_of(value)[axis] > 1


def compact(array: Array) -> Array:
    """The array with length 1 along each axis where it does not vary."""
    for axis in range(array.ndim):
        first = array.take([0], axis)
        array = first if (array == first).all() else array
    return array


def varying_axes(array: Array) -> list[int]:
    return [axis for axis, length in enumerate(compact(array).shape) if length > 1]


def line_along(numbers: Array, axis: int) -> Array:
    """Along an axis, at the first position of the others."""
    return np.asarray(np.moveaxis(numbers, axis, -1).reshape(-1, numbers.shape[axis])[0])
