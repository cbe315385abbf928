"""The arithmetic that decodes boxes, angles and keypoints adds no error of its own in INT8."""

import numpy as np
import pytest

import netkiln
from netkiln.compress.int8 import summarise
from netkiln.engines.integer import IntegerEngine

from support.onnx_text import onnx_model, run_onnx, weights
from support.qdq import inputs

pytestmark = pytest.mark.filterwarnings("ignore::netkiln.NetkilnWarning")

SHAPE, CELLS = (1, 4, 9, 11), 99
# Each of `a` and `b` is 1 x 16 x CELLS. Scores and mask coefficients share the output with what is decoded.
TAILS = {
    "bins": "u = Unsqueeze(a, two); p = Softmax<axis=1>(u); m = Conv(p, bins); d = Squeeze(m, two)",
    "angle": "g = Sigmoid(b); t = Mul(g, pi); c = Cos(t); s = Sin(t); l = Mul(a, c); r = Mul(a, s); d = Sub(l, r)",
    "keypoints": "g = Sigmoid(a); h, j = Split<axis=1, num_outputs=2>(g); t = Mul(h, pi); d = Mul(t, j)",
}


@pytest.mark.parametrize("tail", TAILS)
def test_decoding_runs_in_float_and_each_field_keeps_its_own_precision(tail):
    body = (
        "e = Conv(x, w); f = Conv(x, v); k = Conv(x, tiny); n = Conv(x, z); a = Reshape(e, flat); b = Reshape(f, flat);"
        f"{TAILS[tail]}; cell = Add(d, grid); box = Mul(cell, grid); o = Reshape(n, flat); scores = Sigmoid(o);"
        "coefficients = Reshape(k, flat); y = Concat<axis=1>(box, scores, coefficients)"
    )
    constants = {name: weights(16, 4, 1, 1, seed=seed) for seed, name in enumerate(("w", "v", "z", "tiny"))}
    constants["tiny"] /= 1000
    constants |= {"flat": np.array([1, 16, CELLS]), "two": np.array([2]), "pi": np.float32(np.pi)}
    constants |= {"bins": np.arange(16, dtype="f4").reshape(1, 16, 1, 1), "grid": np.arange(1, CELLS + 1, dtype="f4")}
    proto = onnx_model(SHAPE, body, **constants)
    small = netkiln.quantize(netkiln.load(proto), "int8", inputs(16, shape=SHAPE), verify=False)
    in_float = {layer.operator for layer in summarise(small).float_layers}
    assert in_float >= {"bins": {"Softmax", "Conv"}, "angle": {"Cos", "Sub"}, "keypoints": {"Sigmoid"}}[tail]

    (x,) = inputs(1, seed=7, shape=SHAPE)
    expected, actual = run_onnx(proto, x)[0][0], IntegerEngine(small)(x)[0][0]
    for side in (expected, actual):
        side[:-32] = side[:-32] / constants["grid"] - constants["grid"]
    for rows in (slice(-32), slice(-32, -16), slice(-16, None)):
        assert np.sqrt(np.square(actual[rows] - expected[rows]).mean()) < 0.04 * expected[rows].std()
