"""The stages of quantizing, in order, and the search for few layers to keep in float."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx_ir as ir

from netkiln.compress.int8.channels import (
    Channels,
    computed_tensor,
    find_channels,
    free_gates,
    shareable_tables,
    tables_worth_rows,
)
from netkiln.compress.int8.emit import emit
from netkiln.compress.int8.equalisation import column_sizes
from netkiln.compress.int8.fitting import Fitted, fit_weights
from netkiln.compress.int8.floats import find_units
from netkiln.compress.int8.importance import measure_importance
from netkiln.compress.int8.known_ranges import find_ends, separate_mixed_outputs
from netkiln.compress.int8.ranges import Encoding, Ranges
from netkiln.compress.int8.runner import Runner
from netkiln.compress.int8.sizes import encodings_at, require_same_layers
from netkiln.compress.int8.statistics import Statistics, in_a_row, measure
from netkiln.compress.int8.units import Unit, has_weights, is_norm, prepare
from netkiln.compress.kept import require_layers
from netkiln.errors import UnsupportedError
from netkiln.model import Model
from netkiln.model.card import Quantization
from netkiln.model.graph import Array, ancestors, name_of
from netkiln.ops import OPERATORS, flops
from netkiln.ops.channels import Coupling
from netkiln.passes.editor import is_used
from netkiln.progress import Progress, no_progress
from netkiln.tasks import task_type
from netkiln.tasks.samples import Sample

# With so few bits, the weights' rounding costs more than the activations', and ranges are chosen for its sake.
_NARROW = 6
# Beyond this share of the network's operations in float, INT8 would gain too little speed.
_MOST_IN_FLOAT = 0.25
# The outputs' relative squared error, by estimate, beyond which a network is not worth keeping free of floats.
_MOST_ERROR = 0.005
# Such a network's tensor is not quantized if it causes this share of the error, and this many times its readers' share
# of the operations, until this share of them is in float.
_LEAST_SHARE, _FLOAT_COST, _MOST_SPENT = 0.02, 3, 0.1
# Each try quantizes and scores the whole network again.
_MOST_PRUNED = 4


@dataclass(frozen=True)
class ErrorSource:
    """A relative squared error of the outputs, which goes away if all these layers stay in float."""

    layers: tuple[str, ...]
    error: float


@dataclass(frozen=True)
class Quantized:
    model: Model
    error_sources: tuple[ErrorSource, ...] = ()
    at_other_sizes: tuple[Model, ...] = ()


class Quantizer:
    """Calibrates once, and then quantizes with any layers kept in float."""

    def __init__(
        self,
        model: Model,
        samples: Sequence[Sample],
        settings: Quantization,
        progress: Progress = no_progress,
        other_sizes: Sequence[Model] = (),
    ) -> None:
        """`other_sizes` are the same network, and get the very grids and weights that the first size gets."""
        self._model, self._samples, self._settings, self._progress = prepare(model), samples, settings, progress
        require_layers(self._model, settings.kept_float)
        if all(unit.kind == "float" for unit in find_units(self._model.graph, settings.kept_float)):
            raise UnsupportedError(f"{model.name} has no layer {'left ' * bool(settings.kept_float)}to quantize")
        if not settings.integer_only:
            kept = dict.fromkeys((*settings.kept_float, *_layers_before_indices(self._model.graph)))
            self._settings = settings.replace(kept_float=tuple(kept))
        self._others = [prepare(other) for other in other_sizes]
        for prepared in (self._model, *self._others):
            separate_mixed_outputs(prepared)
        for other in self._others:
            require_same_layers(self._model, other)
        self._statistics: dict[ir.Value, Statistics] = {}
        self._importance: dict[ir.Value, Array] = {}

    def quantize(self, also_float: Sequence[str] = ()) -> Quantized:
        model, graph, samples = self._model, self._model.graph, self._samples
        settings = self._settings.replace(images=len(samples), kept_float=(*self._settings.kept_float, *also_float))
        units = self._units(settings.kept_float)
        if all(unit.kind == "float" for unit in units):
            return Quantized(model.copy(), (), tuple(other.copy() for other in self._others))
        runners, channels, ranges = self._calibrated(units)
        tables, in_float = self._uneven_tables(units, channels, ranges)
        if tables and in_float:
            kept = (*settings.kept_float, *(unit.name for unit in tables))
            runners, channels, ranges = self._calibrated(units := self._units(kept))
            if ranges.errors.sum() > _MOST_ERROR and (readers := _readers_worth_floats(units, channels, ranges)):
                runners, channels, ranges = self._calibrated(units := self._units((*kept, *readers)))
        elif tables:
            channels = find_channels(model, units, tables)
            ranges = self._ranges(units, channels)
        encodings = ranges.encodings(find_ends(model, units, channels), free_gates(units))
        resized = [encodings_at(other, model, units, encodings) for other in self._others]
        fitted = fit_weights(graph.inputs, runners, encodings, samples, settings, self._progress)

        def written(one: Model, grids: Mapping[ir.Value, Encoding]) -> Model:
            card = one.card.replace(quantization=settings)
            # A detector's cfg defines its loss, which fine-tuning needs.
            source = one.source if card.decoding else None
            return dataclasses.replace(one, graph=emit(one.graph, units, grids, fitted), card=card, source=source)

        error_sources = tuple(self._error_sources(units, channels, ranges, fitted))
        return Quantized(written(model, encodings), error_sources, tuple(map(written, self._others, resized)))

    def _units(self, kept_float: Sequence[str]) -> list[Unit]:
        fine = task_type(self._model).needs_fine_outputs and not self._settings.integer_only
        return find_units(self._model.graph, kept_float, fine_outputs=fine)

    def _calibrated(self, units: Sequence[Unit]) -> tuple[list[Runner], Channels, Ranges]:
        """Only the tensors that are new are measured."""
        model, samples, runners = self._model, self._samples, [Runner(unit) for unit in units]
        channels = find_channels(model, units)
        if unmeasured := [source for source in channels.sources if source.value not in self._statistics]:
            self._statistics |= measure(model.graph.inputs, runners, unmeasured, samples, self._progress)
        # The rounding of a product's weights counts even where its output is not quantized.
        floats = (unit for unit in units if unit.gives_floats and unit.outputs[0] not in self._importance)
        products = (computed_tensor(unit.outputs[0], unit, Coupling()) for unit in floats if unit.kind == "product")
        if unknown := [*unmeasured, *products]:
            self._importance |= measure_importance(model, unknown, self._statistics, samples, self._progress)
        return runners, channels, self._ranges(units, channels)

    def _ranges(self, units: Sequence[Unit], channels: Channels) -> Ranges:
        self._progress("Choosing ranges", 0, None)
        statistics = in_a_row([self._statistics[source.value] for source in channels.sources])
        importance = np.concatenate([self._importance[source.value] for source in channels.sources])
        columns = column_sizes(units, channels) if self._settings.weight_bits <= _NARROW else None
        return Ranges(self._model, channels, statistics, importance, self._settings, columns)

    def _uneven_tables(self, units: Sequence[Unit], channels: Channels, shared: Ranges) -> tuple[list[Unit], bool]:
        """The functions that one table serves badly, and whether to compute them in float, or else by a row a channel.

        Float saves a rounding. It is taken where norms need floats anyway, and where rows would leave much error.
        """
        if not (tables := shareable_tables(units)):
            return [], False
        errors = self._ranges(units, find_channels(self._model, units, untied=tables)).errors
        is_better = any(map(is_norm, self._model.graph)) or errors.sum() > _MOST_ERROR
        return tables_worth_rows(tables, channels, shared.errors, errors), is_better and not self._settings.integer_only

    def _error_sources(
        self, units: Sequence[Unit], channels: Channels, ranges: Ranges, fitted: Mapping[Unit, Fitted]
    ) -> Iterator[ErrorSource]:
        for unit, weights in fitted.items():
            (output,) = unit.outputs
            passed_on = self._importance[output] * (1 if unit.gives_floats else self._statistics[output].activity)
            yield ErrorSource((unit.name,), float(np.mean(weights.noise * passed_on) * len(passed_on)))
        touched = {unit: {*unit.inputs, *unit.outputs} for unit in units if unit.kind not in ("mover", "float")}
        for family in channels.families:
            if layers := tuple(unit.name for unit, values in touched.items() if not values.isdisjoint(family.values)):
                yield ErrorSource(layers, float(ranges.errors[family.numbers].sum()))


def _readers_worth_floats(units: Sequence[Unit], channels: Channels, ranges: Ranges) -> list[str]:
    """The layers that read tensors whose share of the error is far above those layers' share of the operations."""
    costs = {unit: flops(unit.head) for unit in units if unit.kind not in ("mover", "float")}
    kept: dict[str, float] = {}
    for family in sorted(channels.families, key=lambda family: -ranges.errors[family.numbers].sum()):
        readers = (unit for unit in costs if not set(unit.inputs).isdisjoint(family.values))
        shares = {unit.name: costs[unit] / (1 + sum(costs.values())) for unit in readers}
        share = ranges.errors[family.numbers].sum() / ranges.errors.sum()
        if (
            share > max(_LEAST_SHARE, _FLOAT_COST * sum(shares.values()))
            and sum((kept | shares).values()) < _MOST_SPENT
        ):
            kept |= shares
    return list(kept)


