"""Box decoding in ONNX operators.

The graph then gives `boxes` (1 x max_boxes x 4: left, top, right, bottom in input pixels), `scores`, `classes` and
`count`, best first; rows from `count` on hold zeros and class -1.
"""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import onnx_ir as ir

from netkiln.model.card import Activation
from netkiln.model.graph import integers, shape_of
from netkiln.tasks.base import Limits
from netkiln.tasks.detect.decode import LARGEST_LOG_SIZE, TREE_THRESHOLD
from netkiln.tasks.detect.grids import SWAPPED_AXES, BoxLayout, Fields, Grid, Table, sibling_groups
from netkiln.tasks.tail import FLOAT, INT64, TailBuilder


def candidates(tail: TailBuilder, layout: BoxLayout, score: float) -> tuple[list[ir.Value], list[ir.Value]]:
    """For each Grid: 4 x candidates, and classes x candidates. Only a class tree's scores depend on `score`."""

    @cache
    def by_field(output: int, table: Table) -> ir.Value:
        flat = tail("Reshape", tail.floats(output), integers(-1))
        stored = tail.pick(flat, range(table.start, table.start + table.cells * table.fields))
        rows = tail("Reshape", stored, integers(table.fields if table.planar else table.cells, -1))
        return rows if table.planar else tail("Transpose", rows)

    def read(fields: Fields) -> ir.Value:
        picked = tail.pick(by_field(fields.output, fields.table), fields.picked)
        return picked if len(fields.cells) == fields.table.cells else tail.pick(picked, fields.cells, axis=1)

    corners = [_corners(tail, grid, read(grid.box)) for grid in layout.grids]
    classes = len(layout.labels) - layout.first_class
    return corners, [_scores(tail, grid, read, classes, score) for grid in layout.grids]


def detections(tail: TailBuilder, layout: BoxLayout, limits: Limits) -> list[ir.Value]:
    corners, scores = candidates(tail, layout, limits.score)
    if layout.best_class_only:
        scores = [tail("Mul", part, tail("Hardmax", part, axis=0)) for part in scores]
    if layout.first_class:
        scores = [tail("Pad", part, integers(layout.first_class, 0, 0, 0)) for part in scores]
    # One more candidate, empty and with score 0, is what the padding points at.
    all_corners = tail("Transpose", tail("Concat", *corners, np.zeros((4, 1)), axis=1))
    all_scores = tail("Unsqueeze", tail("Concat", *scores, np.zeros((len(layout.labels), 1)), axis=1), integers(0))
    padding = np.tile(integers(0, 0, shape_of(all_corners)[0] - 1), (limits.max_boxes, 1))

    max_boxes = tail.constant("decode/max_boxes", integers(limits.max_boxes))
    iou = tail.constant("decode/iou", np.array([1 if layout.nms == "none" else limits.iou], np.float32))
    score = tail.constant("decode/score", np.array([limits.score], np.float32))
    each = tail.constant("decode/max_class_boxes", integers(layout.max_class_boxes)) if layout.max_class_boxes else None
    entering = _entering(tail, layout, all_scores)
    operands = [tail("Unsqueeze", all_corners, integers(0)), entering, each or max_boxes, iou, score]
    # Rows of (batch, class, candidate).
    selected = tail.declared("NonMaxSuppression", operands, [None, 3], INT64)
    padded = tail.declared("Concat", [selected, tail.constant("decode/padding", padding)], [None, 3], INT64, axis=0)
    padded_scores = tail.declared("GatherND", [entering, padded], [None], FLOAT)
    order = tail.declared("TopK", [padded_scores, max_boxes], [limits.max_boxes], FLOAT, INT64)
    best = tail("Unsqueeze", tail.declared("Gather", [padded, order], [limits.max_boxes, 3], INT64), integers(0))

    boxes = tail("Gather", all_corners, tail("Gather", best, np.array(2), axis=2), name="boxes")
    best_scores = tail("GatherND", entering, best, name="scores")
    real = tail("Greater", best_scores, score)
    if layout.across_classes:
        found = tail("GatherND", tail("ArgMax", all_scores, axis=1), best)
    else:
        found = tail("Gather", best, np.array(1), axis=2)
    classes = tail("Where", real, found, np.array(-1), name="classes")
    count = tail("ReduceSum", tail("Cast", real, to=INT64), integers(1), keepdims=0, name="count")
    return [boxes, best_scores, classes, count]


