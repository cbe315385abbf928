"""What an INT8 grid does to the reference's values: what it cuts off, and what it rounds away."""

import numpy as np

from netkiln.checking.results import Clipping, Histogram
from netkiln.model.graph import Array
from netkiln.passes.integer.grids import Grid

_BINS = 96
# The histogram reaches this many times as far from zero as the grid.
_REACH = 1.5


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
        self.cut_off += _energy(excess)
        self.rounded += _energy(kept - np.rint(kept / self._step) * self._step)
        low, high = self._span
        bins = ((values - low) * (_BINS / (high - low))).clip(0, _BINS - 1)
        self._counts += np.bincount(bins.astype(np.intp).ravel(), minlength=_BINS)

    def result(self) -> Clipping:
        histogram = Histogram(*self._span, tuple(self._counts.tolist()))
        return Clipping(*self._ends, self._clipped / max(int(self._counts.sum()), 1), histogram)


def _energy(array: Array) -> float:
    return float(np.vdot(array, array))
