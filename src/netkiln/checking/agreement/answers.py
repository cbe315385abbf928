"""How each task compares two answers, and the scores behind them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import numpy as np

from netkiln.checking.agreement.confidence import Distance, judge_count
from netkiln.model import Model
from netkiln.model.graph import Array
from netkiln.tasks.decode import BOX_SCORE, MAX_BOXES, decode
from netkiln.tasks.decode_mask import class_maps
from netkiln.tasks.layouts import BoxLayout, ClassLayout, MaskLayout, layout_of
from netkiln.tasks.placement import Placement
from netkiln.tasks.results import Box, Prediction

Measure = Literal["top1", "pixels", "boxes", "snr_db"]

# Probabilities under this are noise in 16 bits, and matter to no one.
_UNLIKELY = 1e-4
# Other tools store probabilities in 8 bits. This is two of their steps.
_COARSEST = 2 / 256
# How far a box's score may move. Without this, every box near the cut would count as lost.
_SCORE_MARGIN = {"fp32": 0.01, "fp16": 0.02, "int8": 0.1}
_SAME_BOX_IOU = 0.5
# An object's score is followed down to this, among so many candidates.
_FAINTEST_BOX, _MOST_CANDIDATES = 0.05, 1000
# Below this share of the pixels, what lies outside the commonest class is too little to judge by.
_SMALLEST_FOREGROUND = 0.005


@dataclass(frozen=True)
class Compared:
    """One image. A mask counts as one answer."""

    # The subject's and the reference's. One that is missing came from outputs that are not finite.
    answers: tuple[Prediction | None, Prediction | None]
    same: float
    total: int
    # Euclidean lengths: of the difference between the two sides' scores, and of the reference's scores.
    error: float
    spread: float


class Answers(ABC):
    """Compares one task's answers, image by image."""

    measure: ClassVar[Measure]
    # The share that a sound network gets the same over many images, by precision.
    expected: ClassVar[Mapping[str, float]]

    def __init__(self, model: Model, precision: str) -> None:
        self.model, self.precision = model, precision

    @abstractmethod
    def compare(self, actual: Sequence[Array], expected: Sequence[Array], placement: Placement | None) -> Compared: ...

    def judge(self, same: float, total: int) -> tuple[float, bool | None]:
        """The share that passes, and whether `same` of `total` does."""
        return judge_count(round(same), total, self.expected[self.precision])


class Classes(Answers):
    measure = "top1"
    expected: ClassVar = {"fp32": 0.9999, "fp16": 0.99, "int8": 0.85}

    def compare(self, actual: Sequence[Array], expected: Sequence[Array], placement: Placement | None) -> Compared:
        ours, theirs = decode(self.model, actual, placement), decode(self.model, expected, placement)
        scores, wanted = actual[0].reshape(-1), expected[0].reshape(-1)
        assert theirs.probabilities is not None
        logits = not np.array_equal(theirs.probabilities[-len(wanted) :], wanted)
        same = ours.classes[0].index == theirs.classes[0].index
        return Compared((ours, theirs), same, 1, *_class_distance(scores, wanted, logits=logits))


class Masks(Answers):
    measure = "pixels"
    expected: ClassVar = {"fp32": 0.999, "fp16": 0.995, "int8": 0.95}

    def __init__(self, model: Model, precision: str) -> None:
        super().__init__(model, precision)
        self._foreground = 0.0
        self._lost: list[float] = []

    def compare(self, actual: Sequence[Array], expected: Sequence[Array], placement: Placement | None) -> Compared:
        ours, theirs = decode(self.model, actual, placement), decode(self.model, expected, placement)
        layout = layout_of(self.model)
        assert isinstance(layout, MaskLayout) and ours.mask is not None and theirs.mask is not None
        seen = theirs.mask != np.iinfo(theirs.mask.dtype).max
        classes = theirs.mask[seen]
        self._foreground += float(1 - np.bincount(classes).max() / classes.size)
        same = float(np.mean(ours.mask[seen] == classes))
        self._lost.append(1 - same)
        if layout.indices:  # There are no scores, but every pixel is evidence.
            return Compared((ours, theirs), same, 1, 1 - same, 1.0)
        maps = class_maps(layout, actual[0]), class_maps(layout, expected[0])
        return Compared((ours, theirs), same, 1, *_class_distance(*maps, logits=layout.logits))

    def judge(self, same: float, total: int) -> tuple[float, bool | None]:
        threshold = self.expected[self.precision]
        if (foreground := self._foreground / total) >= _SMALLEST_FOREGROUND:
            # Where one class fills most of the picture, a network that knows nothing else must not pass.
            threshold = max(threshold, 1 - foreground / 2)
        lost = Distance.of(self._lost, [1.0] * len(self._lost))
        return threshold, same / total >= threshold or lost.is_within(1 - threshold)


