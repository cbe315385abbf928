"""Look-up tables: which get a row for each channel, and where their functions stop changing.

One row serves vector code far better, but makes all channels on both sides share one range. Steps spent on a plateau,
such as a sigmoid's, are wasted.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from netkiln.compress.int8.channels import Channels, has_rows
from netkiln.compress.int8.clipping import Bounds
from netkiln.compress.int8.units import Unit, inner_values
from netkiln.model.graph import Array, shape_of
from netkiln.passes.integer.grids import real_constant
from netkiln.passes.integer.tables import apply

# The error that shared rows may add, over that with a row for each channel everywhere.
_ALLOWED = 0.25
_POINTS = 1025
_FAR = 32.0
# What counts as no change, as a share of the function's range: a small part of an 8-bit step.
_TOLERANCE = 2.0**-13


def shareable_tables(units: Sequence[Unit]) -> list[Unit]:
    """Those that are free to have one row or many. Those that give outputs share one, so that no class is cut short."""
    inner = inner_values(units)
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


def is_sole_reader(unit: Unit) -> bool:
    (source,) = unit.inputs
    return not source.is_graph_output() and all(reader in unit.nodes for reader in source.consumers())
