"""Turns a QDQ graph into a float one with the same weights, and no rounding between its layers.

Quantizers leave a ReLU out where the grid after it starts at zero, so a Clip to such a grid's range stays. Where
integers are read at another scale than they were written at, a Mul stays.
Integers that do not go straight from a constant or a QuantizeLinear into a DequantizeLinear are left as they are.
"""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from netkiln.model import Model
from netkiln.ops import ADDITIONS, PRODUCTS
from netkiln.ops.weights import real_values
from netkiln.passes.editor import Editor, remove_dead
from netkiln.passes.integer.grids import grid_of


def dequantized(model: Model) -> Model:
    graph = model.graph.clone()
    editor = Editor(graph)
    for node in graph:
        if node.op_type != "DequantizeLinear" or node.inputs[0] is None:
            continue
        quantize = node.inputs[0].producer()
        if (weights := real_values(node.outputs[0])) is not None:
            editor.bypass(node, editor.constant(f"{node.name}.value", weights))
        elif quantize and quantize.op_type == "QuantizeLinear" and (source := quantize.inputs[0]):
            editor.bypass(node, _unrounded(editor, source, quantize, node))
    remove_dead(graph)
    return replace(model, graph=graph, card=model.card.replace(quantization=None))


def _unrounded(editor: Editor, value: ir.Value, quantize: ir.Node, dequantize: ir.Node) -> ir.Value:
    """What the pair makes of a value, but for rounding."""
    written, read, maker = grid_of(quantize), grid_of(dequantize), value.producer()
    if written is None or read is None:
        return value
    is_fused = maker is not None and maker.op_type in PRODUCTS | ADDITIONS | {"Clip"}
    if is_fused and written.is_scalar and written.zero == (integers := np.iinfo(written.dtype)).min:
        bounds = (np.array(x, np.float32) for x in (0, (integers.max - integers.min) * written.scale.item()))
        value = editor.add(dequantize, "Clip", [value, *bounds]).outputs[0]
    if ((gain := np.asarray(read.scale / written.scale, np.float32)) != 1).any():
        value = editor.add(dequantize, "Mul", [value, gain]).outputs[0]
    return value
