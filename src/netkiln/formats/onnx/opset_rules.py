"""The operators whose meaning differs between opsets, one function each. Each edits its node in place."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from netkiln.model.graph import OPSET, Array, attribute, constant_of, dtype_of, input_of, set_attributes, shape_of
from netkiln.model.windows import window_of
from netkiln.ops.shapes import is_padded_same
from netkiln.passes.editor import Editor, is_used, rewire, set_inputs
from netkiln.passes.identities import is_live_dropout
from netkiln.passes.size import FIXED_SIZE

_TRAINING = "it was exported in training mode; export it again after module.eval()"


class NotConvertible(Exception):
    """Holds the reason why a node cannot be part of a Model."""


def _constant(node: ir.Node, index: int) -> Array:
    array = constant_of(input_of(node, index))
    if array is None:
        raise NotConvertible(f"its input {index} must be a constant")
    return array


def _follow(editor: Editor, node: ir.Node, op_type: str, operand: ir.Value, **attributes: Any) -> None:
    """Puts a node after `node`, which takes over its output."""
    _following(editor, node)(op_type, node.outputs[0], operand, **attributes)


def _softmax(editor: Editor, node: ir.Node, opset: int) -> None:
    """Before opset 13 it worked on all the axes from `axis` on, taken as one."""
    if opset >= 13:
        return
    source, shape = node.inputs[0], shape_of(node.inputs[0])
    axis = attribute(node, "axis", 1)
    axis += len(shape) if axis < 0 else 0
    set_attributes(node, axis=axis)
    if any(extent != 1 for extent in shape[axis + 1 :]):
        flat = editor.constant(f"{node.name}.flat", np.array([0] * axis + [-1], np.int64))
        flatten = editor.node("Reshape", [source, flat], f"{node.name}.flatten")
        measure = editor.node("Shape", [source], f"{node.name}.shape")
        editor.graph.insert_before(node, flatten)
        node.replace_input_with(0, flatten.outputs[0])
        _follow(editor, node, "Reshape", measure.outputs[0])
        editor.graph.insert_after(node, measure)


def _resize(editor: Editor, node: ir.Node, opset: int) -> None:
    if opset < 11:
        scales = _constant(node, 1)
        mode = attribute(node, "mode", "nearest").lower().removeprefix("bi")
        node.op_type = "Resize"
        set_inputs(node, [node.inputs[0], None, node.inputs[1]])
        set_attributes(node, mode=mode, coordinate_transformation_mode="asymmetric")
        if mode == "nearest":
            # The old definition leaves rounding open. ONNX Runtime rounds down to enlarge and up to shrink.
            if scales.min() < 1 < scales.max():
                raise NotConvertible("it enlarges one axis and shrinks another; export it with opset 11 or later")
            set_attributes(node, nearest_mode="ceil" if scales.min() < 1 else "floor")
    for index, value in enumerate(node.inputs):
        if index and value is not None and 0 in shape_of(value):
            node.replace_input_with(index, None)
    if attribute(node, "coordinate_transformation_mode") == "tf_half_pixel_for_nn":
        # That mode is half_pixel moved by half a pixel, which a change of rounding makes up for.
        rounding = {"floor": "round_prefer_ceil", "round_prefer_floor": "ceil"}
        nearest = rounding.get(attribute(node, "nearest_mode", "round_prefer_floor"))
        if nearest is None or attribute(node, "mode", "nearest") != "nearest":
            raise NotConvertible(f"this use of tf_half_pixel_for_nn has no counterpart in opset {OPSET}")
        set_attributes(node, coordinate_transformation_mode="half_pixel", nearest_mode=nearest)


def _batch_norm(editor: Editor, node: ir.Node, opset: int) -> None:
    if attribute(node, "training_mode") or len(node.outputs) > 1:
        raise NotConvertible(_TRAINING)
    per_position = not attribute(node, "spatial", 1) and len(shape_of(node.inputs[1])) > 1
    set_attributes(node, spatial=None)
    if per_position:
        gamma, beta, mean, variance = (_constant(node, index).astype(np.float64) for index in range(1, 5))
        scale = gamma / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        dtype = dtype_of(node.inputs[0])
        rewire(node, "Mul", node.inputs[:2])
        editor.set_input(node, 1, "scale", scale.astype(dtype))
        _follow(editor, node, "Add", editor.constant(f"{node.name}.shift", (beta - mean * scale).astype(dtype)))


def _group_norm(editor: Editor, node: ir.Node, opset: int) -> None:
    """Before opset 21 it had one scale and bias per group, not per channel."""
    if opset < 21:
        for index, role in ((1, "scale"), (2, "bias")):
            values = _constant(node, index)
            editor.set_input(node, index, role, np.repeat(values, shape_of(node.inputs[0])[1] // values.size))


def _window(editor: Editor, node: ir.Node, opset: int) -> None:
    """Spells out SAME padding in the two cases where ONNX Runtime does not follow the standard."""
    if not is_padded_same(node):
        return
    window = window_of(node)
    dilated = max(window.dilations) > 1
    skips = node.op_type != "Conv" and any(k < s for k, s in zip(window.kernel, window.strides, strict=True))
    if dilated and node.op_type != "Conv":
        raise NotConvertible("runtimes disagree on dilated pooling with SAME padding; export it with explicit pads")
    if dilated or skips:
        set_attributes(node, auto_pad=None, ceil_mode=None, pads=window.pads_begin + window.pads_end)
        if max(window.strides) > 1 and max(window.kernel) > 1:
            editor.graph.metadata_props[FIXED_SIZE] = "true"


def _dropout(editor: Editor, node: ir.Node, opset: int) -> None:
    if is_live_dropout(node):
        raise NotConvertible(_TRAINING)
    if not any(map(is_used, node.outputs[1:])):
        node.resize_outputs(1)
    elif opset < 12:
        raise NotConvertible("its mask is read, which is undefined outside training")


def _split(editor: Editor, node: ir.Node, opset: int) -> None:
    if input_of(node, 1) is None:
        set_attributes(node, num_outputs=len(node.outputs))


def _space_to_depth(editor: Editor, node: ir.Node, opset: int) -> None:
    """Our opset has only the order DCR; CRD is a permutation of its channels."""
    if attribute(node, "mode") == "CRD":
        channels = shape_of(node.inputs[0])[1]
        order = np.arange(channels * attribute(node, "blocksize") ** 2, dtype=np.int64).reshape(-1, channels).T.ravel()
        set_attributes(node, mode=None)
        _follow(editor, node, "Gather", editor.constant(f"{node.name}.order", order), axis=1)


def _cast(editor: Editor, node: ir.Node, opset: int) -> None:
    set_attributes(node, round_mode=None)  # It applies only to a type that our opset lacks.
    if node.op_type == "CastLike":
        node.op_type = "Cast"
        set_attributes(node, to=onnx.helper.np_dtype_to_tensor_dtype(dtype_of(node.inputs[1])))
        node.resize_inputs(1)


def _dequantize(editor: Editor, node: ir.Node, opset: int) -> None:
    if attribute(node, "output_dtype") == onnx.helper.np_dtype_to_tensor_dtype(dtype_of(node.inputs[1])):
        set_attributes(node, output_dtype=None)


def _grid_sample(editor: Editor, node: ir.Node, opset: int) -> None:
    if opset < 20:
        set_attributes(node, mode=attribute(node, "mode", "bilinear").removeprefix("bi"))


def _roi_align(editor: Editor, node: ir.Node, opset: int) -> None:
    if opset < 16:
        set_attributes(node, coordinate_transformation_mode="output_half_pixel")


def _following(editor: Editor, node: ir.Node) -> Callable[..., ir.Value]:
    """Gives a function that puts one node after another behind `node`. The latest takes over its output."""
    last = node

    def add(op_type: str, *operands: ir.Value | Array | None, **attributes: Any) -> ir.Value:
        nonlocal last
        name = f"{node.name}.{op_type.lower()}"
        inputs = [editor.constant(f"{name}.operand", x) if isinstance(x, np.ndarray) else x for x in operands]
        follower = editor.node(op_type, [None] * len(inputs), name, **attributes)
        editor.graph.insert_after(last, follower)
        editor.take_over(last.outputs[0], follower.outputs[0])
        set_inputs(follower, inputs)
        last = follower
        return follower.outputs[0]

    return add


def _long_indices(editor: Editor, node: ir.Node, opset: int) -> None:
    """From opset 29, GatherND and ScatterND take int32 too."""
    if dtype_of(node.inputs[1]) == np.int32:
        cast = editor.node("Cast", [node.inputs[1]], f"{node.name}.cast", to=int(ir.DataType.INT64))
        editor.graph.insert_before(node, cast)
        node.replace_input_with(1, cast.outputs[0])


def _scatter(editor: Editor, node: ir.Node, opset: int) -> None:
    """The mean, of opset 29, is a sum over a count. On integers it rounds down."""
    node.op_type = "ScatterElements" if node.op_type == "Scatter" else node.op_type
    if node.op_type == "ScatterND":
        _long_indices(editor, node, opset)
    if attribute(node, "reduction") != "mean":
        return
    set_attributes(node, reduction="add")
    (data, indices, updates), total, then = node.inputs, node.outputs[0], _following(editor, node)
    ones = [then("Expand", np.ones((), dtype_of(data)), then("Shape", value)) for value in (data, updates)]
    counts = then(node.op_type, ones[0], indices, ones[1], **{name: attribute(node, name) for name in node.attributes})
    then("Div", total if dtype_of(data).kind == "f" else then("Sub", total, then("Mod", total, counts)), counts)


def _top_k(editor: Editor, node: ir.Node, opset: int) -> None:
    """Unsorted results may come in any order, so every engine gives the sorted one."""
    set_attributes(node, sorted=None)


def _modulo(editor: Editor, node: ir.Node, opset: int) -> None:
    """From opset 28, the remainder of floats too may take the divisor's sign."""
    if dtype_of(node.inputs[0]).kind != "f" or attribute(node, "fmod"):
        return
    set_attributes(node, fmod=1)
    divisor, rest, then = node.inputs[1], node.outputs[0], _following(editor, node)
    is_opposed = then("Less", then("Mul", rest, then("Sign", divisor)), np.zeros((), dtype_of(divisor)))
    then("Where", is_opposed, then("Add", rest, divisor), rest)


