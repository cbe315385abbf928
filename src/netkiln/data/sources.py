"""What `run` reads: images, arrays, folders, lists, videos, cameras, streams, and MJPEG on standard input."""

import os
import re
import stat
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO, Literal

from netkiln.data.arrays import ARRAY_SUFFIXES, is_array_file
from netkiln.data.images import decode_photo, read_photo
from netkiln.data.listing import IMAGE_SUFFIXES, find_images
from netkiln.data.mjpeg import split_jpegs
from netkiln.data.paths import natural_order, walk
from netkiln.data.photo import Photo
from netkiln.data.streams import Stream
from netkiln.data.video import USUAL_FPS, VIDEO_SUFFIXES, read_video
from netkiln.errors import DataError, UsageError, warn
from netkiln.files import StrPath
from netkiln.model.graph import Array
from netkiln.text import counted

_MJPEG_SUFFIXES = frozenset({".mjpeg", ".mjpg"})
_CAMERA = re.compile(r"camera|(?:camera:|/dev/video)?(\d{1,3})")


@dataclass(frozen=True, eq=False)
class MediaSource:
    """One image, one file of arrays, or one stream of frames."""

    name: str
    kind: Literal["image", "arrays", "video", "camera", "mjpeg", "stream"]
    # What its results are named after: the file's stem, under its folders below the input folder.
    stem: Path
    path: Path | None = None
    # The input that led to it: its own file, a folder or a list.
    given: Path | None = None
    camera: int = 0
    stream: Stream | None = None
    # Its frames come whether or not they are taken.
    live: bool = False


@dataclass(frozen=True)
class Frame:
    source: MediaSource
    # Gives a photo or tensors, or raises DataError. Decoding waits until here, so that a dropped JPEG costs nothing.
    read: Callable[[], Photo | list[Array]]
    # Its place in a stream, dropped frames counted.
    index: int | None = None
    fps: float = USUAL_FPS


def find_sources(inputs: Iterable[StrPath], is_result: Callable[[Path], bool]) -> list[MediaSource]:
    """The inputs' images and streams, in order. A folder's files for which `is_result` holds are left out."""
    sources = []
    for item in inputs:
        given = os.fspath(item)
        path, camera = Path(given), _CAMERA.fullmatch(given)
        if given == "-":
            sources.append(_standard_input())
        elif camera and not (path.is_file() or path.is_dir()):
            number = int(camera[1] or 0)
            sources.append(MediaSource(f"camera:{number}", "camera", Path(f"camera{number}"), camera=number, live=True))
        elif "://" in given:
            stream = Stream.at(given)
            stem = Path(re.sub(r"[^\w.-]", "-", stream.url.hostname or ""))
            sources.append(MediaSource(stream.name, "stream", stem, stream=stream, live=True))
        elif path.is_dir():
            sources += [_file_source(file, path, path) for file in _files_in(path, is_result)]
        else:
            sources += [_file_source(file, path.parent, path) for file in find_images(path)]
    if not sources:
        raise UsageError("there is no input to run on")
    return sources


def frames_of(source: MediaSource, stopped: threading.Event) -> Iterator[Frame]:
    """Raises DataError where a stream cannot be opened or breaks off. Once `stopped`, none is joined again."""
    if source.kind == "image":
        yield Frame(source, partial(read_photo, source.name))
    elif source.stream:
        for index, (content, fps) in enumerate(source.stream.frames(stopped)):
            name = f"{source.name} frame {index}"
            read: Callable[[], Photo] = (
                partial(decode_photo, content, name) if isinstance(content, bytes) else partial(Photo, content, name)
            )
            yield Frame(source, read, index, fps)
    elif source.kind == "mjpeg":
        index = -1
        with _open_stream(source) as stream:
            for index, content in enumerate(split_jpegs(stream.read)):
                yield Frame(source, partial(decode_photo, content, f"{source.name} frame {index}"), index)
        if index < 0:
            raise DataError(
                f"{source.name} holds no JPEG frames", "Have the camera write MJPEG, as in rpicam-vid --codec mjpeg."
            )
    else:
        for index, (rgb, fps) in enumerate(read_video(source.path or source.camera)):
            name = f"{source.name} frame {index}"
            read = failing(DataError(f"{name} is damaged")) if rgb is None else partial(Photo, rgb, name)
            yield Frame(source, read, index, fps)


def failing(error: DataError) -> Callable[[], Photo]:
    """The `read` of a frame that has none."""

    def read() -> Photo:
        raise error

    return read


def _standard_input() -> MediaSource:
    if sys.stdin is None or sys.stdin.isatty():
        raise UsageError(
            "- reads MJPEG from a pipe", "For example: rpicam-vid -t 0 --codec mjpeg -o - | netkiln run MODEL -"
        )
    is_file = stat.S_ISREG(os.fstat(sys.stdin.fileno()).st_mode)
    return MediaSource("stdin", "mjpeg", Path("stdin"), live=not is_file)


def _open_stream(source: MediaSource) -> BinaryIO:
    # Unbuffered: a read returns what has arrived, and a thread that waits in it holds no lock when Python exits.
    try:
        return open(source.path or sys.stdin.fileno(), "rb", buffering=0, closefd=source.path is not None)
    except OSError as cause:
        raise DataError(f"{source.name} cannot be read: {cause.strerror}") from cause


def _files_in(folder: Path, is_result: Callable[[Path], bool]) -> list[Path]:
    """Its images; if it has none, its videos; and if it has none of those, its arrays."""
    kinds = IMAGE_SUFFIXES, VIDEO_SUFFIXES | _MJPEG_SUFFIXES, ARRAY_SUFFIXES
    files = [file for file in walk(folder, frozenset[str]().union(*kinds)) if not is_result(file)]
    if not files:
        raise DataError(f"{folder} holds no images, videos or arrays")
    images, videos, arrays = ([file for file in files if file.suffix.lower() in kind] for kind in kinds)
    if images and videos:
        held = counted(len(videos), "video")
        warn(f"{folder} also holds {held}, such as {videos[0].name}; name a video to run on it")
    return sorted(images or videos or arrays, key=lambda file: natural_order(str(file)))


def _file_source(file: Path, folder: Path, given: Path) -> MediaSource:
    is_below = file.is_relative_to(folder) and ".." not in file.relative_to(folder).parts
    stem = (file.parent.relative_to(folder) if is_below else Path()) / file.stem
    if is_array_file(file):
        return MediaSource(str(file), "arrays", stem, file, given)
    if file.suffix.lower() in _MJPEG_SUFFIXES:
        return MediaSource(str(file), "mjpeg", stem, file, given, live=file.is_fifo())
    return MediaSource(str(file), "video" if file.suffix.lower() in VIDEO_SUFFIXES else "image", stem, file, given)
