"""The edits that passes share. They keep names unique, and leave what falls out of use to `remove_dead`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from netkiln.model.graph import (
    Array,
    add_constant,
    attribute,
    constant_of,
    input_of,
    name_of,
    set_attributes,
    shape_of,
    unique_name,
)
from netkiln.ops import infer_shapes


def values_of(graph: ir.Graph) -> Iterator[ir.Value]:
    yield from graph.inputs
    yield from graph.initializers.values()
    for node in graph:
        yield from node.outputs


class Editor:
    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self._names = {value.name or "" for value in values_of(graph)} | {node.name or "" for node in graph}

    def fresh(self, wanted: str) -> str:
        """A name that no node or value has had."""
        name = unique_name(wanted, self._names)
        self._names.add(name)
        return name

    def constant(self, name: str, array: Array) -> ir.Value:
        return add_constant(self.graph, self.fresh(name), array)

    def set_input(self, node: ir.Node, index: int, role: str, array: Array) -> None:
        """Gives a node a constant of its own, so that others who shared the old one are not affected."""
        node.resize_inputs(max(len(node.inputs), index + 1))
        node.replace_input_with(index, self.constant(f"{node.name}.{role}", array))

    def node(self, op_type: str, inputs: Sequence[ir.Value | None], name: str, **attributes: Any) -> ir.Node:
        """A node with one output, not yet in the graph."""
        name = self.fresh(name)
        return ir.node(op_type, inputs, attributes, outputs=[ir.val(name)], name=name)

    def add(
        self, before: ir.Node, op_type: str, operands: Sequence[ir.Value | Array | None], **attributes: Any
    ) -> ir.Node:
        """Puts a node into the graph, named after the one that it comes before, and infers its shape."""
        name = f"{before.name}.{op_type.lower()}"
        inputs = [self.constant(f"{name}.{n}", x) if isinstance(x, np.ndarray) else x for n, x in enumerate(operands)]
        node = self.node(op_type, inputs, name, **attributes)
        self.graph.insert_before(before, node)
        infer_shapes(node)
        return node

    def take_over(self, old: ir.Value, new: ir.Value) -> None:
        """Makes `new` stand for `old`, under its name."""
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        name, old.name = name_of(old), self.fresh(f"{old.name}.replaced")
        new.name = name

    def bypass(self, node: ir.Node, source: ir.Value) -> bool:
        """Removes a node whose first output equals `source`, and returns True.

        Where the graph gives that output out and `source` must keep its own name, an Identity stays instead.
        """
        output = node.outputs[0]
        if not output.is_graph_output():
            output.replace_all_uses_with(source)
        elif source.producer() is not None and not source.is_graph_output():
            self.take_over(output, source)
        else:
            make_identity(node, source)
            return False
        self.graph.remove(node, safe=True)
        return True


def set_inputs(node: ir.Node, inputs: Sequence[ir.Value | None]) -> None:
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)


def rewire(node: ir.Node, op_type: str, inputs: Sequence[ir.Value | None], **attributes: Any) -> None:
    """Makes the node another layer, with the same name and outputs."""
    node.op_type = op_type
    node.attributes.clear()
    set_attributes(node, **attributes)
    set_inputs(node, inputs)


def resize_to(editor: Editor, resize: ir.Node, axis: int, length: int) -> None:
    """Where a Resize states its output's sizes, changes that of one axis."""
    if (sizes := constant_of(input_of(resize, 3))) is not None and sizes.size:
        rank = len(shape_of(resize.outputs[0]))
        axes = np.array(attribute(resize, "axes") or range(rank)) % rank
        editor.set_input(resize, 3, "sizes", np.where(axes == axis, length, sizes))


def make_identity(node: ir.Node, source: ir.Value) -> None:
    rewire(node, "Identity", [source])
    node.resize_outputs(1)


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def remove_dead(graph: ir.Graph) -> None:
    """Removes the nodes and constants that no output depends on. The graph keeps its inputs."""
    for node in reversed(graph):
        if not any(map(is_used, node.outputs)):
            discard(graph, node)
    for name, value in list(graph.initializers.items()):
        if not is_used(value):
            del graph.initializers[name]


def discard(graph: ir.Graph, node: ir.Node) -> None:
    """Removes a node, and the hold that it and its subgraphs have on other values."""
    for reader in with_nested(node):
        reader.resize_inputs(0)
    graph.remove(node)


def with_nested(node: ir.Node) -> Iterator[ir.Node]:
    """The node, then those in its branches or body."""
    yield node
    for entry in node.attributes.values():
        if entry.type == ir.AttributeType.GRAPH:
            yield from entry.as_graph().all_nodes()


def replace_constant(graph: ir.Graph, node: ir.Node, index: int, array: Array) -> None:
    """Another layer may share the constant, so this one gets its own. An unshared one keeps its name."""
    old = node.inputs[index]
    assert old is not None
    node.replace_input_with(index, None)
    if not old.uses():
        del graph.initializers[name_of(old)]
    node.replace_input_with(index, add_constant(graph, name_of(old), array))
