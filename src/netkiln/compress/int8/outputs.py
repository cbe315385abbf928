"""What the last tensors need: no clipping, room for every score, and 16 bits for probabilities.

In 8 bits, small scores would all round to zero.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from netkiln.compress.int8.channels import Channels, Family, Source, find_channels
from netkiln.compress.int8.clipping import Bounds
from netkiln.compress.int8.tables import is_sole_reader, whole_ranges
from netkiln.compress.int8.units import Unit, find_units, inner_values
from netkiln.model import Model
from netkiln.ops import SELECTING
from netkiln.passes.editor import Editor


@dataclass(frozen=True)
class Ends:
    # The tensors that no weights follow. They are the answer, or nearly.
    unclipped: set[ir.Value]
    # Bounds that hold whatever calibration showed: a network that saw no face must still be able to report one.
    known: dict[ir.Value, Bounds]
    wide: list[Family]


def find_ends(units: Sequence[Unit], channels: Channels) -> Ends:
    final = _final_families(units, channels)
    given_out = {value for family in final for value in family.values} - inner_values(units)
    known: dict[ir.Value, Bounds] = {}
    for unit in (unit for unit in units if given_out.issuperset(unit.outputs)):
        if unit.kind == "softmax":
            known[unit.outputs[0]] = 0.0, 1.0
        elif unit.kind == "table" and is_sole_reader(unit):
            known |= whole_ranges(unit)
    wide = [family for family in final if all(map(_may_be_wide, family.sources))]
    return Ends(channels.numbers.keys() - inner_values(units), known, wide)


def _may_be_wide(source: Source) -> bool:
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
