"""Turns a QDQ graph into a float one with the same weights, and no rounding between its layers.

Quantizers leave a ReLU out where the grid after it starts at zero, so a Clip to such a grid's range stays.
Integers that do not go straight from a constant or a QuantizeLinear into a DequantizeLinear are left as they are.
"""

from dataclasses import replace

import numpy as np

from netkiln.model import Model
from netkiln.ops import ADDITIONS, PRODUCTS
from netkiln.ops.weights import real_values
from netkiln.passes.editor import Editor, remove_dead, rewire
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
            grid, maker = grid_of(quantize), source.producer()
            is_fused = maker is not None and maker.op_type in PRODUCTS | ADDITIONS
            if is_fused and grid and grid.is_scalar and grid.zero == (integers := np.iinfo(grid.dtype)).min:
                bounds = np.array([0, (integers.max - integers.min) * grid.scale.item()], np.float32)
                rewire(node, "Clip", [source, *(editor.constant(f"{node.name}.bound", np.array(x)) for x in bounds)])
            else:
                editor.bypass(node, source)
    remove_dead(graph)
    return replace(model, graph=graph, card=model.card.replace(quantization=None))
