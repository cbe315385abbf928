"""Cuts a flipped, zoomed and turned window from a photo, and the very same window from its mask."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from netkiln.data.masks import IGNORE
from netkiln.model import Preprocessing
from netkiln.model.graph import Array
from netkiln.model.recipe import Augmentation
from netkiln.tasks.placement import Axis, place
from netkiln.training.augment import factor
from netkiln.training.objective import Size

# Below this scale, a bilinear sample passes over pixels that an area resize would count.
_ALIASING_SCALE = 0.6
# OpenCV warps in fixed point; this is more than its error, in pixels.
_ROUNDING = 0.01


@dataclass(frozen=True)
class PhotoWindow:
    # 3x3, from the photo to the window. A pixel's corners, not its centre, have whole coordinates.
    matrix: Array
    size: Size

    def of_photo(self, rgb: Array, preprocessing: Preprocessing, *, padded: bool) -> Array:
        """Beyond the photo lies the Card's padding if `padded`, else the nearest pixel."""
        window, (height, width) = self, rgb.shape[:2]
        scales = np.linalg.norm(self.matrix[:2, :2], axis=0)
        if preprocessing.interpolation == "area" and scales.min() < _ALIASING_SCALE:
            small = np.maximum(np.rint(np.minimum(scales, 1) * (width, height)), 1).astype(int).tolist()
            rgb = cv2.resize(rgb, small, interpolation=cv2.INTER_AREA)
            window = PhotoWindow(self.matrix @ np.diag([width / small[0], height / small[1], 1]), self.size)
        # A constant border would bleed into the photo's own edge pixels.
        pixels = window._warp(rgb, cv2.INTER_LINEAR, None)
        if padded and not self._is_inside((width, height)):
            pixels[self.of_mask(np.zeros((height, width), np.int16)) == IGNORE] = preprocessing.pad_value
        return pixels

    def of_mask(self, mask: Array) -> Array:
        """Each pixel takes the class of the one under its centre; none is blended."""
        return self._warp(mask, cv2.INTER_NEAREST, IGNORE)

    def _warp(self, array: Array, interpolation: int, outside: int | None) -> Array:
        by_centres = _moved(-0.5, -0.5) @ self.matrix @ _moved(0.5, 0.5)
        border = cv2.BORDER_REPLICATE if outside is None else cv2.BORDER_CONSTANT
        return cv2.warpAffine(array, by_centres[:2], self.size, None, interpolation, border, (outside or 0,))

    def _is_inside(self, photo: Size) -> bool:
        right, bottom = self.size[0] - 0.5, self.size[1] - 0.5
        centres = np.array([[0.5, right, 0.5, right], [0.5, 0.5, bottom, bottom], [1, 1, 1, 1]])
        corners = np.linalg.solve(self.matrix, centres)[:2].T
        return bool((corners >= _ROUNDING).all() and (corners + _ROUNDING <= photo).all())


def draw_window(
    photo: Size, input_size: Size, size: Size, preprocessing: Preprocessing, augment: Augmentation, rng: Generator
) -> PhotoWindow:
    """A window of `size`. With no augmentation it shows what the network is shown when it runs."""
    placement = place(photo, preprocessing, photo if augment.canvas == "photo" else augment.canvas or input_size)
    zoom = math.exp(rng.uniform(*np.log(augment.zoom)))
    stretch = math.sqrt(factor(rng, augment.aspect))
    fixed = augment.zoom == (1, 1) and size == input_size
    scale_x, left = _along(placement.x, size[0], zoom * stretch, augment.shift, rng, fixed=fixed)
    scale_y, top = _along(placement.y, size[1], zoom / stretch, augment.shift, rng, fixed=fixed)
    angle = math.radians(rng.uniform(-augment.rotate, augment.rotate))
    turn = np.array([[math.cos(angle), -math.sin(angle), 0], [math.sin(angle), math.cos(angle), 0], [0, 0, 1]])
    flip = np.diag([*(-1 if rng.random() < chance else 1 for chance in (augment.flip, augment.flip_vertical)), 1])
    about_centre = _moved(size[0] / 2, size[1] / 2) @ flip @ turn @ _moved(-size[0] / 2, -size[1] / 2)
    return PhotoWindow(about_centre @ _moved(left, top) @ np.diag([scale_x, scale_y, 1]), size)


def _along(axis: Axis, window: int, zoom: float, shift: float, rng: Generator, *, fixed: bool) -> tuple[float, int]:
    """The photo's scale, and where it starts in the window: at a whole pixel, so that scale 1 copies pixels."""
    scale = zoom * axis.scaled / axis.length
    slack, beyond = window - round(axis.source * scale), round(shift * window)
    low, high = (max(axis.offset, 0),) * 2 if fixed and slack > 0 else sorted((slack, 0))
    return scale, int(rng.integers(low - beyond, high + beyond, endpoint=True))


def _moved(x: float, y: float) -> Array:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]], float)
