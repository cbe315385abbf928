"""Takes sources through a network, with decoding, inference and the caller's own work each in its own thread."""

import itertools
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import cv2

from netkiln.data.levels import is_rgb_bytes, pixels_for
from netkiln.data.masks import Color
from netkiln.data.photo import Photo
from netkiln.data.pipeline import ahead, newest
from netkiln.data.sources import Frame, MediaSource, failing, frames_of
from netkiln.engines.base import Engine
from netkiln.errors import DataError, UsageError
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.model.graph import Array
from netkiln.tasks import decode, task_of
from netkiln.tasks.base import Answer, Limits, ManyPasses, Readout, Task
from netkiln.tasks.conventions import image_size_of, preprocessing_of
from netkiln.tasks.draw import draw
from netkiln.tasks.placement import Placement
from netkiln.tasks.preprocess import to_input
from netkiln.tasks.results import Prediction
from netkiln.tasks.samples import Tensors, inputs_in, require_numbers


@dataclass(frozen=True)
class Predictor:
    engine: Engine
    model: Model
    limits: Limits
    # For photos that take more than one pass, and whether the user asked for tiles or samples.
    passes: ManyPasses | None = None
    are_asked: bool = False

    def prepare(self, given: Photo | Tensors) -> Callable[[], Callable[[], Answer]]:
        """Works in three stages, each of which gives the next, so that each can have a thread of its own.

        This call does what it can while the network is busy; the second runs the network; the third decodes.
        """
        if not isinstance(given, Photo):
            if self.are_asked:
                raise UsageError(f"{Keyword('tile')} or {Keyword('samples')} is for photos, not preprocessed arrays")
            return partial(self._infer, given, None)
        preprocessing = preprocessing_of(self.model)
        pixels = pixels_for(given, preprocessing)
        if self.passes:
            return partial(self.passes, self.engine, pixels)
        if is_rgb_bytes(pixels) and (pending := self.engine.submit(pixels, self.limits)):
            return lambda: lambda: (pending(), None)
        tensor, placement = to_input(pixels, preprocessing, image_size_of(self.model))
        return partial(self._infer, [tensor], placement)

    def _infer(self, inputs: Tensors, placement: Placement | None) -> Callable[[], Answer]:
        outputs = self.engine(*inputs)
        return lambda: (decode(self.model, outputs, placement, self.limits), None)


@dataclass(frozen=True, eq=False)
class Result:
    """The answer for one image, frame or array, or the reason that there is none."""

    image: str
    # Its place in a video, a stream or a batch of arrays, from 0, dropped frames counted.
    frame: int | None = None
    error: DataError | None = None
    # None for a preprocessed array.
    photo: Photo | None = field(default=None, repr=False)
    prediction: Prediction | None = None
    summary: Readout = field(default=Readout([], {}), repr=False)
    # When sampling: each pixel's variance, as a mean over the classes.
    uncertainty: Array | None = field(default=None, repr=False)
    # What was written for it: "overlay", "mask", "depth", "result", "uncertainty" and "npz".
    files: dict[str, Path] = field(default_factory=dict)
    # From a camera, a URL or a pipe, which has no end but being stopped.
    live: bool = False

    @property
    def shares(self) -> dict[str, float]:
        """For a mask: the share of the photo that each class present covers."""
        return dict(self.summary.record.get("shares", {}))

    @property
    def outputs(self) -> dict[str, Array]:
        """For the raw task: the arrays by name."""
        return dict(self.summary.files.get("npz", {}))

    @cached_property
    def rgb(self) -> Array | None:
        """The photo as RGB uint8."""
        return None if self.photo is None else self.photo.viewable()

    def to_record(self) -> dict[str, Any]:
        """Its line of JSON Lines."""
        record: dict[str, Any] = {"image": self.image} | ({} if self.frame is None else {"frame": self.frame})
        if self.prediction is None:
            return record | {"error": self.error.message if self.error else None}
        if self.photo:
            record["width"], record["height"] = self.photo.size
        record |= self.summary.record
        if self.uncertainty is not None:
            record["mean_uncertainty"] = float(self.uncertainty.mean())
        return record | {kind: str(path) for kind, path in self.files.items()}


