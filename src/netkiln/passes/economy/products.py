"""Merges a dense or pointwise layer into the pointwise convolution that follows it with no activation between them.

Transposes and reshapes may lie between. Fires where the one product costs at most three quarters of the two, in FP32.
Never if a value between them is read elsewhere.
"""

import numpy as np
import onnx_ir as ir

from netkiln.model.graph import Array, absorb, attribute, constant_of, input_of, shape_of
from netkiln.model.windows import window_of
from netkiln.passes.economy.views import private_producer, set_length, source_axis, views_before
from netkiln.passes.editor import Editor


def pointwise_weights(node: ir.Node) -> tuple[Array, Array] | None:
    """For a 1x1 convolution with finite FP32 constants: its weights as [output][input], and its bias."""
    if node.op_type != "Conv" or attribute(node, "group", 1) != 1:
        return None
    window, weights = window_of(node), constant_of(node.inputs[1])
    if weights is None or {*window.kernel, *window.strides} != {1} or any(window.pads_begin + window.pads_end):
        return None
    bias = np.zeros(len(weights), np.float32) if input_of(node, 2) is None else constant_of(node.inputs[2])
    return _if_finite(weights.reshape(weights.shape[:2]), bias)


def _if_finite(weights: Array | None, bias: Array | None) -> tuple[Array, Array] | None:
    if weights is None or bias is None or weights.dtype != np.float32:
        return None
    return (weights, bias) if np.isfinite(weights).all() and np.isfinite(bias).all() else None


def merge_products(graph: ir.Graph) -> None:
    editor = Editor(graph)
    for node in list(graph):
        if second := pointwise_weights(node):
            _merge(editor, node, *second)


def _merge(editor: Editor, conv: ir.Node, weights: Array, bias: Array) -> None:
    views, axes = views_before(conv), [1]
    for view in views:
        if (axis := source_axis(view, axes[-1])) is None:
            return
        axes.append(axis)
    reader = views[-1] if views else conv
    if not (first := _dense_layer(private_producer(reader.inputs[0]), axes[-1])):
        return
    nodes, early_weights, early_bias = first
    depth = early_weights.shape[1]
    if 4 * len(weights) * depth > 3 * (weights.size + early_weights.size):
        return
    wide = weights.astype(np.float64)
    with np.errstate(over="ignore"):
        merged = _if_finite((wide @ early_weights).astype(np.float32), (wide @ early_bias + bias).astype(np.float32))
    if merged is None:
        return
    reader.replace_input_with(0, nodes[0].inputs[0])
    for view, axis in zip(views, axes, strict=False):
        set_length(editor, view, axis, depth)
    editor.set_input(conv, 1, "merged_weight", merged[0].reshape(-1, depth, *shape_of(conv.inputs[1])[2:]))
    editor.set_input(conv, 2, "merged_bias", merged[1])
    for node in nodes:
        absorb(conv, node)


def _dense_layer(last: ir.Node | None, axis: int) -> tuple[list[ir.Node], Array, Array] | None:
    """The nodes, weights and bias of a layer that ends with `last` and mixes only along this axis."""
    if last is None:
        return None
    if parameters := pointwise_weights(last):
        return ([last], *parameters) if axis == 1 else None
    shape, nodes = shape_of(last.outputs[0]), [last]
    bias: Array | None = np.zeros(shape[-1], np.float32)
    if last.op_type == "Add":
        product, addend = last.inputs[:: 1 if constant_of(last.inputs[0]) is None else -1]
        if not (maker := private_producer(product)) or shape_of(product) != shape or shape_of(addend) != shape[-1:]:
            return None
        nodes, bias = [maker, last], constant_of(addend)
    if nodes[0].op_type != "MatMul" or axis != len(shape) - 1 or len(shape_of(nodes[0].inputs[1])) != 2:
        return None
    parameters = _if_finite(constant_of(nodes[0].inputs[1]), bias)
    return parameters and (nodes, parameters[0].T, parameters[1])
