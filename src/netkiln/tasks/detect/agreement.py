"""Whether two engines find the same boxes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from netkiln.model.graph import Array
from netkiln.tasks.agreement import Compared, Comparison
from netkiln.tasks.base import Limits
from netkiln.tasks.class_scores import length
from netkiln.tasks.detect.scoring import overlaps_of
from netkiln.tasks.placement import Placement
from netkiln.tasks.results import Box, Prediction

# How far a box's score may move. Without this, every box near the cut would count as lost.
_SCORE_MARGIN = {"fp32": 0.01, "fp16": 0.02, "int8": 0.1}
_SAME_BOX_IOU = 0.5
# An object's score is read before NMS, where a small change cannot remove a box, and is followed this far down.
_UNSUPPRESSED = Limits(score=0.05, iou=1, max_boxes=1000)


class SameBoxes(Comparison):
    measure, words, title = "boxes", "matched boxes", "Matched boxes"
    expected: ClassVar = {"fp32": 0.999, "fp16": 0.98, "int8": 0.85}

    def compare(self, actual: Sequence[Array], expected: Sequence[Array], placement: Placement | None) -> Compared:
        def boxes_at(limits: Limits) -> list[tuple[Box, ...]]:
            return [self.task.decode(side, placement, limits).boxes for side in (actual, expected)]

        margin, usual = _SCORE_MARGIN[self.precision], self.task.limits
        ours, theirs = lists = boxes_at(replace(usual, score=usual.score - margin))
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
    near = (overlaps_of(ours[:, :4], theirs[:, :4]) >= _SAME_BOX_IOU) | (ours[:, None, :4] == theirs[:, :4]).all(-1)
    return np.asarray((theirs[:, 5] * (near & (ours[:, None, 4] == theirs[:, 4]))).max(axis=1, initial=0))
