"""A batch is a loop within each step, not a copy of the steps."""

import numpy as np
import pytest

import netkiln
from netkiln.compiler import make_plan
from netkiln.compiler.targets import TARGETS

from support import qdq
from support.compiling import assert_bit_exact, assert_compiled_like_onnx_runtime, quantized_mixture, with_answers
from support.onnx_text import onnx_model, weights


def attention(windows, heads):
    """The heads are cut from the channels, so their axis and the windows' are no single stride."""
    body = """
        l = MatMul(x, w); r = Reshape(l, split); q = Transpose<perm=[0,2,1,3]>(r); k = Transpose<perm=[0,2,3,1]>(r);
        s = MatMul(q, k); p = Softmax(s); y = MatMul(p, q)
    """
    return onnx_model((windows, 19, 4), body, w=weights(4, heads * 7) / 4, split=[windows, 19, heads, 7])


def images(count):
    body = """
        a = Conv<pads=[1,1,1,1]>(x, w); b = Conv<pads=[1,1,1,1]>(a, k); s = Add(a, b); d = Conv<group=18>(s, e);
        p, i = MaxPool<kernel_shape=[2,2], strides=[2,2]>(d); u = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(p, i);
        m = MaxPool<kernel_shape=[5,5]>(u); v = AveragePool<kernel_shape=[2,2]>(m);
        y = ConvTranspose<strides=[2,2]>(v, t)
    """
    shapes = {"w": (18, 3, 3, 3), "k": (18, 18, 3, 3), "e": (18, 1, 3, 3), "t": (18, 2, 2, 2)}
    return onnx_model((count, 3, 14, 12), body, **{name: weights(*shape) / 3 for name, shape in shapes.items()})


@pytest.mark.parametrize(("few", "many"), [(attention(2, 2), attention(64, 3)), (images(2), images(9))])
def test_more_items_take_no_more_steps(few, many):
    plans = [make_plan(with_answers([proto])[0], TARGETS["avx2"]) for proto in (few, many)]
    assert len(plans[0].steps) == len(plans[1].steps) < 25


def test_items_are_right_whether_threads_take_them_whole_or_share_them():
    layers = [attention(5, 3), images(5)]
    engine = assert_compiled_like_onnx_runtime(layers, threads=4)
    inputs = with_answers(layers)[1]
    for alone, shared in zip(netkiln.compile(engine.model)(*inputs), engine(*inputs), strict=True):
        np.testing.assert_array_equal(alone, shared)


@pytest.mark.slow
def test_integer_items_are_bit_exact(tmp_path):
    assert_bit_exact(*quantized_mixture([images(3)]), threads=2)
    model = netkiln.load(qdq.quantized_by_onnxruntime(netkiln.load(attention(1, 3)), tmp_path))
    plan = assert_bit_exact(model, qdq.inputs(1, shape=(1, 19, 4)), threads=2).plan
    assert [step.call.batch for step in plan.steps if step.call.kernel == "integer_conv"] == [1, 3, 3]
