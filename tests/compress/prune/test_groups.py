import numpy as np
import pytest

import netkiln
from netkiln.compress.prune.groups import find_groups
from netkiln.compress.prune.redundancy import Moments, joint_effects
from netkiln.compress.prune.thinning import thin
from netkiln.passes.dequantize import dequantized

from support import assert_close
from support.onnx_text import batch_norm, onnx_model, operators, run_onnx, weights
from support.thinning import assert_removing_equals_zeroing, widths

X = weights(1, 3, 4, 4)
SHAPES = {"w": (12, 3, 1, 1), "v": (12, 3, 3, 3), "u": (12, 12, 1, 1), "d": (12, 1, 3, 3), "t": (12, 12, 2, 2)}
SHAPES |= {"half": (12, 6, 1, 1), "both": (12, 24, 1, 1), "flat": (5, 192), "up": (12, 18), "down": (18, 12)}
SHAPES |= {"row": (12,), "wide": (18,), "slope": (12, 1, 1), "cells": (12, 48, 1, 1)}
SHAPES |= {"thirds": (12, 3, 1, 1), "twice": (24, 1, 3, 3), "twelve": (24, 12, 1, 1)}
INTEGERS = {"six": [6], "zero": [0], "one": [1], "two": [2], "end": [2**31], "picks": [0, 2, 4, 6, 8, 10]}
INTEGERS |= {"pairs": [1, 2, 12, 4, 4], "whole": [1, 24, 4, 4], "own": [1, 12, 4, 4], "more": [0, 5, 0, 0, 0, 7, 0, 0]}
INTEGERS |= {"large": [1, 12, 8, 8], "odd": [6, 2, 16], "apart": [2, 1, 6, 4, 4], "first": 0, "second": 1}
POOL = "p, i = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(a); c = Conv(p, u)"
TOKENS = "k = Transpose<perm = [0, 2, 3, 1]>(a); n = LayerNormalization(k, row)"


def network(body):
    constants = {name: weights(*shape, seed=len(name)) for name, shape in SHAPES.items()} | INTEGERS
    norm = {f"n{name}": array for name, array in batch_norm(12).items()}
    return netkiln.load(onnx_model(X.shape, f"[first] a = Conv(x, w); {body}", **constants, **norm))


# Each with the sizes of its groups.
THINNED = {
    "residual": ("n = BatchNormalization(a, ng, nb, nm, nv); c = Conv(n, u); s = Add(c, a); y = Conv(s, u)", [12]),
    "concat": ("b = Conv<pads = [1, 1, 1, 1]>(x, v); c = Concat<axis = 1>(a, b); y = Conv(c, both)", [12, 12]),
    "split": ("l, r = Split<axis = 1, num_outputs = 2>(a); s = Relu(l); c = Concat<axis = 1>(s, r); "
              "y = Conv(c, u)", [6, 6]),
    "slice": ("r = Slice(a, six, end, one); y = Conv(r, half)", [6, 6]),
    "depthwise": ("c = Conv<group = 12>(a, d); r = PRelu(c, slope); y = ConvTranspose(r, t)", [12]),
    "groups": ("c = Conv<group = 4>(a, thirds); e = ConvTranspose<group = 4>(c, thirds); y = Conv(e, u)", [4]),
    "multiplier": ("c = Conv<group = 12>(a, twice); y = Conv(c, both)", [12]),
    "pad": ("p = Pad(a, more); c = Conv(a, twelve); s = Add(p, c); y = Conv(s, both)", [12, 12]),
    "excite": ("p = GlobalAveragePool(a); q = Conv(p, u); r = Conv(q, u); e = Expand(r, own); s = Sigmoid(e); "
               "m = Mul(a, s); y = Conv(m, u)", [12, 12]),
    "flatten": ("s = Sigmoid(a); f = Flatten(s); y = Gemm<transB = 1>(f, flat)", [12]),
    "shuffle": ("b = Conv<pads = [1, 1, 1, 1]>(x, v); c = Concat<axis = 1>(a, b); r = Reshape(c, pairs); "
                "s = Transpose<perm = [0, 2, 1, 3, 4]>(r); m = Reshape(s, whole); y = Conv(m, both)", [12]),
    "unzip": ("r = Reshape(a, odd); s = Transpose<perm = [1, 0, 2]>(r); m = Reshape(s, apart); l = Gather(m, first); "
              "h = Gather(m, second); c = Conv(l, half); e = Conv(h, half); y = Add(c, e)", [6]),
    "unpool": (f"{POOL}; m = MaxUnpool<kernel_shape = [2, 2], strides = [2, 2]>(c, i, own); y = Conv(m, u)", [12]),
    "resize": ("r = Resize(a, , , large); y = Conv(r, u)", [12]),
    "cells": ("r = SpaceToDepth<blocksize = 2>(a); y = Conv(r, cells)", [12]),
    "mlp": (f"{TOKENS}; h = MatMul(n, up); b = Add(h, wide); g = Gelu(b); o = MatMul(g, down); y = Add(o, k)", [18]),
}  # fmt: skip
LEFT_ALONE = {
    "y = Relu(a)": "they are outputs",
    "[odd] s = Softmax<axis = 1>(a); y = Conv(s, u)": "odd (Softmax): it mixes them",
    "[odd] s = ReduceMean(a, one); m = Mul(s, a); y = Conv(m, u)": "odd (ReduceMean): it mixes them",
    "[odd] s = LRN<size = 3>(a); y = Conv(s, u)": "odd (LRN): it needs these very channels",
    '[odd] s = Pad<mode = "edge">(a, more); y = Conv(s, both)': "odd (Pad): it mixes them",
    "[odd] s = Slice(a, zero, end, one, two); y = Conv(s, half)": "odd (Slice): it takes channels at a stride",
    "[odd] s = Gather<axis = 1>(a, picks); y = Conv(s, half)": "odd (Gather): it takes channels by their positions",
    f"{POOL}; [odd] f = Cast<to = 1>(i); y = Conv(f, u)": "odd (Cast): it reads indices that count all channels",
}


