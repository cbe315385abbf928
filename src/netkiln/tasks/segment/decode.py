"""From a segmenter's output to a class for each pixel of the photo. mask.h does the same."""

from dataclasses import dataclass

import numpy as np

from netkiln.model.graph import Array
from netkiln.tasks.class_scores import logit
from netkiln.tasks.placement import Axis, Placement, unmoved
from netkiln.tasks.preprocess import interpolate
from netkiln.tasks.results import Prediction


@dataclass(frozen=True)
class Maps:
    """The first output holds a map for each class, one map for the second of two, or with `indices` class numbers."""

    maps: int
    height: int
    width: int
    channels_last: bool
    indices: bool
    logits: bool
    classes: int
    input_size: tuple[int, int]

    @property
    def dtype(self) -> type[np.uint8 | np.uint16]:
        return np.uint8 if self.classes <= np.iinfo(np.uint8).max else np.uint16

    def read(self, output: Array) -> Array:
        """The output as a view of maps x height x width."""
        if self.channels_last:
            return output.reshape(self.height, self.width, self.maps).transpose(2, 0, 1)
        return output.reshape(self.maps, self.height, self.width)

    def decode(self, output: Array, placement: Placement | None, score: float) -> Prediction:
        """Many classes: the best class of the nearest cell. One map: resized bilinearly, then cut at `score`."""
        dtype, maps, placement = self.dtype, self.read(output), placement or unmoved(self.input_size)
        seen_x, columns, column_positions = _cells_under(placement.x, self.width)
        seen_y, rows, row_positions = _cells_under(placement.y, self.height)
        mask = np.full(placement.source_size[::-1], np.iinfo(dtype).max, dtype)
        if self.maps == 1 and not self.indices:
            cut = logit(score) if self.logits else score
            mask[seen_y, seen_x] = interpolate(maps[0], column_positions, row_positions)[0] > cut
        else:
            best = maps[0].astype(dtype) if self.indices else _best_class(maps, dtype)
            mask[seen_y, seen_x] = best.take(columns, axis=1).take(rows, axis=0)
        return Prediction("segment", mask=mask)


def _best_class(maps: Array, dtype: type[np.unsignedinteger]) -> Array:
    if not maps.flags.c_contiguous:
        return np.asarray(maps.argmax(axis=0), dtype)
    # argmax would first transpose the whole output. Counting the maps before the first best one reads it in order.
    highest = maps.max(axis=0)
    best, searching = np.zeros(highest.shape, dtype), np.ones(highest.shape, bool)
    for plane in maps[:-1]:
        searching &= plane != highest
        best += searching
    return best


def _cells_under(axis: Axis, cells: int) -> tuple[slice, Array, Array]:
    """The photo's pixels that the network saw; for each, its cell of the map and its position among cell centres."""
    pixels = np.arange(axis.length, dtype=np.int64)
    # A pixel's centre as a fraction of the input, kept in integers so that ties fall as they do in the C.
    numerators = (2 * pixels + 1) * axis.scaled + 2 * axis.offset * axis.length
    denominator = 2 * axis.length * axis.size
    first, stop = np.searchsorted(numerators, [0, denominator]).tolist()
    numerators = numerators[first:stop] * cells
    # Cells that lie wholly in the padding must not bleed into the photo's edge.
    lowest, highest = axis.filled.start * cells // axis.size, (axis.filled.stop * cells - 1) // axis.size
    positions = np.clip(numerators / denominator - 0.5, lowest, highest)
    return slice(axis.start + first, axis.start + stop), numerators // denominator, positions
