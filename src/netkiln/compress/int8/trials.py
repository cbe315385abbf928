"""Measures what a family's possible ranges would cost. Each half of the samples is judged by the other half's gains.

`gains` are [by the first half, by the second, by all][channel].
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from netkiln.compress.int8.clipping import METHODS, STEPS, Bounds, squared_errors
from netkiln.compress.int8.statistics import Statistics
from netkiln.model.card import Calibration
from netkiln.model.graph import Array

# Multiples of the channels' own ranges. The larger ones leave room for what other photos will bring.
_FACTORS = (0.7, 0.85, 1.0, 1.1, 1.25, 1.5, 2.0)
_MERGED_BINS = 2048

Candidates = Sequence[tuple[str, Bounds]]


@dataclass(frozen=True)
class Trial:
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
