"""Removes layers that change nothing: Identity, Dropout, and casts, pads, reshapes or resizes to no effect.

So too a join of one tensor, and the parts of a Concat that have no elements.
Never removes a Dropout that is in training mode or whose mask is read. An output of the graph keeps its name.
"""

import onnx_ir as ir

from netkiln.model.graph import absorb, computed_inputs, constant_of, input_of, shape_of
from netkiln.model.resize import resize_taps
from netkiln.passes.editor import Editor, is_used, set_inputs


def remove_identities(graph: ir.Graph) -> None:
    editor = Editor(graph)
    for node in graph:
        if node.op_type == "Concat":
            _drop_empty_parts(node)
        source = input_of(node, 0)
        if source is None or not _is_identity(node, source):
            continue
        if editor.bypass(node, source) and (producer := source.producer()):
            absorb(producer, node)


def _drop_empty_parts(concat: ir.Node) -> None:
    parts = [part for part in concat.inputs if part and 0 not in (part.shape or ())] or concat.inputs[:1]
    set_inputs(concat, parts)


def is_live_dropout(node: ir.Node) -> bool:
    """Whether a Dropout may drop anything."""
    if input_of(node, 2) is None:
        return False
    ratio, training = constant_of(node.inputs[1]), constant_of(node.inputs[2])
    return (training is None or bool(training.any())) and (ratio is None or bool(ratio.any()))


def _is_identity(node: ir.Node, source: ir.Value) -> bool:
    match node.op_type:
        case "Identity":
            return True
        case "Dropout":
            return not is_live_dropout(node) and not any(map(is_used, node.outputs[1:]))
        case "Cast":
            return source.dtype == node.outputs[0].dtype
        case "Pad":
            pads = constant_of(node.inputs[1])
            return pads is not None and not pads.any()
        case "Resize":
            return computed_inputs(node) == [source] and not resize_taps(node)
        case "Concat" | "Max" | "Mean" | "Min" | "Sum":
            return len(node.inputs) == 1
        case "Reshape" | "Flatten" | "Expand":
            return shape_of(source) == shape_of(node.outputs[0])
    return False
