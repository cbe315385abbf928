"""Takes a whole photo through a network at the photo's own resolution: in one pass at its size, or in tiles."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import cv2
import numpy as np

from netkiln.errors import DataError, ModelError, NetkilnWarning, UsageError, warn
from netkiln.model import Model
from netkiln.model.graph import Array, shape_of
from netkiln.ops.reach import coarsest_stride, reach_of
from netkiln.ops.table import size_of
from netkiln.passes.size import Size, set_size, size_text
from netkiln.tasks.base import Answer, Runner, require_finite
from netkiln.tasks.conventions import image_size_of, preprocessing_of
from netkiln.tasks.image.levels import as_bytes
from netkiln.tasks.maps import Maps, readings
from netkiln.tasks.preprocess import to_input
from netkiln.tasks.results import Prediction
from netkiln.tasks.tiles import Tiling, blended_bands, tiled_pixels

if TYPE_CHECKING:
    from netkiln.tasks.image import ImageToImage

# Exact tiles may do this many times the work of one pass before the network is compiled for the photo's size.
_MOST_WORK = 2
# In any one tensor of that network: 512 MB of floats, or two megapixels of 64 channels.
_MOST_VALUES = 1 << 27
_SIZES_KEPT = 4
# An output's side may fall short of a whole multiple of the input's by this share, which convolutions cut off.
_CROPPED = 0.4


@dataclass(frozen=True)
class Tiles:
    maps: Maps
    x: Tiling
    y: Tiling

    @property
    def size(self) -> Size:
        return self.x.size, self.y.size

    @property
    def are_exact(self) -> bool:
        return not (self.x.fade or self.y.fade)

    @property
    def cropped(self) -> tuple[int, int]:
        """The columns and rows of the enlarged photo that come before the result's first."""
        return -self.x.made(0) // 2, -self.y.made(0) // 2

    def suit(self, size: Size) -> bool:
        """Whether they give the answer of one pass, at a fair cost."""
        x, y = self.x, self.y
        if all(0 <= axis.size - side < axis.stride for axis, side in zip((x, y), size, strict=True)):
            return True
        has_middle = all(axis.made(side) >= 2 * axis.rim for axis, side in zip((x, y), size, strict=True))
        return self.are_exact and has_middle and tiled_pixels(x, y, size) <= _MOST_WORK * math.prod(size)


# For each engine, those that were made from it for other sizes. None: the network cannot have that size.
_resized: WeakKeyDictionary[Runner, dict[Size, tuple[Runner, Tiles] | None]] = WeakKeyDictionary()


def scale_of(maps: Maps, size: Size) -> int:
    """0 for an output that is smaller than the input."""
    return math.floor(maps.width / size[0] + _CROPPED)


def tiles_of(model: Model, maps: Maps) -> Tiles:
    size, reach = image_size_of(model), reach_of(model.graph)
    scale = int(reach.scale) if reach else scale_of(maps, size)
    ratios = maps.width / size[0], maps.height / size[1]
    if not scale or (not reach and not all(scale - _CROPPED <= ratio <= scale + 0.1 for ratio in ratios)):
        raise UsageError(
            f"{model.name} makes {maps.width}x{maps.height} of {size_text(size)}, which is no whole multiple",
            "To resize photos to its input, and its output back, write `image: {resolution: network}` in a Card.",
        )
    axes = (size[0], maps.width, scale), (size[1], maps.height, scale)
    x, y = (Tiling.exact(*axis, reach.margin, reach.stride) if reach else None for axis in axes)
    return Tiles(maps, x, y) if x and y else Tiles(maps, *(Tiling.blended(*axis) for axis in axes))


def make_image(task: "ImageToImage", tile: bool, engine: Runner, pixels: Array) -> Callable[[], Answer]:
    """With `tile`, the network keeps its own size."""
    preprocessing, size = preprocessing_of(task.model), (pixels.shape[1], pixels.shape[0])

    def output_for(part: Array, runner: Runner) -> Array:
        output = runner(part)[0]
        require_finite(task.model, next(iter(task.model.output_shapes)), output)
        return output

    if task.tiles is None:
        tensor, placement = to_input(pixels, preprocessing, image_size_of(task.model))
        output = output_for(tensor, engine)
        return lambda: (task.decode([output], placement, task.limits), None)
    if min(task.tiles.x.made(size[0]), task.tiles.y.made(size[1])) < 1:
        raise DataError(f"a photo of {size_text(size)} is smaller than the border that {task.model.name} cuts off")
    runner, tiles = (engine, task.tiles) if tile else _for_photo(engine, task.tiles, size)
    unscaled = preprocessing.replace(resize="stretch")

    def planes_of(part: Array) -> Array:
        return task.levels.apply(tiles.maps.read(output_for(to_input(part, unscaled, tiles.size)[0], runner)))

    image = np.concatenate([as_bytes(band) for band in blended_bands(pixels, tiles.x, tiles.y, planes_of)])
    return lambda: (Prediction("image", image=_colored(image, pixels, tiles) if task.keeps_color else image), None)


def _colored(luma: Array, rgb: Array, tiles: Tiles) -> Array:
    """With what each of the photo's channels has beyond its brightness, enlarged. Grey, if the photo has no colour."""
    rgb = rgb if rgb.dtype == np.uint8 else cv2.convertScaleAbs(rgb)
    grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
    tints = [cv2.subtract(channel, grey, dtype=cv2.CV_16S) for channel in cv2.split(rgb)]
    if not any(tint.any() for tint in tints):
        return luma
    (left, top), (height, width), channels = tiles.cropped, luma.shape, []
    for tint in tints:
        enlarged = cv2.resize(tint, None, fx=tiles.x.scale, fy=tiles.y.scale)
        if spare := max(-left, -top, 0):
            enlarged = np.pad(enlarged, spare, "edge")
        channels.append(cv2.add(luma, enlarged[top + spare :, left + spare :][:height, :width], dtype=cv2.CV_8U))
    return cv2.merge(channels)


def _for_photo(engine: Runner, own: Tiles, size: Size) -> tuple[Runner, Tiles]:
    others = _resized.setdefault(engine, {})
    for runner, tiles in [(engine, own), *filter(None, others.values())]:
        if tiles.suit(size):
            return runner, tiles
    graph = engine.model.graph
    room = _MOST_VALUES * math.prod(own.size) // max(size_of(value) for node in graph for value in node.outputs)
    if math.prod(size) > room:
        side = max(math.isqrt(room), *own.size)
        size = min(size[0], side), min(size[1], side)
        if not own.are_exact:
            warn(f"one pass of {engine.model.name} would take too much memory, so large photos are blended from tiles")
    stride = own.x.stride if own.are_exact else coarsest_stride(graph)
    width, height = (side + (given - side) % stride for side, given in zip(size, own.size, strict=True))
    if (width, height) not in others:
        if len(others) >= _SIZES_KEPT:
            del others[next(iter(others))]
        others[width, height] = _at_size(engine, own, (width, height))
    return others[width, height] or (engine, own)


def _at_size(engine: Runner, own: Tiles, size: Size) -> tuple[Runner, Tiles] | None:
    try:
        # A layer that does not follow the size draws a warning, and would change the answer.
        with warnings.catch_warnings(action="error", category=NetkilnWarning):
            model = set_size(engine.model, size)
    except (ModelError, NetkilnWarning):
        return None
    maps = Maps(own.maps.maps, own.y.made(size[1]), own.x.made(size[0]), own.maps.channels_last)
    if maps not in readings(shape_of(model.graph.outputs[0]), size):
        return None
    return engine if size == own.size else engine.remake(model), tiles_of(model, maps)
