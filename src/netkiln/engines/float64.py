"""The graph in float64, which tells rounding from a fault."""

import numpy as np
import onnx_ir as ir

from netkiln.engines.reference import ReferenceEngine
from netkiln.engines.sliding import convolve, convolve_transposed
from netkiln.errors import UnsupportedError
from netkiln.model.graph import Array, attribute, shape_of
from netkiln.model.windows import window_of
from netkiln.ops.weights import to_rows

_CONVOLUTIONS = {"Conv": convolve, "ConvTranspose": convolve_transposed}


class Float64Engine(ReferenceEngine):
    """ONNX Runtime lacks float64 for convolutions, so those are ours.

    The few other layers that lack it, such as Resize, run in float32. That is one rounding, where a sum has hundreds.
    """

    def _run(self, inputs: list[Array]) -> list[Array]:
        return self._traced_outputs(inputs)

    def _stored(self, array: Array, value: ir.Value) -> Array:
        return _as(np.float64, np.asarray(array))

    def _compute(self, node: ir.Node, arrays: list[Array | None]) -> list[Array]:
        wide = [None if array is None else _as(np.float64, array) for array in arrays]
        if node.op_type in _CONVOLUTIONS:
            x, weights, *bias = (array for array in wide if array is not None)
            size, rows = shape_of(node.outputs[0])[2:], to_rows(node, weights)
            sums = _CONVOLUTIONS[node.op_type](x, rows, attribute(node, "group", 1), window_of(node), size)
            return [sums + bias[0].reshape(-1, *[1] * len(size)) if bias else sums]
        try:
            return super()._compute(node, wide)
        except UnsupportedError:
            return super()._compute(node, [None if array is None else _as(np.float32, array) for array in arrays])


def _as(dtype: type[np.floating], array: Array) -> Array:
    return array.astype(dtype, copy=False) if array.dtype.kind == "f" else array
