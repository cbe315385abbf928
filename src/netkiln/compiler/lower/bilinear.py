"""Bilinear enlargement of an image with many channels in one pass, with the sum that follows it."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from netkiln.compiler import calls, structs
from netkiln.compiler.lower.context import Context
from netkiln.compiler.plan import ByRows, Call
from netkiln.compiler.structs import Loop
from netkiln.compiler.tensor import Tensor, channels_last, constant
from netkiln.model.graph import shape_of, sole_consumer
from netkiln.model.resize import Taps
from netkiln.ops import ADDITIONS

# With fewer, a pass along each axis is faster: its runs are whole rows.
_FEWEST_CHANNELS = 64


def fits(source: Tensor, axes: Mapping[int, Taps]) -> bool:
    if source.rank != 4 or set(axes) != {2, 3} or source.shape[0] > 1 or not source.is_adjacent(1):
        return False
    is_bilinear = all(taps.indices.shape[1] == 2 and not taps.outside.any() for taps in axes.values())
    return is_bilinear and source.shape[1] >= _FEWEST_CHANNELS


def lower(context: Context, value: ir.Value, source: Tensor, axes: Mapping[int, Taps]) -> None:
    addend, node = None, sole_consumer(value) if context.fuse else None
    if node and node.op_type in ADDITIONS and len(node.inputs) == 2:
        other = node.inputs[node.inputs[0] is value]
        if other and context.is_ready(other) and shape_of(other) == shape_of(value):
            addend, value = context.with_adjacent_channels(context.tensor(other, channels_last(4))), node.outputs[0]
            context.absorb(node)
    out = context.result(value, channels_last(4))
    (_, channels, height, width), added = out.shape, addend.strides if addend else (0,) * 4
    offsets = np.concatenate([axes[axis].indices * source.strides[axis] for axis in (2, 3)]).astype(np.int32)
    weights = np.concatenate([axes[axis].weights for axis in (2, 3)]).astype(np.float32)
    operands = out, source, constant(offsets), constant(weights), addend
    outer = Loop(width, (out.strides[3], 0, 0, 1, added[3])), Loop(height, (out.strides[2], 0, 1, 0, added[2]))
    loops = calls.around(Loop(channels, (1, 1, 0, 0, 1)), outer, channels)

    def call(per_row: int) -> Call:
        layer = structs.Bilinear(out.dtype, source.dtype, replace(loops, per_row=per_row), height, bool(addend))
        return Call(layer, operands, out.size / 4)

    rows = tuple(calls.rows_of(t.select(0, 0)) if t else None for t in (out, None, None, None, addend))
    context.emit(replace(call(0), by_rows=ByRows(rows, lambda _: call(width))))
    context.bind(value, out)
