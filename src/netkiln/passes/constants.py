"""Replaces a node by its result when all its inputs are constants, or when it reads only a shape.

Never folds DequantizeLinear, which is how a quantized graph stores its weights, nor a random operator, nor a node
that ONNX Runtime cannot run.
"""

import math

import numpy as np
import onnx
import onnx_ir as ir

from netkiln.errors import UnsupportedError
from netkiln.model.graph import MISSING, Array, attribute, constant_of, dtype_of, shape_of
from netkiln.ops import RESHAPES
from netkiln.ops.evaluate import evaluate
from netkiln.passes.editor import Editor

_KEPT = {"DequantizeLinear", "Dropout", "Bernoulli", "Multinomial"}


def fold_constants(graph: ir.Graph) -> None:
    editor = Editor(graph)
    for node in graph:
        fold_constant(editor, node)


def fold_constant(editor: Editor, node: ir.Node) -> bool:
    """Folds one node if it can be, and says whether it was."""
    arrays = _results(node)
    if arrays is None:
        return False
    for output, array in zip(node.outputs, arrays, strict=True):
        constant = editor.constant(f"{output.name}.value", array)
        if output.is_graph_output():
            # An output stays a computed value, so that every engine has somewhere to write it.
            copy = editor.node("Identity", [constant], f"{node.name}.copy")
            copy.outputs[0].type, copy.outputs[0].shape = constant.type, constant.shape
            editor.graph.insert_before(node, copy)
            for reader, index in output.uses():
                reader.replace_input_with(index, constant)
            editor.take_over(output, copy.outputs[0])
        else:
            editor.take_over(output, constant)
    editor.graph.remove(node, safe=True)
    return True


def _results(node: ir.Node) -> list[Array] | None:
    if node.op_type == "Shape":
        return [np.array(shape_of(node.inputs[0])[attribute(node, "start", 0) : attribute(node, "end")], np.int64)]
    if node.op_type == "Size":
        return [np.array(math.prod(shape_of(node.inputs[0])), np.int64)]
    if node.op_type in _KEPT or node.op_type.startswith("Random") or MISSING in node.metadata_props:
        return None
    if any(value is not None and value.const_value is None for value in node.inputs):
        return None
    output = node.outputs[0]
    if node.op_type == "Identity" and output.is_graph_output() and not output.uses():
        return None
    arrays = [constant_of(value) for value in node.inputs]
    if output.shape is not None:
        if math.prod(shape_of(output)) * dtype_of(output).itemsize >= onnx.checker.MAXIMUM_PROTOBUF:
            return None
        if dtype_of(output).isbuiltin == 2 and node.op_type not in RESHAPES:
            return None  # ONNX Runtime cannot hand back types that numpy lacks, such as int4.
        if node.op_type in RESHAPES and arrays[0] is not None:
            return [arrays[0].reshape(shape_of(output))]
    try:
        results = evaluate(node, arrays)
    except UnsupportedError:
        return None
    return results if all(isinstance(result, np.ndarray) for result in results) else None
