"""Tells weights that come straight from an initialiser from weights that training has shaped."""

import numpy as np

from netkiln.model.graph import Array

# Smaller layers cannot be told apart, and a sample of a larger one is enough.
_FEWEST_VALUES = 200
_MOST_VALUES = 200_000
# Standard errors by which a statistic may stray from what independent draws give.
_CHANCE = 4.0


def looks_drawn(filters: Array) -> bool | None:
    """Whether the weights, one row to a filter, pass for independent draws; None if they are too few to say.

    Training gives each filter and each input its own mean and strength, and makes neighbouring taps alike.
    """
    if filters.size < _FEWEST_VALUES:
        return None
    sample = filters[: max(2, _MOST_VALUES // filters.shape[1])].astype(np.float64)
    if sample.min() == sample.max():
        return True
    sample = (sample - sample.mean()) / sample.std()
    flat = sample.ravel()
    neighbours = abs(np.mean(flat[1:] * flat[:-1])) * flat.size**0.5
    spreads = [_excess_spread(rows) for moment in (sample, sample**2) for rows in (moment, moment.T)]
    return bool(max(neighbours, *spreads) < _CHANCE)


def _excess_spread(rows: Array) -> float:
    """How much more the rows' means differ than chance explains, in standard errors of a chi-squared statistic."""
    count, length = rows.shape
    if count < 2 or length < 2 or not rows.var():
        return 0.0
    ratio = rows.mean(axis=1).var(ddof=1) * length / rows.var()
    return float((ratio - 1) * ((count - 1) / 2) ** 0.5)
