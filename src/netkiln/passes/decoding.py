"""Puts the task's decoding into the graph, in standard operators, for runtimes that have no netkiln beside them.

A detector then gives `boxes` (1 x max_boxes x 4: left, top, right, bottom in input pixels), `scores`, `classes` and
`count`, best first; rows from `count` on hold zeros and class -1. A classifier gives `probabilities`, a segmenter
`mask`. The few values between NMS and the padding have no static shape, so no other pass may follow this one.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from netkiln.errors import UsageError, warn
from netkiln.model import Decoding, Model
from netkiln.model.graph import integers, name_of, shape_of
from netkiln.ops.builder import GraphBuilder, Operand
from netkiln.tasks.conventions import task_of
from netkiln.tasks.decode import SUM_TOLERANCE, Limits, limits_for
from netkiln.tasks.decode_boxes import LARGEST_LOG_SIZE, TREE_THRESHOLD, logit
from netkiln.tasks.grids import Fields, Grid, Table, sibling_groups
from netkiln.tasks.layouts import BoxLayout, ClassLayout, MaskLayout, layout_of

_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64


class _Tail(GraphBuilder):
    """Continues a finished graph."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self._names = {*graph.initializers, *map(name_of, graph.inputs), *map(name_of, graph)}
        self._names |= {value.name or "" for node in graph for value in node.outputs}
        self.raw = list(graph.outputs)
        self._tables: dict[tuple[int, Table], ir.Value] = {}

    def __call__(self, op_type: str, *operands: Operand, name: str = "", **attributes: Any) -> ir.Value:
        return self.op(op_type, *operands, name=name or f"decode/{op_type}", **attributes)

    def declared(
        self, op_type: str, operands: list[ir.Value], shape: list[int | None], *dtypes: ir.DataType, **attributes: int
    ) -> ir.Value:
        """The last output of a node that meets data-dependent lengths, and so has its shape given, not inferred."""
        outputs = [ir.val(self._claim(f"decode/{op_type}"), dtype, ir.Shape(shape)) for dtype in dtypes]
        self.graph.append(ir.node(op_type, operands, attributes, outputs=outputs, name=outputs[0].name))
        return outputs[-1]

    def pick(self, value: ir.Value, picked: range, axis: int = 0) -> ir.Value:
        return self("Slice", value, *map(integers, (picked.start, picked.stop, axis, picked.step)))

    def read(self, output: int, fields: Fields) -> ir.Value:
        """Picked fields x cells."""
        table = fields.table
        if (output, table) not in self._tables:
            flat = self("Reshape", self.floats(output), integers(-1))
            stored = self.pick(flat, range(table.start, table.start + table.cells * table.fields))
            rows = self("Reshape", stored, integers(table.fields if table.planar else table.cells, -1))
            self._tables[output, table] = rows if table.planar else self("Transpose", rows)
        return self.pick(self._tables[output, table], fields.picked)

    def floats(self, output: int) -> ir.Value:
        value = self.raw[output]
        return value if value.dtype == _FLOAT else self("Cast", value, to=_FLOAT)


def append_decoding(
    model: Model, *, score: float | None = None, iou: float | None = None, max_boxes: int | None = None
) -> Model:
    """A copy of the Model whose outputs are the task's answers."""
    layout, limits = layout_of(model), limits_for(model, score, iou, max_boxes)
    card = model.card.replace(task=task_of(model), scores=None)
    decoded = model.copy()
    tail = _Tail(decoded.graph)
    if isinstance(layout, ClassLayout):
        outputs = [_probabilities(tail, layout)]
        card = card.replace(scores="probabilities")
    elif isinstance(layout, MaskLayout):
        outputs = [_mask(tail, layout, limits.score)]
    else:
        if not layout.grids:
            raise UsageError(f"{model.name} already decodes its boxes", "Leave out --decode.")
        if layout.decoding.nms != "iou":
            warn(f"{model.name} asks for distance-IoU NMS, which ONNX lacks; plain IoU may drop a few more close boxes")
        outputs = _detections(tail, layout, limits)
        card = card.replace(decoding=Decoding(layout="decoded", classes=layout.decoding.classes))
    decoded.graph.outputs.clear()
    decoded.graph.outputs.extend(outputs)
    # Without its source text: the graph is no longer what a Darknet or Caffe file can hold.
    return Model(decoded.graph, card, origin=model.origin)


