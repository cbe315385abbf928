"""Chooses the grid of every quantized tensor: a gain for each channel, then where each family is clipped."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from netkiln.compress.int8.channels import Channels, Family, clipping_of
from netkiln.compress.int8.clipping import METHODS, STEPS, squared_errors
from netkiln.compress.int8.equalisation import Equaliser, steps_for
from netkiln.compress.int8.known_ranges import SURE_LOGIT, Ends
from netkiln.compress.int8.statistics import Statistics
from netkiln.compress.int8.units import Bounds, Unit
from netkiln.model import Model
from netkiln.model.card import Calibration, Quantization
from netkiln.model.graph import Array, shape_of
from netkiln.ops.channels import compact
from netkiln.passes.integer.grids import Grid
from netkiln.tasks import task_type

# Multiples of the channels' own ranges. The larger ones leave room for what other photos will bring.
_FACTORS = (0.7, 0.85, 1.0, 1.1, 1.25, 1.5, 2.0)
_MERGED_BINS = 2048

Candidates = Sequence[tuple[str, Bounds]]
# The floors of equalisation that are tried: from nearly every channel having its own range, to none.
_FLOORS = (0.4, 1.0, 2.5, 1e9)
_WIDE_STEPS = 65535
_SMALLEST_STEP = 1e-20


@dataclass(frozen=True)
class BoundsSearch:
    """Measures what a family's possible ranges would cost. Each half of the samples is judged by the other's gains.

    `gains` are [by the first half, by the second, by all][channel].
    """

    statistics: Statistics
    # The same, with each channel clipped for its own least squared error.
    trimmed: Statistics
    importance: Array
    clipping_weight: float

    def extremes(self, gains: Array) -> Bounds:
        return _extremes(self.statistics, gains)

    def errors(self, gains: Array) -> Array:
        """Each channel's error, at bounds that are quick to find and nearly the best."""
        values, weights = self._crossed(gains)
        _, (low, high) = self._least(values, weights, self._multiples(gains))
        clipped = self.clipping_weight * np.square(values - values.clip(low, high))
        return np.asarray((weights * (clipped + ((high - low) / STEPS) ** 2 / 12)).sum(axis=(0, 2)))

    def best(self, gains: Array, method: Calibration) -> tuple[str, Bounds]:
        """The bounds that a method gives, or with "auto" the best of any, and the name of the method."""
        extremes = self.extremes(gains)
        if method == "minmax" or extremes[0] == extremes[1] or not self.statistics.shares.any():
            return "minmax", extremes
        edges = np.linspace(*extremes, _MERGED_BINS + 1)
        shares = self._merged(gains[-1], edges)
        if method != "auto":
            return method, METHODS[method](shares, edges)
        candidates = [(name, choose(shares, edges)) for name, choose in METHODS.items()]
        return self._least(*self._crossed(gains), [*candidates, *self._multiples(gains)])

    def _multiples(self, gains: Array) -> Candidates:
        low, high = _extremes(self.trimmed, gains)
        return [("headroom" if factor > 1 else "mse", (factor * low, factor * high)) for factor in _FACTORS]

    def _crossed(self, gains: Array) -> tuple[Array, Array]:
        """Each bin's stored value, and what an error there costs."""
        others = gains[1::-1, :, None].astype(np.float32)
        costs = self.importance[:, None] * np.square(gains[1::-1, :, None])
        return self.statistics.centres / others, self.statistics.shares * costs

    def _least(self, values: Array, weights: Array, candidates: Candidates) -> tuple[str, Bounds]:
        """The lower and the upper bound may come from different candidates. The wider side gives the name."""
        lows, highs = np.array([bounds for _, bounds in candidates]).T
        filled = weights > 0
        errors = squared_errors(values[filled], weights[filled], lows, highs, self.clipping_weight)
        low, high = divmod(int(errors.argmin()), len(highs))
        return candidates[low if -lows[low] > highs[high] else high][0], (float(lows[low]), float(highs[high]))

    def _merged(self, gains: Array, edges: Array) -> Array:
        """One histogram of all channels, as they are stored."""
        below = np.pad(self.statistics.shares.sum(axis=0, dtype=np.float64).cumsum(axis=1), [(0, 0), (1, 0)])
        rows = zip(self.statistics.edges / gains[:, None], below, strict=True)
        total = sum((np.interp(edges, own, shares) for own, shares in rows), np.zeros_like(edges))
        return np.maximum(np.diff(total), 0)


