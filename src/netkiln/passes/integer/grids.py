"""Reads what QuantizeLinear and DequantizeLinear nodes stand for."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from netkiln.errors import ModelError
from netkiln.model.graph import Array, attribute, constant_of, dtype_of, input_of, shape_of
from netkiln.ops.evaluate import evaluate


@dataclass(frozen=True, eq=False)
class Grid:
    """real = (integer - zero) * scale. Both arrays have one element, or are shaped to broadcast along one axis."""

    scale: Array
    zero: Array
    dtype: np.dtype[Any]

    @property
    def shared_zero(self) -> int | None:
        return int(self.zero.flat[0]) if (self.zero == self.zero.flat[0]).all() else None

    @property
    def is_scalar(self) -> bool:
        return self.scale.size == 1 and self.zero.size == 1

    def same_as(self, other: "Grid") -> bool:
        arrays = ((self.scale, other.scale), (self.zero, other.zero))
        return self.dtype == other.dtype and all(np.array_equal(mine, theirs) for mine, theirs in arrays)

    def real(self, integers: Array) -> Array:
        return np.asarray((integers.astype(np.float64) - self.zero) * self.scale)

    def integers(self, real: Array | float) -> Array:
        limits = np.iinfo(self.dtype)
        steps = np.rint(np.nan_to_num(real / self.scale, posinf=limits.max, neginf=-limits.max))
        return np.asarray(np.clip(steps + self.zero, limits.min, limits.max)).astype(self.dtype)


@dataclass(frozen=True)
class Stored:
    """An integer tensor, computed or constant, and what it stands for."""

    value: ir.Value
    grid: Grid


def grid_of(node: ir.Node) -> Grid | None:
    """The grid of a Q or DQ node, unless it is computed at run time, or comes in blocks."""
    scale, zero = constant_of(node.inputs[1]), constant_of(input_of(node, 2))
    integer = node.outputs[0] if node.op_type == "QuantizeLinear" else node.inputs[0]
    if scale is None or (zero is None and input_of(node, 2) is not None) or attribute(node, "block_size"):
        return None
    if "int" not in dtype_of(integer).name:
        return None
    scale = scale.astype(np.float64)
    zero = np.zeros(scale.shape, np.int64) if zero is None else zero.astype(np.int64)
    if not np.isfinite(scale).all() or (node.op_type == "QuantizeLinear" and not scale.all()):
        raise ModelError(f"layer {node.name} ({node.op_type}) has a scale that is zero, infinite or NaN")
    if (scale == scale.flat[0]).all() and (zero == zero.flat[0]).all():
        return Grid(np.array(scale.flat[0]), np.array(zero.flat[0]), dtype_of(integer))
    shape = [1] * len(shape_of(integer))
    shape[attribute(node, "axis", 1)] = -1
    return Grid(scale.reshape(shape), zero.reshape(shape), dtype_of(integer))


def stored(value: ir.Value | None) -> Stored | None:
    """The integers behind a value that a DequantizeLinear gives."""
    node = value.producer() if value is not None else None
    if node is None or node.op_type != "DequantizeLinear" or node.inputs[0] is None:
        return None
    grid = grid_of(node)
    return None if grid is None else Stored(node.inputs[0], grid)


def activation(value: ir.Value | None) -> Stored | None:
    """`stored`, for uint8 with one positive scale."""
    found = stored(value)
    return found if found and found.grid.dtype == np.uint8 and found.grid.is_scalar and found.grid.scale > 0 else None


def real_constant(value: ir.Value | None) -> Array | None:
    """A constant, quantized or not, as float64."""
    node = value.producer() if value is not None else None
    if node is None or node.op_type != "DequantizeLinear":
        array = constant_of(value)
        return None if array is None else array.astype(np.float64)
    arrays = [constant_of(operand) for operand in node.inputs if operand is not None]
    if arrays[0] is None or any(array is None for array in arrays):
        return None
    grid = grid_of(node)
    return grid.real(arrays[0]) if grid else evaluate(node, arrays)[0].astype(np.float64)


def along(array: Array, shape: tuple[int, ...], axis: int) -> Array | None:
    """One value for each position along `axis`, if an array that broadcasts to `shape` varies in no other way."""
    aligned = (1,) * (len(shape) - array.ndim) + array.shape
    return np.broadcast_to(array.ravel(), shape[axis]) if array.size == aligned[axis] else None
