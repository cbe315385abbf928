"""Gives an anchor-free detector the data's classes. Its outputs keep their layout."""

from collections.abc import Sequence

import numpy as np

from netkiln.compress.fp16 import is_fp16, widen
from netkiln.data.datasets import Classes
from netkiln.errors import UnsupportedError
from netkiln.model import Model
from netkiln.model.graph import MISSING, Array, constant_of, input_of, set_constant
from netkiln.ops.channels import couple
from netkiln.ops.shapes import ShapeError
from netkiln.passes.channels import take_channels
from netkiln.passes.integer import is_quantized
from netkiln.tasks.class_scores import logit
from netkiln.tasks.detect import Detect
from netkiln.training.detection.anchor_free.best_rows import picks_rows, with_best_rows, with_every_row
from netkiln.training.detection.anchor_free.cells import Heads
from netkiln.training.detection.anchor_free.heads import find_heads, numbers_in, untrainable
from netkiln.training.detection.classes import ClassChange

# An untrained head starts this sure of each class, and with boxes that reach about this many strides each way.
_PRIOR, _FIRST_DISTANCE = 0.01, 1.5


def cell_heads(model: Model) -> Heads:
    return find_heads(_dense(model))


def fit_heads(model: Model, classes: Classes) -> tuple[Model, list[str]]:
    """Boxes and objectness keep their trained weights, and so does each class that the data has by the same name."""
    change = ClassChange.of(model.card.labels, len(Detect.of(model).labels), classes)
    model = (widen(model) if is_fp16(model) else model).copy()
    is_trained = not _start_new_heads(model, cell_heads(model))
    if change.moves_rows:
        try:
            resized = _resized(_dense(model), change.sources)
        except ShapeError as cause:
            raise UnsupportedError(
                f"the heads of {model.name} cannot be given the data's {len(change.names):,} classes: {cause}",
                "Start from its float original." if is_quantized(model) else "Export it without its box decoding.",
            ) from cause
        model = with_best_rows(resized, model) if picks_rows(model) else resized
    card = model.card.replace(labels=change.names, colors=classes.colors)
    return model.with_card(card), change.notices(is_trained=True) if is_trained else []


def _dense(model: Model) -> Model:
    if (dense := with_every_row(model)) is None:
        raise untrainable(model)
    return dense


def _start_new_heads(model: Model, heads: Heads) -> bool:
    """Heads without weights get the same answer for every cell. Returns whether there were any."""
    nodes = {node.outputs[0].name: node for node in model.graph if MISSING in node.metadata_props}
    biases = {
        index: np.zeros_like(bias)
        for index, name in enumerate(heads.tensors)
        if name in nodes and (bias := constant_of(input_of(nodes[name], 2))) is not None
    }
    for level in heads.levels:
        for part in (level.classes, level.objectness):
            if part and part.tensor in biases:
                biases[part.tensor][part.picked] = logit(_PRIOR)
        if level.box.tensor in biases:
            bins = biases[level.box.tensor][level.box.picked].reshape(4, -1)
            bins[:] = -np.arange(bins.shape[1]) / _FIRST_DISTANCE if bins.shape[1] > 1 else _FIRST_DISTANCE
    for index, bias in biases.items():
        node = nodes[heads.tensors[index]]
        set_constant(node.inputs[1], np.zeros_like(constant_of(node.inputs[1])))
        set_constant(node.inputs[2], bias)
        del node.metadata_props[MISSING]
    return bool(biases)


def _resized(model: Model, sources: Sequence[int | None]) -> Model:
    """A new class starts as the mean of the old ones, which answers to objects of any kind."""
    assert model.card.decoding is not None
    decoding = model.card.decoding.replace(classes=len(sources))
    model = model.copy()
    coupling = couple(model.graph)
    classes = numbers_in(model, coupling, [grid.classes for grid in Detect.of(model).layout.grids])
    classes, roots = np.unique(classes), coupling.roots()
    rows, new = np.array([source or 0 for source in sources]), np.flatnonzero([source is None for source in sources])

    def pick(line: Array) -> Array:
        if not (own := np.flatnonzero(np.isin(line, classes))).size:
            return np.arange(len(line))
        return np.concatenate([np.arange(own[0]), own[rows], np.arange(own[-1] + 1, len(line))])

    means = []
    for weight in coupling.weights:
        own, array = (
            np.flatnonzero(np.isin(roots[weight.numbers], classes)),
            constant_of(weight.node.inputs[weight.index]),
        )
        if own.size and array is not None:
            means.append((weight, own[0] + new, array.take(own, weight.axis).mean(weight.axis)))
    take_channels(model.graph, coupling, pick)
    for weight, places, mean in means:
        array = np.array(constant_of(weight.node.inputs[weight.index]))
        np.moveaxis(array, weight.axis, 0)[places] = mean
        set_constant(weight.node.inputs[weight.index], array)
    return model.with_card(model.card.replace(labels=(), colors=(), decoding=decoding))
