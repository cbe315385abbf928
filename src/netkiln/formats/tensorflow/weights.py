"""Rearranges constant weights once, at loading. Quantized ones stay integers behind their DequantizeLinear."""

import numpy as np
import onnx_ir as ir

from netkiln.model.graph import Array, attribute, constant_of, input_of, set_attributes, shape_of
from netkiln.ops.evaluate import evaluate
from netkiln.passes.constants import fold_constant
from netkiln.passes.dead import remove_dead
from netkiln.passes.editor import Editor

_REARRANGING = ("Transpose", "Reshape", "Squeeze", "Unsqueeze", "Gather")


def rearrange_weights(graph: ir.Graph) -> None:
    editor = Editor(graph)
    # With float activations, integer weights were only a way to make the file smaller.
    is_float = all(node.op_type != "QuantizeLinear" for node in graph)
    for node in graph:
        arrays = [constant_of(value) for value in node.inputs]
        if node.op_type == "DequantizeLinear" and is_float and arrays[0] is not None:
            editor.take_over(node.outputs[0], editor.constant(f"{node.name}.value", evaluate(node, arrays)[0]))
        elif node.op_type != "QuantizeLinear" and not fold_constant(editor, node) and node.op_type in _REARRANGING:
            _move_before_dequantize(editor, node)
    remove_dead(graph)


def _move_before_dequantize(editor: Editor, node: ir.Node) -> None:
    dequantize = node.inputs[0].producer() if node.inputs[0] is not None else None
    if dequantize is None or dequantize.op_type != "DequantizeLinear":
        return
    integers, scale = map(constant_of, dequantize.inputs[:2])
    if integers is None or scale is None or any(constant_of(value) is None for value in node.inputs[1:]):
        return
    axis = None
    if scale.size > 1:
        # Each element is tagged with the index of its scale, to see which axis those end up along.
        tags: Array = np.indices(integers.shape, sparse=True)[int(attribute(dequantize, "axis", 1))]
        tags = _rearranged(node, np.broadcast_to(tags.astype(np.int32), integers.shape))
        places: tuple[Array, ...] = np.indices(tags.shape, sparse=True)
        fitting = (at for at, along in enumerate(places) if (along == tags).all())
        if (axis := next(fitting, None)) is None:
            return
    moved = editor.constant(f"{dequantize.name}.integers", _rearranged(node, integers))
    node.op_type = "DequantizeLinear"
    node.attributes.clear()
    set_attributes(node, axis=axis)
    node.resize_inputs(3)
    for index, value in enumerate((moved, dequantize.inputs[1], input_of(dequantize, 2))):
        node.replace_input_with(index, value)


def _rearranged(node: ir.Node, array: Array) -> Array:
    if node.op_type == "Transpose":
        return array.transpose(attribute(node, "perm"))
    if node.op_type == "Gather":
        return np.take(array, np.asarray(constant_of(node.inputs[1])), attribute(node, "axis", 0))
    return array.reshape(shape_of(node.outputs[0]))
