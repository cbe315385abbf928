"""Works out which channels must share a range.

Each channel of each quantized tensor has a number, which follows it through the layers that only move elements.
Tensors that such layers join form a *family*, with one scale and one zero point. Within that scale each channel may
still have a range of its own, folded into the weights before and after it. Where a layer could not undo such a
difference, channels are *tied*: the terms of a sum channel by channel, the inputs of a Softmax all together.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from netkiln.compress.int8.prepare import has_weights
from netkiln.compress.int8.units import Unit, is_real, quantized_values
from netkiln.model import Model
from netkiln.model.graph import Array, constant_of, shape_of
from netkiln.passes.evaluate import Evaluator
from netkiln.passes.integer.arithmetic import BINARY, reduced_axes
from netkiln.passes.integer.epilogue import strip_clips
from netkiln.passes.integer.filters import channel_axis
from netkiln.passes.integer.movers import COMPARING, moved_inputs
from netkiln.tasks.conventions import task_of

# More than this is a flattened map, whose elements are too rarely seen to have ranges of their own.
_MOST_CHANNELS = 8192
_WITHIN_CHANNELS = {*COMPARING, "MaxUnpool", "Pad", "Resize"} - {"Max", "Min"}


class _Sets:
    """Disjoint sets of numbers."""

    def __init__(self, size: int) -> None:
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

    def join_across(self, numbers: Array, axis: int | None) -> Array:
        """Joins the elements that share a position along `axis`, and returns one of each."""
        kept = () if axis is None else (axis % max(1, numbers.ndim),)
        first = numbers[tuple(slice(None if index in kept else 1) for index in range(numbers.ndim))]
        self.join(numbers, first)
        return np.asarray(first)


@dataclass(frozen=True, eq=False)
class Source:
    """A quantized tensor that is computed, and not merely moved."""

    value: ir.Value
    # None for an input of the graph.
    unit: Unit | None
    # None where the whole tensor counts as one channel.
    axis: int | None
    numbers: Array

    def rows(self, array: Array) -> Array:
        """An array of this tensor as [channel][position]."""
        return (array if self.axis is None else np.moveaxis(array, self.axis, 0)).reshape(len(self.numbers), -1)


@dataclass(eq=False)
class Family:
    sources: list[Source] = field(default_factory=list)
    values: list[ir.Value] = field(default_factory=list)

    @property
    def numbers(self) -> Array:
        return np.concatenate([source.numbers for source in self.sources])


@dataclass(frozen=True)
class Channels:
    sources: list[Source]
    families: list[Family]
    # For each quantized tensor, the numbers of its channels, shaped to broadcast to it.
    numbers: dict[ir.Value, Array]
    # For each number, the one that stands for all that are tied to it.
    ties: Array
    # The same for all whose ranges bear on each other's, through ties or families.
    clusters: Array


def gives_class_scores(model: Model) -> bool:
    return task_of(model) in ("classify", "segment")


def gate_of(unit: Unit) -> ir.Value | None:
    """The factor of a Mul that is read in true units, so that the other's ranges pass on to the product."""
    if unit.kind != "arithmetic" or unit.head.op_type != "Mul":
        return None
    return min(reversed(unit.inputs), key=lambda value: math.prod(shape_of(value)))


def find_channels(model: Model, units: Sequence[Unit], own_tables: Collection[Unit] = ()) -> Channels:
    """Of the tables that could serve all channels alike, only `own_tables` get a row for each."""
    sources = _sources(units)
    count = sum(len(source.numbers) for source in sources)
    ties, families = _Sets(count), _Sets(count)
    numbers: dict[ir.Value, Array] = {}
    for source in sources:
        rank = len(shape_of(source.value))
        numbers[source.value] = source.numbers.reshape([-1 if axis == source.axis else 1 for axis in range(rank)])
        families.join_all(source.numbers)
        if source.unit is None:  # Pixels reach the integers through one scale.
            ties.join_all(source.numbers)
    evaluate = Evaluator()
    for unit in units:
        if unit.kind == "mover":
            families.join_all(*(numbers[value] for value in moved_inputs(unit.head)))
            _move(unit.head, numbers, ties, evaluate)
        else:
            _tie(unit, numbers, ties, unit in own_tables)
    for value in model.graph.outputs:
        if value in numbers:
            ties.join_across(numbers[value], _widest_axis(ties.roots()[numbers[value]]))
    if gives_class_scores(model) and model.graph.outputs[0] in numbers:
        # A class that calibration never showed needs as much room as any other.
        for source in sources:
            if (given_out := np.intersect1d(source.numbers, numbers[model.graph.outputs[0]])).size:
                ties.join_all(given_out)
    _tie_clipped(sources, ties)

    found: dict[int, Family] = {}
    for source in sources:
        found.setdefault(families.roots()[source.numbers[0]], Family()).sources.append(source)
    for value, array in numbers.items():
        found[families.roots()[array.flat[0]]].values.append(value)
    families.join(np.arange(count), ties.roots())
    return Channels(sources, list(found.values()), numbers, ties.roots(), families.roots())


