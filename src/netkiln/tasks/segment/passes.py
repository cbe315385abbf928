"""A mask from many passes of the network: over tiles, or over samples of its dropout."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from netkiln.model import Model
from netkiln.model.graph import Array
from netkiln.passes.sampling import draw_masks
from netkiln.tasks.base import Answer, require_finite
from netkiln.tasks.class_scores import logit, sigmoid, softmax
from netkiln.tasks.conventions import preprocessing_of
from netkiln.tasks.placement import Axis, Placement
from netkiln.tasks.preprocess import to_input
from netkiln.tasks.results import Prediction
from netkiln.tasks.segment.decode import Maps
from netkiln.tasks.tiles import blended_bands


@dataclass(frozen=True)
class Passes:
    # With `samples`, the engine takes dropout masks after the image, and `model` is the network without them.
    engine: Callable[..., list[Array]]
    model: Model
    layout: Maps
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
        return lambda: (means.decode(maps[:-1], placement, self.score), _over_photo(maps[-1], placement))

    def _tiled(self, rgb: Array) -> Answer:
        size = self.layout.input_size
        unscaled = preprocessing_of(self.model).replace(resize="stretch")
        cut = logit(self.score) if self.layout.logits and not self.samples else self.score
        masks, variances = [], []
        for band in blended_bands(rgb, size, lambda tile: self._maps(to_input(tile, unscaled, size)[0])):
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
        return np.ascontiguousarray(maps, np.float32)


def _over_photo(plane: Array, placement: Placement) -> Array:
    """A map of the network's input, at each of the photo's pixels; 0 where a crop hid the photo."""

    def cells(axis: Axis, count: int) -> Array:
        in_input = axis.offset + (np.arange(axis.source) + 0.5 - axis.start) * axis.scaled / axis.length
        return np.asarray(np.floor(in_input * count / axis.size).clip(-1, count) + 1, int)

    rows, columns = cells(placement.y, plane.shape[0]), cells(placement.x, plane.shape[1])
    return np.pad(plane, 1).take(rows, axis=0).take(columns, axis=1)
