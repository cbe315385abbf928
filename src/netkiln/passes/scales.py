"""Folds batch norm, and arithmetic with per-channel constants, into convolutions and dense layers.

Backwards, into the layer before: when nothing else reads the values between. Never through an activation. A chain
that follows a batch norm with no such layer before it folds into that batch norm.

Forwards, into the layer after: a scale always, but a shift only if the layer pads nothing and is not a transposed
convolution, because padding zeros would have to be shifted too.

Never in an FP16 or quantized graph, where it would change the rounding.
"""

import functools
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from netkiln.errors import ModelError
from netkiln.model.graph import (
    Array,
    absorb,
    attribute,
    constant_of,
    input_of,
    layer_names,
    set_attributes,
    shape_of,
    sole_consumer,
)
from netkiln.model.windows import window_of
from netkiln.ops import PRODUCTS, QUANTIZATION
from netkiln.ops.shapes import is_padded_same
from netkiln.ops.weights import outputs_first, per_input, per_output
from netkiln.passes.editor import Editor, values_of
from netkiln.passes.integer.epilogues import linear_step, per_channel
from netkiln.text import counted


@dataclass(frozen=True)
class Affine:
    """`source * scale + shift`, with one float64 scale and shift per channel."""

    source: ir.Value
    scale: Array
    shift: Array

    def then(self, later: "Affine") -> "Affine":
        return Affine(self.source, self.scale * later.scale, self.shift * later.scale + later.shift)


def _finite_constant(value: ir.Value | None) -> Array | None:
    """A constant as float64, unless it holds NaN or infinity, which must stay in the layer that has them."""
    array = constant_of(value)
    return array.astype(np.float64) if array is not None and np.isfinite(array).all() else None


def affine_of(node: ir.Node, axis: int) -> Affine | None:
    """What a batch norm, or arithmetic with a constant, does to the channels along `axis` (not negative)."""
    is_norm = node.op_type == "BatchNormalization"
    if (is_norm and axis != 1) or sum(_finite_constant(value) is None for value in node.inputs) != 1:
        return None
    if is_norm and not attribute(node, "training_mode") and (variance := _finite_constant(node.inputs[4])) is not None:
        # The attribute is a float32 once it is in a file, and that is the value that runtimes use.
        epsilon = float(np.float32(attribute(node, "epsilon", 1e-5)))
        if (broken := np.flatnonzero(variance + epsilon <= 0)).size:
            raise ModelError(
                f"layer {node.name} (BatchNormalization) would give NaN or infinity in "
                f"{counted(broken.size, 'channel')}",
                f"Channel {broken[0]} has variance {variance[broken[0]]:g} and epsilon is {epsilon:g}; "
                "their sum must be above zero.",
                "The weights are untrained or damaged, or belong to another network.",
            )
    step = linear_step(node)
    arrays = step and per_channel([*step[1:]], step[0], axis)
    return Affine(step[0], *arrays) if step and arrays else None


def fold_scales(graph: ir.Graph) -> None:
    reduced = any(value.dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16) for value in values_of(graph))
    if reduced or any(node.op_type in QUANTIZATION for node in graph):
        return
    editor = Editor(graph)
    for node in graph:
        if node.op_type == "BatchNormalization" and affine_of(node, 1) is None:
            continue
        if node.op_type in PRODUCTS or node.op_type == "BatchNormalization":
            _fold_backwards(editor, node)
    for node in graph:
        if node.op_type in PRODUCTS:
            _fold_forwards(editor, node)


