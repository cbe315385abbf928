"""Finds where each field of a Decoding lies. Exporters order outputs as they like, so each is known by its shape."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from netkiln.model import Decoding
from netkiln.model.card import Part
from netkiln.tasks.detect.grids import Fields, Prototypes, Table, table_of

Shape = tuple[int, ...]


class MisfitError(Exception):
    """Says what no output holds."""


@dataclass(frozen=True)
class Level:
    """The candidates of one stride. Those that lie on no grid are one row of cells."""

    rows: int
    columns: int
    anchors: int = 1

    @property
    def count(self) -> int:
        return self.rows * self.columns * self.anchors


def levels_of(decoding: Decoding, size: tuple[int, int]) -> list[Level]:
    """Empty where only the outputs tell how many candidates there are."""
    if decoding.grid is None:
        return [Level(1, len(decoding.priors))] if decoding.priors else []
    counts = [len(level) for level in decoding.anchors or ()] or [1] * len(decoding.strides)
    return [
        Level(math.ceil(size[1] / stride), math.ceil(size[0] / stride), count)
        for stride, count in zip(decoding.strides, counts, strict=True)
    ]


def widths_of(decoding: Decoding, prototypes: int) -> dict[Part, int]:
    """The fields that have other than one column."""
    return {
        "box": 4 * (decoding.bins or 1),
        "classes": decoding.classes - (decoding.first_class or 0) + bool(decoding.background),
        "keypoints": math.prod(decoding.keypoints or (0,)),
        "mask": prototypes,
    }


def find_fields(
    shapes: Sequence[Shape], decoding: Decoding, size: tuple[int, int]
) -> tuple[list[dict[Part, Fields]], Prototypes | None]:
    """The fields of each anchor of each level, in that order. Among outputs of one shape, the earlier is taken."""
    free, outputs = dict(enumerate(shapes)), decoding.outputs or ()
    prototypes = _take_prototypes(free, decoding, size) if ("prototypes",) in outputs else None
    widths, levels = widths_of(decoding, len(prototypes.maps.picked) if prototypes else 0), levels_of(decoding, size)
    found: list[dict[Part, Fields]] = []
    for parts in (parts for parts in outputs if parts != ("prototypes",)):
        width = sum(widths.get(part, 1) for part in parts)
        tables = (table_of(shape, fields=width) for shape in free.values())
        levels = levels or [Level(1, table.cells) for table in tables if table][:1]
        anchors = _take_joined(free, decoding, levels, width) or _take_apart(free, decoding, levels, width)
        if not anchors:
            raise MisfitError(f"{sum(level.count for level in levels) or 'N'}x{width} for {', '.join(parts)}")
        found = found or [{} for _ in anchors]
        for named, fields in zip(found, anchors, strict=True):
            start = 0
            for part in parts:
                named[part] = fields.narrowed(start, start := start + widths.get(part, 1))
    return found, prototypes


def _take_prototypes(free: dict[int, Shape], decoding: Decoding, size: tuple[int, int]) -> Prototypes:
    """The finest maps. Raw heads are maps too."""
    found = []
    for output, shape in free.items():
        for planar in (not decoding.channels_last, bool(decoding.channels_last)) if len(shape) == 4 else ():
            count, height, width = shape[1:] if planar else (shape[3], *shape[1:3])
            if shape[0] == 1 and width * size[1] == height * size[0]:
                maps = Fields(Table(0, width * height, count, planar), range(count), output)
                found.append(Prototypes(maps, width, height))
    if not found:
        raise MisfitError("prototypes, which are maps in the input's proportions")
    finest = max(found, key=lambda prototypes: prototypes.width)
    del free[finest.maps.output]
    return finest


def _take_joined(free: dict[int, Shape], decoding: Decoding, levels: list[Level], width: int) -> list[Fields]:
    """From one output with a row for each candidate of every level."""
    total = sum(level.count for level in levels)
    for output, shape in free.items():
        for planar in (bool(decoding.planar), not decoding.planar):
            if _is_like(shape, (width, total) if planar else (total, width)):
                del free[output]
                whole, start, found = Fields(Table(0, total, width, planar), range(width), output), 0, []
                for level in levels:
                    found += _anchors_in(whole, range(start, start := start + level.count), level, decoding.by_anchor)
                return found
    return []


def _take_apart(free: dict[int, Shape], decoding: Decoding, levels: list[Level], width: int) -> list[Fields]:
    """From an output for each level."""
    found = []
    for level in levels:
        readings = (anchors for item in free.items() for anchors in _readings(*item, decoding, level, width))
        if not (anchors := next(readings, None)):
            return []
        del free[anchors[0].output]
        found += anchors
    return found


def _readings(output: int, shape: Shape, decoding: Decoding, level: Level, width: int) -> Iterator[list[Fields]]:
    """Each way that an output may hold one level."""
    rows, columns, anchors, cells = level.rows, level.columns, level.anchors, level.rows * level.columns
    # With the anchors side by side.
    for planar in (not decoding.channels_last, bool(decoding.channels_last)):
        if _is_like(shape, (anchors * width, rows, columns) if planar else (rows, columns, anchors * width)):
            whole = Fields(Table(0, cells, anchors * width, planar), range(anchors * width), output)
            yield [whole.narrowed(number * width, (number + 1) * width) for number in range(anchors)]
    # With a row for each.
    for like, planar, by_anchor in (
        ((anchors, rows, columns, width), False, True),
        ((anchors, cells, width), False, True),
        ((rows, columns, anchors, width), False, False),
        ((level.count, width), False, decoding.by_anchor),
        ((width, level.count), True, decoding.by_anchor),
    ):
        if _is_like(shape, like):
            whole = Fields(Table(0, level.count, width, planar), range(width), output)
            yield _anchors_in(whole, range(level.count), level, by_anchor)


def _anchors_in(whole: Fields, rows: range, level: Level, by_anchor: bool | None) -> list[Fields]:
    cells = level.rows * level.columns
    return [
        replace(whole, rows=rows[number * cells :][:cells] if by_anchor else rows[number :: level.anchors])
        for number in range(level.anchors)
    ]


def _is_like(shape: Shape, other: Shape) -> bool:
    return [side for side in shape if side != 1] == [side for side in other if side != 1]
