"""Each cell of an anchor-free detector imitates the teacher's in the same place, however each codes its box."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor
from torch.nn import functional

from netkiln.errors import UnsupportedError, UsageError
from netkiln.model import Model
from netkiln.tasks.detect.presets import completed
from netkiln.training.detection.anchor_free.cells import Heads
from netkiln.training.detection.anchor_free.losses import EDGE_WEIGHT, OVERLAP_WEIGHT
from netkiln.training.detection.anchor_free.resizing import cell_heads
from netkiln.training.detection.imitation import imitation_loss
from netkiln.training.objective import Imitation, Size


class SameCells(Imitation):
    """Per unit of the teacher's confidence, and with its parts weighted as in the labels' loss."""

    def __init__(self, heads: Heads, teacher: Model, classes: Sequence[int], *, one_to_one: bool) -> None:
        self._own, self._theirs, self._classes = _by_stride(heads), _by_stride(_heads_of_teacher(teacher)), classes
        self.outputs = self._theirs.tensors
        own, theirs = (", ".join(str(level.stride) for level in one.levels) for one in (self._own, self._theirs))
        if own != theirs:
            raise UsageError(
                f"the teacher {teacher.name} has other heads than its student, so their boxes do not pair up",
                f"Its strides are {theirs}, and the student's are {own}.",
            )
        assert teacher.card.decoding is not None
        if one_to_one and completed(teacher.card.decoding).nms != "none":
            raise UsageError(f"the teacher {teacher.name} finds each object many times, and its student has no NMS")

    def loss(self, outputs: Sequence[Tensor], taught: Sequence[Tensor], size: Size, *, hard: bool) -> Tensor:
        own, theirs = self._own.read(outputs), self._theirs.read(taught)
        total, weights = imitation_loss(own, theirs, self._classes, OVERLAP_WEIGHT, hard=hard)
        if own.bins == theirs.bins > 1 and own.coding == theirs.coding:
            seen = weights.nonzero(as_tuple=True)
            bins, wanted = (cells.raw[seen].unflatten(1, (4, -1)) for cells in (own, theirs))
            edges = functional.kl_div(bins.log_softmax(2), wanted.softmax(2), reduction="none").sum(2).mean(1)
            total = total + EDGE_WEIGHT * (weights[seen] * edges).sum()
        return total / weights.sum().clamp(min=1)


def _heads_of_teacher(teacher: Model) -> Heads:
    refusal = UsageError(f"the teacher {teacher.name} does not predict one box from each cell, as its student does")
    if teacher.card.decoding is None or teacher.card.decoding.heads:
        raise refusal
    try:
        return cell_heads(teacher)
    except UnsupportedError as cause:
        raise refusal from cause


def _by_stride(heads: Heads) -> Heads:
    return replace(heads, levels=tuple(sorted(heads.levels, key=lambda level: level.stride)))
