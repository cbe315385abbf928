"""Rewrites that save work give the same outputs, and a value that keeps its name keeps its meaning."""

import numpy as np
import onnx
import pytest

import netkiln
from netkiln.model.graph import layer_names
from netkiln.ops import flops
from netkiln.passes import simplify
from netkiln.passes.economy import economize

from support import assert_close
from support.onnx_text import assert_same, onnx_model, operators, weights

TWICE = np.float32([1, 1, 2, 2])
LINEAR = 'Resize<mode="linear">'


def economized(proto):
    """The rewritten Model, and the share of the multiplications that it has left."""
    model = netkiln.load(proto)
    cheaper = simplify(model)
    economize(cheaper.graph)
    onnx.checker.check_model(cheaper.to_proto(), full_check=True)
    assert_same(cheaper, proto)
    inputs = [weights(*shape) for shape in model.input_shapes.values()]
    before = dict(netkiln.compile(model, "reference").trace(*inputs))
    for name, array in netkiln.compile(cheaper, "reference").trace(*inputs):
        if name in before:
            assert array.shape == before[name].shape, name
            assert_close(array, before[name], 1e-5)
    products = {node.name for node in model.graph if node.op_type in ("Conv", "MatMul")}
    assert products <= {name for node in cheaper.graph for name in layer_names(node)}
    work = [sum(flops(node) for node in m.graph if node.op_type in ("Conv", "MatMul")) for m in (cheaper, model)]
    return cheaper, work[0] / work[1]


@pytest.mark.parametrize(
    ("resize", "share"),
    [
        ("Resize(x, , twice)", 1 / 4),
        (f"{LINEAR}(x, , , sizes)", 15 / 77),
        ('Resize<mode="cubic", coordinate_transformation_mode="align_corners", axes=[2,3]>(x, , , sides)', 15 / 77),
        ('Resize<coordinate_transformation_mode="tf_crop_and_resize">(x, beyond, , sizes)', 1),
        (f"{LINEAR}(x, , , fewer)", 1),
    ],
)
def test_a_pointwise_convolution_goes_before_an_enlargement(resize, share):
    constants = {"twice": TWICE, "sizes": [1, 48, 7, 11], "sides": [7, 11], "fewer": [1, 48, 2, 3]}
    constants |= {"beyond": np.float32([0, 0, 0, 0, 1, 1, 1.5, 1.5]), "w": weights(40, 48, 1, 1), "b": weights(40)}
    proto = onnx_model((1, 48, 3, 5), f"r = {resize}; c = Conv(r, w, b); y = Relu(c)", **constants)
    assert economized(proto)[1] == pytest.approx(share)


@pytest.mark.parametrize(
    ("parts", "outputs", "share"),
    [
        ("r, z", "y", 5 / 8),
        ("z, r, z", "y", 3 / 4),
        ("r, s", "y", 1 / 4),
        ("s, z, r", "y", 1 / 2),
        ("r, z", "y, r", 1),
        ("r, z", "y, j", 1),
        ("r, r", "y", 1),
    ],
)
def test_each_enlarged_part_of_a_concat_takes_its_share_of_the_weights(parts, outputs, share):
    body = f"r = Resize(x, , twice); s = {LINEAR}(x, , twice); j = Concat<axis=1>({parts}); y = Conv(j, w, b)"
    w = weights(40, 48 * len(parts.split(",")), 1, 1)
    proto = onnx_model("float[1,48,3,5] x, float[1,48,6,10] z", body, outputs=outputs, twice=TWICE, w=w, b=weights(40))
    assert economized(proto)[1] == pytest.approx(share)


TOKENS = "f = Reshape(x, rows); t = Transpose<perm=[0,2,1]>(f); m = MatMul(t, v)"
IMAGE = "u = Transpose<perm=[0,2,1]>(a); h = Reshape(u, image)"