def _sources(units: Sequence[Unit]) -> list[Source]:
    makers = {value: unit for unit in units for value in unit.outputs}
    sources, count = [], 0
    for value in quantized_values(units):
        unit, shape = makers.get(value), shape_of(value)
        if unit and unit.kind == "mover":
            continue
        axis = (channel_axis(unit.head) if unit and has_weights(unit.head) else 1) % max(1, len(shape))
        has_channels = len(shape) > 1 and shape[axis] <= _MOST_CHANNELS
        size = shape[axis] if has_channels else 1
        sources.append(Source(value, unit, axis if has_channels else None, np.arange(count, count + size)))
        count += size
    return sources


def compact(array: Array) -> Array:
    """The array with length 1 along each axis where it does not vary."""
    for axis in range(array.ndim):
        first = array.take([0], axis)
        array = first if (array == first).all() else array
    return array


def _widest_axis(numbers: Array) -> int | None:
    """The one axis along which a tensor can keep the most ranges apart."""
    numbers = compact(numbers)
    flat = (np.moveaxis(numbers, axis, 0).reshape(numbers.shape[axis], -1) for axis in range(numbers.ndim))
    counts = [len(np.unique(rows.min(axis=1))) / len(np.unique(rows[0])) for rows in flat]
    return int(np.argmax(counts)) if counts else None


def _move(node: ir.Node, numbers: dict[ir.Value, Array], ties: _Sets, evaluate: Evaluator) -> None:
    moved, shape = moved_inputs(node), shape_of(node.outputs[0])
    if node.op_type in ("Max", "Min"):
        for value in moved[1:]:
            ties.join(numbers[moved[0]], numbers[value])
        results = [np.maximum.reduce(np.broadcast_arrays(*(numbers[value] for value in moved)))]
    elif node.op_type in _WITHIN_CHANNELS:
        given = shape_of(moved[0])
        crops = node.op_type == "Pad" and bool((np.asarray(constant_of(node.inputs[1])) < 0).any())
        keeps = len(shape) == len(given) > 1 and shape[1] == given[1] and not crops
        kept = ties.join_across(numbers[moved[0]], 1 if keeps else None)
        results = [kept if keeps else kept.reshape([1] * len(shape))]
    else:
        arrays = [
            np.broadcast_to(numbers[value], shape_of(value)).astype(np.float32)
            if value in moved
            else constant_of(value)
            for value in node.inputs
        ]
        results = evaluate(node, arrays)
    for value, array in zip(node.outputs, results, strict=False):
        if value.name and is_real(value):
            numbers[value] = compact(array).astype(np.int64)


def has_rows(unit: Unit) -> bool:
    """Whether a table differs by channel, whatever the ranges."""
    constants = (constant_of(value) for node in unit.nodes for value in node.inputs)
    return any(array is not None and np.ptp(array) > 0 for array in constants)


def _tie(unit: Unit, numbers: dict[ir.Value, Array], ties: _Sets, own_table: bool) -> None:
    node, gate = unit.head, gate_of(unit)
    inputs = [numbers[value] for value in unit.inputs if value in numbers and value is not gate]
    outputs = [numbers[value] for value in unit.outputs if value in numbers]
    if gate is not None:
        ties.join_all(numbers[gate])
    if unit.kind == "product":
        ties.join_across(inputs[0], channel_axis(node))
    elif unit.kind == "float":
        for array in inputs:
            ties.join_across(array, _widest_axis(array))
    elif unit.kind == "table" and (own_table or has_rows(unit)):
        ties.join_across(inputs[0], 1 if inputs[0].ndim > 1 else None)
    elif unit.kind != "arithmetic":
        for array in (*inputs, *outputs):
            ties.join_all(array)
    elif node.op_type in BINARY:
        for array in inputs:
            ties.join(outputs[0], array)
    elif _keeps_channels(node):
        ties.join(ties.join_across(inputs[0], 1).ravel(), outputs[0].ravel())
    else:
        ties.join_all(*inputs, *outputs)


def _keeps_channels(node: ir.Node) -> bool:
    """Whether an average or a resize mixes only the positions within each channel."""
    if node.op_type.startswith("Reduce") and min(reduced_axes(node)) < 2:
        return False
    return len(shape_of(node.inputs[0])) > 2 and shape_of(node.inputs[0])[1] == shape_of(node.outputs[0])[1]


def clipping_of(source: Source) -> tuple[float, float]:
    """The bounds of the Relu and Clip layers that are fused into a source's unit."""
    if source.unit is None or source.unit.kind not in ("product", "arithmetic"):
        return -math.inf, math.inf
    tail = strip_clips(source.value)
    return tail.low, tail.high


def _tie_clipped(sources: Sequence[Source], ties: _Sets) -> None:
    """A Clip has the same bounds for every channel. But in ReLU6 the end of a channel's range can stand for the 6."""
    while True:
        roots = ties.roots().copy()
        members = np.bincount(roots)
        for source in sources:
            low, high = clipping_of(source)
            is_free = bool((members[roots[source.numbers]] == 1).all())
            if low not in (0, -math.inf) or (high != math.inf and not (is_free and low == 0 < high)):
                ties.join_all(source.numbers)
        if np.array_equal(roots, ties.roots()):
            return
