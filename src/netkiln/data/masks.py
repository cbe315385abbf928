"""Masks as people save them (palette, grey, RGB colours, 0/255), read as class indices."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from netkiln.data.images import opened
from netkiln.errors import DataError
from netkiln.model.graph import Array

Color = tuple[int, int, int]

# In a mask that has been read: a pixel that no loss or score counts.
IGNORE = -1

_MOST_COLORS = 65536


@dataclass(frozen=True)
class Shade:
    """One of the distinct things that a mask file's pixels hold."""

    key: int  # what `StoredMask.keys` holds for it
    pixels: int
    color: Color
    # The palette index or grey value. An RGB colour that is not grey has none.
    value: int | None


@dataclass(frozen=True)
class StoredMask:
    keys: Array
    shades: tuple[Shade, ...]
    # Whether it has a palette with more than greys, even if no pixel uses those.
    has_color_palette: bool

    @property
    def greys(self) -> list[int] | None:
        """The shades' grey levels, if all are grey and no two look alike."""
        levels = [shade.color[0] for shade in self.shades]
        is_grey = all(len(set(shade.color)) == 1 for shade in self.shades)
        return levels if is_grey and len(set(levels)) == len(levels) else None


@dataclass(frozen=True)
class MaskCode:
    """Which class each stored value or colour stands for, throughout one data set. IGNORE is a class here."""

    values: Mapping[int, int]
    colors: Mapping[Color, int] = field(default_factory=dict)
    # Colours decide even in a file that also has values, such as one that happens to show only grey classes.
    by_color: bool = False


def read_stored(path: Path) -> StoredMask:
    with opened(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        palette = np.zeros(768, np.uint8)
        if _is_drawn_in_alpha(image):
            image = image.getchannel("A")
        if image.mode == "P":
            keys = np.asarray(image)
            listed = image.getpalette() or []
            palette[: len(listed)] = listed
            shades = [Shade(key, count, tuple(palette[3 * key :][:3].tolist()), key) for key, count in _counts(keys)]
        elif image.mode in ("RGB", "RGBA", "CMYK", "YCbCr"):
            rgb = image.convert("RGB")
            # Red is the lowest byte, and the padding byte is masked off.
            keys = np.frombuffer(rgb.tobytes("raw", "RGBX"), "<u4").reshape(image.height, image.width) & 0xFFFFFF
            found = rgb.getcolors(_MOST_COLORS)
            if found is None:
                raise DataError(f"{path} has over {_MOST_COLORS:,} colours, so it is a photo and not a mask")
            shades = sorted((_color_shade(*entry) for entry in found), key=lambda shade: shade.key)
        else:
            keys = _grey_values(np.asarray(image.convert("L") if image.mode in ("1", "LA") else image), path)
            shades = [Shade(key, count, (key, key, key), key) for key, count in _counts(keys)]
    return StoredMask(keys, tuple(shades), bool(np.ptp(palette.reshape(-1, 3), axis=1).any()))


def read_mask(path: Path, code: MaskCode) -> tuple[Array, list[Shade]]:
    """Class indices as int16, height x width, and the shades that stand for no class; those read as IGNORE."""
    stored = read_stored(path)
    classes = classes_of(stored, code)
    unknown = [shade for shade, found in zip(stored.shades, classes, strict=True) if found is None]
    keys = np.array([shade.key for shade in stored.shades])
    indices = np.array([IGNORE if found is None else found for found in classes], np.int16)
    if keys[-1] >= _MOST_COLORS:
        return indices[np.searchsorted(keys, stored.keys)], unknown
    table = np.zeros(keys[-1] + 1, np.int16)
    table[keys] = indices
    return table[stored.keys], unknown


def classes_of(stored: StoredMask, code: MaskCode) -> list[int | None]:
    """The class of each shade."""
    if code.by_color or any(shade.value is None for shade in stored.shades):
        return [code.colors.get(shade.color) for shade in stored.shades]
    # A PNG optimiser turns a grey mask into a palette of greys, in an order that means nothing.
    # But among colours, white is a class like any other, and not the 255 that is ignored.
    greys = None if stored.has_color_palette and code.values.get(255) == IGNORE else stored.greys
    if greys and all(grey in code.values for grey in greys):
        return [code.values[grey] for grey in greys]
    return [None if shade.value is None else code.values.get(shade.value) for shade in stored.shades]


def _is_drawn_in_alpha(image: Image.Image) -> bool:
    """Whether it has one colour throughout, and is clear in places."""
    if image.mode not in ("RGBA", "LA"):
        return False
    *colors, alpha = np.array(image.getextrema())
    return bool(alpha[0] == 0 and not np.ptp(colors, axis=1).any())


def _color_shade(count: int, color: Color) -> Shade:
    red, green, blue = color
    return Shade(red | green << 8 | blue << 16, count, color, red if red == green == blue else None)


def _grey_values(grey: Array, path: Path) -> Array:
    if grey.dtype == np.uint8:
        return grey
    if not (grey.min() >= 0 and grey.max() <= 65535 and np.all(grey == np.floor(grey))):
        raise DataError(f"{path} holds values from {grey.min()} to {grey.max()} that are not all class numbers")
    # The largest value means in 16 bits what 255 means in 8.
    return np.where(grey == 65535, 255, grey).astype(np.uint16)


def _counts(keys: Array) -> list[tuple[int, int]]:
    counts = np.bincount(keys.ravel())
    return [(int(key), int(counts[key])) for key in np.flatnonzero(counts)]
