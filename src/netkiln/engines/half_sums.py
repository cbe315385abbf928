"""Sums of products as a device with FP16 accumulators makes them.

Devices differ in the order of their sums. Here the running sum is rounded to FP16 after each input channel.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from netkiln.model.graph import Array, attribute
from netkiln.ops import CONVOLUTIONS
from netkiln.ops.evaluate import Evaluator


def sum_in_halves(evaluate: Evaluator, node: ir.Node, arrays: Sequence[Array | None]) -> Array:
    """The node's output, from float32 operands. The bias starts the sum."""
    x, weights, *bias = (array for array in arrays if array is not None)
    total = np.zeros((), np.float16)
    for part, part_weights in _by_input_channel(node, x, weights):
        (term,) = evaluate(node, [part, part_weights, *bias])
        total = np.add(total, term, out=term).astype(np.float16)
        bias = [np.zeros_like(array) for array in bias]
    return total


def _by_input_channel(node: ir.Node, x: Array, weights: Array) -> Iterator[tuple[Array, Array]]:
    if node.op_type not in CONVOLUTIONS:
        x_axis = 0 if attribute(node, "transA") else -1
        weights_axis = -1 if attribute(node, "transB") or weights.ndim == 1 else -2
        for channel in range(x.shape[x_axis]):
            yield x.take([channel], x_axis), weights.take([channel], weights_axis)
        return
    per_group = x.shape[1] // attribute(node, "group", 1)
    for channel in range(per_group):
        in_each_group = slice(channel, None, per_group)
        yield x[:, in_each_group], weights[:, [channel]] if node.op_type == "Conv" else weights[in_each_group]
