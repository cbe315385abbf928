"""Takes sources through a network, with decoding, inference and the caller's own work each in its own thread."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from netkiln.data.photo import Photo
from netkiln.data.pipeline import ahead, newest
from netkiln.data.sources import Frame, MediaSource, failing, frames_of
from netkiln.errors import DataError
from netkiln.model import Model
from netkiln.model.graph import Array
from netkiln.running.predict import Answer, Predictor
from netkiln.tasks.array_files import Tensors, inputs_in, require_numbers
from netkiln.tasks.results import Prediction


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
    # For a mask: the share of the photo that each class present covers.
    shares: dict[str, float] = field(default_factory=dict)
    # For the raw task: the arrays by name.
    outputs: dict[str, Array] = field(default_factory=dict, repr=False)
    # When sampling: each pixel's variance, as a mean over the classes.
    uncertainty: Array | None = field(default=None, repr=False)
    # What was written for it: "overlay", "mask", "uncertainty" and "npz".
    files: dict[str, Path] = field(default_factory=dict)
    # From a camera or a pipe, which has no end but being stopped.
    live: bool = False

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
        if self.prediction.task == "classify":
            record["classes"] = [vars(found) for found in self.prediction.classes]
        elif self.prediction.task == "detect":
            boxes = self.prediction.boxes
            record["boxes"] = [vars(box) | {"xyxy": [round(side, 2) for side in box.xyxy]} for box in boxes]
        elif self.prediction.task == "segment":
            record |= {"mask": None, "shares": self.shares}
        else:
            record |= {"outputs": {name: list(array.shape) for name, array in self.outputs.items()}, "npz": None}
        if self.uncertainty is not None:
            record["mean_uncertainty"] = float(self.uncertainty.mean())
        return record | {kind: str(path) for kind, path in self.files.items()}


# A frame, its photo if it has one, and what runs the network on it.
_Decoded = tuple[Frame, Photo | None, Callable[[], Callable[[], Answer]] | DataError]


def run_sources(
    sources: Sequence[MediaSource], predictor: Predictor, max_frames: int | None, *, keep_frames: bool
) -> Generator[tuple[Frame, Result], None, None]:
    for is_live, group in itertools.groupby(sources, lambda source: source.live and not keep_frames):
        frames = (frame for one in group for frame in _frames(one, predictor.model, max_frames, drop_stale=is_live))
        decoded = (_decode(frame, predictor) for frame in frames)
        # A live frame is taken only when the network is free: one that waited in a queue would be stale.
        with closing(ahead(_infer(decoded if is_live else ahead(decoded)), depth=1)) as inferred:
            for frame, finish in inferred:
                yield frame, finish()


def _frames(source: MediaSource, model: Model, limit: int | None, *, drop_stale: bool) -> Iterator[Frame]:
    """A stream that cannot be opened, or breaks off, ends in a frame that fails to be read."""
    frames = _array_frames(source, model) if source.kind == "arrays" else frames_of(source)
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


def _infer(decoded: Iterable[_Decoded]) -> Iterator[tuple[Frame, Callable[[], Result]]]:
    for frame, photo, infer in decoded:
        if isinstance(infer, DataError):
            yield frame, partial(Result, frame.source.name, frame.index, error=infer, live=frame.source.live)
        else:
            yield frame, partial(_result, frame, photo, infer())


def _result(frame: Frame, photo: Photo | None, answer: Callable[[], Answer]) -> Result:
    prediction, variance = answer()
    source = frame.source
    return Result(source.name, frame.index, photo=photo, prediction=prediction, uncertainty=variance, live=source.live)
