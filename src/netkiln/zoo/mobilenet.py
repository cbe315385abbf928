"""MobileNet v1 (Howard and others, 2017)."""

import onnx_ir as ir

from netkiln.model import Card, Model, Preprocessing
from netkiln.model.graph import shape_of
from netkiln.zoo.layers import LayerBuilder

# (channels at width 1, stride) of each depthwise and pointwise pair.
_PAIRS = ((64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), *[(512, 1)] * 5, (1024, 2), (1024, 1))
_FEWEST_CHANNELS = 8

_CARD = Card(
    task="classify", preprocessing=Preprocessing(mean=(127.5,), std=(127.5,), resize="crop", crop_fraction=0.875)
)


def mobilenet_v1(name: str, width: float, classes: int) -> Model:
    net = LayerBuilder(name)

    def scaled(channels: int) -> int:
        return max(_FEWEST_CHANNELS, int(channels * width))

    x = _unit(net, net.input("input", (1, 3, 224, 224)), "Conv2d_0", scaled(32), 3, stride=2)
    for number, (channels, stride) in enumerate(_PAIRS, 1):
        groups = shape_of(x)[1]
        x = _unit(net, x, f"Conv2d_{number}_depthwise", groups, 3, stride=stride, groups=groups)
        x = _unit(net, x, f"Conv2d_{number}_pointwise", scaled(channels), 1)
    return net.finish([net.classifier(x, "Logits", classes)], _CARD)


def _unit(
    net: LayerBuilder, x: ir.Value, name: str, channels: int, kernel: int, stride: int = 1, groups: int = 1
) -> ir.Value:
    x = net.conv(x, name, channels, kernel, stride=stride, groups=groups)
    return net.op("Clip", net.batch_norm(x, f"{name}/BatchNorm", epsilon=1e-3), 0.0, 6.0, name=f"{name}/Relu6")
