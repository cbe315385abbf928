"""Reductions, and the index of the largest or smallest element."""

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx_ir as ir

from netkiln.compiler import calls, structs
from netkiln.compiler.lower import exact
from netkiln.compiler.lower.context import Context, compares_bytes, constant_input
from netkiln.compiler.plan import Call
from netkiln.compiler.structs import IDENTITY, Function, Operation
from netkiln.compiler.tensor import Tensor, row_major, temporary
from netkiln.model.graph import attribute, shape_of
from netkiln.ops import operator_of

# The operation, and further arguments of `calls.reduce`.
REDUCTIONS: dict[str, tuple[Operation, dict[str, Any]]] = {
    "GlobalAveragePool": ("add", {"mean": True}),
    "GlobalMaxPool": ("maximum", {}),
    "ReduceL1": ("add", {"before": Function("abs")}),
    "ReduceL2": ("add", {"before": Function("square"), "after": Function("sqrt")}),
    "ReduceLogSum": ("add", {"after": Function("log")}),
    "ReduceLogSumExp": ("add", {"before": Function("exp"), "after": Function("log")}),
    "ReduceMax": ("maximum", {}),
    "ReduceMean": ("add", {"mean": True}),
    "ReduceMin": ("minimum", {}),
    "ReduceProd": ("mul", {}),
    "ReduceSum": ("add", {}),
    "ReduceSumSquare": ("add", {"before": Function("square")}),
}


def _kept_shape(source: Tensor, axes: Collection[int]) -> list[int]:
    return [1 if axis in axes else size for axis, size in enumerate(source.shape)]


def reduced(context: Context, source: Tensor, axes: Collection[int], operation: Operation, **options: Any) -> Tensor:
    """A new float32 tensor of the same rank."""
    out = temporary(_kept_shape(source, axes), np.float32, source.order)
    context.emit(calls.reduce(out, source, operation, **options))
    return out


def below_maximum(context: Context, source: Tensor, axes: Collection[int], function: Function) -> tuple[Tensor, Tensor]:
    """The maximum along the axes, and function(source - maximum): the start of every formula that sums exponentials."""
    largest, rest = reduced(context, source, axes, "maximum"), temporary(source.shape, np.float32, source.order)
    context.emit(calls.elementwise(rest, "sub", [source, largest], function))
    return largest, rest


def result_with_kept_axes(
    context: Context, value: ir.Value, source: Tensor, axes: Collection[int]
) -> tuple[Tensor, Tensor]:
    """Memory for a reduction's value, and a view of it with the source's rank."""
    rank = len(shape_of(value))
    out = context.result(value, source.order if rank == source.rank else row_major(rank), strict=False)
    return out, out.reshape(*_kept_shape(source, axes))


def reduction(context: Context, node: ir.Node) -> None:
    operation, options = REDUCTIONS[node.op_type]
    constant_input(node, 1, "axes")
    source, axes = context.tensor(node.inputs[0]), operator_of(node).axes(node)
    out, view = result_with_kept_axes(context, node.outputs[0], source, axes)
    if source.dtype.kind != "f" and not compares_bytes(node, operation):
        exact.reduction(context, node, operation, view)
    elif node.op_type == "ReduceLogSumExp":
        largest, rest = below_maximum(context, source, axes, IDENTITY)
        context.emit(calls.elementwise(view, "add", [reduced(context, rest, axes, operation, **options), largest]))
    else:
        context.emit(calls.reduce(view, source, operation, **options))
    context.bind(node.outputs[0], out)


def argmax(context: Context, node: ir.Node) -> None:
    source = context.tensor(node.inputs[0])
    axis = attribute(node, "axis", 0) % source.rank
    out, view = result_with_kept_axes(context, node.outputs[0], source, [axis])
    last_wins, along = bool(attribute(node, "select_last_index")), (source.shape[axis], source.strides[axis])
    loops = calls.loops_over(view.shape, [view.strides, source.strides])
    layer = structs.Argmax(view.dtype, source.dtype, loops, node.op_type == "ArgMin", last_wins, *along)
    context.emit(Call(layer, (view, source), source.size * 2))
    context.bind(node.outputs[0], out)
