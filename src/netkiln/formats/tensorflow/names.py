"""Gives layers and tensors the names that they have in the source, in place of tf2onnx's."""

import re
from collections.abc import Sequence

import onnx_ir as ir

from netkiln.formats.tensorflow.exchange import UNNAMED
from netkiln.model.graph import ABSORBED, computed_inputs, name_of, shape_of, unique_name

_ROLES = {"QuantizeLinear": "quantized", "DequantizeLinear": "dequantized"}


def move_names_off_transposes(graph: ir.Graph) -> None:
    """Where a layer became several nodes, its name may be on the last Transpose, which is about to go."""
    for node in graph:
        leader = node.inputs[0].producer() if node.op_type == "Transpose" and node.inputs[0] is not None else None
        if leader is not None and not _is_named(leader) and _is_named(node):
            node.name, leader.name = leader.name, node.name


def restore_names(graph: ir.Graph, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """A node and its output share a name. A node that the source has no name for is called after a neighbour."""
    _sort(graph)
    ends = dict(zip((*graph.inputs, *graph.outputs), (*inputs, *outputs), strict=True))
    layers: dict[ir.Node, str] = {}
    wanted: dict[ir.Node, str] = {}
    for node in graph:
        source = next(iter(computed_inputs(node)), None)
        leader = source.producer() if source is not None else None
        if _is_named(node):
            layers[node] = wanted[node] = name_of(node)
        else:
            layers[node] = layers[leader] if leader else _of_weights(node) if source is None else ends[source]
            wanted[node] = f"{layers[node]}.{_ROLES.get(node.op_type, node.op_type.lower())}"

    node_names: set[str] = set()
    value_names = set(ends.values())
    for node, name in wanted.items():
        node.name = name = _claim(name, node_names)
        node.metadata_props.pop(ABSORBED, None)
        for index, value in enumerate(node.outputs):
            own = f"{name}:{index}" if index else name
            value.name = ends.get(value) or _claim(f"{own}.inner" if own in ends.values() else own, value_names)
    for value in graph.inputs:
        value.name = ends[value]
    _name_constants(graph, value_names | node_names)


def _is_named(node: ir.Node) -> bool:
    return not name_of(node).startswith(UNNAMED) and node.op_type not in _ROLES


def _sort(graph: ir.Graph) -> None:
    """Depth first from the outputs, which keeps a branch together and puts weights just before their layer."""
    ordered: dict[ir.Node, None] = {}
    waiting = [node for value in reversed(graph.outputs) if (node := value.producer())]
    while waiting:
        if leaders := [node for node in waiting[-1].predecessors() if node not in ordered]:
            waiting += reversed(leaders)
        else:
            ordered.setdefault(waiting.pop())
    graph.extend(ordered)


def _of_weights(node: ir.Node) -> str:
    reader = next(filter(_is_named, node.successors()), None)
    role = "bias" if len(shape_of(node.outputs[0])) == 1 else "weight"
    return f"{reader.name}.{role}" if reader else role


def _name_constants(graph: ir.Graph, taken: set[str]) -> None:
    graph.initializers.clear()
    for node in graph:
        for index, value in enumerate(node.inputs):
            if value is not None and value.const_value is not None and not value.is_initializer():
                own = name_of(value).partition(":")[0]
                is_made = own.startswith(UNNAMED) or re.search(r"__\d+", own)
                value.name = _claim(f"{node.name}.{index}" if is_made else own, taken)
                graph.register_initializer(value)


def _claim(wanted: str, taken: set[str]) -> str:
    taken.add(name := unique_name(wanted, taken))
    return name
