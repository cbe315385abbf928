"""What a video's container says of its own length, which OpenCV only estimates."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Literal
from uuid import UUID

_MATROSKA = b"\x1a\x45\xdf\xa3"
_WMV_PROPERTIES = UUID("8cabdca1-a947-11cf-8ee4-00c00c205365").bytes_le
_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free")


def container_of(path: Path) -> Literal["mp4", "avi", "matroska"] | None:
    with path.open("rb") as file:
        start = file.read(8)
    if start[4:] in _FIRST_BOXES:
        return "mp4"
    return "avi" if start.startswith(b"RIFF") else "matroska" if start.startswith(_MATROSKA) else None


def is_truncated(path: Path) -> bool:
    """Whether the file is shorter than its own headers say."""
    kind, size = container_of(path), path.stat().st_size
    with path.open("rb") as file:
        if kind == "mp4":
            return any(name == b"mdat" and end > size for name, end in _boxes(file, size))
        if kind == "matroska":
            file.seek(_element_size(file), os.SEEK_CUR)
            return _element_size(file) + file.tell() > size
        if (start := file.read(4096)).startswith(b"FLV"):
            # Each tag is followed by its length, which its own header also gives, less 11.
            file.seek(size - 4)
            length = int.from_bytes(file.read(4))
            file.seek(max(size - 3 - length, 0))
            return int.from_bytes(file.read(3)) + 11 != length
        # WMV has its size 40 bytes into its file properties.
        place = start.find(_WMV_PROPERTIES)
        return place >= 0 and int.from_bytes(start[place + 40 : place + 48], "little") > size


def shown_seconds(path: Path) -> float:
    """How much of an MP4's video track plays; trimming hides frames without removing them. 0 where it does not say."""
    with path.open("rb") as file:
        end = next((end for name, end in _boxes(file, path.stat().st_size) if name == b"moov"), 0)
        scale = 0
        # The offsets are those of ISO 14496-12, whose version 1 has 64-bit times.
        for name, box_end in _boxes(file, end):
            if name == b"mvhd":
                header = file.read(24)
                scale = int.from_bytes(header[20:24] if header[:1] == b"\1" else header[12:16])
            elif name == b"trak" and scale and any(inner == b"tkhd" for inner, _ in _boxes(file, box_end)):
                header = file.read(96)
                duration, width = (
                    (header[28:36], header[88:92]) if header[:1] == b"\1" else (header[20:24], header[76:80])
                )
                if any(width):
                    return int.from_bytes(duration) / scale
    return 0


def _boxes(file: BinaryIO, end: int) -> Iterator[tuple[bytes, int]]:
    """The name and end of each MP4 box from here to `end`, with the file at its content."""
    while (start := file.tell()) + 8 <= end:
        size, name = int.from_bytes(file.read(4)), file.read(4)
        size = int.from_bytes(file.read(8)) if size == 1 else size
        if size < 8:
            return
        yield name, start + size
        file.seek(min(start + size, end))


def _element_size(file: BinaryIO) -> int:
    """Reads the header of one of Matroska's top elements. 0 where the size is left open, as a recorder leaves it."""
    first = file.read(5)[4:]
    length = max(9 - int.from_bytes(first).bit_length(), 1)
    unknown = (1 << 7 * length) - 1
    return (int.from_bytes(first + file.read(length - 1)) & unknown) % unknown if length <= 8 else 0
