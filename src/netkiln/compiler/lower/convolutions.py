"""Convolutions and matrix products, with the layers after them that can run while their sums are in registers."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from netkiln.compiler import calls
from netkiln.compiler.convolution import POINTWISE, Convolution, Epilogue
from netkiln.compiler.lower.context import Context, constant_input, images, planar_window, require_floats
from netkiln.compiler.lower.elementwise import function_of
from netkiln.compiler.lower.norms import batch_norm_affine
from netkiln.compiler.structs import Function
from netkiln.compiler.tensor import Tensor, channels_last, constant, row_major, temporary, with_item
from netkiln.model.graph import Array, attribute, constant_of, input_of, shape_of, sole_consumer
from netkiln.model.windows import Window
from netkiln.ops import ADDITIONS, VIEWS
from netkiln.passes.integer.grids import along

Weights = Array | Tensor
# An input with fewer channels is rearranged block by block inside the convolution, and needs no copy of its own.
_FEW_CHANNELS = 8


def conv(context: Context, node: ir.Node) -> None:
    require_floats(node.inputs[0])
    planar_window(node)
    value, addend, array = node.outputs[0], input_of(node, 2), constant_of(node.inputs[1])
    shape, weights = shape_of(value), context.tensor(node.inputs[1]) if array is None else array
    if addend is None or constant_of(addend) is not None:
        bias = constant_input(node, 2, "bias", np.zeros(shape[1]))
        lower_convolution(context, node, weights, *gather_epilogue(context, value, bias, 1))
    else:
        row = context.with_adjacent_channels(context.tensor(addend).reshape(1, shape[1], *[1] * (len(shape) - 2)))
        lower_convolution(context, node, weights, Epilogue(np.zeros(shape[1]), residual=row.broadcast(shape)), value)


def lower_convolution(context: Context, node: ir.Node, weights: Weights, epilogue: Epilogue, value: ir.Value) -> None:
    """Computes `value` by a convolution with the geometry of `node`, which may be transposed."""
    window, groups = planar_window(node), attribute(node, "group", 1)
    weights = weights.reshape(*weights.shape[:2], *window.kernel)
    transposed = node.op_type.endswith("ConvTranspose")
    if transposed:
        depth, filters = weights.shape[0] // groups, weights.shape[1]
        by_group = weights.reshape(groups, depth, filters, *window.kernel).transpose([0, 2, 1, 3, 4])
        shape = groups * filters, depth, *window.kernel
        weights = context.reshape(by_group, *shape) if isinstance(by_group, Tensor) else by_group.reshape(shape)

    source = context.tensor(node.inputs[0])
    if 1 < groups == source.shape[1] < weights.shape[0]:
        source, groups = _repeat_channels(context, source, weights.shape[0] // groups), weights.shape[0]
    if min(source.strides) < 0:
        source = context.dense_copy(source, channels_last(source.rank))
    if source.shape[1] >= _FEW_CHANNELS or groups > 1:
        source = context.with_adjacent_channels(source)
    out = context.narrow_result(value, channels_last(source.rank))
    epilogue = replace(epilogue, residual=epilogue.residual and images(epilogue.residual))
    whole = Convolution(images(out), images(source), weights, window, groups, epilogue)
    for part in _phases(whole) if transposed else [whole]:
        context.emit(replace(part, weights=_as_rows(context, part.weights)))
    context.bind(value, out)


def _as_rows(context: Context, weights: Weights) -> Weights:
    """Computed filters become the rows of a matrix, which is packed in each run."""
    if not isinstance(weights, Tensor):
        return weights
    return context.reshape(weights.transpose([0, 2, 3, 1]), weights.shape[0], math.prod(weights.shape[1:]))


def _repeat_channels(context: Context, source: Tensor, times: int) -> Tensor:
    """Turns a depthwise convolution with a multiplier into a plain one."""
    repeated = source.insert_axis(2, times)
    out = temporary(with_item(source.shape, 1, source.shape[1] * times), source.dtype, channels_last(source.rank))
    context.emit(calls.copy(out.reshape(*repeated.shape), repeated))
    return out


@dataclass(frozen=True)
class _Phase:
    """Along one axis, every stride-th output of a transposed convolution is a plain convolution of the input."""

    start: int
    outputs: int
    taps: list[int]  # of the kernel, in the order that they meet the input; none if only the bias lands here
    dilation: int
    first_input: int  # that the first output reads; negative in the padding


def _axis_phases(window: Window, axis: int, outputs: int, inputs: int) -> Iterator[_Phase]:
    stride, dilation, pad = window.strides[axis], window.dilations[axis], window.pads_begin[axis]
    for start in range(min(stride, outputs)):
        taps = [tap for tap in reversed(range(window.kernel[axis])) if (start + pad - tap * dilation) % stride == 0]
        first = (start + pad - taps[0] * dilation) // stride if taps else 0
        if first >= inputs:
            taps, first = [], 0
        yield _Phase(start, len(range(start, outputs, stride)), taps, dilation // math.gcd(stride, dilation), first)


def _phases(whole: Convolution) -> Iterator[Convolution]:
    axes = (_axis_phases(whole.window, i, whole.out.shape[i + 1], whole.source.shape[i + 1]) for i in (0, 1))
    for down, across in itertools.product(*axes):
        yield _phase_of(whole, down, across, _taps_of(whole.weights, down.taps, across.taps))


def _taps_of(weights: Weights, rows: list[int], columns: list[int]) -> Weights:
    if not rows or not columns:
        return np.zeros((*weights.shape[:2], 1, 1), weights.dtype)
    if not isinstance(weights, Tensor):
        return weights[:, :, rows][:, :, :, columns]
    for axis, taps in ((2, rows), (3, columns)):
        weights = weights.slice(axis, taps[0], len(taps), taps[1] - taps[0] if len(taps) > 1 else 1)
    return weights


def _phase_of(whole: Convolution, down: _Phase, across: _Phase, weights: Weights) -> Convolution:
    out, source, residual = whole.out, whole.source, whole.epilogue.residual
    for axis, phase in ((1, down), (2, across)):
        place = axis, phase.start, phase.outputs, whole.window.strides[axis - 1]
        out, residual = out.slice(*place), residual and residual.slice(*place)
        skipped = max(0, phase.first_input)
        source = source.slice(axis, skipped, source.shape[axis] - skipped)
    kernel = weights.shape[2:]
    dilations = tuple(phase.dilation if size > 1 else 1 for phase, size in zip((down, across), kernel, strict=True))
    window = Window(kernel, (1, 1), dilations, (max(0, -down.first_input), max(0, -across.first_input)), (0, 0))
    return Convolution(out, source, weights, window, whole.groups, replace(whole.epilogue, residual=residual))


def multiply(
    context: Context, out: Tensor, left: Tensor, right: Array | Tensor, epilogue: Epilogue, width: int = 1
) -> None:
    """out = left @ right, for matrices or batches of them. Their rows are the pixels of an image of this width."""

    def as_image(matrix: Tensor) -> Tensor:
        return matrix.reshape(matrix.shape[0] // width, width, matrix.shape[1]).transpose([2, 0, 1])

    weights = right.transpose([1, 0]) if isinstance(right, Tensor) else right.T[:, :, None, None]
    epilogue = replace(epilogue, residual=epilogue.residual and as_image(epilogue.residual))
    context.emit(Convolution(as_image(out), as_image(left), weights, POINTWISE, 1, epilogue))


def _image_width(source: ir.Value | None, result: ir.Value, rows: int) -> int:
    """That of an image whose pixels are a product's rows, so that a chain can take it with convolutions. Else 1."""
    while source and (maker := source.producer()) and maker.op_type in VIEWS:
        source = maker.inputs[0]
    while (reader := sole_consumer(result)) and reader.op_type in VIEWS:
        result = reader.outputs[0]
    shapes = (shape_of(image) for image in (source, result))
    return next((shape[3] for shape in shapes if len(shape) == 4 and math.prod(shape[2:]) == rows), 1)


