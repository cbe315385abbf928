"""Sums and products of two tensors, averages and linear resizing, each with the clipping that follows."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from netkiln.model.graph import Array, attribute, constant_of, shape_of
from netkiln.model.integer import SIGNED, Rounding, rounding_of
from netkiln.model.resize import RESIZE_BITS, resize_taps
from netkiln.ops import ARITHMETIC, operator_of, where
from netkiln.passes.integer import tflite
from netkiln.passes.integer.epilogues import strip_clips
from netkiln.passes.integer.grids import Grid, Stored, activation, fixed_point, multiplier_bits, require_fits, stored
from netkiln.passes.integer.rewriter import Rewriter

# The integer operator, its operands and its attributes.
Match = tuple[str, list[ir.Value | Array | None], dict[str, Any]]

_FORMS = where(lambda record: "arithmetic" in record.int8)
_ADD_BITS = 21


def has_integer_form(node: ir.Node) -> bool:
    """Whether this module can rewrite the node, once its inputs and its output are quantized."""
    if node.op_type not in _FORMS:
        return False
    if node.op_type in ARITHMETIC:
        return len(node.inputs) == 2
    if any(value is not None and constant_of(value) is None for value in node.inputs[1:]):
        return False
    if node.op_type == "Resize":
        axes = resize_taps(node).values()
        return attribute(node, "mode") == "linear" and 0 < len(axes) <= 2 and not any(t.outside.any() for t in axes)
    return bool(operator_of(node).axes(node))


def match_arithmetic(rewriter: Rewriter, quantize: ir.Node, grid: Grid) -> bool:
    assert quantize.inputs[0] is not None
    tail = strip_clips(quantize.inputs[0])
    node, rounding = tail.source.producer(), rounding_of(quantize)
    finish = tail.finish(grid, rounding)
    if node is None or finish is None or not grid.is_scalar or grid.dtype != np.uint8 or not has_integer_form(node):
        return False
    if node.op_type in ARITHMETIC:
        found = _binary(rewriter, node, grid, finish, rounding)
    else:
        found = _average(rewriter, node, grid, quantize)
    if found is None:
        return False
    op_type, operands, attributes = found
    new = rewriter.replace(quantize, [node, *tail.layers], op_type, operands, **finish | attributes)
    new.attributes.update(node.attributes)
    return True


def _operand(rewriter: Rewriter, value: ir.Value | None) -> Stored | None:
    found = stored(value)
    if found and found.grid.dtype == np.int8 and (array := constant_of(found.value)) is not None:
        shifted = rewriter.constant(f"{found.value.name}.unsigned", np.asarray(array.astype(np.int16) + 128, np.uint8))
        found = Stored(shifted, Grid(found.grid.scale, found.grid.zero + 128, np.dtype(np.uint8)))
    return found if found and found.grid.is_scalar and found.grid.dtype == np.uint8 else None


def _binary(
    rewriter: Rewriter, node: ir.Node, grid: Grid, finish: dict[str, int], rounding: Rounding | None
) -> Match | None:
    a, b = (_operand(rewriter, value) for value in node.inputs)
    if a is None or b is None:
        return None
    if rounding and min(a.grid.scale, b.grid.scale) > 0:
        op_type, swaps, attributes = tflite.binary(node, a.grid, b.grid, grid, finish, rounding)
        return op_type, [b.value, a.value] if swaps else [a.value, b.value], attributes
    step, zeros = float(grid.scale), {"a_zero": int(a.grid.zero), "b_zero": int(b.grid.zero)}
    if node.op_type == "Mul":
        rescale = _rescale(rewriter, node, float(a.grid.scale * b.grid.scale) / step, 255 * 255)
        return "IntegerMul", [a.value, b.value], zeros | rescale
    factors = np.array([a.grid.scale, -b.grid.scale if node.op_type == "Sub" else b.grid.scale]) / step
    if np.abs(factors).max() >= 2 ** (_ADD_BITS - 1):
        return None
    multipliers, shift = fixed_point(factors, _ADD_BITS, longest_shift=30)
    rescale = {"a_multiplier": int(multipliers[0]), "b_multiplier": int(multipliers[1]), "shift": int(shift)}
    return "IntegerAdd", [a.value, b.value], zeros | rescale


def _average(rewriter: Rewriter, node: ir.Node, grid: Grid, quantize: ir.Node) -> Match | None:
    source = activation(node.inputs[0])
    if source is None:
        return None
    factor, zero = float(source.grid.scale / grid.scale), {"x_zero": int(source.grid.zero)}
    # TFLite averages the stored integers themselves, and takes halves away from their 0.
    divides = rounding_of(quantize) and source.grid.same_as(grid)
    middle = dict.fromkeys(("x_zero", "y_zero"), 128 * (SIGNED in quantize.metadata_props))
    if node.op_type == "Resize":
        total = 2 ** (RESIZE_BITS * len(resize_taps(node)))
        rescale = _rescale(rewriter, node, factor / total, 255 * total)
        if divides:
            multiplier, shift = map(int, tflite.quotients(np.array(total)))
            rescale = middle | {"multiplier": multiplier, "shift": shift}
            rescale |= {"step_bits": 10} if SIGNED in quantize.metadata_props else {}
        return "IntegerResize", [source.value, *node.inputs[1:]], zero | rescale
    if node.op_type == "AveragePool":
        area = math.prod(attribute(node, "kernel_shape"))
        require_fits(node, 255 * area)
        divisors = np.maximum(1, np.arange(area + 1))
        (multipliers,), shifts = fixed_point(factor / divisors[None], multiplier_bits(rewriter.rescale, 255 * area))
        if divides:
            zero, (multipliers, shifts) = middle, tflite.quotients(divisors)
        return "IntegerAveragePool", [source.value], {**zero, "multipliers": multipliers, "shifts": shifts}
    axes = list(operator_of(node).axes(node))
    count = math.prod(shape_of(source.value)[axis] for axis in axes)
    rescale = _rescale(rewriter, node, factor if node.op_type == "ReduceSum" else factor / count, 255 * count)
    if rounding_of(quantize):
        rescale = tflite.mean_rescale(source.grid, grid, 1 if node.op_type == "ReduceSum" else count)
    keep = {"keepdims": attribute(node, "keepdims", 1)}
    return "IntegerReduceSum", [source.value, np.array(axes, np.int64)], zero | rescale | keep


def _rescale(rewriter: Rewriter, node: ir.Node, factor: float, largest_sum: int) -> dict[str, int]:
    require_fits(node, largest_sum)
    multipliers, shift = fixed_point(np.array([factor]), multiplier_bits(rewriter.rescale, largest_sum))
    return {"multiplier": int(multipliers[0]), "shift": int(shift)}
