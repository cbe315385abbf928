"""The Objective of a Darknet detector."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from netkiln.auditing.anchors import TrueBoxes, box_warnings, boxes_in, with_fitted_anchors
from netkiln.errors import DataError, warn
from netkiln.formats.darknet.heads import RegionHead, TrainedHead, trained_heads
from netkiln.formats.darknet.reader import already_reported, sections_of
from netkiln.formats.darknet.training import frozen
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.model.graph import Array
from netkiln.model.recipe import Augmentation, Optimizer, Recipe, Schedule
from netkiln.passes.integer import is_quantized
from netkiln.training import defaults
from netkiln.training.augment import factor, normalized
from netkiln.training.data import TrainingData
from netkiln.training.detection.examples import ExampleMaker
from netkiln.training.detection.heads import fit_heads
from netkiln.training.detection.region import region_deltas
from netkiln.training.detection.yolo import yolo_deltas
from netkiln.training.objective import Draw, Objective, RecipeFacts, Size

# With `size_range`, a size holds for this many steps.
_STEPS_PER_SIZE = 10
_SIZE_STREAM = 3
_SMALLEST_STRIDE = 32
_LONG_RUN_IMAGES = 1_000_000


class Detection(Objective):
    def __init__(self, model: Model, data: TrainingData, recipe: Recipe) -> None:
        super().__init__(model, data, recipe)
        boxes = boxes_in(data.train, self.input_size, self.preprocessing)
        if not len(boxes):
            raise DataError(f"{data.train.path} has no boxes to train on", "`netkiln data` shows what it holds.")
        if recipe.fit_anchors:
            self.model, fit = with_fitted_anchors(model, boxes)
            self.notices.append(f"Fitted to the boxes, with a mean IoU of {fit.mean_iou:.2f}: {fit.line}")
        for message in box_warnings(self.model, boxes):
            warn(message)
        self.notices += _cautions(model, recipe, boxes)
        self._heads = trained_heads(self.model)
        # Sizes go up in the network's largest stride.
        strides = (self.input_size[0] // shape[3] for shape in model.output_shapes.values())
        self._stride = max(_SMALLEST_STRIDE, *strides)

    @classmethod
    def fit_model(cls, model: Model, data: TrainingData) -> tuple[Model, list[str]]:
        return fit_heads(model, data.train.classes)

    @classmethod
    def default_recipe(cls, facts: RecipeFacts) -> Recipe:
        """From the cfg it takes only what its author knows about the data: mirrors, hues and frozen layers."""
        model = facts.model
        net, *layers = sections_of(model)
        with already_reported():
            flips, hue, still = net.integer("flip", 1), abs(net.number("hue", 0.0)), frozen(layers)["freeze"]
        names = {node.name for node in model.graph}
        # Dropout pays only over far more steps than fine-tuning takes.
        dropouts = [node.name for node in model.graph if node.op_type == "Dropout"]
        recipe = defaults.common(facts, batch=32 if facts.on_gpu else 8, rate=3e-3)
        if not is_quantized(model):
            recipe = recipe.replace(
                optimizer=Optimizer(kind="adamw", rate=3e-3, momentum2=0.99, decay=0.05),
                schedule=Schedule(policy="poly", unit="run", warmup=0.03),
                layers=(),
                average=0.995,
            )
        augment = Augmentation(
            flip=0.5 if flips else 0,
            zoom=(0.8, 1.25),
            jitter=0.1,
            mosaic=0.5,
            least_shown=0.3,
            hue=min(hue, 0.02),
            saturation=1.3,
            exposure=1.2,
        )
        return recipe.replace(augment=augment, freeze=(*(name for name in still if name in names), *dropouts))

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
        pixels, boxes = ExampleMaker(self.preprocessing, augment, self.input_size if augment.crop else size, size)(draw)
        return normalized(pixels, self.preprocessing), boxes

    def collate(self, targets: Sequence[Array]) -> tuple[Array, ...]:
        most = max(map(len, targets))
        return (np.stack([np.pad(boxes, ((0, most - len(boxes)), (0, 0))) for boxes in targets]),)

    def loss(self, outputs: Sequence[torch.Tensor], targets: Sequence[torch.Tensor], size: Size) -> torch.Tensor:
        with torch.autocast(outputs[0].device.type, enabled=False):
            return detection_loss(outputs, targets[0], self._heads, size)


def _cautions(model: Model, recipe: Recipe, boxes: TrueBoxes) -> Iterator[str]:
    """What a cfg asks for that its user may not mean."""
    most = recipe.augment.most_boxes
    if most and (crowded := int((np.bincount(boxes.images) > most).sum())):
        yield (
            f"{crowded:,} images have more than {most:,} boxes, and the rest are learnt as background. "
            "Raise max= in the cfg's last head."
        )
    if untrained := [name for name in recipe.freeze if name in model.missing]:
        frozen = f"{len(untrained):,} frozen layers, from {untrained[0]} on,"
        yield f"{frozen} have no trained weights. Add {Keyword('weights')}."
    if recipe.batch == recipe.passes:
        yield f"Batch norm sees one image at a time, as in a cfg that is set for testing. Raise {Keyword('batch')}."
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
