"""Conversions that tf2onnx lacks, or spells in a way that cannot be compiled. Each node keeps its name and output."""

import math
from typing import Any

import numpy as np
from tf2onnx import handler, utils
from tf2onnx.onnx_opset.nn import Pad

_BEFORE_FIRST = np.iinfo(np.int64).min


def register(opset: int) -> None:
    for name, convert in (("TFL_GELU", _gelu), ("MirrorPad", _mirror_pad)):
        handler.tf_op.register_handler(convert, opset, [name], "", {})


def _add(graph: Any, kind: str, *operands: Any, **attributes: Any) -> str:
    """Strings are tensors, floats are float32 constants, and lists are of int64."""

    def tensor(operand: Any) -> Any:
        array = np.array(operand, np.int64 if isinstance(operand, list) else np.float32)
        return graph.make_const(utils.make_name("constant"), array).output[0]

    inputs = [operand if isinstance(operand, str) else tensor(operand) for operand in operands]
    return str(graph.make_node(kind, inputs, attributes).output[0])


def _become(graph: Any, node: Any, kind: str, inputs: list[str], **attributes: Any) -> None:
    node.type = kind
    node.attr.clear()
    for name, value in attributes.items():
        node.set_attr(name, value)
    graph.replace_inputs(node, inputs)


def _gelu(graph: Any, node: Any, **_: Any) -> None:
    x = node.input[0]
    if node.get_attr_value("approximate"):
        cubic = _add(graph, "Add", x, _add(graph, "Mul", _add(graph, "Pow", x, 3.0), 0.044715))
        curve = _add(graph, "Tanh", _add(graph, "Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        curve = _add(graph, "Erf", _add(graph, "Div", x, math.sqrt(2)))
    _become(graph, node, "Mul", [_add(graph, "Mul", x, 0.5), _add(graph, "Add", curve, 1.0)])


def _mirror_pad(graph: Any, node: Any, **options: Any) -> None:
    """Symmetric padding repeats the edge, as no mode of ONNX's does. It is the ends, reversed and joined on."""
    if node.get_attr_str("mode").upper() != "SYMMETRIC" or not node.inputs[1].is_const():
        node.type = "Pad"
        Pad.version_11(graph, node, **options)
        return
    parts, last = [node.input[0]], 0
    for axis, (before, after) in enumerate(node.inputs[1].get_tensor_value()):
        if before or after:
            x = parts[0] if len(parts) == 1 else _add(graph, "Concat", *parts, axis=last)
            head = [_add(graph, "Slice", x, [before - 1], [_BEFORE_FIRST], [axis], [-1])] if before else []
            tail = [_add(graph, "Slice", x, [-1], [-after - 1], [axis], [-1])] if after else []
            parts, last = [*head, x, *tail], axis
    _become(graph, node, "Concat", parts, axis=last)
