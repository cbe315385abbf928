"""The integer operators of `model.integer`."""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from netkiln.compiler import calls, structs
from netkiln.compiler.calls import loops_over, walking
from netkiln.compiler.convolution import Epilogue
from netkiln.compiler.lower.context import Context, constant_input
from netkiln.compiler.lower.convolutions import gather_epilogue, lower_convolution, lower_matmul
from netkiln.compiler.lower.elementwise import leading_order
from netkiln.compiler.lower.movement import axis_by_axis
from netkiln.compiler.lower.pooling import lower_average
from netkiln.compiler.lower.reductions import result_with_kept_axes
from netkiln.compiler.plan import Call, Operands
from netkiln.compiler.rescaling import Rescaling
from netkiln.compiler.tensor import Tensor, constant, with_item
from netkiln.model.graph import Array, attribute, constant_of, shape_of
from netkiln.model.integer import TERM_BITS
from netkiln.model.resize import RESIZE_BITS, fixed_weights, resize_taps
from netkiln.ops.axes import reduced
from netkiln.ops.weights import channel_axis, to_rows

_ENTRIES = 256
# The widest vector of bytes.
_VECTOR = 64
_ONE = 2**16
# Steeper lines could overflow 32 bits.
_STEEPEST = 60 * _ONE


def _finish(node: ir.Node) -> tuple[int, int, int, bool]:
    return attribute(node, "y_zero"), attribute(node, "low"), attribute(node, "high"), "twice" in node.attributes


def _rescaling(node: ir.Node, largest: Array | int) -> Rescaling:
    shifts = np.atleast_1d(attribute(node, "shifts", attribute(node, "shift")))
    rows = [attribute(node, "multipliers", attribute(node, "multiplier", 1)), attribute(node, "negative_multipliers")]
    multipliers = np.array([np.broadcast_to(row, shifts.shape) for row in rows if row is not None])
    return Rescaling(multipliers, shifts, np.broadcast_to(largest, shifts.shape), *_finish(node))


def _epilogue(context: Context, node: ir.Node, weight_sizes: Array | int) -> tuple[Epilogue, ir.Value]:
    """And the value that it ends with. `weight_sizes` is the sum of each filter's weights without their signs."""
    value, zero = node.outputs[0], attribute(node, "x_zero")
    if (scales := attribute(node, "scales")) is not None:
        axis = channel_axis(node) % len(shape_of(value))
        epilogue, value = gather_epilogue(context, value, attribute(node, "offsets"), axis)
        return replace(epilogue, units=scales, input_zero=zero), value
    bias = constant_input(node, 2, "bias").astype(np.int64)
    rescaling = _rescaling(node, max(zero, 255 - zero) * weight_sizes + np.abs(bias))
    return Epilogue(bias, rescaling=rescaling, input_zero=zero, weights_zero=attribute(node, "weights_zero", 0)), value


def conv(context: Context, node: ir.Node) -> None:
    weights = constant_input(node, 1, "weights")
    sizes = np.abs(to_rows(node, weights.astype(np.int16))).sum(axis=1, dtype=np.int64)
    lower_convolution(context, node, weights, *_epilogue(context, node, sizes))


def matmul(context: Context, node: ir.Node) -> None:
    weights = constant_of(node.inputs[1])
    sizes = 255 * shape_of(node.inputs[0])[-1] if weights is None else np.abs(weights.astype(np.int64)).sum(axis=0)
    lower_matmul(context, node, weights, *_epilogue(context, node, sizes))


def _call(layer: structs.Layer, operands: Operands, cycles: float, variant: str = "") -> Call:
    return Call(layer, operands, cycles, variant=variant, arithmetic="integer")


def arithmetic(context: Context, node: ir.Node) -> None:
    order = leading_order(context, node)
    inputs = [context.tensor(value, order) for value in node.inputs]
    out = context.result(node.outputs[0], order)
    tensors = (out, *(tensor.broadcast(out.shape) for tensor in inputs))
    zeros, adds = (attribute(node, "a_zero"), attribute(node, "b_zero")), node.op_type == "IntegerAdd"
    weights = (attribute(node, "a_multiplier"), attribute(node, "b_multiplier")) if adds else ()
    largest, second = 255 * (sum(map(abs, weights)) if adds else 255), None
    if term := attribute(node, "b_rescale"):
        largest, (multiplier, shift) = 255 << TERM_BITS, np.array(term)[:, None]
        second = Rescaling(multiplier[None], shift, np.array([largest]), 0, -largest, largest, twice=True).uniform()
    rescaling = _rescaling(node, largest).uniform()

    def call(loops: structs.Loops) -> Call:
        operation: structs.Operation = "add" if adds else "mul"
        layer = structs.IntegerElementwise(
            out.dtype, out.dtype, loops, operation, rescaling, zeros, weights, 0.0, second
        )
        return _call(layer, tensors, out.size / 5, operation)

    context.emit(walking(tensors, call, in_place=True))
    context.bind(node.outputs[0], out)


def average_pool(context: Context, node: ir.Node) -> None:
    rescaling, multipliers, shifts = _rescaling(node, 255 * np.arange(len(attribute(node, "shifts")))).route()
    factors = constant(np.stack([multipliers[0], shifts], axis=1).astype(np.int32))
    lower_average(context, node, factors, rescaling=rescaling, zero=attribute(node, "x_zero"))