def _gemm(editor: Editor, node: ir.Node, opset: int) -> None:
    """From opset 29 its first input may have any number of axes, as only MatMul's may in ours."""
    if opset < 29:
        return
    alpha, beta = attribute(node, "alpha", 1.0), attribute(node, "beta", 1.0)
    if beta == 0:
        node.resize_inputs(2)
    rank = len(shape_of(node.inputs[0]))
    if rank == 2:
        return
    if attribute(node, "transA") and rank > 1:
        order = [*range(rank - 2), rank - 1, rank - 2]
        swap = editor.node("Transpose", [node.inputs[0]], f"{node.name}.transpose", perm=order)
        editor.graph.insert_before(node, swap)
        node.replace_input_with(0, swap.outputs[0])
    weight = _constant(node, 1).T if attribute(node, "transB") else _constant(node, 1)
    editor.set_input(node, 1, "weight", (alpha * weight).astype(weight.dtype))
    if input_of(node, 2) is not None:
        bias = (beta * _constant(node, 2)).astype(weight.dtype)
        _follow(editor, node, "Add", editor.constant(f"{node.name}.bias", bias))
    rewire(node, "MatMul", node.inputs[:2])


def _fourier(editor: Editor, node: ir.Node, opset: int) -> None:
    if opset < 20:
        editor.set_input(node, 2, "axis", np.array(attribute(node, "axis", 1), np.int64))
        set_attributes(node, axis=None)


RULES: dict[str, Callable[[Editor, ir.Node, int], None]] = {
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "CastLike": _cast,
    "DequantizeLinear": _dequantize,
    "DFT": _fourier,
    "Dropout": _dropout,
    "GatherND": _long_indices,
    "Gemm": _gemm,
    "GridSample": _grid_sample,
    "GroupNormalization": _group_norm,
    "Hardmax": _softmax,
    "LogSoftmax": _softmax,
    "Mod": _modulo,
    "Resize": _resize,
    "RoiAlign": _roi_align,
    "Softmax": _softmax,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "TopK": _top_k,
    "Upsample": _resize,
    **dict.fromkeys(("Scatter", "ScatterElements", "ScatterND"), _scatter),
    **dict.fromkeys(("Conv", "MaxPool", "AveragePool", "LpPool"), _window),
}
