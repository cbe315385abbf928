"""All that is learned about one tensor as the samples go by, in constant memory: its errors, range and clipping."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from netkiln.checking.agreement import decibels
from netkiln.checking.pairing import Tap
from netkiln.checking.results import NCSDK_LIMITS, Cause, Clipping, Errors, Histogram, LayerCheck, Status
from netkiln.checking.ties import near_ties
from netkiln.model.graph import Array, name_of
from netkiln.passes.integer.grids import Grid
from netkiln.tasks.samples import Sample

# INT8 has no tolerance. This only tells near-ties apart in its figures: about two steps.
_INT8_TIE = 0.005
# NCSDK counts a value as wrong beyond this fraction of the largest.
_WRONG = 0.02
_BINS = 96
# The histogram reaches this many times as far from zero as the grid.
_REACH = 1.5


class Extent:
    """The range of a tensor's finite values, and the count of the others."""

    def __init__(self) -> None:
        self.low, self.high, self.non_finite = math.inf, -math.inf, 0

    def add(self, array: Array) -> tuple[float, int]:
        """Returns this array's largest finite magnitude, and its count of NaN and infinity."""
        low, high, others = float(array.min()), float(array.max()), 0
        if not math.isfinite(high - low):
            finite = array[np.isfinite(array)]
            low, high = float(finite.min(initial=math.inf)), float(finite.max(initial=-math.inf))
            others = array.size - finite.size
        self.low, self.high, self.non_finite = min(self.low, low), max(self.high, high), self.non_finite + others
        return max(-low, high, 0.0), others

    @property
    def range(self) -> tuple[float, float]:
        return (self.low, self.high) if self.low <= self.high else (math.nan, math.nan)

    @property
    def peak(self) -> float:
        return max(-self.low, self.high, 0.0)


class ErrorTally:
    def __init__(self) -> None:
        self.actual, self.expected = Extent(), Extent()
        self.count = 0
        # Energies: of the reference, of the error, and of the error where the subject is stuck at its own extreme.
        self.signal = self.noise = self.saturated = 0.0
        self.largest_error = 0.0
        self.worst_image = ""
        self.worst_path: Path | None = None
        self._worst = (-1, 0.0)
        self._overlap = 0.0
        self._figures = np.zeros(5)

    def add(self, sample: Sample, actual: Array, expected: Array, tolerance: float = math.inf) -> None:
        """Beyond `tolerance`, it also looks for saturation."""
        actual, expected = (np.asarray(array, np.float32).ravel() for array in (actual, expected))
        (_, ours), (peak, theirs) = self.actual.add(actual), self.expected.add(expected)
        # Working in units of the largest value keeps squares within float32.
        unit = peak or 1.0
        with np.errstate(all="ignore"):
            wanted, difference = expected / np.float32(unit), (actual - expected) / np.float32(unit)
            if ours or theirs:
                # The same infinity on both sides is no error: attention masks hold it on purpose.
                difference[actual == expected] = 0
                difference[~np.isfinite(difference)] = np.nan
                wanted[~np.isfinite(wanted)] = 0
            noise = float(difference @ difference)
            self._overlap += float(difference @ wanted) * unit**2
            size = np.abs(difference)
            largest, total = float(size.max()), float(size.sum())
            wrong = np.count_nonzero(size > (_WRONG if peak else 0))
            if largest > tolerance:
                self.saturated += _saturated(actual, difference) * unit**2
        self.count += size.size
        self.signal += float(wanted @ wanted) * unit**2
        self.noise += noise * unit**2
        self.largest_error = float(np.maximum(self.largest_error, largest * unit))

        shares = [largest, total / size.size, math.sqrt(noise / size.size)]
        most, mean, l2 = shares if peak else [math.inf if share > 0 else share for share in shares]
        figures = [100 * most, 100 * mean, 100 * wrong / size.size, 100 * l2, total * unit]
        self._figures = np.maximum(self._figures, figures)
        if (rank := (ours, math.inf if math.isnan(most) else most)) > self._worst:
            self._worst, self.worst_image, self.worst_path = rank, sample.name, sample.path

    @property
    def rms(self) -> float:
        """Of the reference."""
        return math.sqrt(self.signal / self.count) if self.count else 0.0

    @property
    def snr_db(self) -> float:
        return math.nan if math.isnan(self.noise) else decibels(self.signal, self.noise)

    def relative_to(self, peak: float) -> float:
        return self.largest_error / peak if peak else math.inf if self.largest_error > 0 else self.largest_error

    def result(self, *, of_indices: bool = False) -> Errors:
        max_error, mean_error, wrong_values, l2_error, sum_difference = figures = self._figures.tolist()
        energy = self.signal + 2 * self._overlap + self.noise
        if self.signal > 0 and energy > 0:
            cosine = float(np.clip((self.signal + self._overlap) / math.sqrt(self.signal) / math.sqrt(energy), -1, 1))
        else:
            cosine = math.nan if math.isnan(self.noise) else float(self.noise == 0)
        return Errors(
            max_error=max_error,
            mean_error=mean_error,
            wrong_values=wrong_values,
            l2_error=l2_error,
            sum_difference=sum_difference,
            ncsdk_passed=all(figure <= limit for figure, limit in zip(figures, NCSDK_LIMITS.values(), strict=False)),
            relative_error=self.noise / self.count if of_indices else self.relative_to(self.expected.peak),
            snr_db=self.snr_db,
            cosine=cosine,
        )


