"""ResNet (He and others, 2015) with the stride on the 3x3 convolution, under timm's layer names."""

import onnx_ir as ir

from netkiln.model import Model
from netkiln.model.graph import shape_of
from netkiln.zoo.layers import IMAGENET_CARD, LayerBuilder

_BLOCKS = {18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}


def resnet(name: str, depth: int, classes: int) -> Model:
    net = LayerBuilder(name)
    x = resnet_features(net, net.input("input", (1, 3, 224, 224)), depth)[-1]
    return net.finish([net.classifier(x, "fc", classes)], IMAGENET_CARD)


def resnet_features(net: LayerBuilder, x: ir.Value, depth: int) -> list[ir.Value]:
    """The features at 1/4, 1/8, 1/16 and 1/32 of the input's size."""
    features = []
    x = net.op("Relu", net.batch_norm(net.conv(x, "conv1", 64, 7, stride=2), "bn1"), name="act1")
    x = net.op("MaxPool", x, name="maxpool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, blocks in enumerate(_BLOCKS[depth]):
        width = 64 << stage
        for block in range(blocks):
            stride = 2 if stage and not block else 1
            basic = [(width, 3, stride), (width, 3, 1)]
            bottleneck = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            x = _block(net, x, f"layer{stage + 1}.{block}", bottleneck if depth >= 50 else basic)
        features.append(x)
    return features


def _block(net: LayerBuilder, x: ir.Value, name: str, convolutions: list[tuple[int, int, int]]) -> ir.Value:
    """A residual block; each convolution is (channels, kernel, stride)."""
    shortcut = x
    for number, (channels, kernel, stride) in enumerate(convolutions, 1):
        x = net.batch_norm(net.conv(x, f"{name}.conv{number}", channels, kernel, stride=stride), f"{name}.bn{number}")
        if number < len(convolutions):
            x = net.op("Relu", x, name=f"{name}.act{number}")
    if shape_of(shortcut) != shape_of(x):
        stride = max(stride for _, _, stride in convolutions)
        shortcut = net.conv(shortcut, f"{name}.downsample.0", shape_of(x)[1], 1, stride=stride)
        shortcut = net.batch_norm(shortcut, f"{name}.downsample.1")
    return net.op("Relu", net.op("Add", x, shortcut, name=f"{name}.add"), name=f"{name}.act{len(convolutions)}")
