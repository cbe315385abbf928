"""How much boxes overlap, upright or rotated."""

import numpy as np

from netkiln.model.graph import Array

# The overlap at which two boxes are taken for one object.
MATCH_IOU = 0.5

_Polygon = list[tuple[float, float]]


def overlaps_of(first: Array, second: Array) -> Array:
    """IoU of each of the first boxes with each of the second. A box with no area overlaps nothing."""
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    common = sides.clip(0).prod(axis=2)
    first_areas, second_areas = ((boxes[:, 2:] - boxes[:, :2]).prod(axis=1) for boxes in (first, second))
    return np.asarray(common / np.where(common > 0, first_areas[:, None] + second_areas - common, 1))


def rotated_overlaps(first: Array, second: Array) -> Array:
    """`overlaps_of` for convex shapes, each given as rows of x and y in order round it. It is exact."""
    upright = [np.concatenate([side.min(axis=1), side.max(axis=1)], axis=1) for side in (first, second)]
    overlaps = overlaps_of(upright[0], upright[1]).astype(float)
    for row, column in np.argwhere(overlaps).tolist():
        one, other = first[row].tolist(), second[column].tolist()
        common = abs(_signed_area(_inside(one, other)))
        overlaps[row, column] = common and common / (abs(_signed_area(one)) + abs(_signed_area(other)) - common)
    return overlaps


def _edges(polygon: _Polygon) -> list[tuple[tuple[float, float], tuple[float, float]]]:
    return list(zip(polygon, polygon[1:] + polygon[:1], strict=True))


def _signed_area(polygon: _Polygon) -> float:
    return sum(x * next_y - next_x * y for (x, y), (next_x, next_y) in _edges(polygon)) / 2


def _inside(polygon: _Polygon, window: _Polygon) -> _Polygon:
    """Sutherland and Hodgman's clipping. OpenCV's works in float32, and is unsure of edges that coincide."""
    if not (turn := _signed_area(window)):
        return []
    for (left, top), (right, bottom) in _edges(window):
        kept = []
        for start, end in _edges(polygon):
            near, far = (turn * ((right - left) * (y - top) - (bottom - top) * (x - left)) for x, y in (start, end))
            if near >= 0:
                kept.append(start)
            if (near >= 0) != (far >= 0):
                share = near / (near - far)
                kept.append((start[0] + share * (end[0] - start[0]), start[1] + share * (end[1] - start[1])))
        polygon = kept
    return polygon
