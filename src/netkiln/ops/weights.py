"""A layer's weights: which inputs they are, however they are stored, and which channels they belong to."""

import numpy as np
import onnx_ir as ir

from netkiln.model.graph import CONNECTIONS, Array, attribute, constant_of, shape_of
from netkiln.ops import ARITHMETIC, CONVOLUTIONS, OPERATORS, PRODUCTS, stored_form
from netkiln.ops.evaluate import evaluate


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
    """The inputs that are weights, running statistics included. Shapes, bounds, scalars and grids are not."""
    roles = OPERATORS[node.op_type].weights if node.op_type in OPERATORS else ()
    weighted = [value for value, role in zip(node.inputs, roles, strict=False) if value is not None and role]
    constants = [value for value in weighted if stored_form(value) is not None]
    if node.op_type not in ARITHMETIC:
        return constants
    floats = [value for value in constants if value.dtype is not None and value.dtype.is_floating_point()]
    return [value for value in floats if sum(length > 1 for length in shape_of(value)) == 1]


def filters_of(node: ir.Node) -> Array | None:
    """A product's weights with one row for each output channel; None for any other layer."""
    weights = real_values(node.inputs[1]) if node.op_type in PRODUCTS else None
    if weights is None or weights.ndim < 2 or not weights.size:
        return None
    return to_rows(node, weights.reshape(-1, weights.shape[-1]) if node.op_type == "MatMul" else weights)


def channel_axis(node: ir.Node) -> int:
    """Where the channels are, in the input and the output."""
    return -1 if node.op_type.endswith("MatMul") else 1


def outputs_first(node: ir.Node) -> bool:
    """Whether the first axis of the weights is the output channel; otherwise it is the input channel."""
    return node.op_type.endswith(("Conv", "BatchNormalization")) or bool(attribute(node, "transB"))


def to_rows(node: ir.Node, weights: Array) -> Array:
    """One row for each output channel. Within a row, input channels vary slowest and kernel positions fastest."""
    if node.op_type.endswith("ConvTranspose"):
        groups = attribute(node, "group", 1)
        grouped = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
        return grouped.swapaxes(1, 2).reshape(groups * weights.shape[1], -1)
    return weights.reshape(len(weights), -1) if outputs_first(node) else weights.T


def from_rows(node: ir.Node, rows: Array) -> Array:
    shape = shape_of(node.inputs[1])
    if node.op_type == "ConvTranspose":
        groups = attribute(node, "group", 1)
        return rows.reshape(groups, shape[1], shape[0] // groups, -1).swapaxes(1, 2).reshape(shape)
    return rows.reshape(shape) if outputs_first(node) else rows.T


def input_channels(node: ir.Node) -> Array:
    """[group][channel]: the input channels that each group of filters reads."""
    return np.arange(shape_of(node.inputs[0])[channel_axis(node)]).reshape(attribute(node, "group", 1), -1)


def connection_mask(node: ir.Node) -> Array | None:
    """For a convolution with a table of CONNECTIONS, booleans that broadcast to its weights."""
    table, shape = node.metadata_props.get(CONNECTIONS), shape_of(node.outputs[0])
    if table is None or node.op_type not in CONVOLUTIONS:
        return None
    # A head that was given other classes repeats or drops rows.
    mask = np.resize(np.frombuffer(table.encode(), np.uint8) == ord("1"), (shape[1], shape_of(node.inputs[0])[1]))
    return (mask if node.op_type == "Conv" else mask.T)[:, :, None, None]


def per_output(node: ir.Node, weight: Array, values: Array) -> Array:
    return _spread(node, weight, values, first=outputs_first(node))


def per_input(node: ir.Node, weight: Array, values: Array) -> Array:
    return _spread(node, weight, values, first=not outputs_first(node))


def _spread(node: ir.Node, weight: Array, values: Array, *, first: bool) -> Array:
    """Per-channel values, shaped to multiply the weight along its first axis or, group by group, its second."""
    if first:
        return values.reshape(-1, *[1] * (weight.ndim - 1))
    groups = attribute(node, "group", 1)
    rows = np.repeat(values.reshape(groups, -1), len(weight) // groups, axis=0)
    return rows.reshape(*rows.shape, *[1] * (weight.ndim - 2))