def gemm(context: Context, node: ir.Node) -> None:
    require_floats(node.inputs[0])
    alpha, beta = attribute(node, "alpha", 1.0), attribute(node, "beta", 1.0)
    left = context.tensor(node.inputs[0]).transpose([1, 0] if attribute(node, "transA") else [0, 1])
    array = constant_of(node.inputs[1])
    right = context.tensor(node.inputs[1]) if array is None else array
    right = right.transpose([1, 0]) if attribute(node, "transB") else right
    value, addend = node.outputs[0], input_of(node, 2)
    columns = shape_of(value)[1]
    bias = np.zeros(columns) if addend is None else constant_of(addend)

    if alpha == 1 and bias is not None and (bias.ndim < 2 or len(bias) == 1):
        epilogue, value = gather_epilogue(context, value, np.broadcast_to(beta * bias.ravel(), columns), 1)
        out = context.narrow_result(value, row_major(2))
        multiply(context, out, left, right, epilogue)
    else:
        product, out = temporary(shape_of(value), np.float32), context.result(value, row_major(2))
        multiply(context, product, left, right, Epilogue(np.zeros(columns), Function("affine", alpha)))
        term = constant(np.zeros((), np.float32)) if addend is None else context.tensor(addend)
        context.emit(calls.elementwise(out, "multiply_add", [term, constant(np.array(beta, np.float32)), product]))
    context.bind(value, out)


def matmul(context: Context, node: ir.Node) -> None:
    require_floats(node.inputs[0])
    value, right_shape = node.outputs[0], shape_of(node.inputs[1])
    epilogue = Epilogue(np.zeros(right_shape[-1] if len(right_shape) > 1 else 1))
    # With a vector on either side, the output's axes are not the products' rows and columns.
    if len(right_shape) > 1 and len(shape_of(node.inputs[0])) > 1:
        epilogue, value = gather_epilogue(context, value, epilogue.bias, len(shape_of(value)) - 1)
    lower_matmul(context, node, constant_of(node.inputs[1]), epilogue, value)


