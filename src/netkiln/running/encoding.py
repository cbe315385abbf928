"""Pictures and arrays as files, each with a mark that tells it from the user's own."""

import io
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from netkiln.data.video import is_our_video
from netkiln.errors import OutputError
from netkiln.files import ends_with, read_bytes
from netkiln.model.graph import Array

# A comment in each picture's header, by which a later run knows that it is no input.
_MARK = "written by netkiln run"
_HEADER_BYTES = 256


def is_ours(path: Path) -> bool:
    if path.suffix.lower() == ".mp4":
        return is_our_video(path)
    if path.suffix.lower() == ".npy":
        return ends_with(path, _MARK.encode())
    if path.suffix.lower() == ".npz":
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            return archive.comment == _MARK.encode()
    return _MARK.encode() in read_bytes(path, OutputError, _HEADER_BYTES)


def encode_picture(path: Path, pixels: Array) -> None:
    # Given a real file, Pillow's JPEG encoder takes a write that a full disk cut short for a whole one.
    buffer = io.BytesIO()
    if path.suffix.lower() == ".png":
        text = PngImagePlugin.PngInfo()
        text.add_text("Comment", _MARK)
        Image.fromarray(pixels).save(buffer, "PNG", pnginfo=text, compress_level=1)
    else:
        Image.fromarray(pixels).save(buffer, "JPEG", comment=_MARK, quality=90, subsampling=0)
    path.write_bytes(buffer.getvalue())


def encode(path: Path, content: Array | dict[str, Array]) -> None:
    if isinstance(content, dict):
        _encode_arrays(path, content)
    elif path.suffix == ".npy":
        with path.open("wb") as file:
            np.save(file, content, allow_pickle=False)
            file.write(_MARK.encode())  # Readers stop at the array's end.
    else:
        encode_picture(path, content)


def _encode_arrays(path: Path, arrays: dict[str, Array]) -> None:
    # `numpy.savez` would take an output named "file" for its own argument.
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = _MARK.encode()
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
