"""Products of BF16 values, against ONNX Runtime on the same casts.

What is rounded is computed exactly on both sides, so no rounding can flip, and the limit is FP32's.
"""

import platform
from functools import cache

import numpy as np
import pytest

import netkiln
from netkiln.compiler import make_plan
from netkiln.compiler.targets import TARGETS
from netkiln.engines.native import NativeEngine
from netkiln.errors import UnsupportedError
from netkiln.model.bfloat16 import BFLOAT16

from support import assert_close, require
from support.compiling import kernels_of, make_test_on_simde, preferring, run, with_answers, write_program
from support.onnx_text import onnx_model, weights

ROUND = "n = Cast<to=16>(i); r = Cast<to=1>(n); w = Cast<to=1>(k)"
# The input as it is, in planes; stored as float32, since it is also an output; and stored as bfloat16.
PLANES, WIDE = ("i = Identity(x)", "y"), ("i = MaxPool<kernel_shape=[1,1]>(x)", "y, i")
NARROW = ("p = MaxPool<kernel_shape=[1,1]>(x); i = Abs(p)", "y")


def layer(start, shape, kernel, body, **constants):
    k = weights(*kernel).astype(BFLOAT16)
    return onnx_model(shape, f"{start[0]}; {ROUND}; {body}", outputs=start[1], k=k, **constants)


def attention(queries, keys, depth, values, factor, start):
    """Scores reach 100, so that a query or key that is rounded in another way moves the weights by tenths."""
    shapes = f"float[2,{queries},{depth}] q, float[2,{keys},{depth}] k, float[2,{keys},{values}] v"
    body = f"""
        a = {start}(q); b = {start}(k); c = {start}(v); t = Transpose<perm=[0,2,1]>(b); s = MatMul(a, t);
        m = Mul(s, factor); p = Softmax(m); y = MatMul(p, c)
    """
    model = netkiln.load(onnx_model(shapes, body, factor=factor))
    return netkiln.quantize(model, "bf16", verify=False).to_proto()


@cache
def attentions():
    return with_answers([attention(19, 21, 7, 5, 3.3, "Identity"), attention(35, 151, 40, 18, 1.7, "Neg")])


@pytest.mark.slow
@pytest.mark.parametrize("target", ["host", "portable", "simde"])
def test_attention_rounds_its_operands(target, tmp_path):
    model, inputs, expected = attentions()
    # The kernel rounds its weights before they are divided by their total: each side is off by at most 2^-8.
    tolerance, wanted = 2**-7, [array for _, array in expected]
    assert "conv" not in str(kernels_of(make_plan(model, TARGETS["avx512-bf16"])))
    if target == "simde":
        make_test_on_simde(write_program(tmp_path, model, [*inputs, *wanted], "avx512-bf16", tolerance))
        return
    for actual, array in zip(NativeEngine(model, 2, target=target)(*inputs), wanted, strict=True):
        assert_close(actual, array, tolerance)


@cache
def mixture():
    # Whole numbers have exact sums, which need more than BF16's eight bits.
    summed = "m = Round(x); c = Conv(m, whole); i = Relu(c)", "y"
    whole = np.rint(40 * weights(21, 9, 1, 1))
    return with_answers(
        [
            layer(PLANES, (1, 3, 7, 9), (20, 3, 3, 3), "y = Conv<strides=[2,2], pads=[1,1,1,1]>(r, w)"),
            layer(WIDE, (1, 50, 5, 7), (35, 50, 1, 1), "c = Conv(r, w); y = Relu(c)"),
            layer(NARROW, (2, 24, 6, 5), (24, 24, 1, 1), "c = Conv(r, w); y = Add(c, x)"),
            layer(NARROW, (1, 26, 9, 8), (16, 13, 2, 3), "y = Conv<group=2, dilations=[2,2], pads=[0,2,1,0]>(r, w)"),
            layer(WIDE, (1, 40, 9, 12), (24, 40, 3, 3), "y = Conv<pads=[1,1,1,1]>(r, w)"),
            layer(NARROW, (1, 20, 8, 8), (32, 20, 3, 3), "y = Conv<pads=[1,1,1,1]>(r, w)"),
            layer(summed, (1, 9, 4, 5), (21, 10, 2, 2), "y = ConvTranspose<strides=[2,2]>(r, w)", whole=whole),
            layer(("i = Neg(x)", "y"), (2, 7, 33), (33, 18), "y = MatMul(r, w)"),
            layer(("i = Transpose(x)", "y"), (12, 5), (9, 12), "y = Gemm<transB=1>(r, w)"),
            # These have no kernel for BF16, or read the rounded values themselves.
            layer(NARROW, (1, 18, 5, 5), (18, 1, 3, 3), "y = Conv<group=18>(r, w)"),
            layer(NARROW, (1, 16, 3, 3), (16, 16, 1, 1), "c = Conv(r, w); y = Mul(c, r)"),
        ]
    )


