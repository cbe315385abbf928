"""`run`: a model's answers for images, video and cameras."""

import os
from collections.abc import Generator, Iterable
from functools import partial
from pathlib import Path

from netkiln.data.sources import find_sources
from netkiln.engines.base import Engine
from netkiln.engines.choose import as_run_by, engine_for, model_of
from netkiln.errors import UsageError
from netkiln.files import StrPath
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.passes.sampling import with_dropout_masks
from netkiln.progress import Progress, no_progress
from netkiln.running.files import ResultFiles, is_result, written
from netkiln.running.live import live_routes, served
from netkiln.running.pipeline import Predictor, Result, run_sources
from netkiln.running.server import Address, Server
from netkiln.tasks import decoded_task_of, limits_for, task_of, warn_of_unused_limits
from netkiln.tasks.conventions import preprocessing_of
from netkiln.tasks.draw import palette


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
    serve: int | str | None = None,
    annotate: bool = True,
    force: bool = False,
    engine: str = "native",
    threads: int = 1,
    cuda_graph: bool | None = None,
    progress: Progress = no_progress,
) -> Generator[Result, None, None]:
    """Runs a Model on images, video or a camera, and yields each answer in order.

    The model is compiled at once, but the inputs are run only as you iterate. The files in `output` are complete once
    the generator ends or is closed. After an error, the video and JSON Lines are named `NAME.unfinished.*` instead.

    Args:
        model: The Model to run, or a ready Engine, which keeps its own `engine`, `threads` and `cuda_graph`.
        inputs: One input or several: images, .npy or .npz files, folders, list files, videos, "camera:N", RTSP or HTTP
            streams, or "-" for MJPEG on standard input.
        output: A folder for the results, or one .jpg, .png, .mp4, .npz or .jsonl file. None writes nothing.
        score: The score, from 0 to 1, that a box or a pixel of a one-map segmenter must exceed. None takes the Card's
            value, or else 0.25 for a box and 0.5 for a pixel.
        iou: The overlap, from 0 to 1, above which one box suppresses another. None takes the Card's, or else 0.45.
        max_boxes: The most boxes for one image. None takes the Card's value, or else 300.
        tile: Has a segmenter or an image-to-image network take each photo at full resolution, in overlapping tiles of
            the network's size.
        samples: For a segmenter with dropout, how many times to run each photo with the dropout on: 2 or more. Each
            result then has the mean mask and an `uncertainty`. None runs once, without dropout.
        seed: The seed of that dropout.
        max_frames: Stops each video or stream after this many answers. None runs it to its end.
        keep_frames: Runs every frame of a live source. Otherwise the frames that arrive while the network is busy are
            dropped.
        serve: Shows the results in a browser, at a port such as 8080 for this machine alone, or at "ADDRESS:PORT".
            There is no password.
        annotate: Whether the answers are drawn on the pictures and video that are written or served.
        force: Replaces results in `output` that were edited, or came from another model or input.
        engine: The engine that runs the model, named as in `compile`.
        threads: The CPU threads that the network runs on.
        cuda_graph: For the "cuda" engine, whether to replay CUDA graphs, as in `compile`.
        progress: Called as `progress(stage, done, total)` while it works.

    Yields:
        A result for each image or frame, with the name of its `image`, its `frame` number in a stream, its
            `prediction`, and the `files` written for it. An input that cannot be read has an `error` in place of a
            prediction, and the other inputs go on.

    Example:
        ```python
        for result in netkiln.run(model, "photos/", "answers"):
            print(result.image, result.error or result.prediction.boxes)
        ```
    """
    model = as_run_by(model, engine)
    subject = model_of(model, "run")
    task = task_of(subject) if (score, iou, max_boxes) == (None, None, None) else decoded_task_of(subject)
    limits = limits_for(subject, score, iou, max_boxes)
    passes = task.many_passes(subject, limits, tile=tile, samples=samples, seed=seed)
    if samples is not None and samples < 2:
        raise UsageError(f"{Keyword('samples', samples)} must be at least 2, to show any uncertainty")
    if max_frames is not None and max_frames < 1:
        raise UsageError(f"{Keyword('max_frames', max_frames)} must be at least 1")
    warn_of_unused_limits(subject, score, iou, max_boxes)
    target = None if output is None else Path(output)
    given = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    sources = find_sources(given, partial(is_result, output=target))
    if any(source.kind != "arrays" for source in sources):
        preprocessing_of(subject)  # Raises before the compiler runs.
    colors = palette(len(task.labels), subject.card.colors)
    drawn = colors if annotate else None
    files = ResultFiles(target, sources, subject.job, task, drawn, force=force) if target else None
    server = None if serve is None else Server(Address.of(serve), live_routes(subject, annotate=annotate))
    progress("Compiling", 0, None)
    if samples:
        masked = with_dropout_masks(subject)
        model = model.remake(masked) if isinstance(model, Engine) else masked
    compiled = engine_for(model, engine, threads, cuda_graph)
    predictor = Predictor(compiled, subject, limits, passes, are_asked=tile or bool(samples))
    results = run_sources(sources, predictor, max_frames, keep_frames=keep_frames)
    total = len(sources) if all(source.kind == "image" for source in sources) else None
    finished = written(results, files, lambda done: progress("Running", done, total))
    return served(finished, server) if server else finished
