"""Takes BF16's casts out of a graph, and into the products that read them. The result is for lowering.

A product whose input is rounded, and whose weights fit BF16, gets those weights as bfloat16, which stands for both.
Attention takes those of its queries, keys and values, if it has all three. A rounding that anything else reads
becomes one Cast from float32 to float32.
"""

import numpy as np
import onnx_ir as ir

from netkiln.compiler.lower.attention_pattern import ATTENTION
from netkiln.model.bfloat16 import BFLOAT16, unrounded
from netkiln.model.graph import Array, constant_of
from netkiln.ops import CONVOLUTIONS, PRODUCTS, VIEWS
from netkiln.ops.weights import input_channels
from netkiln.passes.editor import Editor

# In `Node.meta`: how many of its first inputs the node rounds to BF16 as it reads them.
ROUNDS = "rounds"
_MOVING = VIEWS | {"Slice", "Split"}


def take_roundings(graph: ir.Graph) -> None:
    editor = Editor(graph)
    for node in reversed(graph):
        if node.op_type in PRODUCTS and unrounded(node.inputs[0]) and (weights := _as_bfloats(node)) is not None:
            editor.set_input(node, 1, "bfloats", weights)
            _take(node, 1)
        elif ATTENTION in node.meta and all(map(unrounded, node.inputs[:3])):
            _take(node, 3)
        elif unrounded(node.outputs[0]):
            node.replace_input_with(0, unrounded(node.outputs[0]))
            node.meta[ROUNDS] = 1


def _take(node: ir.Node, count: int) -> None:
    for index in range(count):
        node.replace_input_with(index, unrounded(node.inputs[index]))
    node.meta[ROUNDS] = count


def _as_bfloats(node: ir.Node) -> Array | None:
    """None where that would change the weights, and for the products that have no such kernel."""
    weights = constant_of(node.inputs[1])
    if weights is None or (input_channels(node).shape[1] == 1 if node.op_type in CONVOLUTIONS else weights.ndim > 2):
        return None
    rounded = weights.astype(BFLOAT16)
    return rounded if np.array_equal(rounded.astype(np.float32), weights) else None


def is_only_rounded(value: ir.Value) -> bool:
    """Whether every reader rounds the value, so that it can be stored as bfloat16 with no change to any result."""
    return not value.is_graph_output() and all(
        index < node.meta.get(ROUNDS, 0) or (node.op_type in _MOVING and all(map(is_only_rounded, node.outputs)))
        for node, index in value.uses()
    )