class Boxes(Answers):
    measure = "boxes"
    expected: ClassVar = {"fp32": 0.999, "fp16": 0.98, "int8": 0.85}

    def compare(self, actual: Sequence[Array], expected: Sequence[Array], placement: Placement | None) -> Compared:
        margin = _SCORE_MARGIN[self.precision]
        ours, theirs = (decode(self.model, side, placement, score=BOX_SCORE - margin) for side in (actual, expected))
        # A full list was cut by count, so its last score is the cut that matters.
        lists = ours.boxes, theirs.boxes
        cut = max([BOX_SCORE] + [boxes[-1].score + margin for boxes in lists if len(boxes) == MAX_BOXES])
        found, wanted = ([box for box in boxes if box.score >= cut] for boxes in lists)
        same = np.count_nonzero(_scores_at(found, theirs.boxes)) + np.count_nonzero(_scores_at(wanted, ours.boxes))
        scores, true = (self._object_scores(found + wanted, side, placement) for side in (actual, expected))
        shown = [
            replace(side, boxes=tuple(box for box in side.boxes if box.score >= BOX_SCORE)) for side in (ours, theirs)
        ]
        return Compared((shown[0], shown[1]), int(same), len(true), _length(scores - true), _length(true))

    def _object_scores(self, objects: Sequence[Box], outputs: Sequence[Array], placement: Placement | None) -> Array:
        """They are read before NMS, where a small change cannot remove a box."""
        boxes = decode(self.model, outputs, placement, score=_FAINTEST_BOX, iou=1, max_boxes=_MOST_CANDIDATES).boxes
        # What a full list lacks may score as much as its last box.
        return _scores_at(objects, boxes).clip(boxes[-1].score if len(boxes) == _MOST_CANDIDATES else 0)


ANSWERS: dict[type, type[Answers]] = {ClassLayout: Classes, MaskLayout: Masks, BoxLayout: Boxes}


def _class_distance(actual: Array, expected: Array, *, logits: bool) -> tuple[float, float]:
    """Classes run along the first axis, where a lone score is the second of two.

    Scores are compared as logits, whose noise varies little between images. A probability's is nil wherever the
    network is sure. Adding a constant to logits changes nothing, so each side's mean is taken off.
    """
    step = 0.0 if logits or actual.all() else min(2 * float(actual.min(initial=1, where=actual > 0)), _COARSEST)
    sides = []
    for given in (actual, expected):
        scores = given.astype(np.float32)
        if len(scores) == 1:
            scores = np.concatenate([-scores if logits else 1 - scores, scores])
        scores = scores if logits else np.log(np.maximum(scores, step) + _UNLIKELY)
        sides.append(scores - scores.mean(axis=0))
    return _length(sides[0] - sides[1]), _length(sides[1])


def _length(array: Array) -> float:
    return float(np.sqrt(np.square(array, dtype=np.float64).sum()))


def _scores_at(boxes: Sequence[Box], others: Sequence[Box]) -> Array:
    """For each box, the best score among the `others` of its class and place; zero where there is none."""
    ours, theirs = (
        np.array([(*box.xyxy, box.index, box.score) for box in side]).reshape(-1, 6) for side in (boxes, others)
    )
    ours = ours[:, None]
    shared = (np.minimum(ours[..., 2:4], theirs[:, 2:4]) - np.maximum(ours[..., :2], theirs[:, :2])).clip(0).prod(-1)
    both = (ours[..., 2:4] - ours[..., :2]).prod(-1) + (theirs[:, 2:4] - theirs[:, :2]).prod(-1)
    # Boxes with no area overlap nothing but themselves.
    overlaps = (shared > 0) & (shared >= _SAME_BOX_IOU * (both - shared)) | (ours[..., :4] == theirs[:, :4]).all(-1)
    return np.asarray((theirs[:, 5] * (overlaps & (ours[..., 4] == theirs[:, 4]))).max(axis=1, initial=0))
