"""Each anchor of each cell of a Darknet detector imitates the teacher's in the same place. Their sizes may differ."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from netkiln.errors import UsageError
from netkiln.model import Model
from netkiln.passes.size import set_size, size_text
from netkiln.tasks.conventions import image_size_of
from netkiln.tasks.detect.grids import Fields, Grid
from netkiln.tasks.detect.layout import layout_of
from netkiln.training.detection.anchored.slots import growth
from netkiln.training.detection.imitation import imitation_loss
from netkiln.training.objective import Imitation, Size

_SMALLEST_PROBABILITY = 1e-6


@dataclass(frozen=True)
class _Candidates:
    """Each is images x slots x fields."""

    boxes: Tensor
    classes: Tensor
    objectness: Tensor

    def corners(self, image: Tensor, slot: Tensor) -> Tensor:
        return self.boxes[image, slot]


class SameSlots(Imitation):
    """A sum over each image's slots, as Darknet's own loss is."""

    def __init__(self, student: Model, teacher: Model, classes: Sequence[int]) -> None:
        self.outputs = tuple(teacher.output_shapes)
        self._student, self._teacher, self._classes = student, teacher, classes
        size = image_size_of(student)
        own, theirs = _described(student, size), _described(teacher, size)
        if own != theirs:
            raise UsageError(
                f"the teacher {teacher.name} has other heads than {student.name}, so their boxes do not pair up",
                f"At {size_text(size)} it has {theirs}, and {student.name} has {own}.",
            )

    def loss(self, outputs: Sequence[Tensor], taught: Sequence[Tensor], size: Size, *, hard: bool) -> Tensor:
        own, theirs = _candidates(self._student, outputs, size), _candidates(self._teacher, taught, size)
        return imitation_loss(own, theirs, self._classes, box_weight=1, hard=hard)[0] / len(outputs[0])


def _grids(model: Model, shapes: Sequence[Sequence[int]], size: Size) -> list[Grid]:
    """The coarsest first."""
    assert model.card.decoding is not None
    named = {name: (1, *shape[1:]) for name, shape in zip(model.output_shapes, shapes, strict=True)}
    return sorted(layout_of(model.name, named, model.card.decoding, size).grids, key=lambda grid: grid.columns)


def _described(model: Model, size: Size) -> str:
    """All in which a teacher's heads must be like its student's."""
    if model.card.decoding is None or not model.card.decoding.heads:
        return "heads that are not Darknet's"
    grids = _grids(model, list(set_size(model, size).output_shapes.values()), size)
    if any(grid.class_rule in ("unbounded", "tree") for grid in grids):
        raise UsageError(f"{model.name} has no probability for each class, which learning from a teacher needs")
    names = [f"{grid.columns}x{len(grid.box.cells) // grid.columns}" for grid in grids]
    return " and ".join(f"{names.count(name)} anchors on {name} cells" for name in dict.fromkeys(names))


def _candidates(model: Model, outputs: Sequence[Tensor], size: Size) -> _Candidates:
    def read(fields: Fields) -> Tensor:
        picked = fields.picked
        return outputs[fields.output][:, picked.start : picked.stop : picked.step].flatten(2).mT

    corners, classes, objectness = [], [], []
    for grid in _grids(model, [output.shape for output in outputs], size):
        assert grid.objectness is not None
        (offsets, sides), scores, sure = read(grid.box).chunk(2, 2), read(grid.classes), read(grid.objectness)
        centres = (offsets.sigmoid() if grid.logits else offsets) * offsets.new_tensor(grid.gain)
        centres = centres + offsets.new_tensor(grid.frames[:, :2])
        halves = (
            (growth(sides) if grid.logits else (grid.size_scale * sides).square()) * sides.new_tensor(grid.anchor) / 2
        )
        corners.append(torch.cat([centres - halves, centres + halves], 2))
        if grid.class_rule != "sigmoid":
            scores = (scores.softmax(2) if grid.class_rule == "softmax" else scores).logit(_SMALLEST_PROBABILITY)
        if grid.uncertainty:
            # It lowers the score as objectness does.
            sure = (sure.sigmoid() * (1 - read(grid.uncertainty).sigmoid().mean(2, True))).logit(_SMALLEST_PROBABILITY)
        classes.append(scores)
        objectness.append(sure if grid.logits else sure.logit(_SMALLEST_PROBABILITY))
    return _Candidates(*(torch.cat(parts, 1) for parts in (corners, classes, objectness)))
