"""Operators that read or write at computed indices, and those that make such indices."""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from netkiln.compiler import calls, structs
from netkiln.compiler.calls import CannotLower
from netkiln.compiler.lower import movement
from netkiln.compiler.lower.context import Context, constant_input
from netkiln.compiler.plan import Call
from netkiln.compiler.structs import Coordinates, Loop, Operation
from netkiln.compiler.tensor import Tensor, row_major, temporary, with_item
from netkiln.model.graph import attribute, constant_of, dtype_of, shape_of

_REDUCTIONS: dict[str, Operation] = {"none": "first", "add": "add", "mul": "mul", "max": "maximum", "min": "minimum"}
# As nk_coordinates and nk_entry have them.
_MOST_COORDINATES, _ENTRY_BYTES = 8, 16


def _data(context: Context, node: ir.Node) -> Tensor:
    """The first input in its own type, which is the output's. MaxPool keeps its indices in 32 bits."""
    data, dtype = context.tensor(node.inputs[0]), dtype_of(node.inputs[0])
    return data if data.dtype == dtype else context.dense_copy(data, data.order, dtype)


def _addressed(node: ir.Node, data: Tensor, indices: Tensor) -> tuple[Tensor, Tensor, Coordinates]:
    """Views of the data and the indices, shaped like what is read or written, and how indices move in the data."""
    if node.op_type.endswith("ND"):
        first, count, step = attribute(node, "batch_dims", 0), indices.shape[-1], indices.strides[-1]
        indices = indices.select(indices.rank - 1, 0)
        lead = 0
    else:
        first, count, step = attribute(node, "axis", 0) % data.rank, 1, 0
        lead = first
    chosen, rest = slice(first, first + count), slice(first + count, None)
    if count > _MOST_COORDINATES or (0 in data.shape[chosen] and indices.size):
        raise CannotLower(f"its indices must choose along at most {_MOST_COORDINATES} axes, none of them empty")
    coordinates = Coordinates(indices.dtype, count, step, data.shape[chosen], data.strides[chosen])
    if node.op_type.endswith("Elements"):
        return replace(data, shape=indices.shape, strides=with_item(data.strides, first, 0)), indices, coordinates
    # The axes of the indices stand in the place of the chosen ones. Those of a batch are the data's first axes too.
    shape = (*data.shape[:lead], *indices.shape, *data.shape[rest])
    data_strides = (*data.strides[:first], *(0,) * (lead + indices.rank - first), *data.strides[rest])
    index_strides = (*(0,) * lead, *indices.strides, *(0,) * len(data.shape[rest]))
    views = replace(data, shape=shape, strides=data_strides), replace(indices, shape=shape, strides=index_strides)
    return *views, coordinates


def gather(context: Context, node: ir.Node) -> None:
    if node.op_type == "Gather" and constant_of(node.inputs[1]) is not None:
        movement.gather(context, node)
        return
    data, indices, coordinates = _addressed(node, _data(context, node), context.tensor(node.inputs[1]))
    out = context.result(node.outputs[0], row_major(data.rank), strict=False)
    loops = calls.loops_over(out.shape, [out.strides, data.strides, indices.strides])
    context.emit(Call(structs.Gather(out.dtype, data.dtype, loops, coordinates), (out, data, indices), out.size * 2))
    context.bind(node.outputs[0], out)


def _accumulator(context: Context, value: ir.Value, source: Tensor) -> Tensor:
    """Memory in which to build a value up. Sums of halves are kept in float32."""
    dtype = np.float32 if source.dtype == np.float16 else source.dtype
    return context.result(value, source.order, strict=False, dtype=dtype)


def _deliver(context: Context, value: ir.Value, total: Tensor, dtype: np.dtype) -> None:
    out = total
    if total.dtype != dtype:
        out = temporary(total.shape, dtype, total.order)
        context.emit(calls.copy(out, total))
    context.bind(value, out)


def scatter(context: Context, node: ir.Node) -> None:
    data, (indices, updates) = _data(context, node), map(context.tensor, node.inputs[1:])
    out = _accumulator(context, node.outputs[0], data)
    places, indices, coordinates = _addressed(node, out, indices)
    operation = _REDUCTIONS[attribute(node, "reduction", "none")]
    context.emit(calls.copy(out, data), calls.accumulate(places, operation, updates, indices, coordinates))
    _deliver(context, node.outputs[0], out, data.dtype)


def cumulative_sum(context: Context, node: ir.Node) -> None:
    source = _data(context, node)
    axis, out = constant_input(node, 1, "axis").item() % source.rank, _accumulator(context, node.outputs[0], source)
    size, sums, shift = source.shape[axis], out, attribute(node, "exclusive", 0)
    if attribute(node, "reverse"):
        source, sums = (tensor.slice(axis, size - 1, size, -1) for tensor in (source, out))
    context.emit(
        calls.fill(sums.slice(axis, 0, shift), 0),
        calls.copy(sums.slice(axis, shift, size - shift), source.slice(axis, 0, size - shift)),
        calls.accumulate(sums.slice(axis, 1, size - 1), "add", sums.slice(axis, 0, size - 1)),
    )
    _deliver(context, node.outputs[0], out, source.dtype)


def top_k(context: Context, node: ir.Node) -> None:
    source, shape = _data(context, node), shape_of(node.outputs[0])
    axis = attribute(node, "axis", -1) % source.rank
    values, indices = (
        context.result(value, row_major(source.rank), strict=False) if value.name else temporary(shape, dtype)
        for value, dtype in zip(node.outputs, (source.dtype, np.int64), strict=True)
    )
    operands, k, size = (values, source, indices), shape[axis], source.shape[axis]
    rows = calls.merged_loops(with_item(shape, axis, 1), [tensor.strides for tensor in operands])
    loops, along = calls.around(Loop(1, (0,)), rows), tuple(tensor.strides[axis] for tensor in operands)
    layer = structs.TopK(source.dtype, source.dtype, loops, k, not attribute(node, "largest", 1), size, along)
    cycles = loops.rows * (3 * size + 10 * k * math.log2(k + 1) * (1 + math.log(size / k)))
    context.emit(Call(layer, operands, cycles, scratch_bytes=k * _ENTRY_BYTES))
    for value, tensor in zip(node.outputs, (values, indices), strict=True):
        if value.name:
            context.bind(value, tensor)
