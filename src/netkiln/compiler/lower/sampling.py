"""Reading an image at computed places, and the grid of places that an affine map gives."""

import numpy as np
import onnx_ir as ir

from netkiln.compiler import calls, structs
from netkiln.compiler.calls import CannotLower
from netkiln.compiler.lower.context import Context, require_floats
from netkiln.compiler.plan import Call
from netkiln.compiler.tensor import channels_last, constant, temporary
from netkiln.model.graph import attribute, shape_of

_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
# With fewer channels, putting them side by side costs more than it saves.
_FEW_CHANNELS = 8


def grid_sample(context: Context, node: ir.Node) -> None:
    require_floats(*node.inputs)
    source, grid = context.tensor(node.inputs[0]), context.tensor(node.inputs[1])
    if source.rank != 4:
        raise CannotLower("it must have two spatial axes")
    taps, channels = _TAPS[attribute(node, "mode", "linear")], source.shape[1]
    out = context.result(node.outputs[0], channels_last(4), strict=False)
    if channels >= _FEW_CHANNELS and out.size * taps**2 >= source.size:
        source = context.with_adjacent_channels(source)
    walkers = [out.select(1, 0).strides, (source.strides[0], 0, 0), grid.strides[:3]]
    run = structs.Loop(channels, (out.strides[1], source.strides[1], 0))
    loops = calls.around(run, calls.merged_loops(grid.shape[:3], walkers), channels)
    image = calls.image_of(source.select(0, 0))
    padding, aligned = attribute(node, "padding_mode", "zeros"), bool(attribute(node, "align_corners"))
    layer = structs.GridSample(
        out.dtype, source.dtype, loops, grid.dtype, grid.strides[3], image, taps, padding, aligned
    )
    context.emit(Call(layer, (out, source, grid), loops.rows * taps**2 * (8 + channels / 4)))
    context.bind(node.outputs[0], out)


def affine_grid(context: Context, node: ir.Node) -> None:
    """The map's last column, plus each other one times the places along its axis. The first is for x."""
    require_floats(node.inputs[0])
    value, theta = node.outputs[0], context.tensor(node.inputs[0])
    batch, *sizes, rank = shape_of(value)
    if attribute(node, "align_corners") and 1 in sizes:
        raise CannotLower("runtimes disagree on where the aligned corners of an axis of 1 lie")
    columns = [theta.select(2, column).reshape(batch, *[1] * rank, rank) for column in range(rank + 1)]
    # A plane for each coordinate keeps the runs long.
    order, total = (0, rank + 1, *range(1, rank + 1)), columns[-1]
    for column, size in enumerate(reversed(sizes)):
        ends = 1 if attribute(node, "align_corners") else 1 - 1 / size
        places = constant(np.linspace(-ends, ends, size, dtype=np.float32).reshape(size, *[1] * (column + 1)))
        shape = np.broadcast_shapes(total.shape, places.shape)
        out = context.result(value, order, strict=False) if column == rank - 1 else temporary(shape, np.float32, order)
        context.emit(calls.elementwise(out, "multiply_add", [places, columns[column], total]))
        total = out
    context.bind(value, total)
