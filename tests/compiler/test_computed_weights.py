"""Convolutions whose filters the network computes, as in Siamese trackers and CondConv."""

import pytest

from support.compiling import assert_compiled_like_onnx_runtime
from support.onnx_text import onnx_model


def convolution(image, filters, options="group=1", kind="Conv", bias=0):
    declared = f"float{list(image)} x, float{list(filters)} w" + f", float[{bias}] b" * bool(bias)
    return onnx_model(declared, f"s = {kind}<{options}>(x, w{', b' * bool(bias)}); y = Relu(s)")


def convolutions():
    return [
        convolution((1, 24, 9, 8), (1, 24, 4, 3)),
        convolution((2, 3, 9, 8), (21, 3, 3, 3), "pads=[1,1,1,0], strides=[2,1]", bias=21),
        convolution((1, 12, 7, 8), (15, 4, 2, 3), "group=3, dilations=[1,2]"),
        convolution((2, 37, 9, 8), (37, 1, 5, 4), "group=37, pads=[2,1,0,1]", bias=37),
        convolution((1, 2, 6, 8), (4, 1, 3, 3), "group=2"),
        convolution((1, 5, 11), (3, 5, 4)),
        convolution((1, 6, 4, 5), (6, 5, 3, 2), "group=2, strides=[2,3]", "ConvTranspose"),
    ]


@pytest.mark.slow
def test_computed_filters_are_compiled():
    assert_compiled_like_onnx_runtime(convolutions())
