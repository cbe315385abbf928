"""Outputs that are maps of the input: how they lie in their tensor, and over the photo. maps.h does the same."""

import math
from dataclasses import dataclass, fields

import numpy as np

from netkiln.model.graph import Array
from netkiln.tasks.placement import Axis, Placement
from netkiln.tasks.preprocess import interpolate

# A map's width and height are the input's, divided by strides that differ by no more than rounding and borders explain.
_LARGEST_STRIDE_RATIO = 1.25


@dataclass(frozen=True)
class Maps:
    maps: int
    height: int
    width: int
    channels_last: bool

    @property
    def in_c(self) -> str:
        """The initializer of its `nk_maps`."""
        return "{" + ", ".join(f".{field.name} = {getattr(self, field.name):d}" for field in fields(Maps)) + "}"

    def read(self, output: Array) -> Array:
        """The output as a view of maps x height x width."""
        if self.channels_last:
            return output.reshape(self.height, self.width, self.maps).transpose(2, 0, 1)
        return output.reshape(self.maps, self.height, self.width)


def readings(shape: tuple[int, ...], size: tuple[int, int]) -> list[Maps]:
    """Each way to read an output as maps of an input of this width and height, the best proportioned first."""
    width, height = size
    match shape:
        case (1, first, second, third):
            found = [Maps(first, second, third, False), Maps(third, first, second, True)]
        case (1, pixels, maps) if pixels == width * height:
            found = [Maps(maps, height, width, True)]
        case (1, maps, pixels) if pixels == width * height:
            found = [Maps(maps, height, width, False)]
        case (1, rows, columns) | (rows, columns):
            found = [Maps(1, rows, columns, False)]
        case _:
            found = []
    # 150 classes on 128x128 cells fit both ways.
    skews = {one: abs(math.log(one.height * width / (one.width * height))) for one in found}
    return [one for one in sorted(found, key=skews.__getitem__) if skews[one] <= math.log(_LARGEST_STRIDE_RATIO)]


def nearest(plane: Array, placement: Placement, unseen: float) -> Array:
    """A map's nearest cell for each of the photo's pixels, or `unseen` where a crop hid the photo."""
    seen_x, columns, _ = cells_under(placement.x, plane.shape[1])
    seen_y, rows, _ = cells_under(placement.y, plane.shape[0])
    spread = np.full(placement.source_size[::-1], unseen, plane.dtype)
    spread[seen_y, seen_x] = plane.take(columns, axis=1).take(rows, axis=0)
    return spread


def bilinear(plane: Array, placement: Placement, unseen: float) -> Array:
    """As `nearest`, in float32, from the four cells around each pixel."""
    seen_x, _, columns = cells_under(placement.x, plane.shape[1])
    seen_y, _, rows = cells_under(placement.y, plane.shape[0])
    spread = np.full(placement.source_size[::-1], unseen, np.float32)
    interpolate(plane, columns, rows, spread[None, seen_y, seen_x])
    return spread


def cells_under(axis: Axis, cells: int) -> tuple[slice, Array, Array]:
    """The photo's pixels that the network saw; for each, its cell of the map and its position among cell centres."""
    pixels = np.arange(axis.length, dtype=np.int64)
    # A pixel's centre as a fraction of the input, kept in integers so that ties fall as they do in the C.
    numerators = (2 * pixels + 1) * axis.scaled + 2 * axis.offset * axis.length
    denominator = 2 * axis.length * axis.size
    first, stop = np.searchsorted(numerators, [0, denominator]).tolist()
    numerators = numerators[first:stop] * cells
    # Cells that lie wholly in the padding must not bleed into the photo's edge.
    shown = shown_cells(axis, cells)
    positions = np.clip(numerators / denominator - 0.5, shown.start, shown.stop - 1)
    return slice(axis.start + first, axis.start + stop), numerators // denominator, positions


def shown_cells(axis: Axis, cells: int) -> slice:
    """Those that show the photo, and not padding alone."""
    return slice(axis.filled.start * cells // axis.size, (axis.filled.stop * cells - 1) // axis.size + 1)


def shown_part(maps: Array, placement: Placement | None) -> Array:
    if placement is None:
        return maps
    return maps[:, shown_cells(placement.y, maps.shape[1]), shown_cells(placement.x, maps.shape[2])]
