"""RMS norm is one step, however it is written."""

import pytest

import netkiln
from netkiln.compiler import make_plan
from netkiln.compiler.targets import find_target

from support.compiling import assert_compiled_like_onnx_runtime, kernels_of
from support.onnx_text import onnx_model, weights


def spelled(axis, scale):
    body = "s = Pow(x, two); m = ReduceMean(s, a); v = Add(m, e); r = Sqrt(v); i = Reciprocal(r); u = Mul(x, i)"
    return onnx_model((1, 21, 21), f"{body}; y = Mul(g, u)", two=2.0, a=[axis], e=0.1, g=weights(*scale))


JOINED = [
    spelled(-1, [21]),
    onnx_model((2, 5, 6), "y = SimplifiedLayerNormalization<axis=1, epsilon=0.1>(x, g)", g=weights(5, 6)),
]
LEFT = [spelled(1, [21]), spelled(-1, [21, 1])]


@pytest.mark.parametrize("proto", JOINED + LEFT)
def test_only_a_norm_of_rows_is_joined(proto):
    assert (kernels_of(make_plan(netkiln.load(proto), find_target("portable"))) == {"norm"}) == (proto in JOINED)


def test_it_stays_whole_and_in_float_between_integer_layers():
    body = "p = MatMul(x, w); n = SimplifiedLayerNormalization(p, g); y = MatMul(n, w)"
    model = netkiln.load(onnx_model((1, 5, 8), body, w=weights(8, 8), g=weights(8)))
    samples = [weights(1, 5, 8, seed=seed) for seed in range(20)]
    quantized = netkiln.quantize(model, "int8", samples, verify=False, calibration="minmax")
    assert {"norm", "integer_conv"} <= kernels_of(make_plan(quantized, find_target("portable")))


@pytest.mark.slow
def test_each_form_is_compiled():
    assert_compiled_like_onnx_runtime(JOINED + LEFT)
