"""The Objective of a detector with one box for each cell."""

from collections.abc import Sequence

import torch
from torch import Tensor

from netkiln.errors import UsageError
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.model.recipe import Recipe
from netkiln.tasks.detect.presets import completed
from netkiln.training import defaults
from netkiln.training.data import TrainingData
from netkiln.training.detection.anchor_free.assignment import Truths, assign
from netkiln.training.detection.anchor_free.imitation import SameCells
from netkiln.training.detection.anchor_free.losses import cell_loss
from netkiln.training.detection.anchor_free.resizing import cell_heads, fit_heads
from netkiln.training.detection.objective import Detection
from netkiln.training.objective import Imitation, RecipeFacts, Size
from netkiln.training.optimizers import frozen_layers
from netkiln.training.unfolding import unfolded


class AnchorFree(Detection):
    def __init__(self, model: Model, data: TrainingData, recipe: Recipe) -> None:
        assert model.card.decoding is not None
        if recipe.fit_anchors:
            raise UsageError(f"{model.name} has no anchors to fit", f"Leave out {Keyword('fit_anchors', True)}.")
        self._heads = cell_heads(model)
        super().__init__(model, data, recipe, max(level.stride for level in self._heads.levels))
        self.outputs = self._heads.tensors
        self._one_to_one = completed(model.card.decoding).nms == "none"
        self.model = unfolded(model, self.outputs, data.train.samples, set(frozen_layers(model, recipe.freeze)))

    @classmethod
    def fit_model(cls, model: Model, data: TrainingData) -> tuple[Model, list[str]]:
        return fit_heads(model, data.train.classes)

    @classmethod
    def default_recipe(cls, facts: RecipeFacts) -> Recipe:
        return defaults.for_anchor_free(facts, cell_heads(facts.model).tensors)

    def loss(self, outputs: Sequence[Tensor], targets: Sequence[Tensor], size: Size) -> Tensor:
        with torch.autocast(outputs[0].device.type, enabled=False):
            images, places = (targets[0][..., 3:] > 0).all(2).nonzero(as_tuple=True)
            rows = targets[0][images, places]
            centres, halves = rows[:, 1:3] * rows.new_tensor(size), rows[:, 3:] * rows.new_tensor(size) / 2
            truths = Truths(images, rows[:, 0].long(), torch.cat([centres - halves, centres + halves], 1))
            cells = self._heads.read(outputs)
            return cell_loss(cells, assign(cells, truths, one_to_one=self._one_to_one))

    def imitation(self, teacher: Model, classes: Sequence[int]) -> Imitation:
        return SameCells(self._heads, teacher, classes, one_to_one=self._one_to_one)
