"""Layers that move or pick values without computing new ones."""

import itertools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from netkiln.formats.caffe.layer import Layer, spelled
from netkiln.model.graph import integers, shape_of


def concat(layer: Layer) -> ir.Value:
    settings = layer.message.concat_param
    axis = layer.axis(settings.concat_dim if settings.HasField("concat_dim") else settings.axis)
    return layer.op("Concat", *layer.inputs, axis=axis) if len(layer.inputs) > 1 else layer.op("Identity", layer.x)


def split(layer: Layer) -> list[ir.Value]:
    return [layer.op("Identity", layer.x, part=str(index or "")) for index in range(len(layer.message.top))]


def slice_(layer: Layer) -> Sequence[ir.Value]:
    settings, count = layer.message.slice_param, len(layer.message.top)
    axis = layer.axis(settings.slice_dim if settings.HasField("slice_dim") else settings.axis)
    length = layer.shape[axis]
    points = settings.slice_point or [length // count * index for index in range(1, count)]
    sizes = [end - start for start, end in itertools.pairwise([0, *points, length])]
    fits = len(sizes) == count and min(sizes) > 0 and (settings.slice_point or length % count == 0)
    layer.require(fits, f"cannot cut {length} into {count} tops at {list(settings.slice_point) or 'equal steps'}")
    return layer.node("Split", layer.x, integers(*sizes), axis=axis, outputs=count).outputs


def crop(layer: Layer) -> ir.Value:
    settings = layer.message.crop_param
    x, like = layer.bottoms(2)
    axes = range(layer.axis(settings.axis), len(layer.shape))
    offsets = list(settings.offset) if len(settings.offset) > 1 else (list(settings.offset) or [0]) * len(axes)
    sizes = shape_of(like)[axes.start :]
    problem = f"cannot cut {spelled(layer.shape)} to {spelled(shape_of(like))} at offsets {offsets}"
    layer.require(len(offsets) == len(sizes) == len(axes) and min(offsets) >= 0, problem)
    ends = np.add(offsets, sizes)
    layer.require((ends <= layer.shape[axes.start :]).all(), problem)
    layer.fix_size()
    return layer.op("Slice", x, integers(*offsets), integers(*ends), integers(*axes))


def flatten(layer: Layer) -> ir.Value:
    first, last = layer.axis(layer.message.flatten_param.axis), layer.axis(layer.message.flatten_param.end_axis)
    layer.require(first <= last, "has its end_axis before its axis")
    return layer.op("Reshape", layer.x, integers(*[0] * first, -1, *layer.shape[last + 1 :]))


def reshape(layer: Layer) -> ir.Value:
    settings = layer.message.reshape_param
    first = settings.axis if settings.axis >= 0 else settings.axis + len(layer.shape) + 1
    end = len(layer.shape) if settings.num_axes == -1 else first + settings.num_axes
    layer.require(0 <= first <= end <= len(layer.shape), f"names axes that its {spelled(layer.shape)} input lacks")
    return layer.op("Reshape", layer.x, integers(*[0] * first, *settings.shape.dim, *layer.shape[end:]))


def permute(layer: Layer) -> ir.Value:
    order = [layer.axis(axis) for axis in layer.message.permute_param.order]
    layer.require(len(set(order)) == len(order), "names an axis twice")
    return layer.op("Transpose", layer.x, perm=order + [axis for axis in range(len(layer.shape)) if axis not in order])


def shuffle_channel(layer: Layer) -> ir.Value:
    channels, group = layer.shape[layer.axis(1)], layer.message.shuffle_channel_param.group
    layer.require(group > 0 and channels % group == 0, f"has group {group}, which must divide its {channels} channels")
    layer.builder.reserve(layer.spec.place, (channels,))
    return layer.op("Gather", layer.x, np.arange(channels, dtype=np.int64).reshape(group, -1).T.ravel(), axis=1)


def arg_max(layer: Layer) -> ir.Value:
    """Indices as floats. With out_max_val, the values: instead of them along an axis, and after them without one."""
    settings, x = layer.message.argmax_param, layer.x
    flat = not settings.HasField("axis")
    if flat:
        x = layer.op("Reshape", x, integers(0, 1, -1, *[1] * (len(layer.shape) - 3)), part="flatten")
    axis = 2 if flat else layer.axis(settings.axis)
    layer.require(0 < settings.top_k <= shape_of(x)[axis], f"has top_k {settings.top_k} for {shape_of(x)[axis]} values")
    values_part = "values" if flat or not settings.out_max_val else ""
    if settings.top_k > 1:
        values, indices = layer.node(
            "TopK", x, integers(settings.top_k), axis=axis, outputs=2, part=values_part
        ).outputs
    elif settings.out_max_val:
        values = layer.op("ReduceMax", x, integers(axis), part=values_part)
    if settings.out_max_val and not flat:
        return values
    if settings.top_k == 1:
        # Caffe sorts (value, index) pairs downwards, so the last of equal values wins.
        indices = layer.op("ArgMax", x, axis=axis, select_last_index=1, part="indices")
    floats = layer.op("Cast", indices, to=int(ir.DataType.FLOAT), part="floats" if settings.out_max_val else "")
    return layer.op("Concat", floats, values, axis=1) if settings.out_max_val else floats
