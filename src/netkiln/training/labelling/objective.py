"""The Objectives of a classifier and of a segmenter."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch

from netkiln.data.datasets import Truth
from netkiln.model import Model
from netkiln.model.graph import Array
from netkiln.model.recipe import Recipe
from netkiln.training import defaults
from netkiln.training.augment import blurred, has_colors, normalized, recolored
from netkiln.training.augment.window import PhotoWindow, draw_window
from netkiln.training.data import TrainingData
from netkiln.training.labelling.heads import fit_head
from netkiln.training.labelling.imitation import SameProbabilities
from netkiln.training.labelling.logits import find_logits
from netkiln.training.labelling.losses import at_size, class_loss, class_weights
from netkiln.training.objective import Draw, Imitation, Objective, RecipeFacts, Size


class _Labelling(Objective):
    def __init__(self, model: Model, data: TrainingData, recipe: Recipe) -> None:
        super().__init__(model, data, recipe)
        self._logits = find_logits(model)
        self._weights = torch.from_numpy(class_weights(recipe.loss, data.audit)) if data.labelled else torch.empty(0)
        self.outputs = (self._logits.name,)

    @classmethod
    def fit_model(cls, model: Model, data: TrainingData) -> tuple[Model, list[str]]:
        return fit_head(model, data.train.classes)

    def example(self, draw: Draw, size: Size) -> tuple[Array, Array]:
        (photo, truth), augment, preprocessing = draw.read(), self.recipe.augment, self.preprocessing
        window = draw_window((photo.shape[1], photo.shape[0]), self.input_size, size, preprocessing, augment, draw.rng)
        pixels = window.of_photo(photo, preprocessing, padded=preprocessing.resize == "letterbox")
        pixels = recolored(pixels, augment, draw.rng) if has_colors(preprocessing) else pixels
        pixels = blurred(pixels, augment, draw.rng)
        target = self._target(truth, window) if self.data.labelled else np.empty(0, np.float32)
        return normalized(pixels, preprocessing), target

    @abstractmethod
    def _target(self, truth: Truth, window: PhotoWindow) -> Array: ...

    def loss(self, outputs: Sequence[torch.Tensor], targets: Sequence[torch.Tensor], size: Size) -> torch.Tensor:
        labels = targets[0].long()
        self._weights = self._weights.to(labels.device)
        weights = self._weights
        if fade := self.recipe.loss.fade:
            weights = weights ** (1 - fade * self.done) * (weights > 0)
        return class_loss(at_size(self._logits.read(outputs[0]), labels), labels, weights, self.recipe.loss)

    def imitation(self, teacher: Model, classes: Sequence[int]) -> Imitation:
        return SameProbabilities(self._logits, find_logits(teacher), classes, self.recipe.distill.temperature)


class Classification(_Labelling):
    @classmethod
    def default_recipe(cls, facts: RecipeFacts) -> Recipe:
        return defaults.for_classifier(facts)

    def _target(self, truth: Truth, window: PhotoWindow) -> Array:
        return np.array(truth.label)


class Segmentation(_Labelling):
    @classmethod
    def default_recipe(cls, facts: RecipeFacts) -> Recipe:
        return defaults.for_segmenter(facts)

    def _target(self, truth: Truth, window: PhotoWindow) -> Array:
        assert truth.mask is not None
        return window.of_mask(truth.mask)
