"""The checks that an object's mask, keypoints and corners go through, whatever the layout."""

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np

from netkiln.data.datasets.base import Kind, Size
from netkiln.data.objects import Region, unpacked_runs
from netkiln.model.graph import Array

# Pixels that a label may stick out by: fractions are rounded, and some tools count from 1.
SLACK = 1.5

# Takes a fault that was mended or does no harm. It follows the object's name in a sentence.
Note = Callable[[Kind, str], None]


class ExtraError(Exception):
    """A fault that makes the sample unusable: its kind, and its words as in `Note`."""


def checked_mask(written: Any, size: Size, note: Note) -> Region | None:
    """From COCO's `segmentation`: a list of polygons in pixels, or a run-length encoding."""
    if isinstance(written, dict):
        return _from_runs(written, size)
    if not isinstance(written, list):
        raise ExtraError("unreadable", "has a mask that is neither polygons nor a run-length encoding")
    # Some tools write a single polygon without the list around it.
    parts = written if all(isinstance(part, list) for part in written) else [written]
    polygons = [_points(part, 2, "an outline") for part in parts if part]
    if not polygons:
        note("shape", "has no mask, and others have")
    if any(_is_far(polygon, size) for polygon in polygons):
        raise ExtraError("size", f"has an outline far outside the {size[0]}x{size[1]} image")
    if _in_fractions(polygons):
        raise ExtraError("units", "has an outline in fractions of the image, where pixels belong")
    filled = tuple(polygon for polygon in polygons if len(polygon) > 2 and _area(polygon))
    if len(filled) < len(polygons):
        note("shape", "has an outline that encloses nothing")
    return Region(size, filled) if filled else None


def _from_runs(written: dict[str, Any], size: Size) -> Region:
    counts, (width, height) = written.get("counts"), size
    try:
        runs = unpacked_runs(counts) if isinstance(counts, str) else [int(count) for count in counts or ()]
        rows, columns = map(int, written["size"])
    except (KeyError, TypeError, ValueError, OverflowError):
        raise ExtraError("unreadable", "has a run-length encoding without a valid size and counts") from None
    if (columns, rows) != size:
        raise ExtraError("size", f"has a mask of {columns}x{rows}, and the image is {width}x{height}")
    if min(runs, default=0) < 0 or sum(runs) != width * height:
        raise ExtraError("unreadable", f"has runs that do not add up to the image's {width * height:,} pixels")
    return Region(size, runs=tuple(runs))


def checked_keypoints(written: Any, size: Size, note: Note) -> Array:
    """From x, y and visibility for each point, in pixels. A visibility of 0 means that the point has no label."""
    points = _points(written, 3, "keypoints")
    if len(wrong := np.flatnonzero((points[:, 2] < 0) | (points[:, 2] > 2))):
        raise ExtraError("shape", f"has keypoint {wrong[0]} with a visibility of {points[wrong[0], 2]:g}, not 0 to 2")
    labelled, places = points[:, 2] > 0, points[:, :2]
    if _in_fractions([places[labelled]]):
        raise ExtraError("units", "has keypoints in fractions of the image, where pixels belong")
    if len(outside := np.flatnonzero(labelled & ((places < -SLACK) | (places > np.add(size, SLACK))).any(axis=1))):
        x, y = places[outside[0]]
        note("outside-box", f"has keypoint {outside[0]} at {x:.6g}, {y:.6g}, outside the {size[0]}x{size[1]} image")
    return points


def checked_corners(written: Any, note: Note) -> Array:
    """From x and y for each of four corners, in pixels. They come back in order round the box."""
    corners = _points(written, 2, "corners")
    if len(corners) != 4:
        raise ExtraError("shape", f"has {len(corners)} corners, and a rotated box has 4")
    order = cv2.convexHull(corners.astype(np.float32), returnPoints=False).ravel().astype(int)
    if len(order) != 4 or not _area(corners):
        raise ExtraError("shape", "has corners that make no box: they lie on a line, or one is inside the others")
    if (order[0] - order[2]) % 2:
        note("shape", "has corners that are not in order round the box")
        return np.asarray(corners[order])
    return corners


def _points(values: Any, width: int, what: str) -> Array:
    try:
        points = np.array(values, float).reshape(-1, width)
    except (TypeError, ValueError, OverflowError):
        raise ExtraError("unreadable", f"has {what} without {width} numbers for each point") from None
    if not (np.abs(points) < 2**31).all():
        raise ExtraError("unreadable", f"has {what} with a number that is not finite")
    return points


def _area(points: Array) -> float:
    return float(cv2.contourArea(cv2.convexHull(points.astype(np.float32))))


def _is_far(points: Array, size: Size) -> bool:
    """Filling an outline takes memory in proportion to its length."""
    return bool((np.abs(points / size - 0.5) > 1.5).any())


def _in_fractions(parts: list[Array]) -> bool:
    return any(len(part) > 1 and 0 <= part.min() <= part.max() <= 1 and (part % 1).all() for part in parts)
