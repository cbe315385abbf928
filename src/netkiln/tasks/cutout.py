"""One object's pixels. Hundreds of masks of a large photo would take gigabytes, so each is drawn when asked for."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from netkiln.model.graph import Array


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
        wide = _between(self.values[first : int(rows[-1]) + 2].T.astype(np.float32), self.columns)
        return _between(np.ascontiguousarray(wide.T), rows - first) > 0


def _between(rows: Array, places: Array) -> Array:
    """The rows at fractional places."""
    before = places.astype(np.intp)
    found: Array = np.diff(rows, axis=0, append=rows[-1:])[before]
    found *= (places - np.floor(places))[:, None]
    found += rows[before]
    return found
