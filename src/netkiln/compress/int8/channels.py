"""Works out which channels must share a range.

Quantized tensors are numbered by a `Coupling`. Those that are joined by layers which only move elements form a
*family*, with one scale and one zero point. Within that scale each channel may still have a range of its own, folded
into the weights before and after it. Where a layer could not undo such a difference, channels are *tied*: the terms of
a sum channel by channel, the inputs of a Softmax all together.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from netkiln.compress.int8.units import Unit, gate_of, has_weights, inner_values, is_norm, is_real, quantized_values
from netkiln.model import Model
from netkiln.model.graph import Array, constant_of, shape_of, sole_consumer
from netkiln.ops import ARITHMETIC
from netkiln.ops.channels import Coupling, DisjointSets, compact
from netkiln.ops.weights import channel_axis
from netkiln.passes.integer.attention import COLUMN_AXES, find_attention
from netkiln.passes.integer.epilogues import strip_clips
from netkiln.passes.integer.movers import moved_inputs
from netkiln.tasks import task_type

# More than this is a flattened map, whose elements are too rarely seen to have ranges of their own.
_MOST_CHANNELS = 8192
# The error that shared rows may add, over that with a row for each channel everywhere.
_ALLOWED = 0.25


@dataclass(frozen=True, eq=False)
class ComputedTensor:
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
    sources: list[ComputedTensor] = field(default_factory=list)
    values: list[ir.Value] = field(default_factory=list)

    @property
    def numbers(self) -> Array:
        return np.concatenate([source.numbers for source in self.sources])


@dataclass(frozen=True)
class Channels:
    sources: list[ComputedTensor]
    families: list[Family]
    # For each quantized tensor, the numbers of its channels, shaped to broadcast to it.
    numbers: dict[ir.Value, Array]
    # For each number, the one that stands for all that are tied to it.
    ties: Array
    # The same for all whose ranges bear on each other's, through ties or families.
    clusters: Array


def free_gates(units: Sequence[Unit]) -> dict[ir.Value, Unit]:
    """The gates that a table gives one value for each channel, as in squeeze-and-excite, each with its Mul.

    A row for each channel costs such a table nothing, and turns the ranges before the gate into any after it.
    """
    tabulated, found = {unit.outputs[0] for unit in units if unit.kind == "table" and len(unit.outputs) == 1}, {}
    for unit in units:
        if (gate := gate_of(unit)) is None or gate not in tabulated or sole_consumer(gate) is not unit.head:
            continue
        shape, output = shape_of(unit.outputs[0]), unit.outputs[0]
        is_map = len(shape) > 2 and math.prod(shape[2:]) > 1 and _axis_of(output, unit) == 1 == _axis_of(gate, None)
        if is_map and shape_of(gate) == (1, shape[1], *[1] * (len(shape) - 2)):
            found[gate] = unit
    return found


def find_channels(
    model: Model, units: Sequence[Unit], own_tables: Collection[Unit] = (), untied: Collection[Unit] = ()
) -> Channels:
    """Of the tables that could serve all channels alike, only `own_tables` get a row for each.

    `untied` tables ask nothing of their channels, as if they were computed in float.
    """
    ties = Coupling()
    sources, numbers = _sources(units, ties), ties.numbers
    count = len(ties.roots())
    families = DisjointSets(count)
    for source in sources:
        families.join_all(source.numbers)
        if source.unit is None:  # Pixels reach the integers through one scale.
            ties.join_all(source.numbers)
    gates = free_gates(units)
    for unit in units:
        if unit in gates.values():
            for value in unit.inputs:
                ties.join_across(numbers[value], 1)
        elif unit.kind == "mover":
            families.join_all(*(numbers[value] for value in moved_inputs(unit.head)))
            passed = zip(unit.head.outputs, ties.passed_on(unit.head, moved_inputs(unit.head)), strict=False)
            numbers.update((value, array) for value, array in passed if value.name and is_real(value))
        elif unit not in untied:
            _tie(unit, ties, unit in own_tables or unit.outputs[0] in gates)
    for value in model.graph.outputs:
        if value in numbers:
            ties.join_across(numbers[value], *_widest_axis(ties.roots()[numbers[value]]))
    if task_type(model).gives_class_scores and model.graph.outputs[0] in numbers:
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


def _sources(units: Sequence[Unit], coupling: Coupling) -> list[ComputedTensor]:
    makers = {value: unit for unit in units for value in unit.outputs}
    sources = []
    for value in quantized_values(units):
        if not (unit := makers.get(value)) or unit.kind != "mover":
            sources.append(computed_tensor(value, unit, coupling))
    return sources


def computed_tensor(value: ir.Value, unit: Unit | None, coupling: Coupling) -> ComputedTensor:
    axis = _axis_of(value, unit)
    return ComputedTensor(value, unit, axis, coupling.start(value, axis))


def _axis_of(value: ir.Value, unit: Unit | None) -> int | None:
    """A tensor's channels are those of the layer that gives it, or else of the weights that read it."""
    shape, maker = shape_of(value), [unit.head] if unit else []
    layers = (node for node in (*maker, *value.consumers()) if has_weights(node) or (node in maker and is_norm(node)))
    axis = next((-1 if is_norm(node) else channel_axis(node) for node in layers), 1) % max(1, len(shape))
    return axis if len(shape) > 1 and shape[axis] <= _MOST_CHANNELS else None


