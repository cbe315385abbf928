"""How a graph states BF16: a float32 tensor is rounded by a Cast to bfloat16 and a Cast back. All layers are FP32."""

import numpy as np
import onnx_ir as ir

BFLOAT16 = np.dtype(ir.DataType.BFLOAT16.numpy())


def is_bfloat_cast(node: ir.Node) -> bool:
    """Whether the node is either half of a rounding."""
    types = {value.dtype for value in (*node.inputs, *node.outputs) if value}
    return node.op_type == "Cast" and types == {ir.DataType.FLOAT, ir.DataType.BFLOAT16}


def has_bfloats(graph: ir.Graph) -> bool:
    """Whether any computed tensor is rounded. A graph that only stores its weights that way computes in FP32."""
    return any(node.op_type == "Cast" and unrounded(node.outputs[0]) for node in graph)


def unrounded(value: ir.Value | None) -> ir.Value | None:
    """The float32 tensor of which this one is the rounding, if it is one."""
    for dtype in (ir.DataType.FLOAT, ir.DataType.BFLOAT16):
        node = value.producer() if value and value.dtype == dtype else None
        value = node.inputs[0] if node and is_bfloat_cast(node) else None
    return value
