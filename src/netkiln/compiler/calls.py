"""Calls of the kernels that walk tensors of any shape and strides: kernels/loops.h."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from netkiln.compiler import structs
from netkiln.compiler.plan import ByRows, Call, Rows
from netkiln.compiler.structs import IDENTITY, Function, Loop, Loops, Operation
from netkiln.compiler.tensor import ALIGNMENT, Tensor, constant, temporary, with_item
from netkiln.model.graph import Array
from netkiln.model.windows import Window

_MAX_LOOPS = 7
# Pieces are a multiple of every target's vector of bytes. A strided one is short enough to keep its cache lines until
# the next row uses them.
_PIECE, _STRIDED_PIECE, SHORT_PIECE = 4096, 128, 64


class CannotLower(Exception):
    """A layer is valid, but the kernels cannot compute it. The message completes "Operator (names): ..."."""


def merged_loops(shape: Sequence[int], walkers: Sequence[Sequence[int]]) -> list[Loop]:
    """Innermost first in the first walker's memory. Axes that follow on are one loop."""
    axes = [Loop(size, tuple(strides[axis] for strides in walkers)) for axis, size in enumerate(shape) if size > 1]
    loops: list[Loop] = []
    for axis in sorted(axes, key=lambda axis: abs(axis.stride[0])):
        if loops and axis.stride == tuple(stride * loops[-1].size for stride in loops[-1].stride):
            loops[-1] = Loop(loops[-1].size * axis.size, loops[-1].stride)
        else:
            loops.append(axis)
    return loops


