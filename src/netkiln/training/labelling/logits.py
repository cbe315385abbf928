"""Finds the class scores to train on: those before a network's last softmax, sigmoid or argmax."""

from dataclasses import dataclass

import onnx_ir as ir
import torch

from netkiln.errors import UnsupportedError
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.model.graph import attribute, name_of, shape_of
from netkiln.ops import CARRIERS, INDEXING, SOFTMAXES, THRESHOLDS
from netkiln.tasks import task_type
from netkiln.tasks.origins import comes_from, holds_probabilities
from netkiln.tasks.segment import Segment

_DECISIONS = SOFTMAXES | {"Sigmoid", "ArgMax"}
_SMALLEST_PROBABILITY = 1e-12


@dataclass(frozen=True)
class Logits:
    name: str
    # Scores per image or pixel. One stands for the second of two classes.
    count: int
    # Where they lie in a segmenter's tensor. None for a classifier.
    axis: int | None
    # The graph has no logits to offer, as where it resizes after its softmax.
    probabilities: bool

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        """Batch x classes, then height and width."""
        tensor = tensor.reshape(len(tensor), -1) if self.axis is None else tensor.movedim(self.axis, 1)
        if self.count == 1:
            tensor = torch.cat([1 - tensor if self.probabilities else torch.zeros_like(tensor), tensor], 1)
        return tensor.clamp(min=_SMALLEST_PROBABILITY).log() if self.probabilities else tensor


def find_logits(model: Model) -> Logits:
    trail, axis = _trail(model.graph.outputs[0])
    if not task_type(model).per_pixel:
        value = trail[0]
        count = max(shape_of(value), default=1)
        return Logits(name_of(value), count, None, _are_probabilities(model, value))
    layout = Segment.of(model).layout
    count = shape_of(trail[0])[axis] if layout.indices and axis is not None else layout.maps
    for place, shape in ((1, (count, layout.height, layout.width)), (3, (layout.height, layout.width, count))):
        for value in trail:
            if shape_of(value)[1:] == shape and (axis is not None or not layout.indices):
                probabilities = _are_probabilities(model, value)
                start = _before_enlarging(model, value) if place == 1 and not probabilities else value
                return Logits(name_of(start), count, place, probabilities)
    raise UnsupportedError(
        f"{model.name} does not end in a map of scores for each class, which training needs",
        f"End the graph at its last convolution with {Keyword('outputs')}.",
    )


def _trail(value: ir.Value) -> tuple[list[ir.Value], int | None]:
    """The scores before the earliest decision, then the forms that they had before that; and that decision's axis."""
    trail, axis = [value], None
    while (node := value.producer()) and node.op_type in _DECISIONS | CARRIERS and node.inputs[0]:
        value = node.inputs[0]
        if node.op_type in _DECISIONS:
            trail = []
            axis = axis if node.op_type == "Sigmoid" else attribute(node, "axis", 0 if node.op_type == "ArgMax" else -1)
        if value.dtype is not None and value.dtype.is_floating_point():
            trail.append(value)
    return trail, axis


def _before_enlarging(model: Model, value: ir.Value) -> ir.Value:
    """The loss enlarges scores to their mask's size anyway, and does so faster than a last layer that does the same."""
    node = value.producer()
    if node is None or node.op_type != "Resize" or (source := node.inputs[0]) is None:
        return value
    small, large = shape_of(source), shape_of(value)
    style = attribute(node, "mode"), attribute(node, "coordinate_transformation_mode", "half_pixel")
    by_whole_factors = small[:2] == large[:2] and not any(b % a for a, b in zip(small, large, strict=True))
    return source if style == ("linear", "half_pixel") and by_whole_factors and large[:1:-1] == model.size else value


def _are_probabilities(model: Model, value: ir.Value) -> bool:
    if comes_from(value, *INDEXING, *THRESHOLDS):
        raise UnsupportedError(
            f"{model.name} decides on a class before its last layers, and a decision has no gradient",
            f"End the graph at its scores with {Keyword('outputs')}.",
        )
    return holds_probabilities(value) or (value.is_graph_output() and model.card.scores == "probabilities")
