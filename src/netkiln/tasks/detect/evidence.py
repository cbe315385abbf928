"""Reads a detector's layout from the arithmetic that decodes its boxes.

Exporters spell that arithmetic in many ways, so it is measured. On a blank image, a box follows its cell across the
grid. How fast each field grows from cell to cell tells centres from sizes, and pixels from fractions.
"""

import math
from itertools import groupby
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from netkiln.model import Decoding, Model
from netkiln.model.graph import Array, attribute, shape_of
from netkiln.passes.editor import Editor
from netkiln.tasks.detect.grids import Fields, cell_count
from netkiln.tasks.origins import comes_from, origins
from netkiln.tasks.probing import are_probabilities, outputs_on_blank

STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32))
_YOLOV5_ANCHORS = 3
# Boxes that are mostly smaller than this are in fractions of the input.
LARGEST_FRACTION = 2
# The share of the centres' variation that one frequency holds where they follow grids.
_GRID_SHARE = 0.1
# How far the outermost centres may lie from the input's edges, as a share of its width.
_EDGE_SLACK = 0.26


def class_counts(model: Model) -> set[int]:
    """How many classes the outputs would hold, if they were boxes."""
    return {fields - extra for _, _, fields, _ in _tables(model) for extra in (4, 5)}


def read_boxes(model: Model, classes: int, *, is_detector: bool) -> Decoding | None:
    """The one Decoding that fits the graph, and `classes` unless that is 0."""
    output, tables = model.graph.outputs[0], _tables(model)
    if not tables or not (classes or is_detector or comes_from(output, "Sigmoid")):
        return None
    if (outputs := outputs_on_blank(model)) is None:
        return None
    fits = []
    for strides, anchors, _, planar in tables:
        rows = outputs[0][0].T if planar else outputs[0][0]
        if _ends_in_scores(output, len(strides)) and are_probabilities(rows[:, 4:]):
            fits += _decodings(model, rows, strides, anchors, planar=planar, counted=bool(classes))
    fits = [decoding for decoding in fits if classes in (0, decoding.classes)]
    return fits[0] if len(fits) == 1 else None


def read_axes(model: Model, boxes: Fields, *, is_corners: bool) -> dict[str, str]:
    """The order and units of separate boxes that follow grids, where x repeats many times as y rises."""
    graph, table = model.graph.clone(), boxes.table
    if table.cells < 4 or model.size is None:
        return {}
    for node in graph:
        if node.op_type == "TopK" and len(node.outputs) == 2:
            # Taking the first candidates, not the best, leaves them in the order of their grid.
            shape = shape_of(node.outputs[1])
            first = np.indices(shape)[attribute(node, "axis", -1)]
            node.outputs[1].replace_all_uses_with(Editor(graph).constant("first", first))
    if (outputs := outputs_on_blank(Model(graph))) is None:
        return {}
    rows = boxes.read(outputs)
    centres = (rows[:, :2] + rows[:, 2:]) / 2 if is_corners else rows[:, :2]
    # Faster changes than these come from the several anchors of a cell.
    power = np.abs(np.fft.rfft(centres, axis=0)[1 : 4 * math.isqrt(table.cells)]) ** 2
    cycles = power.argmax(axis=0) + 1
    if cycles.max() < 2 * cycles.min() or not (power.max(axis=0) > _GRID_SHARE * power.sum(axis=0)).all():
        return {}
    low, high = np.percentile(centres[:, cycles.argmax()], (2, 98))
    for units, width in (("fractions", 1), ("pixels", model.size[0])):
        if abs(low / width) < _EDGE_SLACK and abs(high / width - 1) < _EDGE_SLACK:
            return {"axes": "yx" if cycles.argmax() else "xy", "units": units}
    return {}


def _tables(model: Model) -> list[tuple[tuple[int, ...], int, int, bool]]:
    """Each way to read the output as boxes of grids: strides, boxes in a cell, fields, and if fields come first."""
    shape, *others = model.output_shapes.values()
    # Old YOLOv5 exports also give their raw heads, of rank 5. Any other output is masks or landmarks.
    if model.size is None or len(shape) != 3 or shape[0] != 1 or any(len(other) != 5 for other in others):
        return []
    return [
        (strides, anchors, fields, planar)
        for strides in STRIDES
        for anchors in (1, _YOLOV5_ANCHORS)
        for count, fields, planar in ((shape[1], shape[2], False), (shape[2], shape[1], True))
        if count == anchors * cell_count(model.size, strides) and fields > 4
    ]


def _decodings(
    model: Model, rows: Array, strides: tuple[int, ...], anchors: int, *, planar: bool, counted: bool
) -> list[Decoding]:
    assert model.size
    output, fields, growth = model.graph.outputs[0], rows.shape[1], _growth(rows, model.size, strides[0])
    arithmetic = _arithmetic(output)
    # YOLOX leaves its boxes as its convolutions give them: offsets from the cell, which do not grow.
    is_undecoded = arithmetic.isdisjoint({"Mul", "Div", "Sub", "Exp"}) and _about(growth[:2] * strides[0], 0)
    if is_undecoded and anchors == 1 and not planar and fields > 5:
        return [Decoding(layout="yolox", classes=fields - 5, strides=strides)]
    units = "pixels" if _about(growth[:2], 1) else "fractions"
    first, second = growth.reshape(2, 2) * (1 if units == "pixels" else model.size)
    if not _about(first, 1) or not (_about(second, 0) or _about(second, 1)):
        return []
    coding: dict[str, Any] = {"units": units, "boxes": "corners" if _about(second, 1) else "center"}
    # YOLOv6 gives every box an objectness of 1, and YOLOX computes sizes by exp. Otherwise only labels can tell.
    has_objectness = anchors > 1 or bool((rows[:, 4] == 1).all()) or "Exp" in arithmetic
    layouts: list[tuple[Literal["yolov5", "yolov8"], int]] = [("yolov5", 5)] if has_objectness else [("yolov8", 4)]
    if counted and anchors == 1:
        layouts = [("yolov5", 5), ("yolov8", 4)]
    return [Decoding(layout=name, classes=fields - extra, **coding) for name, extra in layouts if fields > extra]


def _growth(rows: Array, size: tuple[int, int], stride: int) -> Array:
    """How much each of a box's four fields grows for a pixel along its own axis, on the finest grid."""
    columns, lines = (math.ceil(side / stride) for side in size)
    grid = rows[: lines * columns, :4].reshape(lines, columns, 4)
    growth = []
    for field in range(4):
        along = grid[..., field] if field % 2 else grid[..., field].T
        # Over several cells, so that the steps of a quantized output do not hide it.
        gap = max(len(along) // 4, 1)
        growth.append(np.median(along[gap:] - along[:-gap]) / (gap * stride) if len(along) > 1 else math.nan)
    return np.array(growth)


def _about(growth: Array, expected: float) -> bool:
    return bool(np.abs(growth - expected).max() < 0.45)


def _arithmetic(output: ir.Value) -> set[str]:
    """The types of the nodes between the output and the last convolutions."""
    waiting, seen = [output.producer()], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen and node.op_type != "Conv":
            seen.add(node)
            waiting += node.predecessors()
    return {node.op_type for node in seen}


def _ends_in_scores(output: ir.Value, levels: int) -> bool:
    """False where keypoints or an angle follow the sigmoid scores, of which a plain detector has one run per level."""
    runs = [is_score for is_score, _ in groupby(node.op_type == "Sigmoid" for node in origins(output))]
    return not any(runs) or (runs[-1] and sum(runs) <= levels)
