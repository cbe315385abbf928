"""From a detector's outputs to boxes, with non-maximum suppression. boxes.h does the same."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from netkiln.model.graph import Array
from netkiln.tasks.base import Limits
from netkiln.tasks.class_scores import logit, sigmoid, softmax
from netkiln.tasks.detect.layout import SWAPPED_AXES, BoxLayout, Grid, sibling_groups
from netkiln.tasks.placement import Placement
from netkiln.tasks.results import Box

# In a class tree, Darknet answers with the deepest class whose path is likelier than this.
TREE_THRESHOLD = 0.5
# The test on raw objectness only saves work, so it leaves room for rounding.
_GATE_MARGIN = 1e-3
# exp of a larger size would overflow float32 once areas are taken.
LARGEST_LOG_SIZE = 30.0
# Candidates for each box wanted that NMS is given at first. An untrained network has 100,000 in all.
_FIRST_TRY = 4
_TINY = 1e-30
# Boxes that are judged together. Their overlaps are computed at once, which numpy does far faster than one by one.
_BLOCK = 192


def decode_boxes(layout: BoxLayout, outputs: Sequence[Array], placement: Placement, limits: Limits) -> tuple[Box, ...]:
    if not layout.grids:
        kept = np.flatnonzero(outputs[1][0, : outputs[3].item()] > limits.score)
        corners, scores, classes = (output[0, kept] for output in outputs[:3])
        return surviving(layout, corners, scores, classes, placement, limits)
    flat = [output.reshape(-1).astype(np.float32, copy=False) for output in outputs]
    found = [_likely_cells(grid, flat, limits.score, layout.best_class_only) for grid in layout.grids]
    corners, table = (np.concatenate(parts) for parts in zip(*found, strict=True))
    for candidates in _best_then_all(table.ravel(), limits.score, _FIRST_TRY * limits.max_boxes):
        cells, classes = np.divmod(candidates, table.shape[1])
        boxes = surviving(layout, corners[cells], table[cells, classes], classes, placement, limits)
        if len(boxes) == limits.max_boxes:
            break
    return boxes


def _best_then_all(scores: Array, lowest: float, count: int) -> Iterator[Array]:
    """The places of the best scores, then of all above `lowest`. NMS may fill its list from the first."""
    passed = scores > lowest
    if np.count_nonzero(passed) > 2 * count:
        yield np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    yield np.flatnonzero(passed)


def surviving(
    layout: BoxLayout, corners: Array, scores: Array, classes: Array, placement: Placement, limits: Limits
) -> tuple[Box, ...]:
    # Darknet measures distances for NMS in fractions of the photo.
    fractions = np.empty_like(corners)
    for index, axis in enumerate((placement.x, placement.y)):
        pixels = axis.start + (corners[:, index::2] - axis.box_offset) * (axis.length / axis.scaled)
        fractions[:, index::2] = pixels / axis.source
    best, classes = suppress(layout, fractions, scores, classes, limits), classes + layout.first_class
    xyxy = (fractions[best].clip(0, 1) if layout.clip else fractions[best]) * (placement.source_size * 2)
    return tuple(
        Box(layout.labels[index], index, value, tuple(edges))
        for index, value, edges in zip(classes[best].tolist(), scores[best].tolist(), xyxy.tolist(), strict=True)
    )


def _likely_cells(grid: Grid, outputs: list[Array], score: float, best_class_only: bool) -> tuple[Array, Array]:
    """For each cell that may exceed `score`: its corners in input pixels, and a score for each class."""
    flat, raw_classes = outputs[grid.output], grid.classes.read(outputs[grid.output_of("classes")])
    if grid.objectness is None:
        cells = np.flatnonzero(raw_classes.max(axis=1) > score)
        weights = np.ones((len(cells), 1), np.float32)
    else:
        objectness = grid.objectness.read(flat)
        gate = logit(score) - _GATE_MARGIN if grid.logits else score
        cells = np.flatnonzero(objectness[:, 0] > (-math.inf if grid.class_rule == "unbounded" else gate))
        weights = sigmoid(objectness[cells]) if grid.logits else objectness[cells]
    if not len(cells):
        return np.empty((0, 4), np.float32), np.empty((0, raw_classes.shape[1]), np.float32)
    if grid.uncertainty:
        weights = weights * (1 - sigmoid(grid.uncertainty.read(flat)[cells]).mean(axis=1, keepdims=True))

    scores = raw_classes[cells]
    if grid.class_rule == "tree":
        scores = _deepest_likely_class(scores, grid.parents) * (weights > score)
    else:
        scores = sigmoid(scores) if grid.class_rule == "sigmoid" else scores
        scores = weights * (softmax(scores) if grid.class_rule == "softmax" else scores)
    if best_class_only:
        scores = np.where(np.arange(scores.shape[1]) == scores.argmax(axis=1, keepdims=True), scores, 0)
    return _corners(grid, flat, cells), scores


def _deepest_likely_class(raw: Array, parents: Sequence[int]) -> Array:
    """Zeros, but for each row's last class whose path is likely enough, which holds that likelihood."""
    starts = sibling_groups(parents)
    paths = np.empty_like(raw)
    for start, stop in zip(starts, [*starts[1:], len(parents)], strict=True):
        above = paths[:, parents[start], None] if parents[start] >= 0 else 1
        paths[:, start:stop] = softmax(raw[:, start:stop]) * above
    ranks = (paths > TREE_THRESHOLD) * np.arange(1, len(parents) + 1)
    return np.where((ranks > 0) & (ranks == ranks.max(axis=1, keepdims=True)), paths, 0)


