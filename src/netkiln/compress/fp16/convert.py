"""Rewrites a graph: its type between FP32 and FP16, and its scales, which in FP32 changes no bit of any output."""

from collections.abc import Callable, Collection, Iterable, Mapping

import numpy as np
import onnx
import onnx_ir as ir

from netkiln.compress.fp16.exponents import Scaling
from netkiln.compress.fp16.groups import is_float
from netkiln.compress.fp16.indices import layers_on_indices
from netkiln.compress.fp16.record import CONVERSION, KEPT, extend_record, read_record
from netkiln.model import Model
from netkiln.model.graph import OPSET, attribute, constant_of, name_of, set_attributes
from netkiln.ops import ELEMENTWISE, where
from netkiln.passes.editor import Editor, remove_dead, values_of

_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
# Only the first input of these is data; the other floats are settings, such as a Resize's scales.
_WITH_SETTINGS = where(lambda record: record.scale == "first") - ELEMENTWISE
# A tiny constant in one of these guards a division, so it must not become zero.
_GUARDS = where(lambda record: record.scale == "all") & ELEMENTWISE
# Given a tensor and whether it is entering the reduced part, the node that converts it.
Converter = Callable[[ir.Value, bool], ir.Node]


def is_fp16(model: Model) -> bool:
    """Whether any layer gives FP16. A graph that only stores its weights that way computes in FP32."""
    return any(value.dtype == _HALF for node in model.graph for value in node.outputs)


def to_half(model: Model) -> Model:
    """A copy in FP16, but for its inputs, its outputs and the layers that are marked or have no FP16 form."""
    model = model.copy()
    graph, editor = model.graph, Editor(model.graph)
    for node, reason in layers_on_indices(graph).items():
        node.metadata_props.setdefault(KEPT, reason)
    for node in graph:
        if not _has_half_form(node):
            node.metadata_props.setdefault(KEPT, f"ONNX has no FP16 form of this {node.op_type}")
    inside = [node for node in graph if not {KEPT, CONVERSION} & node.metadata_props.keys()]
    floats = [value for value in values_of(graph) if is_float(value) and value.const_value is None]
    rounded: dict[ir.Value, ir.Value] = {}
    for node in inside:
        _round_constants(editor, node, rounded)
        _retype(node, _FLOAT, _HALF)

    def cast(value: ir.Value, entering: bool) -> ir.Node:
        dtype = _HALF if entering else _FLOAT
        node = editor.node("Cast", [value], f"{value.name}.{'half' if entering else 'float'}", to=int(dtype))
        node.outputs[0].dtype = dtype
        return node

    extend_record(graph, {}, _convert_at_borders(editor, floats, set(inside), cast))
    remove_dead(graph)
    return model


def widen(model: Model) -> Model:
    """A copy in FP32. It has the same tensors under the same names, and the weights as they were rounded."""
    model = model.copy()
    for value in (*model.graph.inputs, *model.graph.initializers.values()):
        if value.dtype == _HALF:
            if (array := constant_of(value)) is not None:
                value.const_value = ir.Tensor(array.astype(np.float32), name=value.name)
            value.type = ir.TensorType(_FLOAT)
    for node in model.graph:
        _retype(node, _HALF, _FLOAT)
    return model


def _retype(node: ir.Node, old: ir.DataType, new: ir.DataType) -> None:
    if node.op_type == "Cast" and attribute(node, "to") == old:
        set_attributes(node, to=int(new))
    for value in node.outputs:
        if value.dtype == old:
            # Copies of a Model share their type objects, so setting `dtype` would change the original too.
            value.type = ir.TensorType(new)


def _round_constants(editor: Editor, node: ir.Node, rounded: dict[ir.Value, ir.Value]) -> None:
    for index, value in enumerate(_data_inputs(node)):
        if value is None or not is_float(value) or (array := constant_of(value)) is None:
            continue
        if value not in rounded:
            with np.errstate(over="ignore"):
                halves = array.astype(np.float16)
            if node.op_type in _GUARDS and array.size == 1 and array.item() > 0:
                halves = np.maximum(halves, np.finfo(np.float16).smallest_subnormal)
            rounded[value] = editor.constant(f"{name_of(value)}.half", halves)
        node.replace_input_with(index, rounded[value])


def _data_inputs(node: ir.Node) -> list[ir.Value | None]:
    return list(node.inputs[:1] if node.op_type in _WITH_SETTINGS else node.inputs)


def _has_half_form(node: ir.Node) -> bool:
    inputs = _data_inputs(node)
    if not any(map(is_float, inputs)):
        # Such a layer takes its type from an attribute.
        return node.op_type == "Cast" or not any(map(is_float, node.outputs))
    schema = onnx.defs.get_schema(node.op_type, OPSET)
    # Constant settings stay in FP32. Computed ones, such as a grid to sample at, arrive as halves.
    inputs += [value if constant_of(value) is None else None for value in node.inputs[len(inputs) :]]
    pairs = [*zip(inputs, schema.inputs, strict=False), *zip(node.outputs, schema.outputs, strict=False)]
    return all("tensor(float16)" in formal.types for value, formal in pairs if is_float(value))


def _convert_at_borders(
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

    return _convert_at_borders(editor, exponents, inside, multiply)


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
