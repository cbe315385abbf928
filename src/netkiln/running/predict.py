"""One photo's answer: in one pass, from tiles, or from many samples of a network's dropout."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from netkiln.data.photo import Photo
from netkiln.engines.base import Engine
from netkiln.errors import UsageError
from netkiln.model import Model
from netkiln.model.graph import Array
from netkiln.passes.sampling import draw_masks
from netkiln.running.tiles import blended_bands
from netkiln.tasks.array_files import Tensors
from netkiln.tasks.conventions import image_size_of, preprocessing_of
from netkiln.tasks.decode import Limits, decode, require_finite
from netkiln.tasks.decode_boxes import logit, sigmoid, softmax
from netkiln.tasks.decode_mask import class_maps, decode_mask
from netkiln.tasks.layouts import MaskLayout, layout_of
from netkiln.tasks.levels import is_rgb_bytes, pixels_for
from netkiln.tasks.placement import Axis, Placement
from netkiln.tasks.preprocess import to_input
from netkiln.tasks.results import Prediction

# The prediction and, when sampling, each pixel's variance as a mean over the classes.
Answer = tuple[Prediction, Array | None]


@dataclass(frozen=True)
class Predictor:
    # With `samples`, the engine takes dropout masks after the image, and `model` is the network without them.
    engine: Engine
    model: Model
    limits: Limits
    tile: bool = False
    samples: int | None = None
    seed: int = 0

    def prepare(self, given: Photo | Tensors) -> Callable[[], Callable[[], Answer]]:
        """Works in three stages, each of which gives the next, so that each can have a thread of its own.

        This call does what it can while the network is busy; the second runs the network; the third decodes.
        """
        if not isinstance(given, Photo):
            if self.tile or self.samples:
                raise UsageError(f"--{'tile' if self.tile else 'samples'} is for photos, not preprocessed arrays")
            return partial(self._infer, given, None)
        preprocessing = preprocessing_of(self.model)
        pixels = pixels_for(given, preprocessing)
        if self.tile:
            return partial(self._infer_tiles, pixels)
        if not self.samples and is_rgb_bytes(pixels) and (pending := self.engine.submit(pixels, self.limits)):
            return lambda: lambda: (pending(), None)
        tensor, placement = to_input(pixels, preprocessing, image_size_of(self.model))
        return partial(self._infer, [tensor], placement)

    def _infer(self, inputs: Tensors, placement: Placement | None) -> Callable[[], Answer]:
        if self.samples and placement:
            return partial(self._decode_samples, self._maps(*inputs), placement)
        outputs = self.engine(*inputs)
        return lambda: (decode(self.model, outputs, placement, **vars(self.limits)), None)

    def _infer_tiles(self, pixels: Array) -> Callable[[], Answer]:
        answer = self._tiled(pixels)
        return lambda: answer

    def _decode_samples(self, maps: Array, placement: Placement) -> Answer:
        layout = dataclasses.replace(self._layout, maps=len(maps) - 1, channels_last=False, indices=False, logits=False)
        mask = decode_mask(layout, maps[:-1], placement, self.limits.score)
        return Prediction("segment", mask=mask), _over_photo(maps[-1], placement)

    @property
    def _layout(self) -> MaskLayout:
        layout = layout_of(self.model)
        assert isinstance(layout, MaskLayout)
        return layout

    def _tiled(self, rgb: Array) -> Answer:
        layout, size = self._layout, image_size_of(self.model)
        unscaled = preprocessing_of(self.model).replace(resize="stretch")
        cut = logit(self.limits.score) if layout.logits and not self.samples else self.limits.score
        masks, variances = [], []
        for band in blended_bands(rgb, size, lambda tile: self._maps(to_input(tile, unscaled, size)[0])):
            if self.samples:
                variances.append(band[-1].copy())
                band = band[:-1]
            rows = [band[:, row].argmax(axis=0) for row in range(band.shape[1])] if len(band) > 1 else band[0] > cut
            masks.append(np.asarray(rows, np.uint8 if len(layout.labels) <= 255 else np.uint16))
        return Prediction("segment", mask=np.concatenate(masks)), np.concatenate(variances) if variances else None

    def _maps(self, tensor: Array) -> Array:
        """A map of scores per class. When sampling: of mean probabilities, followed by the map of variance."""
        if not self.samples:
            return self._scores(tensor)
        layout = self._layout
        mean: Array = np.zeros((), np.float32)
        squares = mean
        for index in range(self.samples):
            maps = self._scores(tensor, *draw_masks(self.model, self.seed, index))
            if layout.logits and not layout.indices:
                maps = sigmoid(maps) if layout.maps == 1 else softmax(maps.transpose(1, 2, 0)).transpose(2, 0, 1)
            # Welford's method, which needs no more memory for more samples.
            change = maps - mean
            mean = mean + change / (index + 1)
            squares = squares + change * (maps - mean)
        return np.concatenate([mean, squares.mean(axis=0, keepdims=True) / self.samples])

    def _scores(self, *inputs: Array) -> Array:
        layout = self._layout
        maps = class_maps(layout, self.engine(*inputs)[0])
        require_finite(self.model, next(iter(self.model.output_shapes)), maps)
        if layout.indices:
            maps = maps == np.arange(len(layout.labels)).reshape(-1, 1, 1)
        return np.ascontiguousarray(maps, np.float32)


def _over_photo(plane: Array, placement: Placement) -> Array:
    """A map of the network's input, at each of the photo's pixels; 0 where a crop hid the photo."""

    def cells(axis: Axis, count: int) -> Array:
        in_input = axis.offset + (np.arange(axis.source) + 0.5 - axis.start) * axis.scaled / axis.length
        return np.asarray(np.floor(in_input * count / axis.size).clip(-1, count) + 1, int)

    rows, columns = cells(placement.y, plane.shape[0]), cells(placement.x, plane.shape[1])
    return np.pad(plane, 1).take(rows, axis=0).take(columns, axis=1)
