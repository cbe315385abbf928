"""A layer's learned constants, whether they are stored as FP32, as FP16 or quantized."""

import numpy as np
import onnx_ir as ir

from netkiln.model.graph import Array, attribute, constant_of, shape_of
from netkiln.passes.evaluate import evaluate

LINEAR = ("Conv", "ConvTranspose", "Gemm", "MatMul")

_LEARNED = (*LINEAR, "BatchNormalization", "InstanceNormalization", "GroupNormalization", "LayerNormalization", "PRelu")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_CONVERSIONS = ("DequantizeLinear", "QuantizeLinear", "Cast", "Identity", "Reshape", "Transpose")


def stored_form(value: ir.Value | None) -> ir.Value | None:
    """The initializer that a value is, or is converted from; None if the value depends on the input."""
    if value is None or value.const_value is not None:
        return value
    node = value.producer()
    if node is None or node.op_type not in _CONVERSIONS:
        return None
    sources = [stored_form(source) for source in node.inputs if source is not None]
    return None if None in sources else sources[0]


def real_values(value: ir.Value | None) -> Array | None:
    """A constant as float32 in its true scale; None if the value depends on the input."""
    if value is None or stored_form(value) is None:
        return None
    with np.errstate(over="ignore"):
        return np.asarray(_converted(value), np.float32)


def _converted(value: ir.Value | None) -> Array | None:
    node = None if value is None else value.producer()
    return constant_of(value) if node is None else evaluate(node, [_converted(source) for source in node.inputs])[0]


def parameters_of(node: ir.Node) -> list[ir.Value]:
    """The inputs that training sets, running statistics included. Shapes, bounds, scalars and grids are not."""
    constants = [value for value in node.inputs if value is not None and stored_form(value) is not None]
    if node.op_type in _LEARNED:
        return constants
    if node.op_type in _ARITHMETIC:
        floats = [value for value in constants if value.dtype is not None and value.dtype.is_floating_point()]
        return [value for value in floats if sum(length > 1 for length in shape_of(value)) == 1]
    return []


def filters_of(node: ir.Node) -> Array | None:
    """A linear layer's weights with one row for each output channel; None for any other layer."""
    weights = real_values(node.inputs[1]) if node.op_type in LINEAR else None
    if weights is None or weights.ndim < 2 or not weights.size:
        return None
    if node.op_type == "ConvTranspose":
        grouped = weights.reshape(attribute(node, "group", 1), -1, *weights.shape[1:]).swapaxes(1, 2)
        return grouped.reshape(shape_of(node.outputs[0])[1], -1)
    if node.op_type == "Conv" or attribute(node, "transB"):
        return weights.reshape(len(weights), -1)
    return weights.reshape(-1, weights.shape[-1]).T