def _widest_axis(numbers: Array) -> list[int]:
    """The one axis along which a tensor can keep the most ranges apart; none for a scalar."""
    numbers = compact(numbers)
    flat = (np.moveaxis(numbers, axis, 0).reshape(numbers.shape[axis], -1) for axis in range(numbers.ndim))
    counts = [len(np.unique(rows.min(axis=1))) / len(np.unique(rows[0])) for rows in flat]
    return [int(np.argmax(counts))] if counts else []


def has_rows(unit: Unit) -> bool:
    """Whether a table differs by channel, whatever the ranges."""
    constants = (constant_of(value) for node in unit.nodes for value in node.inputs)
    return any(array is not None and np.ptp(array) > 0 for array in constants)


def _tie(unit: Unit, ties: Coupling, own_table: bool) -> None:
    node, gate, numbers = unit.head, gate_of(unit), ties.numbers
    inputs = [numbers[value] for value in unit.inputs if value in numbers and value is not gate]
    outputs = [numbers[value] for value in unit.outputs if value in numbers]
    if gate is not None:
        ties.join_all(numbers[gate])
    if unit.kind == "product":
        ties.join_across(inputs[0], channel_axis(node))
    elif unit.kind == "attention":
        layers = find_attention(unit.nodes[-1], unit.nodes[-1].inputs[0])
        assert layers is not None
        for value, axis in zip(layers.operands, COLUMN_AXES, strict=True):
            ties.join_across(numbers[value], axis)
    elif unit.kind == "float":
        for array in inputs:
            ties.join_across(array, *_widest_axis(array))
    elif unit.kind == "table" and (own_table or has_rows(unit)):
        ties.join_across(inputs[0], *range(inputs[0].ndim)[1:2])
    elif unit.kind != "arithmetic":
        for array in (*inputs, *outputs):
            ties.join_all(array)
    elif node.op_type in ARITHMETIC:
        for array in inputs:
            ties.join(outputs[0], array)
    else:
        ties.join(ties.passed_on(node, unit.inputs[:1])[0], outputs[0])


def clipping_of(source: ComputedTensor) -> tuple[float, float]:
    """The bounds of the Relu and Clip layers that are fused into a source's unit."""
    if source.unit is None or source.unit.kind not in ("product", "arithmetic"):
        return -math.inf, math.inf
    tail = strip_clips(source.value)
    return tail.low, tail.high


def _tie_clipped(sources: Sequence[ComputedTensor], ties: Coupling) -> None:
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


def shareable_tables(units: Sequence[Unit]) -> list[Unit]:
    """Those that are free to have one row or many. Those that give outputs share one, so that no class is cut short.

    One row serves vector code far better than one for each channel, but makes all channels share one range.
    """
    inner = inner_values(units) - free_gates(units).keys()
    return [unit for unit in units if unit.kind == "table" and not has_rows(unit) and inner.issuperset(unit.outputs)]


def tables_worth_rows(tables: Sequence[Unit], channels: Channels, shared: Array, own: Array) -> list[Unit]:
    """Given each channel's error with shared and with own rows, the tables that gain most for their size."""

    def gain(unit: Unit) -> float:
        numbers = [channels.numbers[value].ravel() for value in (*unit.inputs, *unit.outputs)]
        return max(0.0, sum(float((shared[part] - own[part]).sum()) for part in numbers))

    gains = {unit: gain(unit) for unit in tables}
    left, chosen = sum(gains.values()), []
    for unit in sorted(tables, key=lambda unit: -gains[unit] / math.prod(shape_of(unit.inputs[0]))):
        if left <= _ALLOWED * own.sum():
            break
        chosen.append(unit)
        left -= gains[unit]
    return chosen
