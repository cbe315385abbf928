"""Applies a squeeze-and-excite gate to the weights of the pointwise convolution that follows it, and not to the image.

Fires in FP32, for one image with many more pixels than the convolution has filters. Never if the gated image is read
elsewhere. The weights are then computed in each run, which no quantizer takes, so this is not part of `economize`.
"""

import math

import onnx_ir as ir

from netkiln.model.graph import absorb, constant_of, shape_of
from netkiln.passes.economy.products import pointwise_weights
from netkiln.passes.economy.views import private_producer
from netkiln.passes.editor import Editor, remove_dead

# Each weight is also moved to its place in a panel, which costs more than gating a value of the image.
_PIXELS_PER_FILTER = 16


def gate_weights(graph: ir.Graph) -> None:
    editor = Editor(graph)
    for conv in list(graph):
        if not pointwise_weights(conv) or not (product := private_producer(conv.inputs[0])) or product.op_type != "Mul":
            continue
        shape, weights = shape_of(conv.inputs[0]), conv.inputs[1]
        filters, depth, *ones = shape_of(weights)
        if shape[0] > 1 or math.prod(shape[2:]) < _PIXELS_PER_FILTER * filters:
            continue
        for image, gate in (product.inputs, product.inputs[::-1]):
            if shape_of(image) == shape and shape_of(gate) == (1, depth, *ones) and constant_of(gate) is None:
                gated = editor.add(conv, "Mul", [weights, gate])
                absorb(gated, product)
                conv.replace_input_with(0, image)
                conv.replace_input_with(1, gated.outputs[0])
    remove_dead(graph)
