"""Decides which look-up tables get a row for each channel.

One row serves vector code far better, but makes all channels on both sides share one range.
"""

import math
from collections.abc import Sequence

from netkiln.compress.int8.channels import Channels, has_rows
from netkiln.compress.int8.units import Unit, inner_values
from netkiln.model.graph import Array, shape_of

# The error that shared rows may add, over that with a row for each channel everywhere.
_ALLOWED = 0.25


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
