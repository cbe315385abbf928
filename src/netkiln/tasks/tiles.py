"""Covers a photo with overlapping tiles, and joins their maps so that no seam shows. tiles.h does the same."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from netkiln.model.graph import Array

# Shares of a tile's side, for a network that sees further than a tile could allow for.
_RIM, _FADE = 1 / 8, 1 / 4
# Those tiles start on multiples of the largest usual stride, so that pooling falls on the same pixels in each.
_STRIDE = 32


@dataclass(frozen=True)
class Tile:
    # The photo's pixel that it starts at. Outside the photo, it sees the photo mirrored.
    start: int
    # The first pixel of the result that it counts for, and its weight at each from there on.
    first: int
    weights: Array


@dataclass(frozen=True)
class Tiling:
    """Along one axis. A tile of `size` pixels gives `span`, which lie `scale` times as far along the result."""

    size: int
    span: int
    scale: int
    # Of the result. A tile's rim, where the network saw padding in place of the picture, counts for nothing. Inside
    # the rim, one tile fades into the next. With no fade, the rim is all that padding can reach.
    rim: int
    fade: int
    # Tiles start `step` pixels apart. The last one ends with the photo, or as soon after it as `stride` allows.
    stride: int
    step: int

    @classmethod
    def blended(cls, size: int, span: int, scale: int = 1) -> Self:
        rim, fade = int(span * _RIM), int(span * _FADE)
        step = max(1, (span - 2 * rim - fade) // scale)
        unit = min(_STRIDE, 1 << max(step.bit_length() - 2, 0))
        return cls(size, span, scale, rim, fade, 1, step - step % unit)

    @classmethod
    def exact(cls, size: int, span: int, scale: int, rim: int, stride: int) -> Self | None:
        """Tiles that give what one whole pass would. None where their rims would leave less than a quarter."""
        step = (span - 2 * rim) // (scale * stride) * stride
        return cls(size, span, scale, rim, 0, stride, step) if 4 * step >= size else None

    def made(self, length: int) -> int:
        """The result's length for a photo's."""
        return self.span + (length - self.size) * self.scale

    def starts(self, length: int) -> list[int]:
        last = length - self.size + (self.size - length) % self.stride
        if last >= 0:
            return [*range(0, last, self.step), last]
        # A photo that is smaller than the tile has its true edge only where it touches the tile's, so it takes two.
        return [0] if self.fade else [0, last]

    def tiles(self, length: int) -> list[Tile]:
        starts, made = self.starts(length), self.made(length)
        ends = (start * self.scale + self.span - self.rim - self.fade for start in starts[:-1])
        seams = [made // 2] if starts[-1] < 0 else [min(end, made) for end in ends]
        rising = (np.arange(self.fade, dtype=np.float32) + 0.5) / max(self.fade, 1)
        tiles: list[Tile] = []
        for start, first, stop in zip(starts, [0, *seams], [*seams, made], strict=True):
            weights = np.concatenate([np.ones(stop - first, np.float32), 1 - rising])[: made - first]
            if tiles:
                weights[: self.fade] *= rising[: len(weights)]
            tiles.append(Tile(start, first, weights))
        return tiles


def tiled_pixels(x: Tiling, y: Tiling, size: tuple[int, int]) -> int:
    """How many the network takes in, for a photo of this width and height."""
    return math.prod(len(axis.starts(length)) * axis.size for axis, length in zip((x, y), size, strict=True))


def blended_bands(photo: Array, x: Tiling, y: Tiling, maps_of: Callable[[Array], Array]) -> Iterator[Array]:
    """The photo's maps (count x rows x width), a band at a time from the top, so that no more is in memory.

    `maps_of` gives the maps of one tile's pixels.
    """
    height, width = photo.shape[:2]
    columns, rows = x.tiles(width), y.tiles(height)
    fading: Array | None = None
    for row, stop in zip(rows, [*(row.first for row in rows[1:]), y.made(height)], strict=True):
        strip = mirrored(photo, row.start, y.size, axis=0)
        band = None
        for column in columns:
            maps = maps_of(mirrored(strip, column.start, x.size, axis=1))
            top, left = row.first - row.start * y.scale, column.first - column.start * x.scale
            kept = maps[:, top : top + len(row.weights), left : left + len(column.weights)]
            if band is None:
                band = np.zeros((len(maps), len(row.weights), x.made(width)), np.float32)
            weighted = kept * np.outer(row.weights, column.weights) if x.fade or y.fade else kept
            band[:, :, column.first : column.first + len(column.weights)] += weighted
        assert band is not None
        if fading is not None:
            band[:, : fading.shape[1]] += fading
        fading = band[:, stop - row.first :].copy()
        if stop > row.first:
            yield band[:, : stop - row.first]


def mirrored(photo: Array, start: int, count: int, axis: int) -> Array:
    """`count` rows or columns from `start`, of the photo with its mirror images on either side."""
    length = photo.shape[axis]
    if 0 <= start <= length - count:
        return photo[:, start : start + count] if axis else photo[start : start + count]
    places = np.arange(start, start + count) % (2 * length)
    return np.asarray(photo.take(np.minimum(places, 2 * length - 1 - places), axis))
