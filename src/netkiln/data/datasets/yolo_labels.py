"""One YOLO label file: a row of class, centre x, centre y, width and height per box, in fractions of the image."""

import re
from collections.abc import Iterable
from pathlib import Path

from netkiln import limits
from netkiln.data.datasets.base import Finding, Size, TrueBox, Truth, unreadable
from netkiln.data.datasets.boxes import WrittenBox, checked_boxes
from netkiln.data.paths import numbered_lines
from netkiln.errors import DataError

# A fraction may pass 1 a little where a box sticks out. Beyond this it is a count of pixels.
_LARGEST_FRACTION = 2.0


def read_truth(file: Path, classes: int, keypoints: bool, size: Size) -> Truth:
    """With `keypoints`, whatever follows a box is passed over; otherwise a longer row is an outline."""
    try:
        rows = [_box(file, number, line, classes, keypoints, size) for number, line in numbered_lines(file)]
    except DataError as error:
        return Truth(findings=(unreadable(file, error),))
    return checked_boxes(file, rows, size)


def no_labels(image: Path, size: Size) -> Truth:
    return Truth(findings=(Finding(image, "missing", "has no label file, so it counts as empty", fatal=False),))


def used_classes(files: Iterable[Path]) -> set[int]:
    truths = (read_truth(file, limits.CLASSES.most, False, (1, 1)) for file in files)
    return {box.index for truth in truths for box in truth.boxes}


def _numbers(line: str) -> list[float]:
    line = line.partition("#")[0].strip()
    fields = re.split(r"[\s;]+", line.rstrip(";"))
    # Between fields that are set apart already, a comma is a decimal comma.
    is_comma_separated = len(fields) < 5 or fields[0].endswith(",")
    fields = line.rstrip(",").split(",") if is_comma_separated else [field.replace(",", ".") for field in fields]
    return [float(field) for field in fields]


def _box(file: Path, number: int, line: str, classes: int, keypoints: bool, size: Size) -> WrittenBox | Finding:
    try:
        label, *values = _numbers(line)
    except ValueError:
        label, values = 0, []
    values = values[:4] if keypoints else values
    if len(values) < 4 or len(values) % 2:
        return Finding(file, "unreadable", f"'{line[:60]}' is not: class, centre x, centre y, width, height", number)
    if not (label.is_integer() and 0 <= label < classes):
        return Finding(file, "class", f"class {label:g} is not one of 0 to {classes - 1}", number)
    if max(values) > _LARGEST_FRACTION:
        return Finding(file, "units", f"{max(values):g} is in pixels, where fractions of the image belong", number)
    if len(values) == 4:
        x, y, width, height = values
        left, top, right, bottom = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    else:
        left, top, right, bottom = min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
    return WrittenBox(TrueBox(int(label), (left * size[0], top * size[1], right * size[0], bottom * size[1])), number)
