"""A TensorFlow graph as plain NodeDefs by name, which can be studied and edited without running anything."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from netkiln.model.graph import unique_name

NodeDef = Any
Nodes = dict[str, NodeDef]
# A node's name, and the index of one of its outputs.
Port = tuple[str, int]

LAYERS = {"Conv2D", "Conv3D", "DepthwiseConv2dNative", "Conv2DBackpropInput", "MatMul", "_FusedConv2D"}
BATCH_NORMS = {"FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"}
VARIABLES = {"Variable", "VariableV2", "VarHandleOp"}
# At inference, each of these hands on its first input.
PASSING = {
    *("Identity", "RefIdentity", "StopGradient", "PreventGradient", "Snapshot", "CheckNumerics", "EnsureShape"),
    *("Print", "PlaceholderWithDefault", "ReadVariableOp"),
}


def port_of(reference: str) -> Port:
    name, _, index = reference.lstrip("^").partition(":")
    return name, int(index or 0)


def reference_to(port: Port) -> str:
    return f"{port[0]}:{port[1]}" if port[1] else port[0]


def operands(node: NodeDef) -> list[Port]:
    """The data inputs, without the control inputs."""
    return [port_of(reference) for reference in node.input if not reference.startswith("^")]


def make_node(name: str, op: str, inputs: Iterable[str] = ()) -> NodeDef:
    return tf.compat.v1.NodeDef(name=name, op=op, input=inputs)


def make_constant(name: str, value: Any, dtype: Any = None) -> NodeDef:
    node = make_node(name, "Const")
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, dtype))
    return node


def source_of(nodes: Nodes, port: Port) -> Port:
    """Where a tensor comes from, looking through the nodes that only hand it on."""
    for _ in nodes:
        if nodes[port[0]].op not in PASSING | {"IdentityN"}:
            break
        port = operands(nodes[port[0]])[port[1]]
    return port


def readers_of(nodes: Nodes, counts: Callable[[NodeDef, int], bool] = lambda node, index: True) -> dict[str, list[str]]:
    """For each node, those that read it. `counts` is given a node and the index of the output that is read."""
    readers = defaultdict(list)
    for node in nodes.values():
        for name, index in operands(node):
            if name in nodes and counts(nodes[name], index):
                readers[name].append(node.name)
    return readers


def reach(starts: Iterable[str], step: Callable[[str], Iterable[str]]) -> set[str]:
    """The starts, and all that any number of steps lead to."""
    seen, waiting = set(starts), list(starts)
    while waiting:
        fresh = set(step(waiting.pop())) - seen
        seen |= fresh
        waiting += fresh
    return seen


def flatten(graph: Any) -> Nodes:
    """Calls are replaced by the function's nodes, and an If by Switch and Merge."""
    library = {function.signature.name: function for function in graph.library.function}
    flat = _Flattener(library, {node.name for node in graph.node})
    for node in graph.node:
        flat.add(node)
    return flat.nodes


class _Flattener:
    def __init__(self, library: dict[str, Any], taken: set[str]) -> None:
        self.nodes: Nodes = {}
        self._library, self._taken = library, taken

    def add(self, node: NodeDef) -> None:
        arguments = [reference for reference in node.input if not reference.startswith("^")]
        if node.op in ("PartitionedCall", "StatefulPartitionedCall"):
            node = make_node(node.name, "IdentityN", self._call(node.attr["f"].func.name, arguments))
        elif node.op in self._library:
            node = make_node(node.name, "IdentityN", self._call(node.op, arguments))
        elif node.op in ("If", "StatelessIf"):
            node = make_node(node.name, "IdentityN", self._branch(node, arguments[0], arguments[1:]))
        self.nodes[node.name] = node

    def _call(self, name: str, arguments: Sequence[str]) -> list[str]:
        """Adds a function's nodes under their own names where those are free, and returns its results."""
        function = self._library[name]
        bound = {declared.name: given for declared, given in zip(function.signature.input_arg, arguments, strict=True)}
        inner = {node.name: (self._claim(node.name), node) for node in function.node_def}

        def flat(reference: str) -> str:
            if reference in bound:
                return bound[reference]
            producer, output, *index = reference.split(":")
            renamed, node = inner[producer]
            return f"{renamed}:{self._first_index(node, output) + int(index[0] if index else 0)}"

        for renamed, node in inner.values():
            copy = make_node(renamed, node.op, [flat(item) for item in node.input if not item.startswith("^")])
            for key, value in node.attr.items():
                copy.attr[key].CopyFrom(value)
            self.add(copy)
        return [flat(function.ret[result.name]) for result in function.signature.output_arg]

    def _branch(self, node: NodeDef, condition: str, arguments: Sequence[str]) -> list[str]:
        def switched(reference: str, side: int) -> str:
            return f"{self._new(f'{node.name}/Switch', 'Switch', [reference, condition])}:{side}"

        sides = []
        for side, key in enumerate(("else_branch", "then_branch")):
            results = self._call(node.attr[key].func.name, [switched(argument, side) for argument in arguments])
            sides.append([switched(result, side) for result in results])
        return [self._new(f"{node.name}/Merge", "Merge", pair) for pair in zip(*sides, strict=True)]

    def _first_index(self, node: NodeDef, output: str) -> int:
        """Inside a function, a node's outputs go by the names in its operator's definition, and may be lists."""
        definition = self._library[node.op].signature if node.op in self._library else op_def_registry.get(node.op)
        index = 0
        for declared in definition.output_arg if definition else ():
            if declared.name == output:
                break
            if declared.number_attr:
                index += node.attr[declared.number_attr].i
            else:
                index += len(node.attr[declared.type_list_attr].list.type) if declared.type_list_attr else 1
        return index

    def _new(self, wanted: str, op: str, inputs: Sequence[str]) -> str:
        name = self._claim(wanted)
        self.nodes[name] = make_node(name, op, inputs)
        return name

    def _claim(self, wanted: str) -> str:
        self._taken.add(name := unique_name(wanted, self._taken))
        return name
