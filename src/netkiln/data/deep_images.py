"""The images that Pillow would cut to 8 bits, rescale or rob of a channel."""

import io
import logging
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image

from netkiln import limits
from netkiln.data.photo import Photo
from netkiln.errors import DataError
from netkiln.files import read_bytes
from netkiln.model.graph import Array

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# For each EXIF orientation: the quarter turns to the left that set it upright, and whether a mirroring follows.
_TURNS = {2: (0, True), 3: (2, False), 4: (2, True), 5: (3, True), 6: (3, False), 7: (1, True), 8: (1, False)}

# It would print its own lines for faults that become our errors.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def read_deep(image: Image.Image, source: Path | io.BytesIO, name: str) -> Photo | None:
    """An opened PNG or PNM of more than 8 bits. None for any other image."""
    if image.format not in ("PNG", "PPM") or not (tiles := getattr(image, "tile", None)):
        return None
    # Pillow's layout of the stored pixels, followed for some PNMs by the header's largest value.
    layout, *rest = (tiles[0].args,) if isinstance(tiles[0].args, str) else tiles[0].args
    largest = rest[0] if rest and tiles[0].codec_name.startswith("ppm") else 255
    if ";16" not in layout and largest <= 255:
        return None
    if image.format == "PNG":
        image.load()  # Pillow names a fault, where OpenCV only fails.
    pixels = _upright(_decoded(source), image.getexif().get(ExifTags.Base.Orientation, 1))
    return Photo(pixels, name, white=largest if 255 < largest < 65535 else None)


def read_banded_tiff(source: Path | io.BytesIO, name: str) -> Photo | None:
    """A TIFF of several channels that are deep, or are not RGB and alpha. None for any other file."""
    start = read_bytes(source, DataError, 4) if isinstance(source, Path) else source.getvalue()[:4]
    if start not in _TIFF_STARTS:
        return None
    import tifffile  # Few runs need it, and it takes a while.

    try:
        with tifffile.TiffFile(source) as tiff:
            page = tiff.pages.first
            bands, is_rgb = page.samplesperpixel, page.photometric == tifffile.PHOTOMETRIC.RGB
            has_alpha = any(page.extrasamples)
            is_usual = page.dtype == np.uint8 and bands == (3 if is_rgb else 1) + has_alpha
            if bands == 1 or is_usual or not (is_rgb or page.photometric == tifffile.PHOTOMETRIC.MINISBLACK):
                return None
            limits.IMAGE_PIXELS.check(page.imagewidth * page.imagelength, name, error=DataError)
            if bands not in (3, 4) and not (bands == 2 and has_alpha):
                raise DataError(f"{name} has {bands} bands, and a photo has 1, 3 or 4", "Give its tensor as .npy.")
            is_planar = page.planarconfig == tifffile.PLANARCONFIG.SEPARATE
            if is_rgb and not is_planar:
                # OpenCV knows more compressions, and turns a TIFF itself. It misreads the other layouts.
                return Photo(_decoded(source), name, fourth_is_alpha=has_alpha)
            pixels = np.moveaxis(page.asarray(), 0, 2) if is_planar else page.asarray()
            pixels = _upright(pixels[..., [0, 0, 0, 1]] if bands == 2 else pixels, page.tags.valueof("Orientation", 1))
            return Photo(pixels, name, fourth_is_alpha=has_alpha)
    except (DataError, MemoryError):
        raise
    except Exception as cause:  # A damaged file raises many kinds, in tifffile and in its codecs.
        raise DataError(f"{name} cannot be read: {cause}") from cause


def _decoded(source: Path | io.BytesIO) -> Array:
    content = read_bytes(source, DataError) if isinstance(source, Path) else source.getvalue()
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise ValueError("its pixels are damaged or cut short")
    return pixels[..., None] if pixels.ndim == 2 else pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]


def _upright(pixels: Array, orientation: int) -> Array:
    turns, is_mirrored = _TURNS.get(orientation, (0, False))
    return np.ascontiguousarray(np.rot90(pixels, turns)[:, :: -1 if is_mirrored else 1])
