"""From a detector's outputs to boxes. The headers beside this file do the same."""

from collections.abc import Iterator, Sequence

import numpy as np

from netkiln.errors import ModelError
from netkiln.keywords import Keyword
from netkiln.model.card import Activation
from netkiln.model.graph import Array
from netkiln.tasks.base import Limits
from netkiln.tasks.class_scores import logit, sigmoid, softmax
from netkiln.tasks.detect.extras import with_extras
from netkiln.tasks.detect.grids import SWAPPED_AXES, BoxLayout, Grid, sibling_groups
from netkiln.tasks.detect.nms import gaussians, suppress
from netkiln.tasks.placement import Placement, in_photo
from netkiln.tasks.results import Box

# In a class tree, Darknet answers with the deepest class whose path is likelier than this.
TREE_THRESHOLD = 0.5
# The test on raw values only saves work, so it leaves room for rounding.
_GATE_MARGIN = 1e-3
# exp of a larger size would overflow float32 once areas are taken.
LARGEST_LOG_SIZE = 30.0
# Candidates for each box wanted that NMS is given at first. An untrained network has 100,000 in all.
_FIRST_TRY = 4
# A prime, so that a sample meets every class.
_SAMPLE_STEP = 13


def decode_boxes(layout: BoxLayout, outputs: Sequence[Array], placement: Placement, limits: Limits) -> tuple[Box, ...]:
    flat = [output.reshape(-1).astype(np.float32, copy=False) for output in outputs]
    likely = [_likely_cells(grid, flat, limits.score) for grid in layout.grids]
    pairs = [(grid, cells) for grid, cells in zip(layout.grids, likely, strict=True) if len(cells)]
    if not pairs:
        return ()
    corners = np.concatenate([corners_of(grid, flat, cells) for grid, cells in pairs])
    table = np.concatenate([scores_of(grid, flat, cells, limits.score) for grid, cells in pairs])
    angles = [grid.angle.read(flat)[cells, 0] for grid, cells in pairs if grid.angle]
    # The one class of each row, where it has only one.
    named = None
    if numbers := [grid.label.read(flat)[cells, 0] for grid, cells in pairs if grid.label]:
        named = _class_numbers(layout, np.concatenate(numbers))
        table = table * (named >= 0)[:, None]
    elif layout.best_class_only:
        named = table.argmax(axis=1)
        table = np.take_along_axis(table, named[:, None], axis=1)

    for candidates in _best_then_all(table.ravel(), limits.score, _FIRST_TRY * limits.max_boxes):
        rows, columns = np.divmod(candidates, table.shape[1])
        classes, turns = columns if named is None else named[rows], np.concatenate(angles)[rows] if angles else None
        kept, boxes = surviving(layout, corners[rows], table[rows, columns], classes, placement, limits, turns)
        if len(boxes) == limits.max_boxes:
            break
    if not (layout.keypoints or layout.prototypes or layout.rotated):
        return boxes
    owners, cells = np.repeat(np.arange(len(likely)), list(map(len, likely))), np.concatenate(likely)
    whole = (
        with_extras(box, corners[row], layout, layout.grids[owners[row]], cells[row], flat, placement)
        for box, row in zip(boxes, rows[kept], strict=True)
    )
    return tuple(box for box in whole if box)


def surviving(
    layout: BoxLayout,
    corners: Array,
    scores: Array,
    classes: Array,
    placement: Placement,
    limits: Limits,
    angles: Array | None = None,
) -> tuple[Array, tuple[Box, ...]]:
    """The places of the candidates that stay, and their boxes in the photo."""
    # Darknet measures distances for NMS in fractions of the photo.
    fractions = in_photo(corners, placement) / np.array(placement.source_size * 2, corners.dtype)
    best = suppress(layout, fractions if angles is None else gaussians(corners, angles), scores, classes, limits)
    xyxy = (fractions[best].clip(0, 1) if layout.clip else fractions[best]) * (placement.source_size * 2)
    found = zip((classes[best] + layout.first_class).tolist(), scores[best].tolist(), xyxy.tolist(), strict=True)
    return best, tuple(Box(layout.labels[index], index, value, tuple(edges)) for index, value, edges in found)


