"""What calibration measures: each channel's extremes and its histogram. Samples stream past once, and are not kept.

Even and odd samples are counted apart, so that a range fitted to one half can be tried on the other.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from netkiln.compress.int8.channels import ComputedTensor
from netkiln.compress.int8.clipping import STEPS
from netkiln.compress.int8.known_ranges import read_only_by, useful_range
from netkiln.compress.int8.runner import Runner, trace
from netkiln.errors import DataError
from netkiln.model.graph import Array
from netkiln.progress import Progress
from netkiln.tasks.samples import Sample

BINS = 128
_EDGES = np.linspace(0, 1, BINS + 1)
# A large map is thinned for its histogram, but never for its extremes: to the first in all, or the second a sample.
_COUNTED, _COUNTED_EACH = 2**22, 2**15
# A channel that was never active in calibration may be on other photos.
_LEAST_ACTIVE = 0.02


@dataclass(frozen=True)
class Statistics:
    """Of one tensor, or of all in a row. The first axis is the half of the samples, and the second the channel."""

    low: Array
    high: Array
    # The share of elements in each bin between the channel's extremes. Zeros are left out, as every grid holds them.
    shares: Array

    @property
    def edges(self) -> Array:
        return _between(self.low.min(axis=0), self.high.max(axis=0), _EDGES)

    @property
    def centres(self) -> Array:
        return _between(self.low.min(axis=0), self.high.max(axis=0), _EDGES[1:] - 0.5 / BINS)

    @property
    def activity(self) -> Array:
        """The share of each channel's elements that are not zero."""
        return np.asarray(np.maximum(self.shares.sum(axis=(0, 2), dtype=np.float64), _LEAST_ACTIVE))

    def trimmed(self, clipping_weight: float) -> "Statistics":
        """With each channel's extremes moved in, as far as finer steps outweigh what is clipped."""
        edges, places = self.edges, np.arange(BINS + 1, dtype=np.float32)
        beyond = places[:-1, None] + 0.5 - places
        rounding = self.shares.sum(axis=2, keepdims=True) / (12 * STEPS**2)
        bounds = []
        for sign, widths in ((-1, BINS - places), (1, places)):
            errors = clipping_weight * self.shares @ np.square(np.maximum(sign * beyond, 0)) + rounding * widths**2
            best = np.take_along_axis(edges[None], errors.argmin(axis=2)[:, :, None], axis=2)[:, :, 0]
            bounds.append(np.where(rounding[:, :, 0] > 0, best, sign * np.inf))
        return Statistics(np.clip(bounds[0], self.low, 0), np.clip(bounds[1], 0, self.high), self.shares)

    def move_bounds(self, low: Array, high: Array) -> None:
        """Takes other extremes, and shares each bin out among the new ones. The outermost get what lies beyond."""
        old_low, old_high = self.low.min(axis=0), self.high.max(axis=0)
        new_low, new_high = low.min(axis=0), high.max(axis=0)
        self.low[:], self.high[:] = low, high
        moved = np.flatnonzero(((new_low != old_low) | (new_high != old_high)) & (old_high > old_low))
        if not moved.size:
            return
        ends = ((bound - old_low)[moved] * BINS / (old_high - old_low)[moved] for bound in (new_low, new_high))
        places = _between(next(ends), next(ends), _EDGES).clip(0, BINS)
        places[:, 0], places[:, -1] = 0, BINS
        bins = np.minimum(places.astype(np.intp), BINS - 1)
        shares, rest = self.shares[:, moved], bins + 1 - places
        bins += BINS * np.arange(len(moved))[:, None]
        below = shares.cumsum(axis=2, dtype=np.float64).reshape(2, -1).take(bins, axis=1)
        self.shares[:, moved] = np.maximum(np.diff(below - rest * shares.reshape(2, -1).take(bins, axis=1)), 0)

    def __getitem__(self, channels: Array) -> "Statistics":
        return Statistics(self.low[:, channels], self.high[:, channels], self.shares[:, channels])


def _between(low: Array, high: Array, fractions: Array) -> Array:
    return np.asarray(low[:, None] + (high - low)[:, None] * fractions)


def _empty(channels: int) -> Statistics:
    return Statistics(np.zeros((2, channels)), np.zeros((2, channels)), np.zeros((2, channels, BINS), np.float32))


def in_a_row(parts: Sequence[Statistics]) -> Statistics:
    return Statistics(*(np.concatenate([getattr(p, key) for p in parts], axis=1) for key in ("low", "high", "shares")))


def measure(
    inputs: Sequence[ir.Value],
    runners: Sequence[Runner],
    sources: Sequence[ComputedTensor],
    samples: Sequence[Sample],
    progress: Progress,
) -> dict[ir.Value, Statistics]:
    by_value = {source.value: source for source in sources}
    found = {source.value: _empty(len(source.numbers)) for source in sources}
    most = max(_COUNTED // len(samples), _COUNTED_EACH)
    for index, sample in enumerate(samples):
        progress("Measuring ranges", index, len(samples))
        for value, array in trace(runners, dict(zip(inputs, sample.inputs, strict=True))):
            if (source := by_value.get(value)) is None:
                continue
            entry, rows, half = found[value], source.rows(array), index % 2
            low, high = entry.low.copy(), entry.high.copy()
            low[half], high[half] = np.minimum(low[half], rows.min(axis=1)), np.maximum(high[half], rows.max(axis=1))
            if not math.isfinite(low.min() + high.max()):
                raise _not_finite(sample, source)
            entry.move_bounds(low, high)
            entry.shares[half] += _shares(rows, low.min(axis=0), high.max(axis=0), most, index) / len(samples)

    units = [runner.unit for runner in runners]
    for unit in (unit for unit in units if unit.kind == "table"):
        for entry in (found[value] for value in read_only_by(unit, units) if value in found):
            entry.move_bounds(*useful_range(unit, entry.low, entry.high))
    if len(samples) == 1:
        for entry in found.values():
            entry.low[1], entry.high[1] = entry.low[0], entry.high[0]
    return found


def _shares(rows: Array, low: Array, high: Array, most: int, turn: int) -> Array:
    # An odd stride does not fall in step with the rows of a map.
    stride = min(rows.size // most | 1, rows.shape[1])
    rows = rows[:, turn % stride :: stride]
    widths = np.maximum(high - low, 1e-30) / BINS
    bins = (rows - low.astype("f4")[:, None]) / widths.astype("f4")[:, None]
    places = (np.clip(bins, 0, BINS - 1).astype(np.intp) + 1) * (rows != 0)
    places += (BINS + 1) * np.arange(len(rows))[:, None]
    counts = np.bincount(places.ravel(), minlength=len(rows) * (BINS + 1)).reshape(len(rows), -1)
    return np.asarray(counts[:, 1:] / rows.shape[1], np.float32)


def _not_finite(sample: Sample, source: ComputedTensor) -> DataError:
    if source.unit is None:
        return DataError(f"calibration sample {sample.name} holds NaN or infinity", "Leave it out, or mend it.")
    return DataError(
        f"layer {source.unit.name} gives NaN or infinity in FP32, on calibration sample {sample.name}",
        "`netkiln check` traces it. Check the preprocessing first.",
    )
