"""Non-maximum suppression. boxes.h and turned.h do the same."""

import itertools

import numpy as np

from netkiln.model.graph import Array
from netkiln.tasks.base import Limits
from netkiln.tasks.detect.grids import BoxLayout

_TINY = 1e-30
# Boxes that are judged together. Their overlaps are computed at once, which numpy does far faster than one by one.
_BLOCK = 192


def suppress(layout: BoxLayout, shapes: Array, scores: Array, classes: Array, limits: Limits) -> Array:
    """The indices that stay, best first. `shapes` are corners, or for `probiou` what `gaussians` gives.

    Only a box that stays suppresses others, except with `probiou`, where any better one does, as in Ultralytics.
    """
    order = np.argsort(-scores, kind="stable")[: layout.max_candidates]
    order = _first_of_each_class(order, classes, layout.max_class_candidates)
    sides, groups = np.ascontiguousarray(shapes.T), np.zeros_like(classes) if layout.across_classes else classes
    if layout.nms == "none":
        return _first_of_each_class(order, groups, layout.max_class_boxes)[: limits.max_boxes]
    is_turned = layout.nms == "probiou"

    def clashes(first: Array, second: Array, among: Array | bool = True) -> tuple[Array, Array]:
        """The places in `first` and in `second` of the pairs that overlap too much, in the order of `first`."""
        rows, columns = np.divmod(np.flatnonzero((groups[first, None] == groups[second]) & among), len(second))
        pairs = sides.take(first[rows], axis=1), sides.take(second[columns], axis=1)
        close = (_probiou(*pairs) if is_turned else _overlap(*pairs, layout.nms_beta)) > limits.iou
        return rows[close], columns[close]

    kept = order[:0]
    for start in range(0, len(order), _BLOCK):
        block = order[start : start + _BLOCK]
        if is_turned:
            earlier = np.arange(start + len(block))[:, None] < np.arange(start, start + len(block))
            block = np.delete(block, clashes(order[: len(earlier)], block, earlier)[1])
        else:
            block = np.delete(block, clashes(kept, block)[1]) if len(kept) else block
            places = np.arange(len(block))
            block = block[_unbeaten(len(block), *clashes(block, block, places[:, None] < places))]
        kept = _first_of_each_class(np.concatenate([kept, block]), groups, layout.max_class_boxes)
        if len(kept) >= limits.max_boxes:
            break
    return kept[: limits.max_boxes]


def gaussians(corners: Array, angles: Array) -> Array:
    """The mean and covariance (x, y, xx, yy, xy) of the points in each box, once it is turned about its centre."""
    corners, cosine, sine = corners.astype(np.float64), np.cos(angles), np.sin(angles)
    along, across = np.square(corners[:, 2:] - corners[:, :2]).T / 12
    spread = along * cosine**2 + across * sine**2, along * sine**2 + across * cosine**2
    return np.column_stack([(corners[:, :2] + corners[:, 2:]) / 2, *spread, (along - across) * cosine * sine])


def _unbeaten(count: int, better: Array, worse: Array) -> Array:
    alive = np.ones(count, bool)
    rivals, starts = np.unique(better, return_index=True)
    for place, (start, stop) in zip(rivals.tolist(), itertools.pairwise([*starts.tolist(), len(worse)]), strict=True):
        if alive[place]:
            alive[worse[start:stop]] = False
    return alive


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


def _probiou(first: Array, second: Array) -> Array:
    """1 less the Hellinger distance of pairs of Gaussians (Llerena and others, arXiv:2106.06072)."""
    (dx, dy), mixed = first[:2] - second[:2], (first[2:] + second[2:]) / 2
    one, other, both = (np.maximum(xx * yy - xy * xy, _TINY) for xx, yy, xy in (first[2:], second[2:], mixed))
    apart = np.maximum(mixed[1] * dx * dx + mixed[0] * dy * dy - 2 * mixed[2] * dx * dy, 0) / (8 * both)
    alike = np.exp(-apart) * np.sqrt(np.sqrt(one * other) / both)
    return np.asarray(1 - np.sqrt(np.maximum(1 - alike, 0)))
