"""Rounds filters so that the layer's output, and not each weight, changes least.

With H = L L' the covariance of the layer's input, weights are rounded one input at a time, and each one's error is
made up for by those still to come (Babai's nearest plane; GPTQ and LDLQ are the same rule). The error that the input
already carries from earlier layers is made up for too, as far as a linear layer can.

Arrays are [group][filter][input], [group][input][position] and [group][filter][position].
"""

import math

import numpy as np
import onnx_ir as ir

from netkiln.model.graph import Array, shape_of
from netkiln.model.windows import window_of
from netkiln.ops import CONVOLUTIONS

_BLOCK = 128
# Added to the covariance's diagonal, as a share of it: always, and where there are as many inputs as positions.
_DAMPING, _DAMPING_WHEN_SHORT = 1e-3, 0.3
# The variance that rounding alone gives an input.
_ROUNDING_NOISE = 1 / 12


def positions_of(node: ir.Node) -> int:
    shape = shape_of(node.outputs[0])
    return math.prod(shape[:-1] if node.op_type == "MatMul" else shape[:1] + shape[2:])


class Patches:
    """Gathers [input channel and kernel place][position] from arrays of the layer's input. Padding gives zeros."""

    def __init__(self, node: ir.Node, positions: Array, *, of_output: bool = False) -> None:
        """With `of_output`, it gathers [channel][position] from arrays like a convolution's output instead."""
        self._positions, self._inside = positions[None], np.ones((1, len(positions)), bool)
        self._channels_last = node.op_type not in CONVOLUTIONS
        if self._channels_last or of_output:
            return
        window, given, made = window_of(node), shape_of(node.inputs[0]), shape_of(node.outputs[0])
        batch, *places = np.unravel_index(positions, made[:1] + made[2:])
        taps = np.indices(window.kernel).reshape(len(places), -1, 1)
        index, inside = batch, np.ones((taps.shape[1], len(positions)), bool)
        for axis, size in enumerate(given[2:]):
            offsets = taps[axis] * window.dilations[axis] - window.pads_begin[axis]
            if node.op_type == "Conv":
                place = places[axis] * window.strides[axis] + offsets
            else:
                place, between = np.divmod(places[axis] - offsets, window.strides[axis])
                inside &= between == 0
            inside &= (place >= 0) & (place < size)
            index = index * size + place
        self._positions, self._inside = index * inside, inside

    def __call__(self, array: Array, zero: int = 0) -> Array:
        """As float32, less `zero`."""
        if self._channels_last:
            return np.asarray(array.reshape(-1, array.shape[-1])[self._positions[0]].T - np.float32(zero))
        found = array.swapaxes(0, 1).reshape(array.shape[1], -1).take(self._positions, axis=1) - np.float32(zero)
        if not self._inside.all():
            found *= self._inside
        return np.asarray(found.reshape(-1, self._inside.shape[1]))