def picture_of(result: Result, task: Task, colors: Sequence[Color] | None) -> Array:
    """For a result with a photo: the picture that the task made, or else the photo, drawn on if there are `colors`."""
    assert result.rgb is not None
    if result.prediction is None or not task.draws:
        return result.rgb
    made: Array | None = result.summary.files.get(task.picture)
    if made is not None:
        return made
    return result.rgb if colors is None else draw(result.rgb, result.prediction, task.labels, colors)


# A frame, its photo if it has one, and what runs the network on it.
_Decoded = tuple[Frame, Photo | None, Callable[[], Callable[[], Answer]] | DataError]


def run_sources(
    sources: Sequence[MediaSource], predictor: Predictor, max_frames: int | None, *, keep_frames: bool
) -> Generator[tuple[Frame, Result], None, None]:
    for is_live, group in itertools.groupby(sources, lambda source: source.live and not keep_frames):
        stopped = threading.Event()
        frames_in = partial(_frames, model=predictor.model, limit=max_frames, stopped=stopped, drop_stale=is_live)
        frames = itertools.chain.from_iterable(map(frames_in, group))
        decoded = (_decode(frame, predictor) for frame in frames)
        # A live frame is taken only when the network is free: one that waited in a queue would be stale.
        inferred = ahead(_infer(decoded if is_live else ahead(decoded), predictor.model), depth=1)
        with _opencv_beside(predictor.engine), closing(inferred):
            try:
                for frame, finish in inferred:
                    yield frame, finish()
            finally:
                stopped.set()


@contextmanager
def _opencv_beside(engine: Engine) -> Iterator[None]:
    """Where the network has every core, OpenCV's own threads would only spin in its way."""
    before = cv2.getNumThreads()
    if engine.threads < before:
        yield
        return
    cv2.setNumThreads(0)
    try:
        yield
    finally:
        cv2.setNumThreads(before)


def _frames(
    source: MediaSource, model: Model, limit: int | None, stopped: threading.Event, *, drop_stale: bool
) -> Iterator[Frame]:
    """A stream that cannot be opened, or breaks off, ends in a frame that fails to be read."""
    frames = _array_frames(source, model) if source.kind == "arrays" else frames_of(source, stopped)
    try:
        yield from itertools.islice(newest(frames) if drop_stale else frames, limit)
    except DataError as error:
        yield Frame(source, failing(error))


def _array_frames(source: MediaSource, model: Model) -> Iterator[Frame]:
    def read(item: Photo | Tensors) -> Photo | Tensors:
        return item if isinstance(item, Photo) else require_numbers(item, source.name)

    items = inputs_in(Path(source.name), model)
    for index, item in enumerate(items):
        yield Frame(source, partial(read, item), index if len(items) > 1 else None)


def _decode(frame: Frame, predictor: Predictor) -> _Decoded:
    try:
        given = frame.read()
        return frame, given if isinstance(given, Photo) else None, predictor.prepare(given)
    except DataError as error:
        return frame, None, error


def _infer(decoded: Iterable[_Decoded], model: Model) -> Iterator[tuple[Frame, Callable[[], Result]]]:
    for frame, photo, infer in decoded:
        if isinstance(infer, DataError):
            yield frame, partial(Result, frame.source.name, frame.index, error=infer, live=frame.source.live)
        else:
            yield frame, partial(_result, model, frame, photo, infer())


def _result(model: Model, frame: Frame, photo: Photo | None, answer: Callable[[], Answer]) -> Result:
    prediction, variance = answer()
    source, summary = frame.source, task_of(model).summarize(prediction)
    return Result(source.name, frame.index, None, photo, prediction, summary, variance, live=source.live)


@contextmanager
def following(results: Generator[Result, None, None]) -> Iterator[None]:
    """As `contextlib.closing`, but an error or Ctrl-C in the block counts as one in the run."""
    with closing(results):
        try:
            yield
        except BaseException as stop:
            results.throw(stop)
            raise