@pytest.mark.parametrize(("body", "sizes"), THINNED.values(), ids=THINNED)
def test_removing_channels_equals_zeroing_them(body, sizes):
    groups, _ = assert_removing_equals_zeroing(network(body))
    assert [len(group) for group in groups.members] == sizes


@pytest.mark.parametrize("body", LEFT_ALONE)
def test_what_cannot_be_thinned_is_named(body):
    groups = find_groups(network(body))
    assert groups.left_alone["first"] == LEFT_ALONE[body]
    assert "a" not in {value.name for value in groups.lines}


@pytest.mark.parametrize("reader", ["Conv<pads = [1, 1, 1, 1]>(a, t)", "ConvTranspose(a, t)", "MatMul(k, up)"])
def test_channels_that_stay_stand_in_for_those_that_they_predict(reader):
    """Twelve channels are made from three, so any eight of them hold everything."""
    model = network(f"k = Transpose<perm = [0, 2, 3, 1]>(a); y = {reader}")
    groups, mixing = find_groups(model), weights(12, 3, 1, 1, seed=1)[:, :, 0, 0]
    moments = dict.fromkeys("ak", Moments(mixing @ mixing.T, np.zeros(12), 10_000))
    plain, mended = (thin(groups, groups.members[0][:4], given) for given in (None, moments))
    whole, without, found = (netkiln.compile(one, "reference")(X)[0] for one in (model, plain, mended))
    assert widths(mended)["a"] == (1, 8, 4, 4) and np.abs(without - whole).max() > 0.2 * np.abs(whole).max()
    assert_close(found, whole, 0.01)


def test_of_two_equal_channels_one_carries_the_effect_of_both():
    groups = find_groups(network("y = Conv(a, u)"))
    (line,), products = groups.members, np.eye(12)
    products[3, 5] = products[5, 3] = 1
    effects = joint_effects(groups, [(line, np.arange(1.0, 13), Moments(products, np.zeros(12), 10**6))])[line]
    np.testing.assert_allclose(effects, [1, 2, 3, 0, 5, 4 + 6, 7, 8, 9, 10, 11, 12], atol=0.02)


def test_a_dequantized_model_keeps_the_relu_that_its_grid_stood_for():
    body = """
        w = DequantizeLinear(stored, step); a = Conv(x, w); q = QuantizeLinear(a, step, least);
        r = DequantizeLinear(q, step, least); c = Conv(r, u); p = QuantizeLinear(c, large, middle);
        y = DequantizeLinear(p, large, middle)
    """
    grids = {"step": 0.005, "large": 0.03, "least": np.int8(-128), "middle": np.int8(0)}
    proto = onnx_model(X.shape, body, stored=np.int8(127 * weights(12, 3, 1, 1)), u=weights(12, 12, 1, 1), **grids)
    model = dequantized(netkiln.load(proto))
    assert operators(model) == ["Conv", "Clip", "Conv"]
    assert_close(netkiln.compile(model, "reference")(X)[0], run_onnx(proto, X)[0], 0.02)
