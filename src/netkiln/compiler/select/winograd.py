"""Winograd convolution: kernels/winograd.h and integer_winograd.h."""

import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from netkiln.compiler.calls import describe_geometry
from netkiln.compiler.convolution import Convolution
from netkiln.compiler.plan import Banding, Call
from netkiln.compiler.select.arithmetic import describe, operand_rows
from netkiln.compiler.select.tiles import (
    CACHE_LINE,
    FIRST_LEVEL_CACHE,
    FLOATS,
    Candidate,
    Packer,
    Tile,
    in_steps,
    panels,
    prefetch_step,
    product_cycles,
    tiles,
)
from netkiln.compiler.targets import Dot, Target
from netkiln.compiler.tensor import Tensor, ceil_div, round_up
from netkiln.model.graph import Array

# By the number of points: the positive one of each pair, as the kernels have them.
_FLOAT_PAIRS = {4: (1.0,), 6: (0.625, 1.5), 8: (1.0, 2.0, 0.5)}
_INTEGER_PAIRS = {4: (1.0,), 6: (1.0, 2.0)}
# What clears the fractions of the integer weights' transform.
_SCALES = {1: 1, 4: 2, 6: 24}
# Cycles per vector and point to transform a tile's input or output, loads and stores included.
_INPUT_CYCLES, _OUTPUT_CYCLES = 3.6, 2.6
# As NK_QUAD.
_UNROLLED_STEPS = 4
# A window of more taps than the first may be cut into parts of at most the second.
_LONG_WINDOW, _LONGEST_PART = 5, 4


@dataclass(frozen=True)
class _Form:
    """Down and across: the points of a tile, the taps of the window, and those of each part of it."""

    points: tuple[int, ...]
    window: tuple[int, ...]
    part: tuple[int, ...]

    @property
    def outputs(self) -> tuple[int, ...]:
        return tuple(count - size + 1 for count, size in zip(self.points, self.part, strict=True))

    @property
    def parts(self) -> int:
        return math.prod(map(ceil_div, self.window, self.part))


@dataclass(frozen=True)
class _Layout:
    """How a convolution is cut up."""

    form: _Form
    dot: Dot
    tile: Tile
    groups_per_block: int
    weight_bytes: int
    cycles: float

    def __str__(self) -> str:
        (height, width), parts = self.form.outputs, self.form.parts
        return f"F({height}x{width}){f' in {parts} parts' * (parts > 1)} {self.tile}"


def candidates(convolution: Convolution, target: Target) -> Iterator[Candidate]:
    window, weights = convolution.window, convolution.weights
    undilated = all(dilation == 1 or size == 1 for dilation, size in zip(window.dilations, window.kernel, strict=True))
    is_plain = undilated and window.strides == (1, 1) and convolution.groups == 1 and convolution.source.is_adjacent(0)
    if not (is_plain and convolution.taps > 1 and isinstance(weights, np.ndarray)):
        return
    forms = _forms(window.kernel, _INTEGER_PAIRS if convolution.is_integer else _FLOAT_PAIRS)
    if not convolution.is_integer:
        # Transformed weights would not survive rounding to FP16.
        is_single = convolution.source.dtype == weights.dtype == np.float32
        yield from (found for form in forms if is_single for found in _candidates(convolution, target, FLOATS, form))
    elif target.lanes > 1 and convolution.depth % 2 == 0 and not convolution.has_nibbles:
        weight, total = _extremes(weights, convolution.epilogue.input_zero)
        for form in forms:
            growth = math.prod(
                np.abs(_integer_transform(*axis)).sum(axis=1).max() for axis in zip(form.points, form.part, strict=True)
            )
            if weight * growth < 2**15 and total < 2 ** (31 - _scaling(form.points)[1]):
                yield from _candidates(convolution, target, target.pairs, form)


def _forms(window: tuple[int, ...], counts: Collection[int]) -> Iterator[_Form]:
    """Every way to cover a window with these numbers of points."""

    def along(size: int) -> list[tuple[int, int]]:
        parts = [size, ceil_div(size, ceil_div(size, _LONGEST_PART))] if size > _LONG_WINDOW else [size]
        return [(1, 1)] if size == 1 else [(count, part) for part in parts for count in counts if count > part]

    for axes in itertools.product(*map(along, window)):
        points, part = zip(*axes, strict=True)
        yield _Form(points, window, part)


