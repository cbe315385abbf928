"""Layers that normalize, scale or shift."""

import json
import math

import numpy as np
import onnx_ir as ir

from netkiln.formats.caffe.layer import Blob, Layer, Shape, spelled
from netkiln.formats.caffe.schema import choice
from netkiln.model.graph import ABSORBED, MISSING, Array, constant_of, integers, shape_of
from netkiln.ops.builder import Operand

SEGNET_EPSILON = 1e-9


def batch_norm(layer: Layer) -> ir.Value:
    """Caffe's BatchNorm has no scale or shift; with the Scale that follows, it makes one node."""
    settings, channels = layer.message.batch_norm_param, (layer.shape[layer.axis(1)],)
    blobs = Blob("mean", channels), Blob("variance", channels, 1.0)
    *sums, count = layer.arrays(*blobs, Blob("count", (1,), 1.0))
    # In a train file, the setting is about training. In a deploy file, a batch of one image normalizes itself.
    by_image = settings.HasField("use_global_stats") and not settings.use_global_stats and layer.spec.is_deployed
    by_image = by_image and not layer.marks and not layer.weights.is_for_training
    # With a count of 0 it was saved before it saw any data.
    arrays: list[Array] = (
        [total / count for total in sums] if count else [np.zeros(channels, np.float32), np.ones(channels, np.float32)]
    )
    statistics = [] if by_image else [layer.constant(*pair) for pair in zip(blobs, arrays, strict=True)]
    affine = [np.ones(channels, np.float32), np.zeros(channels, np.float32)]
    learned, metadata = [], layer.marks if count or by_image else {MISSING: "statistics"}
    if partner := layer.partner:
        wanted = [Blob("scale", channels, 1.0), Blob("shift", channels)]
        learned = partner.blobs(*wanted[: 1 + partner.message.scale_param.bias_term])
        metadata |= partner.marks | {ABSORBED: json.dumps([partner.spec.name])}
    operands: tuple[Operand, ...] = *learned, *affine[len(learned) :], *statistics
    layer.require(
        not by_image or math.prod(layer.shape[2:]) > 1,
        "has use_global_stats: false, and one image gives it no statistics",
        "Set it to true, to use the stored ones.",
    )
    kind = "InstanceNormalization" if by_image else "BatchNormalization"
    y = layer.op(kind, layer.x, *operands, epsilon=settings.eps, metadata=metadata)
    y.name = (partner or layer).spec.name
    return y


def segnet_bn(layer: Layer) -> ir.Value:
    """INFERENCE is a plain scale and shift. LEARN normalizes first, by statistics that no file holds."""
    channels = layer.shape[layer.axis(1)]
    learns = choice(layer.message.bn_param, "bn_mode") == "LEARN"
    view = (channels,) if learns else _broadcast(layer, 1, (channels,))
    stored = (1, channels, 1, 1)
    factor, shift = layer.blobs(Blob("scale", stored, 1.0, view), Blob("shift", stored, 0.0, view))
    layer.require(
        np.any(constant_of(factor)) or np.any(constant_of(shift)),
        f"is all zeros in {layer.weights.path}, as BN-absorber.py leaves the layers that it has folded",
        "Use its merged prototxt.",
    )
    if not learns:
        return layer.op("Add", layer.op("Mul", layer.x, factor, part="scale"), shift, metadata=layer.marks)
    operands = layer.x, factor, shift, np.zeros(channels), np.ones(channels)
    metadata = layer.marks or {MISSING: "statistics"}
    return layer.op("BatchNormalization", *operands, epsilon=SEGNET_EPSILON, metadata=metadata)


def scale(layer: Layer) -> ir.Value:
    settings = layer.message.scale_param
    x, *given = layer.bottoms(1, 2)
    shape, view = _operand_shape(layer, settings.axis, settings.num_axes)
    wanted = [Blob("scale", shape, 1.0, view), Blob("shift", shape, 0.0, view)]
    blobs = layer.blobs(*wanted[len(given) : 1 + settings.bias_term])
    factor, *shift = [_aligned(layer, value, view) for value in given] + blobs
    if not shift:
        return layer.op("Mul", x, factor, metadata=layer.marks if blobs else {})
    return layer.op("Add", layer.op("Mul", x, factor, part="scale"), *shift, metadata=layer.marks)


def bias(layer: Layer) -> ir.Value:
    settings = layer.message.bias_param
    x, *given = layer.bottoms(1, 2)
    shape, view = _operand_shape(layer, settings.axis, settings.num_axes)
    if given:
        return layer.op("Add", x, _aligned(layer, given[0], view))
    return layer.op("Add", x, *layer.blobs(Blob("shift", shape, 0.0, view)), metadata=layer.marks)


def lrn(layer: Layer) -> ir.Value:
    settings, x = layer.message.lrn_param, layer.x
    size = settings.local_size
    layer.image_shape()
    layer.require(size > 0 and size % 2, f"has local_size {size}, which must be odd")
    if choice(settings, "norm_region") == "ACROSS_CHANNELS":
        return layer.op("LRN", x, size=size, alpha=settings.alpha, beta=settings.beta, bias=settings.k)
    window = {"kernel_shape": [size] * 2, "pads": [size // 2] * 4, "count_include_pad": 1}
    energy = layer.op("AveragePool", layer.op("Mul", x, x, part="square"), part="mean", **window)
    base = layer.op("Add", layer.op("Mul", energy, settings.alpha, part="alpha"), 1.0, part="base")
    return layer.op("Div", x, layer.op("Pow", base, settings.beta, part="power"))


def normalize(layer: Layer) -> ir.Value:
    """SSD's L2 normalization, with a learned scale."""
    settings, x = layer.message.norm_param, layer.x
    channels = (1 if settings.channel_shared else layer.shape[layer.axis(1)],)
    axes = integers(*range(1, len(layer.shape))) if settings.across_spatial else integers(1)
    energy = layer.op("ReduceSum", layer.op("Mul", x, x, part="square"), axes, part="sum")
    length = layer.op("Sqrt", layer.op("Add", energy, settings.eps, part="epsilon"), part="length")
    (factor,) = layer.blobs(Blob("scale", channels, 1.0, _broadcast(layer, 1, channels)))
    return layer.op("Mul", layer.op("Div", x, length, part="unit"), factor, metadata=layer.marks)


def _operand_shape(layer: Layer, axis: int, count: int) -> tuple[Shape, Shape]:
    """The shape of a Scale's or Bias's second operand, as Caffe has it and as it broadcasts."""
    if len(layer.inputs) == 2:
        shape = shape_of(layer.inputs[1])
        axis = layer.axis(axis) if shape else 0
        layer.require(
            layer.shape[axis : axis + len(shape)] == shape,
            f"cannot match its second bottom, {spelled(shape)}, to {spelled(layer.shape)} from axis {axis}",
        )
    else:
        axis = layer.axis(axis)
        layer.require(-1 <= count <= len(layer.shape) - axis, f"has num_axes {count} for {spelled(layer.shape)}")
        shape = layer.shape[axis:] if count == -1 else layer.shape[axis : axis + count]
    return shape, _broadcast(layer, axis, shape)


def _broadcast(layer: Layer, axis: int, shape: Shape) -> Shape:
    return shape + (1,) * (len(layer.shape) - axis - len(shape))


def _aligned(layer: Layer, value: ir.Value, view: Shape) -> ir.Value:
    added = range(len(shape_of(value)), len(view))
    return layer.op("Unsqueeze", value, integers(*added), part="align") if added else value
