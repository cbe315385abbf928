"""Judges a detector: against labels by COCO's AP, Darknet's mAP and confusion; against an engine by matched boxes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from netkiln.data.datasets import TrueBox, Truth
from netkiln.model.graph import Array
from netkiln.tasks.agreement import Compared, Comparer
from netkiln.tasks.base import Limits
from netkiln.tasks.class_scores import length
from netkiln.tasks.placement import Placement
from netkiln.tasks.results import Box, Prediction
from netkiln.tasks.scoring import ClassResult, Scorer, Scores, mean, ratio

MATCH_IOU = 0.5
# Precision, recall and the confusion matrix count the boxes above this score, as Darknet's do.
CONFIDENT = 0.25
# COCO neither rewards nor misses a box whose area is outside the range being scored. That suits a difficult box.
_IGNORED_AREA = 1e11
# How far a box's score may move. Without this, every box near the cut would count as lost.
_SCORE_MARGIN = {"fp32": 0.01, "fp16": 0.02, "int8": 0.1}
# An object's score is read before NMS, where a small change cannot remove a box, and is followed this far down.
_UNSUPPRESSED = Limits(score=0.05, iou=1, max_boxes=1000)


@dataclass(frozen=True)
class _Image:
    truths: tuple[TrueBox, ...]
    # The boxes found, best first, and for each whether Darknet counts it as a hit (1), false (0) or not at all (-1).
    corners: Array
    scores: Array
    classes: Array
    verdicts: Array


class BoxScorer(Scorer):
    headline, image_score, counted = "ap50", f"the F1 of the boxes that score above {CONFIDENT}", "Boxes"
    # AP needs the unsure boxes too. These are Darknet's score and COCO's count.
    limits: ClassVar[Limits] = Limits(score=0.005, max_boxes=100)
    resizes, rounds = ("letterbox", "stretch"), (16, 128)

    def __init__(self, names: tuple[str, ...], to_data: Array) -> None:
        super().__init__(names, to_data)
        # COCO's scorer needs an image, so an empty one comes first.
        self._images = [_Image((), np.zeros((0, 4)), *np.zeros((3, 0), int))]

    def add(self, prediction: Prediction, truth: Truth) -> float | None:
        truths = tuple(box for box in truth.boxes if self.shared[box.index])
        boxes = [box for box in prediction.boxes if self.to_data[box.index] != self.other]
        boxes.sort(key=lambda box: -box.score)
        corners = np.array([box.xyxy for box in boxes]).reshape(-1, 4)
        scores = np.array([box.score for box in boxes])
        classes = np.array([self.to_data[box.index] for box in boxes], int)
        overlaps = overlaps_of(corners, np.array([box.xyxy for box in truths]).reshape(-1, 4))
        verdicts = darknet_verdicts(overlaps, classes, truths)
        self._images.append(_Image(truths, corners, scores, classes, verdicts))

        confident = (scores > CONFIDENT) & (verdicts >= 0)
        self._count_confusion(overlaps[confident], classes[confident], truths)
        total = confident.sum() + sum(map(_counts, truths))
        return ratio(2 * verdicts[confident].sum(), total) if total else 1.0

    def as_scored(self, prediction: Prediction) -> Prediction:
        found = ((int(self.to_data[box.index]), box) for box in prediction.boxes if box.score > CONFIDENT)
        boxes = (Box(self.names[index], index, box.score, box.xyxy) for index, box in found if index != self.other)
        return Prediction("detect", boxes=tuple(boxes))

    def scores(self) -> Scores:
        wanted = [box.index for image in self._images for box in image.truths if _counts(box)]
        totals = np.bincount(np.array(wanted, int), minlength=self.other)
        scores, classes, verdicts = (
            np.concatenate([getattr(image, name) for image in self._images])
            for name in ("scores", "classes", "verdicts")
        )
        shared = np.flatnonzero(self.shared).tolist()
        precision = _coco_precision(self._images, shared)
        results = []
        for place, index in enumerate(shared):
            own = (classes == index) & (verdicts >= 0)
            metrics = {
                "ap50": mean(precision[0, :, place, 0]),
                "ap": mean(precision[:, :, place, 0]),
                "darknet_ap": darknet_ap(scores[own], verdicts[own], totals[index]),
            }
            results.append(ClassResult(self.names[index], int(totals[index]), metrics))
        confident = verdicts[(scores > CONFIDENT) & (verdicts >= 0)]
        metrics = {
            "ap50": mean(precision[0, ..., 0]),
            "ap": mean(precision[..., 0]),
            "ap75": mean(precision[5, ..., 0]),
            "ap_small": mean(precision[..., 1]),
            "ap_medium": mean(precision[..., 2]),
            "ap_large": mean(precision[..., 3]),
            "darknet_map": mean([result.metrics["darknet_ap"] for result in results]),
            "precision": ratio(confident.sum(), len(confident)),
            "recall": ratio(confident.sum(), totals.sum()),
            "f1": ratio(2 * confident.sum(), len(confident) + totals.sum()),
        }
        return Scores(metrics, tuple(results), self._confusion("(nothing)"))

    @staticmethod
    def count(truth: Truth, classes: int) -> Array:
        return np.bincount(np.array([box.index for box in truth.boxes], int), minlength=classes + 1)

    @staticmethod
    def as_answer(truth: Truth, names: Sequence[str]) -> Prediction | None:
        boxes = (Box(names[box.index], box.index, math.nan, box.xyxy) for box in truth.boxes)
        return Prediction("detect", boxes=tuple(boxes))

    @staticmethod
    def as_test_vector(truth: Truth, known: Sequence[int]) -> Array | None:
        return np.array([(box.index, *box.xyxy) for box in truth.boxes if box.index in known and not box.crowd], "<f4")

    def _count_confusion(self, overlaps: Array, classes: Array, truths: tuple[TrueBox, ...]) -> None:
        """Pairs boxes one to one: those of the same class first, then by overlap."""
        found = dict(enumerate(classes.tolist()))
        wanted = {place: box.index for place, box in enumerate(truths) if _counts(box)}
        pairs = [(row, column) for row, column in np.argwhere(overlaps > MATCH_IOU).tolist() if column in wanted]
        pairs.sort(key=lambda pair: (found[pair[0]] != wanted[pair[1]], -overlaps[pair]))
        for row, column in pairs:
            if row in found and column in wanted:
                self.counts[wanted.pop(column), found.pop(row)] += 1
        np.add.at(self.counts[self.other], list(found.values()), 1)
        np.add.at(self.counts[:, self.other], list(wanted.values()), 1)


def _counts(box: TrueBox) -> bool:
    return not (box.difficult or box.crowd)


def overlaps_of(first: Array, second: Array) -> Array:
    """IoU of each of the first boxes with each of the second. A box with no area overlaps nothing."""
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    common = sides.clip(0).prod(axis=2)
    first_areas, second_areas = ((boxes[:, 2:] - boxes[:, :2]).prod(axis=1) for boxes in (first, second))
    return np.asarray(common / np.where(common > 0, first_areas[:, None] + second_areas - common, 1))


def darknet_verdicts(overlaps: Array, classes: Array, truths: tuple[TrueBox, ...], match: float = MATCH_IOU) -> Array:
    """Each box claims the truth that it overlaps most, taken or not, and only the first claim is a hit."""
    verdicts = np.zeros(len(classes), np.int8)
    near = (overlaps > match) & (classes[:, None] == [box.index for box in truths])
    candidates = overlaps * near * [_counts(box) for box in truths]
    taken = set()
    for row in np.flatnonzero(near.any(axis=1)):
        best = candidates[row].argmax()
        if not candidates[row, best]:
            verdicts[row] = -1
        elif best not in taken:
            verdicts[row] = 1
            taken.add(best)
    return verdicts


def darknet_ap(scores: Array, hits: Array, wanted: int, points: int = 0) -> float:
    """The area under the precision envelope, or its mean at `points` recalls from 0 to 1.

    A class with no boxes in the data scores 0, and still counts in the mean.
    """
    hits = hits[np.argsort(-scores, kind="stable")]
    precision = hits.cumsum() / np.arange(1, len(hits) + 1)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    if points and wanted:
        reached = np.searchsorted(hits.cumsum() / wanted, np.linspace(0, 1, points) - 1e-9)
        return float(np.append(envelope, 0)[reached].mean())
    return float((envelope * hits).sum() / wanted) if wanted else 0.0


def _coco_precision(images: list[_Image], classes: list[int]) -> Array:
    """Precision by IoU (0.5 to 0.95), recall, class and size (any, small, medium, large); NaN with nothing to find."""
    # Imported here because it takes a third of a second, which the other tasks need not pay.
    from faster_coco_eval import COCO, COCOeval_faster

    def annotation(image: int, index: int, xyxy: Any, area: float | None = None, **more: float) -> dict[str, Any]:
        left, top, right, bottom = map(float, xyxy)
        width, height = right - left, bottom - top
        box = [left, top, width, height]
        return {"image_id": image, "category_id": int(index), "bbox": box, "area": area or width * height, **more}

    def collection(annotations: list[dict[str, Any]]) -> Any:
        for number, entry in enumerate(annotations, start=1):
            entry["id"] = number
        listed = {"images": range(len(images)), "categories": classes}
        ids = {key: [{"id": number} for number in numbers] for key, numbers in listed.items()}
        return COCO({**ids, "annotations": annotations})

    truths = [
        annotation(number, box.index, box.xyxy, _IGNORED_AREA if box.difficult else box.area, iscrowd=int(box.crowd))
        for number, image in enumerate(images)
        for box in image.truths
    ]
    found = [
        annotation(number, index, xyxy, score=float(score), iscrowd=0)
        for number, image in enumerate(images)
        for index, xyxy, score in zip(image.classes, image.corners, image.scores, strict=True)
    ]
    evaluation = COCOeval_faster(collection(truths), collection(found), "bbox")
    # COCO's own limit is 100 boxes of a class in an image; here `max_boxes` has set the limit already.
    evaluation.params.maxDets = [max(100, *(len(image.scores) for image in images))]
    evaluation.evaluate()
    evaluation.accumulate()
    precision = np.asarray(evaluation.eval["precision"])[..., -1]
    return np.where(precision < 0, np.nan, precision)


class SameBoxes(Comparer):
    measure, words, title = "boxes", "matched boxes", "Matched boxes"
    expected: ClassVar = {"fp32": 0.999, "fp16": 0.98, "int8": 0.85}

    def compare(self, actual: Sequence[Array], expected: Sequence[Array], placement: Placement | None) -> Compared:
        def boxes_at(limits: Limits) -> list[tuple[Box, ...]]:
            return [self.task.decode(side, placement, limits).boxes for side in (actual, expected)]

        margin, usual = _SCORE_MARGIN[self.precision], self.task.limits
        ours, theirs = lists = boxes_at(replace(usual, score=max(usual.score - margin, 0)))
        # A full list was cut by count, so its last score is the cut that matters.
        cut = max([usual.score] + [boxes[-1].score + margin for boxes in lists if len(boxes) == usual.max_boxes])
        found, wanted = ([box for box in boxes if box.score >= cut] for boxes in lists)
        same = int(np.count_nonzero(_scores_at(found, theirs)) + np.count_nonzero(_scores_at(wanted, ours)))
        # What a full list lacks may score as much as its last box.
        scores, true = (
            _scores_at(found + wanted, boxes).clip(boxes[-1].score if len(boxes) == _UNSUPPRESSED.max_boxes else 0)
            for boxes in boxes_at(_UNSUPPRESSED)
        )
        ours, theirs = (tuple(box for box in boxes if box.score >= usual.score) for boxes in lists)
        moved = sum(abs(box.score - other.score) for box, other in zip(ours, theirs, strict=False))
        harm = (len(true) - same) / max(len(true), 1) + moved / max(len(theirs), 1)
        answers = Prediction("detect", boxes=ours), Prediction("detect", boxes=theirs)
        return Compared(answers, same, len(true), length(scores - true), length(true), harm)


def _scores_at(boxes: Sequence[Box], others: Sequence[Box]) -> Array:
    """For each box, the best score among the `others` of its class and place; zero where there is none."""
    ours, theirs = (
        np.array([(*box.xyxy, box.index, box.score) for box in side]).reshape(-1, 6) for side in (boxes, others)
    )
    # Boxes with no area overlap nothing but themselves.
    near = (overlaps_of(ours[:, :4], theirs[:, :4]) >= MATCH_IOU) | (ours[:, None, :4] == theirs[:, :4]).all(-1)
    return np.asarray((theirs[:, 5] * (near & (ours[:, None, 4] == theirs[:, 4]))).max(axis=1, initial=0))
