"""Where a pose network's outputs hold its keypoints, and how they are read. points.h does the same."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from netkiln.errors import ModelError
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.model.card import PoseCoding
from netkiln.model.graph import Array
from netkiln.tasks.class_scores import WrongTaskError, misfit, sigmoid
from netkiln.tasks.conventions import image_size_of
from netkiln.tasks.placement import Placement, in_photo

# How far the strides along x and y may differ, since sides such as 257 do not divide evenly.
_STRIDE_SLACK = 0.1


@dataclass(frozen=True)
class PointLayout:
    """In input pixels, a keypoint lies at (its place in the outputs + offset) * unit."""

    # coordinates: a row of `fields` for each point. heatmaps: a map of `cells` for each. bins: one output with a
    # row of scores along x for each, and one along y.
    kind: Literal["coordinates", "heatmaps", "bins"]
    points: int
    input_size: tuple[int, int]
    unit: tuple[float, float]
    offset: float
    logits: bool
    fields: tuple[str, ...] = ()
    cells: tuple[int, int] = (0, 0)
    channels_last: bool = False
    # For bins: which output is along x.
    x_output: int = 0

    def decode(self, outputs: Sequence[Array], placement: Placement) -> Array:
        """A row of x, y and score for each keypoint, in the photo's pixels."""
        found = np.array(self._places([output.astype(np.float32) for output in outputs]), np.float32)
        found[:, :2] = in_photo((found[:, :2] + self.offset) * self.unit, placement)
        if self.logits:
            found[:, 2] = sigmoid(found[:, 2])
        return found

    def scores_among(self, outputs: Sequence[Array]) -> list[Array]:
        if self.kind != "coordinates":
            return list(outputs)
        columns = zip(self.fields, outputs[0].reshape(self.points, -1).T, strict=True)
        return [column for name, column in columns if name == "score"]

    def _places(self, outputs: list[Array]) -> list[tuple[float, float, float]]:
        if self.kind == "coordinates":
            rows = [dict(zip(self.fields, row, strict=True)) for row in outputs[0].reshape(self.points, -1)]
            return [(row["x"], row["y"], row.get("score", 1.0)) for row in rows]
        if self.kind == "bins":
            across, down = (outputs[index].reshape(self.points, -1) for index in (self.x_output, 1 - self.x_output))
            return [(_peak(x), _peak(y), min(x.max(), y.max())) for x, y in zip(across, down, strict=True)]
        flat = outputs[0].reshape(-1, self.points).T if self.channels_last else outputs[0]
        maps = flat.reshape(self.points, *self.cells[::-1])
        rows_and_columns = (np.unravel_index(plane.argmax(), plane.shape) for plane in maps)
        return [
            (_peak(plane[y]), _peak(plane[:, x]), plane[y, x])
            for plane, (y, x) in zip(maps, rows_and_columns, strict=True)
        ]


def _peak(scores: Array) -> float:
    """The place of the first largest score, moved to the top of the parabola through it and its neighbours."""
    best = int(scores.argmax())
    if not 0 < best < len(scores) - 1:
        return best
    before, top, after = scores[best - 1 : best + 2].tolist()
    bend = 2 * top - before - after
    return best + ((after - before) / (2 * bend) if 0 < bend < math.inf else 0)


def layout_of(model: Model) -> PointLayout:
    """Raises a NetkilnError where the outputs do not fit, or nothing says how their coordinates are coded."""
    coding, size, logits = model.card.pose or PoseCoding(), image_size_of(model), model.card.scores == "logits"
    shapes = list(model.output_shapes.values())

    def grid(kind: Literal["heatmaps", "bins"], points: int, cells: tuple[int, int], **rest: Any) -> PointLayout | None:
        across, down = size[0] / cells[0], size[1] / cells[1]
        offset = coding.offset if coding.offset is not None else 0.5 if kind == "heatmaps" else 0.0
        layout = PointLayout(kind, points, size, (across, down), offset, logits, cells=cells)
        is_even = math.isclose(across, down, rel_tol=_STRIDE_SLACK) and min(cells) > 1
        return replace(layout, **rest) if is_even else None

    first = shapes[0]
    if len(shapes) == 2 and len(first) == 3 and first[:2] == shapes[1][:2] and first[0] == 1:
        lengths = first[2], shapes[1][2]
        fits = [grid("bins", first[1], lengths), grid("bins", first[1], lengths[::-1], x_output=1)]
    elif len(shapes) > 1:
        raise WrongTaskError(f"{model.name} has {len(shapes)} outputs, and does not say which holds its keypoints")
    elif not coding.fields and len(first) == 4 and first[0] == 1 and not is_table(first):
        _, a, b, c = first
        fits = [grid("heatmaps", a, (c, b)), grid("heatmaps", c, (b, a), channels_last=True)]
    else:
        return _coordinates(model, coding, size)
    found = [layout for layout in fits if layout]
    if not found:
        raise misfit(model, model.graph.outputs[0], "a heat map for each keypoint")
    # 68 points on 64x64 cells fit both ways, but only one has square cells.
    labels = len(model.card.labels)
    return min(found, key=lambda layout: (layout.points != labels, max(layout.unit) / min(layout.unit)))


def is_table(shape: Sequence[int]) -> bool:
    """Whether an output is a row of two or three numbers for each of several points."""
    return len(shape) > 1 and shape[-1] in (2, 3) and math.prod(shape) == shape[-2] * shape[-1] > shape[-1]


def _coordinates(model: Model, coding: PoseCoding, size: tuple[int, int]) -> PointLayout:
    if not coding.fields or coding.units is None:
        raise ModelError(
            f"{model.name} does not show how its keypoints are coded",
            f"Give a Card ({Keyword('card')}) with, for example, pose: {{fields: [x, y, score], units: fractions}}",
            "The fields are x, y, score and other, in their order. The units are fractions or pixels of the input.",
        )
    points, spare = divmod(math.prod(next(iter(model.output_shapes.values()))), len(coding.fields))
    if spare:
        raise misfit(model, model.graph.outputs[0], f"rows of {', '.join(coding.fields)}")
    unit = size if coding.units == "fractions" else (1, 1)
    logits = model.card.scores == "logits" and "score" in coding.fields
    return PointLayout("coordinates", points, size, unit, coding.offset or 0.0, logits, coding.fields)