@dataclass(frozen=True)
class Attempt:
    model: Model
    score: float


def meet_score(quantizer: Quantizer, score: Callable[[Model], float], least: float) -> Attempt:
    """The Model with the fewest float layers found that scores at least `least`, else the one with all in float."""
    first = quantizer.quantize()
    best = Attempt(first.model, score(first.model))
    if best.score >= least:
        return best
    steps = rank(first.error_sources)

    @cache
    def suffices(chosen: tuple[tuple[str, ...], ...]) -> bool:
        """Each set that is tried after a success is smaller, so the last success is the best."""
        nonlocal best
        model = quantizer.quantize(list(dict.fromkeys(name for step in chosen for name in step))).model
        attempt = Attempt(model, score(model))
        if attempt.score >= least or chosen == steps:
            best = attempt
        return attempt.score >= least

    too_few, enough = 0, 1
    while not suffices(steps[:enough]):
        if enough >= len(steps):
            return best
        too_few, enough = enough, min(2 * enough, len(steps))
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if suffices(steps[:middle]) else (middle, enough)
    kept = steps[:enough]
    for step in kept[-2::-1][:_MOST_PRUNED]:
        fewer = tuple(other for other in kept if other is not step)
        kept = fewer if suffices(fewer) else kept
    return best


def rank(error_sources: Sequence[ErrorSource]) -> tuple[tuple[str, ...], ...]:
    """Groups of layers. Each removes the most error, for each layer that it adds to the float ones before it."""
    steps: list[tuple[str, ...]] = []
    kept: set[str] = set()
    while left := [source for source in error_sources if not kept.issuperset(source.layers)]:
        wanted = [(set(source.layers) - kept, source.error) for source in left]
        worths = [sum(error for needs, error in wanted if needs <= added) / len(added) for added, _ in wanted]
        steps.append(left[worths.index(max(worths))].layers)
        kept.update(steps[-1])
    return tuple(steps)


