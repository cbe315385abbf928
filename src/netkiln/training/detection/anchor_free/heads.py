"""Finds a detector's heads behind whatever decoding its exporter has added, and proves the reading on numbers."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir
import torch

from netkiln.engines.torch import TorchNetwork
from netkiln.errors import UnsupportedError
from netkiln.model import Model
from netkiln.model.graph import Array, computed_inputs, name_of, shape_of, sole_consumer
from netkiln.ops import ARITHMETIC, NORMALISATIONS, QUANTIZATION, RECTIFIERS
from netkiln.ops.channels import Coupling, couple
from netkiln.passes.integer.grids import grid_of
from netkiln.passes.integer.true_units import true_grids
from netkiln.tasks.conventions import image_size_of
from netkiln.tasks.detect import Detect
from netkiln.tasks.detect.decode import corners_of, scores_of
from netkiln.tasks.detect.grids import Fields, Grid
from netkiln.training.detection.anchor_free.cells import Channels, Coding, Heads, Level

_STRIDES = (2, 4, 8, 16, 32, 64, 128)
_CODINGS = (Coding("distances", 0.5), Coding("distances", 0), Coding("center", 0), Coding("center", 0.5))
# A level's median error in a right reading, in strides and in score, which leaves room for decoding in INT8.
_BOX_ERROR, _SCORE_ERROR = 0.25, 0.02


def find_heads(model: Model) -> Heads:
    """The Model must give every cell's box and scores. Raises UnsupportedError for any other kind of detector."""
    grids, strides = Detect.of(model).layout.grids, _last_convolutions(model)
    maps = {_finished(value): stride for value, stride in strides.items()}
    levels = _levels(maps, couple(model.graph), model, grids)
    readings = [Heads(tuple(map(name_of, maps)), tuple(levels), coding, _gains(model, maps)) for coding in _CODINGS]
    if not levels or (heads := _proven(readings, model, list(strides), grids)) is None:
        raise untrainable(model)
    return heads


def untrainable(model: Model) -> UnsupportedError:
    return UnsupportedError(
        f"{model.name} is a kind of detector that netkiln runs, but cannot train",
        "It trains Darknet's detectors, and those with one box for each cell: YOLOX, PicoDet, NanoDet, and YOLOv8 and "
        "its successors. Leave the model out to start from netkiln's own.",
    )


def numbers_in(model: Model, coupling: Coupling, parts: Sequence[Fields | None]) -> Array:
    """The channel that each of these fields of the outputs comes from: cells x fields."""
    roots = coupling.roots()
    outputs = [np.broadcast_to(roots[coupling.numbers[value]], shape_of(value)) for value in model.graph.outputs]
    return np.concatenate([part.read(outputs) for part in parts if part] or [np.zeros((0, 1), int)])


def _last_convolutions(model: Model) -> dict[ir.Value, int]:
    """The outputs of the last convolutions over the image, with their strides."""
    size = image_size_of(model)[::-1]
    strides = {tuple(math.ceil(side / stride) for side in size): stride for stride in reversed(_STRIDES)}
    wanted, found = set(model.graph.outputs), {}
    for node in reversed(model.graph):
        if wanted.isdisjoint(node.outputs):
            continue
        if node.op_type == "Conv" and (stride := strides.get(shape_of(node.outputs[0])[2:])):
            found[node.outputs[0]] = stride
        else:
            wanted.update(computed_inputs(node))
    return dict(reversed(found.items()))


def _finished(value: ir.Value) -> ir.Value:
    """After the layers that still belong to a convolution, such as a bias of its own or its rounding."""
    # Integers may be read at several scales, and any of them will do.
    is_rounded = value.dtype is not None and value.dtype.is_integer()
    node = value.consumers()[0] if is_rounded else sole_consumer(value)
    is_part = node and node.op_type in ARITHMETIC | NORMALISATIONS | QUANTIZATION | RECTIFIERS
    return _finished(node.outputs[0]) if node and is_part and computed_inputs(node) == [value] else value


