"""Matrix products whose sizes are read at run time."""

import pytest

import netkiln
from netkiln.compiler import make_plan, structs
from netkiln.compiler.emit.steps import StepTables
from netkiln.compiler.targets import TARGETS, find_target

from support.compiling import assert_same_on_threads, with_answers
from support.onnx_text import onnx_model, weights

needs_wide_vectors = pytest.mark.skipif(find_target("host").lanes < 8, reason="the kernel is for x86")


def product(pixels, depth, filters, end="y = Add(p, b)"):
    declared = f"float[1,{pixels},{depth}] x, float[1,{pixels},{filters}] z"
    return onnx_model(declared, f"p = MatMul(x, w); {end}", w=weights(depth, filters) / 8, b=weights(filters))


def chained():
    """Large enough for a chain, and read from a part of a wider tensor."""
    body = """
        c = Conv(x, k); h = Slice(c, first, last, axis); a = Conv(h, v); r = Relu(a); d = Conv(r, w); s = Add(d, h);
        y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(s)
    """
    constants = {"k": weights(52, 3, 1, 1), "v": weights(100, 44, 1, 1) / 4, "w": weights(44, 100, 1, 1) / 8}
    return onnx_model((1, 3, 70, 37), body, first=[3], last=[47], axis=[1], **constants)


def tokens():
    """A transformer's dense layers around a depthwise convolution of the tokens as an image."""
    body = """
        m = MatMul(x, v); t = Transpose<perm=[0,2,1]>(m); i = Reshape(t, image);
        d = Conv<group=68, pads=[1,1,1,1]>(i, k); f = Reshape(d, rows); u = Transpose<perm=[0,2,1]>(f); g = Gelu(u);
        p = MatMul(g, w); y = Add(p, x)
    """
    constants = {"v": weights(33, 68) / 4, "k": weights(68, 1, 3, 3), "w": weights(68, 33) / 8}
    return onnx_model((1, 70 * 37, 33), body, image=[1, 68, 70, 37], rows=[1, 68, -1], **constants)


def dense_layers(plan):
    return [call.layer for step in plan.steps for call in step.call.parts() if isinstance(call.layer, structs.Dense)]


def test_layers_of_different_sizes_share_their_tiles():
    model, _, _ = with_answers([product(48, 32, 64), product(96, 50, 128), product(300, 64, 192)])
    tables = StepTables(make_plan(model, TARGETS["avx512"]))
    kernels = sorted(arguments.split(",")[0] for arguments in tables.functions)
    assert kernels == ["nk_dense", "nk_dense", "nk_dense", "nk_dense_tiles"]


def test_tokens_that_are_pixels_join_a_chain():
    (step,) = make_plan(netkiln.load(tokens()), TARGETS["avx2"]).steps
    assert [call.kernel for call in step.call.parts()] == ["dense", "depthwise", "dense"]


@pytest.mark.slow
@needs_wide_vectors
@pytest.mark.parametrize("target", ["host", "avx2"])
def test_awkward_sizes_on_any_number_of_threads(target):
    residual = "a = Add(p, b); g = Gelu(a); y = Add(g, z)"
    protos = [
        product(32, 32, 33),
        product(37, 68, 100, residual),
        product(33, 396, 340),
        product(71, 35, 47),
        chained(),
    ]
    model, inputs, expected = with_answers([*protos, tokens()])
    plan = make_plan(model, find_target(target))
    assert len(dense_layers(plan)) == 8 and any(layer.per_row for layer in dense_layers(plan))
    assert_same_on_threads(model, plan, (1, 2, 7), inputs, expected)
