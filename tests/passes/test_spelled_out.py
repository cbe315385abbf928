"""Layer norms and GELUs that exporters spell out become the operator."""

import math

import pytest

from support.onnx_text import onnx_model, operators, simplified, weights

NUMBERS = {
    "one": 1.0, "two": 2.0, "three": 3.0, "half": 0.5, "minus_half": -0.5, "eps": 1e-3, "root": math.sqrt(2),
    "inverse": math.sqrt(0.5), "k": math.sqrt(2 / math.pi), "cubic": 0.044715,
}  # fmt: skip
ERF = "d = Div(x, root); e = Erf(d); g = Add(e, one);"
TANH = "a = Mul(cubic, p); s = Add(x, a); d = Mul(k, s); e = Tanh(d); g = Add(one, e);"
CENTRED = "m = ReduceMean(x, axes); d = Sub(x, m);"
VARIANCE = CENTRED + "p = Pow(d, two); v = ReduceMean(p, axes); e = Add(v, eps);"
NORMED = VARIANCE + "r = Sqrt(e); n = Div(d, r);"
AFFINE = NORMED + "s = Mul(g, n); y = Add(s, b)"
AROUND = ["Transpose", "LayerNormalization", "Transpose"]


def result(body, outputs="y", **constants):
    return operators(simplified(onnx_model((1, 5, 4, 5), body, outputs=outputs, **NUMBERS | constants)))


@pytest.mark.parametrize(
    "body",
    [
        ERF + "m = Mul(x, g); y = Mul(m, half)",
        ERF + "m = Mul(half, x); y = Mul(g, m)",
        "d = Mul(x, inverse); e = Erf(d); h = Mul(e, half); g = Add(half, h); y = Mul(x, g)",
        "p = Pow(x, three);" + TANH + "m = Mul(half, g); y = Mul(x, m)",
        "q = Mul(x, x); p = Mul(x, q);" + TANH + "m = Mul(x, half); y = Mul(m, g)",
        "a = Mul(x, cubic); b = Mul(a, x); c = Add(one, b); f = Mul(x, k); d = Mul(f, c); e = Tanh(d);"
        "g = Add(one, e); m = Mul(half, x); y = Mul(m, g)",
    ],
)
def test_gelu(body):
    assert result(body) == ["Gelu"]


def test_what_is_nearly_gelu_stays():
    body = ERF + "m = Mul(x, g); y = Mul(m, half)"
    assert "Gelu" not in result(body, root=1.5) + result(body, outputs="y, e")


@pytest.mark.parametrize(
    "body",
    [
        AFFINE,
        NORMED + "y = Identity(n)",
        VARIANCE + "r = Pow(e, minus_half); n = Mul(r, d); y = Mul(n, g)",
        # PyTorch's var() takes the mean again.
        CENTRED + "u = ReduceMean(x, axes); c = Sub(x, u); p = Mul(c, c); v = ReduceMean(p, axes); e = Add(v, eps);"
        "r = Sqrt(e); i = Div(one, r); y = Mul(d, i)",
        # TensorFlow.
        VARIANCE + "r = Sqrt(e); i = Reciprocal(r); f = Mul(i, g); s = Mul(x, f); t = Mul(m, f); c = Sub(b, t);"
        "y = Add(s, c)",
    ],
)
def test_layer_norm_over_the_last_axis_or_the_channels(body):
    assert result(body, axes=[-1], g=weights(5), b=weights(5, seed=1)) == ["LayerNormalization"]
    assert result(body, axes=[1], g=weights(5, 1, 1), b=weights(1, 5, 1, 1)) == AROUND


def test_parameters_along_another_axis_stay_outside():
    assert result(AFFINE, axes=[1], g=weights(5), b=weights(5)) == [*AROUND, "Mul", "Add"]
    assert result(AFFINE, axes=[2, 3], g=weights(5), b=weights(5, 1, 1)) == ["LayerNormalization", "Add"]


def test_what_is_nearly_layer_norm_stays():
    parameters = {"g": weights(5), "b": weights(5)}
    found = result(AFFINE, axes=[1, 3], **parameters) + result(AFFINE, outputs="y, m", axes=[3], **parameters)
    found += result(AFFINE.replace("(p, axes)", "(p, other)"), axes=[3], other=[1], **parameters)
    assert "LayerNormalization" not in found
