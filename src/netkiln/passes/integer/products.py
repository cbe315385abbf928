"""Convolutions and matrix products, with the batch norm and activation that follow them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from netkiln.model.graph import (
    Array,
    attribute,
    constant_of,
    dtype_of,
    input_of,
    set_attributes,
    shape_of,
    sole_consumer,
)
from netkiln.model.integer import SIGNED, rounding_of
from netkiln.model.windows import window_of
from netkiln.ops import CONVOLUTIONS, PRODUCTS
from netkiln.ops.weights import channel_axis, from_rows, input_channels, to_rows
from netkiln.passes.integer import tflite
from netkiln.passes.integer.epilogues import linear_step, per_channel, slope_of, strip_clips
from netkiln.passes.integer.grids import (
    INT32_MAX,
    Grid,
    Stored,
    activation,
    along,
    as_shifts,
    fixed_point,
    multiplier_bits,
    real_constant,
    require_fits,
    stored,
)
from netkiln.passes.integer.rewriter import Rewriter

_LARGEST_BIAS = 2**30


@dataclass(frozen=True)
class _Sums:
    """real = unit * sum, for each output channel. `rows` are constant weights, and `other` computed ones."""

    source: Stored
    unit: Array
    rows: Array | None = None
    other: Stored | None = None


def match_product(rewriter: Rewriter, quantize: ir.Node, grid: Grid) -> bool:
    assert quantize.inputs[0] is not None
    tail = strip_clips(quantize.inputs[0])
    layers, node = list(tail.layers), tail.source.producer()
    slope = slope_of(node)
    if node is not None and node.inputs and node.inputs[0] is not None and slope is not None:
        layers, node = [node, *layers], node.inputs[0].producer()
    scale, shift = np.ones(()), np.zeros(())
    while node is not None and (step := linear_step(node)):
        layers, node = [node, *layers], step[0].producer()
        scale, shift = scale * step[1], shift + scale * step[2]
    if node is None or node.op_type not in PRODUCTS or grid.dtype != np.uint8 or not shape_of(node.outputs[0]):
        return False

    rounding = rounding_of(quantize)
    finish, sums, bias = tail.finish(grid, rounding), _sums_of(node), _bias_of(node)
    if finish is None or sums is None or bias is None:
        return False
    arrays = [scale, shift + scale * bias, np.ones(()) if slope is None else slope, grid.scale]
    if (found := per_channel(arrays, node.outputs[0], channel_axis(node))) is None:
        return False
    scale, bias, slopes, steps = found
    if sums.rows is None and (sums.unit * scale <= 0).any():
        return False

    is_plain = slope is None and (scale == 1).all() and (sums.unit > 0).all()
    as_stored = _as_stored(node, layers, sums, bias) if rounding and is_plain else None
    weights, unit, integer_bias, largest = as_stored or _fitted(node, sums, sums.unit * scale, bias, steps)
    attributes: dict[str, Any] = {"x_zero": sums.source.grid.shared_zero, **finish}
    if rounding and as_stored:
        attributes |= tflite.product_rescale(node, unit, steps, rounding, signed=SIGNED in quantize.metadata_props)
    elif slope is None and (exact := as_shifts(unit / steps, rewriter.rescale)):
        attributes["multipliers"], attributes["shifts"] = exact
    else:
        factors = np.stack([unit / steps, unit / steps * slopes])
        multipliers, attributes["shifts"] = fixed_point(factors, multiplier_bits(rewriter.rescale, largest))
        attributes["multipliers"] = multipliers[0]
        if slope is not None:
            attributes["negative_multipliers"] = multipliers[1]
    if sums.other:
        attributes["weights_zero"] = sums.other.grid.shared_zero
    _replace(rewriter, quantize, [node, *layers], [sums.source.value, weights, integer_bias], attributes)
    return True


def match_float_product(rewriter: Rewriter, node: ir.Node) -> None:
    """A product of integers with constant weights, whose result is not quantized, gives floats from its exact sums."""
    if node.op_type not in PRODUCTS or dtype_of(node.outputs[0]) != np.float32 or not shape_of(node.outputs[0]):
        return
    sums, bias, axis = _sums_of(node), _bias_of(node), channel_axis(node)
    found = None if bias is None else per_channel([np.ones(()), bias], node.outputs[0], axis)
    if sums is None or sums.rows is None or found is None or 255 * _reach(sums.rows).max() > INT32_MAX:
        return
    (scale, shift), layers = found, [node]
    while (follower := sole_consumer(layers[-1].outputs[0])) and (step := linear_step(follower)):
        if (found := per_channel([step[1], step[2]], node.outputs[0], axis)) is None:
            break
        scale, shift, layers = scale * found[0], shift * found[0] + found[1], [*layers, follower]
    attributes = {"scales": (sums.unit * scale).astype(np.float32), "offsets": shift.astype(np.float32)}
    operands = sums.source.value, _as_weights(node, sums.rows), np.zeros(len(shift), np.int32)
    _replace(rewriter, layers[-1], layers, operands, {"x_zero": sums.source.grid.shared_zero, **attributes})


def _replace(
    rewriter: Rewriter,
    last: ir.Node,
    layers: Sequence[ir.Node],
    operands: Sequence[ir.Value | Array],
    attributes: dict[str, Any],
) -> None:
    node, convolves = layers[0], layers[0].op_type in CONVOLUTIONS
    # Only a standard operator's name tells `window_of` how to work out its padding.
    window = window_of(node) if convolves else None
    op_type = f"Integer{node.op_type}" if convolves else "IntegerMatMul"
    new = rewriter.replace(last, layers, op_type, operands, **attributes)
    if window:
        new.attributes.update(node.attributes)
        pads = window.pads_begin + window.pads_end
        set_attributes(new, kernel_shape=window.kernel, pads=pads, auto_pad=None, output_shape=None)


def _bias_of(node: ir.Node) -> Array | None:
    """Shaped to broadcast to the output."""
    if input_of(node, 2) is None:
        return np.zeros(())
    bias = real_constant(node.inputs[2])
    if bias is None or node.op_type == "Gemm":
        return None if bias is None else bias * attribute(node, "beta", 1.0)
    return bias.reshape(-1, *[1] * (len(shape_of(node.outputs[0])) - 2))


def _sums_of(node: ir.Node) -> _Sums | None:
    source, weights = stored(node.inputs[0]), stored(node.inputs[1])
    if source is None or weights is None or source.grid.dtype != np.uint8 or source.grid.shared_zero is None:
        return None
    if attribute(node, "transA") or len(shape_of(weights.value)) < 2:
        return None
    array, alpha = constant_of(weights.value), attribute(node, "alpha", 1.0)
    if array is None:
        if node.op_type != "MatMul" or not activation(node.inputs[0]) or not activation(node.inputs[1]):
            return None
        return _Sums(source, source.grid.scale * weights.grid.scale, other=weights)
    if array.dtype.itemsize > 1 or (node.op_type == "MatMul" and array.ndim != 2):
        return None
    scales = along(source.grid.scale, shape_of(source.value), channel_axis(node))
    if scales is None:
        return None
    units = to_rows(node, np.broadcast_to(weights.grid.scale.astype(np.float32), array.shape))
    if (units != units[:, :1]).any():
        return None
    # A scale per input channel fits only where a filter reads channels of one scale, as a depthwise filter does.
    seen = scales[input_channels(node)]
    if (seen != seen[:, :1]).any():
        return None
    unit = units[:, 0] * np.repeat(seen[:, 0], len(units) // len(seen)) * alpha
    return _Sums(source, unit, to_rows(node, array.astype(np.int16) - weights.grid.zero.astype(np.int16)))


def _reach(rows: Array) -> Array:
    return np.asarray(np.abs(rows).sum(axis=1, dtype=np.int64))


def _as_weights(node: ir.Node, rows: Array) -> Array:
    weights = from_rows(node, rows.astype(np.int8 if rows.min() >= -128 and rows.max() <= 127 else np.int16))
    return weights.T if attribute(node, "transB") else weights


def _as_stored(
    node: ir.Node, layers: Sequence[ir.Node], sums: _Sums, bias: Array
) -> tuple[ir.Value | Array, Array, Array, int] | None:
    """As `_fitted`, with the file's own integers. None if the bias is not such, or the sums might overflow."""
    operands = (stored(value) for layer in (node, *layers) for value in layer.inputs)
    found = next((operand for operand in operands if operand and operand.grid.dtype == np.int32), None)
    integers = constant_of(found.value) if found else np.zeros(len(bias), np.int32)
    if integers is None or integers.size != len(bias):
        return None
    if not np.array_equal(found.grid.real(integers).ravel() if found else integers, bias):
        return None
    weights: ir.Value | Array
    if sums.rows is None:
        assert sums.other is not None
        weights, reach = sums.other.value, np.array(255 * shape_of(node.inputs[0])[-1])
    else:
        weights, reach = _as_weights(node, sums.rows), _reach(sums.rows)
    largest = int((255 * reach + np.abs(integers.ravel().astype(np.int64))).max())
    return (weights, sums.unit, integers.ravel(), largest) if largest <= INT32_MAX else None


def _fitted(
    node: ir.Node, sums: _Sums, unit: Array, bias: Array, steps: Array
) -> tuple[ir.Value | Array, Array, Array, int]:
    """The weights, positive units, the int32 bias, and the largest size that a sum can have."""
    weights: ir.Value | Array
    if sums.rows is None:
        assert sums.other is not None
        weights, reach = sums.other.value, np.array(255 * shape_of(node.inputs[0])[-1])
    else:
        rows = sums.rows * np.sign(unit).astype(np.int16)[:, None]
        unit = np.where(unit == 0, steps / 2**16, np.abs(unit))
        # Beside a bias this large, a filter's low bits are far below one step of the output.
        coarser = np.maximum(1, np.ceil(np.abs(bias) / unit / _LARGEST_BIAS))
        if (coarser > 1).any():
            rows, unit = np.rint(rows / coarser[:, None]).astype(np.int16), unit * coarser
        weights, reach = _as_weights(node, rows), _reach(rows)
    integer_bias = np.rint(bias / unit)
    largest = float((255 * reach + np.abs(integer_bias)).max())
    require_fits(node, largest)
    return weights, unit, integer_bias.astype(np.int32), int(largest)
