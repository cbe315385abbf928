"""The network, at one size and on so many threads."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from ._answers import Prediction, read_answer
from ._frames import Frame
from ._library import MODEL, Entries, Workspace, require_ok

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

_MOST_BOXES = 1 << 20


class Model:
    """Any number of Python threads may call it at once. Each call that is under way has an arena of its own."""

    def __init__(self, threads: int = MODEL["threads"], size: tuple[int, int] | None = None) -> None:
        """`threads` work on each call. `size` is one of `sizes`, by default the first."""
        if not 1 <= operator.index(threads) <= MODEL["most_threads"]:
            raise ValueError(f"threads is {threads}, and must be from 1 to {MODEL['most_threads']}")
        found = [own for own in MODEL["sizes"] if size is None or own["size"] == list(size)]
        if not found:
            built = [tuple(own["size"]) for own in MODEL["sizes"] if own["size"]]
            raise ValueError(f"size is {size}, and {MODEL['name']} was built for {built}")
        self._threads, self._size, self._entries = threads, found[0], Entries(found[0])
        self._idle: list[Workspace] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._threads, self._size["size"])

    def predict(
        self,
        image: ArrayLike | Sequence[ArrayLike],
        *,
        format: str | None = None,
        crop: Sequence[float] | None = None,
        turns: int | None = None,
        score: float = MODEL["limits"]["score"],
        iou: float = MODEL["limits"]["iou"],
        max_boxes: int = MODEL["limits"]["max_boxes"],
    ) -> Prediction:
        """The answer for an image of any size, in that image's pixels.

        image: a uint8 array, height first, that is RGB, grey or RGBA; or a Pillow image. Transparency shows as white.
        format: for other arrays, such as "bgr" for OpenCV's. "nv12", "nv21" and "i420" also take a tuple of planes.
        crop: the left, top, right and bottom of the part to look at, such as a box's `xyxy`.
        turns: the clockwise quarter turns that make the image upright. By default 0, or a Pillow image's own.
        score: what a box, or a pixel of a one-map segmenter, must exceed.
        iou: the overlap at which a box suppresses another.
        """
        if not self._size["takes_pixels"]:
            raise TypeError(f"{MODEL['name']} has no pixel entry, so it takes only tensors: call `run`")
        if not (0 <= score <= 1 and 0 <= iou <= 1):
            raise ValueError(f"score is {score} and iou is {iou}, and both must be from 0 to 1")
        if not 1 <= operator.index(max_boxes) <= _MOST_BOXES:
            raise ValueError(f"max_boxes is {max_boxes}, and must be from 1 to {_MOST_BOXES}")
        frame, entries = Frame(image, format, crop, turns), self._entries
        answer = np.empty(entries.answer_bytes(frame.words, max_boxes), np.uint8)
        if not answer.size:
            raise MemoryError("the answer for so large an image does not fit this machine's memory")
        with self._workspace() as space:
            address = answer.ctypes.data
            require_ok(entries.answer(space.arena, space.threads, frame.words, score, iou, max_boxes, address))

            def draw(row: int, mask: NDArray[Any]) -> None:
                require_ok(entries.answer_mask(space.arena, frame.words, address, row, mask.ctypes.data))

            return read_answer(answer, draw)

    def run(self, *inputs: ArrayLike) -> list[NDArray[Any]]:
        """The network's outputs for its inputs, with no preprocessing or decoding. Images are float NCHW."""
        ports = self._size["inputs"]
        if len(inputs) != len(ports):
            raise TypeError(f"{MODEL['name']} takes {len(ports)} input{'s' * (len(ports) != 1)}, and got {len(inputs)}")
        arrays = [_checked(inputs[index], port) for index, port in enumerate(ports)]
        outputs = [np.empty(_shape_of(port), port["type"]) for port in self._size["outputs"]]
        with self._workspace() as space:
            require_ok(self._entries.run(space.arena, space.threads, *(a.ctypes.data for a in (*arrays, *outputs))))
        return outputs

    @contextmanager
    def _workspace(self) -> Iterator[Workspace]:
        """A list's pop and append are atomic, so there is no lock for a fork to copy while it is held."""
        try:
            space = self._idle.pop()
        except IndexError:
            space = None
        if space is None or space.process != os.getpid():
            space = Workspace(self._entries.arena_bytes(self._threads), self._threads)
        try:
            yield space
        finally:
            self._idle.append(space)


def _shape_of(port: dict[str, Any]) -> tuple[int, ...]:
    """A batch takes the place of a first axis of 1, and goes before any other."""
    shape = tuple(port["shape"])
    return shape if MODEL["batch"] == 1 else (MODEL["batch"], *shape[shape[:1] == (1,) :])


def _checked(given: ArrayLike, port: dict[str, Any]) -> NDArray[Any]:
    array, dtype = np.asarray(given), np.dtype(port["type"])
    # Bytes in place of floats are nearly always pixels that were not normalised.
    if array.shape != _shape_of(port) or (array.dtype.kind == "f") != (dtype.kind == "f"):
        raise ValueError(f"input {port['name']} is {dtype} of shape {_shape_of(port)}, not {array.dtype} {array.shape}")
    converted: NDArray[Any] = np.require(array, dtype, ["C", "A"])
    if dtype.kind != "f" and not np.array_equal(converted, array):
        raise ValueError(f"input {port['name']} holds values that {dtype} cannot")
    return converted
