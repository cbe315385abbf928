"""The ranges that are known without calibration.

The last tensors need no clipping, room for every score, and 16 bits for probabilities, whose small ones would all
round to zero in 8. A table needs no steps where its function has stopped changing, as a sigmoid does.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from netkiln.compress.int8.channels import Channels, ComputedTensor, Family, find_channels
from netkiln.compress.int8.floats import find_units
from netkiln.compress.int8.units import Bounds, Unit, gate_of, inner_values
from netkiln.errors import NetkilnError
from netkiln.model import Model
from netkiln.model.graph import Array, computed_inputs, shape_of, sole_consumer
from netkiln.ops import SELECTING
from netkiln.passes.editor import Editor
from netkiln.passes.integer.grids import real_constant
from netkiln.passes.integer.tables import apply
from netkiln.tasks import task_of
from netkiln.tasks.origins import holds_probabilities

_POINTS = 1025
_FAR = 32.0
# What counts as no change, as a share of the function's range: a small part of an 8-bit step.
_TOLERANCE = 2.0**-13
# The logit of 0.998. Beyond it, a score changes by less than rounding moves one in the middle.
SURE_LOGIT = 6.25


@dataclass(frozen=True)
class Ends:
    # The tensors that no weights follow. They are the answer, or nearly.
    unclipped: set[ir.Value]
    # Bounds that hold whatever calibration showed: a network that saw no face must still be able to report one.
    known: dict[ir.Value, Bounds]
    # For each channel, whether a sigmoid makes it a score. It then needs room for sure answers on both sides.
    are_logits: Array
    wide: list[Family]


def find_ends(model: Model, units: Sequence[Unit], channels: Channels) -> Ends:
    final, last = _final_families(units, channels), channels.numbers.keys() - inner_values(units)
    given_out = {value for family in final for value in family.values}
    answers = {value for value in last if value in given_out or _is_score(value)}
    known: dict[ir.Value, Bounds] = {}
    for unit in (unit for unit in units if answers.issuperset(unit.outputs)):
        if unit.kind == "softmax" or (gate_of(unit) and all(map(_is_score, unit.inputs))):
            known[unit.outputs[0]] = 0.0, 1.0
        elif unit.kind == "table" and is_sole_reader(unit):
            known |= whole_ranges(unit)
    wide = [family for family in final if all(map(_may_be_wide, family.sources))]
    return Ends(last, known, _logit_channels(model, channels, last), wide)


def _is_score(value: ir.Value) -> bool:
    """A probability, unless it is a gate on features. Objectness times a class's probability is a score."""
    factors = (factor for reader in value.consumers() if reader.op_type == "Mul" for factor in computed_inputs(reader))
    return all(map(holds_probabilities, (value, *factors)))


def _logit_channels(model: Model, channels: Channels, last: set[ir.Value]) -> Array:
    """The sigmoid may be the task's or the graph's. Ties lead back from it through resizing, pooling and sums."""
    found = np.zeros(len(channels.ties), bool)
    marks = [np.zeros(shape_of(value), bool) for value in model.graph.outputs]
    with suppress(NetkilnError):
        for view in task_of(model).logits_among(marks):
            view[...] = True
    for value, marked in zip(model.graph.outputs, marks, strict=True):
        if value in last:
            found[np.broadcast_to(channels.numbers[value], marked.shape)[marked]] = True
    for value in last:
        if (reader := sole_consumer(value)) and reader.op_type == "Sigmoid" and _is_score(reader.outputs[0]):
            found[channels.numbers[value]] = True
    return np.isin(channels.ties, channels.ties[found])


def _may_be_wide(source: ComputedTensor) -> bool:
    return source.unit is not None and source.unit.kind in ("table", "softmax")


