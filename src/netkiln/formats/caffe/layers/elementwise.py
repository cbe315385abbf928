"""Activations, and other layers that keep their input's shape."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from netkiln.formats.caffe.layer import Blob, Layer, spelled
from netkiln.formats.caffe.schema import choice
from netkiln.model.graph import DROPOUT, shape_of
from netkiln.ops.builder import Operand


def plain(op_type: str) -> Callable[[Layer], ir.Value]:
    return lambda layer: layer.op(op_type, layer.x)


def relu(layer: Layer) -> ir.Value:
    slope = layer.message.relu_param.negative_slope
    return layer.op("LeakyRelu", layer.x, alpha=slope) if slope else layer.op("Relu", layer.x)


def relu6(layer: Layer) -> ir.Value:
    if slope := layer.message.relu6_param.negative_slope or layer.message.relu_param.negative_slope:
        return layer.op("Clip", layer.op("LeakyRelu", layer.x, alpha=slope, part="leak"), None, 6.0)
    return layer.op("Clip", layer.x, 0.0, 6.0)


def prelu(layer: Layer) -> ir.Value:
    channels = 1 if layer.message.prelu_param.channel_shared else layer.shape[layer.axis(1)]
    view = (channels,) + (1,) * (len(layer.shape) - 2)
    return layer.op("PRelu", layer.x, *layer.blobs(Blob("slope", (channels,), 0.25, view)), metadata=layer.marks)


def elu(layer: Layer) -> ir.Value:
    return layer.op("Elu", layer.x, alpha=layer.message.elu_param.alpha)


def softmax(layer: Layer) -> ir.Value:
    return layer.op("Softmax", layer.x, axis=layer.axis(layer.message.softmax_param.axis))


def dropout(layer: Layer) -> ir.Value:
    settings = layer.message.dropout_param
    layer.require(0 <= settings.dropout_ratio < 1, f"has dropout_ratio {settings.dropout_ratio:g}, outside [0, 1)")
    metadata = {DROPOUT: "sampled"} if settings.sample_weights_test else {}
    return layer.op("Dropout", layer.x, settings.dropout_ratio, metadata=metadata)


def power(layer: Layer) -> ir.Value:
    settings = layer.message.power_param
    steps = ("Mul", settings.scale, 1), ("Add", settings.shift, 0), ("Pow", settings.power, 1)
    return _chain(layer, layer.x, [(op_type, operand) for op_type, operand, neutral in steps if operand != neutral])


def eltwise(layer: Layer) -> ir.Value:
    settings = layer.message.eltwise_param
    shapes = [spelled(shape_of(value)) for value in layer.inputs]
    layer.require(
        len(set(shapes)) == 1,
        f"needs equal shapes, and gets {' and '.join(shapes)}",
        "If the size is not the file's own, try a multiple of the network's total stride.",
    )
    op_type = {"SUM": "Add", "PROD": "Mul", "MAX": "Max"}[choice(settings, "operation")]
    terms = list(layer.inputs)
    if settings.coeff and op_type == "Add":
        layer.require(len(settings.coeff) == len(terms), f"has {len(settings.coeff)} coeff for {len(terms)} bottoms")
        pairs = zip(terms, settings.coeff, strict=True)
        terms = [term if factor == 1 else layer.op("Mul", term, factor, part="coeff") for term, factor in pairs]
    return _chain(layer, terms[0], [(op_type, term) for term in terms[1:]])


def _chain(layer: Layer, x: ir.Value, steps: Sequence[tuple[str, Operand]]) -> ir.Value:
    """Applies each (operator, second operand) in turn."""
    for op_type, operand in steps[:-1]:
        x = layer.op(op_type, x, operand, part=op_type.lower())
    return layer.op(steps[-1][0], x, steps[-1][1]) if steps else layer.op("Identity", x)
