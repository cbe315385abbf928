"""The taps of a Resize: which inputs each output reads, and with what weights."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from netkiln.model.graph import Array, attribute, constant_of, input_of, shape_of

# The precision of an integer Resize's weights.
RESIZE_BITS = 11


@dataclass(frozen=True)
class Taps:
    """`indices` and `weights` are [output position][tap]. Positions that are `outside` take the extrapolation value."""

    indices: Array
    weights: Array
    outside: Array


def resize_taps(node: ir.Node) -> dict[int, Taps]:
    """The taps of each axis that the node changes. Its region, scales and sizes must be constant."""
    inputs, outputs = shape_of(node.inputs[0]), shape_of(node.outputs[0])
    axes = [axis % len(inputs) for axis in attribute(node, "axes") or range(len(inputs))]
    region, scales, sizes = (constant_of(input_of(node, index)) for index in (1, 2, 3))
    if scales is None or not scales.size:
        assert sizes is not None
        scales = sizes.astype(np.float32) / np.array([inputs[axis] for axis in axes], np.float32)
        policy = attribute(node, "keep_aspect_ratio_policy", "stretch")
        if policy != "stretch":
            scales = np.full_like(scales, scales.min() if policy == "not_larger" else scales.max())
    regions = region.reshape(2, -1).T if region is not None and region.size else np.array([(0, 1)] * len(axes))

    found = {}
    for axis, scale, (start, end) in zip(axes, scales.astype(np.float32), regions, strict=True):
        crops = _mode(node) == "tf_crop_and_resize"
        if scale == 1 and inputs[axis] == outputs[axis] and not (crops and (start, end) != (0, 1)):
            continue
        at = _coordinates(_mode(node), inputs[axis], outputs[axis], scale, np.float32(start), np.float32(end))
        if bits := attribute(node, "step_bits"):
            at = _in_whole_steps(_mode(node), inputs[axis], outputs[axis], 2**bits)
        outside = crops & ((at < 0) | (at > inputs[axis] - 1))
        found[axis] = Taps(*_interpolation(node, at.astype(np.float64), inputs[axis], float(scale)), outside)
    return found


def _mode(node: ir.Node) -> str:
    return str(attribute(node, "coordinate_transformation_mode", "half_pixel"))


def _coordinates(mode: str, inputs: int, outputs: int, scale: np.float32, start: np.float32, end: np.float32) -> Array:
    """In float32, as ONNX Runtime computes them: where a coordinate is a tie, its rounding decides the neighbour."""
    at = np.arange(outputs, dtype=np.float32)
    if mode == "asymmetric":
        return at / scale
    if mode == "tf_half_pixel_for_nn":
        return (at + 0.5) / scale
    if mode == "align_corners":
        return at * (inputs - 1) / max(outputs - 1, 1)
    if mode == "tf_crop_and_resize":
        if outputs == 1:
            return at + 0.5 * (start + end) * (inputs - 1)
        return start * (inputs - 1) + at * (end - start) * (inputs - 1) / (outputs - 1)
    if mode == "pytorch_half_pixel" and outputs == 1:
        return at
    offset = inputs / 2 * (1 - outputs / (scale * inputs)) if mode == "half_pixel_symmetric" else 0
    return offset + (at + 0.5) / scale - 0.5


def _in_whole_steps(mode: str, inputs: int, outputs: int, unit: int) -> Array:
    """Coordinates as TFLite's int8 kernel has them: a whole number of 1 / `unit` apart, so the last ones drift."""
    spans, gaps = (inputs - 1, outputs - 1) if mode == "align_corners" and outputs > 1 else (inputs, outputs)
    step = (unit * spans + gaps // 2) // gaps
    return np.asarray((np.arange(outputs) * step + (step // 2 - unit // 2) * ("half_pixel" in mode)) / unit)


def _interpolation(node: ir.Node, at: Array, size: int, scale: float) -> tuple[Array, Array]:
    mode = attribute(node, "mode", "nearest")
    if mode == "nearest":
        nearest = {
            "round_prefer_floor": np.ceil(at - 0.5 - 1e-6),
            "round_prefer_ceil": np.floor(at + 0.5 + 1e-6),
            "floor": np.floor(at),
            "ceil": np.ceil(at),
        }[attribute(node, "nearest_mode", "round_prefer_floor")]
        return nearest.clip(0, size - 1).astype(np.int64)[:, None], np.ones((len(at), 1))

    # Antialiasing widens the filter by the factor of the reduction.
    squeeze = min(scale, 1.0) if attribute(node, "antialias") else 1.0
    radius = math.ceil((1 if mode == "linear" else 2) / squeeze)
    indices = np.floor(at).astype(np.int64)[:, None] + np.arange(1 - radius, radius + 1)
    x = np.abs(indices - at[:, None]) * squeeze
    if mode == "linear":
        weights = np.maximum(0, 1 - x)
    else:
        a = attribute(node, "cubic_coeff_a", -0.75)
        weights = np.select([x <= 1, x < 2], [((a + 2) * x - (a + 3)) * x * x + 1, ((x - 5) * x + 8) * x * a - 4 * a])
    if attribute(node, "exclude_outside"):
        weights = weights * ((indices >= 0) & (indices < size))
    totals = weights.sum(axis=1, keepdims=True)
    return indices.clip(0, size - 1), weights / np.where(totals == 0, 1, totals)


def fixed_weights(weights: Array) -> Array:
    """Interpolation weights, [position][tap], as integers whose rows sum to 2**RESIZE_BITS."""
    sums = np.rint(np.cumsum(weights, axis=1) * 2**RESIZE_BITS).astype(np.int32)
    return np.asarray(np.diff(sums, axis=1, prepend=0), np.int32)
