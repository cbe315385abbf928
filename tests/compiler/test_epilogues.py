"""What follows a matrix product or a resize joins its step."""

import math

import numpy as np
import pytest

import netkiln
from netkiln.compiler import Goal, make_plan
from netkiln.compiler.targets import TARGETS
from netkiln.engines.native import NativeEngine

from support import assert_close
from support.compiling import assert_compiled_like_onnx_runtime, with_answers
from support.onnx_text import onnx_model, weights

DENSE = "p = MatMul(x, w); a = Add(b, p); g = Gelu(a); y = Add(x, g)"


def dense(*shape, body=DENSE):
    return onnx_model(shape, body, w=weights(shape[-1], shape[-1]) / 4, b=weights(shape[-1]))


def in_one_step():
    return [dense(1, 13, 24), dense(1, 3, 7, 70), dense(1, 1, 5)]


def test_a_bias_an_activation_and_a_residual_join_a_matrix_product():
    for proto in in_one_step():
        assert [step.call.kernel for step in make_plan(netkiln.load(proto), TARGETS["avx2"]).steps] == ["conv"]


@pytest.mark.slow
def test_residuals_of_any_layout():
    others = [
        dense(1, 9, 9, body="t = Transpose<perm=[0,2,1]>(x); p = MatMul(x, w); a = Add(p, b); y = Add(a, t)"),
        dense(1, 4, 4, 9, body="t = Transpose<perm=[0,2,1,3]>(x); p = MatMul(x, w); a = Add(p, b); y = Add(a, t)"),
        onnx_model((2, 3, 17, 17), "p = MatMul(x, x); y = Add(p, x)"),
    ]
    assert_compiled_like_onnx_runtime([*in_one_step(), *others], threads=2)


def enlarged(channels, height, width, end="y = Add(z, r)"):
    body = f'c = Conv(x, w); r = Resize<mode="linear">(c, , , sizes); {end}'
    size = [1, channels, height, width]
    return onnx_model(f"float[1,3,3,5] x, float{size} z", body, w=weights(channels, 3, 1, 1), sizes=size)


@pytest.mark.slow
@pytest.mark.parametrize("optimize", ["speed", "size"])
def test_a_sum_joins_a_bilinear_resize(optimize):
    ends = "y = Add(z, r)", "y = Add(r, r)", "y = Mul(r, z)"
    protos = [enlarged(64, 6, 10), enlarged(70, 2, 13), *(enlarged(67, 7, 4, end) for end in ends)]
    model, inputs, expected = with_answers([*protos, enlarged(65, 41, 9, "a = Add(r, z); y = Relu(a)")])
    engine = NativeEngine(model, 2, goal=Goal(optimize))
    assert [call.kernel for step in engine.plan.steps for call in step.call.parts()].count("bilinear") == 6
    for actual, (_, wanted) in zip(engine(*inputs), expected, strict=True):
        assert_close(actual, wanted, 1e-5)


def test_gelu_is_within_a_few_roundings_everywhere():
    x = np.concatenate([np.linspace(-12, 12, 4001), [-3e38, -1e5, 1e5, 3e38, np.inf, np.nan]]).astype(np.float32)
    (y,) = netkiln.compile(netkiln.load(onnx_model((1, len(x)), "y = Gelu(x)")))(x[None])
    expected = [float(v) * math.erfc(-float(v) / math.sqrt(2)) / 2 for v in x]
    np.testing.assert_allclose(y[0], expected, rtol=1e-7, atol=7e-7)
