"""What a box that stays may have besides: keypoints, a turn and a mask. extras.h and turned.h do the same."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from netkiln.model.graph import Array
from netkiln.tasks.cutout import Cutout
from netkiln.tasks.detect.grids import BoxLayout, Grid, Prototypes
from netkiln.tasks.placement import Axis, Placement, in_photo
from netkiln.tasks.results import Box

# From a box's centre to its corners, clockwise from the top left, in halves of its size.
_CORNERS = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])


def with_extras(
    box: Box, corners: Array, layout: BoxLayout, grid: Grid, cell: int, outputs: Sequence[Array], placement: Placement
) -> Box | None:
    """`corners` are the box's own, in the input. None for an object whose mask is empty, as Ultralytics has it."""
    if grid.angle:
        box = _turned(box, corners, float(grid.angle.read(outputs)[cell, 0]), placement)
    if grid.keypoints and layout.keypoints:
        raw, frame = grid.keypoints.read(outputs)[cell].reshape(layout.keypoints), grid.frames[cell]
        offsets = raw[:, 1::-1] if grid.y_first else raw[:, :2]
        points = in_photo(frame[:2] + offsets * frame[2:] * grid.keypoint_gain, placement)
        points = points.clip(0, placement.source_size) if layout.clip else points
        scores = raw[:, 2] if raw.shape[1] == 3 else np.ones(len(raw))
        box = replace(box, keypoints=np.column_stack([points, scores]).astype(np.float32))
    if grid.mask and layout.prototypes:
        cutout = _cutout(box, grid.mask.read(outputs)[cell], layout.prototypes, outputs, placement)
        return None if cutout.is_empty else replace(box, cutout=cutout)
    return box


def _turned(box: Box, corners: Array, angle: float, placement: Placement) -> Box:
    cosine, sine = math.cos(angle), math.sin(angle)
    arms = (_CORNERS * (corners[2:] - corners[:2]) / 2) @ np.array([[cosine, sine], [-sine, cosine]])
    points = in_photo((corners[:2] + corners[2:]) / 2 + arms, placement)
    (left, top), (right, bottom) = points.min(axis=0).tolist(), points.max(axis=0).tolist()
    # Stretching the photo changed the angle.
    x, y = placement.x, placement.y
    angle = math.atan2(sine * y.length / y.scaled, cosine * x.length / x.scaled)
    return replace(box, xyxy=(left, top, right, bottom), corners=points.astype(np.float32), angle=angle)


def _cutout(box: Box, weights: Array, prototypes: Prototypes, outputs: Sequence[Array], placement: Placement) -> Cutout:
    left, across, columns = _span(box.xyxy[::2], placement.x, prototypes.width)
    top, down, rows = _span(box.xyxy[1::2], placement.y, prototypes.height)
    maps = prototypes.maps.read(outputs).reshape(prototypes.height, prototypes.width, -1)
    return Cutout(np.einsum("yxm,m->yx", maps[down, across], weights), rows, columns, left, top, placement.source_size)


def _span(edges: Sequence[float], axis: Axis, cells: int) -> tuple[int, slice, Array]:
    """The first pixel of the photo between two edges, the cells that those pixels read, and where each lies in them."""
    first, stop = (math.ceil(min(max(0, edge), axis.source)) for edge in edges)
    in_input = axis.box_offset + (np.arange(first, stop) + 0.5 - axis.start) * (axis.scaled / axis.length)
    places = (in_input * (cells / axis.size) - 0.5).clip(0, cells - 1)
    read = slice(int(places[0]), int(places[-1]) + 2) if len(places) else slice(0, 0)
    return first, read, (places - read.start).astype(np.float32)
