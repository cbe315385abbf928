"""Rounds the operands of a Model's products to BF16. That has FP32's range, so it needs no calibration."""

from collections.abc import Sequence

import onnx_ir as ir

from netkiln.compiler.lower.attention_pattern import ATTENTION, join_attention
from netkiln.compress.kept import require_layers
from netkiln.errors import UnsupportedError
from netkiln.model import Model
from netkiln.model.bfloat16 import BFLOAT16, is_bfloat_cast, unrounded
from netkiln.model.graph import attribute, constant_of, layer_names, name_of, shape_of
from netkiln.ops import CONVOLUTIONS, PRODUCTS
from netkiln.ops.weights import filters_of, real_values
from netkiln.passes import simplify
from netkiln.passes.editor import Editor, remove_dead

# A product with fewer channels on either side gains nothing, and averages no error away. Such are a first layer,
# depthwise convolutions, and the layers that decode or embed a box's coordinates.
_FEWEST_CHANNELS = 8


def to_bf16(model: Model, keep_float: Sequence[str] = ()) -> Model:
    """A copy with batch norm folded, so that it is the weights in use that are rounded."""
    model = simplify(model)
    graph, editor = model.graph, Editor(model.graph)
    rounded: dict[ir.Value, ir.Value] = {}
    require_layers(model, keep_float)
    attending = _layers_of_attention(model, keep_float)
    products = [node for node in graph if _is_wide(node) or (node.op_type in PRODUCTS and node.name in attending)]
    products = [node for node in products if set(keep_float).isdisjoint(layer_names(node))]
    if not products:
        raise UnsupportedError(
            f"{model.name} has no layer {'left ' * bool(keep_float)}that BF16 would make faster",
            f"Those are the convolutions and dense layers with {_FEWEST_CHANNELS} channels or more on both sides.",
        )
    for node in products:
        for index, value in enumerate(node.inputs[:2]):
            assert value is not None
            if value not in rounded:
                rounded[value] = _round(editor, value, node)
            node.replace_input_with(index, rounded[value])
    remove_dead(graph)
    return model


def without_rounding(model: Model) -> Model:
    """A copy in FP32, with the weights as they were rounded."""
    model = model.copy()
    editor = Editor(model.graph)
    for node in model.graph:
        if source := unrounded(node.outputs[0]):
            editor.bypass(node, source)
        elif is_bfloat_cast(node) and (weights := real_values(node.outputs[0])) is not None:
            editor.take_over(node.outputs[0], editor.constant(f"{node.name}.value", weights))
    remove_dead(model.graph)
    return model


def _layers_of_attention(model: Model, keep_float: Sequence[str]) -> set[str]:
    """Its two products are one kernel, and are rounded together. Other products of computed tensors would not gain."""
    join_attention(graph := model.copy().graph)
    joined = (set(layer_names(node)) for node in graph if ATTENTION in node.meta)
    return {name for names in joined if names.isdisjoint(keep_float) for name in names}


def _is_wide(node: ir.Node) -> bool:
    filters = filters_of(node)
    if filters is None or node.outputs[0].dtype != ir.DataType.FLOAT:
        return False
    if node.op_type not in CONVOLUTIONS:
        return len(shape_of(node.inputs[1])) == 2 and min(filters.shape) >= _FEWEST_CHANNELS
    return min(len(filters), shape_of(node.inputs[0])[1]) >= _FEWEST_CHANNELS * attribute(node, "group", 1)


def _round(editor: Editor, value: ir.Value, reader: ir.Node) -> ir.Value:
    def cast(source: ir.Value, suffix: str, dtype: ir.DataType) -> ir.Value:
        node = editor.node("Cast", [source], f"{name_of(value)}.{suffix}", to=int(dtype))
        node.outputs[0].dtype, node.outputs[0].shape = dtype, value.shape
        editor.graph.insert_before(reader, node)
        return node.outputs[0]

    if (weights := constant_of(value)) is None:
        narrow = cast(value, "bf16", ir.DataType.BFLOAT16)
    else:
        narrow = editor.constant(f"{name_of(value)}.bf16", weights.astype(BFLOAT16))
    return cast(narrow, "rounded", ir.DataType.FLOAT)
