"""Judges a segmenter: against labels by one confusion matrix of all pixels; against an engine by equal pixels."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from netkiln.data.datasets import Truth
from netkiln.data.masks import IGNORE
from netkiln.model.graph import Array
from netkiln.tasks.agreement import Compared, MeanComparer
from netkiln.tasks.base import Task
from netkiln.tasks.class_scores import class_distance
from netkiln.tasks.placement import Placement
from netkiln.tasks.results import Prediction
from netkiln.tasks.scoring import ClassResult, Scorer, Scores, mean, ratio

# Below this share of the pixels, what lies outside the commonest class is too little to judge by.
_SMALLEST_FOREGROUND = 0.005


class MaskScorer(Scorer):
    headline, image_score, counted = "miou", "the share of right pixels", "Pixels"
    resizes, rounds = ("stretch", "letterbox"), (8, 48)

    def add(self, prediction: Prediction, truth: Truth) -> float | None:
        assert truth.mask is not None and prediction.mask is not None
        labelled = truth.mask != IGNORE
        cells = truth.mask[labelled].astype(np.intp) * len(self.counts) + self._in_data(prediction.mask[labelled])
        counts = np.bincount(cells, minlength=self.counts.size).reshape(self.counts.shape)
        counts[:-1][~self.shared] = 0
        self.counts += counts
        return ratio(counts.trace(), counts.sum()) if counts.any() else None

    def as_scored(self, prediction: Prediction) -> Prediction:
        assert prediction.mask is not None
        return Prediction("segment", mask=self._in_data(prediction.mask).astype(np.uint16))

    def _in_data(self, mask: Array) -> Array:
        # Clipping sends the pixels that a crop hid from the network to "other": they are misses.
        return np.append(self.to_data, self.other).take(mask, mode="clip")

    def scores(self) -> Scores:
        hits, totals = self.counts.diagonal(), self.counts.sum(axis=1)
        unions = totals + self.counts.sum(axis=0) - hits
        classes = tuple(
            ClassResult(name, int(total), {"iou": ratio(hit, union), "accuracy": ratio(hit, total)})
            for name, hit, total, union in zip(self.names, hits, totals, unions, strict=False)
            if union
        )
        metrics = {
            "miou": mean([result.metrics["iou"] for result in classes]),
            "pixel_accuracy": ratio(hits.sum(), totals.sum()),
            "class_accuracy": mean([result.metrics["accuracy"] for result in classes]),
        }
        return Scores(metrics, classes, self._confusion("(other)"))

    @staticmethod
    def count(truth: Truth, classes: int) -> Array:
        pixels = np.zeros(0, int) if truth.mask is None else truth.mask.ravel()
        return np.roll(np.bincount(pixels - IGNORE, minlength=classes + 1), IGNORE)

    @staticmethod
    def as_answer(truth: Truth, names: Sequence[str]) -> Prediction | None:
        # An ignored pixel becomes the largest value, which is not tinted.
        return None if truth.mask is None else Prediction("segment", mask=truth.mask.astype(np.uint16))

    @staticmethod
    def as_test_vector(truth: Truth, known: Sequence[int]) -> Array | None:
        return None if truth.mask is None else np.where(np.isin(truth.mask, known), truth.mask, IGNORE).astype("<i2")


class SamePixels(MeanComparer):
    measure, words, title = "pixels", "equal pixels", "Equal pixels"
    expected: ClassVar = {"fp32": 0.999, "fp16": 0.995, "int8": 0.95}

    def __init__(self, task: Task, precision: str) -> None:
        super().__init__(task, precision)
        self._foreground = 0.0

    def compare(self, actual: Sequence[Array], expected: Sequence[Array], placement: Placement | None) -> Compared:
        ours, theirs = self.answers(actual, expected, placement)
        seen = theirs.mask != np.iinfo(theirs.mask.dtype).max
        classes = theirs.mask[seen]
        self._foreground += float(1 - np.bincount(classes).max() / classes.size)
        same = float(np.mean(ours.mask[seen] == classes))
        self.shares.append(same)
        if (layout := self.task.layout).indices:  # There are no scores, but every pixel is evidence.
            return Compared((ours, theirs), same, 1, 1 - same, 1.0, 1 - same)
        maps = layout.read(actual[0]), layout.read(expected[0])
        return Compared((ours, theirs), same, 1, *class_distance(*maps, logits=layout.logits), 1 - same)

    def least_mean(self, total: int) -> float:
        threshold = self.expected[self.precision]
        if (foreground := self._foreground / total) >= _SMALLEST_FOREGROUND:
            # Where one class fills most of the picture, a network that knows nothing else must not pass.
            threshold = max(threshold, 1 - foreground / 2)
        return threshold
