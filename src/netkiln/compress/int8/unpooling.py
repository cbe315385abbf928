"""Chooses the layers that stay in float in a network that unpools, such as ENet or SegNet.

Its decoder puts each value where the encoder's pooling found the largest. In 8 bits over a quarter of those places
change, through ties and near ties, and the mask's edges with them.
"""

import onnx_ir as ir

from netkiln.compress.int8.prepare import has_weights
from netkiln.model.graph import name_of
from netkiln.ops import OPERATORS, flops
from netkiln.passes.editor import is_used

# Beyond this share of the network's operations in float, INT8 would gain too little speed.
_MOST_IN_FLOAT = 0.25


def layers_before_indices(graph: ir.Graph) -> tuple[str, ...]:
    """The layers with weights that decide the pooling indices, for as many poolings from the start as is affordable."""
    kept: set[ir.Node] = set()
    costs = {node: flops(node) for node in graph if node.op_type in OPERATORS}
    for node in graph:
        if node.op_type == "MaxPool" and any(map(is_used, node.outputs[1:])):
            more = kept | _ancestors(node)
            if sum(costs[layer] for layer in more & costs.keys()) > _MOST_IN_FLOAT * sum(costs.values()):
                break
            kept = more
    return tuple(name_of(node) for node in graph if node in kept and has_weights(node))


def _ancestors(node: ir.Node) -> set[ir.Node]:
    found: set[ir.Node] = set()
    pending = [node]
    while pending:
        earlier = set(pending.pop().predecessors()) - found
        found |= earlier
        pending += earlier
    return found