def _corners(grid: Grid, flat: Array, cells: Array) -> Array:
    raw = grid.box.read(flat)[cells]
    raw = raw[:, SWAPPED_AXES] if grid.y_first else raw
    if grid.size_rule == "corners":
        return np.asarray(raw * (grid.stride * 2), np.float32)
    centres, sizes = raw[:, :2], raw[:, 2:]
    if grid.points is not None:
        offsets = ((sigmoid(centres) if grid.logits else centres) - 0.5) * grid.scale_xy + 0.5
        centres = grid.points[cells] + offsets
    centres = centres * grid.stride
    if grid.size_rule != "plain":
        sizes = np.exp(np.minimum(sizes, LARGEST_LOG_SIZE)) if grid.size_rule == "exp" else sizes * sizes
    halves = sizes * grid.anchor / 2
    return np.concatenate([centres - halves, centres + halves], axis=1, dtype=np.float32)


def suppress(layout: BoxLayout, corners: Array, scores: Array, classes: Array, limits: Limits) -> Array:
    """Greedy NMS, by score: the indices that stay."""
    order = np.argsort(-scores, kind="stable")[: layout.max_candidates]
    order = _first_of_each_class(order, classes, layout.max_class_candidates)
    sides, groups = np.ascontiguousarray(corners.T), np.zeros_like(classes) if layout.across_classes else classes

    def clashes(first: Array, second: Array, among: Array | bool = True) -> tuple[Array, Array]:
        """The places in `first` and in `second` of the pairs that overlap too much, in the order of `first`."""
        rows, columns = np.divmod(np.flatnonzero((groups[first, None] == groups[second]) & among), len(second))
        pairs = sides.take(first[rows], axis=1), sides.take(second[columns], axis=1)
        close = _overlap(*pairs, layout.nms_beta) > limits.iou
        return rows[close], columns[close]

    kept = order[:0]
    for start in range(0, len(order), _BLOCK):
        block = order[start : start + _BLOCK]
        block = np.delete(block, clashes(kept, block)[1]) if len(kept) else block
        places, alive = np.arange(len(block)), np.ones(len(block), bool)
        better, worse = clashes(block, block, places[:, None] < places)
        rivals, starts = np.unique(better, return_index=True)
        for place, beaten in zip(rivals.tolist(), np.split(worse, starts[1:]), strict=False):
            if alive[place]:
                alive[beaten] = False
        kept = _first_of_each_class(np.concatenate([kept, block[alive]]), groups, layout.max_class_boxes)
        if len(kept) >= limits.max_boxes:
            break
    return kept[: limits.max_boxes]


def _first_of_each_class(order: Array, classes: Array, count: int | None) -> Array:
    if count is None:
        return order
    places = np.argsort(classes[order], kind="stable")
    grouped = classes[order[places]]
    return np.asarray(order[np.sort(places[np.arange(len(order)) - np.searchsorted(grouped, grouped) < count])])


def _overlap(first: Array, second: Array, beta: float | None) -> Array:
    """Of pairs of boxes, given as rows of lefts, tops, rights and bottoms: IoU, less (d^2 / c^2) ** beta."""
    width, height = np.maximum(np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2]), 0)
    shared = width * height
    areas = [(right - left) * (bottom - top) for left, top, right, bottom in (first, second)]
    overlap: Array = shared / np.maximum(areas[1] + areas[0] - shared, _TINY)
    if beta is not None:
        distance = np.square((second[:2] + second[2:] - first[:2] - first[2:]) / 2).sum(axis=0)
        diagonal = np.square(np.maximum(first[2:], second[2:]) - np.minimum(first[:2], second[:2])).sum(axis=0)
        overlap -= (distance / np.maximum(diagonal, _TINY)) ** beta
    return overlap
