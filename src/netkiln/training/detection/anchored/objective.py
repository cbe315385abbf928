"""The Objective of a Darknet detector."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from netkiln.auditing.anchors import anchor_warnings, with_fitted_anchors
from netkiln.auditing.boxes import TrueBoxes
from netkiln.errors import warn
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.model.anchored import RegionHead, TrainedHead, trained_heads
from netkiln.model.graph import ANCHORED
from netkiln.model.recipe import Recipe
from netkiln.tasks.conventions import image_size_of
from netkiln.text import counted
from netkiln.training import defaults
from netkiln.training.data import TrainingData
from netkiln.training.detection.anchored.heads import fit_heads
from netkiln.training.detection.anchored.imitation import SameSlots
from netkiln.training.detection.anchored.region import region_deltas
from netkiln.training.detection.anchored.yolo import yolo_deltas
from netkiln.training.detection.objective import Detection
from netkiln.training.objective import Imitation, RecipeFacts, Size

_LONG_RUN_IMAGES = 1_000_000


class Anchored(Detection):
    def __init__(self, model: Model, data: TrainingData, recipe: Recipe) -> None:
        strides = (image_size_of(model)[0] // shape[3] for shape in model.output_shapes.values())
        super().__init__(model, data, recipe, max(strides))
        boxes = self.boxes
        if recipe.fit_anchors:
            self.model, fit = with_fitted_anchors(model, boxes)
            self.notices.append(f"Fitted to the boxes, with a mean IoU of {fit.mean_iou:.2f}: {fit.line}")
        for message in anchor_warnings(self.model, boxes):
            warn(message)
        self.notices += _cautions(model, recipe, boxes)
        self._heads = trained_heads(self.model)

    @classmethod
    def suits(cls, model: Model) -> bool:
        decoding = model.card.decoding
        return ANCHORED in model.graph.metadata_props or (decoding is not None and decoding.layout == "darknet")

    @classmethod
    def fit_model(cls, model: Model, data: TrainingData) -> tuple[Model, list[str]]:
        return fit_heads(model, data.train.classes)

    @classmethod
    def default_recipe(cls, facts: RecipeFacts) -> Recipe:
        return defaults.for_anchored(facts)

    def loss(self, outputs: Sequence[torch.Tensor], targets: Sequence[torch.Tensor], size: Size) -> torch.Tensor:
        with torch.autocast(outputs[0].device.type, enabled=False):
            return detection_loss(outputs, targets[0], self._heads, size)

    def imitation(self, teacher: Model, classes: Sequence[int]) -> Imitation:
        return SameSlots(self.model, teacher, classes)


def _cautions(model: Model, recipe: Recipe, boxes: TrueBoxes) -> Iterator[str]:
    """What a cfg asks for that its user may not mean."""
    most = recipe.augment.most_boxes
    if most and (crowded := int((np.bincount(boxes.images) > most).sum())):
        yield (
            f"There are more than {most:,} boxes in {counted(crowded, 'image')}, and the rest are learnt as "
            "background. Raise max= in the cfg's last head."
        )
    if untrained := [name for name in recipe.freeze if name in model.missing]:
        frozen = f"{counted(len(untrained), 'frozen layer')}, from {untrained[0]} on"
        yield f"There are no trained weights for {frozen}. Add {Keyword('weights')}."
    if (images := (recipe.steps or 0) * recipe.batch) > _LONG_RUN_IMAGES:
        yield (
            f"This schedule is {images:,} images long. {Keyword('steps')} or {Keyword('epochs')} fits it to a shorter "
            f"run, and {Keyword('minutes')} puts netkiln's own in its place."
        )


def detection_loss(
    outputs: Sequence[Tensor], truths: Tensor, heads: Sequence[TrainedHead], size: tuple[int, int]
) -> Tensor:
    """A scalar whose value is the loss that Darknet prints, and whose gradient is minus its deltas, per image.

    `truths` is images x boxes x (class, centre x, centre y, width, height) in fractions of the input, whose (width,
    height) is `size`; empty boxes are padding.
    """
    if not truths.shape[1]:
        truths = truths.new_zeros(len(truths), 1, 5)
    terms = []
    for output, head in zip(outputs, heads, strict=True):
        output = output.to(torch.promote_types(output.dtype, torch.float32))
        fixed, boxes = output.detach(), truths.to(output)
        if isinstance(head, RegionHead):
            deltas, printed = region_deltas(fixed, boxes, head)
        else:
            deltas, printed = yolo_deltas(fixed, boxes, head, size)
        # The second term is 0, or NaN if any output is not finite, even one that no truth looks at.
        terms.append(printed / len(heads) - (deltas * (output - fixed)).sum())
    return torch.stack(terms).sum() / len(truths)
