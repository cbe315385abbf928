"""Changes of colour and sharpness, and the last step from pixels to a network's input."""

import cv2
import numpy as np
from numpy.random import Generator

from netkiln.data.levels import in_sensor_units
from netkiln.model import Preprocessing
from netkiln.model.graph import Array
from netkiln.model.recipe import Augmentation

_LEVELS = np.arange(256, dtype=np.float32)
_TO_CHANNELS = {"bgr": cv2.COLOR_RGB2BGR, "gray": cv2.COLOR_RGB2GRAY}


def factor(rng: Generator, largest: float) -> float:
    """U(1, largest) or its inverse, with equal chance."""
    drawn = rng.uniform(1, largest)
    return float(drawn if rng.random() < 0.5 else 1 / drawn)


def has_colors(preprocessing: Preprocessing) -> bool:
    """A sensor's values and a fourth band are measurements, which another hue or exposure would falsify."""
    return preprocessing.channels != "rgba" and not in_sensor_units(preprocessing)


def recolored(rgb: Array, augment: Augmentation, rng: Generator) -> Array:
    """Hue and saturation, then contrast, exposure and gamma, on bytes or on floats from 0 to 255."""
    is_bytes = rgb.dtype == np.uint8
    if rng.random() >= augment.color:
        return rgb
    if augment.hue or augment.saturation > 1:
        # Floats, because 8-bit HSV has too few hues to give a colour back.
        hsv = cv2.cvtColor(rgb.astype(np.float32), cv2.COLOR_RGB2HSV)
        # The turn is kept positive; converting back wraps it.
        turn = 360 * (rng.uniform(-augment.hue, augment.hue) % 1)
        hsv = cv2.transform(hsv, np.array([[1, 0, 0, turn], [0, factor(rng, augment.saturation), 0, 0], [0, 0, 1, 0]]))
        np.minimum(hsv[..., 1], 1, out=hsv[..., 1])
        rgb = cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)
        rgb = cv2.convertScaleAbs(rgb) if is_bytes else rgb
    if augment.contrast == augment.exposure == 1 and augment.gamma == (1, 1):
        return rgb
    middle = sum(cv2.mean(rgb)[:3]) / 3
    levels = _LEVELS if is_bytes else rgb
    levels = ((levels - middle) * factor(rng, augment.contrast) + middle) * factor(rng, augment.exposure)
    levels = 255 * (levels.clip(0, 255) / 255) ** (1 / rng.uniform(*augment.gamma))
    return cv2.LUT(rgb, np.rint(levels).astype(np.uint8)) if is_bytes else levels.astype(np.float32)


def blurred(rgb: Array, augment: Augmentation, rng: Generator) -> Array:
    if rng.random() >= augment.blur:
        return rgb
    side = int(rng.integers(*augment.blur_size, endpoint=True))
    # An even box would move the photo by half a pixel against its mask; half weights at both ends keep it in place.
    taps = np.ones(side) if side % 2 else np.array([0.5, *[1] * (side - 1), 0.5])
    return cv2.sepFilter2D(rgb, -1, taps / side, taps / side)


def normalized(rgb: Array, preprocessing: Preprocessing) -> Array:
    """Float32 CHW. In memory the channels stay last, which is how convolutions want them."""
    if preprocessing.channels in _TO_CHANNELS:
        rgb = cv2.cvtColor(rgb, _TO_CHANNELS[preprocessing.channels])
    channels = preprocessing.channel_count
    mean, std = np.array(preprocessing.mean, np.float32), np.array(preprocessing.std, np.float32)
    if rgb.dtype != np.uint8:
        return np.asarray((np.atleast_3d(rgb) - mean) / std).transpose(2, 0, 1)
    table = np.broadcast_to((_LEVELS[:, None] - mean) / std, (256, channels)).reshape(1, 256, channels)
    return np.atleast_3d(cv2.LUT(rgb, np.ascontiguousarray(table))).transpose(2, 0, 1)
