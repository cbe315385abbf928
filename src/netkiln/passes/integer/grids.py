"""What QuantizeLinear and DequantizeLinear stand for, and real factors as the multipliers and shifts of `rescale`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from netkiln.errors import ModelError, UnsupportedError
from netkiln.keywords import Keyword
from netkiln.model.card import Rescale
from netkiln.model.graph import Array, attribute, constant_of, dtype_of, input_of, shape_of
from netkiln.ops.evaluate import evaluate

INT32_MAX = 2**31 - 1

# How many bits of a multiplier each mode may set. Further bits than _SPAN below the first are not worth a shift.
_TERMS = {"shift": 1, "double-shift": 2}
_SPAN = 7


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


def fixed_point(factors: Array, bits: int = 31, longest_shift: int = 62) -> tuple[Array, Array]:
    """int32 multipliers under 2**bits and their shifts. Factors along the first axis share one shift."""
    _, exponents = np.frexp(np.abs(factors).max(axis=0))
    shifts = np.clip(bits - exponents, 1, longest_shift)
    multipliers = np.clip(np.rint(np.ldexp(factors, shifts)), 1 - 2**bits, 2**bits - 1)
    return multipliers.astype(np.int32), np.asarray(shifts, np.int32)


def multiplier_bits(rescale: Rescale, largest_sum: int) -> int:
    """In the shift modes, a factor that is no shift still keeps its product within 32 bits."""
    return 31 if rescale == "fixed" else max(8, 30 - largest_sum.bit_length())


def reachable_above(factors: Array, rescale: Rescale) -> Array:
    """The smallest factors that a mode can apply exactly and that are no smaller than those given."""
    if rescale == "fixed":
        return factors
    mantissas, exponents = np.frexp(factors)
    choices = np.array([0.5, *(0.5 + 0.5 ** np.arange(_SPAN + 1, 1, -1) if _TERMS[rescale] == 2 else ()), 1.0])
    return np.asarray(np.ldexp(choices[np.searchsorted(choices, mantissas)], exponents))


def as_shifts(factors: Array, rescale: Rescale) -> tuple[Array, Array] | None:
    """Multipliers of one or two set bits, if the factors are such but for the rounding of float32 scales."""
    if rescale == "fixed" or (factors <= 0).any():
        return None
    exact = reachable_above(factors * (1 - 1e-6), rescale)
    if not np.allclose(exact, factors, rtol=1e-6, atol=0):
        return None
    multipliers, shifts = fixed_point(exact[None], _SPAN + 1)
    multipliers = multipliers[0]
    while (even := (multipliers % 2 == 0) & (shifts > 1)).any():
        multipliers, shifts = multipliers >> even, shifts - even
    return multipliers.astype(np.int32), shifts.astype(np.int32)


def require_fits(node: ir.Node, largest_sum: float) -> None:
    if largest_sum > INT32_MAX:
        raise UnsupportedError(
            f"layer {node.name} ({node.op_type}) could overflow its 32-bit sums, which may reach {largest_sum:,.0f}",
            f"Quantize again with fewer {Keyword('weight_bits')}, or with {Keyword('keep_float', [node.name])}.",
        )
