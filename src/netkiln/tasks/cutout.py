"""One object's pixels. Hundreds of masks of a large photo would take gigabytes, so each is drawn when asked for."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from netkiln.model.graph import Array

# Bands of rows this small stay in the cache.
_BAND_VALUES = 1 << 15


@dataclass(frozen=True, eq=False)
class Cutout:
    """The pixels of a frame in the photo where a small map, resized bilinearly, exceeds 0."""

    values: Array
    # Where each row and column of the frame lies in `values`.
    rows: Array
    columns: Array
    left: int
    top: int
    # The photo's width and height.
    size: tuple[int, int]

    @classmethod
    def of(cls, mask: Array) -> Self:
        """From a mask of the photo's size."""
        found = (np.flatnonzero(mask.any(axis=axis)) for axis in (1, 0))
        (top, bottom), (left, right) = ((int(at[0]), int(at[-1]) + 1) if len(at) else (0, 0) for at in found)
        values = np.where(mask[top:bottom, left:right], np.int8(1), np.int8(-1))
        rows, columns = (np.arange(side, dtype=np.float32) for side in values.shape)
        return cls(values, rows, columns, left, top, (mask.shape[1], mask.shape[0]))

    @property
    def frame(self) -> tuple[slice, slice]:
        """The rows and columns of the photo that `crop` covers."""
        return slice(self.top, self.top + len(self.rows)), slice(self.left, self.left + len(self.columns))

    def crop(self) -> Array:
        return self._at(self.rows)

    def whole(self) -> Array:
        mask = np.zeros(self.size[::-1], bool)
        mask[self.frame] = self.crop()
        return mask

    @property
    def pixels(self) -> int:
        return int(np.count_nonzero(self.crop()))

    @property
    def is_empty(self) -> bool:
        if not (len(self.rows) and len(self.columns) and self.values.max() > 0):
            return True
        # One row, the nearest to the map's peak, nearly always settles it.
        nearest = np.abs(self.rows - self.values.argmax() // self.values.shape[1]).argmin()
        return not (self._at(self.rows[nearest, None]).any() or self.crop().any())

    def _at(self, rows: Array) -> Array:
        if not (len(rows) and len(self.columns)):
            return np.zeros((len(rows), len(self.columns)), bool)
        first = int(rows[0])
        values, before = self.values[first : int(rows[-1]) + 2].astype(np.float32), self.columns.astype(np.intp)
        wide = values[:, before] + _slopes(values, axis=1)[:, before] * (self.columns - np.floor(self.columns))
        slopes, cuts = np.ascontiguousarray(_slopes(wide, axis=0)), np.ascontiguousarray(-wide)
        above, shares = rows.astype(np.intp) - first, (rows - np.floor(rows))[:, None]
        inside, step = np.empty((len(rows), len(before)), bool), max(1, _BAND_VALUES // len(before))
        for start in range(0, len(rows), step):
            band = slice(start, start + step)
            rises = slopes[above[band]]
            rises *= shares[band]
            np.greater(rises, cuts[above[band]], out=inside[band])
        return inside


def _slopes(values: Array, axis: int) -> Array:
    """From each value to the next; the last has none."""
    return np.diff(values, axis=axis, append=values.take([-1], axis))
