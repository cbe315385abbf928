"""Reads image files as people have them, upright and at their own depth."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from netkiln import limits
from netkiln.data.photo import Photo
from netkiln.errors import DataError
from netkiln.files import StrPath, read_bytes
from netkiln.model.graph import Array

# Pillow knows more, among them formats that it hands to other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM", "GIF", "JPEG2000", "AVIF")
_CUT = "Cut it into parts."
_QUARTER_TURNS = (5, 6, 7, 8)  # EXIF orientations that swap width and height
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# For each EXIF orientation: the quarter turns to the left that set it upright, and whether a mirroring follows.
_TURNS = {2: (0, True), 3: (2, False), 4: (2, True), 5: (3, True), 6: (3, False), 7: (1, True), 8: (1, False)}

# It would print its own lines for faults that become our errors.
logging.getLogger("tifffile").addHandler(logging.NullHandler())
# Large images are what `run --tile` is for; Pillow still refuses those of twice this warning's size.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def read_photo(path: StrPath) -> Photo:
    """The file's own values and channels, turned as its EXIF says."""
    return _read(Path(path), str(path))


def decode_photo(content: bytes, name: str) -> Photo:
    """`read_photo` for a file's bytes; `name` stands for it in errors."""
    return _read(io.BytesIO(content), name)


def read_image(path: StrPath) -> Array:
    """RGB uint8 to look at. A network is given `read_photo`, which loses nothing."""
    return read_photo(path).viewable()


def image_size(path: Path) -> tuple[int, int]:
    """(width, height) of the upright image. Only a TIFF with deep or extra channels is decoded for it."""
    with _named_faults(path, str(path)):
        if banded := _read_banded_tiff(path, str(path)):
            return banded.size
    with opened(path) as image:
        turned = image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
        # Pillow gives a TIFF's size already turned.
        return image.size[::-1] if turned and image.format != "TIFF" else image.size


@contextmanager
def opened(source: Path | io.BytesIO, name: str | None = None) -> Iterator[Image.Image]:
    """Opens an image. Whatever goes wrong with it inside the block becomes a DataError with its name."""
    name = name or str(source)
    Image.init()
    formats = [kind for kind in _FORMATS if kind in Image.OPEN]
    with _named_faults(source, name), Image.open(source, formats=formats) as image:
        limits.IMAGE_PIXELS.check(image.width * image.height, name, _CUT, error=DataError)
        yield image


@contextmanager
def _named_faults(source: Path | io.BytesIO, name: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise DataError(f"{name} does not exist") from None
    except UnidentifiedImageError:
        if isinstance(source, Path) and source.stat().st_size == 0:
            raise DataError(f"{name} is empty") from None
        if name.lower().endswith((".heic", ".heif")):
            raise DataError(f"{name} is HEIC, which netkiln cannot read", "Convert it to JPEG or PNG.") from None
        raise DataError(f"{name} is not an image, or its header is damaged") from None
    except Image.DecompressionBombError as cause:
        raise DataError(f"{name} passes {limits.IMAGE_PIXELS}", _CUT) from cause
    except (OSError, ValueError, SyntaxError, EOFError) as cause:  # Pillow's decoders raise all four.
        reason = getattr(cause, "strerror", None) or cause
        fault = "is truncated" if "truncated" in str(reason).lower() else f"cannot be read: {reason}"
        raise DataError(f"{name} {fault}") from cause


def _read(source: Path | io.BytesIO, name: str) -> Photo:
    with _named_faults(source, name):
        if isinstance(source, Path) and not source.is_file():
            # A pipe can be read only once.
            source = io.BytesIO(read_bytes(source, DataError))
        if banded := _read_banded_tiff(source, name):
            return banded
    with opened(source, name) as image:
        if deep := _read_deep(image, source, name):
            return deep
        bits = image.getexif().get(ExifTags.Base.BitsPerSample) if image.format == "TIFF" else None
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            return Photo(np.array(image)[..., None], name, white=4095 if bits == 12 else None)
        mode = "RGBA" if image.has_transparency_data else "RGB"
        return Photo(np.array(image if image.mode == mode else image.convert(mode)), name)


def _read_deep(image: Image.Image, source: Path | io.BytesIO, name: str) -> Photo | None:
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


def _read_banded_tiff(source: Path | io.BytesIO, name: str) -> Photo | None:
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
