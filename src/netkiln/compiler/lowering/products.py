"""Gemm and MatMul, as pointwise convolutions whose pixels are the rows."""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from netkiln.compiler import calls
from netkiln.compiler.calls import Function
from netkiln.compiler.convolution import POINTWISE, Convolution, Epilogue
from netkiln.compiler.lowering.context import Context, require_floats
from netkiln.compiler.lowering.epilogues import gather_epilogue
from netkiln.compiler.tensor import Tensor, constant, row_major, temporary
from netkiln.model.graph import Array, attribute, constant_of, input_of, shape_of


def _as_image(matrix: Tensor) -> Tensor:
    return matrix.transpose([1, 0]).insert_axis(2)


def _multiply(context: Context, out: Tensor, left: Tensor, right: Array | Tensor, epilogue: Epilogue) -> None:
    """out = left @ right, for matrices."""
    weights = right.transpose([1, 0]) if isinstance(right, Tensor) else right.T[:, :, None, None]
    epilogue = replace(epilogue, residual=epilogue.residual and _as_image(epilogue.residual))
    context.emit(Convolution(_as_image(out), _as_image(left), weights, POINTWISE, 1, epilogue))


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
        out = context.result(value, row_major(2))
        _multiply(context, out, left, right, epilogue)
    else:
        product, out = temporary(shape_of(value), np.float32), context.result(value, row_major(2))
        _multiply(context, product, left, right, Epilogue(np.zeros(columns), Function("affine", alpha)))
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
    out = context.result(value, row_major(len(shape_of(value))))
    columns = len(epilogue.bias)
    if array is not None and array.ndim <= 2:
        rows = math.prod(left.shape[:-1])
        if not out.reshaped((rows, columns)):
            # In a part of a concatenation, the rows may lie unevenly apart. The Concat then copies them.
            out = temporary(out.shape, out.dtype)
        flat = context.reshape(left, rows, left.shape[-1])
        _multiply(context, out.reshape(rows, columns), flat, array.reshape(-1, columns), epilogue)
    else:
        right = context.tensor(node.inputs[1])
        left = left.insert_axis(0) if left.rank == 1 else left
        right = right.insert_axis(1) if right.rank == 1 else right
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        stacks = [out.reshape(*batch, left.shape[-2], columns)]
        stacks += [operand.broadcast((*batch, *operand.shape[-2:])) for operand in (left, right)]
        for position in np.ndindex(*batch):
            matrices = stacks
            for index in position:
                matrices = [matrix.select(0, index) for matrix in matrices]
            _multiply(context, matrices[0], matrices[1], matrices[2], epilogue)
    context.bind(value, out)
