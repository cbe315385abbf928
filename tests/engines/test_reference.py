import numpy as np
import pytest

from netkiln.compress.fp16 import plain_fp16
from netkiln.engines.reference import ReferenceEngine

from support import assert_close
from support.checking import arrays, chain, network
from support.onnx_text import weights
from support.rescaled import run_in_halves, tensors


def test_trace_gives_every_tensor_in_order():
    model, (x,) = chain(), arrays(1)
    traced, expected = dict(ReferenceEngine(model).trace(x)), tensors(model, x)
    assert list(traced) == list(expected)
    assert all(np.array_equal(traced[name], expected[name]) for name in expected)


def test_a_replaced_tensor_is_yielded_as_computed_and_read_as_given():
    model, (x,) = chain(), arrays(1)
    traced = dict(ReferenceEngine(model).trace(x, replace={"s": np.zeros((1, 8, 12, 10))}))
    assert traced["s"].any() and not traced["y"].any()


def test_fp16_rounds_every_tensor_so_that_overflow_shows():
    (x,) = arrays(1)
    model = plain_fp16(chain())
    assert np.array_equal(ReferenceEngine(model)(x)[0], run_in_halves(model, x)[0][0])
    assert not np.isfinite(ReferenceEngine(plain_fp16(chain(100, 1000, 1e-3)))(x)[0]).all()


def test_fp16_sums_stall_where_a_term_is_under_half_a_step():
    # At 2048 FP16's step is 2, so adding 1 rounds back to even.
    model = plain_fp16(network("y = MatMul(x, w)", (1, 3000), w=np.ones((3000, 1))))
    x = np.ones((1, 3000), np.float32)
    assert ReferenceEngine(model)(x)[0].item() == 3000
    assert ReferenceEngine(model, accumulate="fp16")(x)[0].item() == 2048


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ("y = Conv<group=2>(x, w, b)", (6, 2, 3, 3)),
        ("y = ConvTranspose<group=2, strides=[2,2]>(x, w, b)", (4, 3, 2, 2)),
        ("f = Flatten(x); y = Gemm<transB=1>(f, w, b)", (6, 36)),
    ],
)
def test_fp16_sums_are_the_same_sums(body, shape):
    model, (x,) = network(body, (1, 4, 3, 3), w=weights(*shape), b=weights(6)), arrays(1, shape=(1, 4, 3, 3))
    assert_close(ReferenceEngine(plain_fp16(model), accumulate="fp16")(x)[0], tensors(model, x)["y"], 5e-3)
