"""Judges embeddings by the images that they put nearest: against classes, and against another engine."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from netkiln.data.datasets import Truth
from netkiln.errors import warn
from netkiln.model.graph import Array
from netkiln.tasks.agreement import Compared, MeanComparer, Measure, judge_count
from netkiln.tasks.class_scores import length
from netkiln.tasks.placement import Placement
from netkiln.tasks.results import Prediction
from netkiln.tasks.scoring import Scorer, Scores, mean

# Images whose cosines with all the others are in memory at once.
_BLOCK = 256
# A neighbour that falls no further back than this is kept, since unlike images are all about as far.
_NEAREST = 3
# Images this much closer than the usual pair are one scene, as a video's frames are, and their order is chance.
_SAME_SCENE = 0.1


class NeighbourScorer(Scorer):
    """Looks each image up among all the others. One that is alone in its class is not looked up."""

    headline, image_score = "recall1", ""
    titles: ClassVar = {"recall1": "Nearest is of its class", "recall5": "One of the nearest 5 is"}
    resizes, rounds = ("crop", "stretch"), (200, 1000)

    def __init__(self, names: tuple[str, ...], to_data: Array) -> None:
        super().__init__(names, to_data)
        self.vectors: list[Array] = []
        self.classes: list[int] = []

    def add(self, prediction: Prediction, truth: Truth) -> float | None:
        assert prediction.embedding is not None and truth.label is not None
        self.vectors.append(_direction(prediction.embedding))
        self.classes.append(truth.label)
        return math.nan

    def scores(self) -> Scores:
        classes, ranks = np.array(self.classes), []
        for rows, cosines in _cosines(np.array(self.vectors)):
            is_alike = classes[rows, None] == classes
            best = np.where(is_alike, cosines, -np.inf).max(axis=1, keepdims=True)
            ranks += ((cosines >= best) & ~is_alike).sum(axis=1)[np.isfinite(best[:, 0])].tolist()
        if not ranks:
            warn("there is no score: no class has two images, so no image has a neighbour of its class to find")
        return Scores({f"recall{count}": mean(np.array(ranks) < count) for count in (1, 5)})

    @staticmethod
    def as_answer(truth: Truth, names: Sequence[str]) -> Prediction | None:
        return None


class SameEmbedding(MeanComparer):
    """A cosine alone proves little where all of a network's vectors point much the same way, hence the neighbours."""

    measure, words, title = "cosine", "the mean cosine", "Cosine"
    expected: ClassVar = {"fp32": 0.9999, "fp16": 0.999, "int8": 0.97}
    _kept: ClassVar = {"fp32": 0.999, "fp16": 0.99, "int8": 0.9}

    def __init__(self, task: Any, precision: str) -> None:
        super().__init__(task, precision)
        self._pairs: list[tuple[Array, Array]] = []

    def compare(self, actual: Sequence[Array], expected: Sequence[Array], placement: Placement | None) -> Compared:
        answers = self.answers(actual, expected, placement)
        ours, theirs = (answer.embedding for answer in answers)
        self._pairs.append((_direction(ours), _direction(theirs)))
        cosine = float(np.dot(*self._pairs[-1])) if theirs.any() or ours.any() else 1.0
        self.shares.append(cosine)
        return Compared(answers, cosine, 1, length(ours - theirs), length(theirs), 1 - cosine)

    def further(self) -> tuple[Measure, ...]:
        if len(self._pairs) <= _NEAREST + 1:
            return ()
        ours, theirs = np.array(self._pairs).transpose(1, 0, 2)
        kept = 0
        for (_, among_ours), (_, among_theirs) in zip(_cosines(ours), _cosines(theirs), strict=True):
            nearest, apart = among_theirs.argmax(axis=1, keepdims=True), 1 - among_theirs
            wanted = np.take_along_axis(among_ours, nearest, axis=1)
            are_rivals = apart >= _SAME_SCENE * np.median(apart, axis=1, keepdims=True)
            np.put_along_axis(are_rivals, nearest, values=False, axis=1)
            # A tie counts against it, or a network that gives one vector for all would keep every neighbour.
            kept += int((((among_ours >= wanted) & are_rivals).sum(axis=1) < _NEAREST).sum())
        threshold, passed = judge_count(kept, len(ours), self._kept[self.precision])
        return (Measure("neighbours", "nearest neighbours kept", kept / len(ours), threshold, passed),)


def _direction(vector: Array) -> Array:
    return np.asarray(vector / (length(vector) or 1), np.float64)


def _cosines(vectors: Array) -> Iterator[tuple[Array, Array]]:
    """In blocks: some rows, and their cosines with all the vectors, with -inf for an image's own."""
    for rows in np.array_split(np.arange(len(vectors)), math.ceil(len(vectors) / _BLOCK)):
        cosines = vectors[rows] @ vectors.T
        cosines[np.arange(len(rows)), rows] = -np.inf
        yield rows, cosines
