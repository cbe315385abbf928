"""The input elements that a layer's filters meet, at a sample of its output positions."""

import math

import numpy as np
import onnx_ir as ir

from netkiln.model.graph import Array, shape_of
from netkiln.model.windows import window_of
from netkiln.ops import CONVOLUTIONS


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
        found *= self._inside
        return np.asarray(found.reshape(-1, self._inside.shape[1]))
