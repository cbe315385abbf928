"""Moves a 1x1 convolution before a Resize that enlarges its input, where it has fewer pixels to compute.

Both are linear, and one mixes channels where the other mixes pixels. Over a Concat of channels, each enlarged part
takes its share of the weights, and the results are added. Fires in FP32, where the multiplications that it saves
outweigh the pass that it adds. Never if the Resize or the Concat is read elsewhere.
"""

import math

import numpy as np
import onnx_ir as ir

from netkiln.model.graph import Array, absorb, attribute, computed_inputs, shape_of
from netkiln.model.resize import resize_taps
from netkiln.passes.economy.products import pointwise_weights
from netkiln.passes.economy.views import private_producer, set_length
from netkiln.passes.editor import Editor, resize_to, set_inputs

# To write an element and read it again takes about as long as this many multiply-adds.
_PASS = 16


def convolve_before_enlarging(graph: ir.Graph) -> None:
    editor = Editor(graph)
    for conv in list(graph):
        maker = private_producer(conv.inputs[0]) if conv.op_type == "Conv" else None
        if maker is None or not (parameters := pointwise_weights(conv)):
            continue
        is_joined = maker.op_type == "Concat" and attribute(maker, "axis") % len(shape_of(conv.inputs[0])) == 1
        parts = [part for part in (maker.inputs if is_joined else conv.inputs[:1]) if part]
        resizes = {part: node for part in parts if (node := _enlargement(part, len(parameters[0])))}
        if resizes:
            _move(editor, conv, maker if is_joined else None, parts, resizes, *parameters)


def _enlargement(value: ir.Value, filters: int) -> ir.Node | None:
    """The Resize that makes this value, if the convolution gains by going before it."""
    node = private_producer(value)
    if node is None or node.op_type != "Resize" or computed_inputs(node) != [node.inputs[0]]:
        return None
    taps, small, large = resize_taps(node), shape_of(node.inputs[0]), shape_of(value)
    if min(taps, default=0) < 2 or any(axis.outside.any() for axis in taps.values()):
        return None
    if attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
        return None
    saved = large[1] * filters * (1 - math.prod(small) / math.prod(large))
    return node if saved + _PASS * large[1] > 2 * _PASS * filters and saved > 0 else None


def _move(
    editor: Editor,
    conv: ir.Node,
    concat: ir.Node | None,
    parts: list[ir.Value],
    resizes: dict[ir.Value, ir.Node],
    weights: Array,
    bias: Array,
) -> None:
    kernel, filters = shape_of(conv.inputs[1])[2:], len(weights)
    ends = np.cumsum([shape_of(part)[1] for part in parts])
    shares = list(zip(parts, np.split(weights.reshape(*weights.shape, *kernel), ends[:-1], axis=1), strict=True))
    rest = [(part, share) for part, share in shares if part not in resizes]
    # A Resize leaves a constant as it is, so any one of the convolutions can hold the bias.
    biases = [] if rest else [bias]
    for part, share in shares:
        if resize := resizes.get(part):
            small = editor.add(conv, "Conv", [resize.inputs[0], share, *biases])
            resize.replace_input_with(0, small.outputs[0])
            set_length(editor, resize, 1, filters)
            resize_to(editor, resize, 1, filters)
            biases = []
    # The large tensors come last, and one after another, so that a chain can take them all.
    total: ir.Value | None = None
    for part, resize in resizes.items():
        editor.graph.remove(resize)
        editor.graph.insert_before(conv, resize)
        total = part if total is None else editor.add(conv, "Add", [part, total]).outputs[0]
    assert total is not None
    if concat:
        absorb(conv, concat)
    if not rest:
        absorb(small, conv)
        editor.take_over(conv.outputs[0], total)
        return
    kept = [part for part, _ in rest]
    conv.replace_input_with(0, editor.add(conv, "Concat", kept, axis=1).outputs[0] if len(kept) > 1 else kept[0])
    editor.set_input(conv, 1, "remaining_weight", np.concatenate([share for _, share in rest], axis=1))
    result, add = conv.outputs[0], editor.node("Add", [None, None], f"{conv.name}.sum")
    add.outputs[0].type, add.outputs[0].shape = result.type, result.shape
    editor.graph.insert_after(conv, add)
    editor.take_over(result, add.outputs[0])
    set_inputs(add, [result, total])
