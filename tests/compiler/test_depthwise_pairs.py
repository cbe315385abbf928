"""Depthwise convolutions that compute two rows at a time."""

import pytest

from netkiln.compiler import make_plan, structs
from netkiln.compiler.targets import find_target

from support.compiling import assert_same_on_threads, with_answers
from support.onnx_text import onnx_model, weights


def layer(shape, kernel, strides, pads, end="y = Relu(d)"):
    channels = shape[0]
    body = f"a = Conv(x, k); d = Conv<group={channels}, strides={strides}, pads={pads}>(a, w, b); {end}"
    constants = {"k": weights(channels, 3, 1, 1), "w": weights(channels, 1, *kernel), "b": weights(channels)}
    return onnx_model((1, 3, *shape[1:]), body, **constants)


@pytest.mark.slow
@pytest.mark.skipif(find_target("host").lanes < 16, reason="the kernel is for AVX-512")
def test_awkward_windows_on_any_number_of_threads():
    pooled = "y = MaxPool<kernel_shape=[3,3], strides=[3,3]>(d)"
    protos = [
        layer((17, 7, 17), (3, 3), [1, 1], [1, 1, 1, 1], "y = Add(d, a)"),
        layer((40, 3, 5), (7, 7), [1, 1], [3, 3, 3, 3]),
        layer((16, 10, 37), (5, 5), [2, 2], [1, 1, 2, 2]),
        layer((24, 9, 1), (4, 1), [3, 1], [0, 0, 0, 0]),
        # Whole spans and rows that read only padding.
        layer((33, 2, 4), (2, 2), [1, 3], [3, 30, 2, 29]),
        # In chains, with an odd number of rows. The last input row of the second is never read.
        layer((50, 71, 45), (3, 3), [1, 1], [1, 1, 1, 1], pooled),
        layer((72, 92, 61), (3, 2), [2, 1], [0, 0, 0, 0]),
    ]
    model, inputs, expected = with_answers(protos)
    plan = make_plan(model, find_target("host"))
    layers = [call.layer for step in plan.steps for call in step.call.parts()]
    assert sorted(pairs.per_row for pairs in layers if isinstance(pairs, structs.DepthwisePairs)) == [0] * 5 + [1] * 2
    assert_same_on_threads(model, plan, (1, 2, 5), inputs, expected)
