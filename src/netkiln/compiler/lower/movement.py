"""Operators that move or resample elements. Most become views; the others become copies between views."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from netkiln.compiler import calls, structs
from netkiln.compiler.calls import CannotLower
from netkiln.compiler.lower import bilinear
from netkiln.compiler.lower.context import Context, constant_input, is_same_memory, require_floats
from netkiln.compiler.lower.roundings import ROUNDS
from netkiln.compiler.plan import Call
from netkiln.compiler.tensor import Order, Tensor, channels_last, constant, row_major, temporary, with_item
from netkiln.model.bfloat16 import BFLOAT16
from netkiln.model.graph import Array, attribute, shape_of
from netkiln.model.resize import Taps, resize_taps
from netkiln.ops.axes import padded, permutation

# From the output, the input, the axis and the indices along it.
_Pass = Callable[[Tensor, Tensor, int, Array], Call]


def _order_for(value: ir.Value, source: Tensor) -> Order:
    """Channels last for what a window will read, and else the order that the data already has."""
    windowed = any("Conv" in node.op_type or "Pool" in node.op_type for node in value.consumers())
    return channels_last(source.rank) if windowed else source.order


def reshape(context: Context, node: ir.Node) -> None:
    source, value = context.tensor(node.inputs[0]), node.outputs[0]
    shape = shape_of(value)
    out = source.reshaped(shape)
    if out is None:
        # A channel shuffle or a pixel shuffle ends in an image, and goes straight to channels last if it can.
        order = channels_last(len(shape))
        if len(shape) != 4 or not temporary(shape, source.dtype, order).reshaped(source.shape):
            order = row_major(len(shape))
        out = context.narrow_result(value, order, strict=False)
        if not out.reshaped(source.shape):
            out = temporary(shape, source.dtype, order)
        context.emit(calls.copy(out.reshape(*source.shape), source))
    context.bind(value, out)


def dropout(context: Context, node: ir.Node) -> None:
    if constant_input(node, 2, "training mode", False).any() and constant_input(node, 1, "ratio", 0.5).any():
        raise CannotLower("it is in training mode; export the model for inference")
    context.bind(node.outputs[0], context.tensor(node.inputs[0]))
    for mask in (value for value in node.outputs[1:] if value.name):
        out = context.result(mask, row_major(len(shape_of(mask))), strict=False)
        context.emit(calls.fill(out, True))
        context.bind(mask, out)


def transpose(context: Context, node: ir.Node) -> None:
    context.bind(node.outputs[0], context.tensor(node.inputs[0]).transpose(permutation(node)))


def expand(context: Context, node: ir.Node) -> None:
    context.bind(node.outputs[0], context.tensor(node.inputs[0]).broadcast(shape_of(node.outputs[0])))


def slice_(context: Context, node: ir.Node) -> None:
    view, shape = context.tensor(node.inputs[0]), shape_of(node.outputs[0])
    starts = constant_input(node, 1, "starts").tolist()
    axes = constant_input(node, 3, "axes", range(len(starts))).tolist()
    steps = constant_input(node, 4, "steps", [1] * len(starts)).tolist()
    for axis, start, step in zip((axis % view.rank for axis in axes), starts, steps, strict=True):
        size = view.shape[axis]
        start = min(max(start + size if start < 0 else start, 0), max(size - 1, 0))
        view = view.slice(axis, start, shape[axis], step if shape[axis] > 1 else 1)
    context.bind(node.outputs[0], view)


def split(context: Context, node: ir.Node) -> None:
    source, start = context.tensor(node.inputs[0]), 0
    axis = attribute(node, "axis", 0) % source.rank
    for value in node.outputs:
        context.bind(value, source.slice(axis, start, shape_of(value)[axis]))
        start += shape_of(value)[axis]


def concat(context: Context, node: ir.Node) -> None:
    value, start = node.outputs[0], 0
    parts = [context.tensor(part) for part in node.inputs]
    axis = attribute(node, "axis") % parts[0].rank
    out = context.result(value, _order_for(value, max(parts, key=lambda part: part.size)), strict=False)
    if parts[0].buffer is not out.buffer and (stack := _stacked(parts, axis)):
        context.emit(calls.copy(out.reshape(*stack.shape), stack))
        parts = []
    for part in parts:
        place = out.slice(axis, start, part.shape[axis])
        if not is_same_memory(place, part):
            context.emit(calls.copy(place, part))
        start += part.shape[axis]
    context.bind(value, out)


def _stacked(parts: list[Tensor], axis: int) -> Tensor | None:
    """Four interleaved views of one tensor, as YOLO's Focus layer joins them, as one view: one pass copies them all."""
    first = parts[0]
    if len(parts) != 4 or any(replace(part, offset=first.offset) != first for part in parts):
        return None
    inner, outer, both = (part.offset - first.offset for part in parts[1:])
    if both != inner + outer:
        return None
    shape = (*first.shape[:axis], 2, 2, *first.shape[axis:])
    return replace(first, shape=shape, strides=(*first.strides[:axis], outer, inner, *first.strides[axis:]))


