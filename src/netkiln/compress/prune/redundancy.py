"""How much of a tensor's channels the others predict. What they do predict is not lost with a channel."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from netkiln.compress.prune.groups import Groups
from netkiln.model.graph import Array

# Of each channel's own square: always, and times the unknowns for each equation.
_RIDGE, _RIDGE_WHEN_FEW = 1e-3, 0.3
_SORTINGS = 3


@dataclass(frozen=True)
class Moments:
    """Of a tensor's channels: the sums of x x^T and of x, over `count` positions."""

    products: Array
    sums: Array
    count: int

    def prediction(self, goes: Array) -> Array:
        """[channel that stays][one that goes], by least squares.

        It has no constant term, so it needs no bias, and holds in a convolution's padding too.
        """
        products = self.products.astype(float)
        return np.linalg.solve(self._steadied(products[np.ix_(~goes, ~goes)]), products[np.ix_(~goes, goes)])

    def covariance(self) -> Array:
        sums = self.sums.astype(float)
        # Sums in float32 leave this much of a constant channel's square.
        rounding = np.diag(1e-4 * self.products.diagonal())
        return self._steadied(self.products - np.outer(sums, sums) / self.count + rounding)

    def _steadied(self, products: Array) -> Array:
        squares = products.diagonal()
        ridge = (_RIDGE + _RIDGE_WHEN_FEW * len(squares) / self.count) * squares
        return np.asarray(products + np.diag(ridge + 1e-9 * squares.mean() + 1e-30))


def joint_effects(groups: Groups, tensors: Sequence[tuple[Array, Array, Moments | None]]) -> Array:
    """For each channel: what is lost with it once the weaker ones have gone, and the stronger stand in for them all.

    Each tensor comes as its line of channels, the effect of each position alone, and its moments.
    """
    effects, is_fixed = np.zeros(groups.count), np.ones(groups.count, bool)
    is_fixed[np.concatenate(groups.members)] = False
    for line, alone, _ in tensors:
        np.add.at(effects, line, alone)
    for _ in range(_SORTINGS):
        strengths, effects = np.where(is_fixed, np.inf, effects), np.zeros(groups.count)
        for line, alone, moments in tensors:
            order = np.argsort(-strengths[line], kind="stable")
            gains = alone[order]
            if moments:
                # Column k of the factor is what channel k tells of each later one, beyond what the earlier ones did.
                covariance = moments.covariance()[np.ix_(order, order)]
                gains = (gains / covariance.diagonal()) @ np.square(np.linalg.cholesky(covariance))
            np.add.at(effects, line[order], gains)
    return effects
