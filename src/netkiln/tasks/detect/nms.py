"""Non-maximum suppression: greedy by score, within each class."""

import numpy as np

from netkiln.model.graph import Array

_TINY = 1e-30
# Boxes that are judged together. Their overlaps are computed at once, which numpy does far faster than one by one.
_BLOCK = 192


def suppress(
    corners: Array, scores: Array, classes: Array, iou: float, max_boxes: int, beta: float | None = None
) -> Array:
    """The indices of the boxes that stay, best first. With `beta`, overlap is IoU - (d^2 / c^2) ** beta."""
    order, sides = np.argsort(-scores, kind="stable"), np.ascontiguousarray(corners.T)

    def clashes(first: Array, second: Array, among: Array | bool = True) -> tuple[Array, Array]:
        """The places in `first` and in `second` of the pairs that overlap too much, in the order of `first`."""
        rows, columns = np.divmod(np.flatnonzero((classes[first, None] == classes[second]) & among), len(second))
        close = _overlap(sides.take(first[rows], axis=1), sides.take(second[columns], axis=1), beta) > iou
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
        kept = np.concatenate([kept, block[alive]])
        if len(kept) >= max_boxes:
            break
    return kept[:max_boxes]


def _overlap(first: Array, second: Array, beta: float | None) -> Array:
    """Of pairs of boxes, given as rows of lefts, tops, rights and bottoms."""
    width, height = np.maximum(np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2]), 0)
    shared = width * height
    areas = [(right - left) * (bottom - top) for left, top, right, bottom in (first, second)]
    overlap: Array = shared / np.maximum(areas[1] + areas[0] - shared, _TINY)
    if beta is not None:
        distance = np.square((second[:2] + second[2:] - first[:2] - first[2:]) / 2).sum(axis=0)
        diagonal = np.square(np.maximum(first[2:], second[2:]) - np.minimum(first[:2], second[:2])).sum(axis=0)
        overlap -= (distance / np.maximum(diagonal, _TINY)) ** beta
    return overlap
