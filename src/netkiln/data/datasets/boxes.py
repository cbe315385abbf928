"""The checks that every layout's boxes go through."""

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from netkiln.data.datasets.base import Finding, Kind, Size, TrueBox, Truth
from netkiln.data.datasets.extras import SLACK, ExtraError, checked_corners, checked_keypoints, checked_mask


@dataclass(frozen=True)
class WrittenBox:
    box: TrueBox
    line: int | None = None
    # How a finding names it.
    name: str = "the box"
    # Still to be checked, in the forms that `extras` reads. None where the data set has none, or they are not wanted.
    segmentation: Any = None
    keypoints: Any = None
    corners: Any = None


def checked_boxes(file: Path, entries: Iterable[WrittenBox | Finding], size: Size) -> Truth:
    """Drops empty boxes and clips those that stick out, each with a finding."""
    width, height = size
    boxes, findings = [], []
    for entry in entries:
        if isinstance(entry, Finding):
            findings.append(entry)
            continue
        left, top, right, bottom = entry.box.xyxy
        subject = f"{entry.name} ({', '.join(f'{side:.6g}' for side in entry.box.xyxy)})"
        clipped = max(left, 0.0), max(top, 0.0), min(right, width), min(bottom, height)
        if not all(map(math.isfinite, entry.box.xyxy)):
            findings.append(Finding(file, "unreadable", f"{subject} is not four finite numbers", entry.line))
        elif right <= left or bottom <= top:
            fault = "has its corners swapped" if right < left or bottom < top else "is empty"
            findings.append(Finding(file, "empty-box", f"{subject} {fault}", entry.line, fatal=False))
        else:
            inside = clipped[2] > clipped[0] and clipped[3] > clipped[1]
            if inside:
                boxes.append(dataclasses.replace(_with_extras(file, entry, size, findings), xyxy=clipped))
            if not inside or max(-left, -top, right - width, bottom - height) > SLACK:
                problem = f"{subject} {'reaches' if inside else 'lies'} outside the {width}x{height} image"
                findings.append(Finding(file, "outside-box", problem, entry.line, fatal=False))
    return Truth(boxes=tuple(boxes), findings=tuple(findings))


def _with_extras(file: Path, entry: WrittenBox, size: Size, findings: list[Finding]) -> TrueBox:
    def note(kind: Kind, problem: str, fatal: bool = False) -> None:
        findings.append(Finding(file, kind, f"{entry.name} {problem}", entry.line, fatal))

    try:
        return dataclasses.replace(
            entry.box,
            mask=None if entry.segmentation is None else checked_mask(entry.segmentation, size, note),
            keypoints=None if entry.keypoints is None else checked_keypoints(entry.keypoints, size, note),
            corners=None if entry.corners is None else checked_corners(entry.corners, note),
        )
    except ExtraError as error:
        note(error.args[0], error.args[1], fatal=True)
        return entry.box


def checked_pixel_boxes(
    file: Path, entries: list[WrittenBox | Finding], stated: Size, size: Size, first: int = 0
) -> Truth:
    """`checked_boxes` for layouts that count in pixels and state the image's size; 0 is a size left out.

    With `first` 1, a box is written as the numbers of its first and last pixels, counted from 1.
    """
    if all(stated) and stated != size:
        problem = f"gives its image as {stated[0]}x{stated[1]}, and the image is {size[0]}x{size[1]}"
        cause = "it was turned (perhaps by EXIF)" if stated == size[::-1] else "it was resized"
        return Truth(findings=(Finding(file, "size", f"{problem}: {cause} after it was labelled"),))
    return checked_boxes(file, (_in_pixels(file, entry, first) for entry in entries), size)


def _in_pixels(file: Path, entry: WrittenBox | Finding, first: int) -> WrittenBox | Finding:
    if isinstance(entry, WrittenBox):
        sides = entry.box.xyxy
        if all(0 <= side < 1.5 for side in sides) and any(side % 1 for side in sides):
            return Finding(file, "units", f"{entry.name} is in fractions of the image, where pixels belong", entry.line)
        left, top, right, bottom = sides
        # Equal corners are a stray click, and stay an empty box.
        if first and right > left and bottom > top:
            box = dataclasses.replace(entry.box, xyxy=(left - first, top - first, right, bottom))
            return dataclasses.replace(entry, box=box)
    return entry