def cast(context: Context, node: ir.Node) -> None:
    source = context.tensor(node.inputs[0])
    source = context.dense_copy(source, source.order, BFLOAT16) if ROUNDS in node.meta else source
    out = context.result(node.outputs[0], source.order, strict=False)
    context.emit(calls.copy(out, source))
    context.bind(node.outputs[0], out)


def axis_by_axis(
    context: Context, value: ir.Value, source: Tensor, taps: Mapping[int, Array], between: Any, call: _Pass
) -> Tensor:
    """Computes `value` by a pass along each of some axes, which reads these indices and writes the type `between`.

    Without that type the passes only gather, and can write in any order.
    """
    order = source.order if between else _order_for(value, source)
    # Working outwards leaves the longest runs to the last and largest pass.
    axes = [axis for axis in reversed(order) if axis in taps]
    for axis in axes:
        out = temporary(with_item(source.shape, axis, len(taps[axis])), between or source.dtype, order)
        out = context.result(value, order, strict=bool(between)) if axis == axes[-1] else out
        context.emit(call(out, source, axis, taps[axis]))
        source = out
    return source


def take(context: Context, value: ir.Value, source: Tensor, indices: dict[int, Array]) -> Tensor:
    return axis_by_axis(context, value, source, indices, None, calls.gather)


def gather(context: Context, node: ir.Node) -> None:
    source, indices, value = context.tensor(node.inputs[0]), constant_input(node, 1, "indices"), node.outputs[0]
    axis = attribute(node, "axis", 0) % source.rank
    size = source.shape[axis]
    if ((indices < -size) | (indices >= size)).any():
        raise CannotLower(f"an index lies outside the axis of size {size}")
    flat = indices.astype(np.int64).ravel() % max(size, 1)
    steps = set(np.diff(flat).tolist())
    if len(flat) and len(steps) <= 1:
        out = source.slice(axis, int(flat[0]), len(flat), steps.pop() if steps else 1)
    elif indices.ndim == 1:
        out = take(context, value, source, {axis: flat})
    else:
        out = temporary(with_item(source.shape, axis, len(flat)), source.dtype, source.order)
        context.emit(calls.gather(out, source, axis, flat))
    context.bind(value, out.reshape(*shape_of(value)))


