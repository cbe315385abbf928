"""Layers that change the resolution without weights: Pooling, Upsample and Interp."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from netkiln.errors import UnsupportedError
from netkiln.formats.caffe.layer import Layer, spelled
from netkiln.formats.caffe.layers.linear import pair
from netkiln.formats.caffe.schema import Message, choice
from netkiln.keywords import Keyword
from netkiln.model.graph import integers, shape_of
from netkiln.model.windows import window_of


@dataclass(frozen=True)
class _Axis:
    """A pooling along one axis."""

    size: int
    kernel: int
    stride: int
    pad: int
    rounds_up: bool

    @property
    def reach(self) -> int:
        """How far past the padding a window may end. Caffe rounds up, but drops a window that starts in the padding."""
        return min(self.stride - 1, self.kernel - 1 - self.pad) if self.rounds_up else 0

    @property
    def overhang(self) -> int:
        """How far past the image the last window ends; negative where it stops short."""
        steps = (self.size + 2 * self.pad + self.reach - self.kernel) // self.stride
        return steps * self.stride + self.kernel - self.pad - self.size


def pooling(layer: Layer) -> Sequence[ir.Value]:
    settings, x = layer.message.pooling_param, layer.x
    method = choice(settings, "pool")
    if method == "STOCHASTIC":
        raise layer.spec.error("uses STOCHASTIC pooling, which is not supported", kind=UnsupportedError)
    op_type = "MaxPool" if method == "MAX" else "AveragePool"
    axes = _axes(layer, settings)
    kernel, strides, pads = [a.kernel for a in axes], [a.stride for a in axes], [a.pad for a in axes]
    window: dict[str, Any] = {"kernel_shape": kernel, "strides": strides}
    if method == "MAX" and len(layer.message.top) > 1:
        layer.fix_size()
        # ONNX Runtime unpools only to the size that the windows cover, so the input is given just that size. A repeated
        # edge never holds the first maximum.
        x = _resized_at_end(layer, x, [axis.overhang for axis in axes], "edge", part="fit")
        return layer.node(op_type, x, pads=[*pads, 0, 0], outputs=2, **window).outputs
    if settings.global_pooling:
        return [layer.op(f"Global{op_type}", x)]
    if method == "AVE" and any(pads) and any(axis.reach for axis in axes):
        # Caffe counts the padding but not the overhang beyond it, which one ONNX node cannot say in every case.
        x, pads = layer.op("Pad", x, integers(0, 0, *pads, 0, 0, *pads), part="pad"), [0, 0]
    counting = {"count_include_pad": 1} if method == "AVE" and any(pads) else {}
    if any(axis.reach for axis in axes) and all(axis.reach == axis.stride - 1 for axis in axes):
        return [layer.op(op_type, x, pads=pads * 2, ceil_mode=1, **window)]
    ends = [pad + axis.reach for pad, axis in zip(pads, axes, strict=True)]
    return [layer.op(op_type, x, pads=pads + ends, **window, **counting)]


def upsample(layer: Layer) -> ir.Value:
    """SegNet's unpooling with two bottoms; with one, the nearest-neighbour resize of converted Darknet models."""
    settings = layer.message.upsample_param
    x, *mask = layer.bottoms(1, 2)
    channels, *_ = layer.image_shape()
    if mask:
        return _unpool(layer, x, mask[0])
    nearest = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    if settings.upsample_h > 0 and settings.upsample_w > 0:
        return layer.op(
            "Resize", x, None, None, integers(1, channels, settings.upsample_h, settings.upsample_w), **nearest
        )
    factors = settings.scale_h or settings.scale, settings.scale_w or settings.scale
    layer.require(min(factors) > 0, "needs a positive scale")
    return layer.op("Resize", x, None, np.array([1, 1, *factors], np.float32), **nearest)


