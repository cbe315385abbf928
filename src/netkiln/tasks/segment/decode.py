"""From a segmenter's output to a class for each pixel: in one pass, as mask.h does, or over tiles or dropout."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from netkiln.model import Model
from netkiln.model.graph import Array
from netkiln.passes.sampling import draw_masks
from netkiln.tasks.base import Answer, require_finite
from netkiln.tasks.class_scores import logit, sigmoid, softmax
from netkiln.tasks.conventions import preprocessing_of
from netkiln.tasks.placement import Axis, Placement, unmoved
from netkiln.tasks.preprocess import interpolate, to_input
from netkiln.tasks.results import Prediction
from netkiln.tasks.tiles import blended_bands


@dataclass(frozen=True)
class MapLayout:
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
        maps, placement = self.read(output), placement or unmoved(self.input_size)
        unseen = np.iinfo(self.dtype).max
        if self.maps > 1 or self.indices:
            best = maps[0].astype(self.dtype) if self.indices else _best_class(maps, self.dtype)
            return Prediction("segment", mask=self.over_photo(best, placement, unseen))
        seen_x, _, columns = _cells_under(placement.x, self.width)
        seen_y, _, rows = _cells_under(placement.y, self.height)
        mask = np.full(placement.source_size[::-1], unseen, self.dtype)
        mask[seen_y, seen_x] = interpolate(maps[0], columns, rows)[0] > (logit(score) if self.logits else score)
        return Prediction("segment", mask=mask)

    def over_photo(self, plane: Array, placement: Placement, unseen: int) -> Array:
        """A map's nearest cell for each of the photo's pixels, or `unseen` where a crop hid the photo."""
        seen_x, columns, _ = _cells_under(placement.x, self.width)
        seen_y, rows, _ = _cells_under(placement.y, self.height)
        spread = np.full(placement.source_size[::-1], unseen, plane.dtype)
        spread[seen_y, seen_x] = plane.take(columns, axis=1).take(rows, axis=0)
        return spread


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
        return lambda: (means.decode(maps[:-1], placement, self.score), means.over_photo(maps[-1], placement, 0))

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