def _extremes(weights: Array, zero: int) -> tuple[int, int]:
    """The largest size of a weight, and of a sum without its bias."""
    above, below = (
        np.abs(part.sum(axis=(1, 2, 3), dtype=np.int64)) for part in (weights.clip(min=0), weights.clip(max=0))
    )
    sums = np.maximum((255 - zero) * above + zero * below, zero * above + (255 - zero) * below)
    return max(int(weights.max()), -int(weights.min())), int(sums.max())


def _scaling(points: tuple[int, ...]) -> tuple[int, int]:
    """Integer results come out as odd * 2**shift times the sums: (odd, shift)."""
    scale = math.prod(_SCALES[count] for count in points)
    shift = (scale & -scale).bit_length() - 1
    return scale >> shift, shift


def _candidates(convolution: Convolution, target: Target, dot: Dot, form: _Form) -> Iterator[Candidate]:
    for tile in tiles(target, dot, convolution.filters):
        layout = _lay_out(convolution, target, dot, form, tile, convolution.out.shape[1])
        yield Candidate(str(layout), layout.cycles, layout.weight_bytes, partial(_build, target, layout))


def _lay_out(convolution: Convolution, target: Target, dot: Dot, form: _Form, tile: Tile, rows: int) -> _Layout:
    """For tasks of this many output rows."""
    points, outputs = form.points, form.outputs
    _, height, width = convolution.out.shape
    count, tasks = ceil_div(rows, outputs[0]) * ceil_div(width, outputs[1]), ceil_div(height, rows)
    # `depth` counts a point's four-byte words, and `inputs` the vectors that hold them.
    area, filters, words = math.prod(points), convolution.filters, convolution.depth // dot.depth
    depth, inputs = form.parts * words, form.parts * ceil_div(words, target.lanes)
    weight_bytes = area * depth * round_up(filters, target.lanes) * 4

    # Small weights stay in cache beside a short block. Large ones are streamed once per block, so blocks are long
    # enough for the arithmetic to cover that.
    groups = ceil_div(count, tile.rows)
    group_bytes = area * tile.rows * (inputs + tile.vectors) * target.lanes * 4
    if weight_bytes <= target.cache_bytes // 2:
        wanted = max(
            1, (FIRST_LEVEL_CACHE if group_bytes < FIRST_LEVEL_CACHE else target.cache_bytes // 8) // group_bytes
        )
    else:
        least = 24 if weight_bytes <= 4 * target.cache_bytes else 48
        wanted = max(ceil_div(least, tile.rows), target.cache_bytes // 2 // group_bytes)
    blocks = max(1, round(groups / wanted))

    # The cost of finishing a sum is counted once, not at each point.
    vectors = ceil_div(filters, target.lanes)
    products = area * product_cycles(tile, target, dot, count, depth, filters)
    products -= area * 1.5 * convolution.is_integer * groups * tile.rows * vectors
    per_tile = area * (_INPUT_CYCLES * inputs + _OUTPUT_CYCLES * vectors)
    per_tile *= 0.6 if 1 in points else 1
    per_tile += 40 + 2 * convolution.is_integer * math.prod(outputs) * vectors
    passes = 1 + (blocks * tasks - 1) * (weight_bytes > 4 * target.cache_bytes)
    products, streaming = tasks * products, weight_bytes / target.memory_bytes_per_cycle * passes
    cycles = max(products, streaming) + 0.3 * min(products, streaming) + tasks * groups * tile.rows * per_tile
    return _Layout(form, dot, tile, ceil_div(groups, blocks), weight_bytes, cycles)


def _transform(points: int, size: int, pairs: dict[int, tuple[float, ...]]) -> Array:
    """Evaluates a filter's polynomial at each point, divided by that point's Lagrange denominator."""
    if points == 1:
        return np.ones((1, 1))
    finite = [0.0, *(sign * point for point in pairs[points] for sign in (1, -1))]
    rows = [p ** np.arange(size) / math.prod(p - other for other in finite if other != p) for p in finite]
    return np.array([*rows, np.eye(size)[-1]])


def _integer_transform(points: int, size: int) -> Array:
    rows: Array = np.rint(_transform(points, size, _INTEGER_PAIRS) * _SCALES[points])
    rows[-1] /= 2 if points == 6 else 1
    return rows


def _in_parts(filters: Array, form: _Form) -> Array:
    """The filters of one part, whose input channels are those of every part in turn. Each tap is in one part only."""
    for axis in (3, 2):
        size, part = form.window[axis - 2], form.part[axis - 2]
        pieces = np.split(filters, range(part, size, part), axis)
        if len(pieces) > 1:
            overlap = [(-size % part * (other == axis), 0) for other in range(4)]
            filters = np.concatenate([*pieces[:-1], np.pad(pieces[-1], overlap)], axis=1)
    return filters


def _packed(convolution: Convolution, array: Array, layout: _Layout, lanes: int) -> Array:
    along = _integer_transform if convolution.is_integer else partial(_transform, pairs=_FLOAT_PAIRS)
    transform, dtype = (
        np.kron(*map(along, layout.form.points, layout.form.part)),
        np.int16 if convolution.is_integer else np.float32,
    )
    array, packed = _in_parts(array, layout.form), []
    for panel in panels(array.reshape(*array.shape[:2], -1).transpose(0, 2, 1), layout.tile, lanes):
        transformed = (transform @ panel.reshape(len(panel), -1)).astype(dtype)
        packed.append(in_steps(transformed.reshape(-1, *panel.shape[1:]), layout.dot, lanes))
    return np.concatenate(packed)


def _build(target: Target, layout: _Layout, convolution: Convolution, packer: Packer) -> list[Call]:
    array, (_, height, _) = convolution.weights, convolution.out.shape
    assert isinstance(array, np.ndarray)
    key = layout.form, layout.tile.vectors
    weights = packer.pack(array, key, partial(_packed, convolution, array, layout, target.lanes))

    def in_rows(chunk: int) -> Call:
        fitting = (
            tile for tile in tiles(target, layout.dot, convolution.filters) if tile.vectors == layout.tile.vectors
        )
        layouts = (_lay_out(convolution, target, layout.dot, layout.form, tile, chunk) for tile in fitting)
        return _call(convolution, target, min(layouts, key=lambda option: option.cycles), weights, per_row=1)

    # The last tiles read every row that the input has, so a chain must have made them all.
    reads_all = convolution.reach(0, height) - convolution.window.pads_begin[0] >= convolution.source.shape[1]
    banding = Banding(operand_rows(convolution), in_rows, layout.form.outputs[0]) if reads_all else None
    return [replace(_call(convolution, target, layout, weights, per_row=0), banding=banding)]


def _call(convolution: Convolution, target: Target, layout: _Layout, weights: Tensor, per_row: int) -> Call:
    form, tile, lanes, line = layout.form, layout.tile, target.lanes, CACHE_LINE // 4
    constants, operands = describe(convolution, weights, lanes)
    area, rows = math.prod(form.points), layout.groups_per_block * tile.rows
    point_stride = (
        ceil_div(rows * form.parts * round_up(convolution.depth // layout.dot.depth, lanes), line) | 1
    ) * line
    tiling = describe_geometry(convolution.out, convolution.source, convolution.window) | {
        "points_h": form.points[0],
        "points_w": form.points[1],
        "part_h": form.part[0],
        "part_w": form.part[1],
        "tile": tile.describe(),
        "groups": layout.groups_per_block,
        "per_row": per_row,
        "point_stride": point_stride,
    }
    if weights.buffer.nbytes > target.cache_bytes // 2 and lanes > 1:
        tiling["prefetch"] = prefetch_step(tile.vectors * lanes * 4 * _UNROLLED_STEPS, layout.groups_per_block)
    if convolution.is_integer:
        odd, shift = _scaling(form.points)
        constants |= {"inverse": np.uint32(pow(odd, -1, 2**32)).astype(np.int32), "shift": shift}
    scratch = 4 * (area * point_stride + rows * tile.vectors * (area + 1) * lanes)
    kernel = "integer_winograd" if convolution.is_integer else "winograd"
    return Call(kernel, {"tiling": tiling, **constants}, operands, layout.cycles, scratch, str(layout))
