"""Folds the chosen powers of two into weights and biases. In FP32 that changes no bit of any output."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from netkiln.compress.fp16.borders import convert_at_borders
from netkiln.compress.fp16.exponents import Scaling
from netkiln.compress.fp16.record import KEPT, extend_record, read_record
from netkiln.model.graph import constant_of, name_of
from netkiln.passes.dead import remove_dead
from netkiln.passes.editor import Editor


def apply_scaling(graph: ir.Graph, scaling: Scaling) -> None:
    """Edits the graph in place. Its inputs, its outputs and the layers kept in FP32 stay in the true scale."""
    editor = Editor(graph)
    for node, reason in scaling.kept.items():
        node.metadata_props[KEPT] = reason
    inside = [node for node in graph if node not in scaling.kept]
    for node in inside:
        _scale_constants(editor, node, scaling)
    scaled = {value: exponent for value, exponent in scaling.exponents.items() if exponent}
    copies = _scale_at_borders(editor, scaled, set(inside))
    stored = {name_of(value): scaled[value] for node in inside for value in node.outputs if value in scaled}
    extend_record(graph, stored, copies)
    remove_dead(graph)


def scaled_ports(graph: ir.Graph) -> dict[ir.Value, int]:
    """The inputs and outputs that are not in their true scale, as when a repaired graph has been cut."""
    exponents = read_record(graph).exponents
    return {value: exponent for value in (*graph.inputs, *graph.outputs) if (exponent := exponents.get(name_of(value)))}


def unscale_ports(graph: ir.Graph) -> None:
    """Edits an FP32 graph in place."""
    ports = scaled_ports(graph)
    extend_record(graph, {name_of(value): -exponent for value, exponent in ports.items()}, [])
    copies = _scale_at_borders(Editor(graph), ports, set(graph))
    extend_record(graph, {name_of(value): ports[value] for value in ports if value.producer()}, copies)


def _scale_at_borders(editor: Editor, exponents: Mapping[ir.Value, int], inside: set[ir.Node]) -> list[str]:
    def multiply(value: ir.Value, entering: bool) -> ir.Node:
        name = f"{value.name}.{'scaled' if entering else 'unscaled'}"
        exponent = exponents[value] if entering else -exponents[value]
        node = editor.node("Mul", [value, editor.constant(f"{name}.by", np.array(2.0**exponent, np.float32))], name)
        node.outputs[0].dtype = ir.DataType.FLOAT
        return node

    return convert_at_borders(editor, exponents, inside, multiply)


def _scale_constants(editor: Editor, node: ir.Node, scaling: Scaling) -> None:
    rule, exponents = scaling.rules[node], scaling.exponents
    changes = dict.fromkeys(rule.shared, exponents.get(node.outputs[0], 0))
    if rule.weights is not None and rule.source is not None and (source := node.inputs[rule.source]):
        changes[rule.weights] = exponents[node.outputs[0]] - exponents[source]
    for index, exponent in changes.items():
        value = node.inputs[index]
        if exponent and (array := constant_of(value)) is not None:
            with np.errstate(over="ignore"):  # A bound of 3.4e38 stands for infinity anyway.
                node.replace_input_with(index, editor.constant(f"{name_of(value)}.scaled", np.ldexp(array, exponent)))
