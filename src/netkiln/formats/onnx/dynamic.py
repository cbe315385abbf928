"""Rewrites dynamically quantized layers as float ones, whose weights are what the file's integers stand for.

Such a layer measures its input's range at each run, and rounds the input to 8 bits. The float layer does not round it.
Fires for DynamicQuantizeLinear, ConvInteger or MatMulInteger, Cast and Mul by the product of the two scales, and for
ONNX Runtime's fused forms. Never for an integer product whose sums are used in any other way.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from netkiln.formats.onnx.parse import stored_array
from netkiln.formats.onnx.qoperators import MICROSOFT
from netkiln.model.graph import Array, input_of, name_of, sole_consumer
from netkiln.passes.editor import Editor, remove_dead


def dynamic_to_float(graph: ir.Graph) -> int:
    """Works on a graph whose shapes are not yet known, and returns the number of layers that it rewrote."""
    found = [(rule, node) for node in graph if (rule := _RULES.get((node.domain, node.op_type)))]
    if not found:
        return 0
    editor = Editor(graph)
    count = sum(rule(editor, node) for rule, node in found)
    remove_dead(graph)
    return count


def _real(
    integers: ir.Value | None, scale: ir.Value | None, zero: ir.Value | None, *, is_kernel: bool = False
) -> ir.Value | Array | None:
    """The tensor that was quantized at run time, or the weights that constants stand for."""
    source = integers.producer() if integers is not None else None
    if source is not None and source.op_type == "DynamicQuantizeLinear":
        return source.inputs[0] if tuple(source.outputs) == (integers, scale, zero) else None
    weights, scales = stored_array(integers), stored_array(scale)
    zeros = np.zeros(()) if zero is None else stored_array(zero)
    if weights is None or scales is None or zeros is None:
        return None
    if is_kernel:
        # The scale multiplies the output, so only one on its channel axis belongs to the filters.
        if scales.size > 1 and scales.shape[1 - weights.ndim :] != (len(weights), *[1] * (weights.ndim - 2)):
            return None
        scales, zeros = (array.reshape(-1, *[1] * (weights.ndim - 1)) for array in (scales, zeros))
    return np.asarray((weights.astype(np.float32) - zeros.astype(np.float32)) * scales, np.float32)


def _integer_product(editor: Editor, node: ir.Node) -> bool:
    cast = sole_consumer(node.outputs[0])
    scaling = sole_consumer(cast.outputs[0]) if cast and cast.op_type == "Cast" else None
    if cast is None or scaling is None or scaling.op_type != "Mul":
        return False
    both = next((other for other in scaling.predecessors() if other is not cast and other.op_type == "Mul"), None)
    op_type = node.op_type.removesuffix("Integer")
    for scales in (both.inputs, both.inputs[::-1]) if both and len(both.inputs) == 2 else ():
        x = _real(input_of(node, 0), scales[0], input_of(node, 2))
        weights = _real(input_of(node, 1), scales[1], input_of(node, 3), is_kernel=op_type == "Conv")
        if isinstance(x, ir.Value) and weights is not None:
            _become(editor, node, op_type, [x, weights])
            editor.take_over(scaling.outputs[0], node.outputs[0])
            return True
    return False


def _fused_product(editor: Editor, node: ir.Node) -> bool:
    given = [input_of(node, index) for index in range(7)]
    if node.op_type == "DynamicQuantizeMatMul":
        operands, bias = [given[0], _real(*given[1:4])], given[4]
    else:
        operands, bias = [_real(*given[0:6:2]), _real(*given[1:6:2])], given[6]
    if any(operand is None for operand in operands):
        return False
    _become(editor, node, "MatMul", operands)
    if bias is not None:
        add = editor.node("Add", [None, bias], f"{node.name}.bias")
        editor.graph.insert_after(node, add)
        editor.take_over(node.outputs[0], add.outputs[0])
        add.replace_input_with(0, node.outputs[0])
    return True


def _lstm(editor: Editor, node: ir.Node) -> bool:
    """Its weights are stored transposed, with a scale for each direction or for each gate's column."""
    arrays = [array for index in (1, 8, 9, 2, 10, 11) if (array := stored_array(input_of(node, index))) is not None]
    if len(arrays) < 6:
        return False
    matrices = []
    for weights, *grid in (arrays[:3], arrays[3:]):
        scale, zero = (array.reshape(len(weights), -1, 1).astype(np.float32) for array in grid)
        matrices.append((weights.transpose(0, 2, 1) - zero) * scale)
    _become(editor, node, "LSTM", [node.inputs[0], *matrices, *node.inputs[3:8]])
    return True


def _become(editor: Editor, node: ir.Node, op_type: str, operands: Sequence[ir.Value | Array | None]) -> None:
    node.domain, node.op_type = "", op_type
    node.outputs[0].type = None
    node.resize_inputs(len(operands))
    for index, operand in enumerate(operands):
        if isinstance(operand, np.ndarray):
            operand = editor.constant(f"{name_of(node.inputs[index])}.real", operand)
        node.replace_input_with(index, operand)


_RULES = {
    ("", "ConvInteger"): _integer_product,
    ("", "MatMulInteger"): _integer_product,
    (MICROSOFT, "DynamicQuantizeMatMul"): _fused_product,
    (MICROSOFT, "MatMulIntegerToFloat"): _fused_product,
    (MICROSOFT, "DynamicQuantizeLSTM"): _lstm,
}
