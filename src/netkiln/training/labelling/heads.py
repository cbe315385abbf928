"""Gives a classifier or segmenter the data's classes."""

import numpy as np
import onnx_ir as ir

from netkiln.data.datasets import Classes
from netkiln.errors import UnsupportedError
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.model.graph import MISSING, Array, attribute, name_of, set_attributes, shape_of
from netkiln.ops import NORMALISATIONS, PRODUCTS
from netkiln.ops.channels import couple
from netkiln.ops.shapes import ShapeError
from netkiln.passes.channels import take_channels
from netkiln.passes.editor import values_of
from netkiln.tasks.matching import by_name
from netkiln.text import counted, some
from netkiln.training.labelling.logits import Logits, find_logits


def fit_head(model: Model, classes: Classes) -> tuple[Model, list[str]]:
    """The Model with one score for each of the classes, in their order, and what was done to it."""
    logits = find_logits(model)
    count, labels, names = logits.count, model.card.labels, classes.names
    fits = len(names) == max(count, 2)
    if fits and (not classes.named or not labels or labels == names):
        card = model.card.replace(labels=names if classes.named or len(labels) != len(names) else labels)
        return model.with_card(card.replace(colors=classes.colors or card.colors)), []
    card = model.card.replace(labels=names, colors=classes.colors)
    # Where all the classes are known by name, their trained rows are kept.
    rows = by_name(names, labels if len(labels) == count else ())
    kept = len(set(rows[rows >= 0])) == len(names)
    if fits and not kept and (count == 1 or all(row in (-1, at) for at, row in enumerate(rows))):
        return model.with_card(card), [f"The classes {some(labels)} become {some(names)}."]
    resized = model.copy().with_card(card)
    try:
        heads = _resize(resized.graph, logits, rows if kept else np.arange(len(names)) % count, fresh=not kept)
    except ShapeError as cause:
        raise UnsupportedError(
            f"the head of {model.name} cannot be changed from {count:,} classes to the data's {len(names):,}: {cause}",
            f"End the graph at its last layer with weights, by {Keyword('outputs')}, or export it with the new count.",
        ) from cause
    if all(name in model.missing for name in heads):
        return resized, []
    fate = "keeps the trained weights of those classes" if kept else "starts afresh"
    before = counted(count, "class", "classes")
    return resized, [f"The head ({some(heads)}) had {before}, has the data's {len(names):,}, and {fate}."]


def _resize(graph: ir.Graph, logits: Logits, rows: Array, *, fresh: bool) -> list[str]:
    """Takes these rows of all that is coupled to the classes, and returns the names of the layers that make them."""
    coupling = couple(graph)
    scores = next(value for value in values_of(graph) if value.name == logits.name)
    numbered = coupling.along(scores, logits.axis or int(np.argmax(shape_of(scores))))
    roots, count = coupling.roots(), logits.count
    classes, heads = roots[numbered], []
    for node in graph:
        numbers = coupling.numbers.get(node.outputs[0])
        if node.op_type == "Sigmoid" and count == 1 and numbers is not None and np.isin(roots[numbers], classes).any():
            node.op_type = "Softmax"
            set_attributes(node, axis=1 if shape_of(node.outputs[0])[1] == 1 else -1)
    for weight in (weight for weight in coupling.weights if np.isin(roots[weight.numbers], classes).any()):
        node = weight.node
        if len(set(classes)) < count or not np.array_equal(roots[weight.numbers], classes):
            raise ShapeError(node, "its channels are not the classes, one for one")
        if fresh and node.op_type in PRODUCTS | NORMALISATIONS:
            node.metadata_props[MISSING] = "weights"
        if node.op_type in PRODUCTS and attribute(node, "group", 1) == 1:
            heads.append(name_of(node))
    take_channels(graph, coupling, lambda line: rows if np.isin(line, classes).any() else np.arange(len(line)))
    if not heads:
        raise ShapeError(scores.producer() or graph.node(0), "its channels do not come from a layer with weights")
    return list(dict.fromkeys(heads))
