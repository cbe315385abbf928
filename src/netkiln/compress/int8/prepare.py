"""Brings a float Model to the few forms that the quantizer handles, with the same outputs."""

import numpy as np
import onnx_ir as ir

from netkiln.model import Model
from netkiln.model.graph import (
    attribute,
    constant_of,
    dtype_of,
    input_of,
    name_of,
    set_attributes,
    shape_of,
    sole_consumer,
)
from netkiln.ops import OPERATORS, PRODUCTS, flops
from netkiln.ops.weights import channel_axis
from netkiln.passes import simplify
from netkiln.passes.concats import hoist_over_concats
from netkiln.passes.editor import Editor, is_used, remove_dead
from netkiln.passes.integer.grids import along

# Beyond this share of the network's operations in float, INT8 would gain too little speed.
_MOST_IN_FLOAT = 0.25


def prepare(model: Model) -> Model:
    """A simplified copy in which each layer with weights has a bias for each channel, and each Sum has two terms."""
    model = simplify(model)
    if hoist_over_concats(model.graph):
        model = simplify(model)
    editor = Editor(model.graph)
    for node in list(model.graph):
        if has_weights(node):
            _give_bias(editor, node)
        elif node.op_type == "Sum":
            _add_in_pairs(editor, node)
    remove_dead(model.graph)
    return model


def has_weights(node: ir.Node) -> bool:
    """Whether a node is a convolution or matrix product of a computed tensor with constant filters."""
    if node.op_type not in PRODUCTS or dtype_of(node.outputs[0]) != np.float32 or attribute(node, "transA"):
        return False
    source, weights = (constant_of(value) for value in node.inputs[:2])
    if source is not None or weights is None or len(shape_of(node.inputs[0])) < 2:
        return False
    if input_of(node, 2) is None:
        return node.op_type != "MatMul" or weights.ndim == 2
    return constant_of(node.inputs[2]) is not None and (node.op_type != "Gemm" or _is_bias(node, node.inputs[2]))


def bias_slot(node: ir.Node) -> tuple[ir.Node, int] | None:
    """The node and the input that hold a layer's bias. That of a MatMul is in the Add after it."""
    if node.op_type != "MatMul":
        return None if input_of(node, 2) is None else (node, 2)
    add = sole_consumer(node.outputs[0])
    if add is None or add.op_type != "Add":
        return None
    index = int(add.inputs[0] is node.outputs[0])
    return (add, index) if _is_bias(node, add.inputs[index]) else None


def _is_bias(node: ir.Node, value: ir.Value | None) -> bool:
    array, shape = constant_of(value), shape_of(node.outputs[0])
    return array is not None and array.ndim <= len(shape) and along(array, shape, -1) is not None


def _give_bias(editor: Editor, node: ir.Node) -> None:
    output = node.outputs[0]
    bias = np.zeros(shape_of(output)[channel_axis(node)], np.float32)
    if slot := bias_slot(node):
        bias += np.ravel(np.asarray(constant_of(slot[0].inputs[slot[1]]))) * attribute(node, "beta", 1.0)
    elif node.op_type == "MatMul":
        add = editor.node("Add", [None, None], f"{node.name}.add")
        add.outputs[0].type, add.outputs[0].shape = output.type, output.shape
        editor.graph.insert_after(node, add)
        editor.take_over(output, add.outputs[0])
        add.replace_input_with(0, output)
        slot = add, 1
    editor.set_input(*(slot or (node, 2)), "bias", bias)
    if (alpha := attribute(node, "alpha", 1.0)) != 1:
        editor.set_input(node, 1, "weight", np.asarray(constant_of(node.inputs[1])) * np.float32(alpha))
    set_attributes(node, alpha=None, beta=None)


def _add_in_pairs(editor: Editor, node: ir.Node) -> None:
    while len(node.inputs) > 2:
        first, second, *others = node.inputs
        add = editor.node("Add", [first, second], f"{node.name}.part")
        add.outputs[0].type = node.outputs[0].type
        add.outputs[0].shape = ir.Shape(np.broadcast_shapes(shape_of(first), shape_of(second)))
        editor.graph.insert_before(node, add)
        node.resize_inputs(len(others) + 1)
        for index, value in enumerate([add.outputs[0], *others]):
            node.replace_input_with(index, value)


def layers_before_indices(graph: ir.Graph) -> tuple[str, ...]:
    """The layers with weights that decide the pooling indices, for as many poolings from the start as is affordable.

    They stay in float. A decoder such as ENet's or SegNet's puts each value where the encoder's pooling found the
    largest. In 8 bits over a quarter of those places change, through ties and near ties, and the mask's edges too.
    """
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
