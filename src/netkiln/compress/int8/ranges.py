"""Chooses the grid of every quantized tensor: a gain for each channel, then where each family is clipped."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from netkiln.compress.int8.channels import Channels, Family, clipping_of
from netkiln.compress.int8.clipping import STEPS, Bounds
from netkiln.compress.int8.equalisation import Equaliser, steps_for
from netkiln.compress.int8.outputs import Ends
from netkiln.compress.int8.statistics import Statistics
from netkiln.compress.int8.trials import Trial
from netkiln.model import Model
from netkiln.model.card import Quantization
from netkiln.model.graph import Array, shape_of
from netkiln.ops.channels import compact
from netkiln.passes.integer.grids import Grid
from netkiln.tasks import task_type

# The floors of equalisation that are tried: from nearly every channel having its own range, to none.
_FLOORS = (0.4, 1.0, 2.5, 1e9)
_WIDE_STEPS = 65535
_SMALLEST_STEP = 1e-20


@dataclass(frozen=True)
class Choice:
    """How a tensor is stored. The file has one `scale`; the grid has each channel's step in true units."""

    grid: Grid
    scale: float
    method: str

    @property
    def gain(self) -> Array:
        """True values over stored ones."""
        return self.grid.scale / self.scale


class Ranges:
    def __init__(
        self,
        model: Model,
        channels: Channels,
        statistics: Statistics,
        importance: Array,
        settings: Quantization,
        columns: Array | None,
    ) -> None:
        method = settings.calibration
        self._model, self._channels, self._method = model, channels, method
        weight = task_type(model).clipping_weight
        trimmed = statistics.trimmed(weight) if method == "auto" else statistics
        equaliser = Equaliser(model.graph.outputs, channels, trimmed, importance)
        options = np.stack([equaliser.gains(floor, columns) for floor in _FLOORS])

        self._trials = {}
        errors = np.zeros((len(options), len(importance)))
        is_varied = np.bincount(channels.clusters[np.unique(channels.ties)], minlength=len(importance)) > 1
        for family in channels.families:
            numbers = family.numbers
            trial = self._trials[family] = Trial(statistics[numbers], trimmed[numbers], importance[numbers], weight)
            for index in range(len(options) if is_varied[channels.clusters[numbers[0]]] else 1):
                errors[index:, numbers] = trial.errors(options[index][:, numbers])
        totals = np.stack([np.bincount(channels.clusters, row, len(row)) for row in errors])
        best = totals.argmin(axis=0)[channels.clusters]
        self._gains = np.take_along_axis(options, best[None, None], axis=0)[0]
        # For each channel, an estimate of the outputs' relative squared error that quantizing it causes.
        self.errors: Array = np.take_along_axis(errors, best[None], axis=0)[0]
        if _holds_pixels_exactly(model) and model.graph.inputs[0] in channels.numbers:
            self.errors[channels.numbers[model.graph.inputs[0]]] = 0

    def choices(self, ends: Ends) -> dict[ir.Value, Choice]:
        found: dict[ir.Value, Choice] = {}
        for family in self._trials:
            dtype = np.dtype(np.uint16 if family in ends.wide else np.uint8)
            found |= self._on_grid(family, *self._bounds(family, ends), dtype)
        return found

    def _bounds(self, family: Family, ends: Ends) -> tuple[str, Bounds]:
        trial, gains = self._trials[family], self._gains[:, family.numbers]
        extremes = trial.extremes(gains)
        if all(source.unit is None for source in family.sources):
            return "minmax", _input_bounds(self._model, family, extremes)
        needed = [self._stored(value, ends.known[value]) for value in family.values if value in ends.known]
        if all(source.value in ends.known for source in family.sources):
            return "function", _covering(needed)
        if family in ends.wide:
            return "headroom", _covering([(2 * extremes[0], 2 * extremes[1]), *needed])
        method, bounds = trial.best(gains, self._method)
        if not ends.unclipped.isdisjoint(family.values):
            return "headroom" if method == "headroom" else "minmax", _covering([bounds, extremes, *needed])
        return method, bounds

    def _stored(self, value: ir.Value, bounds: Bounds) -> Bounds:
        gain = float(self._gains[-1, self._channels.numbers[value]].min())
        return bounds[0] / gain, bounds[1] / gain

    def _on_grid(self, family: Family, method: str, bounds: Bounds, dtype: np.dtype[Any]) -> dict[ir.Value, Choice]:
        top = _WIDE_STEPS if dtype == np.uint16 else STEPS
        scale, zero = _scale_and_zero(bounds, top)
        steps = self._gains[-1] * scale
        for source in family.sources:
            if np.ptp(self._channels.ties[source.numbers]) and zero < top:
                steps[source.numbers] = np.minimum(steps[source.numbers], clipping_of(source)[1] / (top - zero))
        return {
            value: Choice(Grid(compact(steps[self._channels.numbers[value]]), np.array(zero), dtype), scale, method)
            for value in family.values
        }


def _covering(bounds: Sequence[Bounds]) -> Bounds:
    return min(low for low, _ in bounds), max(high for _, high in bounds)


def _scale_and_zero(bounds: Bounds, steps: int) -> tuple[float, int]:
    """The finest grid that covers the bounds and holds zero exactly."""
    low, high = bounds
    if high - low < _SMALLEST_STEP * steps:
        return float(np.float32(1 / steps)), 0
    exact = -low / (high - low) * steps
    zeros = np.clip([math.floor(exact), math.ceil(exact)], int(low < 0), steps - int(high > 0))
    scales = steps_for(np.array(low), np.array(high), zeros, steps)
    return float(np.float32(scales.min())), int(zeros[scales.argmin()])


def _holds_pixels_exactly(model: Model) -> bool:
    way = model.card.preprocessing
    return way is not None and len(set(way.mean)) == len(set(way.std)) == 1 and way.mean[0] == round(way.mean[0])


def _input_bounds(model: Model, family: Family, extremes: Bounds) -> Bounds:
    """All that a pixel can become, if the samples are such pixels. Dim calibration photos then do no harm."""
    preprocessing, value = model.card.preprocessing, family.sources[0].value
    if preprocessing is None or value is not model.graph.inputs[0] or len(shape_of(value)) != 4:
        return extremes
    ends = (np.array([[0.0], [255.0]]) - preprocessing.mean) / preprocessing.std
    low, high = min(0, float(ends.min())), max(0, float(ends.max()))
    slack = (high - low) / STEPS
    is_pixels = low - slack <= extremes[0] and extremes[1] <= high + slack and np.ptp(extremes) > 16 * slack
    return (low, high) if is_pixels else extremes