def _saturated(actual: Array, difference: Array) -> float:
    """The error's energy where several values sit at the subject's extreme, and the reference goes further."""
    energy = 0.0
    for extreme, beyond in ((actual.max(), difference < 0), (actual.min(), difference > 0)):
        stuck = difference[(actual == extreme) & beyond]
        # Zero is where ReLU and dead layers end anyway.
        if extreme and stuck.size > 1 and actual.min() < actual.max():
            energy += float(stuck @ stuck)
    return energy


class ClippingTally:
    def __init__(self, grid: Grid) -> None:
        limits = np.iinfo(grid.dtype)
        ends = np.stack([grid.real(np.array(limit)) for limit in (limits.min, limits.max)])
        self._low, self._high = ends.min(axis=0).astype(np.float32), ends.max(axis=0).astype(np.float32)
        self._step = np.abs(grid.scale).astype(np.float32)
        widest = int(np.argmax(self._high - self._low))
        self._ends = float(self._low.flat[widest]), float(self._high.flat[widest])
        self._span = _REACH * min(self._ends[0], 0), _REACH * max(self._ends[1], 0)
        self._counts = np.zeros(_BINS, np.int64)
        self._clipped = 0
        self.per_channel = not grid.is_scalar
        # The energies of the two kinds of error.
        self.cut_off = self.rounded = 0.0

    def add(self, expected: Array) -> None:
        values = np.nan_to_num(expected, posinf=0, neginf=0)
        kept = values.clip(self._low, self._high)
        excess = values - kept
        self._clipped += int(np.count_nonzero(np.abs(excess) > self._step / 2))
        self.cut_off += float(np.vdot(excess, excess))
        rest = kept - np.rint(kept / self._step) * self._step
        self.rounded += float(np.vdot(rest, rest))
        low, high = self._span
        bins = ((values - low) * (_BINS / (high - low))).clip(0, _BINS - 1)
        self._counts += np.bincount(bins.astype(np.intp).ravel(), minlength=_BINS)

    def result(self) -> Clipping:
        histogram = Histogram(*self._span, tuple(self._counts.tolist()))
        return Clipping(*self._ends, self._clipped / max(int(self._counts.sum()), 1), histogram)


class LayerTally:
    """Arrays are in their true scale. `expected` holds all the reference's tensors."""

    def __init__(self, tap: Tap, tolerance: float | None) -> None:
        self.tap, self._tolerance = tap, tolerance
        self.accumulated, self.own = ErrorTally(), ErrorTally()
        # Where the tensor ends a fused step, `own` covers that whole step, and this the last layer alone.
        self.alone = ErrorTally()
        self.fused = False
        self.near_ties = 0
        self.clipping = ClippingTally(tap.stored.grid) if tap.stored.grid else None
        self._indices = Extent(), Extent()

    def add_accumulated(self, sample: Sample, actual: Array, expected: Mapping[str, Array]) -> None:
        self.near_ties += self._add(self.accumulated, sample, actual, expected, math.inf)
        if self.tap.chooser:
            self._indices[0].add(actual)
            self._indices[1].add(expected[self.tap.counterpart])
        if self.clipping:
            self.clipping.add(expected[self.tap.counterpart].reshape(actual.shape))

    def add_own(self, sample: Sample, actual: Array, expected: Mapping[str, Array], *, alone: bool = False) -> None:
        self._add(self.alone if alone else self.own, sample, actual, expected, self._tolerance or math.inf)

    def _add(
        self, errors: ErrorTally, sample: Sample, actual: Array, expected: Mapping[str, Array], tolerance: float
    ) -> int:
        """Returns the number of near-ties."""
        wanted, node = expected[self.tap.counterpart], self.tap.chooser
        if node is None:
            errors.add(sample, actual, wanted, tolerance)
            return 0
        actual, source = actual.reshape(wanted.shape), expected.get(name_of(node.inputs[0]))
        tied = False if source is None else near_ties(node, source, actual, wanted, self._tolerance or _INT8_TIE)
        errors.add(sample, (actual == wanted) | tied, np.ones(wanted.shape))
        return int(np.count_nonzero(tied))

    def result(self, status: Status, cause: Cause | None, worst: Sample | None) -> LayerCheck:
        """`worst` overrides the sample with the largest error."""
        stored, of_indices = self.tap.stored, self.tap.chooser is not None
        actual, expected = self._indices if of_indices else (self.accumulated.actual, self.accumulated.expected)
        errors = self.accumulated if status == "inherited" else self.own
        worst = worst or Sample(errors.worst_image, [], errors.worst_path)
        return LayerCheck(
            name=self.tap.name,
            tensor=stored.tensor,
            op=stored.layer.op_type.removeprefix("Integer") if stored.layer else "Input",
            shape=stored.shape,
            status=status,
            cause=cause,
            range=actual.range,
            reference_range=expected.range,
            non_finite=actual.non_finite,
            scale=stored.scale,
            accumulated=self.accumulated.result(of_indices=of_indices),
            own=self.own.result(of_indices=of_indices),
            worst_image=worst.name,
            worst_path=worst.path,
            fused=self.fused,
            near_ties=self.near_ties,
            clipping=self.clipping.result() if self.clipping else None,
        )
