"""What a network costs: arithmetic, parameters and memory."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from netkiln.inspection.parameters import parameters_of, real_values, stored_form
from netkiln.model import Model
from netkiln.model.graph import MISSING, attribute, dtype_of, name_of, shape_of


@dataclass(frozen=True)
class Layer:
    name: str
    op: str
    # Of the first output. After an NMS inside the graph a length may be None, and such a tensor counts as empty.
    shape: tuple[int | None, ...]
    # A constant that several layers share counts for the first of them.
    parameters: int
    flops: int
    weight_bytes: int
    output_bytes: int
    # In magnitude, as stored. None where it has no weights, or they are missing.
    largest_weight: float | None


def flops(node: ir.Node) -> int:
    """Floating-point operations in one run, counted as Darknet and NCSDK count them.

    A multiply-add is 2, padding included. A pooling tap is 1 for a maximum and 2 for an average. A sum of two tensors
    is 1 for each value, and softmax is 3. Bias, normalisation, activations and copies are 0.
    """
    match node.op_type:
        case "Conv":
            return 2 * _size(node.outputs[0]) * math.prod(shape_of(node.inputs[1])[1:])
        case "ConvTranspose":
            return 2 * _size(node.inputs[0]) * math.prod(shape_of(node.inputs[1])[1:])
        case "Gemm":
            return 2 * _size(node.inputs[0]) * shape_of(node.outputs[0])[1]
        case "MatMul":
            return 2 * _size(node.outputs[0]) * shape_of(node.inputs[0])[-1]
        case "MaxPool" | "AveragePool":
            taps: int = _size(node.outputs[0]) * math.prod(attribute(node, "kernel_shape"))
            return taps if node.op_type == "MaxPool" else 2 * taps
        case "GlobalMaxPool" | "ReduceMax":
            return _size(node.inputs[0])
        case "GlobalAveragePool" | "ReduceMean":
            return 2 * _size(node.inputs[0])
        case "Add" | "Sub" | "Sum":
            tensors = sum(stored_form(value) is None for value in node.inputs)
            return max(0, tensors - 1) * _size(node.outputs[0])
        case "Softmax":
            return 3 * _size(node.outputs[0])
    return 0


def layer_costs(model: Model) -> list[Layer]:
    """A row for each node that reads the input, directly or not."""
    counted: set[ir.Value | None] = set()
    layers = []
    for node in _live_nodes(model):
        fresh = {stored_form(value) for value in parameters_of(node)} - counted
        counted |= fresh
        layers.append(
            Layer(
                name=name_of(node),
                op=node.op_type,
                shape=_lengths(node.outputs[0]),
                parameters=sum(map(_size, fresh)),
                flops=flops(node),
                weight_bytes=sum(map(bytes_of, fresh)),
                output_bytes=sum(bytes_of(value) for value in node.outputs if value.name),
                largest_weight=_largest_weight(node),
            )
        )
    return layers


def running_statistics(model: Model) -> int:
    """How many of the parameters are batch-norm means and variances, which PyTorch leaves out of its count."""
    norms = (node for node in model.graph if node.op_type == "BatchNormalization")
    return sum(map(_size, {stored_form(value) for node in norms for value in node.inputs[3:]} - {None}))


def peak_activation_bytes(model: Model) -> int:
    """The most bytes of tensors that are alive at once, when layers run one by one and nothing is fused."""
    nodes = _live_nodes(model)
    readers = Counter(value for node in nodes for value in node.inputs)
    alive = set(model.graph.inputs)
    peak = sum(map(bytes_of, alive))
    for node in nodes:
        alive.update(value for value in node.outputs if value.name)
        peak = max(peak, sum(map(bytes_of, alive)))
        readers.subtract(node.inputs)
        alive = {value for value in alive if readers[value] or value.is_graph_output()}
    return peak


def bytes_of(value: ir.Value | None) -> int:
    if value is not None and value.const_value is not None:
        return value.const_value.nbytes  # Four-bit weights are packed.
    return _size(value) * dtype_of(value).itemsize


def _largest_weight(node: ir.Node) -> float | None:
    if MISSING in node.metadata_props:
        return None
    arrays = [values for value in parameters_of(node) if (values := real_values(value)) is not None and values.size]
    return float(np.max([[values.max(), -values.min()] for values in arrays])) if arrays else None


def _size(value: ir.Value | None) -> int:
    return math.prod(length or 0 for length in _lengths(value))


def _lengths(value: ir.Value | None) -> tuple[int | None, ...]:
    assert value is not None and value.shape is not None, f"{value} has no shape"
    return tuple(length if isinstance(length, int) else None for length in value.shape)


def _live_nodes(model: Model) -> list[ir.Node]:
    return [node for node in model.graph if stored_form(node.outputs[0]) is None]