def lower_matmul(context: Context, node: ir.Node, array: Array | None, epilogue: Epilogue, value: ir.Value) -> None:
    """Computes `value` by numpy's matrix product. `array` is the right operand, if that is constant."""
    left = context.tensor(node.inputs[0])
    out = context.narrow_result(value, row_major(len(shape_of(value))))
    columns, residual = len(epilogue.bias), epilogue.residual
    if array is not None and array.ndim <= 2:
        rows = math.prod(left.shape[:-1])
        if not out.reshaped((rows, columns)):
            # In a part of a concatenation, the rows may lie unevenly apart. The Concat then copies them.
            out = temporary(out.shape, out.dtype)
        flat = context.reshape(left, rows, left.shape[-1])
        epilogue = replace(epilogue, residual=residual and residual.reshape(rows, columns))
        width = _image_width(node.inputs[0], value, rows) if flat.is_adjacent(1) else 1
        multiply(context, out.reshape(rows, columns), flat, array.reshape(-1, columns), epilogue, width)
    else:
        right = context.tensor(node.inputs[1])
        left = left.insert_axis(0) if left.rank == 1 else left
        right = right.insert_axis(1) if right.rank == 1 else right
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        left, right = (side.broadcast((*batch, *side.shape[-2:])).batched(len(batch)) for side in (left, right))
        epilogue = replace(epilogue, residual=residual and residual.batched(len(batch)))
        multiply(context, out.reshape(*batch, left.shape[-2], columns).batched(len(batch)), left, right, epilogue)
    context.bind(value, out)


def gather_epilogue(context: Context, value: ir.Value, bias: Array, axis: int) -> tuple[Epilogue, ir.Value]:
    """The epilogue that follows `value`, whose channels lie along `axis`, and the value that it ends with."""
    epilogue = Epilogue(bias)

    def following() -> ir.Node | None:
        node = sole_consumer(value) if context.fuse else None
        return node if node and len(value.uses()) == 1 and shape_of(node.outputs[0]) == shape_of(value) else None

    def take(node: ir.Node) -> ir.Value:
        context.absorb(node)
        return node.outputs[0]

    # A MatMul has its bias in a layer of its own.
    while (node := following()) and node.op_type == "Add" and (affine := _affine(node, value, axis)):
        epilogue, value = replace(epilogue, bias=epilogue.bias + affine[1]), take(node)
    if (node := following()) and (function := _activation(node, value, axis)):
        epilogue, value = replace(epilogue, first=function), take(node)
    while (node := following()) and (affine := _affine(node, value, axis)):
        scales, shifts = epilogue.affine or (1.0, 0.0)
        epilogue, value = replace(epilogue, affine=(scales * affine[0], shifts * affine[0] + affine[1])), take(node)
    if (node := following()) and node.op_type in ADDITIONS and len(node.inputs) == 2:
        (other,) = (operand for operand in node.inputs if operand is not value)
        if other and context.is_ready(other) and shape_of(other) == shape_of(value):
            residual = context.tensor(other)
            # A matrix product takes its residual as rows, and gains nothing by one that must be copied first.
            if axis == 1 or (residual.is_adjacent(axis) and residual.reshaped(_as_matrix(residual.shape))):
                residual = context.with_adjacent_channels(residual) if axis == 1 else residual
                epilogue, value = replace(epilogue, residual=residual), take(node)
    if (node := following()) and (function := _activation(node, value, axis)):
        epilogue, value = replace(epilogue, last=function), take(node)
    return epilogue, value


def _as_matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1]


def _per_channel(operand: ir.Value | None, value: ir.Value, axis: int) -> Array | None:
    """A constant's value for each channel, if it varies along no other axis."""
    array = constant_of(operand)
    return None if array is None else along(array.astype(np.float64), shape_of(value), axis)


def _activation(node: ir.Node, value: ir.Value, axis: int) -> Function | None:
    if node.op_type != "PRelu":
        return function_of(node)
    slopes = _per_channel(node.inputs[1], value, axis)
    return None if slopes is None else Function("prelu", slopes=slopes)


def _affine(node: ir.Node, value: ir.Value, axis: int) -> tuple[Array, Array] | None:
    if node.op_type == "BatchNormalization":
        is_fixed = all(constant_of(operand) is not None for operand in node.inputs[1:])
        return batch_norm_affine(node) if axis == 1 and is_fixed and not attribute(node, "training_mode") else None
    if node.op_type not in ("Add", "Mul"):
        return None
    row = _per_channel(node.inputs[node.inputs[0] is value], value, axis)
    if row is None:
        return None
    return (np.ones_like(row), row) if node.op_type == "Add" else (row, np.zeros_like(row))