def around(run: Loop, outer: Sequence[Loop], piece: int | None = None) -> Loops:
    if len(outer) > _MAX_LOOPS:
        raise CannotLower(f"it has more than {_MAX_LOOPS + 1} independent axes")
    piece = piece or (_PIECE if set(run.stride) <= {0, 1} else _STRIDED_PIECE)
    return Loops(run, max(1, run.size // piece), piece, math.prod(loop.size for loop in outer), len(outer), (*outer,))


def loops_over(
    shape: Sequence[int], walkers: Sequence[Sequence[int]], *, not_along: int | None = None, piece: int | None = None
) -> Loops:
    """For walkers with these strides. The run never follows an axis along which walker `not_along` moves."""
    loops = merged_loops(shape, walkers)
    allowed = [index for index, loop in enumerate(loops) if not_along is None or loop.stride[not_along] == 0]
    # A run of two or three elements would spend its time on the loops around it.
    best = next((index for index in allowed if loops[index].size >= 4), allowed[0] if allowed else None)
    return around(Loop(1, (0,) * len(walkers)) if best is None else loops.pop(best), loops, piece)


def walking(tensors: Sequence[Tensor], call_of: Callable[[Loops], Call], *, in_place: bool = False) -> Call:
    """A call that walks its first operands, `tensors`. Over a single image, it can be a link of a chain."""
    shape, walkers = tensors[0].shape, [tensor.strides for tensor in tensors]
    whole = loops_over(shape, walkers)
    # The last vector of a run that is no whole number of them is moved back, and would read its own results.
    call = replace(call_of(whole), in_place=in_place and whole.run.size % ALIGNMENT == 0)
    # Reshaping and shuffling split the channels' axis, so rows are found from the end.
    axis = len(shape) - 2
    if len(shape) < 4 or shape[0] != 1 or shape[axis] == 1:
        return call

    def in_rows(_: int) -> Call:
        row, down = loops_over(with_item(shape, axis, 1), walkers), Loop(shape[axis], tuple(w[axis] for w in walkers))
        return call_of(replace(around(row.run, [*row.outer, down], row.run.size), per_row=row.rows))

    rows = tuple(Rows(shape[axis], tensor.strides[axis] * tensor.dtype.itemsize) for tensor in tensors)
    return replace(call, by_rows=ByRows(rows, in_rows))


def image_of(tensor: Tensor) -> structs.Image:
    """From a tensor of channels, rows and columns."""
    (channels, height, width), (channel, row, pixel) = tensor.shape, tensor.strides
    return structs.Image(tensor.dtype, height, width, channels, row, pixel, 1 if channels == 1 else channel)


def geometry(out: Tensor, source: Tensor, window: Window) -> tuple[structs.Image, structs.Image, structs.Window]:
    """The fields that every kernel with a sliding window starts with."""
    axes = *window.kernel, *window.strides, *window.dilations, *window.pads_begin
    return image_of(source), image_of(out), structs.Window(*axes)


def rows_of(image: Tensor, window: Window | None = None) -> Rows:
    """How an image is gone through: row for row, or by a window."""
    rows = Rows(image.shape[1], image.strides[1] * image.dtype.itemsize)
    if window is None:
        return rows
    reach = (window.kernel[0] - 1) * window.dilations[0] + 1
    return replace(rows, stride=window.strides[0], pad=window.pads_begin[0], reach=reach)


def row_by_row(call: Call, rows: tuple[Rows | None, ...]) -> Call:
    """Lets a call whose unit of work is a row be a link of a chain."""
    assert isinstance(call.layer, structs.Sliding)
    linked = replace(call, layer=replace(call.layer, per_row=1))
    return replace(call, by_rows=ByRows(rows, lambda _: linked))


def transposition(out: Tensor, source: Tensor, *grid: Tensor) -> Call | None:
    """A copy of floats between different orders, if it is one. Bytes come with their zero points and scales."""
    loops = merged_loops(out.shape, [tensor.broadcast(out.shape).strides for tensor in (out, source, *grid[:1])])
    across = next((loop for loop in loops[1:] if loop.stride[1] == 1), None)
    if across is None or loops[0].stride[0] != 1 or loops[0].stride[1] in (0, 1) or max(loops[0].size, across.size) < 8:
        return None
    others = around(loops[0], [loop for loop in loops[1:] if loop is not across], SHORT_PIECE)
    return Call(structs.Transpose(out.dtype, source.dtype, others, across), (out, source, *grid), out.size / 3)


def copy(out: Tensor, source: Tensor, zero: int = 0) -> Call:
    """Broadcasts, and converts the type. Integers that change their type lose `zero`."""
    if all("float" in tensor.dtype.name for tensor in (out, source)):
        if call := transposition(out, source):
            return call
        if out.dtype != source.dtype:
            return elementwise(out, "first", [source])
    tensors, types = (out, source.broadcast(out.shape)), (out.dtype, source.dtype)
    is_plain = all(loop.stride == (1, 1) for loop in merged_loops(out.shape, [t.strides for t in tensors])[:1])
    cycles = out.size * (out.dtype.itemsize / 16 if is_plain else 1)
    return walking(tensors, lambda loops: Call(structs.Copy(*types, loops, zero=zero), (out, source), cycles))


def fill(out: Tensor, value: Any) -> Call:
    return copy(out, constant(np.array(value, out.dtype).reshape(())))


def along_axis(out: Tensor, source: Tensor, axis: int, indices: Array) -> tuple[Loops, Tensor]:
    """Loops whose third walker counts positions along the axis, and the source's offsets for these indices."""
    walkers = [out.strides, with_item(source.strides, axis, 0), with_item((0,) * out.rank, axis, 1)]
    return loops_over(out.shape, walkers, not_along=2), constant((indices * source.strides[axis]).astype(np.int32))


def gather(out: Tensor, source: Tensor, axis: int, indices: Array) -> Call:
    """out[..., j, ...] = source[..., indices[j], ...]"""
    loops, offsets = along_axis(out, source, axis, indices)
    return Call(structs.Copy(out.dtype, source.dtype, loops, gathers=True), (out, source, offsets), out.size / 2)


def elementwise(out: Tensor, operation: Operation, inputs: Sequence[Tensor], function: Function = IDENTITY) -> Call:
    tensors = (out, *(tensor.broadcast(out.shape) for tensor in inputs))
    first, *others = (tensor.dtype for tensor in inputs)
    variant = " ".join(word for word in (operation, function.kind) if word not in ("first", "identity"))
    cycles = out.size / (3 if function.kind == "identity" else 1)

    def call(loops: Loops) -> Call:
        layer = structs.Elementwise(out.dtype, first, loops, operation, function, *others)
        return Call(layer, tensors, cycles, variant=variant)

    return walking(tensors, call, in_place=True)


def exact(out: Tensor, operation: Operation, inputs: Sequence[Tensor]) -> Call:
    """`elementwise`, on integers."""
    tensors = (out, *(tensor.broadcast(out.shape) for tensor in inputs))
    first, *others = (tensor.dtype for tensor in inputs)
    loops = loops_over(out.shape, [tensor.strides for tensor in tensors])
    return Call(structs.Exact(out.dtype, first, loops, operation, *others), tensors, out.size * 2, variant=operation)


def accumulate(
    out: Tensor,
    operation: Operation,
    updates: Tensor,
    indices: Tensor | None = None,
    coordinates: structs.Coordinates | None = None,
) -> Call:
    """out = operation(updates, out), one element after another in row-major order. `indices` move each within `out`."""
    counter = temporary(out.shape, out.dtype).strides
    walkers = [counter, *(tensor.strides for tensor in (out, updates, indices) if tensor)]
    run, *outer = [Loop(loop.size, loop.stride[1:]) for loop in merged_loops(out.shape, walkers)] or [Loop(1, (0,))]
    layer = structs.Scatter(out.dtype, updates.dtype, around(run, outer, run.size), coordinates, operation)
    return Call(layer, (out, updates, indices), 0, variant="" if operation == "first" else operation)


def reduced_loops(out: Tensor, source: Tensor) -> Loops:
    """Over the axes of the source where `out` has size 1, in one piece."""
    sizes = [size if kept == 1 else 1 for size, kept in zip(source.shape, out.shape, strict=True)]
    return loops_over(sizes, [source.strides], piece=source.size + 1)


def reduce(
    out: Tensor,
    source: Tensor,
    operation: Operation,
    *,
    mean: bool = False,
    before: Function = IDENTITY,
    after: Function = IDENTITY,
) -> Call:
    reduced = reduced_loops(out, source)
    along = reduced.run.stride == (1,) and reduced.run.size >= 8
    # Where lanes lie along the reduced run, a third walker that moves on every axis keeps the kept run at one element.
    walkers = [out.strides, source.strides, out.strides]
    kept = loops_over(out.shape, walkers, not_along=2 if along else None, piece=SHORT_PIECE)
    initial = {"add": 0.0, "mul": 1.0, "maximum": -math.inf, "minimum": math.inf}[operation]
    factor = 1 / (source.size // out.size) if mean else 1.0
    layer = structs.Reduce(out.dtype, source.dtype, kept, operation, before, after, initial, factor, reduced, along)
    return Call(layer, (out, source), source.size / 3, variant="mean" if mean else operation)
