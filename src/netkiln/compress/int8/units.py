"""Brings a float Model to a few forms, and groups its layers into units, each of which becomes one integer operator.

A unit may also stay in float. Tensors are quantized between units and never inside one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from netkiln.model import Model
from netkiln.model.graph import (
    Array,
    attribute,
    computed_inputs,
    constant_of,
    dtype_of,
    input_of,
    layer_names,
    name_of,
    set_attributes,
    shape_of,
    sole_consumer,
)
from netkiln.ops import ARITHMETIC, PRODUCTS, TABULATED
from netkiln.ops.weights import channel_axis
from netkiln.passes import simplify
from netkiln.passes.concats import hoist_over_concats
from netkiln.passes.economy import economize
from netkiln.passes.editor import Editor, is_used, remove_dead
from netkiln.passes.integer.arithmetic import has_integer_form
from netkiln.passes.integer.attention import find_attention, is_private
from netkiln.passes.integer.epilogues import clip_bounds, slope_of
from netkiln.passes.integer.grids import along
from netkiln.passes.integer.movers import fill_of, moved_inputs
from netkiln.passes.integer.tables import fits_table, softmax_fits
from netkiln.tasks.origins import comes_from

Kind = Literal["product", "attention", "arithmetic", "table", "softmax", "mover", "float"]

Bounds = tuple[float, float]
Tensors = dict[ir.Value, Array]


def prepare(model: Model) -> Model:
    """A simplified copy in which each layer with weights has a bias for each channel, and each Sum has two terms."""
    model = simplify(model)
    if hoist_over_concats(model.graph):
        model = simplify(model)
    if any(map(is_norm, model.graph)):
        # Among integers, the sums that these rewrites add would each need a rounding.
        economize(model.graph)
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


@dataclass(eq=False)
class Unit:
    kind: Kind
    nodes: list[ir.Node]
    # Of attention, and of a product that only float layers read: its sums become floats, and never bytes.
    gives_floats: bool = False

    @property
    def head(self) -> ir.Node:
        return self.nodes[0]

    @property
    def name(self) -> str:
        return name_of(self.head)

    @property
    def layers(self) -> list[str]:
        return [name for node in self.nodes for name in layer_names(node)]

    @property
    def inputs(self) -> list[ir.Value]:
        """The computed tensors that it reads from outside."""
        read = (value for node in self.nodes for value in computed_inputs(node))
        return list(dict.fromkeys(value for value in read if value.producer() not in self.nodes))

    @property
    def outputs(self) -> list[ir.Value]:
        return [
            value
            for node in self.nodes
            for value in node.outputs
            if value.is_graph_output() or any(reader not in self.nodes for reader in value.consumers())
        ]


def gate_of(unit: Unit) -> ir.Value | None:
    """The lesser factor of a Mul. Unless it is free, it is read in true units, and the other's ranges pass on."""
    if unit.kind != "arithmetic" or unit.head.op_type != "Mul":
        return None
    return min(reversed(unit.inputs), key=lambda value: math.prod(shape_of(value)))


def is_real(value: ir.Value) -> bool:
    return dtype_of(value) == np.float32 and 0 not in shape_of(value)


def group_layers(graph: ir.Graph) -> list[Unit]:
    """The graph's units, in an order in which they can run. All that have an integer form are of its kind."""
    units: list[Unit] = []
    found = (find_attention(node, node.inputs[0]) for node in graph if node.op_type == "MatMul")
    attentions = {layers.nodes[-1]: layers.nodes for layers in found if layers and is_private(layers)}
    taken = {node for nodes in attentions.values() for node in nodes}
    for node in graph:
        if node in attentions:
            units.append(Unit("attention", attentions[node], gives_floats=True))
        elif node not in taken:
            units.append(_unit_from(node, taken))
            taken.update(units[-1].nodes)
    return units


def _unit_from(node: ir.Node, taken: set[ir.Node]) -> Unit:
    operands = computed_inputs(node)
    if has_weights(node):
        return Unit("product", _with_clips(_with_slope(node)))
    if not operands or not is_real(operands[0]):
        return Unit("float", [node])
    if _is_function_of(node, {operands[0]}):
        return Unit("table", _function_from(node, taken))
    if moved := moved_inputs(node):
        plain = moved == operands[: len(moved)] and (moved == operands or node.op_type == "MaxUnpool")
        return Unit("mover" if plain and not fill_of(node) and all(map(is_real, moved)) else "float", [node])
    if has_integer_form(node) and (node.op_type not in ARITHMETIC or len(operands) == 2):
        return Unit("arithmetic", _with_clips([node]))
    return Unit("softmax" if node.op_type == "Softmax" and softmax_fits(node) else "float", [node])


def _with_slope(node: ir.Node) -> list[ir.Node]:
    slot = bias_slot(node)
    nodes = [node] if slot is None or slot[0] is node else [node, slot[0]]
    value = nodes[-1].outputs[0]
    follower = sole_consumer(value)
    slope = slope_of(follower)
    if follower is None or slope is None or along(slope, shape_of(value), channel_axis(node)) is None:
        return nodes
    return [*nodes, follower]


def _with_clips(nodes: list[ir.Node]) -> list[ir.Node]:
    while (follower := sole_consumer(nodes[-1].outputs[0])) and clip_bounds(follower):
        nodes = [*nodes, follower]
    return nodes


def _is_function_of(node: ir.Node, values: set[ir.Value]) -> bool:
    """Whether each element of the output depends on that element of `values` and on its channel alone."""
    operands, shape = computed_inputs(node), shape_of(node.outputs[0])
    if node.op_type not in TABULATED or attribute(node, "training_mode") or not set(operands) <= values:
        return False
    if node.op_type == "BatchNormalization":
        return operands == [node.inputs[0]]
    constants = [array for array in map(constant_of, node.inputs) if array is not None]
    return shape == shape_of(operands[0]) and all(fits_table(array, shape) for array in constants)


def _function_from(first: ir.Node, taken: set[ir.Node]) -> list[ir.Node]:
    nodes, values = [first], {*computed_inputs(first), first.outputs[0]}
    for node in nodes:
        for reader in node.outputs[0].consumers():
            if reader not in nodes and reader not in taken and _is_function_of(reader, values):
                nodes.append(reader)
                values.add(reader.outputs[0])
    return nodes


def is_mean_of_bins(unit: Unit) -> bool:
    """A product that turns a Softmax into one number, as YOLOv8's boxes end. Its weights are the bins' places."""
    node = unit.head
    is_single = has_weights(node) and shape_of(node.outputs[0])[channel_axis(node)] == 1
    return is_single and comes_from(node.inputs[0], "Softmax")


def is_norm(node: ir.Node) -> bool:
    return node.op_type == "LayerNormalization"


def inner_values(units: Sequence[Unit]) -> set[ir.Value]:
    """The tensors that still have a layer with weights ahead of them."""
    inner: set[ir.Value] = set()
    for unit in reversed(units):
        if (has_weights(unit.head) and not is_mean_of_bins(unit)) or not inner.isdisjoint(unit.outputs):
            inner.update(unit.inputs)
    return inner


def quantized_values(units: Sequence[Unit]) -> list[ir.Value]:
    """The tensors that are stored as integers, or at least read as such."""
    integer = (unit for unit in units if unit.kind != "float")
    touched = (value for unit in integer for value in (*unit.inputs, *(() if unit.gives_floats else unit.outputs)))
    return list(dict.fromkeys(value for value in touched if is_real(value) and is_used(value)))
