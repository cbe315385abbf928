"""Normalisations and softmax. Layer norm has a kernel; the others are reductions, with float32 between their steps."""

import math
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from netkiln.compiler import calls, structs
from netkiln.compiler.calls import CannotLower
from netkiln.compiler.lower.context import Context, constant_input, require_floats
from netkiln.compiler.lower.elementwise import finish, with_activation
from netkiln.compiler.lower.pooling import pool
from netkiln.compiler.lower.reductions import below_maximum, reduced
from netkiln.compiler.plan import Call
from netkiln.compiler.structs import IDENTITY, Function, Loop
from netkiln.compiler.tensor import Tensor, channels_last, constant, temporary
from netkiln.model.graph import Array, attribute, input_of, shape_of
from netkiln.model.windows import Window
from netkiln.passes.editor import is_used

# Layer norm's kernel sums a row in one go. Longer ones are summed in parts, which keeps rounding errors small.
LONGEST_ROW = 8192
# Its rows in a unit of work: a multiple of every target's lanes.
_PIECE = 16
# In `Node.meta`: this layer norm takes the mean as zero. The Model's opset has no such operator.
RMS = "rms"
_SQUARE = Function("square")


def _source(context: Context, node: ir.Node) -> Tensor:
    require_floats(node.inputs[0])
    if any(map(is_used, node.outputs[1:])):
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


def layer_norm(context: Context, node: ir.Node) -> None:
    require_floats(node.inputs[0])
    source = context.tensor(node.inputs[0])
    axis = attribute(node, "axis", -1) % source.rank
    shape, parameters = (*source.shape[:axis], math.prod(source.shape[axis:])), [*filter(None, node.inputs[1:])]
    order = (*(other for other in source.order if other < axis), *range(axis, source.rank))
    is_plain = all(math.prod(shape_of(p)) == math.prod(shape_of(p)[axis - source.rank :]) for p in parameters)
    if not is_plain or shape[-1] > LONGEST_ROW or any(value.name for value in node.outputs[1:]):
        _layer_norm_in_steps(context, node)
        return

    def as_rows(tensor: Tensor, *shape: int) -> Tensor | None:
        view = tensor.reshaped(shape)
        return view if view and view.is_adjacent(len(shape) - 1) else None

    def as_row(value: ir.Value) -> Tensor:
        whole = context.tensor(value).broadcast((1,) * axis + source.shape[axis:])
        return as_rows(whole, shape[-1]) or context.dense_copy(whole).reshape(shape[-1])

    rows = as_rows(source, *shape) or context.dense_copy(source, order).reshape(*shape)
    scale, *bias = map(as_row, parameters)
    value, function = with_activation(context, node)
    out = context.narrow_result(value, order)
    out = out if as_rows(out, *shape) else temporary(out.shape, out.dtype, order)
    results = out.reshape(*shape)
    run, *outer = calls.merged_loops(shape[:-1], [results.strides, rows.strides]) or [Loop(1, (0, 0))]
    layer = structs.Norm(
        out.dtype,
        rows.dtype,
        calls.around(run, outer, _PIECE),
        size=shape[-1],
        epsilon=attribute(node, "epsilon", 1e-5),
        centred=RMS not in node.meta,
        scale_type=scale.dtype,
        bias_type=bias[0].dtype if bias else None,
        has_bias=bool(bias),
        function=function,
    )
    context.emit(Call(layer, (results, rows, scale, *bias), out.size / 2))
    context.bind(value, out)


def _layer_norm_in_steps(context: Context, node: ir.Node) -> None:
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
