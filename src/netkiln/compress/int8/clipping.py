"""The four ways to choose where a histogram is clipped. Each takes the bins' shares and edges, and gives two bounds."""

from collections.abc import Callable

import numpy as np

from netkiln.compress.int8.units import Bounds
from netkiln.model.graph import Array

STEPS = 255
_TAIL = 1e-4
# The parts of the whole range that are tried.
_FRACTIONS = np.linspace(1, 0.15, 35)


def minmax(shares: Array, edges: Array) -> Bounds:
    return float(edges[0]), float(edges[-1])


def percentile(shares: Array, edges: Array) -> Bounds:
    """Leaves out 0.01% of the values at each end."""
    below = np.concatenate([[0], np.cumsum(shares) / shares.sum()])
    low, high = edges[np.searchsorted(below, _TAIL, "right") - 1], edges[np.searchsorted(below, 1 - _TAIL)]
    return min(0, float(low)), max(0, float(high))


def mse(shares: Array, edges: Array) -> Bounds:
    """The least squared error, of clipping and rounding together."""
    lows, highs = edges[0] * _FRACTIONS, edges[-1] * _FRACTIONS
    errors = squared_errors((edges[1:] + edges[:-1]) / 2, shares, lows, highs)
    low, high = np.unravel_index(errors.argmin(), errors.shape)
    return float(lows[low]), float(highs[high])


def squared_errors(values: Array, weights: Array, lows: Array, highs: Array, clipping_weight: float = 1.0) -> Array:
    """The error for each pair of a lower and an upper bound."""

    def beyond(sign: int, bounds: Array) -> Array:
        outside = sign * values > (sign * bounds).min()
        return np.asarray(np.square(np.maximum(sign * (values[outside] - bounds[:, None]), 0)) @ weights[outside])

    rounding = weights.sum() * np.square((highs - lows[:, None]) / STEPS) / 12
    return np.asarray(rounding + clipping_weight * (beyond(-1, lows)[:, None] + beyond(1, highs)))


def kl(shares: Array, edges: Array) -> Bounds:
    """The least Kullback-Leibler divergence between the clipped histogram and its 256 levels."""
    limits = max(-edges[0], edges[-1]) * _FRACTIONS
    starts, stops = np.searchsorted(edges, -limits * (1 + 1e-9)), np.searchsorted(edges, limits * (1 + 1e-9)) - 1
    best = int(np.argmin([_divergence(shares, start, stop) for start, stop in zip(starts, stops, strict=True)]))
    return min(0, float(edges[starts[best]])), max(0, float(edges[stops[best]]))


def _divergence(shares: Array, start: int, stop: int) -> float:
    kept = shares[start:stop]
    if len(kept) <= STEPS or not kept.any():
        return np.inf
    clipped = kept.copy()
    clipped[[0, -1]] += shares[:start].sum(), shares[stop:].sum()
    levels, filled = np.arange(len(kept)) * (STEPS + 1) // len(kept), clipped > 0
    coarse = (np.bincount(levels, kept) / np.maximum(1, np.bincount(levels, filled)))[levels]
    p, q = clipped[filled] / clipped.sum(), np.maximum(coarse[filled] / kept.sum(), 1e-12)
    return float(p @ np.log(p / q))


METHODS: dict[str, Callable[[Array, Array], Bounds]] = {
    "minmax": minmax,
    "percentile": percentile,
    "mse": mse,
    "kl": kl,
}
