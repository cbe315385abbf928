"""Every detector's outputs, described one way, so that Python, ONNX and C each need one decoder."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from netkiln.errors import ModelError
from netkiln.keywords import Keyword
from netkiln.model import Decoding, Head
from netkiln.model.graph import Array

# These give a box its best class alone and clip it to the photo. The Card must also say how their boxes are coded.
ULTRALYTICS = ("yolov5", "yolov8")
# Turns a box's fields from y first to x first.
SWAPPED_AXES = (1, 0, 3, 2)


@dataclass(frozen=True)
class Table:
    """`fields` numbers for each of `cells`, from `start` in a flattened output; `planar` if stored field by field."""

    start: int
    cells: int
    fields: int
    planar: bool


@dataclass(frozen=True)
class Fields:
    table: Table
    picked: range

    def read(self, flat: Array) -> Array:
        """A view of cells x picked fields."""
        table = self.table
        stored = flat[table.start : table.start + table.cells * table.fields]
        rows = stored.reshape(table.fields, -1).T if table.planar else stored.reshape(table.cells, -1)
        return rows[:, self.picked.start : self.picked.stop : self.picked.step]

    def steps(self, output_start: int) -> tuple[int, int, int]:
        """Where the first number lies, and the distances to the next cell and to the next picked field."""
        table = self.table
        cell_step, field_step = (1, table.cells) if table.planar else (table.fields, 1)
        return output_start + table.start + self.picked.start * field_step, cell_step, self.picked.step * field_step


@dataclass(frozen=True)
class Grid:
    """Candidate boxes that are coded alike: one anchor of one head, or rows that lie on no grid. In input pixels:

    centre = (point + scale_xy * (xy - 0.5) + 0.5) * stride, size = size_rule(wh) * anchor,
    score = objectness * class * (1 - mean uncertainty).
    """

    output: int
    box: Fields
    classes: Fields
    objectness: Fields | None = None
    uncertainty: Fields | None = None
    # Cells in a row. 0: the centres need no cell added, and are only multiplied by the stride.
    columns: int = 0
    stride: tuple[float, float] = (1, 1)
    anchor: tuple[float, float] = (1, 1)
    scale_xy: float = 1
    # Whether xy, objectness and uncertainty still need a sigmoid.
    logits: bool = False
    # corners: the four fields are the box's edges, to be multiplied by the stride.
    size_rule: Literal["plain", "exp", "square", "corners"] = "plain"
    # plain: probabilities as they are. unbounded: as they are, and possibly above 1. tree: see `parents`.
    class_rule: Literal["plain", "unbounded", "sigmoid", "softmax", "tree"] = "plain"
    parents: tuple[int, ...] = ()
    y_first: bool = False
    # The output that holds `classes`, where that is another one.
    class_output: int | None = None

    def output_of(self, part: str) -> int:
        return self.class_output if part == "classes" and self.class_output is not None else self.output

    @cached_property
    def points(self) -> Array | None:
        """Candidates x 2: the place, in strides, that each centre is measured from. None: it is given outright."""
        return np.stack(np.divmod(np.arange(self.box.table.cells), self.columns)[::-1], 1) if self.columns else None


@dataclass(frozen=True)
class BoxLayout:
    labels: tuple[str, ...]
    input_size: tuple[int, int]
    # Empty where the graph decodes for itself.
    grids: tuple[Grid, ...]
    best_class_only: bool
    # Whether boxes are clipped to the photo.
    clip: bool
    # For distance-IoU NMS.
    nms_beta: float | None
    # As in the Card's Decoding.
    first_class: int = 0
    across_classes: bool = False
    max_candidates: int | None = None
    max_class_candidates: int | None = None
    max_class_boxes: int | None = None

    @property
    def trees(self) -> list[tuple[int, ...]]:
        return list(dict.fromkeys(grid.parents for grid in self.grids if grid.parents))


def sibling_groups(parents: Sequence[int]) -> list[int]:
    """The first class of each run with one parent."""
    return [index for index, parent in enumerate(parents) if index == 0 or parent != parents[index - 1]]


def cell_count(size: tuple[int, int], strides: Sequence[int]) -> int:
    return sum(math.ceil(size[0] / stride) * math.ceil(size[1] / stride) for stride in strides)


def table_of(shape: Sequence[int], *, cells: int = 0, fields: int = 0) -> Table | None:
    """A tensor as a table with so many `cells` or `fields`, either way round. None where it is no such table."""
    sides = [side for side in shape if side != 1]
    if len(sides) > 2:
        return None
    rows, columns = [*sides, 1, 1][:2]
    tables = Table(0, rows, columns, planar=False), Table(0, columns, rows, planar=True)
    return next((table for table in tables if table.cells == cells or table.fields == fields), None)


def layout_of(
    origin: str, shapes: Mapping[str, tuple[int, ...]], decoding: Decoding, size: tuple[int, int], labels: Sequence[str]
) -> BoxLayout:
    """Raises ModelError where the outputs' `shapes` contradict the Decoding."""
    usual = decoding.layout in ULTRALYTICS
    return BoxLayout(
        tuple(labels),
        size,
        () if decoding.layout == "decoded" else _grids(origin, list(shapes.items()), decoding, size),
        best_class_only=usual if decoding.best_class_only is None else decoding.best_class_only,
        clip=usual if decoding.clip is None else decoding.clip,
        nms_beta=decoding.nms_beta if decoding.nms == "diou" else None,
        first_class=(decoding.first_class or 0) if decoding.layout == "separate" else 0,
        across_classes=bool(decoding.across_classes),
        max_candidates=decoding.max_candidates,
        max_class_candidates=decoding.max_class_candidates,
        max_class_boxes=decoding.max_class_boxes,
    )


