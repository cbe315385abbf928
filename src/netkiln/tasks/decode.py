"""From a network's raw outputs to an answer in the photo's own pixels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from netkiln.errors import ModelError, UsageError
from netkiln.model import Model, Preprocessing
from netkiln.model.graph import Array
from netkiln.tasks.conventions import image_size_of, task_of
from netkiln.tasks.decode_boxes import decode_boxes, sigmoid, softmax
from netkiln.tasks.decode_mask import decode_mask
from netkiln.tasks.layouts import ClassLayout, MaskLayout, layout_of, no_task
from netkiln.tasks.placement import Placement, place
from netkiln.tasks.results import ClassScore, Prediction, RawPrediction

TOP_CLASSES = 5
BOX_SCORE = 0.25
MASK_SCORE = 0.5
IOU = 0.45
MAX_BOXES = 300
# Scores of unknown kind that are not negative and sum to 1 this closely are probabilities already.
SUM_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Limits:
    score: float
    iou: float
    max_boxes: int


def limits_for(model: Model, score: float | None, iou: float | None, max_boxes: int | None) -> Limits:
    """The given limits, checked, with the task's defaults for the others."""
    for flag, value in (("--score", score), ("--iou", iou)):
        if value is not None and not 0 <= value <= 1:
            raise UsageError(f"{flag} {value:g} is not between 0 and 1")
    if max_boxes is not None and max_boxes < 1:
        raise UsageError(f"--max-boxes {max_boxes} must be at least 1")
    usual_score = MASK_SCORE if task_of(model) == "segment" else BOX_SCORE
    return Limits(usual_score if score is None else score, IOU if iou is None else iou, max_boxes or MAX_BOXES)


def decode(
    model: Model,
    outputs: Sequence[Array],
    placement: Placement | None,
    *,
    score: float | None = None,
    iou: float | None = None,
    max_boxes: int | None = None,
) -> Prediction:
    """Decodes one photo's outputs. `score` is what a box, or a pixel of a one-map segmenter, must exceed.

    Without a `placement`, the answer is in the input's pixels.
    """
    limits = limits_for(model, score, iou, max_boxes)
    for name, output in zip(model.output_shapes, outputs, strict=True):
        require_finite(model, name, output)
    if task_of(model) is None:
        return RawPrediction(outputs, no_task(model))
    layout = layout_of(model)
    if isinstance(layout, ClassLayout):
        return _decode_classes(layout, outputs[0].reshape(-1).astype(np.float32))
    if placement is None:
        size = image_size_of(model)
        placement = place(size, Preprocessing(), size)
    if isinstance(layout, MaskLayout):
        return Prediction("segment", mask=decode_mask(layout, outputs[0], placement, limits.score))
    boxes = decode_boxes(layout, outputs, placement, limits.score, limits.iou, limits.max_boxes)
    return Prediction("detect", boxes=boxes)


def require_finite(model: Model, name: str, output: Array) -> None:
    """Minus infinity is let through: it is a fair way to rule a class out."""
    largest = output.max()
    if not largest < math.inf:
        fault = "NaN" if math.isnan(largest) else "infinity"
        raise ModelError(f"output {name} of {model.name} holds {fault}", "`netkiln check` finds the layer at fault.")


def _decode_classes(layout: ClassLayout, scores: Array) -> Prediction:
    logits = layout.logits
    if logits is None:
        logits = bool(scores.min() < 0 or abs(scores.sum(dtype=float) - 1) > SUM_TOLERANCE)
    if layout.scores == 1:
        positive = sigmoid(scores) if logits else scores
        scores = probabilities = np.concatenate([1 - positive, positive])
    else:
        probabilities = softmax(scores) if logits else scores
    best = np.argsort(-scores, kind="stable")[:TOP_CLASSES].tolist()
    classes = tuple(ClassScore(layout.labels[index], index, float(probabilities[index])) for index in best)
    return Prediction("classify", classes=classes, probabilities=probabilities)
