"""Judges a detector against labels: by COCO's AP, Darknet's mAP and confusion."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, Self

import numpy as np

from netkiln.data.datasets import Dataset, TrueBox, Truth
from netkiln.data.objects import Extras
from netkiln.model.graph import Array
from netkiln.tasks.base import Limits
from netkiln.tasks.cutout import Cutout
from netkiln.tasks.detect.average_precision import (
    ScoredImage,
    coco_precision,
    counts,
    darknet_ap,
    darknet_verdicts,
    extra_names,
    likeness_by,
)
from netkiln.tasks.detect.overlap import MATCH_IOU, overlaps_of
from netkiln.tasks.results import Box, Prediction
from netkiln.tasks.scoring import ClassResult, Scorer, Scores, mean, ratio

# Precision, recall and the confusion matrix count the boxes above this score, as Darknet's do.
CONFIDENT = 0.25
_PLAIN = Extras()
# The rows of COCO's precision that each AP is the mean of.
_THRESHOLDS = {"ap50": slice(0, 1), "ap": slice(None), "ap75": slice(5, 6)}


class BoxScorer(Scorer):
    headline, image_score, counted = "ap50", f"the F1 of the boxes that score above {CONFIDENT}", "Boxes"
    # AP50 does not tell loose boxes from tight ones.
    finer = "ap"
    # AP needs the unsure boxes too. These are Darknet's score and COCO's count.
    limits: ClassVar[Limits] = Limits(score=0.005, max_boxes=100)
    resizes, rounds = ("letterbox", "stretch"), (16, 128)
    titles: ClassVar = {
        f"{name}_{metric}": f"{name.title()} {metric.upper()}"
        for name in extra_names(Extras(masks=True, keypoints=1, rotated=True))
        for metric in _THRESHOLDS
    }

    def __init__(self, names: tuple[str, ...], to_data: Array, extras: Extras = _PLAIN) -> None:
        """`extras` are those that both the answers and the labels have."""
        super().__init__(names, to_data)
        self._extras = extras
        self._images: list[ScoredImage] = []

    @classmethod
    def for_data(cls, dataset: Dataset, to_data: Array) -> Self:
        return cls(dataset.classes.names, to_data, dataset.extras)

    def add(self, prediction: Prediction, truth: Truth) -> float | None:
        truths = tuple(box for box in truth.boxes if self.shared[box.index])
        boxes = sorted(self._in_data_classes(prediction), key=lambda box: -box.score)
        corners = np.array([box.xyxy for box in boxes]).reshape(-1, 4)
        scores = np.array([box.score for box in boxes])
        classes = np.array([box.index for box in boxes], int)
        overlaps = overlaps_of(corners, np.array([box.xyxy for box in truths]).reshape(-1, 4))
        verdicts = darknet_verdicts(overlaps, classes, truths)
        likenesses = {name: likeness_by(name, self._extras, boxes, truths) for name in extra_names(self._extras)}
        plain = tuple(replace(box, mask=None, keypoints=None, corners=None) for box in truths)
        self._images.append(ScoredImage(plain, corners, scores, classes, verdicts, likenesses))

        confident = (scores > CONFIDENT) & (verdicts >= 0)
        self._count_confusion(overlaps[confident], classes[confident], truths)
        total = confident.sum() + sum(map(counts, truths))
        return ratio(2 * verdicts[confident].sum(), total) if total else 1.0

    def as_scored(self, prediction: Prediction) -> Prediction:
        return Prediction(
            "detect", boxes=tuple(box for box in self._in_data_classes(prediction) if box.score > CONFIDENT)
        )

    def _in_data_classes(self, prediction: Prediction) -> list[Box]:
        found = ((int(self.to_data[box.index]), box) for box in prediction.boxes)
        return [replace(box, label=self.names[index], index=index) for index, box in found if index != self.other]

    def scores(self) -> Scores:
        wanted = [box.index for image in self._images for box in image.truths if counts(box)]
        totals = np.bincount(np.array(wanted, int), minlength=self.other)
        scores, classes, verdicts = (
            np.concatenate([np.zeros(0, int), *(getattr(image, name) for image in self._images)])
            for name in ("scores", "classes", "verdicts")
        )
        shared, extras = np.flatnonzero(self.shared).tolist(), extra_names(self._extras)
        aps = [self._aps(index, extras) for index in shared]
        results = []
        for index, own_aps in zip(shared, aps, strict=True):
            own = (classes == index) & (verdicts >= 0)
            metrics = {name: ap for name, ap in own_aps.items() if name.endswith(("ap50", "ap"))}
            metrics["darknet_ap"] = darknet_ap(scores[own], verdicts[own], totals[index])
            results.append(ClassResult(self.names[index], int(totals[index]), metrics))
        confident = verdicts[(scores > CONFIDENT) & (verdicts >= 0)]
        metrics = {
            **{name: mean([own_aps[name] for own_aps in aps]) for name in aps[0]},
            "darknet_map": mean([result.metrics["darknet_ap"] for result in results]),
            "precision": ratio(confident.sum(), len(confident)),
            "recall": ratio(confident.sum(), totals.sum()),
            "f1": ratio(2 * confident.sum(), len(confident) + totals.sum()),
        }
        headline = next((f"{name}_ap50" for name in extras if not math.isnan(metrics[f"{name}_ap50"])), None)
        return Scores(metrics, tuple(results), self._confusion("(nothing)"), headline)

    def extra_metric(self, name: str) -> float | None:
        """darknet_map@0.75 is at that overlap, and darknet_map@0.5/11 the mean over 11 recalls."""
        if not (match := re.fullmatch(r"darknet_map@(0|1|0\.[0-9]+)(?:/([0-9]{1,4}))?", name)):
            return None
        rows, wanted = [np.empty((0, 3))], np.zeros(self.other, int)
        for image in self._images:
            overlaps = overlaps_of(image.corners, np.array([box.xyxy for box in image.truths]).reshape(-1, 4))
            verdicts = darknet_verdicts(overlaps, image.classes, image.truths, float(match[1]))
            rows.append(np.column_stack([image.scores, image.classes, verdicts])[verdicts >= 0])
            np.add.at(wanted, [box.index for box in image.truths if counts(box)], 1)
        scores, classes, hits = np.concatenate(rows).T
        own = ((classes == index, wanted[index]) for index in np.flatnonzero(self.shared))
        return mean([darknet_ap(scores[mine], hits[mine], total, int(match[2] or 0)) for mine, total in own])

    def _aps(self, index: int, extras: list[str]) -> dict[str, float]:
        """One class at a time, because COCO's scorer holds a dictionary for each box."""
        aps: dict[str, float] = {}
        for name in extras:
            precision = coco_precision(self._images, index, name)
            aps |= {f"{name}_{metric}": mean(precision[rows, :, 0]) for metric, rows in _THRESHOLDS.items()}
        precision = coco_precision(self._images, index)
        aps |= {metric: mean(precision[rows, :, 0]) for metric, rows in _THRESHOLDS.items()}
        return aps | {f"ap_{size}": mean(precision[..., at]) for at, size in enumerate(("small", "medium", "large"), 1)}

    @staticmethod
    def count(truth: Truth, classes: int) -> Array:
        return np.bincount(np.array([box.index for box in truth.boxes], int), minlength=classes + 1)

    @staticmethod
    def as_answer(truth: Truth, names: Sequence[str]) -> Prediction | None:
        boxes = (
            Box(names[box.index], box.index, math.nan, box.xyxy, cutout, box.keypoints, box.corners)
            for box in truth.boxes
            for cutout in [Cutout.of(box.mask.pixels()) if box.mask else None]
        )
        return Prediction("detect", boxes=tuple(boxes))

    @staticmethod
    def as_test_vector(truth: Truth, known: Sequence[int]) -> Array | None:
        return np.array([(box.index, *box.xyxy) for box in truth.boxes if box.index in known and not box.crowd], "<f4")

    def _count_confusion(self, overlaps: Array, classes: Array, truths: tuple[TrueBox, ...]) -> None:
        """Pairs boxes one to one: those of the same class first, then by overlap."""
        found = dict(enumerate(classes.tolist()))
        wanted = {place: box.index for place, box in enumerate(truths) if counts(box)}
        pairs = [(row, column) for row, column in np.argwhere(overlaps > MATCH_IOU).tolist() if column in wanted]
        pairs.sort(key=lambda pair: (found[pair[0]] != wanted[pair[1]], -overlaps[pair]))
        for row, column in pairs:
            if row in found and column in wanted:
                self.counts[wanted.pop(column), found.pop(row)] += 1
        np.add.at(self.counts[self.other], list(found.values()), 1)
        np.add.at(self.counts[:, self.other], list(wanted.values()), 1)
