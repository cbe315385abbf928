"""Pooling and unpooling."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from netkiln.compiler import calls
from netkiln.compiler.calls import CannotLower
from netkiln.compiler.lower.context import Context, images, planar, planar_window, require_floats
from netkiln.compiler.plan import Call
from netkiln.compiler.tensor import Tensor, channels_last, temporary, with_item
from netkiln.model.graph import attribute, dtype_of, input_of, shape_of
from netkiln.model.windows import Window


def average_pool(context: Context, node: ir.Node) -> None:
    require_floats(node.inputs[0])
    lower_average(context, node, lambda call: call)


def lower_average(context: Context, node: ir.Node, finish: Callable[[Call], Call]) -> None:
    """`finish` adds to each call what its type needs."""
    window = planar_window(node)
    source = context.with_adjacent_channels(context.tensor(node.inputs[0]))
    out = context.result(node.outputs[0], channels_last(source.rank))
    sides = ("counted_top", "counted_left", "counted_bottom", "counted_right")
    pads = (*window.pads_begin, *window.pads_end) if attribute(node, "count_include_pad") else (0, 0, 0, 0)
    for result, image in zip(images(out), images(source), strict=True):
        context.emit(finish(calls.pool(result, image, window, None, average=1, **dict(zip(sides, pads, strict=True)))))
    context.bind(node.outputs[0], out)


def max_pool(context: Context, node: ir.Node) -> None:
    window = planar_window(node)
    source = context.with_adjacent_channels(context.tensor(node.inputs[0]))
    order = channels_last(source.rank)
    out = context.result(node.outputs[0], order)
    wanted = [value for value in node.outputs[1:] if value.uses() or value.is_graph_output()]
    # Every index fits 32 bits; an output of the network is widened on its way out.
    indices = context.result(wanted[0], order, dtype=np.int32) if wanted else None
    for number, (result, image) in enumerate(zip(images(out), images(source), strict=True)):
        if indices is None:
            context.emit(*_largest(result, image, window))
            continue
        _, height, width = image.shape
        row, pixel = (1, height) if attribute(node, "storage_order") else (width, 1)
        counting = {"index_base": number * image.size, "index_row": row, "index_pixel": pixel}
        context.emit(calls.pool(result, image, window, images(indices)[number], **counting))
    context.bind(node.outputs[0], out)
    if indices:
        context.bind(wanted[0], indices)


def _largest(out: Tensor, source: Tensor, window: Window) -> list[Call]:
    """A large window is done across and then down."""
    if math.prod(window.kernel) <= 2 * sum(window.kernel) or window.strides != (1, 1):
        return [calls.pool(out, source, window)]
    between = temporary(with_item(out.shape, 1, source.shape[1]), out.dtype, (1, 2, 0))
    across = replace(window, kernel=(1, window.kernel[1]), pads_begin=(0, window.pads_begin[1]))
    down = replace(window, kernel=(window.kernel[0], 1), pads_begin=(window.pads_begin[0], 0))
    return [calls.pool(between, source, across), calls.pool(out, between, down)]


def max_unpool(context: Context, node: ir.Node) -> None:
    value, window = node.outputs[0], planar_window(node)
    source, indices = context.tensor(node.inputs[0]), context.tensor(node.inputs[1])
    axes = zip(
        images(source)[0].shape[1:], window.strides, window.kernel, window.pads_begin, window.pads_end, strict=True
    )
    natural = tuple((size - 1) * stride + kernel - before - after for size, stride, kernel, before, after in axes)
    if input_of(node, 2) is not None and natural[4 - source.rank :] != shape_of(value)[2:]:
        raise CannotLower("runtimes disagree on what the indices mean when `output_shape` changes the size")
    out = context.result(value, channels_last(source.rank))
    context.emit(calls.fill(out, np.array(attribute(node, "zero", 0), dtype_of(value))))
    whole = {"out": calls.describe_image(images(out)[0]), "batch": out.shape[0], "image_stride": planar(out).strides[0]}
    for image, places in zip(images(source), images(indices), strict=True):
        constants = {"in": calls.describe_image(image), "indices": calls.describe_image(places), **whole}
        context.emit(Call("unpool", constants, (out, image, places), cycles=0))
    context.bind(value, out)
