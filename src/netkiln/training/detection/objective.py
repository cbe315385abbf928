"""What the Objectives of all detectors share: their examples, and the sizes of those."""

from collections.abc import Sequence

import numpy as np

from netkiln.auditing.boxes import boxes_in, tiny_box_warnings
from netkiln.errors import DataError, warn
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.model.graph import Array
from netkiln.model.recipe import Recipe
from netkiln.training.augment import factor, normalized
from netkiln.training.data import TrainingData
from netkiln.training.detection.examples import ExampleMaker
from netkiln.training.objective import Draw, Objective, Size

# With `size_range`, a size holds for this many steps.
_STEPS_PER_SIZE = 10
_SIZE_STREAM = 3
_SMALLEST_STRIDE = 32


class Detection(Objective):
    """Targets are images x boxes x (class, centre x, centre y, width, height) in fractions; empty boxes are padding."""

    def __init__(self, model: Model, data: TrainingData, recipe: Recipe, largest_stride: int) -> None:
        super().__init__(model, data, recipe)
        self.boxes = boxes_in(data.train if data.labelled else data.validation, self.input_size, self.preprocessing)
        if not len(self.boxes):
            raise DataError(f"{data.train.path} has no boxes to train on", "`netkiln data` shows what it holds.")
        for message in tiny_box_warnings(self.boxes, self.input_size):
            warn(message)
        if recipe.batch == recipe.passes:
            self.notices.append(f"Batch norm sees one image at a time. Raise {Keyword('batch')}.")
        # Sizes go up in steps of this.
        self._stride = max(_SMALLEST_STRIDE, largest_stride)

    def size_at(self, step: int) -> Size:
        rng = np.random.default_rng([self.recipe.seed, _SIZE_STREAM, step // _STEPS_PER_SIZE])
        return self._scaled(factor(rng, self.recipe.augment.size_range))

    @property
    def largest_size(self) -> Size:
        return self._scaled(self.recipe.augment.size_range)

    def _scaled(self, ratio: float) -> Size:
        size = self.recipe.augment.crop or self.input_size
        if self.recipe.augment.size_range == 1:
            return size
        width, height = (self._stride * round(ratio * side / self._stride + 1) for side in size)
        return width, height

    def example(self, draw: Draw, size: Size) -> tuple[Array, Array]:
        augment = self.recipe.augment
        # The photo shrinks and grows with its window.
        width, height = np.multiply(self.input_size, size) // (augment.crop or self.input_size)
        pixels, boxes = ExampleMaker(self.preprocessing, augment, (int(width), int(height)), size)(draw)
        return normalized(pixels, self.preprocessing), boxes

    def collate(self, targets: Sequence[Array]) -> tuple[Array, ...]:
        most = max(map(len, targets))
        return (np.stack([np.pad(boxes, ((0, most - len(boxes)), (0, 0))) for boxes in targets]),)