def _gains(model: Model, maps: Iterable[ir.Value]) -> dict[int, Array]:
    grids, gains = true_grids(model), {}
    for index, value in enumerate(maps):
        reader = value.producer()
        if reader and reader.op_type == "DequantizeLinear" and (read := grid_of(reader)):
            gains[index] = grids[name_of(reader.inputs[0])][1].scale / read.scale
    return gains


def _levels(maps: dict[ir.Value, int], coupling: Coupling, model: Model, grids: Sequence[Grid]) -> list[Level]:
    """In the outputs' order. The channels that do not end as scores are the box's. Empty where a level is not whole."""
    classes = numbers_in(model, coupling, [grid.classes for grid in grids])
    objectness = numbers_in(model, coupling, [grid.objectness for grid in grids])
    found: dict[int, dict[str, list[Channels]]] = defaultdict(lambda: defaultdict(list))
    starts = {}
    for index, (value, stride) in enumerate(maps.items()):
        line = coupling.roots()[coupling.numbers[value].ravel()]
        parts = {"classes": np.isin(line, classes), "objectness": np.isin(line, objectness)}
        for part, marks in (parts | {"box": ~parts["classes"] & ~parts["objectness"]}).items():
            if (places := np.flatnonzero(marks)).size:
                found[stride][part].append(Channels(index, slice(int(places[0]), int(places[-1]) + 1)))
        if parts["classes"].any():
            starts[stride] = int(np.isin(classes[:, 0], line).argmax())
    needed = {"box": 1, "classes": 1} | ({"objectness": 1} if objectness.size else {})
    if any({part: len(places) for part, places in level.items()} != needed for level in found.values()):
        return []
    return [
        Level(stride, level["box"][0], level["classes"][0], next(iter(level["objectness"]), None))
        for stride, level in sorted(found.items(), key=lambda item: (starts[item[0]], item[0]))
    ]


def _proven(readings: Sequence[Heads], model: Model, sums: Sequence[ir.Value], grids: Sequence[Grid]) -> Heads | None:
    """The reading that gives the boxes and scores that the Card decodes, when the last convolutions give noise."""
    generator, (tensors, levels) = torch.Generator().manual_seed(0), (readings[0].tensors, readings[0].levels)
    widths = {level.box.picked.stop - level.box.picked.start for level in levels}
    if len(widths) > 1 or widths.pop() % 4:
        return None
    noise = {name_of(value): 2 * torch.rand(shape_of(value), generator=generator) for value in sums}
    with torch.no_grad():
        layers = TorchNetwork(model).eval().layers(*map(torch.zeros, model.input_shapes.values()), replace=noise)
        seen = {name: tensor for _, name, tensor in layers if name in (*tensors, *model.output_shapes)} | noise
    given, outputs = [seen[name] for name in tensors], [seen[name].numpy().ravel() for name in model.output_shapes]
    every = [(grid, outputs, np.arange(len(grid.box.cells))) for grid in grids]
    boxes = torch.from_numpy(np.concatenate([corners_of(*cells) for cells in every]))
    scores = torch.from_numpy(np.concatenate([scores_of(*cells, 0) for cells in every]))
    for heads in readings:
        cells, cell = heads.read(given), torch.arange(len(boxes))
        if cells.classes.shape[1:] != scores.shape or (cells.bins > 1 and heads.coding.kind == "center"):
            continue
        image = torch.zeros_like(cell)
        box_errors = (cells.corners(image, cell) - boxes) / cells.strides
        score_errors = cells.scores(image[:, None], cell[:, None], torch.arange(scores.shape[1])) - scores
        errors, strides = (box_errors.abs() / _BOX_ERROR, score_errors.abs() / _SCORE_ERROR), cells.strides[:, 0]
        if all(part[strides == level.stride].median() < 1 for part in errors for level in levels):
            return heads
    return None
