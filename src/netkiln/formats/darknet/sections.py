"""One function for each kind of section: it adds the layer's nodes and returns its output."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from netkiln.errors import ModelError
from netkiln.formats.darknet.activations import activate
from netkiln.formats.darknet.cfg import Section
from netkiln.formats.darknet.joins import route, sam, scale_channels, shortcut
from netkiln.formats.darknet.layer import HEADS, Layer
from netkiln.model.graph import integers, shape_of
from netkiln.passes.size import FIXED_SIZE

STATISTICS = ("scale", "mean", "variance")


def convolutional(layer: Layer) -> ir.Value:
    section, x = layer.section, layer.image()
    channels = shape_of(x)[1]
    filters, size, groups, dilation = (
        section.integer(key, 1, least=1) for key in ("filters", "size", "groups", "dilation")
    )
    if channels % groups or filters % groups:
        raise section.invalid("groups", f"must divide the {channels} input channels and the {filters} filters")
    dilation = dilation if size > 1 else 1
    padding = section.integer("padding", 0)
    padding = size // 2 if section.flag("pad") else padding
    # Darknet's output size takes no account of the dilation; the far edge's padding makes up for that.
    near = padding * dilation
    far = 2 * padding + (dilation - 1) * (size - 1) - near
    if far < 0:
        raise section.invalid("padding", f"is too large for size={size} with dilation={dilation}")

    normalized = _batch_normalized(section)
    statistics = dict.fromkeys(STATISTICS if normalized else (), (filters,))
    shapes = {"bias": (filters,), **statistics, "weights": (filters, channels // groups, size, size)}
    if "share_index" in section:
        _share(layer, shapes)
    else:
        layer.declare(**shapes)
    x = layer.main(
        "Conv",
        x,
        layer.parameters["weights"],
        None if normalized else layer.parameters["bias"],
        kernel_shape=[size, size],
        strides=[1, 1] if section.flag("antialiasing") else _strides(section),
        pads=[near, near, far, far],
        dilations=[dilation, dilation],
        group=groups,
    )
    return _blur(layer, activate(layer, _normalize(layer, x) if normalized else x, "logistic"))


def connected(layer: Layer) -> ir.Value:
    x, outputs = layer.vector(), layer.section.integer("output", 1, least=1)
    normalized = _batch_normalized(layer.section)
    statistics = dict.fromkeys(STATISTICS if normalized else (), (outputs,))
    layer.declare(bias=(outputs,), weights=(outputs, shape_of(x)[1]), **statistics)
    x = layer.main("Gemm", x, layer.parameters["weights"], None if normalized else layer.parameters["bias"], transB=1)
    return activate(layer, _normalize(layer, x) if normalized else x, "logistic")


def batchnorm(layer: Layer) -> ir.Value:
    x = layer.previous()
    layer.declare(**dict.fromkeys(("bias", *STATISTICS), shape_of(x)[1:2]))
    return _normalize(layer, x)


def maxpool(layer: Layer) -> ir.Value:
    strides = [1, 1] if layer.section.flag("antialiasing") else _strides(layer.section)
    return _blur(layer, _pool(layer, "MaxPool", strides))


def local_avgpool(layer: Layer) -> ir.Value:
    return _pool(layer, "AveragePool", _strides(layer.section))


def avgpool(layer: Layer) -> ir.Value:
    return layer.main("GlobalAveragePool", layer.image())


def upsample(layer: Layer) -> ir.Value:
    stride, scale = layer.section.integer("stride", 2, least=1), layer.section.number("scale", 1.0)
    x = layer.main(
        "Resize",
        layer.image(),
        None,
        np.array([1, 1, stride, stride], np.float32),
        mode="nearest",
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    )
    return x if scale == 1 else layer.op("Mul", x, scale)


def reorg3d(layer: Layer) -> ir.Value:
    x = layer.image()
    return layer.main("SpaceToDepth", x, blocksize=_block_size(layer, x))


def reorg(layer: Layer) -> ir.Value:
    """YOLOv2's: space to depth on the same memory seen as a larger image of fewer channels."""
    x = layer.image()
    channels, stride = shape_of(x)[1], _block_size(layer, x)
    if channels % stride**2:
        raise layer.section.invalid("stride", f"needs a multiple of {stride**2} channels, and gets {channels}")
    # One axis at a time, so that no Reshape names a height or a width.
    x = layer.op("Reshape", x, integers(0, channels // stride, -1, 0))
    x = layer.op("Reshape", x, integers(0, channels // stride**2, 0, -1))
    x = layer.op("SpaceToDepth", x, blocksize=stride)
    x = layer.op("Reshape", x, integers(0, channels * stride, -1, 0))
    return layer.main("Reshape", x, integers(0, channels * stride**2, 0, -1))


def softmax(layer: Layer) -> ir.Value:
    section, x = layer.section, layer.vector()
    groups, temperature = section.integer("groups", 1, least=1), section.number("temperature", 1.0)
    if shape_of(x)[1] % groups:
        raise section.invalid("groups", f"must divide the {shape_of(x)[1]} inputs")
    if temperature <= 0:
        raise section.invalid("temperature", "must be above 0")
    if temperature != 1:
        x = layer.op("Mul", x, 1 / temperature)
    if groups == 1:
        return layer.main("Softmax", x, axis=1)
    return layer.main("Flatten", layer.op("Softmax", layer.op("Reshape", x, integers(0, groups, -1)), axis=2))


def dropout(layer: Layer) -> ir.Value:
    probability = layer.section.number("probability", 0.2)
    if not 0 <= probability < 1:
        raise layer.section.invalid("probability", "must be at least 0 and below 1")
    return layer.main("Dropout", layer.previous(), probability)


def crop(layer: Layer) -> ir.Value:
    section, x = layer.section, layer.image()
    kept = integers(section.integer("crop_height", 1, least=1), section.integer("crop_width", 1, least=1))
    height, width = shape_of(x)[2:]
    starts = (integers(height, width) - kept) // 2
    if starts.min() < 0:
        raise ModelError(f"{section} cannot crop {kept[1]}x{kept[0]} out of {width}x{height}")
    # At another size, these bounds would be off centre.
    layer.builder.graph.metadata_props[FIXED_SIZE] = "true"
    x = layer.main("Slice", x, starts, starts + kept, integers(2, 3))
    return x if section.flag("noadjust") else layer.op("Add", layer.op("Mul", x, 2.0), -1.0)


def _batch_normalized(section: Section) -> bool:
    # cbn gathers its statistics differently in training, and is the same at inference.
    return section.flag("batch_normalize") | section.flag("cbn")


def _normalize(layer: Layer, x: ir.Value) -> ir.Value:
    operands = [layer.parameters[role] for role in ("scale", "bias", "mean", "variance")]
    if layer.section.kind == "batchnorm":
        return layer.main("BatchNormalization", x, *operands, epsilon=layer.epsilon)
    return layer.op("BatchNormalization", x, *operands, part="bn", epsilon=layer.epsilon)


def _share(layer: Layer, shapes: dict[str, tuple[int, ...]]) -> None:
    layer.shares = layer.referred("share_index")[0]
    layer.parameters = layer.shares.parameters
    if {role: shape_of(value) for role, value in layer.parameters.items()} != shapes:
        raise layer.section.invalid("share_index", f"names {layer.shares.section}, whose parameters do not fit here")


def _strides(section: Section) -> list[int]:
    stride = section.integer("stride", 1, least=1)
    return [section.integer(key, stride, least=1) for key in ("stride_y", "stride_x")]


def _pool(layer: Layer, op_type: str, strides: list[int]) -> ir.Value:
    section = layer.section
    size = section.integer("size", section.integer("stride", 1, least=1), least=1)
    # Both sides together.
    padding = section.integer("padding", size - 1)
    near, far = padding // 2, padding - padding // 2
    if far >= size:
        raise section.invalid("padding", f"puts whole windows of size {size} outside the image")
    return layer.main(op_type, layer.image(), kernel_shape=[size, size], strides=strides, pads=[near, near, far, far])


def _blur(layer: Layer, x: ir.Value) -> ir.Value:
    """With `antialiasing`, a fixed low-pass filter takes the layer's stride."""
    kind = layer.section.integer("antialiasing", 0)
    if not kind:
        return x
    taps = np.array([0.5, 0.5] if kind == 2 else [0.25, 0.5, 0.25])
    channels = shape_of(x)[1]
    layer.builder.reserve(str(layer.section), (channels, len(taps), len(taps)))
    weights = np.tile(np.outer(taps, taps), (channels, 1, 1, 1))
    pads = [len(taps) - 2] * 4
    return layer.op("Conv", x, weights, part="blur", strides=_strides(layer.section), pads=pads, group=channels)


def _block_size(layer: Layer, x: ir.Value) -> int:
    stride = layer.section.integer("stride", 1, least=1)
    height, width = shape_of(x)[2:]
    if height % stride or width % stride:
        raise layer.section.invalid("stride", f"does not divide its input of {width}x{height}", "Choose another size.")
    return stride


SECTIONS: dict[str, Callable[[Layer], ir.Value]] = {
    "convolutional": convolutional,
    "connected": connected,
    "batchnorm": batchnorm,
    "maxpool": maxpool,
    "local_avgpool": local_avgpool,
    "avgpool": avgpool,
    "route": route,
    "shortcut": shortcut,
    "scale_channels": scale_channels,
    "sam": sam,
    "upsample": upsample,
    "reorg3d": reorg3d,
    "reorg": reorg,
    "softmax": softmax,
    "dropout": dropout,
    "crop": crop,
    "activation": lambda layer: activate(layer, layer.previous(), "linear"),
    # A head gives out its raw input; decoding belongs to the Card.
    **dict.fromkeys(("cost", "empty", *HEADS), Layer.previous),
}
