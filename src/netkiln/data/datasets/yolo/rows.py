"""A YOLO label file: on each row a class, then a box, an outline, corners, or a box and its keypoints."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from netkiln import limits
from netkiln.data.datasets.base import Finding, Size, TrueBox, Truth, unreadable
from netkiln.data.datasets.boxes import WrittenBox, checked_boxes
from netkiln.data.objects import Extras
from netkiln.data.paths import numbered_lines
from netkiln.errors import DataError
from netkiln.model.graph import Array

# A fraction may pass 1 a little where a box sticks out. Beyond this it is a count of pixels.
_LARGEST_FRACTION = 2.0


@dataclass(frozen=True)
class RowFormat:
    # The numbers for each keypoint after a box: x and y, and with 3 a visibility. 0: a longer row is an outline.
    values: int
    # What is read beside the box.
    extras: Extras


def read_truth(file: Path, classes: int, form: RowFormat, size: Size) -> Truth:
    """Places are in fractions of the image, and a box is its centre x, centre y, width and height."""
    try:
        rows = [_row(file, number, line, classes, form, size) for number, line in numbered_lines(file)]
    except DataError as error:
        return Truth(findings=(unreadable(file, error),))
    return checked_boxes(file, rows, size)


def rows_in(files: Iterable[Path]) -> Iterator[list[float]]:
    """Those that are a class and at least four numbers. `read_truth` reports the others."""
    for file in files:
        with suppress(DataError):
            rows = (_numbers(line) for _, line in numbered_lines(file))
            yield from (
                row for row in rows if len(row) > 4 and row[0].is_integer() and 0 <= row[0] < limits.CLASSES.most
            )


def _numbers(line: str) -> list[float]:
    """None at all where one is not a number."""
    line = line.partition("#")[0].strip()
    fields = re.split(r"[\s;]+", line.rstrip(";"))
    # Between fields that are set apart already, a comma is a decimal comma.
    is_comma_separated = len(fields) < 5 or fields[0].endswith(",")
    fields = line.rstrip(",").split(",") if is_comma_separated else [field.replace(",", ".") for field in fields]
    try:
        return [float(field) for field in fields]
    except ValueError:
        return []


def _row(file: Path, number: int, line: str, classes: int, form: RowFormat, size: Size) -> WrittenBox | Finding:
    label, *values = _numbers(line) or [0.0]
    values, points = (values[:4], values[4:]) if form.values else (values, [])
    if len(values) < 4 or len(values) % 2:
        return Finding(file, "unreadable", f"'{line[:60]}' is not: class, centre x, centre y, width, height", number)
    if not (label.is_integer() and 0 <= label < classes):
        return Finding(file, "class", f"class {label:g} is not one of 0 to {classes - 1}", number)
    count, keypoints = form.extras.keypoints, None
    if count and len(points) != count * form.values:
        problem = f"has {len(points)} numbers after its box, and {count} keypoints need {count * form.values}"
        return Finding(file, "shape", problem, number)
    if count:
        keypoints = _with_visibility(np.reshape(points, (count, form.values)))
    largest = max(values if keypoints is None else [*values, *keypoints[keypoints[:, 2] > 0, :2].ravel()])
    if largest > _LARGEST_FRACTION:
        return Finding(file, "units", f"{largest:g} is in pixels, where fractions of the image belong", number)
    if len(values) == 4:
        x, y, width, height = values
        left, top, right, bottom = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    else:
        left, top, right, bottom = min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
    entry = WrittenBox(TrueBox(int(label), (left * size[0], top * size[1], right * size[0], bottom * size[1])), number)
    if keypoints is not None:
        return replace(entry, name="the object", keypoints=keypoints * (*size, 1))
    if not (form.extras.masks or form.extras.rotated):
        return entry
    outline = [value * size[place % 2] for place, value in enumerate(values)] if len(values) > 4 else []
    if form.extras.masks:
        return replace(entry, name="the object", segmentation=[outline])
    # Among rotated boxes, a plain one is upright.
    return replace(entry, corners=outline or np.take(entry.box.xyxy, [0, 1, 2, 1, 2, 3, 0, 3]))


def _with_visibility(points: Array) -> Array:
    """Without one, a point that has no label is written as 0 0, or as negative."""
    if points.shape[1] == 3:
        return points
    return np.column_stack([points, 2 * (points.any(axis=1) & ~(points < 0).any(axis=1))])