def _grids(
    origin: str, outputs: list[tuple[str, tuple[int, ...]]], decoding: Decoding, size: tuple[int, int]
) -> tuple[Grid, ...]:
    def require(index: int, expected: tuple[int | None, ...], *, flat: bool = False) -> tuple[int, ...]:
        name, stored = outputs[index]
        shape = (1, math.prod(stored)) if flat else stored
        if len(shape) != len(expected) or any(
            want not in (None, got) for want, got in zip(expected, shape, strict=True)
        ):
            needed = "x".join(str(length or "N") for length in expected)
            raise ModelError(
                f"output {name} of {origin} is {'x'.join(map(str, stored))}, but its Card needs {needed}",
                f"The Card says {decoding.layout} with {decoding.classes} classes.",
                f"Correct it, or check {Keyword('outputs')}.",
            )
        return shape

    classes = decoding.classes
    if decoding.layout == "separate":
        return (_coded(_separate_grid(origin, [shape for _, shape in outputs], decoding), decoding, size),)
    if decoding.layout in ULTRALYTICS:
        fields, stored = classes + (5 if decoding.layout == "yolov5" else 4), outputs[0][1]
        # Either is also exported transposed.
        planar = stored[1:2] == (fields,) if decoding.layout == "yolov8" else stored[1:2] == (fields,) != stored[2:]
        shape = require(0, (1, fields, None) if planar else (1, None, fields))
        table = Table(0, shape[2 if planar else 1], fields, planar)
        grid = _plain_grid(0, table, 0, classes)
        if decoding.layout == "yolov8":
            grid = Grid(0, grid.box, Fields(table, range(4, fields)))
        return (_coded(grid, decoding, size),)
    if decoding.layout == "yolox":
        require(0, (1, cell_count(size, decoding.strides), 5 + classes))
        return tuple(_yolox_grids(decoding, size))

    if len(decoding.heads) != len(outputs):
        raise ModelError(f"{origin} has {len(outputs)} outputs, but its Card has {len(decoding.heads)} heads")
    grids: list[Grid] = []
    for index, head in enumerate(decoding.heads):
        if head.kind == "detection":
            require(index, (1, head.side**2 * (classes + 5 * head.boxes)), flat=True)
            grids += _detection_grids(index, head, classes, size)
            continue
        if not head.anchors:
            raise ModelError(f"head {index} in the Card of {origin} has no anchors")
        ordered = all(-1 <= parent < child for child, parent in enumerate(head.parents))
        if head.parents and not (ordered and len(head.parents) == classes):
            raise ModelError(f"the class tree of {origin} must list {classes} classes, each after its parent")
        fields = (9 if head.kind == "gaussian" else 5) + classes
        _, _, rows, columns = require(index, (1, len(head.anchors) * fields, None, None))
        table = Table(0, rows * columns, len(head.anchors) * fields, planar=True)
        stride = (size[0] / columns, size[1] / rows)
        for number, anchor in enumerate(head.anchors):
            grid = _plain_grid(index, table, number * fields, classes)
            grids.append(_darknet_grid(dataclasses.replace(grid, columns=columns, stride=stride, anchor=anchor), head))
    return tuple(grids)


