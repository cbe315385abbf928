"""The products that 64-bit Arm leaves out: at stride 2, past the end of the image, and in its padding."""

import numpy as np
import pytest

from netkiln.checking.rounding import relative_error
from netkiln.compiler import Goal, lower_model
from netkiln.compiler.convolution import Convolution
from netkiln.compress.fp16 import plain_fp16
from netkiln.engines.half_sums import most_allowed
from netkiln.engines.native import NativeEngine
from netkiln.model.half_sums import set_half_sums

from support import require
from support.compiling import with_answers
from support.onnx_text import onnx_model, weights

# The input's channels, height and width; the window; the stride and pads; and the kernel.
CASES = [
    ((10, 14, 6), (3, 3), 1, [1, 1, 1, 1], "F(4x4) tile 4x2, sparing"),
    ((9, 7, 5), (3, 3), 1, [1, 1, 1, 1], "F(2x4) tile 5x1, sparing"),
    ((8, 5, 2), (3, 3), 1, [1, 1, 1, 1], "F(4x4) tile 1x2, sparing"),
    ((8, 6, 3), (3, 1), 1, [1, 0, 1, 0], "F(4x1) tile 3x2, sparing"),
    ((66, 6, 9), (3, 3), 2, [1, 1, 1, 1], "F(2x2) tile 6x2, sparing"),
    ((64, 12, 10), (3, 3), 2, [0, 0, 1, 1], "F(2x2) tile 3x2"),
    ((11, 9, 12), (3, 3), 1, [1, 1, 1, 1], "F(4x4) tile 2x2"),
    ((64, 9, 8), (3, 3), 2, [1, 1, 1, 1], "F(2x2) tile 1x2"),
    ((65, 6, 5), (3, 3), 2, [0, 2, 1, 0], "F(2x2) tile 4x2, sparing"),
    ((5, 4, 4), (3, 3), 1, [4, 1, 4, 1], "tile 4x2"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("in_halves", "tolerance"), [(False, 2e-5), (True, 0.02)])
def test_they_change_no_result(in_halves, tolerance):
    require("qemu-aarch64")
    body = "i = MaxPool<kernel_shape=[1,2], pads=[0,0,0,1]>(x); y = Conv<strides={}, pads={}>(i, w)"
    layers = [
        onnx_model((1, *shape), body.format([stride] * 2, pads), w=weights(19, shape[0], *window) / np.sqrt(shape[0]))
        for shape, window, stride, pads, _ in CASES
    ]
    model, inputs, expected = with_answers(layers)
    if in_halves:
        model = plain_fp16(model)
        for node in model.graph:
            set_half_sums(node, most_allowed(node))
    wanted = {shape: name for shape, *_, name in CASES}
    convolutions = [work.task for work in lower_model(model).work if isinstance(work.task, Convolution)]
    choices = {one.signature: wanted[one.source.shape] for one in convolutions}
    engine = NativeEngine(model, target="neon-dot", goal=Goal(choices=choices, weight_growth=100))
    assert {call.variant for step in engine.plan.steps for call in step.call.parts()} >= set(wanted.values())
    for actual, (_, answer) in zip(engine(*inputs), expected, strict=True):
        assert relative_error(actual, answer) < tolerance
