"""What a task does with a labelled data set: scores answers against its truth, and counts, shows and stores that."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from netkiln.data.datasets import Dataset, TrueBox, Truth
from netkiln.data.masks import IGNORE
from netkiln.errors import UnsupportedError
from netkiln.keywords import Keyword
from netkiln.model.graph import Array
from netkiln.tasks.base import Limits
from netkiln.tasks.results import Prediction


@dataclass(frozen=True)
class ClassResult:
    name: str
    # Its images, pixels or boxes in the data.
    count: int
    metrics: dict[str, float]


@dataclass(frozen=True)
class Confusion:
    """`matrix[row][column]` counts what is truly `labels[row]` and was taken for `labels[column]`."""

    labels: tuple[str, ...]
    matrix: Array


@dataclass(frozen=True)
class Scores:
    metrics: dict[str, float]
    classes: tuple[ClassResult, ...] = ()
    confusion: Confusion | None = None
    # Where another metric than the scorer's usual one stands for these.
    headline: str | None = None


class Scorer(ABC):
    """Sums up predictions one image at a time. The data's classes that the model lacks are not scored."""

    # The one metric that stands for the task, what `add` gives, and what the data's classes are counted in.
    headline: ClassVar[str]
    image_score: ClassVar[str]
    counted: ClassVar[str] = "Images"
    # The metric that picks a run's best weights, where `headline` would level off while they still improve.
    finer: ClassVar[str | None] = None
    # 1 where more of `headline` and `image_score` is better, and -1 where they are errors.
    direction: ClassVar[int] = 1
    # What an image must have, to be scored.
    scorable: ClassVar[str] = "shows a class that the model has"
    # What the views call its metrics.
    titles: ClassVar[Mapping[str, str]] = {}
    # Those to score at, where they are not the task's usual ones.
    limits: ClassVar[Limits | None] = None
    # For the search for a preprocessing: the resizing to try first and second; the images in the first round and later.
    resizes: ClassVar[tuple[str, str]]
    rounds: ClassVar[tuple[int, int]]
    # How many answers a training run's page shows.
    examples: ClassVar[int] = 6

    def __init__(self, names: tuple[str, ...], to_data: Array) -> None:
        """`names` are the data's classes; `to_data` gives each of the model's classes its index there, or -1.

        Both are empty where the data has no classes.
        """
        self.names = names
        # The index after the data's classes stands for any other answer.
        self.other = len(names)
        self.to_data = np.where(to_data < 0, self.other, to_data)
        self.shared = np.isin(np.arange(len(names)), to_data)
        self.counts = np.zeros((self.other + 1, self.other + 1), np.int64)

    @classmethod
    def for_data(cls, dataset: Dataset, to_data: Array) -> Self:
        return cls(dataset.classes.names, to_data)

    @abstractmethod
    def add(self, prediction: Prediction, truth: Truth) -> float | None:
        """Counts one image, and gives its `image_score`; None if it has nothing to score, NaN if none of its own."""

    @abstractmethod
    def scores(self) -> Scores: ...

    def extra_metric(self, name: str) -> float | None:
        """A metric that `scores` leaves out because its name holds a setting, such as top3. None: there is none."""
        return None

    @staticmethod
    def count(truth: Truth, classes: int) -> Array:
        """How much there is of each class, and then of none."""
        return np.zeros(classes + 1, np.int64)

    @staticmethod
    @abstractmethod
    def as_answer(truth: Truth, names: Sequence[str]) -> Prediction | None:
        """For showing, with scores of NaN. None where the labels could not be read."""

    @staticmethod
    def as_test_vector(truth: Truth, known: Sequence[int]) -> Array | None:
        """As entry.jinja's `truth`, with the `known` classes alone. None where that leaves nothing to score."""
        raise UnsupportedError(
            f"{Keyword('test_vectors')} is not for a network of this task", "`netkiln eval` scores the same C."
        )

    def as_scored(self, prediction: Prediction) -> Prediction:
        """The prediction in the terms that `add` judges it in, for showing beside the truth."""
        return prediction

    def _confusion(self, other: str) -> Confusion:
        """The matrix without the classes that were neither present nor predicted."""
        used = np.flatnonzero(self.counts.sum(axis=0) + self.counts.sum(axis=1))
        names = (*self.names, other)
        return Confusion(tuple(names[index] for index in used), self.counts[np.ix_(used, used)])


class MeanScorer(Scorer):
    """For metrics that are each a mean over the images."""

    def __init__(self, names: tuple[str, ...], to_data: Array) -> None:
        super().__init__(names, to_data)
        # `add` appends an image's values, in the order of `titles`.
        self.rows: list[tuple[float, ...]] = []

    def scores(self) -> Scores:
        return Scores({name: mean([row[place] for row in self.rows]) for place, name in enumerate(self.titles)})


def as_truth(answer: Prediction) -> Truth:
    """A class, a mask or plain boxes, as labels that another network's answer can be scored against."""
    mask = answer.mask
    return Truth(
        label=answer.classes[0].index if answer.classes else None,
        mask=None if mask is None else np.where(mask == np.iinfo(mask.dtype).max, IGNORE, mask.astype(np.int16)),
        boxes=tuple(TrueBox(box.index, box.xyxy) for box in answer.boxes),
    )


def ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole else float("nan")


def mean(values: Array | list[float]) -> float:
    """The mean of those that are defined."""
    defined = np.asarray(values, float)[np.isfinite(values)]
    return ratio(defined.sum(), defined.size)
