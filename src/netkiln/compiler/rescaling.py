"""From integer sums to bytes: what a layer asks for, and the route of kernels/rescale.h that gives it exactly."""

from dataclasses import dataclass, replace

import numpy as np

from netkiln.compiler import structs
from netkiln.model.graph import Array

_LIMIT = 2**31


@dataclass(frozen=True, eq=False)
class Rescaling:
    """clip(((sum * multiplier + 2**(shift - 1)) >> shift) + zero, low, high). Arrays have a value for each channel."""

    # [1 or 2][channel]: a second row is for negative sums.
    multipliers: Array
    shifts: Array
    # No sum is larger in size than this.
    largest: Array
    zero: int
    low: int
    high: int
    # Whether a shift past 31 rounds in two steps, as `model.integer` says.
    twice: bool = False

    def repeated(self, times: int) -> "Rescaling":
        multipliers, shifts, largest = (np.tile(row, times) for row in (self.multipliers, self.shifts, self.largest))
        return replace(self, multipliers=multipliers, shifts=shifts, largest=largest)

    def route(self) -> tuple[structs.Rescaling, Array, Array]:
        """The route of kernels/rescale.h that is proved exact, and the multipliers and shifts that go with it."""
        multipliers, shifts, largest = (a.astype(np.int64) for a in (self.multipliers, self.shifts, self.largest))
        sizes = np.abs(multipliers).max(axis=0)
        if self.twice and (shifts > 31).any():
            return self._rounded_route(multipliers[0], shifts, largest)
        if (shifts <= 30).all() and (largest * sizes + (1 << (shifts - 1)) < _LIMIT).all():
            return self._fields("low_product", 0, largest * sizes, shifts), multipliers, shifts

        # With the multiplier as large as it can be, and the sum lifted if need be, every shift is past 32.
        spare = 31 - np.frexp(sizes)[1]
        longer = np.where(sizes > 0, shifts + spare, 62)
        lift = max(0, 33 - int(longer.min()))
        if int(largest.max()) << lift < _LIMIT:
            rest = np.minimum(longer + lift - 32, 31)
            return self._fields("high_product", lift, (largest << lift) // 2, rest), multipliers << spare, rest
        return self._fields("long_product", 0, None, shifts), multipliers, shifts

    def _rounded_route(self, multipliers: Array, shifts: Array, sums: Array) -> tuple[structs.Rescaling, Array, Array]:
        # A channel with no multiplier has the least factor that there is, which leaves nothing of its sums either.
        full, rest = np.where(multipliers > 0, multipliers, 2**30), np.where(multipliers > 0, shifts - 31, 31)
        # One that rounds only once has its sums lifted, and its products doubled for a shift by 1.
        lifts, once, rest = np.maximum(-rest, 0), rest < 1, np.maximum(rest, 1)
        lifted = np.minimum(sums << lifts, _LIMIT)
        products = (lifted * full >> 31) + 1 << once
        if full.min() < 2**30 or max(lifted.max(), (products + (1 << (rest - 1))).max()) >= _LIMIT:
            return replace(self._fields("long_product", 0, None, shifts), twice=True), multipliers[None], shifts
        rows = np.stack([full, 2 * lifts + once]) if once.any() else full[None]
        fields = self._fields("rounded_product", 0, products, rest)
        return replace(fields, leaky=len(rows) > 1, away=self.low < self.zero), rows, rest

    def uniform(self) -> structs.Rescaling:
        """For a layer whose channels share one multiplier."""
        fields, multipliers, shifts = self.route()
        return replace(fields, multiplier=multipliers.item(), shift=shifts.item())

    def _fields(self, product: structs.Product, lift: int, products: Array | None, shifts: Array) -> structs.Rescaling:
        early = products is not None and (products + ((2 * self.zero + 1) << (shifts - 1)) < _LIMIT).all()
        zeros = (self.zero, 0) if early else (0, self.zero)
        return structs.Rescaling(product, lift, *zeros, self.low, self.high, leaky=len(self.multipliers) > 1)
