"""What a network costs: arithmetic, parameters and memory."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from netkiln.model import Model
from netkiln.model.graph import MISSING, dtype_of, lengths_of, name_of
from netkiln.ops import OPERATORS, flops, stored_form
from netkiln.ops.table import size_of
from netkiln.ops.weights import parameters_of, real_values


@dataclass(frozen=True)
class LayerCost:
    name: str
    op: str
    # Of the first output. After an NMS inside the graph a length may be None, and such a tensor counts as empty.
    shape: tuple[int | None, ...]
    # A constant that several layers share counts for the first of them.
    parameters: int
    # None for an operator that netkiln does not take.
    flops: int | None
    weight_bytes: int
    output_bytes: int
    # In magnitude, as stored. None where it has no weights, or they are missing.
    largest_weight: float | None


def layer_costs(model: Model) -> list[LayerCost]:
    """A row for each node that reads the input, directly or not."""
    counted: set[ir.Value | None] = set()
    layers = []
    for node in _live_nodes(model):
        fresh = {stored_form(value) for value in parameters_of(node)} - counted
        counted |= fresh
        layers.append(
            LayerCost(
                name=name_of(node),
                op=node.op_type,
                shape=lengths_of(node.outputs[0]),
                parameters=sum(map(size_of, fresh)),
                flops=flops(node) if node.op_type in OPERATORS else None,
                weight_bytes=sum(map(bytes_of, fresh)),
                output_bytes=sum(bytes_of(value) for value in node.outputs if value.name),
                largest_weight=_largest_weight(node),
            )
        )
    return layers


def running_statistics(model: Model) -> int:
    """How many of the parameters are batch-norm means and variances, which PyTorch leaves out of its count."""
    norms = (node for node in model.graph if node.op_type == "BatchNormalization")
    return sum(map(size_of, {stored_form(value) for node in norms for value in node.inputs[3:]} - {None}))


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
    return size_of(value) * dtype_of(value).itemsize


def _largest_weight(node: ir.Node) -> float | None:
    if MISSING in node.metadata_props:
        return None
    arrays = [values for value in parameters_of(node) if (values := real_values(value)) is not None and values.size]
    return float(np.max([[values.max(), -values.min()] for values in arrays])) if arrays else None


def _live_nodes(model: Model) -> list[ir.Node]:
    return [node for node in model.graph if stored_form(node.outputs[0]) is None]