def repeat(context: Context, value: ir.Value, source: Tensor, *, whole: bool) -> None:
    """Fills `value` by repeating each axis as a whole, or each of its elements."""
    out, view = context.result(value, _order_for(value, source), strict=False), source
    for axis in reversed(range(source.rank)):
        view = view.insert_axis(axis if whole else axis + 1, out.shape[axis] // max(source.shape[axis], 1))
    context.emit(calls.copy(out.reshape(*view.shape), view))
    context.bind(value, out)


def tile(context: Context, node: ir.Node) -> None:
    if all(size in (1, tiled) for size, tiled in zip(*map(shape_of, (node.inputs[0], node.outputs[0])), strict=True)):
        expand(context, node)
    else:
        repeat(context, node.outputs[0], context.tensor(node.inputs[0]), whole=True)


def pad(context: Context, node: ir.Node) -> None:
    source, value, mode = context.tensor(node.inputs[0]), node.outputs[0], attribute(node, "mode", "constant")
    for index, role in ((1, "pads"), (3, "axes")):
        constant_input(node, index, role)
    pads = {}
    for axis, (before, after) in padded(node).items():
        source = source.slice(axis, max(0, -before), source.shape[axis] + min(0, before) + min(0, after))
        if before > 0 or after > 0:
            pads[axis] = max(0, before), max(0, after)
    if min(source.shape, default=1) <= 0 and pads:
        raise CannotLower("it pads a tensor that has no elements")
    if mode != "constant":
        indices = {axis: np.pad(np.arange(source.shape[axis]), sides, mode) for axis, sides in pads.items()}
        context.bind(value, take(context, value, source, indices))
        return
    inside = out = context.result(value, _order_for(value, source), strict=False)
    filler = constant_input(node, 2, "value", 0)
    for axis, (before, after) in pads.items():
        context.emit(calls.fill(inside.slice(axis, 0, before), filler))
        context.emit(calls.fill(inside.slice(axis, before + source.shape[axis], after), filler))
        inside = inside.slice(axis, before, source.shape[axis])
    context.emit(calls.copy(inside, source))
    context.bind(value, out)


def rearrange_blocks(context: Context, node: ir.Node) -> None:
    """DepthToSpace and SpaceToDepth: one copy between two views of six axes."""
    source, side = context.tensor(node.inputs[0]), attribute(node, "blocksize")
    out = context.result(node.outputs[0], _order_for(node.outputs[0], source), strict=False)
    deep, wide = (source, out) if node.op_type == "DepthToSpace" else (out, source)
    (batch, _, height, width), channels = deep.shape, wide.shape[1]
    wide = wide.reshape(batch, channels, height, side, width, side)
    if attribute(node, "mode", "DCR") == "DCR":
        deep = deep.reshape(batch, side, side, channels, height, width).transpose([0, 3, 4, 1, 5, 2])
    else:
        deep = deep.reshape(batch, channels, side, side, height, width).transpose([0, 1, 4, 2, 5, 3])
    context.emit(calls.copy(wide, deep) if node.op_type == "DepthToSpace" else calls.copy(deep, wide))
    context.bind(node.outputs[0], out)


def resize(context: Context, node: ir.Node) -> None:
    for index, role in ((1, "region"), (2, "scales"), (3, "sizes")):
        constant_input(node, index, role)
    source, value, axes = context.tensor(node.inputs[0]), node.outputs[0], resize_taps(node)

    def interpolate(out: Tensor, source: Tensor, axis: int, indices: Array) -> Call:
        loops, offsets = calls.along_axis(out, source, axis, indices)
        layer = structs.Interpolate(out.dtype, source.dtype, loops, indices.shape[1])
        return Call(layer, (out, source, offsets, constant(axes[axis].weights.astype(np.float32))), out.size)

    if attribute(node, "mode", "nearest") != "nearest":
        require_floats(value)
        if bilinear.fits(source, axes):
            bilinear.lower(context, value, source, axes)
            return
        indices = {axis: taps.indices for axis, taps in axes.items()}
        out = axis_by_axis(context, value, source, indices, np.float32, interpolate)
    elif axes and all(_repeats(taps, source.shape[axis]) for axis, taps in axes.items()):
        repeat(context, value, source, whole=False)
        return
    else:
        out = take(context, value, source, {axis: taps.indices[:, 0] for axis, taps in axes.items()})
    for axis, taps in axes.items():
        for position in np.flatnonzero(taps.outside).tolist():
            context.emit(calls.fill(out.slice(axis, position, 1), attribute(node, "extrapolation_value", 0.0)))
    context.bind(value, out)


def _repeats(taps: Taps, size: int) -> bool:
    repeated = np.repeat(np.arange(size), len(taps.indices) // size)
    return np.array_equal(taps.indices[:, 0], repeated) and not taps.outside.any()
