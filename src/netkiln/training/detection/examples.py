"""A photo and its boxes, augmented as Darknet does it: jitter, zoom, flip, colour, mosaic and mixup."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from netkiln.data.datasets import Truth
from netkiln.data.masks import IGNORE
from netkiln.model import Preprocessing
from netkiln.model.graph import Array
from netkiln.model.recipe import Augmentation
from netkiln.training.augment import blurred, has_colors, recolored
from netkiln.training.augment.window import PhotoWindow, draw_window
from netkiln.training.objective import Draw, Size

# Where a mosaic is cut, as a share of its width and height.
_CUTS = (0.2, 0.8)
# Jitter leaves a window at least this share of its size.
_NARROWEST = 0.1
# A photo's mean colour is taken from at most so many of its rows and columns.
_MEAN_SIDE = 128


@dataclass(frozen=True)
class ExampleMaker:
    preprocessing: Preprocessing
    augment: Augmentation
    # What a photo is fitted to, and the window that is cut from it.
    input_size: Size
    size: Size

    def __call__(self, draw: Draw) -> tuple[Array, Array]:
        """Pixels, and rows of (class, centre x, centre y, width, height) in fractions of them."""
        rng, augment = draw.rng, self.augment
        chance = 1 if augment.calm and draw.done >= 1 - augment.calm else rng.random()
        if chance < augment.mosaic:
            pixels, boxes = self._mosaic(draw)
        else:
            pixels, boxes = self._piece(*draw.read(), self.size, rng)
            if chance < augment.mosaic + augment.mixup:
                other, more = self._piece(*draw.another(), self.size, rng)
                pixels, other = (image.astype(np.result_type(pixels, other), copy=False) for image in (pixels, other))
                pixels, boxes = cv2.addWeighted(pixels, 0.5, other, 0.5, 0), np.concatenate([boxes, more])
        pixels = blurred(pixels, augment, rng)
        if augment.noise and rng.random() < 0.5:
            noisy = pixels + rng.normal(0, augment.noise, pixels.shape)
            pixels = (noisy.round().clip(0, 255) if pixels.dtype == np.uint8 else noisy).astype(pixels.dtype)
        low, high = boxes[:, 1:3] / self.size, boxes[:, 3:] / self.size
        rows = np.column_stack([boxes[:, 0], (low + high) / 2, high - low]).astype(np.float32)
        return pixels, rng.permutation(rows)[: augment.most_boxes]

    def _mosaic(self, draw: Draw) -> tuple[Array, Array]:
        width, height = self.size
        x, y = (min(max(round(side * draw.rng.uniform(*_CUTS)), 1), side - 1) for side in self.size)
        pieces, found = [], []
        quarters = (0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)
        for read, (left, top, right, bottom) in zip((draw.read, *[draw.another] * 3), quarters, strict=True):
            piece, boxes = self._piece(*read(), (right - left, bottom - top), draw.rng)
            pieces.append(piece)
            found.append(boxes + np.array([0, left, top, left, top]))
        return np.vstack([np.hstack(pieces[:2]), np.hstack(pieces[2:])]), np.concatenate(found)

    def _piece(self, photo: Array, truth: Truth, size: Size, rng: Generator) -> tuple[Array, Array]:
        """An augmented photo, or a part of it of a smaller `size`, and rows of (class, left, top, right, bottom)."""
        extent = photo.shape[1], photo.shape[0]
        matrix = draw_window(extent, self.input_size, self.size, self.preprocessing, self.augment, rng).matrix
        matrix = _jitter(self.size, self.augment.jitter, rng) @ matrix
        if size != self.size:
            # The part lies on the photo, as far as it can.
            shown = _moved(np.array([[0, 0, *extent]]), matrix)[0].clip(0, self.size * 2)
            ends = np.sort([shown[:2], shown[2:] - size], axis=0)
            matrix[:2, 2] -= rng.uniform(*ends).round()
        window = PhotoWindow(matrix, size)
        pixels = window.of_photo(photo, self.preprocessing, padded=False)
        outside = window.of_mask(np.zeros(photo.shape[:2], np.int16)) == IGNORE
        sampled = photo[:: 1 + extent[1] // _MEAN_SIDE, :: 1 + extent[0] // _MEAN_SIDE]
        pixels[outside] = np.round(cv2.mean(sampled)[: photo.shape[2]], 0 if photo.dtype == np.uint8 else 6)
        if has_colors(self.preprocessing):
            pixels = recolored(pixels, self.augment, rng)
        if self.preprocessing.resize == "letterbox":
            # As the network will see it when it runs.
            pixels[outside] = self.preprocessing.pad_value

        rows = np.array([(box.index, *box.xyxy) for box in truth.boxes if not box.crowd]).reshape(-1, 5)
        whole = _moved(rows[:, 1:], matrix)
        clipped = whole.clip(0, size * 2)
        sides, whole_sides = clipped[:, 2:] - clipped[:, :2], whole[:, 2:] - whole[:, :2]
        kept = (sides >= 1).all(axis=1) & (sides.prod(axis=1) >= self.augment.least_shown * whole_sides.prod(axis=1))
        return pixels, np.column_stack([rows[:, 0], clipped])[kept]


def _jitter(size: Size, share: float, rng: Generator) -> Array:
    """Moves each edge of the window by up to this share of its size, and stretches the result to that size again."""
    near, far = rng.uniform(-share, share, (2, 2))
    scale = 1 / np.maximum(1 - near - far, _NARROWEST)
    matrix = np.diag([*scale, 1])
    matrix[:2, 2] = -near * size * scale
    return matrix


def _moved(boxes: Array, matrix: Array) -> Array:
    """The upright boxes around these ones' moved corners."""
    corners = boxes[:, [[0, 1], [2, 1], [0, 3], [2, 3]]] @ matrix[:2, :2].T + matrix[:2, 2]
    return np.concatenate([corners.min(axis=1), corners.max(axis=1)], axis=1)
