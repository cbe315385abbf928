"""Judges a classifier: against labels by top-1, top-5 and class accuracy; against an engine by its best class."""

import math
import re
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from netkiln.data.datasets import Truth
from netkiln.model.graph import Array
from netkiln.tasks.agreement import Compared, Comparer
from netkiln.tasks.class_scores import class_distance
from netkiln.tasks.placement import Placement
from netkiln.tasks.results import ClassScore, Prediction
from netkiln.tasks.scoring import ClassResult, Scorer, Scores, mean, ratio


class ClassScorer(Scorer):
    headline, image_score, counted = "top1", "the probability of the true class", "Images"
    # A class per image says far less than a mask or boxes do.
    resizes, rounds, examples = ("crop", "stretch"), (64, 500), 12

    def __init__(self, names: tuple[str, ...], to_data: Array) -> None:
        super().__init__(names, to_data)
        # For each image, how many classes came before the true one.
        self._ranks: list[int] = []

    def add(self, prediction: Prediction, truth: Truth) -> float | None:
        assert truth.label is not None and prediction.probabilities is not None
        if not self.shared[truth.label]:
            return None
        self.counts[truth.label, self.to_data[prediction.classes[0].index]] += 1
        # The listed classes come first, since probabilities that round to 0 have lost their order.
        order = np.append([found.index for found in prediction.classes], np.argsort(-prediction.probabilities))
        places = np.sort(np.unique(order, return_index=True)[1])
        self._ranks.append(int(np.argmax(self.to_data[order[places]] == truth.label)))
        return float(prediction.probabilities[self.to_data == truth.label].sum())

    def scores(self) -> Scores:
        hits, totals = self.counts.diagonal(), self.counts.sum(axis=1)
        classes = tuple(
            ClassResult(name, int(total), {"top1": ratio(hit, total)})
            for name, hit, total in zip(self.names, hits, totals, strict=False)
            if total
        )
        metrics = {
            "top1": ratio(hits.sum(), totals.sum()),
            "top5": self._top(5),
            "class_accuracy": mean([result.metrics["top1"] for result in classes]),
        }
        return Scores(metrics, classes, self._confusion("(other)"))

    def extra_metric(self, name: str) -> float | None:
        match = re.fullmatch(r"top([1-9][0-9]{0,8})", name)
        return self._top(int(match[1])) if match else None

    def _top(self, count: int) -> float:
        return ratio(sum(rank < count for rank in self._ranks), len(self._ranks))

    @staticmethod
    def count(truth: Truth, classes: int) -> Array:
        return np.bincount(np.array([] if truth.label is None else [truth.label], int), minlength=classes + 1)

    @staticmethod
    def as_answer(truth: Truth, names: Sequence[str]) -> Prediction | None:
        if truth.label is None:
            return None
        return Prediction("classify", classes=(ClassScore(names[truth.label], truth.label, math.nan),))

    @staticmethod
    def as_test_vector(truth: Truth, known: Sequence[int]) -> Array | None:
        return np.array([truth.label], "<i4") if truth.label in known else None


class SameClass(Comparer):
    measure, words, title = "top1", "the same top-1 class", "Same top-1"
    expected: ClassVar = {"fp32": 0.9999, "fp16": 0.99, "int8": 0.85}

    def compare(self, actual: Sequence[Array], expected: Sequence[Array], placement: Placement | None) -> Compared:
        ours, theirs = self.answers(actual, expected, placement)
        scores, wanted = actual[0].reshape(-1), expected[0].reshape(-1)
        logits = not np.array_equal(theirs.probabilities[-len(wanted) :], wanted)
        same = ours.classes[0].index == theirs.classes[0].index
        harm = float(np.abs(ours.probabilities - theirs.probabilities).sum()) / 2
        return Compared((ours, theirs), same, 1, *class_distance(scores, wanted, logits=logits), harm)

    @classmethod
    def caption(cls, share: float) -> str:
        return "the same top-1" if share else "another top-1"
