"""Reductions, and the normalisations that are composed of them. What lies between their steps is always float32."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
import onnx_ir as ir

from netkiln.compiler import calls, structs
from netkiln.compiler.calls import CannotLower
from netkiln.compiler.lower import exact
from netkiln.compiler.lower.context import Context, compares_bytes, constant_input, require_floats
from netkiln.compiler.lower.elementwise import finish
from netkiln.compiler.lower.pooling import pool
from netkiln.compiler.plan import Call
from netkiln.compiler.structs import IDENTITY, Function, Operation
from netkiln.compiler.tensor import Tensor, channels_last, constant, row_major, temporary
from netkiln.model.graph import Array, attribute, input_of, shape_of
from netkiln.model.windows import Window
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


_SQUARE = Function("square")


def _source(context: Context, node: ir.Node) -> Tensor:
    require_floats(node.inputs[0])
    if any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
        raise CannotLower("only its first output is computed")
    return context.tensor(node.inputs[0])


def _along_channels(tensor: Tensor, rank: int) -> Tensor:
    return tensor.reshape(tensor.size, *[1] * (rank - 2))


def softmax(context: Context, node: ir.Node) -> None:
    source = _source(context, node)
    axes = [attribute(node, "axis", -1) % source.rank]
    if node.op_type == "Softmax":
        _, powers = below_maximum(context, source, axes, Function("exp"))
        finish(context, node, "mul", [powers, reduced(context, powers, axes, "add", after=Function("reciprocal"))])
    else:
        _, rest = below_maximum(context, source, axes, IDENTITY)
        total = reduced(context, rest, axes, "add", before=Function("exp"), after=Function("log"))
        finish(context, node, "sub", [rest, total])


def batch_norm_affine(node: ir.Node) -> tuple[Array, Array]:
    """The scale and shift of each channel."""
    gamma, beta, mean, variance = (constant_input(node, i, "parameters").astype(np.float64) for i in range(1, 5))
    with np.errstate(all="ignore"):  # Such weights are reported by name before anything is compiled.
        scales = gamma / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        return scales, beta - mean * scales


def batch_norm(context: Context, node: ir.Node) -> None:
    if attribute(node, "training_mode"):
        raise CannotLower("it is in training mode; export the model for inference")
    source = _source(context, node)
    rows = [_along_channels(constant(row.astype(np.float32)), source.rank) for row in batch_norm_affine(node)]
    finish(context, node, "multiply_add", [source, *rows])


def _standardised(context: Context, node: ir.Node, view: Tensor, out: Tensor, axes: Collection[int]) -> list[Tensor]:
    """Writes view - mean to `out`, and returns the mean and 1 / the standard deviation."""
    mean = reduced(context, view, axes, "add", mean=True)
    context.emit(calls.elementwise(out, "sub", [view, mean]))
    inverse_root = Function("power", -0.5, attribute(node, "epsilon", 1e-5))
    return [mean, reduced(context, out, axes, "add", mean=True, before=_SQUARE, after=inverse_root)]


def group_norm(context: Context, node: ir.Node) -> None:
    """GroupNormalization, and InstanceNormalization as its case of one channel per group."""
    source = _source(context, node)
    batch, channels, *sizes = source.shape
    groups, ones = attribute(node, "num_groups", channels), [1] * len(sizes)
    grouped = (batch, groups, channels // groups, *sizes)
    centred = temporary(source.shape, np.float32, source.order)
    _, inverse = _standardised(
        context, node, source.reshape(*grouped), centred.reshape(*grouped), range(2, len(grouped))
    )
    scales = temporary((*grouped[:3], *ones), np.float32)
    context.emit(
        calls.elementwise(scales, "mul", [inverse, context.tensor(node.inputs[1]).reshape(*grouped[1:3], *ones)])
    )
    shifts = _along_channels(context.tensor(node.inputs[2]), source.rank)
    finish(context, node, "multiply_add", [centred, scales.reshape(batch, channels, *ones), shifts])


def layer_norm_in_steps(context: Context, node: ir.Node) -> None:
    source = context.tensor(node.inputs[0])
    axes = range(attribute(node, "axis", -1) % source.rank, source.rank)
    centred, scaled = (temporary(source.shape, np.float32, source.order) for _ in range(2))
    statistics = _standardised(context, node, source, centred, axes)
    for value, tensor in zip(node.outputs[1:], statistics, strict=False):
        if value.name:
            context.bind(value, tensor)
    context.emit(calls.elementwise(scaled, "mul", [centred, statistics[1]]))
    parameters = [context.tensor(value) for value in (node.inputs[1], input_of(node, 2)) if value is not None]
    finish(context, node, "multiply_add" if len(parameters) == 2 else "mul", [scaled, *parameters])


def lp_norm(context: Context, node: ir.Node) -> None:
    source = _source(context, node)
    axes = [attribute(node, "axis", -1) % source.rank]
    before, after = (Function("abs"), IDENTITY) if attribute(node, "p", 2) == 1 else (_SQUARE, Function("sqrt"))
    norms = reduced(context, source, axes, "add", before=before, after=after)
    # A vector of zeros stays zero.
    divisors = temporary(norms.shape, np.float32, norms.order)
    context.emit(calls.elementwise(divisors, "where", [norms, norms, constant(np.ones((), np.float32))]))
    finish(context, node, "div", [source, divisors])


def lrn(context: Context, node: ir.Node) -> None:
    """The mean over neighbouring channels is a pooling along the channel axis."""
    source, size = _source(context, node), attribute(node, "size")
    batch, channels, pixels = *source.shape[:2], math.prod(source.shape[2:])
    squares, means = (temporary(source.shape, np.float32) for _ in range(2))
    context.emit(calls.elementwise(squares, "first", [source], _SQUARE))
    # To the pooling kernel, the pixels are the channels, and the channels are a column.
    rows = [tensor.reshape(batch, channels, pixels).transpose([2, 1, 0]) for tensor in (means, squares)]
    before, after = (size - 1) // 2, size // 2
    window = Window((size, 1), (1, 1), (1, 1), (before, 0), (after, 0))
    context.emit(pool(rows[0], rows[1], window, average=True, counted=(before, 0, after, 0)))
    factors = temporary(source.shape, np.float32, channels_last(source.rank))
    power = Function("power", -attribute(node, "beta", 0.75), attribute(node, "bias", 1.0))
    alpha = constant(np.array(attribute(node, "alpha", 1e-4), np.float32))
    context.emit(calls.elementwise(factors, "mul", [means, alpha], power))
    finish(context, node, "mul", [source, factors])
