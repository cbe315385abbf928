"""Pooling and unpooling."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from netkiln.compiler import calls, structs
from netkiln.compiler.calls import CannotLower, image_of, rows_of
from netkiln.compiler.lower.context import Context, images, planar_window, require_floats
from netkiln.compiler.lower.elementwise import finish
from netkiln.compiler.plan import Call
from netkiln.compiler.structs import IDENTITY, Function
from netkiln.compiler.tensor import Tensor, channels_last, constant, temporary, with_item
from netkiln.model.graph import attribute, dtype_of, input_of, shape_of
from netkiln.model.windows import Window
from netkiln.passes.editor import is_used


def pool(out: Tensor, source: Tensor, window: Window, *operands: Tensor | None, **fields: Any) -> Call:
    """Tensors are images with adjacent channels. `operands` and `fields` are the further ones of kernels/pool.h."""
    is_bytes = source.dtype == np.uint8
    fields.setdefault("rescaling", structs.Rescaling() if is_bytes else None)
    layer = structs.Pool(*calls.geometry(out, source, window), **fields)
    cycles = out.size * (math.prod(window.kernel) * out.dtype.itemsize / 16 + bool(layer.indices))
    variant = "average" if layer.average else "max"
    call = Call(layer, (out, source, *operands), cycles, 0, variant, "integer" if is_bytes else "float")
    return call if layer.indices else calls.row_by_row(call, (rows_of(out), rows_of(source, window)))


def average_pool(context: Context, node: ir.Node) -> None:
    require_floats(node.inputs[0])
    lower_average(context, node)


def lower_average(context: Context, node: ir.Node, factors: Tensor | None = None, **fields: Any) -> None:
    """Bytes need `factors` and more fields."""
    window = planar_window(node)
    source = context.with_adjacent_channels(context.tensor(node.inputs[0]))
    out = context.result(node.outputs[0], channels_last(source.rank))
    counted = (*window.pads_begin, *window.pads_end) if attribute(node, "count_include_pad") else ()
    context.emit(pool(images(out), images(source), window, None, factors, average=True, counted=counted, **fields))
    context.bind(node.outputs[0], out)


def lp_pool(context: Context, node: ir.Node) -> None:
    require_floats(node.inputs[0])
    window, power, source = planar_window(node), attribute(node, "p", 2), context.tensor(node.inputs[0])
    order = channels_last(source.rank)
    terms, means = temporary(source.shape, np.float32, order), temporary(shape_of(node.outputs[0]), np.float32, order)
    context.emit(calls.elementwise(terms, "first", [source], Function("square" if power == 2 else "abs")))
    if power > 2:
        sizes, terms = terms, temporary(source.shape, np.float32, order)
        context.emit(calls.elementwise(terms, "first", [sizes], Function("power", power)))
    # Every tap counts, even past the padding, so that the mean is a fixed part of the sum.
    counted = (*window.pads_begin, *(pad + stride for pad, stride in zip(window.pads_end, window.strides, strict=True)))
    context.emit(pool(images(means), images(terms), window, average=True, counted=counted))
    root = {1: IDENTITY, 2: Function("sqrt")}.get(power, Function("power", 1 / power))
    finish(context, node, "mul", [means, constant(np.array(math.prod(window.kernel), np.float32))], root)


def max_pool(context: Context, node: ir.Node) -> None:
    window = planar_window(node)
    source = context.with_adjacent_channels(context.tensor(node.inputs[0]))
    out = context.result(node.outputs[0], channels_last(source.rank))
    wanted = [value for value in node.outputs[1:] if is_used(value)]
    # Every index fits 32 bits; an output of the network is widened on its way out.
    indices = context.result(wanted[0], channels_last(source.rank), dtype=np.int32) if wanted else None
    result, image = images(out), images(source)
    if indices:
        row, pixel = (1, image.shape[1]) if attribute(node, "storage_order") else (image.shape[2], 1)
        found = images(indices)
        context.emit(pool(result, image, window, found, indices=image_of(found), index_row=row, index_pixel=pixel))
    elif math.prod(window.kernel) <= 2 * sum(window.kernel) or window.strides != (1, 1):
        context.emit(pool(result, image, window))
    else:
        # A large window is done across and then down.
        shape = out.shape[0], *with_item(result.shape, 1, image.shape[1])
        between = images(temporary(shape, out.dtype, channels_last(4)))
        across = replace(window, kernel=(1, window.kernel[1]), pads_begin=(0, window.pads_begin[1]))
        down = replace(window, kernel=(window.kernel[0], 1), pads_begin=(window.pads_begin[0], 0))
        context.emit(pool(between, image, across), pool(result, between, down))
    context.bind(node.outputs[0], out)
    if indices:
        context.bind(wanted[0], indices)


def max_unpool(context: Context, node: ir.Node) -> None:
    value, window = node.outputs[0], planar_window(node)
    source, indices = images(context.tensor(node.inputs[0])), images(context.tensor(node.inputs[1]))
    axes = zip(source.shape[1:], window.strides, window.kernel, window.pads_begin, window.pads_end, strict=True)
    natural = tuple((size - 1) * stride + kernel - before - after for size, stride, kernel, before, after in axes)
    if input_of(node, 2) is not None and natural[4 - len(shape_of(value)) :] != shape_of(value)[2:]:
        raise CannotLower("runtimes disagree on what the indices mean when `output_shape` changes the size")
    out = context.result(value, channels_last(len(shape_of(value))))
    layer = structs.Unpool(image_of(source), image_of(indices), image_of(images(out)), out.shape[0], out.strides[0])
    context.emit(calls.fill(out, np.array(attribute(node, "zero", 0), dtype_of(value))))
    context.emit(Call(layer, (out, source, indices), cycles=0))
    context.bind(value, out)