def _finished(node: ir.Node, layer: structs.IntegerSum, weight: int) -> structs.IntegerSum:
    """A sum that writes bytes ends one whose weights total `weight`."""
    if layer.out_type != np.uint8:
        return layer
    return replace(layer, bias=-attribute(node, "x_zero") * weight, rescaling=_rescaling(node, 255 * weight).uniform())


def reduce_sum(context: Context, node: ir.Node) -> None:
    source = context.tensor(node.inputs[0])
    out, view = result_with_kept_axes(context, node.outputs[0], source, reduced(node))
    loops = loops_over(view.shape, [view.strides, source.strides], piece=calls.SHORT_PIECE)
    layer = structs.IntegerSum(view.dtype, source.dtype, loops, reduced=calls.reduced_loops(view, source))
    context.emit(_call(_finished(node, layer, source.size // view.size), (view, source), source.size / 8))
    context.bind(node.outputs[0], out)


def resize(context: Context, node: ir.Node) -> None:
    value, axes = node.outputs[0], resize_taps(node)

    def call(out: Tensor, source: Tensor, axis: int, indices: Array) -> Call:
        loops, offsets = calls.along_axis(out, source, axis, indices)
        layer = structs.IntegerSum(out.dtype, source.dtype, loops, taps=indices.shape[1])
        operands = out, source, offsets, constant(fixed_weights(axes[axis].weights))
        return _call(_finished(node, layer, 2 ** (RESIZE_BITS * len(axes))), operands, out.size / 2)

    indices = {axis: taps.indices for axis, taps in axes.items()}
    context.bind(value, axis_by_axis(context, value, context.tensor(node.inputs[0]), indices, np.int32, call))


def softmax(context: Context, node: ir.Node) -> None:
    source, axis = context.tensor(node.inputs[0]), attribute(node, "axis")
    out = context.result(node.outputs[0], source.order, strict=False)
    loops = loops_over(with_item(out.shape, axis, 1), [out.strides, source.strides])
    along = source.shape[axis], out.strides[axis], source.strides[axis]
    multiplier, (zero, low, high, twice) = attribute(node, "multiplier"), _finish(node)
    layer = structs.IntegerSoftmax(out.dtype, source.dtype, loops, *along, multiplier, zero, low, high, twice)
    context.emit(_call(layer, (out, source, context.tensor(node.inputs[1])), 3 * out.size))
    context.bind(node.outputs[0], out)


def lookup(context: Context, node: ir.Node) -> None:
    source, tables = context.tensor(node.inputs[0]), constant_input(node, 1, "table")
    out = context.result(node.outputs[0], leading_order(context, node))
    context.emit(_by_lines(out, source, tables) or look_up(out, source, tables))
    context.bind(node.outputs[0], out)


def look_up(out: Tensor, source: Tensor, tables: Array) -> Call:
    """`tables` is one table, or one for each position along axis 1."""
    stored = constant(tables)
    strides = with_item((0,) * out.rank, 1, _ENTRIES) if tables.ndim == 2 else (0,) * out.rank
    cycles = out.size / (8 if tables.ndim == 1 and tables.dtype == np.uint8 else 1)
    walkers, types = [out, source, replace(stored, shape=out.shape, strides=strides)], (out.dtype, source.dtype)
    operands = out, source, stored
    return walking(walkers, lambda loops: _call(structs.Lookup(*types, loops), operands, cycles), in_place=True)


def _by_lines(out: Tensor, source: Tensor, tables: Array) -> Call | None:
    """A table for each channel is read a byte at a time, but straight lines are computed in vectors."""
    if tables.ndim != 2 or tables.dtype != np.uint8 or out.rank != 4:
        return None
    if out.strides[1] != 1 or source.strides[1] != 1:
        return None
    # A run is some dense rows of pixels, or else one pixel.
    channels, is_dense = out.shape[1], out.strides[3] == source.strides[3] == out.shape[1]
    period = math.lcm(channels, _VECTOR) if is_dense else channels
    if channels * out.shape[3] % period or (period % _VECTOR and period not in (4, 8, 16, 32)) or out.shape[3] == 1:
        return None
    low, high = int(tables.min()), int(tables.max())
    lines = []
    for table in tables:
        if (line := fit_line(table, low, high)) is None:
            return None
        lines.append(line)
    stored = constant(np.tile(np.array(lines, np.int32).T, max(period, 16) // channels))

    def call(loops: structs.Loops) -> Call:
        layer = structs.Lookup(out.dtype, source.dtype, loops, period, structs.Rescaling(low=low, high=high))
        return _call(layer, (out, source, stored), out.size / 8, "lines")

    return walking([out, source], call, in_place=True)


def fit_line(table: Array, low: int, high: int) -> tuple[int, int] | None:
    """A slope and an offset for which clip((x * slope + offset) >> 16, low, high) is the table, if there are any."""
    x, entries = np.arange(_ENTRIES), table.astype(np.int64)
    # Each entry bounds x * slope + offset, but a clipped one only from one side.
    least = np.where(entries > low, entries * _ONE, -(2**40))
    most = np.where(entries < high, (entries + 1) * _ONE - 1, 2**40)

    def room(slope: int) -> int:
        return int((most - x * slope).min() - (least - x * slope).max())

    # The room for an offset is concave in the slope.
    first, last = -_STEEPEST, _STEEPEST
    while first < last:
        middle = (first + last) // 2
        first, last = (middle + 1, last) if room(middle) < room(middle + 1) else (first, middle)
    offset = int(np.clip(0, (least - x * first).max(), (most - x * first).min()))
    return (first, offset) if room(first) >= 0 and abs(offset) + 255 * abs(first) < 2**31 else None
