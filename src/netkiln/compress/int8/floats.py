"""Decides which units stay in float, and where the borders between floats and integers lie."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

import onnx_ir as ir

from netkiln.compress.int8.units import (
    Unit,
    gate_of,
    group_layers,
    has_weights,
    inner_values,
    is_mean_of_bins,
    is_norm,
    is_real,
)
from netkiln.model.graph import attribute, shape_of
from netkiln.ops import ADDITIONS, ARITHMETIC, VIEWS
from netkiln.passes.layer_norms import RMS_NORM
from netkiln.passes.patterns import matches

# Spread over more positions than this, probabilities fall below one step of 8 bits and their mass is lost.
_LONGEST_INNER_SOFTMAX = 64


def find_units(graph: ir.Graph, keep_float: Collection[str] = (), *, fine_outputs: bool = False) -> list[Unit]:
    """The graph's units, in an order in which they can run. `keep_float` names layers.

    With `fine_outputs`, nothing is rounded to 8 bits after the last weights.
    """
    units = group_layers(graph)
    # Eight bits cannot hold squares.
    norms = {part for node in graph for match in matches(RMS_NORM, node) for part in match.nodes}
    for unit in units:
        if any(name in keep_float for name in unit.layers) or not norms.isdisjoint(unit.nodes):
            unit.kind = "float"
    if any(map(is_norm, graph)):
        _keep_residual_streams(units)
    movers = {unit for unit in units if unit.kind == "mover"}
    for unit in _decoding(units):
        unit.kind = "float"
    if fine_outputs:
        _end_in_floats(units)
    _spread_float(units)
    _move_borders(units, movers)
    return units


def _keep_residual_streams(units: Sequence[Unit]) -> None:
    """Leaves in float the sums that norms read or that have a float term, and the interpolations that are their terms.

    A few values of such a stream may be hundreds of times the others. The step of one term adds the other for nothing.
    """
    floats: set[ir.Value] = set()
    for unit in units:
        readers = [reader for value in unit.outputs for reader in value.consumers()]
        has_floats = not floats.isdisjoint(unit.inputs)
        is_sum = unit.head.op_type in ADDITIONS and (has_floats or any(map(is_norm, readers)))
        is_term = unit.head.op_type == "Resize" and all(reader.op_type in ADDITIONS for reader in readers)
        if unit.kind == "arithmetic" and (is_sum or is_term):
            unit.kind = "float"
        if unit.kind in ("float", "attention") or (has_floats and unit.head.op_type in VIEWS):
            floats.update(unit.outputs)


def _decoding(units: Sequence[Unit]) -> list[Unit]:
    """What computes, after the last weights, towards a sum with a grid of cells or a mean over bins.

    That is how boxes, angles and keypoints are decoded. Eight bits would move them by pixels, again at each step.
    """
    inner, needed, found = inner_values(units), set[ir.Value](), []
    for unit in reversed(units):
        is_end = is_mean_of_bins(unit) or (unit.kind == "float" and unit.head.op_type in ARITHMETIC)
        is_layer = has_weights(unit.head) and not is_end
        if (is_end or not needed.isdisjoint(unit.outputs)) and not is_layer and inner.isdisjoint(unit.outputs):
            needed.update(filter(is_real, unit.inputs))
            found += [] if unit.kind == "mover" else [unit]
    return found


def _end_in_floats(units: Sequence[Unit]) -> None:
    inner = inner_values(units)
    for unit in (unit for unit in units if inner and inner.isdisjoint(unit.outputs)):
        if unit.kind == "product":
            unit.gives_floats = True
        else:
            unit.kind = "float"


def _spread_float(units: Sequence[Unit]) -> None:
    """Leaves in float what nothing is gained by quantizing: the layers that follow float ones, up to the next weights.

    After the last weights, one float input is enough. That is where boxes are decoded, which 8 bits cannot hold.
    """
    makers = {value: unit for unit in units for value in unit.outputs}
    has_products = any(has_weights(unit.head) for unit in units)
    wanted: set[ir.Value] = set()
    inner = inner_values(units)
    for unit in reversed(units):
        is_inner_softmax = unit.kind == "softmax" and unit.outputs[0] in inner
        if is_inner_softmax and shape_of(unit.inputs[0])[attribute(unit.head, "axis", -1)] > _LONGEST_INNER_SOFTMAX:
            unit.kind = "float"
        feeds_integers = not has_products or not wanted.isdisjoint(unit.outputs)
        if unit.kind in ("product", "attention") or (unit.kind != "float" and feeds_integers):
            wanted.update(filter(is_real, unit.inputs))  # Pooling indices need no quantizing.
    for unit in units:
        given = (makers.get(value) for value in unit.inputs if is_real(value))
        kinds = ["input" if maker is None else "float" if maker.gives_floats else maker.kind for maker in given]
        is_wanted = not has_products or not wanted.isdisjoint(unit.outputs)
        stays = set(kinds) == {"float"} if is_wanted else bool({"float", "input"} & set(kinds))
        if gate := gate_of(unit):
            stays |= all(makers.get(value, unit).kind == "float" for value in unit.inputs if value is not gate)
        if stays and unit.kind != "product":
            unit.kind = "float"


def _move_borders(units: Sequence[Unit], movers: Collection[Unit]) -> None:
    """Puts the borders of what stays in float at products and norms, whose steps convert at next to no cost."""
    readers: defaultdict[ir.Value, list[Unit]] = defaultdict(list)
    inner = inner_values(units)
    for unit in units:
        for value in unit.inputs:
            readers[value].append(unit)

    def only_read_by(value: ir.Value, ends: Callable[[Unit], bool], passes: Callable[[Unit], bool]) -> set[Unit] | None:
        """The units on the way to the ends, unless the value has other readers."""
        between: set[Unit] = set()
        for reader in (reader for reader in readers[value] if not ends(reader)):
            if len(reader.inputs) > 1 or not passes(reader):
                return None
            for output in reader.outputs:
                if (further := only_read_by(output, ends, passes)) is None:
                    return None
                between |= {reader, *further}
        return None if value.is_graph_output() else between

    def is_float(unit: Unit) -> bool:
        return unit.kind == "float"

    def is_view(unit: Unit) -> bool:
        return unit in movers and unit.head.op_type in VIEWS

    def may_be_float(unit: Unit) -> bool:
        return unit.kind == "mover" or (unit.kind == "table" and inner.issuperset(unit.outputs))

    for unit in (unit for unit in units if unit.kind == "product"):
        if (between := only_read_by(unit.outputs[0], is_float, may_be_float)) is not None:
            unit.gives_floats = True
            for follower in between:
                follower.kind = "float"
    for value in (unit.head.outputs[0] for unit in units if is_norm(unit.head)):
        for mover in only_read_by(value, lambda unit: not is_float(unit), is_view) or ():
            mover.kind = "mover"