def _probabilities(tail: _Tail, layout: ClassLayout) -> ir.Value:
    scores = tail("Reshape", tail.floats(0), integers(1, -1))
    if layout.logits is None:
        is_off = tail("Greater", tail("Abs", tail("Sub", tail("ReduceSum", scores), 1.0)), SUM_TOLERANCE)
        are_logits = tail("Or", is_off, tail("Less", tail("ReduceMin", scores), 0.0))
        return tail("Where", are_logits, tail("Softmax", scores), scores, name="probabilities")
    op_type = "Identity" if layout.logits is False else "Sigmoid" if layout.scores == 1 else "Softmax"
    return tail(op_type, scores, name="probabilities")


def _mask(tail: _Tail, layout: MaskLayout, score: float) -> ir.Value:
    extent = (layout.height, layout.width)
    if layout.maps > 1:
        shape = (1, *extent, layout.maps) if layout.channels_last else (1, layout.maps, *extent)
        maps = tail("Reshape", tail.floats(0), integers(*shape))
        return tail("ArgMax", maps, axis=3 if layout.channels_last else 1, keepdims=0, name="mask")
    single = tail("Reshape", tail.floats(0), integers(1, *extent))
    if not layout.indices:
        single = tail("Greater", single, logit(score) if layout.logits else float(score))
    return tail("Cast", single, to=_INT64, name="mask")


def _detections(tail: _Tail, layout: BoxLayout, limits: Limits) -> list[ir.Value]:
    # One more candidate, empty and with score 0, is what the padding points at.
    corners = [_corners(tail, grid) for grid in layout.grids]
    scores = [_scores(tail, grid, limits.score, layout.ultralytics) for grid in layout.grids]
    all_corners = tail("Transpose", tail("Concat", *corners, np.zeros((4, 1)), axis=1))
    all_scores = tail("Unsqueeze", tail("Concat", *scores, np.zeros((len(layout.labels), 1)), axis=1), integers(0))
    padding = np.tile(integers(0, 0, shape_of(all_corners)[0] - 1), (limits.max_boxes, 1))

    max_boxes = tail.constant("decode/max_boxes", integers(limits.max_boxes))
    iou = tail.constant("decode/iou", np.array([limits.iou], np.float32))
    score = tail.constant("decode/score", np.array([limits.score], np.float32))
    operands = [tail("Unsqueeze", all_corners, integers(0)), all_scores, max_boxes, iou, score]
    # Rows of (batch, class, candidate).
    selected = tail.declared("NonMaxSuppression", operands, [None, 3], _INT64)
    padded = tail.declared("Concat", [selected, tail.constant("decode/padding", padding)], [None, 3], _INT64, axis=0)
    padded_scores = tail.declared("GatherND", [all_scores, padded], [None], _FLOAT)
    order = tail.declared("TopK", [padded_scores, max_boxes], [limits.max_boxes], _FLOAT, _INT64)
    best = tail("Unsqueeze", tail.declared("Gather", [padded, order], [limits.max_boxes, 3], _INT64), integers(0))

    boxes = tail("Gather", all_corners, tail("Gather", best, np.array(2), axis=2), name="boxes")
    best_scores = tail("GatherND", all_scores, best, name="scores")
    real = tail("Greater", best_scores, score)
    classes = tail("Where", real, tail("Gather", best, np.array(1), axis=2), np.array(-1), name="classes")
    count = tail("ReduceSum", tail("Cast", real, to=_INT64), integers(1), keepdims=0, name="count")
    return [boxes, best_scores, classes, count]


