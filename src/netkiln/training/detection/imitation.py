"""A detector imitates its teacher candidate by candidate: scores everywhere, and boxes where the teacher sees one."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

_SMALLEST_AREA = 1e-6


@dataclass(frozen=True)
class Candidates:
    """Each is images x candidates x fields. Scores are the logits of their probabilities."""

    # Left, top, right and bottom, in input pixels.
    corners: Tensor
    classes: Tensor
    objectness: Tensor | None


def imitation_loss(
    own: Candidates, theirs: Candidates, classes: Sequence[int], box_weight: float, *, hard: bool
) -> tuple[Tensor, Tensor]:
    """The sum over all images and candidates, and the sum of the teacher's confidence in them.

    `classes` are the places of the student's among the teacher's. Both have an objectness, or neither has.
    """
    wanted = theirs.classes[..., list(classes)].sigmoid()
    confidence = wanted.amax(2, keepdim=True)
    if theirs.objectness is not None:
        # An object of a class that the student lacks is background to it.
        best = theirs.classes.amax(2, keepdim=True).sigmoid()
        confidence = theirs.objectness.sigmoid() * confidence / best.clamp(min=torch.finfo(best.dtype).tiny)
    if hard:
        wanted, confidence = wanted.round(), confidence.round()
    scores = _divergence(own.classes, wanted).sum(2, keepdim=True)
    if own.objectness is not None:
        scores = confidence * scores + _divergence(own.objectness, confidence)
    boxes = confidence[..., 0] * (1 - _generalized_iou(own.corners, theirs.corners))
    return scores.sum() + box_weight * boxes.sum(), confidence.sum()


def _divergence(logits: Tensor, wanted: Tensor) -> Tensor:
    """The binary cross-entropy, less its least value."""
    least = -torch.xlogy(wanted, wanted) - torch.xlogy(1 - wanted, 1 - wanted)
    return functional.binary_cross_entropy_with_logits(logits, wanted, reduction="none") - least


def _generalized_iou(first: Tensor, second: Tensor) -> Tensor:
    def area(low: Tensor, high: Tensor) -> Tensor:
        sides = (high - low).clamp(min=0)
        return sides[..., 0] * sides[..., 1]

    (low, high), (other_low, other_high) = first.chunk(2, -1), second.chunk(2, -1)
    shared = area(low.maximum(other_low), high.minimum(other_high))
    union = (area(low, high) + area(other_low, other_high) - shared).clamp(min=_SMALLEST_AREA)
    hull = area(low.minimum(other_low), high.maximum(other_high)).clamp(min=_SMALLEST_AREA)
    return shared / union - (hull - union) / hull
