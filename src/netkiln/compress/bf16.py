"""Rounds the operands of a Model's products to BF16. That has FP32's range, so it needs no calibration."""

from collections.abc import Sequence

import onnx_ir as ir

from netkiln.compiler.lower.attention_pattern import ATTENTION, join_attention
from netkiln.compress.kept import require_layers
from netkiln.errors import UnsupportedError
from netkiln.model import Model
from netkiln.model.bfloat16 import BFLOAT16, is_bfloat_cast, unrounded
from netkiln.model.graph import attribute, constant_of, layer_names, name_of, shape_of
from netkiln.ops import CONVOLUTIONS, PRODUCTS, flops
from netkiln.ops.weights import filters_of, real_values
from netkiln.passes import simplify
from netkiln.passes.economy import economize
from netkiln.passes.editor import Editor, remove_dead

# A product with fewer channels on either side stays FP32. Such are a first layer, depthwise convolutions, and the
# layers that decode or embed a box's coordinates.
_FEWEST_CHANNELS = 8
# So does one with fewer filters, or fewer terms in a sum, which average little error away and take little time. In
# MobileNetV3-small and EfficientNet-B0, they gave two thirds of the noise. If all are so, the widest are rounded.
_LEAST_WIDTH = 32
# On a large map, even such a layer takes too long to leave it: rounding four makes MobileNet v2 10% faster.
_MOST_FLOPS_IN_FP32 = 20e6


def to_bf16(model: Model, keep_float: Sequence[str] = ()) -> Model:
    """A copy with batch norm folded, so that it is the weights in use that are rounded."""
    model = simplify(model)
    economize(model.graph)
    require_layers(model, keep_float)
    if not (products := _products_to_round(model, keep_float)):
        raise UnsupportedError(
            f"{model.name} has no layer {'left ' * bool(keep_float)}that BF16 would make faster",
            "Those are attention, dense layers, and convolutions that are not depthwise.",
        )
    editor = Editor(model.graph)
    rounded: dict[ir.Value, ir.Value] = {}
    for node in products:
        for index, value in enumerate(node.inputs[:2]):
            assert value is not None
            if value not in rounded:
                rounded[value] = _round(editor, value, node)
            node.replace_input_with(index, rounded[value])
    remove_dead(model.graph)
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


def _products_to_round(model: Model, keep_float: Sequence[str]) -> list[ir.Node]:
    """Attention's two are one kernel, and are rounded together. Other products of computed tensors would not gain."""
    join_attention(joined := model.copy().graph)
    kernels = (set(layer_names(node)) for node in joined if ATTENTION in node.meta)
    attending = {name for names in kernels if names.isdisjoint(keep_float) for name in names}
    widths = {node: _width(node) for node in model.graph if node.op_type in PRODUCTS}
    least = min(_LEAST_WIDTH, max([1, *widths.values()]))
    costly = {node for node, width in widths.items() if width >= _FEWEST_CHANNELS and flops(node) > _MOST_FLOPS_IN_FP32}
    chosen = (node for node, width in widths.items() if width >= least or node in costly or node.name in attending)
    return [node for node in chosen if set(keep_float).isdisjoint(layer_names(node))]


def _width(node: ir.Node) -> int:
    """The lesser of its filters and their length, or its channels if those are few. 0 for what has no BF16 kernel."""
    filters, rank = filters_of(node), len(shape_of(node.inputs[1]))
    if filters is None or node.outputs[0].dtype != ir.DataType.FLOAT:
        return 0
    if node.op_type not in CONVOLUTIONS:
        return min(filters.shape) if rank == 2 else 0
    groups: int = attribute(node, "group", 1)
    depth = shape_of(node.inputs[0])[1] // groups
    channels = min(len(filters) // groups, depth)
    return min(filters.shape) if channels >= _FEWEST_CHANNELS else channels * (depth > 1)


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
