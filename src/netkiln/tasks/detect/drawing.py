"""Draws boxes, upright or turned, with their masks, keypoints and labels."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from netkiln.data.masks import Color
from netkiln.model.graph import Array
from netkiln.tasks.cutout import Cutout
from netkiln.tasks.draw import SUBPIXEL_BITS, draw_keypoints, line_width, paste, scored_label, subpixels, text_tag
from netkiln.tasks.results import Box, Prediction

_Rectangle = tuple[int, int, int, int]

_TINT = 0.45


def draw_boxes(
    canvas: Array, answer: Prediction, labels: Sequence[str], colors: Sequence[Color], text_size: int
) -> None:
    boxes, (height, width), line = answer.boxes, canvas.shape[:2], line_width(text_size)
    frames = [np.clip(box.xyxy, 0, (width - 1, height - 1) * 2).round().astype(int).tolist() for box in boxes]
    _draw_masks(canvas, [(box.cutout, colors[box.index]) for box in boxes if box.cutout], (line + 1) // 2)
    for box, (left, top, right, bottom) in reversed(list(zip(boxes, frames, strict=True))):
        if box.corners is not None:
            cv2.polylines(canvas, [subpixels(box.corners)], True, colors[box.index], line, cv2.LINE_AA, SUBPIXEL_BITS)
        else:
            # Beside a mask, the box is the lesser part.
            cv2.rectangle(canvas, (left, top), (right, bottom), colors[box.index], 1 if box.cutout else line)
    # The best box chooses first. A tag with no free place is left out, since one on top of another hides both.
    taken: list[_Rectangle] = []
    for box, (left, top, right, bottom) in zip(boxes, frames, strict=True):
        tag = text_tag(scored_label(box), colors[box.index], text_size)
        tall, wide = tag.shape[:2]
        if box.corners is not None:
            # The frame's own corners are far from a turned box, so the tag goes on the box's highest.
            left = right = round(float(box.corners[box.corners[:, 1].argmin(), 0]))
            bottom = top
        columns = [max(0, min(x, width - wide)) for x in (left, right - wide)]
        rows = [max(0, min(y, height - tall)) for y in (top - tall, top, bottom, bottom - tall, top + tall)]
        places = ((x, y, x + wide, y + tall) for x in columns for y in rows)
        if place := next((place for place in places if not any(_touch(place, other) for other in taken)), None):
            taken.append(place)
            paste(canvas, tag, *place[:2])
    for box in reversed(boxes):
        if box.keypoints is not None:
            draw_keypoints(canvas, box.keypoints, colors[box.index], text_size)


def _draw_masks(canvas: Array, masks: list[tuple[Cutout, Color]], line: int) -> None:
    """Each pixel is tinted once, by the smallest object on it, so that a table does not hide its cups."""
    photo, outlines = canvas.copy() if masks else canvas, []
    for cutout, color in sorted(masks, key=lambda pair: -len(pair[0].rows) * len(pair[0].columns)):
        if (inside := cutout.crop()).any():
            canvas[cutout.frame][inside] = np.rint(
                photo[cutout.frame][inside] * (1 - _TINT) + np.multiply(color, _TINT)
            )
            corner = cutout.left, cutout.top
            found, _ = cv2.findContours(inside.astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE, offset=corner)
            outlines.append((found, color))
    for found, color in outlines:
        cv2.drawContours(canvas, found, -1, color, line, cv2.LINE_AA)


def _touch(first: _Rectangle, second: _Rectangle) -> bool:
    return first[0] < second[2] and second[0] < first[2] and first[1] < second[3] and second[1] < first[3]


def resized_boxes(answer: Prediction, factor: float, size: tuple[int, int]) -> Prediction:
    def resized(box: Box) -> Box:
        mask = (
            cv2.resize(box.cutout.whole() * np.uint8(255), size, interpolation=cv2.INTER_AREA) if box.cutout else None
        )
        return replace(
            box,
            xyxy=tuple(np.multiply(box.xyxy, factor)),
            cutout=None if mask is None else Cutout.of(mask > 127),
            keypoints=None if box.keypoints is None else box.keypoints * (factor, factor, 1),
            corners=None if box.corners is None else box.corners * factor,
        )

    return replace(answer, boxes=tuple(map(resized, answer.boxes)))
