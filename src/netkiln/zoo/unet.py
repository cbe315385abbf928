"""U-Net (Ronneberger and others, 2015) with padded convolutions, under the names that Keras gives its layers."""

import onnx_ir as ir

from netkiln.model import Card, Model, Preprocessing
from netkiln.zoo.layers import LayerBuilder

_LEVELS = 4


def unet(name: str, width: int, classes: int, *, batch_norm: bool) -> Model:
    """`width` is the first level's channels. `batch_norm` puts one after each ReLU of the encoder."""
    net = LayerBuilder(name)
    x = net.input("input", (1, 3, 128, 128))
    skips = []
    for level in range(_LEVELS):
        x = _pair(net, x, 2 * level, width << level, batch_norm=batch_norm)
        skips.append(x)
        pool = f"{_numbered('max_pooling2d', level)}/MaxPool"
        x = net.op("MaxPool", x, name=pool, kernel_shape=[2, 2], strides=[2, 2])
    x = _pair(net, x, 2 * _LEVELS, width << _LEVELS)
    for step in range(_LEVELS):
        channels = width << (_LEVELS - 1 - step)
        up = _numbered("conv2d_transpose", step)
        x = net.op("Relu", net.up_conv(x, up, channels), name=f"{up}/Relu")
        x = net.op("Concat", x, skips.pop(), name=_numbered("concatenate", step), axis=1)
        x = _pair(net, x, 2 * (_LEVELS + 1 + step), channels)
    card = Card(task="segment", preprocessing=Preprocessing(mean=(127.5,), std=(127.5,)))
    return net.finish([net.conv(x, "output", classes, 1, bias=True)], card)


def _pair(net: LayerBuilder, x: ir.Value, first: int, channels: int, *, batch_norm: bool = False) -> ir.Value:
    for number in (first, first + 1):
        name = _numbered("conv2d", number)
        x = net.op("Relu", net.conv(x, name, channels, 3, bias=True), name=f"{name}/Relu")
        if batch_norm:
            x = net.batch_norm(x, _numbered("batch_normalization", number), epsilon=1e-3)
    return x


def _numbered(stem: str, number: int) -> str:
    return f"{stem}_{number}" if number else stem
