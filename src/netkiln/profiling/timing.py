"""Times a call, or each stage from an image file to a drawn answer."""

import itertools
import math
import statistics
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from netkiln.data.images import read_photo
from netkiln.engines.base import Engine
from netkiln.errors import ModelError, UnsupportedError, UsageError, warn
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.passes.seed import seed_missing
from netkiln.progress import Progress
from netkiln.tasks import decode, decoded_task_of, limits_for
from netkiln.tasks.conventions import image_size_of, preprocessing_of
from netkiln.tasks.draw import draw, palette
from netkiln.tasks.preprocess import preprocess
from netkiln.tasks.samples import Sample, SampleSource, open_samples, seeded_samples

_MOST_IMAGES = 16


class Stopwatch:
    """`with clock(name):` times a block. One that raises is not counted."""

    def __init__(self) -> None:
        self._times: dict[str, list[float]] = {}

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._times.setdefault(name, []).append(time.perf_counter() - start)

    def medians_ms(self) -> dict[str, float]:
        return {name: statistics.median(runs) * 1e3 for name, runs in self._times.items()}


def turns(seconds: float, most: float = math.inf) -> Iterator[int]:
    """Counts at least three runs, and as many more as fit in `seconds`."""
    end = time.perf_counter() + seconds
    return itertools.takewhile(lambda run: run < 3 or (run < most and time.perf_counter() < end), itertools.count())


def median_ms(call: Callable[[], object]) -> float:
    """Of warm runs."""
    call()
    return statistics.median(timeit.timeit(call, number=1) for _ in turns(0.2, 300)) * 1e3


def time_stages(engine: Engine, paths: Sequence[Path], progress: Progress) -> dict[str, float]:
    """Each stage's median over the images, in milliseconds. Outputs that cannot be decoded end it at the network."""
    model = engine.model
    preprocessing, size = preprocessing_of(model), image_size_of(model)
    timed, decodable = Stopwatch(), True
    # The first image runs twice, because its first run also loads fonts and codecs.
    for done, path in enumerate([paths[0], *paths]):
        progress("timing stages", done, len(paths))
        stage = timed if done else Stopwatch()
        with stage("read"):
            photo = read_photo(path)
        with stage("preprocess"):
            tensor, placement = preprocess(photo, preprocessing, size)
        with stage("network"):
            outputs = engine(tensor)
        if not decodable:
            continue
        try:
            labels = decoded_task_of(model).labels
            with stage("decode"):
                prediction = decode(model, outputs, placement, limits_for(model))
        except (ModelError, UnsupportedError, UsageError) as error:
            warn(f"decoding and drawing are not timed: {error}")
            decodable = False
            continue
        colors = palette(len(labels), model.card.colors)
        with stage("draw"):
            draw(photo.viewable(), prediction, labels, colors)
    return {name: ms for name, ms in timed.medians_ms().items() if decodable or name not in ("decode", "draw")}


def what_to_time(
    model: Model, samples: SampleSource | None, seconds: float, seed: int
) -> tuple[Model, Sequence[Sample], list[Path]]:
    """Checks a profile's arguments. Gives the Model with no weight missing, inputs, and files to time stages on."""
    if not 0 <= seconds < math.inf:
        raise UsageError(f"{Keyword('seconds', seconds)} is not a length of time")
    inputs = seeded_samples(model, 1, seed) if samples is None else open_samples(samples, model)
    paths = [sample.path for sample in inputs[:: math.ceil(len(inputs) / _MOST_IMAGES)] if sample.path]
    return seed_missing(model, seed), inputs, paths