def _corners(tail: _Tail, grid: Grid) -> ir.Value:
    raw = tail.read(grid.output, grid.box)
    stride = np.array(grid.stride, float)[:, None]
    if grid.size_rule == "corners":
        return tail("Mul", raw, np.tile(stride, (2, 1)))
    centres, sizes = tail.pick(raw, range(2)), tail.pick(raw, range(2, 4))
    if grid.columns:
        rows, columns = np.divmod(np.arange(grid.box.table.cells), grid.columns)
        scaled = tail("Mul", tail("Sigmoid", centres) if grid.logits else centres, grid.scale_xy * stride)
        centres = tail("Add", scaled, (np.stack([columns, rows]) + (1 - grid.scale_xy) / 2) * stride)
    else:
        centres = tail("Mul", centres, stride)
    if grid.size_rule == "exp":
        sizes = tail("Exp", tail("Min", sizes, LARGEST_LOG_SIZE))
    elif grid.size_rule == "square":
        sizes = tail("Mul", sizes, sizes)
    halves = tail("Mul", sizes, np.array(grid.anchor, float)[:, None] / 2)
    return tail("Concat", tail("Sub", centres, halves), tail("Add", centres, halves), axis=0)


def _scores(tail: _Tail, grid: Grid, score: float, best_class_only: bool) -> ir.Value:
    """Classes x cells."""
    scores = tail.read(grid.output, grid.classes)
    if grid.class_rule == "sigmoid":
        scores = tail("Sigmoid", scores)
    elif grid.class_rule == "softmax":
        scores = tail("Softmax", scores, axis=0)
    elif grid.class_rule == "tree":
        scores = _deepest_likely_class(tail, scores, grid.parents)
    if best_class_only:
        scores = tail("Mul", scores, tail("Hardmax", scores, axis=0))
    if grid.uncertainty:
        doubt = tail("ReduceMean", tail("Sigmoid", tail.read(grid.output, grid.uncertainty)), integers(0))
        scores = tail("Mul", scores, tail("Sub", 1.0, doubt))
    if grid.objectness is None:
        return scores
    objectness = tail.read(grid.output, grid.objectness)
    objectness = tail("Sigmoid", objectness) if grid.logits else objectness
    if grid.class_rule == "tree":
        return tail("Where", tail("Greater", objectness, float(score)), scores, 0.0)
    return tail("Mul", scores, objectness)


def _deepest_likely_class(tail: _Tail, raw: ir.Value, parents: Sequence[int]) -> ir.Value:
    count, starts = len(parents), integers(*sibling_groups(parents))
    group = np.searchsorted(starts, np.arange(count), side="right") - 1
    highest = tail("ScatterND", tail("Gather", raw, starts), group[:, None], raw, reduction="max")
    powers = tail("Exp", tail("Sub", raw, tail("Gather", highest, group)))
    totals = tail("ScatterND", tail("Mul", highest, 0.0), group[:, None], powers, reduction="add")
    # A last row of ones stands above the roots. Each round doubles the length of path that a row has multiplied.
    paths = tail("Pad", tail("Div", powers, tail("Gather", totals, group)), integers(0, 0, 1, 0), 1.0)
    ancestors = integers(*parents, -1)
    while ancestors.max() >= 0:
        paths = tail("Mul", paths, tail("Gather", paths, ancestors))
        ancestors = ancestors[ancestors]
    paths = tail.pick(paths, range(count))
    likely = tail("Where", tail("Greater", paths, TREE_THRESHOLD), paths, 0.0)
    ranks = tail("Mul", tail("Sign", likely), np.arange(1.0, count + 1)[:, None])
    return tail("Mul", likely, tail("Hardmax", ranks, axis=0))
