"""What calibration measures: each channel's extremes, then its histogram. Samples stream past and are not kept.

Even and odd samples are counted apart, so that a range fitted to one half can be tried on the other.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from netkiln.compress.int8.channels import Source
from netkiln.compress.int8.clipping import STEPS
from netkiln.compress.int8.tables import is_sole_reader, useful_range
from netkiln.compress.int8.units import Runner, trace
from netkiln.errors import DataError
from netkiln.model.graph import Array
from netkiln.progress import Progress
from netkiln.tasks.samples import Sample

BINS = 128
# A larger map is thinned for its histogram, but never for its extremes.
_MOST_COUNTED = 2**17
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
        return np.linspace(self.low.min(axis=0), self.high.max(axis=0), BINS + 1, axis=1)

    @property
    def centres(self) -> Array:
        edges = self.edges
        return np.asarray((edges[:, 1:] + edges[:, :-1]) / 2)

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

    def __getitem__(self, channels: Array) -> "Statistics":
        return Statistics(self.low[:, channels], self.high[:, channels], self.shares[:, channels])


def _empty(channels: int) -> Statistics:
    return Statistics(np.zeros((2, channels)), np.zeros((2, channels)), np.zeros((2, channels, BINS), np.float32))


def in_a_row(parts: Sequence[Statistics]) -> Statistics:
    return Statistics(*(np.concatenate([getattr(p, key) for p in parts], axis=1) for key in ("low", "high", "shares")))


def measure(
    inputs: Sequence[ir.Value],
    runners: Sequence[Runner],
    sources: Sequence[Source],
    samples: Sequence[Sample],
    progress: Progress,
) -> dict[ir.Value, Statistics]:
    by_value = {source.value: source for source in sources}
    found = {source.value: _empty(len(source.numbers)) for source in sources}

    def stream(stage: str) -> Iterator[tuple[int, Source, Array]]:
        for index, sample in enumerate(samples):
            progress(stage, index, len(samples))
            for value, array in trace(runners, dict(zip(inputs, sample.inputs, strict=True))):
                if source := by_value.get(value):
                    yield index, source, source.rows(array)

    for index, source, rows in stream("Measuring ranges"):
        low, high = found[source.value].low[index % 2], found[source.value].high[index % 2]
        np.minimum(low, rows.min(axis=1), out=low)
        np.maximum(high, rows.max(axis=1), out=high)
        if not math.isfinite(low.min() + high.max()):
            raise _not_finite(samples[index], source)
    for unit in (runner.unit for runner in runners):
        if unit.kind == "table" and is_sole_reader(unit) and (entry := found.get(unit.inputs[0])):
            entry.low[:], entry.high[:] = useful_range(unit, entry.low, entry.high)

    for index, source, rows in stream("Counting histograms"):
        entry = found[source.value]
        entry.shares[index % 2] += _shares(rows, entry.low.min(axis=0), entry.high.max(axis=0), index) / len(samples)
    if len(samples) == 1:
        for entry in found.values():
            entry.low[1], entry.high[1] = entry.low[0], entry.high[0]
    return found


def _shares(rows: Array, low: Array, high: Array, turn: int) -> Array:
    # An odd stride does not fall in step with the rows of a map.
    stride = min(rows.size // _MOST_COUNTED | 1, rows.shape[1])
    rows = rows[:, turn % stride :: stride]
    widths = np.maximum(high - low, 1e-30) / BINS
    bins = (rows - low.astype("f4")[:, None]) / widths.astype("f4")[:, None]
    places = (np.clip(bins, 0, BINS - 1).astype(np.intp) + 1) * (rows != 0)
    places += (BINS + 1) * np.arange(len(rows))[:, None]
    counts = np.bincount(places.ravel(), minlength=len(rows) * (BINS + 1)).reshape(len(rows), -1)
    return np.asarray(counts[:, 1:] / rows.shape[1], np.float32)


def _not_finite(sample: Sample, source: Source) -> DataError:
    if source.unit is None:
        return DataError(f"calibration sample {sample.name} holds NaN or infinity", "Leave it out, or mend it.")
    return DataError(
        f"layer {source.unit.name} gives NaN or infinity in FP32, on calibration sample {sample.name}",
        "`netkiln check` traces it. Check the preprocessing first.",
    )
