"""Puts a photo's values in the units of a network's mean and std, or says why that would be a guess."""

import numpy as np

from netkiln.data.photo import BYTE_TO_16_BITS, Photo
from netkiln.errors import DataError
from netkiln.keywords import Keyword
from netkiln.model import Preprocessing
from netkiln.model.graph import Array
from netkiln.text import counted

# Networks for bytes divide by 256 at most, and those for deeper sensors by 1,000 or more.
_LARGEST_BYTE_STD, _SMALLEST_SENSOR_STD = 256, 1000


def in_sensor_units(preprocessing: Preprocessing) -> bool:
    """Whether mean and std are in the units of the stored values, and not in 0-255."""
    if preprocessing.white_level is not None:
        return preprocessing.white_level == "keep"
    return _is_beyond_bytes(preprocessing)


def pixels_for(image: Photo | Array, preprocessing: Preprocessing) -> Array:
    """Height x width x 3 (RGB), or x 4 for `rgba`, in the units of mean and std: uint8 if it was, else float32."""
    photo = Photo.of(image)
    channels = photo.pixels.shape[2]
    if preprocessing.channels == "rgba" and channels != 4:
        raise DataError(
            f"{photo.name} has {counted(channels, 'channel')}, and the network takes 4", "Save it with all four."
        )
    if photo.pixels.dtype.kind == "f" and not np.isfinite(photo.pixels).all():
        raise DataError(f"{photo.name} holds NaN or infinity", "Fill those pixels as the network's training did.")
    white = _white(photo, preprocessing)
    pixels = photo.pixels if preprocessing.channels == "rgba" else photo.rgb(white or photo.pixels[..., :3].max())
    if pixels.dtype == np.uint8:
        return np.ascontiguousarray(pixels)
    pixels = pixels.astype(np.float32, order="C")
    if white is not None:
        pixels /= np.float32(white / 255)
    return pixels


def is_rgb_bytes(pixels: Array) -> bool:
    return pixels.dtype == np.uint8 and pixels.shape[2] == 3


def _white(photo: Photo, preprocessing: Preprocessing) -> float | None:
    """The value that becomes 255. None: the values stay as they are."""
    level, pixels = preprocessing.white_level, photo.pixels
    is_bytes = pixels.dtype == np.uint8
    if in_sensor_units(preprocessing):
        is_scaled = is_bytes or (pixels.dtype.kind == "f" and pixels.min() >= 0 and 0 < pixels.max() <= 1)
        if is_scaled and _is_beyond_bytes(preprocessing):
            raise DataError(
                f"{photo.name} has {'8 bits' if is_bytes else 'values from 0 to 1'}, and the network's "
                f"{_units(preprocessing)} are those of a deeper sensor",
                "Give the sensor's own values, as a 16-bit PNG or TIFF.",
                f"If these are meant, add {Keyword('white_level', 255)}.",
            )
        return None
    if is_bytes:
        return 255
    if isinstance(level, float | int):
        if pixels[..., :3].max() > level:
            raise DataError(
                f"{_values(photo)}, beyond the white level of {level:g}", f"Correct {Keyword('white_level')}."
            )
        return level
    white = photo.evident_white()
    if white is None:
        raise _ambiguous(photo, "and does not say which value is white")
    # Mean 0 and std 1 have no units. They do no harm to values that are bytes already, or were made from them.
    has_no_units = not any(preprocessing.mean) and set(preprocessing.std) == {1}
    if level is None and white != 255 and (has_no_units or max(preprocessing.std) > _LARGEST_BYTE_STD):
        were_bytes = white == 65535 and not (pixels % np.uint16(BYTE_TO_16_BITS)).any()
        if pixels.any() and not were_bytes:
            raise _ambiguous(photo, f"and the network's {_units(preprocessing)} may be in those units or in 0-255")
    return white


def _is_beyond_bytes(preprocessing: Preprocessing) -> bool:
    return max(map(abs, preprocessing.mean)) > 255 or max(preprocessing.std) >= _SMALLEST_SENSOR_STD


def _ambiguous(photo: Photo, cause: str) -> DataError:
    high = float(photo.pixels[..., :3].max())
    usual = next((white for white in (1, 255, 1023, 4095, 16383, 65535) if high <= white), high)
    example = Keyword("white_level", photo.white or usual)
    return DataError(
        f"{_values(photo)}, {cause}",
        f"For a network trained on 8-bit photos, say which is white, as in {example}.",
        f"For one trained on the values as they are stored, give {Keyword('white_level', 'keep')}.",
    )


def _values(photo: Photo) -> str:
    colors = photo.pixels[..., :3]
    return f"{photo.name} has {colors.dtype.name} values from {colors.min():g} to {colors.max():g}"


def _units(preprocessing: Preprocessing) -> str:
    mean, std = (",".join(f"{value:g}" for value in values) for values in (preprocessing.mean, preprocessing.std))
    return f"mean {mean} and std {std}"
