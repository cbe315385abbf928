"""Puts a conversion wherever a tensor crosses between the reduced part of a graph and the rest."""

from collections.abc import Callable, Collection, Iterable

import onnx_ir as ir

from netkiln.compress.fp16.record import CONVERSION
from netkiln.model.graph import name_of
from netkiln.passes.editor import Editor

# Given a tensor and whether it is entering the reduced part, the node that converts it.
Converter = Callable[[ir.Value, bool], ir.Node]


def convert_at_borders(
    editor: Editor, values: Iterable[ir.Value], inside: Collection[ir.Node], converter: Converter
) -> list[str]:
    """The graph's inputs and outputs lie outside, and keep their names. Returns the names of the new tensors."""
    graph, copies = editor.graph, []
    for value in list(values):
        producer = value.producer()
        entering = producer not in inside
        readers = [(node, index) for node, index in value.uses() if (node in inside) == entering]
        leaves_graph = not entering and value.is_graph_output()
        if not readers and not leaves_graph:
            continue
        node = converter(value, entering)
        node.metadata_props[CONVERSION] = "true"
        converted = node.outputs[0]
        converted.shape = value.shape
        copies.append(name_of(converted))
        if producer:
            graph.insert_after(producer, node)
        else:
            graph.insert_before(graph.node(0), node)
        for reader, index in readers:
            reader.replace_input_with(index, converted)
        if leaves_graph:
            graph.outputs[graph.outputs.index(value)] = converted
            value.name, converted.name = converted.name, value.name
    return copies
