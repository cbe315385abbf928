"""Judges a detector against another engine: by matched boxes, and then by their masks, keypoints or corners."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from netkiln.model.graph import Array
from netkiln.tasks.agreement import Compared, Comparer, Distance, Measure
from netkiln.tasks.base import Limits
from netkiln.tasks.class_scores import length
from netkiln.tasks.detect.overlap import MATCH_IOU, overlaps_of, rotated_overlaps
from netkiln.tasks.draw import SEEN
from netkiln.tasks.keypoints import COCO_POINTS, object_area, oks
from netkiln.tasks.placement import Placement
from netkiln.tasks.results import Box, Prediction

# How far a box's score may move. Without this, every box near the cut would count as lost.
_SCORE_MARGIN = {"fp32": 0.01, "fp16": 0.02, "int8": 0.1}
# An object's score is read before NMS, where a small change cannot remove a box, and is followed this far down.
_UNSUPPRESSED = Limits(score=0.05, iou=1, max_boxes=1000)
# For each extra: its words, and the mean over matched boxes that a sound network reaches.
_LIKENESSES = {
    "mask_iou": ("mask IoU", {"fp32": 0.99, "fp16": 0.97, "int8": 0.9}),
    "oks": ("OKS", {"fp32": 0.999, "fp16": 0.97, "int8": 0.9}),
    "rotated_iou": ("rotated IoU", {"fp32": 0.99, "fp16": 0.97, "int8": 0.85}),
}
# The tolerance of keypoints other than COCO's, whose own lie from 0.025 to 0.107.
_SIGMA = 0.05
# COCO labels no keypoints on a smaller object, where rounding by a fraction of a pixel would count as an error.
_LEAST_AREA = 32**2


class SameBoxes(Comparer):
    measure, words, title = "boxes", "matched boxes", "Matched boxes"
    expected: ClassVar = {"fp32": 0.999, "fp16": 0.98, "int8": 0.85}

    def __init__(self, task: Any, precision: str) -> None:
        super().__init__(task, precision)
        # For each extra and each image, the likeness of each pair of matched boxes.
        self._likenesses: dict[str, list[list[float]]] = defaultdict(list)

    def compare(self, actual: Sequence[Array], expected: Sequence[Array], placement: Placement | None) -> Compared:
        def boxes_at(limits: Limits) -> list[tuple[Box, ...]]:
            return [self.task.decode(side, placement, limits).boxes for side in (actual, expected)]

        margin, usual = _SCORE_MARGIN[self.precision], self.task.limits
        ours, theirs = lists = boxes_at(replace(usual, score=max(usual.score - margin, 0)))
        # A full list was cut by count, so its last score is the cut that matters.
        cut = max([usual.score] + [boxes[-1].score + margin for boxes in lists if len(boxes) == usual.max_boxes])
        found, wanted = ([box for box in boxes if box.score >= cut] for boxes in lists)
        same = int(np.count_nonzero(_scores_at(found, theirs)) + np.count_nonzero(_scores_at(wanted, ours)))
        unsuppressed = boxes_at(_UNSUPPRESSED)
        # Before NMS too, where a near tie cannot put a neighbouring cell's mask or keypoints in an object's place.
        pairs = [dict(_likenesses(*pair, margin)) for pair in _partners(wanted, unsuppressed[0])]
        for name in pairs[0] if pairs else ():
            self._likenesses[name].append([pair[name] for pair in pairs])
        unlike = sum(1 - likeness for pair in pairs for likeness in pair.values()) / max(len(pairs), 1)
        # What a full list lacks may score as much as its last box.
        scores, true = (
            _scores_at(found + wanted, boxes).clip(boxes[-1].score if len(boxes) == _UNSUPPRESSED.max_boxes else 0)
            for boxes in unsuppressed
        )
        ours, theirs = (tuple(box for box in boxes if box.score >= usual.score) for boxes in lists)
        moved = sum(abs(box.score - other.score) for box, other in zip(ours, theirs, strict=False))
        harm = (len(true) - same) / max(len(true), 1) + moved / max(len(theirs), 1) + unlike
        answers = Prediction("detect", boxes=ours), Prediction("detect", boxes=theirs)
        return Compared(answers, same, len(true), length(scores - true), length(true), harm)

    def further(self) -> tuple[Measure, ...]:
        measures = []
        for name, images in self._likenesses.items():
            words, expected = _LIKENESSES[name]
            unlike = Distance.of([len(image) - sum(image) for image in images], list(map(len, images)))
            least = expected[self.precision]
            measures.append(Measure(name, words, 1 - unlike.value, least, unlike.is_within(1 - least)))
        return tuple(measures)


def _overlaps_in_class(boxes: Sequence[Box], others: Sequence[Box]) -> Array:
    ours, theirs = (np.array([(*box.xyxy, box.index) for box in side]).reshape(-1, 5) for side in (boxes, others))
    # Boxes with no area overlap nothing but themselves.
    overlaps = np.maximum(overlaps_of(ours[:, :4], theirs[:, :4]), (ours[:, None] == theirs).all(-1))
    return np.asarray(overlaps * (ours[:, None, 4] == theirs[:, 4]))


def _scores_at(boxes: Sequence[Box], others: Sequence[Box]) -> Array:
    """For each box, the best score among the `others` of its class and place; zero where there is none."""
    near = _overlaps_in_class(boxes, others) >= MATCH_IOU
    return np.asarray((near * np.array([box.score for box in others])).max(axis=1, initial=0))


def _partners(boxes: Sequence[Box], others: Sequence[Box]) -> Iterator[tuple[Box, Box]]:
    for box, overlaps in zip(boxes, _overlaps_in_class(boxes, others), strict=True):
        if overlaps.max(initial=0) >= MATCH_IOU:
            yield box, others[overlaps.argmax()]


def _likenesses(true: Box, found: Box, margin: float) -> Iterator[tuple[str, float]]:
    if true.cutout and found.cutout:
        pixels = true.cutout.crop()
        common = np.count_nonzero(pixels & found.cutout.whole()[true.cutout.frame])
        either = np.count_nonzero(pixels) + found.cutout.pixels - common
        yield "mask_iou", common / either if either else 1.0
    if true.keypoints is not None and found.keypoints is not None:
        count, seen = len(true.keypoints), true.keypoints[:, 2] >= SEEN
        # A point that only one side sees is wholly wrong, and one that neither sees has no place to get right.
        scores = np.sort([true.keypoints[:, 2], found.keypoints[:, 2]], axis=0)
        differs = (scores[0] < SEEN) & (scores[1] >= SEEN) & (scores[1] - scores[0] > margin)
        places = np.where(differs[:, None], np.inf, found.keypoints[:, :2])
        wanted = np.column_stack([true.keypoints[:, :2], seen | differs])
        sigmas = () if count == len(COCO_POINTS) else (_SIGMA,) * count
        yield "oks", float(np.nan_to_num(oks(places, wanted, max(object_area(true.xyxy), _LEAST_AREA), sigmas), nan=1))
    if true.corners is not None and found.corners is not None:
        is_same = np.array_equal(true.corners, found.corners)
        yield (
            "rotated_iou",
            1.0 if is_same else min(rotated_overlaps(true.corners[None], found.corners[None]).item(), 1),
        )
