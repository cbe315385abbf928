"""A detector imitates its teacher candidate by candidate: scores everywhere, and boxes where the teacher sees one."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from netkiln.training.detection.anchor_free.assignment import overlaps

# Below this the teacher's box was never trained, and thousands of such candidates would outweigh the objects.
_LEAST_CONFIDENCE = 0.05


class Candidates(Protocol):
    """Scores are logits, as images x candidates x fields."""

    @property
    def classes(self) -> Tensor: ...

    @property
    def objectness(self) -> Tensor | None: ...

    def corners(self, image: Tensor, candidate: Tensor, /) -> Tensor:
        """The boxes of these candidates, in input pixels."""


def imitation_loss(
    own: Candidates, theirs: Candidates, classes: Sequence[int], box_weight: float, *, hard: bool
) -> tuple[Tensor, Tensor]:
    """The sum over all images and candidates, and what each one's box counts for: the teacher's confidence in it.

    `classes` are the places of the student's among the teacher's. An object of another class is background.
    """
    wanted = theirs.classes[..., list(classes)].sigmoid()
    confidence = wanted.amax(2, keepdim=True)
    # Where only one of the two has an objectness, the products of the scores are to be the same.
    if theirs.objectness is not None:
        sure = theirs.objectness.sigmoid()
        confidence = sure * _share(confidence, theirs.classes.amax(2, keepdim=True).sigmoid())
        wanted = wanted * sure if own.objectness is None else wanted
    elif own.objectness is not None:
        wanted = _share(wanted, confidence)
    if hard:
        wanted, confidence = wanted.round(), confidence.round()
    weights = confidence[..., 0] * (confidence[..., 0] > _LEAST_CONFIDENCE)
    seen = weights.nonzero(as_tuple=True)
    overlap, apart = overlaps(own.corners(*seen), theirs.corners(*seen))
    each = box_weight * (1 - overlap + apart)
    if own.objectness is None:
        scores = _divergence(own.classes, wanted)
    else:
        scores = _divergence(own.objectness, confidence)
        each = each + _divergence(own.classes[seen], wanted[seen]).sum(1)
    return scores.sum() + (weights[seen] * each).sum(), weights


def _share(part: Tensor, whole: Tensor) -> Tensor:
    return (part / whole.clamp(min=torch.finfo(whole.dtype).tiny)).clamp(max=1)


def _divergence(logits: Tensor, wanted: Tensor) -> Tensor:
    """The binary cross-entropy, less its least value."""
    least = -torch.xlogy(wanted, wanted) - torch.xlogy(1 - wanted, 1 - wanted)
    return functional.binary_cross_entropy_with_logits(logits, wanted, reduction="none") - least
