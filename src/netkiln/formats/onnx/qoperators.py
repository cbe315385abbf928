"""Rewrites ONNX Runtime's QOperator form as QDQ: each QLinear operator becomes a plain layer between DQ and Q.

Fires where scales and zero points are constants. In such a file, plain operators that move the integers get the same
pair. Never for channels-last pooling, which only ONNX Runtime's own optimiser writes.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from netkiln.formats.onnx.parse import FILE_OPSET, stored_array
from netkiln.model.graph import OPSET, Array, attribute, input_of, set_attributes
from netkiln.ops import INDEXING, OPERATORS, QUANTIZATION
from netkiln.passes.editor import Editor, remove_dead, set_inputs

MICROSOFT = "com.microsoft"

# Where the quantized operands are, each followed by its scale and zero point; and where the result's scale is.
_LAYOUTS: dict[tuple[str, str], tuple[slice, int]] = {
    ("", "QLinearConv"): (slice(0, 6, 3), 6),
    ("", "QLinearMatMul"): (slice(0, 6, 3), 6),
    (MICROSOFT, "QGemm"): (slice(0, 6, 3), 7),
    (MICROSOFT, "QLinearAdd"): (slice(0, 6, 3), 6),
    (MICROSOFT, "QLinearMul"): (slice(0, 6, 3), 6),
    (MICROSOFT, "QLinearWhere"): (slice(1, 7, 3), 7),
    (MICROSOFT, "QLinearConcat"): (slice(2, None, 3), 0),
    **{
        (MICROSOFT, f"QLinear{name}"): (slice(0, 1), 3)
        for name in ("Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool", "Softmax")
    },
}
_BIAS = {"Conv": 8, "Gemm": 6}

_Grid = tuple[Array, Array | None]


def qoperators_to_qdq(graph: ir.Graph) -> bool:
    """Works on a graph whose shapes are not yet known, and says whether it changed anything."""
    for node in graph:
        if node.domain == MICROSOFT and node.op_type in QUANTIZATION:
            node.domain, node.meta[FILE_OPSET] = "", OPSET
    if not any((node.domain, node.op_type) in _LAYOUTS for node in graph):
        return False
    editor = Editor(graph)
    for node in list(graph):
        if layout := _LAYOUTS.get((node.domain, node.op_type)):
            _unwrap(editor, node, *layout)
        elif not node.domain and node.op_type in OPERATORS and "mover" in OPERATORS[node.op_type].int8:
            _wrap_mover(editor, node)
    remove_dead(graph)
    return True


def _grid_at(node: ir.Node, index: int) -> _Grid | None:
    """The scale at this input and the zero point after it, as scalars or as vectors of one length."""
    scale, zero = stored_array(input_of(node, index)), stored_array(input_of(node, index + 1))
    if scale is None or (zero is None and input_of(node, index + 1) is not None):
        return None
    arrays = [array.reshape(()) if array.size == 1 else array for array in (scale, zero) if array is not None]
    if any(array.ndim > 1 for array in arrays) or len({array.size for array in arrays} - {1}) > 1:
        return None
    scale, *zeros = np.broadcast_arrays(*arrays)
    return scale, zeros[0] if zeros else None


def _grid_behind(value: ir.Value | None) -> _Grid | None:
    """The one scale and zero point with which a QuantizeLinear made the value."""
    node = value.producer() if value is not None else None
    grid = _grid_at(node, 1) if node and node.op_type == "QuantizeLinear" else None
    return grid if grid and not grid[0].ndim and grid[1] is not None else None


def _unwrap(editor: Editor, node: ir.Node, operands: slice, result: int) -> None:
    op_type = node.op_type.removeprefix("QLinear").removeprefix("Q")
    places = range(len(node.inputs))[operands]
    grids = [grid for place in places if (grid := _grid_at(node, place + 1))]
    gives_floats = op_type == "Gemm" and input_of(node, result) is None
    out = _grid_at(node, result)
    if not places or len(grids) < len(places) or not (out or gives_floats) or attribute(node, "channels_last"):
        return
    if out and out[1] is None:
        # With no zero point, the result has the type of the first operand.
        like = (_grid_behind(node.inputs[places[0]]) or grids[0])[1]
        if like is None:
            return
        out = out[0], np.zeros(out[0].shape, like.dtype)

    axes = {"Conv": (1, 0), "MatMul": (-2, -1), "Gemm": (0, 1 - attribute(node, "transB", 0))}.get(op_type)
    inputs = list(node.inputs[:1]) if op_type == "Where" else []
    for number, (place, grid) in enumerate(zip(places, grids, strict=True)):
        inputs.append(_dequantized(editor, node, node.inputs[place], grid, axes[number] if axes else 1))
    if op_type in _BIAS and (bias := input_of(node, _BIAS[op_type])) is not None:
        scale = grids[0][0] * grids[1][0] * np.float32(attribute(node, "alpha", 1))
        inputs.append(_dequantized(editor, node, bias, (scale, None), -1))

    node.meta[FILE_OPSET] = attribute(node, "opset", OPSET)
    node.domain, node.op_type = "", op_type
    set_attributes(node, opset=None, channels_last=None)
    set_inputs(node, inputs)
    if out:
        _quantize_output(editor, node, node.outputs[0], out)


def _wrap_mover(editor: Editor, node: ir.Node) -> None:
    """One grid serves on both sides, so the integers come out as they would have."""
    grid = _grid_behind(input_of(node, 0))
    if grid is None or grid[1] is None:
        return
    inputs = list(node.inputs)
    moved: Sequence[int] = range(len(inputs)) if OPERATORS[node.op_type].scale == "all" else [0]
    if node.op_type == "Pad":
        fill = stored_array(input_of(node, 2))
        if fill is None and input_of(node, 2) is not None:
            return
        steps = (0 if fill is None else int(fill.item())) - int(grid[1])
        inputs += [None] * (3 - len(inputs))
        inputs[2], moved = editor.constant(f"{node.name}.fill", np.asarray(grid[0] * steps)), [0]
    for index in moved:
        inputs[index] = _dequantized(editor, node, inputs[index], grid, 1)
    set_inputs(node, inputs)
    if node.op_type not in INDEXING:
        for output in node.outputs if node.op_type == "Split" else node.outputs[:1]:
            _quantize_output(editor, node, output, grid)


def _constants(editor: Editor, name: str, grid: _Grid) -> list[ir.Value]:
    parts = zip(("scale", "zero"), grid, strict=True)
    return [editor.constant(f"{name}.{role}", np.array(array)) for role, array in parts if array is not None]


def _dequantized(editor: Editor, reader: ir.Node, value: ir.Value | None, grid: _Grid, axis: int) -> ir.Value:
    name = f"{(value or reader).name}.real"
    attributes = {"axis": axis} if grid[0].ndim else {}
    node = editor.node("DequantizeLinear", [value, *_constants(editor, name, grid)], name, **attributes)
    editor.graph.insert_before(reader, node)
    return node.outputs[0]


def _quantize_output(editor: Editor, node: ir.Node, output: ir.Value, grid: _Grid) -> None:
    """The integers keep their name."""
    name = f"{output.name}.quantize"
    quantize = editor.node("QuantizeLinear", [None, *_constants(editor, name, grid)], name)
    editor.graph.insert_after(node, quantize)
    editor.take_over(output, quantize.outputs[0])
    quantize.replace_input_with(0, output)
    output.name, output.type = editor.fresh(f"{quantize.outputs[0].name}.float"), None