def _extremes(statistics: Statistics, gains: Array) -> Bounds:
    return float((statistics.low / gains[-1]).min()), float((statistics.high / gains[-1]).max())


@dataclass(frozen=True)
class Encoding:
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

        self._searches = {}
        errors = np.zeros((len(options), len(importance)))
        is_varied = np.bincount(channels.clusters[np.unique(channels.ties)], minlength=len(importance)) > 1
        for family in channels.families:
            numbers = family.numbers
            search = self._searches[family] = BoundsSearch(
                statistics[numbers], trimmed[numbers], importance[numbers], weight
            )
            for index in range(len(options) if is_varied[channels.clusters[numbers[0]]] else 1):
                errors[index:, numbers] = search.errors(options[index][:, numbers])
        totals = np.stack([np.bincount(channels.clusters, row, len(row)) for row in errors])
        best = totals.argmin(axis=0)[channels.clusters]
        self._gains = np.take_along_axis(options, best[None, None], axis=0)[0]
        # For each channel, an estimate of the outputs' relative squared error that quantizing it causes.
        self.errors: Array = np.take_along_axis(errors, best[None], axis=0)[0]
        if _holds_pixels_exactly(model) and model.graph.inputs[0] in channels.numbers:
            self.errors[channels.numbers[model.graph.inputs[0]]] = 0

    def encodings(self, ends: Ends, gates: Mapping[ir.Value, Unit]) -> dict[ir.Value, Encoding]:
        """`gates` are the free ones. Their gains follow from those before and after them."""
        found: dict[ir.Value, Encoding] = {}
        for family in sorted(self._searches, key=lambda family: family.values[0] in gates):
            if unit := gates.get(gate := family.values[0]):
                (gated,) = set(unit.inputs) - {gate}
                self._gains[:, family.numbers] = np.ravel(found[unit.outputs[0]].gain / found[gated].gain)
            dtype = np.dtype(np.uint16 if family in ends.wide else np.uint8)
            found |= self._on_grid(family, *self._bounds(family, ends), dtype)
        return found

    def _bounds(self, family: Family, ends: Ends) -> tuple[str, Bounds]:
        search, gains = self._searches[family], self._gains[:, family.numbers]
        extremes = search.extremes(gains)
        if all(source.unit is None for source in family.sources):
            return "minmax", _input_bounds(self._model, family, extremes)
        needed = [self._stored(value, ends.known[value]) for value in family.values if value in ends.known]
        if all(source.value in ends.known for source in family.sources):
            return "function", _covering(needed)
        if (logits := ends.are_logits[family.numbers]).any():
            sure = SURE_LOGIT / float(gains[-1, logits].min())
            needed.append((-sure, sure))
        if family in ends.wide:
            return "headroom", _covering([(2 * extremes[0], 2 * extremes[1]), *needed])
        method, bounds = search.best(gains, self._method)
        if not ends.unclipped.isdisjoint(family.values):
            return "headroom" if method == "headroom" else "minmax", _covering([bounds, extremes, *needed])
        return method, bounds

    def _stored(self, value: ir.Value, bounds: Bounds) -> Bounds:
        gain = float(self._gains[-1, self._channels.numbers[value]].min())
        return bounds[0] / gain, bounds[1] / gain

    def _on_grid(self, family: Family, method: str, bounds: Bounds, dtype: np.dtype[Any]) -> dict[ir.Value, Encoding]:
        top = _WIDE_STEPS if dtype == np.uint16 else STEPS
        scale, zero = _scale_and_zero(bounds, top)
        steps = self._gains[-1] * scale
        for source in family.sources:
            if np.ptp(self._channels.ties[source.numbers]) and zero < top:
                steps[source.numbers] = np.minimum(steps[source.numbers], clipping_of(source)[1] / (top - zero))
        return {
            value: Encoding(Grid(compact(steps[self._channels.numbers[value]]), np.array(zero), dtype), scale, method)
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
