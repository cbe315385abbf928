"""FP16 and INT8 on a network that ends as an end-to-end detector does."""

import numpy as np
import pytest

import netkiln
from netkiln.compress.fp16 import kept_in_fp32, plain_fp16, repair_fp16
from netkiln.tasks.samples import open_samples

from support.compiling import make_test
from support.onnx_text import onnx_model, run_onnx, weights

SHAPE, CLASSES, BEST = (1, 3, 16, 16), 21, 12
pytestmark = pytest.mark.filterwarnings("ignore:.*(looks untrained|calibration image)")


def detector():
    """Rows of a box, a score and a class. The row of a score is found through floats, as TensorFlow's exports do."""
    body = """
        c = Conv<pads=[1,1,1,1]>(x, w); r = Relu(c); l = Conv(r, k); t = Transpose<perm=[0,2,3,1]>(l);
        s = Sigmoid(t); f = Flatten(s); [rank] v, i = TopK(f, best); [as_float] n = Cast<to=1>(i);
        [divide] q = Div(n, count); row = Cast<to=7>(q); class = Mod(i, classes); label = Cast<to=1>(class);
        b = Conv(r, u); p = Reshape(b, by_row); g = Gather<axis=1>(p, row); h = Reshape(g, boxes);
        o = Concat<axis=0>(h, v, label); y = Transpose(o)
    """
    constants = {"w": weights(8, 3, 3, 3), "k": 0.2 * weights(CLASSES, 8, 1, 1), "u": weights(4, 8, 1, 1)}
    constants |= {"best": [BEST], "count": float(CLASSES), "classes": CLASSES, "by_row": [4, -1], "boxes": [4, BEST]}
    return netkiln.load(onnx_model(SHAPE, body, outputs="y, i, row", **constants))


def samples(count):
    return [[weights(*SHAPE, seed=seed) * (0.5 + seed % 4 / 4)] for seed in range(count)]


def test_an_index_past_2048_survives_fp16():
    model = plain_fp16(detector())
    _, indices, rows = netkiln.compile(model, "reference")(*samples(1)[0])
    assert (indices.astype(np.float16) != indices).any() and (rows == indices // CLASSES).all()
    assert {"as_float", "divide"} <= kept_in_fp32(model).keys() and "rank" not in kept_in_fp32(model)


def test_a_map_of_classes_is_resized_in_fp16():
    body = "c = Conv(x, w); i = ArgMax<axis=1>(c); n = Cast<to=6>(i); y = Resize(n, , scales)"
    proto, ((x,),) = onnx_model(SHAPE, body, w=weights(4, 3, 1, 1), scales=[1.0, 1, 2, 2]), samples(1)
    model = netkiln.load(proto)
    half = repair_fp16(model, open_samples([x], model)).model
    assert np.mean(netkiln.compile(half, "reference")(x)[0] == run_onnx(proto, x)[0]) > 0.97


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_it_quantizes_though_rows_change_places(precision):
    model, given = detector(), samples(20)
    engines = [netkiln.compile(side, "reference") for side in (netkiln.quantize(model, precision, given), model)]
    ours, theirs = (np.array([engine(*sample)[1:] for sample in given]) for engine in engines)
    assert (ours != theirs).any() and (ours[:, 1] == ours[:, 0] // CLASSES).all()


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_it_builds_and_checks(precision, tmp_path):
    model, given = detector(), samples(20)
    subject = model if precision == "fp32" else netkiln.quantize(model, precision, given)
    assert netkiln.build(subject, tmp_path, samples=given[:2], target="portable").passed
    make_test(tmp_path, "CFLAGS=-O0")
    assert netkiln.check(
        subject, given, reference=model, engine="reference" if precision != "fp32" else "native"
    ).passed


def test_the_last_weights_before_a_ranking_stay_in_float():
    body = "[body] c = Conv(x, w); r = Relu(c); [head] l = Conv(r, k); f = Flatten(l); y, i = TopK(f, best)"
    model = netkiln.load(onnx_model(SHAPE, body, w=weights(8, 3, 3, 3), k=weights(2, 8, 1, 1), best=[BEST]))
    assert netkiln.quantize(model, "int8", samples(2), verify=False).card.quantization.kept_float == ("head",)


def test_logits_that_are_joined_before_their_sigmoid_spend_no_steps_on_the_background():
    """The background's logits reach -200, as a trained detector's do, and 8 bits for all that would step by 0.8."""
    body = """a = Conv(x, w); b = Conv(x, k); f = Flatten(a); g = Flatten(b); c = Concat<axis=1>(f, g);
        s = Sigmoid(c); y, i = TopK(s, best)"""
    constants = {"w": np.full((1, 1, 1, 1), 200.0), "k": np.full((1, 1, 1, 1), 1.0), "best": [8]}
    model = netkiln.load(onnx_model((1, 1, 8, 8), body, **constants))
    given = [[-weights(1, 1, 8, 8, seed=seed, low=0)] for seed in range(8)]
    quantized = netkiln.quantize(model, "int8", given, verify=False, integer_only=True)
    expected = 1 / (1 + np.exp(-np.sort(given[0][0].ravel())[::-1][:8]))
    np.testing.assert_allclose(netkiln.compile(quantized, "reference")(*given[0])[0][0], expected, atol=0.02)
