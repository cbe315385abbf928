"""The stages of quantizing, in order."""

import dataclasses
import difflib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from netkiln.compress.int8.channels import Channels, find_channels
from netkiln.compress.int8.emit import emit
from netkiln.compress.int8.equalisation import column_sizes
from netkiln.compress.int8.fitting import fit_weights
from netkiln.compress.int8.importance import measure_importance
from netkiln.compress.int8.layer_fit import Fitted
from netkiln.compress.int8.outputs import find_ends, separate_mixed_outputs
from netkiln.compress.int8.prepare import prepare
from netkiln.compress.int8.ranges import Ranges
from netkiln.compress.int8.runner import Runner
from netkiln.compress.int8.statistics import Statistics, in_a_row, measure
from netkiln.compress.int8.tables import shareable_tables, tables_worth_rows
from netkiln.compress.int8.units import Unit, find_units
from netkiln.compress.int8.unpooling import layers_before_indices
from netkiln.errors import UnsupportedError, UsageError
from netkiln.model import Model
from netkiln.model.card import Quantization
from netkiln.model.graph import Array, layer_names
from netkiln.progress import Progress, no_progress
from netkiln.tasks.samples import Sample

# With so few bits, the weights' rounding costs more than the activations', and ranges are chosen for its sake.
_NARROW = 6


@dataclass(frozen=True)
class Harm:
    """A relative squared error of the outputs, which goes away if all these layers stay in float."""

    layers: tuple[str, ...]
    error: float


@dataclass(frozen=True)
class Quantized:
    model: Model
    harms: tuple[Harm, ...] = ()


class Quantizer:
    """Calibrates once, and then quantizes with any layers kept in float."""

    def __init__(
        self, model: Model, samples: Sequence[Sample], settings: Quantization, progress: Progress = no_progress
    ) -> None:
        if model.card.decoding and model.card.decoding.layout == "decoded":
            raise UnsupportedError(
                f"{model.name} has box decoding and NMS inside its graph, whose shapes depend on the data",
                "Quantize the model as it was before `convert --decode`.",
            )
        self._model, self._samples, self._settings, self._progress = prepare(model), samples, settings, progress
        _require_layers(self._model, settings.kept_float)
        if all(unit.kind == "float" for unit in find_units(self._model.graph, settings.kept_float)):
            raise UnsupportedError(f"{model.name} has no layer {'left ' * bool(settings.kept_float)}to quantize")
        if not settings.integer_only:
            kept = dict.fromkeys((*settings.kept_float, *layers_before_indices(self._model.graph)))
            self._settings = settings.replace(kept_float=tuple(kept))
        separate_mixed_outputs(self._model)
        self._statistics: dict[ir.Value, Statistics] = {}
        self._importance: dict[ir.Value, Array] = {}

    def quantize(self, also_float: Sequence[str] = ()) -> Quantized:
        model, graph, samples = self._model, self._model.graph, self._samples
        settings = self._settings.replace(images=len(samples), kept_float=(*self._settings.kept_float, *also_float))
        units = find_units(graph, settings.kept_float)
        if all(unit.kind == "float" for unit in units):
            return Quantized(model.copy())
        runners = [Runner(unit) for unit in units]
        channels, ranges = self._ranges(units, runners)
        choices = ranges.choices(find_ends(units, channels))
        fitted = fit_weights(graph.inputs, runners, choices, samples, settings, self._progress)
        card = model.card.replace(quantization=settings)
        # A detector's cfg defines its loss, which fine-tuning needs.
        source = model.source if card.decoding else None
        quantized = dataclasses.replace(model, graph=emit(graph, units, choices, fitted), card=card, source=source)
        return Quantized(quantized, tuple(self._harms(units, channels, ranges, fitted)))

    def _ranges(self, units: Sequence[Unit], runners: Sequence[Runner]) -> tuple[Channels, Ranges]:
        model, channels = self._model, find_channels(self._model, units)
        if unmeasured := [source for source in channels.sources if source.value not in self._statistics]:
            self._statistics |= measure(model.graph.inputs, runners, unmeasured, self._samples, self._progress)
            self._importance |= measure_importance(model, unmeasured, self._statistics, self._samples, self._progress)
        self._progress("Choosing ranges", 0, None)
        statistics = in_a_row([self._statistics[source.value] for source in channels.sources])
        importance = np.concatenate([self._importance[source.value] for source in channels.sources])

        columns = column_sizes(units, channels) if self._settings.weight_bits <= _NARROW else None

        def ranges_for(channels: Channels) -> Ranges:
            return Ranges(model, channels, statistics, importance, self._settings, columns)

        shared = ranges_for(channels)
        if tables := shareable_tables(units):
            own = ranges_for(find_channels(model, units, tables))
            if chosen := tables_worth_rows(tables, channels, shared.errors, own.errors):
                channels = find_channels(model, units, chosen)
                return channels, ranges_for(channels)
        return channels, shared

    def _harms(
        self, units: Sequence[Unit], channels: Channels, ranges: Ranges, fitted: Mapping[Unit, Fitted]
    ) -> Iterator[Harm]:
        for unit, weights in fitted.items():
            (output,) = unit.outputs
            passed_on = self._importance[output] * self._statistics[output].activity
            yield Harm((unit.name,), float(np.mean(weights.noise * passed_on) * len(passed_on)))
        touched = {unit: {*unit.inputs, *unit.outputs} for unit in units if unit.kind not in ("mover", "float")}
        for family in channels.families:
            if layers := tuple(unit.name for unit, values in touched.items() if not values.isdisjoint(family.values)):
                yield Harm(layers, float(ranges.errors[family.numbers].sum()))


def _require_layers(model: Model, names: Sequence[str]) -> None:
    known = [name for node in model.graph for name in layer_names(node)]
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known)
            advice = f"Did you mean {' or '.join(close)}?" if close else "`netkiln inspect` lists its layers."
            raise UsageError(f"--keep-float {name}: {model.name} has no such layer", advice)
