"""Reads how a network codes its keypoints by showing it a stick figure, and moving that along each axis.

The field that follows the figure sideways is x. How far it goes tells pixels from fractions.
"""

import math
from typing import Any

import cv2
import numpy as np

from netkiln.model import Model
from netkiln.model.graph import Array
from netkiln.tasks.base import Evidence
from netkiln.tasks.pose.layout import is_table
from netkiln.tasks.probing import are_probabilities, outputs_on

# From the centre, in sixteenths of the input's shorter side.
_HEAD = (0, -4)
_LIMBS = (((0, -3), (0, 1)), ((0, -2.5), (-2, 0)), ((0, -2.5), (2, 0)), ((0, 1), (-1, 5)), ((0, 1), (1, 5)))
# Of the figure and its background: dark on light, and then light on dark.
_GREYS = ((40, 200), (230, 0))
# The figure moves this share of a side, each way from the centre.
_REACH = 1 / 8
_MOVES = ((-_REACH, 0), (_REACH, 0), (0, -_REACH), (0, _REACH))
_SLACK = 0.3


def read_coordinates(model: Model, found: Evidence) -> dict[str, Any]:
    """Claims on the order and units of a table of keypoints; none where the outputs do not follow the figure."""
    shapes, inputs, is_pose = list(model.output_shapes.values()), model.input_shapes, "task" in found.claims
    if model.size is None or len(shapes) != 1 or len(inputs) != 1:
        return {}
    is_pairs = is_pose and math.prod(shapes[0]) == shapes[0][-1] and shapes[0][-1] % 2 == 0
    if not is_table(shapes[0]) and not is_pairs:
        return {}
    (mean, std), fields = found.scale(), shapes[0][-1] if is_table(shapes[0]) else 2
    figures = ((_figure(model.size, move, *greys) - mean) / std for greys in _GREYS for move in _MOVES)
    if not (outputs := outputs_on(model, figures)):
        return {}
    tables: Array = np.array(outputs).reshape(len(_GREYS), len(_MOVES), -1, fields)
    return next(filter(None, (_coding(moved, model.size) for moved in tables)), {})


def _coding(tables: Array, size: tuple[int, int]) -> dict[str, Any]:
    if not np.isfinite(tables).all() or not are_probabilities(tables[..., 2:]):
        return {}
    # For each axis, how far each of the first two fields goes while the figure crosses the input.
    travel = np.median(tables[1::2, :, :2] - tables[::2, :, :2], axis=1) / (2 * _REACH)
    for order, follows in (("xy", np.eye(2)), ("yx", np.eye(2)[::-1])):
        for units, (width, height) in (("fractions", (1, 1)), ("pixels", size)):
            if np.abs(travel / [[width], [height]] - follows).max() < _SLACK:
                return {"pose.fields": (*order, "score")[: tables.shape[-1]], "pose.units": units}
    return {}


def _figure(size: tuple[int, int], move: tuple[float, float], grey: int, background: int) -> Array:
    image, unit = np.full(size[::-1], background, np.uint8), min(size) / 16

    def place(point: tuple[float, float]) -> list[int]:
        return [round(side * (0.5 + shift) + at * unit) for side, shift, at in zip(size, move, point, strict=True)]

    cv2.circle(image, place(_HEAD), math.ceil(unit), (grey,), cv2.FILLED)
    for start, end in _LIMBS:
        cv2.line(image, place(start), place(end), (grey,), math.ceil(unit))
    return image
