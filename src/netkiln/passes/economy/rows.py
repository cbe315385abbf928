"""Computes only the rows that a Slice or a Gather keeps, as a transformer's classifier keeps one token.

The selection moves back through the layers that treat each row by itself and whose rows nothing else reads. Fires if
it keeps at most half of the rows, and a matrix product is among those layers.
"""

import numpy as np
import onnx_ir as ir

from netkiln.model.graph import attribute, computed_inputs, constant_of, input_of, integers, shape_of
from netkiln.ops import ELEMENTWISE, SOFTMAXES, VIEWS, operator_of
from netkiln.ops.axes import sliced
from netkiln.passes.economy.views import set_length, source_axis
from netkiln.passes.editor import Editor, make_identity

_ALONG_AXES = SOFTMAXES | {"LayerNormalization"}
# For a node's input, by its position: the axis of the rows.
_Reads = dict[tuple[ir.Node, int], int]


def compute_selected_rows(graph: ir.Graph) -> None:
    editor = Editor(graph)
    for node in list(graph):
        if not (selection := _selection(node)):
            continue
        axis, rows = selection
        layers, reads = _region(graph, node, axis)
        if not any(layer.op_type == "MatMul" for layer in layers):
            continue
        for (reader, index), along in reads.items():
            if (value := reader.inputs[index]) and value.producer() not in layers:
                reader.replace_input_with(index, _narrowed(editor, value, along, rows, reader))
        for layer, along in layers.items():
            set_length(editor, layer, along, len(rows))
        if node.op_type == "Gather":
            editor.set_input(node, 1, "row", np.zeros(shape_of(node.inputs[1]), np.int64))
        elif source := node.inputs[0]:
            make_identity(node, source)


def _selection(node: ir.Node) -> tuple[int, range] | None:
    """The axis, and the neighbouring rows that are kept along it."""
    if node.op_type not in ("Gather", "Slice") or computed_inputs(node) != [node.inputs[0]]:
        return None
    shape, starts = shape_of(node.inputs[0]), constant_of(node.inputs[1])
    assert starts is not None
    if starts.size != 1 or 0 in shape_of(node.outputs[0]):
        return None
    if node.op_type == "Gather":
        axis, count = attribute(node, "axis", 0) % len(shape), 1
    elif len(axes := sliced(node)) == 1 and ((steps := constant_of(input_of(node, 4))) is None or steps.item() == 1):
        axis, count = axes[0], shape_of(node.outputs[0])[axes[0]]
    else:
        return None
    if not -shape[axis] <= starts.item() < shape[axis] or 2 * count > shape[axis]:
        return None
    first = starts.item() % shape[axis]
    return axis, range(first, first + count)


def _region(graph: ir.Graph, selection: ir.Node, axis: int) -> tuple[dict[ir.Node, int], _Reads]:
    """The layers that need compute only the selected rows, each with its output's axis, and what reads only those."""
    layers: dict[ir.Node, int] = {}
    reads: _Reads = {(selection, 0): axis}
    for node in reversed(graph):
        wanted = {reads.get((use.node, use.idx)) for use in node.outputs[0].uses()}
        if len(wanted) != 1 or len(node.outputs) > 1 or node.outputs[0].is_graph_output():
            continue
        if (along := wanted.pop()) is not None and (sources := _rows_of_inputs(node, along)):
            layers[node] = along
            reads |= {(node, index): source for index, source in sources.items()}
    return layers, reads


def _rows_of_inputs(node: ir.Node, axis: int) -> dict[int, int]:
    """The axis of each input that has the output's rows. Empty if a row of the output reads other rows too."""
    from_end = len(shape_of(node.outputs[0])) - axis
    shapes = {index: shape_of(value) for index, value in enumerate(node.inputs) if value}
    if node.op_type in VIEWS:
        source = source_axis(node, axis)
        return {} if source is None else {0: source}
    if node.op_type == "MatMul":
        return {0: len(shapes[0]) - 2} if from_end == 2 and min(map(len, shapes.values())) > 1 else {}
    if node.op_type in ELEMENTWISE or (node.op_type in _ALONG_AXES and axis not in operator_of(node).axes(node)):
        return {i: len(s) - from_end for i, s in shapes.items() if len(s) >= from_end and s[-from_end] > 1}
    return {}


def _narrowed(editor: Editor, value: ir.Value, axis: int, rows: range, reader: ir.Node) -> ir.Value:
    if (array := constant_of(value)) is not None:
        return editor.constant(f"{value.name}.rows", array.take(rows, axis))
    # Right after its producer, the slice is ready for any product that takes it as a residual.
    producer = value.producer()
    node = editor.add(reader, "Slice", [value, integers(rows.start), integers(rows.stop), integers(axis)])
    editor.graph.remove(node)
    if producer:
        editor.graph.insert_after(producer, node)
    else:
        editor.graph.insert_before(editor.graph[0], node)
    return node.outputs[0]