def _fold_backwards(editor: Editor, node: ir.Node) -> None:
    output = node.outputs[0]
    chain: list[ir.Node] = []
    steps: list[Affine] = []
    last = output
    while _channel_axis(node) >= 0 and (follower := sole_consumer(last)):
        step = affine_of(follower, _channel_axis(node))
        if step is None or step.source is not last:
            break
        chain.append(follower)
        steps.append(step)
        last = follower.outputs[0]
    if not chain or (parameters := _parameters(node)) is None:
        return
    weight, bias = parameters
    total = functools.reduce(Affine.then, steps)
    weight, bias = weight * per_output(node, weight, total.scale), bias * total.scale + total.shift

    if bias.any() and not _can_hold_bias(node):
        # The chain's last layer stays, as the Add that a MatMul of more than two axes needs for its bias.
        add = chain.pop()
        if not chain and add.op_type == "Add":
            return
        add.op_type = "Add"
        add.replace_input_with(0, output)
        editor.set_input(add, 1, "folded_bias", _float32(add, bias))
        output.name = editor.fresh(f"{node.name}.product")
        bias = np.zeros_like(bias)
    else:
        editor.take_over(last, output)
    for folded in chain:
        absorb(node, folded)
    editor.graph.remove(chain, safe=True)
    _store(editor, node, weight, bias)


def _fold_forwards(editor: Editor, node: ir.Node) -> None:
    if attribute(node, "transA") or _channel_axis(node) < 0:
        return
    chain: list[ir.Node] = []
    total: Affine | None = None
    source, reader = node.inputs[0], node
    while source is not None and sole_consumer(source) is reader and (leader := source.producer()):
        step = affine_of(leader, _channel_axis(node))
        if step is None or (step.shift.any() and not _takes_shift(node)):
            break
        chain.append(leader)
        total = step if total is None else step.then(total)
        source, reader = step.source, leader
    if total is None or (parameters := _parameters(node)) is None:
        return
    weight, bias = parameters
    if total.shift.any():
        shifted = weight * per_input(node, weight, total.shift)
        bias = bias + (shifted.reshape(len(weight), -1).sum(axis=1) if outputs_first(node) else shifted.sum(axis=0))
    node.replace_input_with(0, total.source)
    for folded in reversed(chain):
        absorb(node, folded)
    editor.graph.remove(chain, safe=True)
    _store(editor, node, weight * per_input(node, weight, total.scale), bias)


def _channel_axis(node: ir.Node) -> int:
    """The axis of channels in a layer's input and output; negative if the layer is not one to fold into."""
    if node.outputs[0].dtype != ir.DataType.FLOAT:
        return -1
    if node.op_type == "MatMul":
        return len(shape_of(node.outputs[0])) - 1 if len(shape_of(node.inputs[1])) == 2 else -1
    return 1


def _can_hold_bias(node: ir.Node) -> bool:
    return node.op_type != "MatMul" or len(shape_of(node.outputs[0])) == 2


def _takes_shift(node: ir.Node) -> bool:
    if node.op_type != "Conv":
        return node.op_type != "ConvTranspose" and _can_hold_bias(node)
    window = window_of(node)
    may_pad = is_padded_same(node) and max(window.kernel) > 1
    return not may_pad and not any(window.pads_begin + window.pads_end)


def _parameters(node: ir.Node) -> tuple[Array, Array] | None:
    """Weight and bias in float64, with Gemm's factors multiplied in."""
    weight = _finite_constant(node.inputs[1])
    bias = np.zeros(1) if input_of(node, 2) is None else _finite_constant(node.inputs[2])
    if weight is None or bias is None:
        return None
    return weight * attribute(node, "alpha", 1.0), bias * attribute(node, "beta", 1.0)


def _store(editor: Editor, node: ir.Node, weight: Array, bias: Array) -> None:
    editor.set_input(node, 1, "folded_weight", _float32(node, weight))
    if bias.any() or input_of(node, 2) is not None:
        if node.op_type == "MatMul":
            node.op_type = "Gemm"
        if bias.ndim == 2 and len(bias) == 1:
            bias = bias[0]
        editor.set_input(node, 2, "folded_bias", _float32(node, bias))
    set_attributes(node, alpha=None, beta=None)


def _float32(node: ir.Node, array: Array) -> Array:
    with np.errstate(over="ignore"):
        stored = array.astype(np.float32)
    if not np.isfinite(stored).all():
        name, *folded = layer_names(node)
        raise ModelError(
            f"layer {name} ({node.op_type}) gets weights too large for float32 when {', '.join(folded)} is folded in",
            "The weights are damaged, or belong to another network.",
        )
    return stored