def scores_of(grid: Grid, outputs: Sequence[Array], cells: Array, lowest: float) -> Array:
    """A score for each class in these cells. Only a class tree's depend on `lowest`, the limit on scores."""
    scores, weights = grid.classes.read(outputs)[cells], np.ones((len(cells), 1), np.float32)
    if grid.objectness:
        weights = _raised(
            _activated(grid.objectness.read(outputs)[cells], "sigmoid" if grid.logits else "none"), grid.exponents[0]
        )
    if grid.uncertainty:
        weights = weights * (1 - sigmoid(grid.uncertainty.read(outputs)[cells]).mean(axis=1, keepdims=True))
    if grid.class_rule == "tree":
        return np.asarray(_deepest_likely_class(scores, grid.parents) * (weights > lowest))
    if grid.class_rule == "softmax":
        rivals = [grid.background.read(outputs)[cells]] if grid.background else []
        scores = softmax(np.hstack([scores, *rivals]))[:, : scores.shape[1]]
    scores = _raised(sigmoid(scores) if grid.class_rule == "sigmoid" else scores, grid.exponents[1])
    return np.asarray(weights * scores) if grid.objectness else scores


def _best_then_all(scores: Array, lowest: float, count: int) -> Iterator[Array]:
    """The places of the best scores, then of all above `lowest`. NMS may fill its list from the first."""
    passed = scores > lowest
    if (total := np.count_nonzero(passed)) > 2 * count:
        # Any cut will do, so among many a sample finds one that about `count` reach.
        step = _SAMPLE_STEP if total > _SAMPLE_STEP * count else 1
        rank = -count // step
        if (cut := np.partition(scores[::step], rank)[rank]) > lowest:
            yield np.flatnonzero(scores >= cut)
    yield np.flatnonzero(passed)


def _likely_cells(grid: Grid, outputs: list[Array], score: float) -> Array:
    """The cells that may exceed `score`, judged by raw values alone."""
    if grid.class_rule == "unbounded" or (grid.class_rule == "softmax" and not grid.objectness):
        return np.arange(len(grid.box.cells))
    if grid.objectness:
        raw, is_logit, exponent = grid.objectness.read(outputs)[:, 0], grid.logits, grid.exponents[0]
    else:
        raw, is_logit, exponent = (
            grid.classes.read(outputs).max(axis=1),
            grid.class_rule == "sigmoid",
            grid.exponents[1],
        )
    needed = score ** (1 / exponent)
    return np.flatnonzero(raw > (logit(needed) - _GATE_MARGIN if is_logit else needed * (1 - _GATE_MARGIN)))


def _class_numbers(layout: BoxLayout, column: Array) -> Array:
    """Rows that only fill the output up have a negative one."""
    if column.max() + layout.first_class >= len(layout.labels) - 0.5:
        raise ModelError(
            f"a box has class {column.max() + layout.first_class:g}, but its Card has {len(layout.labels)} classes",
            f"Give {Keyword('labels')} with a name for each class.",
        )
    return np.floor(np.maximum(column, -1) + 0.5).astype(np.intp)


def _activated(raw: Array, activation: Activation) -> Array:
    return sigmoid(raw) if activation == "sigmoid" else np.tanh(raw) if activation == "tanh" else raw


def _raised(probabilities: Array, exponent: float) -> Array:
    return probabilities if exponent == 1 else np.maximum(probabilities, 0) ** exponent


def _deepest_likely_class(raw: Array, parents: Sequence[int]) -> Array:
    """Zeros, but for each row's last class whose path is likely enough, which holds that likelihood."""
    starts = sibling_groups(parents)
    paths = np.empty_like(raw)
    for start, stop in zip(starts, [*starts[1:], len(parents)], strict=True):
        above = paths[:, parents[start], None] if parents[start] >= 0 else 1
        paths[:, start:stop] = softmax(raw[:, start:stop]) * above
    ranks = (paths > TREE_THRESHOLD) * np.arange(1, len(parents) + 1)
    return np.where((ranks > 0) & (ranks == ranks.max(axis=1, keepdims=True)), paths, 0)


def corners_of(grid: Grid, outputs: list[Array], cells: Array) -> Array:
    """In input pixels."""
    raw, frames = grid.box.read(outputs)[cells], grid.frames[cells]
    if grid.bins > 1:
        raw = softmax(raw.reshape(-1, 4, grid.bins)) @ np.arange(grid.bins, dtype=np.float32)
    raw = raw[:, SWAPPED_AXES] if grid.y_first else raw
    points, gains = frames[:, :2], frames[:, 2:] * grid.gain
    first = _activated(raw[:, :2], grid.offset_activation) * gains
    if grid.box_rule != "center":
        second = _activated(raw[:, 2:], grid.offset_activation) * gains
        first = -first if grid.box_rule == "distances" else first
        return np.concatenate([points + first, points + second], axis=1, dtype=np.float32)
    sizes = _activated(raw[:, 2:], grid.size_activation) * grid.size_scale
    if grid.size_rule != "plain":
        sizes = np.exp(np.minimum(sizes, LARGEST_LOG_SIZE)) if grid.size_rule == "exp" else sizes * sizes
    halves = sizes * frames[:, 2:] * grid.anchor / 2
    return np.concatenate([points + first - halves, points + first + halves], axis=1, dtype=np.float32)
