"""Outputs that hold a score for each class, whether of the image, of each pixel or of each box."""

import math

import numpy as np
import onnx_ir as ir

from netkiln.errors import UsageError
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.model.graph import Array, attribute, dtype_of, shape_of
from netkiln.ops import INDEXING, SOFTMAXES
from netkiln.tasks.origins import comes_from, holds_probabilities, origins

# Probabilities under this are noise in 16 bits, and matter to no one.
_UNLIKELY = 1e-4
# Other tools store probabilities in 8 bits. This is two of their steps.
_COARSEST = 2 / 256


def sigmoid(values: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(1 / (1 + np.exp(-values)))


def softmax(values: Array) -> Array:
    powers = np.exp(values - values.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


def logit(probability: float) -> float:
    if not 0 < probability < 1:
        return math.inf if probability else -math.inf
    return math.log(probability / (1 - probability))


def holds_indices(output: ir.Value) -> bool:
    return not np.issubdtype(dtype_of(output), np.floating) or comes_from(output, *INDEXING)


def holds_logits(model: Model, output: ir.Value) -> bool:
    return model.card.scores == "logits" if model.card.scores else not holds_probabilities(output)


def class_names(model: Model, count: int, negative: str | None = None) -> tuple[str, ...]:
    """A name for each class. With `negative`, a lone score stands for two classes, the first of that name."""
    labels = model.card.labels
    if negative and count == 1:
        count = 2
    if negative and count == 2 and len(labels) == 1:
        return (negative, *labels)
    if labels and len(labels) != count:
        hint = " If its first class is a background, add a line for that." if count == len(labels) + 1 else ""
        raise UsageError(
            f"{model.name} has {count} classes and {len(labels)} labels",
            f"Give {Keyword('labels')} with a name for each class, in the order of its outputs.{hint}",
        )
    return labels or tuple(map(str, range(count)))


class WrongTaskError(UsageError):
    """The outputs are not the task's. `task_of` adds the tasks that they do fit."""


def misfit(model: Model, output: ir.Value, wanted: str) -> WrongTaskError:
    shape = "x".join(map(str, shape_of(output)))
    return WrongTaskError(f"output {output.name} of {model.name} is {dtype_of(output)} {shape}, which is not {wanted}")


def main_output(model: Model) -> ir.Value | None:
    """The first, unless another has a different shape. Auxiliary heads give the main one's answer again."""
    output, *others = model.graph.outputs
    return None if any(shape_of(other) != shape_of(output) for other in others) else output


def require_main_output(model: Model) -> None:
    """Where outputs differ, only labels can say which is meant."""
    if not model.card.labels and main_output(model) is None:
        raise UsageError(
            f"{model.name} has several outputs ({', '.join(model.output_shapes)}), and does not say which to decode",
            f"Choose one, as in {Keyword('outputs', [model.graph.outputs[0].name])}.",
        )


def vector_length(output: ir.Value) -> int | None:
    shape = shape_of(output)
    return math.prod(shape) if math.prod(shape) == max(shape, default=1) else None


def label_counts_for(*scores: int) -> set[int]:
    """A lone score stands for two classes, and TensorFlow's ImageNet classifiers start with a background."""
    return {*scores, *(other for count, other in ((1, 2), (1001, 1000)) if count in scores)}


def names_all(labels: int, scores: int) -> bool:
    """A lone score stands for two classes."""
    return labels == scores or (scores, labels) == (1, 2)


def softmax_choices(output: ir.Value) -> set[int]:
    """Among how many values a softmax at the end chooses, if there is one."""
    found = set()
    for node in origins(output):
        if node.op_type in SOFTMAXES:
            found.add(shape_of(node.inputs[0])[attribute(node, "axis", -1)])
        elif node.op_type == "Exp":
            found |= softmax_choices(node.inputs[0]) if node.inputs[0] else set()
        elif node.op_type == "Div" and [origin.op_type for origin in origins(node.inputs[0])] == ["Exp"]:
            # Spelled out, as Keras exports it.
            for total in origins(node.inputs[1]):
                if total.op_type == "ReduceSum":
                    found.add(math.prod(shape_of(total.inputs[0])) // math.prod(shape_of(total.outputs[0])))
    return found


def class_distance(actual: Array, expected: Array, *, logits: bool) -> tuple[float, float]:
    """Classes run along the first axis, where a lone score is the second of two.

    Scores are compared as logits, whose noise varies little between images. A probability's is nil wherever the
    network is sure. Adding a constant to logits changes nothing, so each side's mean is taken off.
    """
    step = 0.0 if logits or actual.all() else min(2 * float(actual.min(initial=1, where=actual > 0)), _COARSEST)
    sides = []
    for given in (actual, expected):
        scores = given.astype(np.float32)
        if len(scores) == 1:
            scores = np.concatenate([-scores if logits else 1 - scores, scores])
        scores = scores if logits else np.log(np.maximum(scores, step) + _UNLIKELY)
        sides.append(scores - scores.mean(axis=0))
    return length(sides[0] - sides[1]), length(sides[1])


def length(array: Array) -> float:
    return float(np.sqrt(np.square(array, dtype=np.float64).sum()))
