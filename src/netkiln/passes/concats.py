"""Moves a layer that treats each channel by itself from behind a Concat of channels to each of its inputs.

There it folds into the convolutions that feed the Concat, and the parts reach it on similar scales.

Fires when nothing else reads the Concat, and some part comes straight from a convolution that nothing else reads.
"""

import numpy as np
import onnx_ir as ir

from netkiln.model.graph import absorb, attribute, constant_of, shape_of, sole_consumer
from netkiln.ops import CONVOLUTIONS, EPILOGUES
from netkiln.passes.editor import Editor
from netkiln.passes.integer.tables import fits_table


def hoist_over_concats(graph: ir.Graph) -> bool:
    """Returns whether anything moved."""
    editor, moved = Editor(graph), False
    for node in list(graph):
        if node.op_type == "Concat" and _joins_convolutions(node):
            while (follower := sole_consumer(node.outputs[0])) and _is_by_channel(follower, node.outputs[0]):
                _hoist(editor, node, follower)
                moved = True
    return moved


def _joins_convolutions(concat: ir.Node) -> bool:
    if attribute(concat, "axis") % len(shape_of(concat.outputs[0])) != 1:
        return False
    makers = (value.producer() for value in concat.inputs if value and sole_consumer(value))
    return any(node and node.op_type in CONVOLUTIONS for node in makers)


def _is_by_channel(node: ir.Node, source: ir.Value) -> bool:
    if node.op_type not in EPILOGUES or node.inputs[0] is not source or attribute(node, "training_mode"):
        return False
    arrays, shape = [constant_of(value) for value in node.inputs[1:] if value], shape_of(source)
    if shape_of(node.outputs[0]) != shape:
        return False
    return all(a is not None and (node.op_type == "BatchNormalization" or fits_table(a, shape)) for a in arrays)


def _hoist(editor: Editor, concat: ir.Node, layer: ir.Node) -> None:
    rank, start = len(shape_of(concat.outputs[0])), 0
    for index, part in enumerate(concat.inputs):
        assert part is not None
        stop = start + shape_of(part)[1]
        copy = editor.node(layer.op_type, [part, *layer.inputs[1:]], f"{layer.name}.part{index}")
        copy.attributes.update(layer.attributes)
        copy.outputs[0].type, copy.outputs[0].shape = part.type, part.shape
        for place, array in enumerate(map(constant_of, layer.inputs)):
            if place and array is not None and array.size > 1:
                own = array.ravel()[start:stop]
                trailing = 0 if layer.op_type == "BatchNormalization" else rank - 2
                editor.set_input(copy, place, f"operand{place}", np.reshape(own, (-1, *[1] * trailing)))
        editor.graph.insert_before(concat, copy)
        concat.replace_input_with(index, copy.outputs[0])
        start = stop
    absorb(concat, layer)
    editor.take_over(layer.outputs[0], concat.outputs[0])
    editor.graph.remove(layer, safe=True)