def interp(layer: Layer) -> ir.Value:
    """DeepLab's and PSPNet's bilinear resize, with the corners aligned."""
    settings = layer.message.interp_param
    x, *like = layer.bottoms(1, 2)
    channels, *sizes = layer.image_shape()
    begin, end, zoom, shrink = settings.pad_beg, settings.pad_end, settings.zoom_factor, settings.shrink_factor
    layer.require(max(begin, end) <= 0 < min(zoom, shrink), "needs positive factors, and pads that are not positive")
    if begin or end:
        ends = integers(*(size + end for size in sizes))
        x = layer.op("Slice", x, integers(-begin, -begin), ends, integers(2, 3), part="crop")
    zooms, shrinks = settings.HasField("zoom_factor"), settings.HasField("shrink_factor")
    if like:
        sizes = list(shape_of(like[0])[2:])
    elif settings.height and settings.width and zooms == shrinks:
        sizes = [settings.height, settings.width]
    else:
        layer.require(zooms or shrinks, "needs a zoom_factor, a shrink_factor, a height and width, or a second bottom")
        sizes = [(size - 1) // shrink * zoom + 1 for size in shape_of(x)[2:]]
    layer.fix_size()
    target = integers(1, channels, *sizes)
    return layer.op("Resize", x, None, None, target, mode="linear", coordinate_transformation_mode="align_corners")


def _axes(layer: Layer, settings: Message) -> list[_Axis]:
    sizes = layer.image_shape()[1:]
    kernel = sizes if settings.global_pooling else pair(layer, settings, "kernel_size", 0)
    strides, pads = pair(layer, settings, "stride", 1), pair(layer, settings, "pad", 0, least=0)
    rounds_up = settings.ceil_mode and choice(settings, "round_mode") == "CEIL"
    axes = [_Axis(*values, rounds_up) for values in zip(sizes, kernel, strides, pads, strict=True)]
    for axis in axes:
        layer.require(axis.pad < axis.kernel, "has a pad as large as its kernel")
        layer.require(
            axis.size + 2 * axis.pad + axis.reach >= axis.kernel,
            f"has a kernel of {spelled(kernel)} for an input of only {spelled(sizes)}",
            f"Use a larger {Keyword('size')}.",
        )
        layer.require(
            any(pads) or not rounds_up or axis.overhang >= 0,
            f"has a last window wholly outside its {spelled(sizes)} input, where Caffe gives no usable number",
            f"Add round_mode: FLOOR, or use another {Keyword('size')}.",
        )
    return axes


def _unpool(layer: Layer, x: ir.Value, mask: ir.Value) -> ir.Value:
    """The output has the size of the pooling's input, whatever sizes the file spells out."""
    pool = mask.producer()
    if pool is None or pool.op_type != "MaxPool" or mask.index() != 1:
        raise layer.spec.error("needs the mask of a MAX Pooling as its second bottom")
    layer.require(
        shape_of(x) == shape_of(mask),
        f"gets values of {spelled(shape_of(x))} and a mask of {spelled(shape_of(mask))}",
        "If the size is not the file's own, try a multiple of the network's total stride.",
    )
    fitted = original = pool.inputs[0]
    while original is not None and (step := original.producer()) and (step.name or "").startswith(f"{pool.name}:fit"):
        original = step.inputs[0]
    changes = [was - now for was, now in zip(shape_of(original)[2:], shape_of(fitted)[2:], strict=True)]
    window = window_of(pool)
    options = {"kernel_shape": window.kernel, "strides": window.strides, "pads": (*window.pads_begin, 0, 0)}
    y = layer.op("MaxUnpool", x, mask, part="unpool" if any(changes) else "", **options)
    return _resized_at_end(layer, y, changes, "constant", part="")


def _resized_at_end(layer: Layer, x: ir.Value, changes: Sequence[int], mode: str, part: str) -> ir.Value:
    """Cuts rows and columns from the end where `changes` are negative, and adds them where positive."""
    grows = max(changes) > 0
    if min(changes) < 0:
        ends = integers(*(size + min(change, 0) for size, change in zip(shape_of(x)[2:], changes, strict=True)))
        x = layer.op("Slice", x, integers(0, 0), ends, integers(2, 3), part=f"{part}cut" if grows else part)
    if grows:
        x = layer.op("Pad", x, integers(*[0] * 6, *(max(change, 0) for change in changes)), mode=mode, part=part)
    return x
