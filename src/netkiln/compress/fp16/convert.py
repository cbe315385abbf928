"""Changes a graph's type between FP32 and FP16, and nothing else."""

import numpy as np
import onnx
import onnx_ir as ir

from netkiln.compress.fp16.borders import convert_at_borders
from netkiln.compress.fp16.record import CONVERSION, KEPT, extend_record
from netkiln.compress.fp16.rules import is_float
from netkiln.model import Model
from netkiln.model.graph import OPSET, attribute, constant_of, name_of, set_attributes
from netkiln.ops import ELEMENTWISE, where
from netkiln.passes.dead import remove_dead
from netkiln.passes.editor import Editor, values_of

_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
# Only the first input of these is data; the other floats are settings, such as a Resize's scales.
_WITH_SETTINGS = where(lambda record: record.scale == "first") - ELEMENTWISE
# A tiny constant in one of these guards a division, so it must not become zero.
_GUARDS = where(lambda record: record.scale == "all") & ELEMENTWISE


def is_fp16(model: Model) -> bool:
    """Whether any layer gives FP16. A graph that only stores its weights that way computes in FP32."""
    return any(value.dtype == _HALF for node in model.graph for value in node.outputs)


def to_half(model: Model) -> Model:
    """A copy in FP16, but for its inputs, its outputs and the layers that are marked or have no FP16 form."""
    model = model.copy()
    graph, editor = model.graph, Editor(model.graph)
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

    extend_record(graph, {}, convert_at_borders(editor, floats, set(inside), cast))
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
    pairs = [*zip(inputs, schema.inputs, strict=False), *zip(node.outputs, schema.outputs, strict=False)]
    takes_halves = all("tensor(float16)" in formal.types for value, formal in pairs if is_float(value))
    settings = node.inputs[len(inputs) :]
    return takes_halves and all(constant_of(value) is not None for value in settings if is_float(value))