def _entering(tail: TailBuilder, layout: BoxLayout, scores: ir.Value) -> ir.Value:
    """The scores that NMS is given: 1 x groups x candidates, where the boxes of a group suppress each other."""
    _, classes, cells = shape_of(scores)
    for count, rows in ((layout.max_candidates, 1), (layout.max_class_candidates, classes)):
        if count and count < classes * cells // rows:
            table = tail("Reshape", scores, integers(rows, -1))
            best, places = tail.node("TopK", table, integers(count), name="decode/TopK", outputs=2).outputs
            kept = tail("ScatterElements", tail("Mul", table, 0.0), places, best, axis=1)
            scores = tail("Reshape", kept, integers(1, classes, cells))
    return tail("ReduceMax", scores, integers(1)) if layout.across_classes else scores


def _corners(tail: TailBuilder, grid: Grid, raw: ir.Value) -> ir.Value:
    if grid.bins > 1:
        shares = tail("Softmax", tail("Reshape", raw, integers(4, grid.bins, -1)), axis=1)
        raw = tail("ReduceSum", tail("Mul", shares, np.arange(float(grid.bins))[:, None]), integers(1), keepdims=0)
    raw = tail("Gather", raw, integers(*SWAPPED_AXES)) if grid.y_first else raw
    points, extents = grid.frames[:, :2].T, grid.frames[: None if grid.priors else 1, 2:].T
    gains, first, second = extents * np.array(grid.gain)[:, None], tail.pick(raw, range(2)), tail.pick(raw, range(2, 4))

    def placed(offsets: ir.Value, sign: int = 1) -> ir.Value:
        moved = tail("Mul", _activated(tail, offsets, grid.offset_activation), sign * gains)
        return tail("Add", moved, points) if points.any() else moved

    if grid.box_rule != "center":
        return tail("Concat", placed(first, -1 if grid.box_rule == "distances" else 1), placed(second), axis=0)
    centres, sizes = placed(first), _activated(tail, second, grid.size_activation)
    sizes = sizes if grid.size_scale == 1 else tail("Mul", sizes, float(grid.size_scale))
    if grid.size_rule == "exp":
        sizes = tail("Exp", tail("Min", sizes, LARGEST_LOG_SIZE))
    elif grid.size_rule == "square":
        sizes = tail("Mul", sizes, sizes)
    halves = tail("Mul", sizes, extents * np.array(grid.anchor)[:, None] / 2)
    return tail("Concat", tail("Sub", centres, halves), tail("Add", centres, halves), axis=0)


def _scores(tail: TailBuilder, grid: Grid, read: Callable[[Fields], ir.Value], classes: int, score: float) -> ir.Value:
    scores = read(grid.classes)
    if grid.class_rule == "sigmoid":
        scores = tail("Sigmoid", scores)
    elif grid.class_rule == "softmax" and grid.background:
        scores = tail("Softmax", tail("Concat", scores, read(grid.background), axis=0), axis=0)
        scores = tail.pick(scores, range(classes))
    elif grid.class_rule == "softmax":
        scores = tail("Softmax", scores, axis=0)
    elif grid.class_rule == "tree":
        scores = _deepest_likely_class(tail, scores, grid.parents)
    scores = _raised(tail, scores, grid.exponents[1])
    if grid.label:
        distances = tail("Abs", tail("Sub", read(grid.label), np.arange(float(classes))[:, None]))
        scores = tail("Where", tail("Less", distances, 0.5), scores, 0.0)
    if grid.uncertainty:
        doubt = tail("ReduceMean", tail("Sigmoid", read(grid.uncertainty)), integers(0))
        scores = tail("Mul", scores, tail("Sub", 1.0, doubt))
    if grid.objectness is None:
        return scores
    objectness = _activated(tail, read(grid.objectness), "sigmoid" if grid.logits else "none")
    if grid.class_rule == "tree":
        return tail("Where", tail("Greater", objectness, float(score)), scores, 0.0)
    return tail("Mul", scores, _raised(tail, objectness, grid.exponents[0]))


def _activated(tail: TailBuilder, raw: ir.Value, activation: Activation) -> ir.Value:
    return raw if activation == "none" else tail(activation.capitalize(), raw)


def _raised(tail: TailBuilder, probabilities: ir.Value, exponent: float) -> ir.Value:
    return probabilities if exponent == 1 else tail("Pow", tail("Relu", probabilities), float(exponent))


def _deepest_likely_class(tail: TailBuilder, raw: ir.Value, parents: Sequence[int]) -> ir.Value:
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
