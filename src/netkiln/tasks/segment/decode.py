"""From a segmenter's output to a class for each pixel: in one pass, as mask.h does, or over tiles or dropout."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import cv2
import numpy as np

from netkiln.model import Model
from netkiln.model.graph import Array
from netkiln.passes.sampling import draw_masks
from netkiln.tasks.base import Answer, require_finite
from netkiln.tasks.class_scores import logit, sigmoid, softmax
from netkiln.tasks.conventions import preprocessing_of
from netkiln.tasks.maps import Maps, bilinear, cells_under, nearest
from netkiln.tasks.placement import Placement, unmoved
from netkiln.tasks.preprocess import neighbours, to_input
from netkiln.tasks.results import Prediction
from netkiln.tasks.tiles import Tiling, blended_bands

# Stands for a score of minus infinity, which cannot be interpolated.
_RULED_OUT = -1e30


@dataclass(frozen=True)
class MapLayout(Maps):
    """The first output holds a map for each class, one map for the second of two, or with `indices` class numbers."""

    indices: bool
    logits: bool
    classes: int
    input_size: tuple[int, int]

    @property
    def dtype(self) -> type[np.uint8 | np.uint16]:
        return np.uint8 if self.classes <= np.iinfo(np.uint8).max else np.uint16

    @property
    def is_coarse(self) -> bool:
        """Whether it has scores for many classes, in maps smaller than the input."""
        return self.maps > 1 and not self.indices and self.width * self.height < math.prod(self.input_size)

    def decode(self, output: Array, placement: Placement | None, score: float) -> Prediction:
        """Coarse maps, or a lone one, are resized bilinearly first. Otherwise a pixel has its nearest cell's class."""
        maps, placement = self.read(output), placement or unmoved(self.input_size)
        unseen = np.iinfo(self.dtype).max
        if self.maps == 1 and not self.indices:
            scores = bilinear(np.maximum(maps[0], _RULED_OUT, dtype=np.float32), placement, math.nan)
            mask = (scores > (logit(score) if self.logits else score)).astype(self.dtype)
            mask[np.isnan(scores)] = unseen
            return Prediction("segment", mask=mask)
        best = maps[0].astype(self.dtype) if self.indices else _best_class(maps, self.dtype)
        mask = nearest(best, placement, unseen)
        if self.is_coarse:
            _refine_borders(mask, maps, best, placement)
        return Prediction("segment", mask=mask)


def _refine_borders(mask: Array, maps: Array, best: Array, placement: Placement) -> None:
    """Gives each pixel the best class of the resized maps. One that wins in all four cells around it has it already."""
    seen_x, _, columns = cells_under(placement.x, maps.shape[2])
    seen_y, _, rows = cells_under(placement.y, maps.shape[1])
    left, right, across = neighbours(columns, maps.shape[2])
    cells = np.maximum(maps.transpose(1, 2, 0), _RULED_OUT, dtype=np.float32, order="C")
    differs = (best != np.roll(best, -1, axis=1))[:, left]
    for line, above, below, down in zip(mask[seen_y, seen_x], *neighbours(rows, maps.shape[1]), strict=True):
        border = np.flatnonzero(differs[above] | differs[below] | (best[above] != best[below])[left])
        if border.size:
            mixed = cells[above] + (cells[below] - cells[above]) * down
            low = mixed[left[border]]
            line[border] = (low + (mixed[right[border]] - low) * across[border, None]).argmax(axis=1)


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


@dataclass(frozen=True)
class Passes:
    # With `samples`, the engine takes dropout masks after the image, and `model` is the network without them.
    engine: Callable[..., list[Array]]
    model: Model
    layout: MapLayout
    score: float
    samples: int | None
    seed: int

    def run(self, pixels: Array, *, tile: bool) -> Callable[[], Answer]:
        if tile:
            answer = self._tiled(pixels)
            return lambda: answer
        tensor, placement = to_input(pixels, preprocessing_of(self.model), self.layout.input_size)
        maps = self._maps(tensor)
        means = replace(self.layout, maps=len(maps) - 1, channels_last=False, indices=False, logits=False)
        return lambda: (means.decode(maps[:-1], placement, self.score), nearest(maps[-1], placement, 0))

    def _tiled(self, rgb: Array) -> Answer:
        size = self.layout.input_size
        unscaled = preprocessing_of(self.model).replace(resize="stretch")
        cut = logit(self.score) if self.layout.logits and not self.samples else self.score
        masks, variances = [], []

        def maps_of(tile: Array) -> Array:
            return np.stack([cv2.resize(plane, size) for plane in self._maps(to_input(tile, unscaled, size)[0])])

        x, y = (Tiling.blended(side, side) for side in size)
        for band in blended_bands(rgb, x, y, maps_of):
            if self.samples:
                variances.append(band[-1].copy())
                band = band[:-1]
            rows = [band[:, row].argmax(axis=0) for row in range(band.shape[1])] if len(band) > 1 else band[0] > cut
            masks.append(np.asarray(rows, self.layout.dtype))
        return Prediction("segment", mask=np.concatenate(masks)), np.concatenate(variances) if variances else None

    def _maps(self, tensor: Array) -> Array:
        """A map of scores per class. When sampling: of mean probabilities, followed by the map of variance."""
        if not self.samples:
            return self._scores(tensor)
        mean: Array = np.zeros((), np.float32)
        squares = mean
        for index in range(self.samples):
            maps = self._scores(tensor, *draw_masks(self.model, self.seed, index))
            if self.layout.logits and not self.layout.indices:
                maps = sigmoid(maps) if self.layout.maps == 1 else softmax(maps.transpose(1, 2, 0)).transpose(2, 0, 1)
            # Welford's method, which needs no more memory for more samples.
            change = maps - mean
            mean = mean + change / (index + 1)
            squares = squares + change * (maps - mean)
        return np.concatenate([mean, squares.mean(axis=0, keepdims=True) / self.samples])

    def _scores(self, *inputs: Array) -> Array:
        maps = self.layout.read(self.engine(*inputs)[0])
        require_finite(self.model, next(iter(self.model.output_shapes)), maps)
        if self.layout.indices:
            maps = maps == np.arange(self.layout.classes).reshape(-1, 1, 1)
        return np.asarray(np.maximum(maps, _RULED_OUT, dtype=np.float32, order="C"))
