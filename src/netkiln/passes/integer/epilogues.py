"""Reads the layers that may follow a product: clips, leaky slopes, and scales and shifts by constants."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from netkiln.model.graph import Array, attribute, input_of, shape_of
from netkiln.model.integer import Rounding
from netkiln.ops import EPILOGUES, RECTIFIERS
from netkiln.passes.integer import tflite
from netkiln.passes.integer.grids import Grid, along, real_constant


@dataclass(frozen=True)
class Tail:
    """`layers` take `source` to the value that is quantized."""

    source: ir.Value
    layers: tuple[ir.Node, ...] = ()
    low: float = -math.inf
    high: float = math.inf

    def finish(self, grid: Grid, rounding: Rounding | None = None) -> dict[str, int] | None:
        """The attributes of `finish`, unless the channels would need different ones."""
        bounds = np.array(self.low), np.array(self.high)
        if rounding:
            low, high = (tflite.nearest(bound.astype(np.float32) / grid.scale.astype(np.float32)) for bound in bounds)
            bounds = low * grid.scale, high * grid.scale
        low, high = map(grid.integers, bounds)
        if grid.shared_zero is None or (grid.scale <= 0).any() or np.ptp(low) or np.ptp(high):
            return None
        return {"y_zero": grid.shared_zero, "low": int(low.flat[0]), "high": int(high.flat[0])}


def clip_bounds(node: ir.Node) -> tuple[float, float] | None:
    if node.op_type == "Relu":
        return 0.0, math.inf
    if node.op_type != "Clip":
        return None
    low = np.array(-math.inf) if input_of(node, 1) is None else real_constant(node.inputs[1])
    high = np.array(math.inf) if input_of(node, 2) is None else real_constant(node.inputs[2])
    return None if low is None or high is None or low > high else (float(low.item()), float(high.item()))


def strip_clips(value: ir.Value) -> Tail:
    tail = Tail(value)
    while (node := tail.source.producer()) and (bounds := clip_bounds(node)) and (source := node.inputs[0]):
        low, high = np.clip(bounds, tail.low, tail.high).tolist()
        tail = Tail(source, (node, *tail.layers), low, high)
    return tail


def slope_of(node: ir.Node | None) -> Array | None:
    """What a leaky ReLU or PReLU multiplies negative values by."""
    if node is not None and node.op_type == "LeakyRelu":
        return np.array(np.float32(attribute(node, "alpha", 0.01)), np.float64)
    return real_constant(node.inputs[1]) if node is not None and node.op_type == "PRelu" else None


def linear_step(node: ir.Node) -> tuple[ir.Value, Array, Array] | None:
    """(source, scale, shift) of a batch norm, or of arithmetic with a constant. The arrays broadcast to the source."""
    if node.op_type not in EPILOGUES - RECTIFIERS:
        return None
    computed = [value for value in node.inputs if value is not None and real_constant(value) is None]
    if len(computed) != 1 or shape_of(computed[0]) != shape_of(node.outputs[0]):
        return None
    source, first = computed[0], computed[0] is node.inputs[0]
    arrays = [array for array in map(real_constant, node.inputs) if array is not None]
    one, zero = np.ones(()), np.zeros(())
    match node.op_type:
        case "Add":
            return source, one, arrays[0]
        case "Sub":
            return (source, one, -arrays[0]) if first else (source, -one, arrays[0])
        case "Mul":
            return source, arrays[0], zero
        case "Div":
            return (source, 1 / arrays[0], zero) if first and arrays[0].all() else None
    if not first or attribute(node, "training_mode"):
        return None
    gamma, beta, mean, variance = (array.reshape(-1, *[1] * (len(shape_of(source)) - 2)) for array in arrays)
    scale = gamma / np.sqrt(variance + np.float32(attribute(node, "epsilon", 1e-5)))
    return source, scale, beta - mean * scale


def per_channel(arrays: list[Array], value: ir.Value, axis: int) -> list[Array] | None:
    found = [along(array, shape_of(value), axis) for array in arrays]
    return None if any(array is None for array in found) else [array for array in found if array is not None]
