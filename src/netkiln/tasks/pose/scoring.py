"""Judges a pose network by COCO's keypoint similarity (OKS): against labels, and against another engine."""

from collections.abc import Sequence
from typing import ClassVar, Self

import numpy as np

from netkiln.data.datasets import Dataset, Truth
from netkiln.model.graph import Array
from netkiln.tasks.agreement import Compared, MeanComparer
from netkiln.tasks.class_scores import length
from netkiln.tasks.draw import SEEN
from netkiln.tasks.keypoints import object_area, oks
from netkiln.tasks.placement import Placement
from netkiln.tasks.results import Prediction
from netkiln.tasks.scoring import MeanScorer

# A subject counts as at least this share of the input's side, or a few points close together would allow no error.
_SMALLEST_SUBJECT = 0.25


class PoseScorer(MeanScorer):
    """Scores the photos that have one labelled subject, since the network answers for one."""

    headline, image_score = "oks", "keypoint similarity"
    titles: ClassVar = {"oks": "Mean OKS", "oks50": "OKS over 0.5", "oks75": "OKS over 0.75"}
    resizes, rounds = ("stretch", "letterbox"), (32, 200)
    scorable = "has exactly one object, with its keypoints"
    sigmas: tuple[float, ...] = ()

    @classmethod
    def for_data(cls, dataset: Dataset, to_data: Array) -> Self:
        scorer = super().for_data(dataset, to_data)
        scorer.sigmas = dataset.extras.sigmas
        return scorer

    def add(self, prediction: Prediction, truth: Truth) -> float | None:
        assert prediction.keypoints is not None
        if len(truth.boxes) != 1 or (true := truth.boxes[0].keypoints) is None or not true[:, 2].any():
            return None
        area = object_area(truth.boxes[0].xyxy, truth.boxes[0].area)
        likeness = float(oks(prediction.keypoints, true, area, self.sigmas))
        self.rows.append((likeness, likeness > 0.5, likeness > 0.75))
        return likeness

    @staticmethod
    def as_answer(truth: Truth, names: Sequence[str]) -> Prediction | None:
        keypoints = truth.boxes[0].keypoints if truth.boxes else None
        return None if keypoints is None else Prediction("pose", keypoints=keypoints)


class SamePose(MeanComparer):
    """Only the keypoints that the reference sees count: the place of any other is chance."""

    measure, words, title = "oks", "keypoint similarity (OKS)", "OKS"
    expected: ClassVar = {"fp32": 0.999, "fp16": 0.98, "int8": 0.85}

    def compare(self, actual: Sequence[Array], expected: Sequence[Array], placement: Placement | None) -> Compared:
        answers = self.answers(actual, expected, placement)
        # In the input's pixels, so that a large photo counts as much as a small one.
        ours, theirs = (answer.keypoints for answer in self.answers(actual, expected, None))
        seen = theirs[:, 2] >= SEEN
        if not seen.any():
            return Compared(answers, 0, 0, 0, 0, float(np.abs(ours[:, 2] - theirs[:, 2]).mean()))
        sides = np.maximum(np.ptp(theirs[seen, :2], axis=0), _SMALLEST_SUBJECT * min(self.task.layout.input_size))
        same = float(oks(ours, np.column_stack([theirs[:, :2], seen]), object_area((0, 0, *sides))))
        self.shares.append(same)
        return Compared(answers, same, 1, length(ours[:, 2] - theirs[:, 2]), length(theirs[:, 2]), 1 - same)