def assert_like_onnx_runtime(engine):
    _, inputs, expected = mixture()
    for actual, (text, wanted) in zip(engine(*inputs), expected, strict=True):
        try:
            assert_close(actual, wanted, 2e-5)
        except AssertionError as error:
            error.add_note(text)
            raise


@pytest.mark.slow
@pytest.mark.parametrize(("target", "kernel"), [("host", "tile"), ("host", "F("), ("portable", "F(")])
def test_odd_layers_round_as_onnx_runtime_does(target, kernel):
    model = mixture()[0]
    goal = preferring(model, target, kernel) if kernel == "F(" else netkiln.compiler.Goal(weight_growth=0)
    engine = NativeEngine(model, 2, target=target, goal=goal)
    assert ("winograd" in kernels_of(engine.plan)) == (kernel == "F(")
    assert_like_onnx_runtime(engine)


@pytest.mark.slow
def test_the_instructions_give_the_same_on_any_cpu(tmp_path):
    model, inputs, expected = mixture()
    write_program(tmp_path, model, [*inputs, *(array for _, array in expected)], "avx512-bf16", 2e-5)
    assert "nk_bfloat_conv" in (tmp_path / "net.c").read_text()
    make_test_on_simde(tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it needs an x86 compiler")
def test_clang_takes_the_instructions_without_a_warning(tmp_path):
    require("clang")
    model, inputs, expected = attentions()
    write_program(tmp_path, model, [*inputs, *(array for _, array in expected)], "avx512-bf16", 2**-7)
    settings = "CC=clang", "CFLAGS=-O2 -Wall -Wextra -pedantic -Werror"
    run("make", "-s", "test" if TARGETS["avx512-bf16"].runs_here else "selftest", *settings, cwd=tmp_path)


@pytest.mark.parametrize("engine", ["reference", "torch"])
def test_the_other_engines_round_too(engine):
    model, inputs, expected = mixture()
    engine = netkiln.compile(model, engine)
    assert_like_onnx_runtime(engine)
    traced = dict(engine.trace(*inputs))
    assert_close(traced["0/y"], expected[0][1], 2e-5)


@pytest.mark.parametrize(("start", "stored"), [(NARROW, BFLOAT16), (WIDE, np.float32)])
def test_a_tensor_is_stored_in_bf16_only_if_every_reader_rounds_it(start, stored):
    model = netkiln.load(layer(start, (1, 32, 4, 4), (32, 32, 1, 1), "y = Conv(r, w)"))
    (product,) = (step.call for step in make_plan(model, TARGETS["avx512-bf16"]).steps if "conv" in step.call.kernel)
    assert (product.kernel, product.operands[1].dtype) == ("bfloat_conv", stored)


def test_arithmetic_on_bfloat16_itself_is_refused():
    model = netkiln.load(onnx_model((1, 8), "n = Cast<to=16>(x); m = ReduceMax(n); y = Cast<to=1>(m)"))
    with pytest.raises(UnsupportedError, match="bfloat16"):
        make_plan(model, TARGETS["portable"])
