"""Networks with norms: a float residual stream between integer products."""

from functools import cache

import numpy as np
import onnx
import pytest

import netkiln
from netkiln.checking.verify import verify
from netkiln.compiler import make_plan
from netkiln.compiler.targets import TARGETS, find_target
from netkiln.compress.int8 import summarise
from netkiln.engines.integer import IntegerEngine
from netkiln.tasks.samples import Sample

from support.compiling import side_by_side
from support.onnx_text import onnx_model, run_onnx, weights
from support.qdq import inputs

pytestmark = pytest.mark.filterwarnings("ignore::netkiln.NetkilnWarning")

WIDTH, HIDDEN = 24, 40
TOKENS = """
    e = Conv(x, embed); f = Reshape(e, flat); s = Transpose<perm=[0,2,1]>(f); r = Add(s, places);
    n = LayerNormalization(r, scale, shift); q = MatMul(n, wq); k = MatMul(n, wk); v = MatMul(n, wv);
    h = Mul(q, root); t = Transpose<perm=[0,2,1]>(k); c = MatMul(h, t); p = Softmax(c); a = MatMul(p, v);
    o = MatMul(a, wo); u = Add(r, o); m = LayerNormalization(u, scale, shift);
    b = MatMul(m, up); g = Gelu(b); d = MatMul(g, down); w = Add(u, d); y = LayerNormalization(w, ones)
"""
PIXELS = """
    e = Conv(x, embed); s = Transpose<perm=[0,2,3,1]>(e); l = LayerNormalization(s, ones);
    r = Transpose<perm=[0,3,1,2]>(l); c = Conv<group=24, pads=[3,3,3,3]>(r, wide); t = Transpose<perm=[0,2,3,1]>(c);
    n = LayerNormalization(t, scale, shift); b = MatMul(n, up); g = Gelu(b); d = MatMul(g, down);
    o = Transpose<perm=[0,3,1,2]>(d); w = Add(r, o); y = Conv(w, last)
"""


def block(body, norm_outlier=1, hidden_outlier=1):
    """An outlier makes one channel that much larger, and the weights that read it that much smaller."""
    normed, hidden = np.ones((WIDTH, 1), np.float32), np.ones((HIDDEN, 1), np.float32)
    normed[3], hidden[5] = norm_outlier, hidden_outlier
    square = {name: weights(WIDTH, WIDTH, seed=seed) / 5 for seed, name in enumerate(("wq", "wk", "wv", "wo"))}
    constants = {name: matrix / (1 if name == "wo" else normed) for name, matrix in square.items()} | {
        "embed": weights(WIDTH, 4, 1, 1),
        "flat": [1, WIDTH, -1],
        "places": weights(1, 99, WIDTH),
        "scale": normed.ravel(),
        "shift": weights(WIDTH) * normed.ravel() / 4,
        "ones": np.ones(WIDTH, np.float32),
        "root": WIDTH**-0.5,
        "up": weights(WIDTH, HIDDEN) / normed * hidden.T / 3,
        "down": weights(HIDDEN, WIDTH) / hidden / 3,
        "wide": weights(WIDTH, 1, 7, 7),
        "last": weights(5, WIDTH, 1, 1),
    }
    return onnx_model((1, 4, 9, 11), body, **constants)


@cache
def quantized(body, *outliers):
    return netkiln.quantize(netkiln.load(block(body, *outliers)), "int8", inputs(16), verify=False)


@pytest.mark.parametrize("outliers", [(1, 1), (300, 1), (1, 300)], ids=["even", "after a norm", "after GELU"])
@pytest.mark.parametrize("body", [TOKENS, PIXELS], ids=["tokens", "pixels"])
def test_outlying_channels_cost_no_accuracy_in_a_standard_file(body, outliers):
    model, arrays = quantized(body, *outliers), inputs(4, seed=7)
    onnx.checker.check_model(model.to_proto(), full_check=True)
    expected = np.array([run_onnx(block(body, *outliers), x)[0] for x in arrays])
    for run in (IntegerEngine(model), lambda x: run_onnx(model.to_proto(), x)):
        errors = np.array([run(x)[0] for x in arrays]) - expected
        assert np.linalg.norm(errors) < 0.03 * np.linalg.norm(expected)
    assert outliers[1] == 1 or "Gelu" in [layer.operator for layer in summarise(model).float_layers]


def test_sums_and_conversions_join_the_steps_of_products_and_norms():
    plan = make_plan(quantized(TOKENS, 300, 300), find_target("portable"))
    kernels = [call.kernel for step in plan.steps for call in step.call.parts() if call.out.size > 4 * 99]
    attention = ["norm", *["integer_conv"] * 3, "integer_attention", "elementwise", "integer_conv"]
    assert kernels == ["integer_conv", "elementwise", *attention, "norm", "integer_conv", "integer_conv", "norm"]
    assert [port.tensor.dtype for port in (*plan.integer_inputs, *plan.integer_outputs)] == [np.uint8, np.float32]


@pytest.mark.slow
@pytest.mark.parametrize("target", [name for name in ("portable", "avx2", "avx512-vnni") if TARGETS[name].runs_here])
def test_the_c_equals_the_reference_but_for_tipped_roundings(target):
    model = side_by_side([quantized(TOKENS, 300, 300), quantized(PIXELS, 300, 1)])
    samples = [Sample("beyond the ranges", [1.5 * x for x in inputs(2, seed=9)])]
    assert verify(netkiln.compile(model, target=target, threads=2), IntegerEngine(model), samples, "int8").passed
