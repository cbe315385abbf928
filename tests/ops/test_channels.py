import numpy as np
import pytest

import netkiln
from netkiln.ops.channels import couple

from support import assert_close
from support.onnx_text import batch_norm, onnx_model, run_onnx, weights

X = weights(1, 3, 4, 4)
# A residual, a depthwise layer, squeeze-and-excite, a concatenation and a flattened map.
BLOCK = """
    a = Conv(x, wa, ba); n = BatchNormalization(a, g, b, m, v); r = Relu(n); c = Conv(r, wc); s = Add(c, r);
    d = Conv<group = GROUPS>(s, wd); p = GlobalAveragePool(d); e = Conv(p, we); f = Sigmoid(e); t = Mul(d, f);
    o = Conv(x, wo); j = Concat<axis = 1>(o, t); l = Flatten(j); y = Gemm<transB = 1>(l, wy)
"""
SHAPES = {"wa": (6, 3, 1, 1), "ba": (6,), "wc": (6, 6, 1, 1), "wd": (6, 1, 1, 1), "we": (6, 6, 1, 1)}
SHAPES |= {"wo": (2, 3, 1, 1), "wy": (5, 128)}


def coupled(proto):
    graph = netkiln.load(proto).graph
    return couple(graph), {value.name: value for node in graph for value in node.outputs}


def test_removing_coupled_channels_equals_zeroing_them():
    constants = {name: weights(*shape, seed=ord(name[1])) for name, shape in SHAPES.items()} | batch_norm(6)
    proto = onnx_model(X.shape, BLOCK.replace("GROUPS", "6"), **constants)
    coupling, values = coupled(proto)
    gone = coupling.roots()[coupling.along(values["a"], 1)[[1, 4]]]
    thinned = dict(constants)
    for weight in coupling.weights:
        name, kept = weight.node.inputs[weight.index].name, ~np.isin(coupling.roots()[weight.numbers], gone)
        thinned[name] = thinned[name].compress(kept, weight.axis)
    for name in ("g", "b", "wc"):
        constants[name][[1, 4]] = 0
    assert thinned["wy"].shape == (5, 96) and not coupling.fixed
    (expected,) = run_onnx(onnx_model(X.shape, BLOCK.replace("GROUPS", "6"), **constants), X)
    assert_close(run_onnx(onnx_model(X.shape, BLOCK.replace("GROUPS", "4"), **thinned), X)[0], expected)


def test_the_halves_of_a_split_are_coupled_where_they_meet():
    body = "a = Conv(x, w); l, r = Split<axis = 1, num_outputs = 2>(a); y = Add(l, r)"
    coupling, values = coupled(onnx_model(X.shape, body, w=weights(6, 3, 1, 1)))
    assert np.unique(coupling.roots()[coupling.along(values["a"], 1)], return_inverse=True)[1].tolist() == [0, 1, 2] * 2


@pytest.mark.parametrize("layer", ["LRN<size = 3>(a)", "Hardmax(a)"])
def test_a_layer_that_needs_its_channels_is_named(layer):
    proto = onnx_model(X.shape, f"a = Conv(x, w); [odd] y = {layer}", w=weights(6, 3, 1, 1))
    coupling, values = coupled(proto)
    needed = np.concatenate([numbers.ravel() for node, numbers in coupling.fixed if node.name == "odd"])
    assert np.isin(coupling.along(values["a"], 1), needed).all()
