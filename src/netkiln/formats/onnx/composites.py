"""Operators that are simply others, and are loaded as those. No engine meets them."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from netkiln.formats.onnx.einsum import einsum
from netkiln.formats.onnx.inline import Body
from netkiln.formats.onnx.opset_rules import NotConvertible
from netkiln.model.graph import attribute, dtype_of, integers, shape_of
from netkiln.passes.editor import Editor, is_used


def _image_scaler(body: Body, node: ir.Node) -> Sequence[ir.Value]:
    """From before opset 10, and still in files that were converted from Core ML."""
    (x,), dtype = node.inputs, dtype_of(node.inputs[0])
    scaled = body.op("Mul", x, np.array(attribute(node, "scale", 1.0), dtype))
    bias = np.array(attribute(node, "bias", ()), dtype).reshape(-1, *[1] * (len(shape_of(x)) - 2))
    return [body.op("Add", scaled, bias) if bias.size else scaled]


def _global_lp_pool(body: Body, node: ir.Node) -> Sequence[ir.Value]:
    (x,), power = node.inputs, np.array(attribute(node, "p", 2), dtype_of(node.inputs[0]))
    axes = integers(*range(2, len(shape_of(x))))
    if power in (1, 2):
        return [body.op(f"ReduceL{int(power)}", x, axes)]
    return [body.op("Pow", body.op("ReduceSum", body.op("Pow", body.op("Abs", x), power), axes), np.array(1 / power))]


def _rms_norm(body: Body, node: ir.Node) -> Sequence[ir.Value]:
    """ONNX's own, and the one that ONNX Runtime's optimiser writes. Halves are squared as floats."""
    if any(map(is_used, node.outputs[1:])):
        raise NotConvertible("only its first output is computed")
    x, scale = node.inputs
    assert x is not None and scale is not None
    axes = integers(*range(len(shape_of(x)))[attribute(node, "axis", -1) :])
    is_half = x.dtype == ir.DataType.FLOAT16
    wide = body.op("Cast", x, to=int(ir.DataType.FLOAT)) if is_half else x
    epsilon = np.array(attribute(node, "epsilon", 1e-5), np.float32 if is_half else dtype_of(x))
    mean = body.op("ReduceMean", body.op("Mul", wide, wide), axes)
    unit = body.op("Div", wide, body.op("Sqrt", body.op("Add", mean, epsilon)))
    is_alike = scale.dtype == (ir.DataType.FLOAT if is_half else x.dtype)
    return [body.op("Mul", unit if is_alike else body.op("Cast", unit, to=int(scale.dtype or 0)), scale)]


def _time_first(body: Body, node: ir.Node) -> Sequence[ir.Value]:
    """A recurrent layer whose batch comes first, which ONNX Runtime cannot run, between transposes."""
    inputs = [
        body.op("Transpose", value, perm=[1, 0, 2]) if value and index in (0, 5, 6) else value
        for index, value in enumerate(node.inputs)
    ]
    attributes = {name: item for name, item in node.attributes.items() if name != "layout"}
    sequence, *states = body.node(node.op_type, *inputs, outputs=len(node.outputs), **attributes).outputs
    turned = body.op("Transpose", sequence, perm=[2, 0, 1, 3])
    return [turned, *(body.op("Transpose", state, perm=[1, 0, 2]) for state in states)]


_COMPOSITES: dict[str, Callable[[Body, ir.Node], Sequence[ir.Value]]] = {
    "Einsum": einsum,
    "GlobalLpPool": _global_lp_pool,
    "ImageScaler": _image_scaler,
    **dict.fromkeys(("RMSNormalization", "SimplifiedLayerNormalization"), _rms_norm),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), _time_first),
}


def is_composite(node: ir.Node) -> bool:
    rule = None if node.domain else _COMPOSITES.get(node.op_type)
    return bool(attribute(node, "layout") if rule is _time_first else rule)


def decompose(editor: Editor, node: ir.Node) -> None:
    body = Body(editor, node)
    body.replace(_COMPOSITES[node.op_type](body, node))