def separate_mixed_outputs(model: Model) -> None:
    """Where an output joins scores with raw values, puts an Identity after the latter: a table that widens them."""
    units, editor = find_units(model.graph), Editor(model.graph)
    for family in _final_families(units, find_channels(model, units)):
        narrow = [source.value for source in family.sources if not _may_be_wide(source)]
        for value in narrow if len(narrow) < len(family.sources) else []:
            readers = value.uses()
            widen = editor.node("Identity", [value], f"{value.name}.widened")
            widen.outputs[0].type, widen.outputs[0].shape = value.type, value.shape
            model.graph.insert_before(min((use.node for use in readers), key=model.graph.index), widen)
            for node, index in readers:
                node.replace_input_with(index, widen.outputs[0])


def _final_families(units: Sequence[Unit], channels: Channels) -> list[Family]:
    """Those that nothing computes on or compares."""
    read = {
        value
        for unit in units
        if unit.kind != "float" and (unit.kind != "mover" or unit.head.op_type in SELECTING)
        for value in unit.inputs
    }
    return [family for family in channels.families if read.isdisjoint(family.values)]


def _tabulate(unit: Unit, points: Array) -> Array:
    """[output][point][channel] of a table's function."""
    (source,) = unit.inputs
    known = {source: points.reshape(-1, *[1] * (len(shape_of(source)) - 1))}
    for node in unit.nodes:
        operands = [value for value in node.inputs if value is not None]
        arrays = [known[value] if value in known else np.asarray(real_constant(value)) for value in operands]
        known[node.outputs[0]] = apply(node, arrays)
    # One output may differ by channel where another does not, as after and before a batch norm.
    return np.stack(np.broadcast_arrays(*(known[value].reshape(len(points), -1) for value in unit.outputs)))


def _changing_part(unit: Unit, low: float, high: float) -> Bounds:
    """The part of a range that lies between the function's plateaus."""
    points = np.linspace(low, high, _POINTS)
    results = _tabulate(unit, points)
    if not np.isfinite(results).all():
        return low, high
    tolerance = _TOLERANCE * np.minimum(1, np.ptp(results, axis=1, keepdims=True))
    left, right = ((np.abs(results - results[:, [end]]) > tolerance).any(axis=(0, 2)) for end in (0, -1))
    if not (left.any() and right.any()):
        return low, high
    return min(0.0, float(points[left.argmax() - 1])), max(0.0, float(points[-right[::-1].argmax()]))


def useful_range(unit: Unit, low: Array, high: Array) -> tuple[Array, Array]:
    """The extremes of a table's input, [half][channel], each moved in to where its plateau starts."""
    first, last = _changing_part(unit, low.min(), high.max())
    return np.maximum(low, first), np.minimum(high, last)


def whole_ranges(unit: Unit) -> dict[ir.Value, Bounds]:
    """If a table's function is flat on both sides, the bounds beyond which its input and outputs say no more."""
    first, last = _changing_part(unit, -_FAR, _FAR)
    if max(-first, last) > _FAR / 2:
        return {}
    results = _tabulate(unit, np.linspace(-_FAR, _FAR, _POINTS))
    found = {
        v: (min(0.0, float(a.min())), max(0.0, float(a.max()))) for v, a in zip(unit.outputs, results, strict=True)
    }
    return {unit.inputs[0]: _changing_part(unit, first, last), **found}


def read_only_by(table: Unit, units: Sequence[Unit]) -> list[ir.Value]:
    """The tensors whose values reach nothing but a table, perhaps moved and joined on the way, as logits are."""
    makers = {value: unit for unit in units for value in unit.outputs}
    found, readers = [], [table]
    for reader in readers:
        for value in reader.inputs:
            if value.is_graph_output() or not all(node in reader.nodes for node in value.consumers()):
                continue
            found.append(value)
            maker = makers.get(value)
            if maker and maker.kind == "mover" and maker.outputs == [value] and maker.head.op_type not in SELECTING:
                readers.append(maker)
    return found


def is_sole_reader(unit: Unit) -> bool:
    (source,) = unit.inputs
    return not source.is_graph_output() and all(reader in unit.nodes for reader in source.consumers())
