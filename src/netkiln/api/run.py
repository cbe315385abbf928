"""`run`: a model's answers for images, video and cameras."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from netkiln.api.limits import warn_of_unused_limits
from netkiln.data.sources import Frame, find_sources
from netkiln.engines.base import Engine
from netkiln.engines.choose import engine_for, model_of
from netkiln.errors import UsageError
from netkiln.files import StrPath
from netkiln.model import Model
from netkiln.passes.sampling import with_dropout_masks
from netkiln.progress import Progress, no_progress
from netkiln.running.files import ResultFiles, is_result
from netkiln.running.pipeline import Result, run_sources
from netkiln.running.predict import Predictor
from netkiln.tasks.conventions import preprocessing_of, task_of
from netkiln.tasks.decode import limits_for
from netkiln.tasks.draw import class_shares, palette
from netkiln.tasks.layouts import MaskLayout, layout_of, no_task


def run(
    model: Model | Engine,
    inputs: StrPath | Iterable[StrPath],
    output: StrPath | None = None,
    *,
    score: float | None = None,
    iou: float | None = None,
    max_boxes: int | None = None,
    tile: bool = False,
    samples: int | None = None,
    seed: int = 0,
    max_frames: int | None = None,
    keep_frames: bool = False,
    force: bool = False,
    engine: str = "native",
    threads: int = 1,
    cuda_graph: bool | None = None,
    progress: Progress = no_progress,
) -> Generator[Result, None, None]:
    """A Result for each image or frame, in order. The work is done as they are taken.

    `inputs` are images, .npy or .npz files, folders, list files, videos, "camera:N", or "-" for MJPEG on standard
    input. One that cannot be read gives a Result with an `error`, and the rest go on. With `output`, the files are
    complete once the generator ends or is closed. After an error, its video and JSON Lines are named
    NAME.unfinished.* instead.
    """
    subject = model_of(model, "run")
    layout = layout_of(subject) if task_of(subject) else None
    if (tile or samples) and not isinstance(layout, MaskLayout):
        raise UsageError(f"--{'tile' if tile else 'samples'} is for segmenters, and {subject.name} is not one")
    if samples is not None and samples < 2:
        raise UsageError(f"--samples {samples} must be at least 2, to show any uncertainty")
    if max_frames is not None and max_frames < 1:
        raise UsageError(f"--max-frames {max_frames} must be at least 1")
    if layout is None and (score, iou, max_boxes) != (None, None, None):
        raise no_task(subject)
    if layout:
        warn_of_unused_limits(subject, score, iou, max_boxes)
    target = None if output is None else Path(output)
    given = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    sources = find_sources(given, partial(is_result, output=target))
    if any(source.kind != "arrays" for source in sources):
        preprocessing_of(subject)  # Raises before the compiler runs.
    labels, limits = layout.labels if layout else (), limits_for(subject, score, iou, max_boxes)
    colors = palette(len(labels), subject.card.colors)
    files = ResultFiles(target, sources, subject.job, labels, colors, force=force) if target else None
    progress("Compiling", 0, None)
    compiled = engine_for(with_dropout_masks(subject) if samples else model, engine, threads, cuda_graph)
    predictor = Predictor(compiled, subject, limits, tile, samples, seed)
    results = run_sources(sources, predictor, max_frames, keep_frames=keep_frames)
    total = len(sources) if all(source.kind == "image" for source in sources) else None
    return _finished(
        results, partial(_named, model=subject, labels=labels), files, lambda done: progress("Running", done, total)
    )


@contextmanager
def following(results: Generator[Result, None, None]) -> Iterator[None]:
    """As `contextlib.closing`, but an error or Ctrl-C in the block counts as one in the run."""
    with closing(results):
        try:
            yield
        except BaseException as stop:
            results.throw(stop)
            raise


def _finished(
    results: Generator[tuple[Frame, Result], None, None],
    named: Callable[[Result], Result],
    files: ResultFiles | None,
    count: Callable[[int], None],
) -> Generator[Result, None, None]:
    is_live = False
    with closing(results):
        try:
            for done, (frame, result) in enumerate(results, start=1):
                is_live, result = result.live, named(result)
                count(done)
                yield files.write(frame, result) if files else result
        except BaseException as stop:
            is_meant = isinstance(stop, GeneratorExit) or (is_live and isinstance(stop, KeyboardInterrupt))
            if files and not is_meant:
                files.abandon()
            raise
        finally:
            if files:
                files.close()


def _named(result: Result, model: Model, labels: Sequence[str]) -> Result:
    """With its raw outputs, or the shares of its mask, by name."""
    if result.prediction and result.prediction.task == "raw":
        outputs = dict(zip(model.output_shapes, result.prediction.outputs, strict=True))
        return dataclasses.replace(result, outputs=outputs)
    if result.prediction is None or result.prediction.mask is None:
        return result
    shares: dict[str, float] = defaultdict(float)
    for label, share in zip(labels, class_shares(result.prediction.mask, len(labels)).tolist(), strict=True):
        if share:
            shares[label] += share
    return dataclasses.replace(result, shares=dict(sorted(shares.items(), key=lambda item: -item[1])))
