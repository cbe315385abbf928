"""Gives a detector with anchors the data's classes, in its graph and its Card."""

import onnx_ir as ir

from netkiln.data.datasets import Classes
from netkiln.errors import UnsupportedError
from netkiln.model import Head, Model
from netkiln.model.anchored import training_of, with_class_count
from netkiln.model.graph import MISSING, attribute, constant_of, input_of, name_of, set_constant, shape_of
from netkiln.ops import infer_shapes
from netkiln.tasks.class_scores import logit
from netkiln.training.detection.classes import ClassChange

# An untrained head starts this sure of an object. At Darknet's 0.5, the first steps only learn that most cells are
# empty, and without burn-in they wreck the layers before.
_PRIOR = 0.01
# And with weights this much smaller than Darknet's, so that its first boxes are the anchors.
_FRESH_GAIN = 0.1


def fit_heads(model: Model, classes: Classes) -> tuple[Model, list[str]]:
    """Boxes and objectness keep their trained weights, and so does each class that the data has by the same name."""
    decoding = training_of(model)[1]
    change = ClassChange.of(model.card.labels, decoding.classes, classes)
    fitted = model.copy().with_card(model.card.replace(labels=change.names, colors=classes.colors))
    changed, trained = [], False
    for output, head in zip(fitted.graph.outputs, decoding.heads, strict=True):
        chain = _scorer(output)
        is_fresh = MISSING in chain[-1].metadata_props
        if is_fresh or change.moves_rows:
            _rebuild(model, chain, head, change.count, change.sources, is_fresh=is_fresh)
            changed.append(chain[-1])
            trained |= not is_fresh
    for node in fitted.graph if len(change.names) != change.count else ():
        infer_shapes(node)
    filters = ", ".join(f"{node.name} has filters={shape_of(node.outputs[0])[1]}" for node in changed)
    return with_class_count(fitted, len(change.names)), change.notices(is_trained=trained, detail=f": {filters}")


def _scorer(output: ir.Value) -> list[ir.Node]:
    """The nodes from a head's output back to the convolution that makes it."""
    chain: list[ir.Node] = []
    value: ir.Value | None = output
    while value is not None and (node := value.producer()):
        chain.append(node)
        value = None if node.op_type == "Conv" else node.inputs[0]
    return chain


def _rebuild(
    model: Model, chain: list[ir.Node], head: Head, count: int, sources: list[int | None], *, is_fresh: bool
) -> None:
    conv, leading = chain[-1], 9 if head.kind == "gaussian" else 5
    kernel, bias = constant_of(input_of(conv, 1)), constant_of(input_of(conv, 2))
    is_plain = all(node.op_type in ("Sigmoid", "Identity") for node in chain[:-1]) and conv.op_type == "Conv"
    if kernel is None or bias is None or not is_plain or attribute(conv, "group", 1) > 1:
        if sources == list(range(count)):
            return
        raise UnsupportedError(
            f"the head {name_of(chain[0])} of {model.name} cannot be given other classes",
            "It must be a float convolution with a bias, no groups, and a linear or logistic activation.",
        )
    rows = [*range(leading), *(leading + (source or 0) for source in sources)]
    kernel, bias = (array.reshape(len(head.anchors), -1, *array.shape[1:])[:, rows] for array in (kernel, bias))
    new = [leading + place for place, source in enumerate(sources) if is_fresh or source is None]
    if is_fresh:
        kernel *= _FRESH_GAIN
        bias[:, leading - 1] = logit(_PRIOR)
        del conv.metadata_props[MISSING]
    kernel[:, new], bias[:, new] = 0, logit(1 / max(len(sources), 2))
    for value, array in zip(conv.inputs[1:], (kernel, bias), strict=True):
        set_constant(value, array.reshape(-1, *array.shape[2:]))
