"""Winograd on a window that is cut into parts."""

import numpy as np
import pytest

from netkiln.compiler.targets import find_target
from netkiln.engines.native import NativeEngine

from support import assert_close
from support.compiling import assert_bit_exact, preferring, quantized_mixture, with_answers
from support.onnx_text import onnx_model, weights

pytestmark = pytest.mark.slow

# Depth, filters, kernel and pads. The parts of 6 and 9 taps fit exactly; those of 7, 10 and 11 overlap.
CASES = [
    (34, 19, (7, 1), [3, 0, 3, 0]),
    (80, 48, (1, 7), [0, 0, 0, 6]),
    (20, 16, (7, 7), [3, 3, 3, 3]),
    (18, 33, (6, 3), [0, 1, 0, 1]),
    (32, 16, (2, 9), [1, 8, 0, 0]),
    (16, 16, (10, 11), [4, 5, 5, 5]),
]
LAYERS = [
    onnx_model((1, depth, 17, 23), f"i = Relu(x); y = Conv<pads={pads}>(i, w)", w=weights(filters, depth, *kernel))
    for depth, filters, kernel, pads in CASES
]


def layers_in_parts(engine):
    return sum("parts" in call.variant for step in engine.plan.steps for call in step.call.parts())


@pytest.mark.parametrize("target", ["host", "portable"])
def test_floats_match_onnx_runtime(target):
    model, inputs, expected = with_answers(LAYERS)
    engine = NativeEngine(model, 3, target=target, goal=preferring(model, target, "parts"))
    assert layers_in_parts(engine) == len(CASES)
    for actual, (_, wanted) in zip(engine(*inputs), expected, strict=True):
        assert_close(actual.astype(np.float64), wanted.astype(np.float64), 2e-5)


@pytest.mark.skipif(find_target("host").lanes == 1, reason="integer Winograd needs vectors")
def test_integers_give_the_direct_sums():
    engine = assert_bit_exact(*quantized_mixture(LAYERS), threads=3, prefer="parts")
    assert layers_in_parts(engine) == len(CASES)
