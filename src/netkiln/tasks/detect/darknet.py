"""Darknet's heads as Grids. Each has its own rules, and its output's shape gives its stride."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from netkiln.errors import ModelError
from netkiln.keywords import Keyword
from netkiln.model import Decoding, Head
from netkiln.tasks.detect.grids import Fields, Grid, Pair, Table


def darknet_grids(
    origin: str, shapes: Mapping[str, tuple[int, ...]], decoding: Decoding, size: tuple[int, int]
) -> Iterator[Grid]:
    classes = decoding.classes
    if len(decoding.heads) != len(shapes):
        raise ModelError(f"{origin} has {len(shapes)} outputs, but its Card has {len(decoding.heads)} heads")
    for output, (head, (name, shape)) in enumerate(zip(decoding.heads, shapes.items(), strict=True)):
        if head.kind == "detection":
            if math.prod(shape) != (count := head.side**2 * (classes + 5 * head.boxes)):
                raise _misfit(origin, name, shape, f"1x{count}", classes)
            yield from _yolov1_grids(output, head, classes, size)
            continue
        if not head.anchors:
            raise ModelError(f"head {output} in the Card of {origin} has no anchors")
        ordered = all(-1 <= parent < child for child, parent in enumerate(head.parents))
        if head.parents and not (ordered and len(head.parents) == classes):
            raise ModelError(f"the class tree of {origin} must list {classes} classes, each after its parent")
        width = (9 if head.kind == "gaussian" else 5) + classes
        if len(shape) != 4 or shape[:2] != (1, len(head.anchors) * width):
            raise _misfit(origin, name, shape, f"1x{len(head.anchors) * width}xNxN", classes)
        _, channels, rows, columns = shape
        whole = Fields(Table(0, rows * columns, channels, planar=True), range(channels), output)
        for number, anchor in enumerate(head.anchors):
            fields = whole.narrowed(number * width, (number + 1) * width)
            yield _anchor_grid(fields, head, anchor, columns, (size[0] / columns, size[1] / rows))


def _misfit(origin: str, name: str, shape: tuple[int, ...], needed: str, classes: int) -> ModelError:
    return ModelError(
        f"output {name} of {origin} is {'x'.join(map(str, shape))}, but its Card needs {needed}",
        f"The Card says darknet with {classes} classes.",
        f"Correct it, or check {Keyword('outputs')}.",
    )


def _anchor_grid(fields: Fields, head: Head, anchor: Pair, columns: int, stride: Pair) -> Grid:
    # A Gaussian head follows each number of a box with its uncertainty.
    step = 2 if head.kind == "gaussian" else 1
    grid = Grid(
        box=fields.narrowed(0, 4 * step, step),
        uncertainty=fields.narrowed(1, 8, 2) if step == 2 else None,
        objectness=fields.narrowed(4 * step, 4 * step + 1),
        classes=fields.narrowed(4 * step + 1, len(fields.picked)),
        columns=columns,
        stride=stride,
        cell_offset=(1 - head.scale_xy) / 2,
        gain=(head.scale_xy * stride[0], head.scale_xy * stride[1]),
        anchor=anchor,
    )
    if head.kind == "yolo" and head.new_coords:
        return replace(grid, size_scale=2, size_rule="square")
    grid = replace(grid, logits=True, offset_activation="sigmoid", size_rule="exp", class_rule="sigmoid")
    if head.kind != "region":
        return grid
    return replace(
        grid,
        anchor=(anchor[0] * stride[0], anchor[1] * stride[1]),
        class_rule="tree" if head.parents else "softmax" if head.softmax else "unbounded",
        parents=head.parents,
    )


def _yolov1_grids(output: int, head: Head, classes: int, size: tuple[int, int]) -> Iterator[Grid]:
    cells, stride = head.side**2, (size[0] / head.side, size[1] / head.side)
    objectness = Table(cells * classes, cells, head.boxes, planar=False)
    boxes = Table(cells * (classes + head.boxes), cells, 4 * head.boxes, planar=False)
    for number in range(head.boxes):
        yield Grid(
            box=Fields(boxes, range(4 * number, 4 * number + 4), output),
            objectness=Fields(objectness, range(number, number + 1), output),
            classes=Fields(Table(0, cells, classes, planar=False), range(classes), output),
            columns=head.side,
            stride=stride,
            gain=stride,
            anchor=size,
            size_rule="square" if head.sqrt else "plain",
            class_rule="unbounded",
        )