@pytest.mark.parametrize(
    ("first", "merges"),
    [
        ("h = Conv(x, k, b)", True),
        (f"{TOKENS}; a = Add(b, m); {IMAGE}", True),
        (f"{TOKENS}; a = Relu(m); {IMAGE}", False),
        (f"{TOKENS}; h = Reshape(m, image)", False),
        ("h = Conv<strides=[2,2]>(x, k)", False),
    ],
)
def test_consecutive_linear_layers_become_one(first, merges):
    constants = {"rows": [1, 4, 15], "image": [1, 15, 3, 5], "v": weights(4, 15), "k": weights(15, 4, 1, 1)}
    constants |= {"b": weights(15), "w": weights(7, 15, 1, 1), "c": weights(7)}
    share = economized(onnx_model((1, 4, 3, 5), f"{first}; y = Conv(h, w, c)", **constants))[1]
    assert share == pytest.approx(4 * 7 / (4 * 15 + 15 * 7) if merges else 1)


def test_a_bottleneck_stays():
    proto = onnx_model((1, 16, 3, 5), "h = Conv(x, k); y = Conv(h, w)", k=weights(4, 16, 1, 1), w=weights(16, 4, 1, 1))
    assert economized(proto)[1] == 1


def block(end, outputs="y"):
    """A transformer's block of 9 tokens, with 2 heads."""
    body = f"""
        l = MatMul(x, w); r = Reshape(l, heads); q = Transpose<perm=[0,2,1,3]>(r); k = Transpose<perm=[0,2,3,1]>(r);
        s = MatMul(q, k); b = Add(s, bias); p = Softmax(b); o = MatMul(p, q); t = Transpose<perm=[0,2,1,3]>(o);
        j = Reshape(t, tokens); a = Add(x, j); n = LayerNormalization(a, g); m = MatMul(n, w); e = Add(a, m); {end}
    """
    constants = {"w": weights(6, 6), "g": weights(6), "bias": weights(9, 9), "heads": [1, 9, 2, 3], "tokens": [1, 9, 6]}
    return onnx_model((1, 9, 6), body, outputs=outputs, last=-1, one=[1], two=[2], five=[5], **constants)


@pytest.mark.parametrize(
    ("end", "outputs", "whole"),
    [
        ("y = Gather<axis=1>(e, last)", "y", 1 + 4 / 9),
        ("y = Gather<axis=1>(e, two)", "y", 1 + 4 / 9),
        ("y = Slice(e, two, five, one)", "y", 1 + 4 * 3 / 9),
        ("y = Gather<axis=1>(e, last)", "y, a", 4 + 1 / 9),
        ("y = Slice(e, one, five, one, two)", "y", 5),
        ("y = Gather<axis=2>(e, last)", "y", 5),
        ("z = Softmax<axis=1>(e); y = Gather<axis=1>(z, last)", "y", 5),
    ],
)
def test_only_the_selected_tokens_are_computed(end, outputs, whole):
    """In units of a dense layer on every token, of which each product of the attention is one and a half."""
    assert economized(block(end, outputs))[1] == pytest.approx(whole / 5)


@pytest.mark.parametrize(("outputs", "order"), [("y", [0, 3, 1, 2]), ("y, r", [0, 1, 2, 3])])
def test_an_activation_moves_before_views(outputs, order):
    body = "c = Conv(x, w); r = Reshape(c, rows); t = Transpose<perm=[0,2,1]>(r); y = Gelu(t)"
    model, _ = economized(onnx_model((1, 4, 3, 5), body, outputs=outputs, w=weights(6, 4, 1, 1), rows=[1, 6, 15]))
    assert operators(model) == [("Conv", "Reshape", "Transpose", "Gelu")[index] for index in order]


@pytest.mark.parametrize(("slopes", "last"), [(6, "PRelu"), (1, "Transpose")])
def test_slopes_stay_with_their_channels_where_the_width_equals_their_count(slopes, last):
    body = "c = Conv(x, w); t = Transpose<perm=[0,2,3,1]>(c); y = PRelu(t, slope)"
    model, _ = economized(onnx_model((1, 4, 3, 6), body, w=weights(6, 4, 1, 1), slope=weights(slopes)))
    assert operators(model)[-1] == last
