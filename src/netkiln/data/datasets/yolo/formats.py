"""What the numbers after a row's class are. Keypoints, outlines and corners look alike, so it takes evidence."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from netkiln.data.datasets.yolo.rows import RowFormat, rows_in
from netkiln.data.objects import Extras
from netkiln.errors import DataError
from netkiln.model.graph import Array
from netkiln.text import whole_number

_ROWS_SURVEYED = 1000
# The share of rows that must show something. The rest may be the faults that the audit is for.
_MOST = 0.8
# In fractions of the image, for rounding.
_SLACK = 0.01


def row_format(path: Path, fields: Mapping[str, Any], files: Sequence[Path], wanted: Extras | None) -> RowFormat:
    """The evidence, strongest first: the `fields` of data.yaml, the rows' own form, and what the model gives."""
    shuffled = random.Random(0).sample(files, len(files))
    rows = [row[1:] for row in islice(rows_in(shuffled), _ROWS_SURVEYED)]
    task = str(fields.get("task")).lower()
    if shape := _stated_shape(path, fields) or _shape_shown(path, task, rows, wanted):
        count, values = shape
        is_read = wanted is None or wanted.keypoints
        return RowFormat(values, Extras(keypoints=count, sigmas=_sigmas(path, fields, count)) if is_read else Extras())
    # Four corners are an outline too, with the same box and the same pixels.
    outlines = [len(row) // 2 for row in rows if len(row) > 4 and len(row) % 2 == 0]
    are_corners = task == "obb" or (task != "segment" and outlines.count(4) > len(outlines) / 2)
    if wanted is None:
        # Labelling tools leave a few outlines among plain boxes.
        wanted = Extras(masks=task != "obb" and len(outlines) >= len(rows) / 2, rotated=task == "obb")
    return RowFormat(0, Extras(masks=wanted.masks and bool(outlines), rotated=wanted.rotated and are_corners))


def _stated_shape(path: Path, fields: Mapping[str, Any]) -> tuple[int, int] | None:
    if not (written := fields.get("kpt_shape")):
        return None
    numbers = [whole_number(str(item)) or 0 for item in written] if isinstance(written, list) else []
    if len(numbers) != 2 or not numbers[0] or numbers[1] not in (2, 3):
        raise DataError(
            f"{path}: kpt_shape is not a count of keypoints, and 2 or 3 numbers for each", "Write it as in: [17, 3]"
        )
    return numbers[0], numbers[1]


def _sigmas(path: Path, fields: Mapping[str, Any], count: int) -> tuple[float, ...]:
    if not (written := fields.get("kpt_oks_sigmas")):
        return ()
    try:
        sigmas = tuple(map(float, written))
    except (TypeError, ValueError):
        sigmas = ()
    if len(sigmas) != count or not all(sigma > 0 for sigma in sigmas):
        raise DataError(f"{path}: kpt_oks_sigmas needs a number above 0 for each of the {count} keypoints")
    return sigmas


def _shape_shown(path: Path, task: str, rows: list[list[float]], wanted: Extras | None) -> tuple[int, int] | None:
    """The count of keypoints and the numbers for each; None where the rows are not keypoints."""
    if not rows or task in ("segment", "obb"):
        return None
    ((length, count),) = Counter(map(len, rows)).most_common(1)
    if length == 4 or count < _MOST * len(rows):
        return None
    table, after = np.nan_to_num([row for row in rows if len(row) == length]).clip(-1e9, 1e9), length - 4
    flags = table[:, 6::3]
    # An outline's every third number is never 2, and it has no odd count of them.
    if after % 3 == 0 and np.isin(flags, (0, 1, 2)).mean() >= _MOST and (after % 2 or (flags == 2).any()):
        return after // 3, 3
    if wanted and wanted.keypoints and after in (2 * wanted.keypoints, 3 * wanted.keypoints):
        return None if _are_parallelograms(table) else (wanted.keypoints, after // wanted.keypoints)
    if after % 2 or _are_parallelograms(table) or not _are_boxes_with_points(table):
        return None
    if task == "pose":
        return after // 2, 2
    if wanted and (wanted.masks or wanted.rotated):
        return None
    raise DataError(
        f"{path}: its rows of {length + 1} numbers may be outlines, or boxes with {after // 2} keypoints",
        f"Say which in its data.yaml: `kpt_shape: [{after // 2}, 2]`, or `task: segment` (for rotated boxes, `obb`).",
    )


def _are_parallelograms(table: Array) -> bool:
    """As rotated boxes are, in fractions of an image that is not square."""
    if table.shape[1] != 8:
        return False
    skew = np.abs(table[:, 0:2] + table[:, 4:6] - table[:, 2:4] - table[:, 6:8]).max(axis=1)
    return bool((skew < _SLACK).mean() >= _MOST)


def _are_boxes_with_points(table: Array) -> bool:
    """Whether the rows start with a box that lies in the image, and holds most of the points that follow."""
    centres, halves, points = table[:, None, :2], table[:, None, 2:4] / 2, table[:, 4:].reshape(len(table), -1, 2)
    in_image = (np.abs(centres - 0.5) + halves <= 0.5 + _SLACK).all(axis=(1, 2))
    in_box = (np.abs(points - centres) <= halves + _SLACK).all(axis=2) | (points <= 0).all(axis=2)
    return bool((in_image & (in_box.mean(axis=1) >= 0.5)).mean() >= _MOST)
