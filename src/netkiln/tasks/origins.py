"""What the last layers of a graph say about the numbers that it gives out."""

import onnx_ir as ir

from netkiln.model.graph import constant_of
from netkiln.ops import KEEP_MEANING, PROBABILITIES


def origins(value: ir.Value | None) -> list[ir.Node]:
    """The nodes that compute a value's numbers, seen through reshaping, joining and pooling."""
    node = value.producer() if value is not None else None
    while node is not None and node.op_type in KEEP_MEANING and node.op_type != "Concat":
        source = node.inputs[0]
        node = source.producer() if source is not None else None
    if node is None:
        return []
    if node.op_type == "Concat":
        return [origin for part in dict.fromkeys(node.inputs) for origin in origins(part)]
    return [node]


def comes_from(value: ir.Value | None, *op_types: str) -> bool:
    return any(node.op_type in op_types for node in origins(value))


def holds_probabilities(value: ir.Value | None) -> bool:
    nodes = origins(value)
    return bool(nodes) and all(map(_gives_probabilities, nodes))


def _gives_probabilities(node: ir.Node) -> bool:
    match node.op_type:
        case "Clip":
            limits = [constant_of(limit) for limit in node.inputs[1:]]
            return len(limits) == 2 and all(limit is not None and 0 <= limit.item() <= 1 for limit in limits)
        case "Div":  # a softmax spelled out, as Keras exports it
            return comes_from(node.inputs[0], "Exp") and comes_from(node.inputs[1], "ReduceSum")
        case "Exp":
            return comes_from(node.inputs[0], "LogSoftmax")
    return node.op_type in PROBABILITIES
