"""Integer unknowns under bounds on their differences, taken in order of importance."""

import math

import numpy as np


class Bounds:
    """Unknown 0 is zero itself, so a difference from it is a plain bound.

    The tightest bound on every difference is kept (all-pairs shortest paths), so a contradiction shows at once, and
    any value within an unknown's bounds leaves the others solvable.
    """

    def __init__(self, unknowns: int) -> None:
        self._most = np.full((unknowns, unknowns), np.inf)
        np.fill_diagonal(self._most, 0)

    def limit(self, first: int, second: int, most: float) -> bool:
        """Requires first - second <= most, unless earlier bounds rule that out. Returns whether it now holds."""
        if most >= self._most[first, second]:
            return True
        most = math.floor(most)
        if most + self._most[second, first] < 0:
            return False
        # Only paths that now reach `second` sooner, and leave `first` sooner, can change. That is rarely many of both.
        arriving, leaving = self._most[:, first] + most, self._most[second]
        rows, columns = np.ix_(arriving < self._most[:, second], most + leaving < self._most[first])
        self._most[rows, columns] = np.minimum(self._most[rows, columns], arriving[rows] + leaving[columns])
        return True

    def allows(self, unknown: int, value: int) -> bool:
        return bool(-self._most[0, unknown] <= value <= self._most[unknown, 0])

    def settle(self, unknown: int, wanted: int) -> int:
        """Fixes an unknown as near to `wanted` as its bounds allow."""
        value = int(np.clip(wanted, -self._most[0, unknown], self._most[unknown, 0]))
        self.limit(unknown, 0, value)
        self.limit(0, unknown, -value)
        return value