def round_filters(
    filters: Array, units: Array, inputs: Array, missing: Array, low: int, high: int, longest: int
) -> tuple[Array, Array, Array]:
    """Integers from `low` to `high`; each filter's unit, the best in `units` [choice][group][filter]; and the change.

    `inputs` have a mean of zero. `missing` is what the filters' output lacks on them, and the change is what rounding
    adds to it. Filters are rounded in parts of at most `longest`, since a covariance grows with the square of that.
    """
    rounded, change = np.empty(filters.shape, np.int8), np.zeros_like(missing)
    parts = np.array_split(np.arange(filters.shape[2]), -(-filters.shape[2] // longest))
    for part in (slice(columns[0], columns[-1] + 1) for columns in parts):
        own, read = filters[:, :, part], inputs[:, part]
        rounded[:, :, part], best = _round_part(own, units, read, missing - change, low, high)
        units = np.take_along_axis(units, best[None], axis=0)
        change += (rounded[:, :, part] * units[0, :, :, None] - own).astype("f4") @ read
    return rounded, units[0], change


def halves_of(positions: int) -> tuple[slice, slice]:
    return slice(0, -(-positions // 2)), slice(positions // 2, None)


def borne_out(first: Array, second: Array) -> Array:
    """The mean of two estimates of a correction, shrunk by as much as they disagree.

    Positions within a photo are alike, so a correction can look sure and yet suit only the photos at hand.
    """
    mean = (first + second) / 2
    agreed, size = np.sum(first * second, dtype=np.float64), np.sum(np.square(mean), dtype=np.float64)
    return np.asarray(mean * float(max(0, agreed / size) if size else 0))


def _round_part(
    filters: Array, units: Array, inputs: Array, missing: Array, low: int, high: int
) -> tuple[Array, Array]:
    groups, positions = np.arange(len(inputs))[:, None], inputs.shape[2]
    order, factor = _factor(inputs)
    # From here on, arrays are [group][input][filter], in units of the first choice.
    halves = [inputs[:, :, half] @ missing[:, :, half].swapaxes(1, 2) for half in halves_of(positions)]
    halves = [half / (units[0, :, None] * positions / 2).astype("f4") for half in halves]
    both = _solve_lower(factor, np.concatenate(halves, axis=2)[groups, order])
    wanted = borne_out(*np.split(both, 2, axis=2))
    weights = (filters / units[0, :, :, None]).astype("f4").swapaxes(1, 2)[groups, order]

    best, least, rounded = np.zeros(units.shape[1:], int), np.full(units.shape[1:], np.inf), np.zeros_like(weights)
    for index, gain in enumerate((units[0] / units)[:, :, None].astype("f4")):
        integers, errors = _nearest_plane(factor, weights * gain, wanted * gain, low, high)
        errors /= np.square(gain[:, 0])
        better = errors < least
        best[better], least[better] = index, errors[better]
        np.copyto(rounded, integers, where=better[:, None])
    return rounded[groups, np.argsort(order, axis=1)].swapaxes(1, 2), best


def _factor(inputs: Array) -> tuple[Array, Array]:
    """An order of the inputs, and the Cholesky factor of their covariance in that order."""
    length, positions = inputs.shape[1:]
    covariance = inputs @ inputs.swapaxes(1, 2) / np.float32(positions)
    diagonal = np.einsum("gii->gi", covariance)
    # The strongest inputs come last and are rounded first, while there are most weights left to make up for them.
    order = np.argsort(diagonal, axis=1)
    unsure = _DAMPING_WHEN_SHORT * length / positions * (diagonal + diagonal.mean(axis=1, keepdims=True)) / 2
    diagonal += _DAMPING * diagonal + unsure + _ROUNDING_NOISE
    covariance = covariance[np.arange(len(order))[:, None, None], order[:, :, None], order[:, None, :]]
    return order, np.linalg.cholesky(covariance)


def _nearest_plane(factor: Array, weights: Array, wanted: Array, low: int, high: int) -> tuple[Array, Array]:
    """Integers that make factor' @ (integers - weights) near `wanted`, and each filter's squared distance from it."""
    changes, errors = np.zeros_like(weights), np.zeros_like(weights[:, 0])
    for stop in range(factor.shape[1], 0, -_BLOCK):
        start = max(0, stop - _BLOCK)
        block = wanted[:, start:stop] - factor[:, stop:, start:stop].swapaxes(1, 2) @ changes[:, stop:]
        within = factor[:, start:stop, start:stop].swapaxes(1, 2).copy()
        own, exact = changes[:, start:stop], weights[:, start:stop]
        for index in reversed(range(stop - start)):
            rest = block[:, index] - (within[:, index, None, index + 1 :] @ own[:, index + 1 :])[:, 0]
            ideal = exact[:, index] + rest / within[:, index, index, None]
            own[:, index] = np.minimum(np.maximum(np.rint(ideal), low), high) - exact[:, index]
        errors += np.square(block - within @ own).sum(axis=1)
    return np.rint(weights + changes), errors


def _solve_lower(factor: Array, right: Array) -> Array:
    """numpy has no triangular solver, and its general one would take several times as long as all the rest."""
    for start in range(0, factor.shape[1], _BLOCK):
        part = slice(start, start + _BLOCK)
        rest = right[:, part] - factor[:, part, :start] @ right[:, :start]
        right[:, part] = np.linalg.inv(factor[:, part, part]) @ rest
    return right
