"""A detector's outputs at one input size, in the one form that the decoders in numpy, ONNX and C all read."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np

from netkiln.model.card import Activation, BoxCoding, Nms
from netkiln.model.graph import Array

Pair = tuple[float, float]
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
    """Some columns of a table in one of the outputs, in some `rows` or in all."""

    table: Table
    picked: range
    output: int = 0
    rows: range | None = None

    @property
    def cells(self) -> range:
        return range(self.table.cells) if self.rows is None else self.rows

    def narrowed(self, start: int, stop: int, step: int = 1) -> Self:
        return replace(self, picked=self.picked[start:stop:step])

    def read(self, outputs: Sequence[Array]) -> Array:
        """A view of cells x picked fields."""
        table, cells, picked = self.table, self.cells, self.picked
        stored = outputs[self.output].reshape(-1)[table.start : table.start + table.cells * table.fields]
        rows = stored.reshape(table.fields, -1).T if table.planar else stored.reshape(table.cells, -1)
        return rows[cells.start : cells.stop : cells.step, picked.start : picked.stop : picked.step]

    def steps(self, output_start: int) -> tuple[int, int, int]:
        """Where the first number lies, and the distances to the next cell and to the next picked field."""
        table, cells, picked = self.table, self.cells, self.picked
        cell_step, field_step = (1, table.cells) if table.planar else (table.fields, 1)
        first = output_start + table.start + cells.start * cell_step + picked.start * field_step
        return first, cells.step * cell_step, picked.step * field_step


@dataclass(frozen=True)
class Grid:
    """Candidate boxes that are coded alike: one anchor of one head, or rows that lie on no grid. In input pixels:

    centre = point + gain * offset_activation(xy), size = anchor * size_rule(size_scale * size_activation(wh)),
    score = objectness ** exponents[0] * class ** exponents[1] * (1 - mean uncertainty).

    Corners and keypoints are point + gain * xy too, and distances are taken from the point in units of the gain.
    """

    box: Fields
    classes: Fields
    objectness: Fields | None = None
    uncertainty: Fields | None = None
    # The score that belongs to no class. A softmax counts it in.
    background: Fields | None = None
    # The number of the class, where `classes` is that class's score alone.
    label: Fields | None = None
    keypoints: Fields | None = None
    angle: Fields | None = None
    # The weight of each prototype.
    mask: Fields | None = None

    # point = (cell + cell_offset) * stride, with `columns` cells in a row. With no columns, it is 0.
    columns: int = 0
    stride: Pair = (1, 1)
    cell_offset: float = 0
    # Or each candidate's own point, and a width and height that multiply its gains and its anchor.
    priors: tuple[tuple[float, ...], ...] = ()
    gain: Pair = (1, 1)
    keypoint_gain: Pair = (1, 1)
    anchor: Pair = (1, 1)

    box_rule: BoxCoding = "center"
    # With more than one, each of a box's four numbers is the mean bin under a softmax.
    bins: int = 1
    y_first: bool = False
    offset_activation: Activation = "none"
    size_activation: Activation = "none"
    size_scale: float = 1
    size_rule: Literal["plain", "exp", "square"] = "plain"

    # Whether objectness still needs a sigmoid.
    logits: bool = False
    # none: probabilities as they are. unbounded: as they are, and possibly above 1. tree: see `parents`.
    class_rule: Literal["none", "unbounded", "sigmoid", "softmax", "tree"] = "none"
    exponents: Pair = (1, 1)
    parents: tuple[int, ...] = ()

    @property
    def parts(self) -> dict[str, Fields]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Fields)}

    @cached_property
    def frames(self) -> Array:
        """For each candidate: its point, and what its gains and its anchor are multiplied by."""
        if self.priors:
            return np.array(self.priors, np.float32)
        frames = np.tile(np.array([0, 0, 1, 1], np.float32), (len(self.box.cells), 1))
        if self.columns:
            cells = np.stack(np.divmod(np.arange(len(frames)), self.columns)[::-1], 1)
            frames[:, :2] = (cells + self.cell_offset) * self.stride
        return frames


@dataclass(frozen=True)
class Prototypes:
    """The maps that every mask is a weighted sum of. They cover the input."""

    maps: Fields
    width: int
    height: int


@dataclass(frozen=True)
class BoxLayout:
    labels: tuple[str, ...]
    input_size: tuple[int, int]
    grids: tuple[Grid, ...]
    # As in the Card's Decoding.
    best_class_only: bool = False
    clip: bool = False
    nms: Nms = "iou"
    nms_beta: float | None = None
    first_class: int = 0
    across_classes: bool = False
    max_candidates: int | None = None
    max_class_candidates: int | None = None
    max_class_boxes: int | None = None
    keypoints: tuple[int, int] | None = None
    prototypes: Prototypes | None = None

    @property
    def trees(self) -> list[tuple[int, ...]]:
        return list(dict.fromkeys(grid.parents for grid in self.grids if grid.parents))

    @property
    def rotated(self) -> bool:
        return self.grids[0].angle is not None

    def all_fields(self) -> Iterator[Fields]:
        yield from (fields for grid in self.grids for fields in grid.parts.values())
        yield from [self.prototypes.maps] if self.prototypes else []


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
