"""Finds image files: below a folder, or in a list."""

import re
from collections.abc import Sequence
from pathlib import Path

from netkiln.data.paths import exists, locate, locate_or_keep, numbered_lines, walk
from netkiln.errors import DataError
from netkiln.files import StrPath
from netkiln.text import counted

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".jp2", ".avif"}
    | {".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif"}
)
LIST_SUFFIXES = frozenset({".txt", ".list", ".lst"})
IMAGE_NAME = re.compile(rf".*?({'|'.join(map(re.escape, sorted(IMAGE_SUFFIXES)))})[\"']?(?=[\s,;]|$)", re.IGNORECASE)


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def find_images(path: StrPath, otherwise: frozenset[str] = frozenset()) -> list[Path]:
    """The image itself, those below a folder by name, or those that a list file names. Never empty.

    A folder without images gives its files with the suffixes in `otherwise`.
    A listed image that is missing stays in the result, so that reading it reports it.
    """
    path = Path(path)
    if not path.exists():
        raise DataError(f"{path} does not exist")
    if path.is_dir():
        images = list(walk(path, IMAGE_SUFFIXES)) or list(walk(path, otherwise))
    elif path.suffix.lower() in LIST_SUFFIXES:
        images = [listed_image(line, path)[0] for _, line in numbered_lines(path)]
    else:
        images = [path]
    if not images:
        raise DataError(f"{path} holds no images", "Images are files such as .jpg, .png, .bmp, .tif and .ppm.")
    return images


def require_some_image(source: Path, images: Sequence[Path]) -> None:
    """Raises if `source` lists images and none is there, which is one fault and not one for each."""
    if images and all(is_image(image) and not exists(image) for image in images):
        raise DataError(
            f"{source} lists {counted(len(images), 'image')}, and none can be found, such as {images[0]}",
            "Leading folders may differ, but the rest of each path must exist beside the list or just above it.",
        )


def listed_image(line: str, source: Path) -> tuple[Path, str]:
    """The image that a line of a list starts with, and the rest of the line. Its path may have spaces."""
    match = IMAGE_NAME.match(line)
    if match is None or match.end() == len(line):
        return locate_or_keep(line, source), ""
    if whole := locate(line, source) if "/" not in line[match.end() :].replace("\\", "/") else None:
        return whole, ""
    return locate_or_keep(match[0], source), line[match.end() :].strip(" \t,;")
