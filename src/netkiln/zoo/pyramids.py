"""Segmenters and a detector, each a light feature pyramid (Lin and others, 2017) over a classifier's stages."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from netkiln.model import Card, Decoding, Model
from netkiln.model.graph import shape_of
from netkiln.zoo.inverted import mobilenet_v4_features
from netkiln.zoo.layers import IMAGENET_PIXELS, LayerBuilder
from netkiln.zoo.resnet import resnet_features

_WIDTH = 64
_BINS = 16
_WHOLE_PHOTO = IMAGENET_PIXELS.replace(resize="stretch", crop_fraction=1)

# Mixes neighbouring cells. Takes the builder, the input and a name.
_Blend = Callable[[LayerBuilder, ir.Value, str], ir.Value]


def resnet_seg(name: str, classes: int) -> Model:
    net = LayerBuilder(name)
    return _segmenter(net, resnet_features(net, net.input("input", (1, 3, 384, 512)), 18), _dense, classes)


def mobilenet_v4_seg(name: str, classes: int) -> Model:
    net = LayerBuilder(name)
    return _segmenter(net, mobilenet_v4_features(net, net.input("input", (1, 3, 384, 512))), _separable, classes)


def mobilenet_v4_det(name: str, classes: int) -> Model:
    """At strides 8, 16 and 32, each cell gives the distances to a box's edges as bins, and a score for each class."""
    net, outputs = LayerBuilder(name), []
    features = mobilenet_v4_features(net, net.input("input", (1, 3, 320, 416)))[1:]
    for number, level in enumerate(_pyramid(net, features, _dense, "nearest"), 1):
        x = _dense(net, level, f"head{number}.blend")
        outputs.append(net.conv(x, f"head{number}.box", 4 * _BINS, 1, bias=True))
        outputs.append(net.conv(x, f"head{number}.classes", classes, 1, bias=True))
    decoding = Decoding(layout="yolov8-heads", classes=classes, outputs=(("box",), ("classes",)), bins=_BINS)
    preprocessing = _WHOLE_PHOTO.replace(resize="letterbox", pad_value=114, interpolation="linear")
    return net.finish(outputs, Card(task="detect", preprocessing=preprocessing, decoding=decoding))


def _segmenter(net: LayerBuilder, features: Sequence[ir.Value], blend: _Blend, classes: int) -> Model:
    scores = net.conv(_pyramid(net, features, blend, "linear")[0], "head", classes, 1, bias=True)
    return net.finish([_enlarged(net, scores, "scores", 4, "linear")], Card(task="segment", preprocessing=_WHOLE_PHOTO))


def _pyramid(net: LayerBuilder, features: Sequence[ir.Value], blend: _Blend, mode: str) -> list[ir.Value]:
    """Each level takes in the coarser ones. The finest comes first."""
    levels = [_unit(net, features[-1], f"decoder.lateral{len(features)}", 1)]
    for number in range(len(features) - 1, 0, -1):
        lateral = _unit(net, features[number - 1], f"decoder.lateral{number}", 1)
        coarser = _enlarged(net, levels[0], f"decoder.up{number}", 2, mode)
        x = net.op("Add", coarser, lateral, name=f"decoder.add{number}")
        levels.insert(0, blend(net, x, f"decoder.blend{number}"))
    return levels


def _dense(net: LayerBuilder, x: ir.Value, name: str) -> ir.Value:
    return _unit(net, x, name, 3)


def _separable(net: LayerBuilder, x: ir.Value, name: str) -> ir.Value:
    return _unit(net, _unit(net, x, f"{name}.depthwise", 5, groups=shape_of(x)[1]), name, 1)


def _unit(net: LayerBuilder, x: ir.Value, name: str, kernel: int, groups: int = 1) -> ir.Value:
    x = net.batch_norm(net.conv(x, f"{name}.conv", _WIDTH, kernel, groups=groups), f"{name}.bn")
    return net.op("Relu", x, name=f"{name}.act")


def _enlarged(net: LayerBuilder, x: ir.Value, name: str, factor: int, mode: str) -> ir.Value:
    return net.op("Resize", x, None, np.array([1, 1, factor, factor], np.float32), name=name, mode=mode)
