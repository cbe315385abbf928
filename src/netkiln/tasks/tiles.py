"""Covers a large image with overlapping tiles, and blends their scores so that no seam shows."""

import itertools
import math
from collections.abc import Callable, Iterator

import cv2
import numpy as np

from netkiln.model.graph import Array

# Shares of a tile's side. Its rim, where the network saw padding in place of the picture, counts for nothing;
# inside the rim, one tile fades into the next.
_RIM = 1 / 8
_FADE = 1 / 4
# Tiles start on multiples of the largest usual stride, so that pooling falls on the same pixels in each.
_STRIDE = 32


def blended_bands(rgb: Array, size: tuple[int, int], maps_of: Callable[[Array], Array]) -> Iterator[Array]:
    """The image's maps (count x rows x width), a band at a time from the top, so that no more is in memory.

    `maps_of` gives the maps of one RGB tile of `size` (width, height).
    """
    (width, height), (image_height, image_width) = size, rgb.shape[:2]
    if image_height < height or image_width < width:
        rgb = np.pad(rgb, ((0, max(height - image_height, 0)), (0, max(width - image_width, 0)), (0, 0)), "symmetric")
    tops, lefts = _starts(rgb.shape[0], height), _starts(rgb.shape[1], width)
    row_weights, column_weights = _weights(tops, height), _weights(lefts, width)
    band: Array = np.zeros(0, np.float32)
    for top, next_top, row_weight in zip(tops, [*tops[1:], image_height], row_weights, strict=True):
        for left, column_weight in zip(lefts, column_weights, strict=True):
            maps = maps_of(rgb[top : top + height, left : left + width])
            if not band.size:
                band = np.zeros((len(maps), height, rgb.shape[1]), np.float32)
            weight = np.outer(row_weight, column_weight)
            for plane, total in zip(maps, band, strict=True):
                total[:, left : left + width] += weight * cv2.resize(plane, size)
        finished = next_top - top
        yield band[:, :finished, :image_width]
        for total in band:
            total[: height - finished] = total[finished:]
            total[height - finished :] = 0


def _starts(length: int, tile: int) -> list[int]:
    step = max(1, math.floor(tile * (1 - 2 * _RIM - _FADE)))
    unit = min(_STRIDE, 1 << max(step.bit_length() - 2, 0))
    return [*range(0, length - tile, step - step % unit), length - tile]


def _weights(starts: list[int], tile: int) -> list[Array]:
    """Each tile's weights along one axis. At every pixel, those of the tiles over it sum to 1."""
    rising = np.clip(((np.arange(tile) + 0.5) / tile - _RIM) / _FADE, 0, 1)
    # At the image's own edge there is no neighbour, and the padding is what one whole pass would see too.
    windows = [np.ones(tile) for _ in starts]
    for before, after in itertools.pairwise(windows):
        before *= rising[::-1]
        after *= rising
    total = np.zeros(starts[-1] + tile)
    for start, window in zip(starts, windows, strict=True):
        total[start : start + tile] += window
    return [(window / total[start:][:tile]).astype(np.float32) for start, window in zip(starts, windows, strict=True)]