def _layers_before_indices(graph: ir.Graph) -> tuple[str, ...]:
    """The layers with weights that decide indices, for as many poolings and rankings from the start as is affordable.

    They stay in float. A decoder such as ENet's or SegNet's puts each value where the encoder's pooling found the
    largest. In 8 bits over a quarter of those places change, through ties and near ties, and the mask's edges too.
    Before a TopK it is the last weights alone. Their rounding is fitted to all places alike, and lowers the few best.
    """
    kept: set[ir.Node] = set()
    costs = {node: flops(node) for node in graph if node.op_type in OPERATORS}
    for node in graph:
        if node.op_type == "MaxPool" and any(map(is_used, node.outputs[1:])):
            more = kept | ancestors(node.inputs)
        elif node.op_type == "TopK":
            more = kept | _last_weights(node)
        else:
            continue
        if sum(costs[layer] for layer in more & costs.keys()) > _MOST_IN_FLOAT * sum(costs.values()):
            break
        kept = more
    return tuple(name_of(node) for node in graph if node in kept and has_weights(node))


def _last_weights(reader: ir.Node) -> set[ir.Node]:
    found = set(pending := [reader])
    for node in pending:
        new = set() if has_weights(node) else set(node.predecessors()) - found
        found |= new
        pending += new
    return set(filter(has_weights, found))
