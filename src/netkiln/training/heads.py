"""Gives a classifier or segmenter the data's classes."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from netkiln.data.datasets import Classes
from netkiln.errors import UnsupportedError
from netkiln.inspection.parameters import LINEAR
from netkiln.model import Model
from netkiln.model.graph import (
    MISSING,
    Array,
    add_constant,
    attribute,
    constant_of,
    input_of,
    name_of,
    set_attributes,
    shape_of,
)
from netkiln.model.shapes import ShapeError, infer_shapes
from netkiln.passes.dead import remove_dead
from netkiln.tasks.scores.matching import some
from netkiln.training.logits import find_logits

# The input that spells out the output's shape.
_SHAPE_INPUTS = {"Reshape": 1, "Resize": 3}
_PER_CHANNEL = ("BatchNormalization", "InstanceNormalization", "PRelu", "Add", "Sub", "Mul", "Div")


def fit_head(model: Model, classes: Classes) -> tuple[Model, list[str]]:
    """The Model with one score for each of the classes, in their order, and what was done to it."""
    count, labels, names = find_logits(model).count, model.card.labels, classes.names
    fits = len(names) == max(count, 2)
    if fits and (not classes.named or not labels or labels == names):
        card = model.card.replace(labels=names if classes.named or len(labels) != len(names) else labels)
        return model.with_card(card.replace(colors=classes.colors or card.colors)), []
    card = model.card.replace(labels=names, colors=classes.colors)
    # Where all the classes are known by name, their trained rows are kept.
    known = [label.casefold() for label in labels] if len(labels) == count else []
    rows = [known.index(name.casefold()) for name in names if name.casefold() in known]
    kept = len(set(rows)) == len(names)
    if fits and not kept and (count == 1 or rows == [at for at, name in enumerate(names) if name.casefold() in known]):
        return model.with_card(card), [f"The classes {some(labels)} become {some(names)}."]
    resized = model.copy().with_card(card)
    try:
        heads = _resize(resized.graph, count, rows if kept else np.arange(len(names)) % count, fresh=not kept)
    except ShapeError as cause:
        raise UnsupportedError(
            f"the head of {model.name} cannot be changed from {count:,} classes to the data's {len(names):,}: {cause}",
            "End the graph at its last convolution or dense layer with --outputs, or export it with the new count.",
        ) from cause
    if all(name in model.missing for name in heads):
        return resized, []
    fate = "keeps the trained weights of those classes" if kept else "starts afresh"
    return resized, [f"The head ({some(heads)}) had {count:,} classes, has the data's {len(names):,}, and {fate}."]


def _resize(graph: ir.Graph, count: int, rows: Sequence[int] | Array, *, fresh: bool) -> list[str]:
    """Walks back from the output to the layers that make the scores, and returns their names."""
    heads, seen = [], set()
    waiting: list[ir.Value | None] = [graph.outputs[0]]

    def change(node: ir.Node, index: int, array: Array) -> None:
        # Another layer may share the constant, so this one gets its own. An unshared one keeps its name.
        old = node.inputs[index]
        assert old is not None
        node.replace_input_with(index, None)
        if not old.uses():
            del graph.initializers[name_of(old)]
        node.replace_input_with(index, add_constant(graph, name_of(old), array))

    def take(node: ir.Node, index: int, axis: int | None = None) -> None:
        array = constant_of(input_of(node, index))
        if array is not None and (axis is not None or (count > 1 and count in array.shape) or _is_norm(node)):
            change(node, index, array.take(rows, array.shape.index(count) if axis is None else axis))
            if fresh and (node.op_type in LINEAR or _is_norm(node)):
                node.metadata_props[MISSING] = "weights"

    while waiting:
        value = waiting.pop()
        node = value.producer() if value else None
        if node is None or node in seen:
            continue
        seen.add(node)
        if node.op_type in LINEAR:
            if constant_of(node.inputs[1]) is None:
                raise ShapeError(node, "its weights are quantized or computed")
            per_class = count > 1 and attribute(node, "group", 1) == count
            leads = per_class or node.op_type == "Conv" or attribute(node, "transB")
            take(node, 1, 0 if leads else 1 if node.op_type == "ConvTranspose" else -1)
            take(node, 2, -1)
            if not per_class:
                heads.append(name_of(node))
                continue
            set_attributes(node, group=len(rows))
        elif node.op_type in _PER_CHANNEL:
            for index in range(len(node.inputs)):
                take(node, index)
        elif node.op_type == "Sigmoid" and count == 1:
            node.op_type = "Softmax"
            set_attributes(node, axis=1 if shape_of(value)[1] == 1 else -1)
        elif (index := _SHAPE_INPUTS.get(node.op_type, 0)) and (
            shape := constant_of(input_of(node, index))
        ) is not None:
            places = np.flatnonzero(shape[1:] == count)[:1] + 1
            change(node, index, np.where(np.isin(np.arange(len(shape)), places), len(rows), shape))
        waiting += node.inputs
    remove_dead(graph)
    for node in graph:
        infer_shapes(node)
    return heads


def _is_norm(node: ir.Node) -> bool:
    return node.op_type.endswith("Normalization")