def _coded(grid: Grid, decoding: Decoding, size: tuple[int, int]) -> Grid:
    """For boxes that the graph has already decoded."""
    unit = size if decoding.units == "fractions" else (1, 1)
    size_rule: Literal["plain", "corners"] = "corners" if decoding.boxes == "corners" else "plain"
    return dataclasses.replace(grid, stride=unit, anchor=unit, size_rule=size_rule, y_first=decoding.axes == "yx")


def _separate_grid(origin: str, shapes: list[tuple[int, ...]], decoding: Decoding) -> Grid:
    scored, first = decoding.classes - (decoding.first_class or 0), int(decoding.background == "first")
    columns = scored + bool(decoding.background)
    boxes = table_of(shapes[0], fields=4) if len(shapes) == 2 else None
    scores = boxes and table_of(shapes[1], cells=boxes.cells)
    if not boxes or not scores or scores.fields != columns or scored < 1:
        given = ", ".join("x".join(map(str, shape)) for shape in shapes)
        raise ModelError(
            f"the outputs of {origin} are {given}, but its Card needs Nx4 boxes and Nx{columns} scores",
            f"Correct it, or check {Keyword('outputs')}.",
        )
    if unknown := [name for name in ("boxes", "axes", "units") if getattr(decoding, name) is None]:
        choices = {"boxes": "corners (or center)", "axes": "xy (or yx)", "units": "pixels (or fractions)"}
        raise ModelError(
            f"{origin} does not show how its boxes are coded",
            f"Give a Card ({Keyword('card')}) whose `decoding` has layout: separate, classes: {decoding.classes}, "
            + ", ".join(f"{name}: {choices[name]}" for name in unknown),
        )
    return Grid(0, Fields(boxes, range(4)), Fields(scores, range(first, first + scored)), class_output=1)


def _plain_grid(output: int, table: Table, first: int, classes: int) -> Grid:
    """Fields in the order x, y, w, h, objectness, classes."""
    return Grid(
        output,
        box=Fields(table, range(first, first + 4)),
        objectness=Fields(table, range(first + 4, first + 5)),
        classes=Fields(table, range(first + 5, first + 5 + classes)),
    )


def _yolox_grids(decoding: Decoding, size: tuple[int, int]) -> Iterator[Grid]:
    start = 0
    for stride in decoding.strides:
        table = Table(start, cell_count(size, [stride]), 5 + decoding.classes, planar=False)
        start += table.cells * table.fields
        yield dataclasses.replace(
            _plain_grid(0, table, 0, decoding.classes),
            columns=math.ceil(size[0] / stride),
            stride=(stride, stride),
            anchor=(stride, stride),
            size_rule="exp",
        )


def _darknet_grid(grid: Grid, head: Head) -> Grid:
    width, height = grid.anchor
    grid = dataclasses.replace(grid, scale_xy=head.scale_xy)
    if head.kind == "yolo" and head.new_coords:
        return dataclasses.replace(grid, size_rule="square", anchor=(4 * width, 4 * height))
    grid = dataclasses.replace(grid, logits=True, size_rule="exp", class_rule="sigmoid")
    if head.kind == "region":
        return dataclasses.replace(
            grid,
            anchor=(width * grid.stride[0], height * grid.stride[1]),
            class_rule="tree" if head.parents else "softmax" if head.softmax else "unbounded",
            parents=head.parents,
        )
    if head.kind == "gaussian":
        table, first = grid.box.table, grid.box.picked.start
        return dataclasses.replace(
            grid,
            box=Fields(table, range(first, first + 8, 2)),
            uncertainty=Fields(table, range(first + 1, first + 8, 2)),
            objectness=Fields(table, range(first + 8, first + 9)),
            classes=Fields(table, range(first + 9, grid.classes.picked.stop + 4)),
        )
    return grid


def _detection_grids(output: int, head: Head, classes: int, size: tuple[int, int]) -> Iterator[Grid]:
    cells = head.side**2
    objectness = Table(cells * classes, cells, head.boxes, planar=False)
    boxes = Table(cells * (classes + head.boxes), cells, 4 * head.boxes, planar=False)
    for number in range(head.boxes):
        yield Grid(
            output,
            box=Fields(boxes, range(4 * number, 4 * number + 4)),
            objectness=Fields(objectness, range(number, number + 1)),
            classes=Fields(Table(0, cells, classes, planar=False), range(classes)),
            columns=head.side,
            stride=(size[0] / head.side, size[1] / head.side),
            anchor=size,
            size_rule="square" if head.sqrt else "plain",
            class_rule="unbounded",
        )
