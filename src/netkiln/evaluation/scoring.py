"""Runs an engine over a labelled data set and scores its answers."""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from netkiln.data.datasets import Classes, Dataset, Finding, Sample, Truth
from netkiln.data.levels import pixels_for
from netkiln.data.photo import Photo
from netkiln.data.pipeline import ahead
from netkiln.engines.base import Engine
from netkiln.errors import DataError
from netkiln.model import Model, Preprocessing
from netkiln.model.graph import Array
from netkiln.progress import Progress
from netkiln.task_names import TaskName
from netkiln.tasks import decode, task_of, task_type
from netkiln.tasks.base import Limits
from netkiln.tasks.conventions import image_size_of
from netkiln.tasks.preprocess import preprocess
from netkiln.tasks.results import Prediction
from netkiln.tasks.scoring import ClassResult, Confusion, Scorer

_WORST = 8
# Does what it can for a photo while the network is busy, and gives what runs that and decodes.
_Preparer = Callable[[Photo], Callable[[], Prediction]]


@dataclass(frozen=True)
class PoorImage:
    image: str
    # The scorer's `image_score`, such as the true class's probability or the share of right pixels.
    score: float
    # For showing the two side by side. A mask or boxes are in the data's classes.
    sample: Sample = field(repr=False, compare=False, metadata={"json": False})
    answer: Prediction = field(repr=False, compare=False, metadata={"json": False})


@dataclass(frozen=True)
class PreprocessingTrial:
    flags: str
    samples: int
    # The scorer's `headline`, such as top-1.
    score: float


@dataclass(frozen=True)
class Evaluation:
    model: str
    data: Path
    splits: tuple[str, ...]
    task: TaskName
    # The images that were scored, and those that a fault kept out.
    samples: int
    skipped: int
    # Shares are fractions. One that the data cannot give, such as AP on small boxes where there are none, is NaN.
    metrics: dict[str, float]
    # The one of them that stands for the task.
    headline: str
    classes: tuple[ClassResult, ...]
    # The data's classes that the model does not have.
    unscored_classes: tuple[str, ...]
    confusion: Confusion | None
    worst: tuple[PoorImage, ...]
    findings: tuple[Finding, ...]
    # The preprocessing that was used, as flags, and with `find_preprocessing` all that were tried, best first.
    preprocessing: str
    trials: tuple[PreprocessingTrial, ...]
    data_classes: Classes = field(repr=False, metadata={"json": False})


@dataclass(frozen=True)
class ScoringSetup:
    """Everything about scoring a model that stays the same from one pass over the data to the next."""

    engine: Engine
    # The engine's Model, with its task settled.
    model: Model
    dataset: Dataset
    to_data: Array
    limits: Limits
    progress: Progress

    @property
    def task(self) -> TaskName:
        return task_type(self.model).name


@dataclass
class Tally:
    """One pass over the data with one preprocessing."""

    scorer: Scorer
    scored: int = 0
    skipped: int = 0
    findings: list[Finding] = field(default_factory=list)
    worst: list[PoorImage] = field(default_factory=list)

    def add(self, sample: Sample, answer: Prediction, truth: Truth) -> None:
        score = self.scorer.add(answer, truth)
        if score is None:
            return
        self.scored += 1
        direction = self.scorer.direction
        is_poor = len(self.worst) < _WORST or direction * score < direction * self.worst[-1].score
        if is_poor and not math.isnan(score):
            image = PoorImage(sample.name, score, sample, self.scorer.as_scored(answer))
            self.worst = heapq.nsmallest(_WORST, [*self.worst, image], key=lambda poor: direction * poor.score)


def score_samples(
    setup: ScoringSetup, samples: Sequence[Sample], choices: Sequence[Preprocessing], stage: str
) -> list[Tally]:
    """A tally for each preprocessing. Each image is read once."""
    dataset = setup.dataset
    tallies = [Tally(task_of(setup.model).new_scorer(dataset, setup.to_data)) for _ in choices]
    prepared = ahead(_prepared(samples, [_preparer(setup, choice) for choice in choices]))
    try:
        for step, (sample, truth, answer) in enumerate(prepared):
            setup.progress(stage, step + 1, len(samples) * len(choices))
            tally = tallies[step % len(choices)]
            tally.findings += truth.findings
            if answer is None:
                tally.skipped += 1
                continue
            tally.add(sample, answer(), truth)
    finally:
        prepared.close()
    if not tallies[0].scored:
        reasons = [*map(str, tallies[0].findings[:3])] or [f"None {tallies[0].scorer.scorable}."]
        raise DataError(f"{dataset.path}: no image can be scored, out of {len(samples):,}", *reasons)
    return tallies


def _preparer(setup: ScoringSetup, choice: Preprocessing) -> _Preparer:
    model, engine, limits = setup.model, setup.engine, setup.limits
    if task_of(model).many_passes(model, limits):
        chosen = model.with_card(model.card.replace(preprocessing=choice))
        passes = task_of(chosen).many_passes(chosen, limits)
        assert passes
        return lambda photo: lambda: passes(engine, pixels_for(photo, choice))()[0]

    def prepare(photo: Photo) -> Callable[[], Prediction]:
        tensor, placement = preprocess(photo, choice, image_size_of(model))
        return lambda: decode(model, engine(tensor), placement, limits)

    return prepare


def _prepared(
    samples: Sequence[Sample], preparers: Sequence[_Preparer]
) -> Iterator[tuple[Sample, Truth, Callable[[], Prediction] | None]]:
    for sample in samples:
        image, truth = sample.read_photo()
        usable = not truth.fault
        for prepare in preparers:
            yield sample, truth, prepare(image) if usable and image is not None else None
