import numpy as np
import onnxruntime
import pytest

import netkiln
from netkiln.compiler.select import direct, winograd
from netkiln.engines.reference import Float64Engine
from netkiln.errors import ModelError, UnsupportedError

from support.checking import arrays, chain, network
from support.compiling import make_test
from support.onnx_text import onnx_model, weights

pytestmark = pytest.mark.filterwarnings("ignore::netkiln.errors.NetkilnWarning")
SHAPE = (1, 16, 12, 10)


def amplifying(ending="y = Identity(c)", between="Abs"):
    """The small difference of two large sums, which magnifies their rounding as a deep network does."""
    lift, eye = 2000 * weights(8, 16, 1, 1), np.eye(8).reshape(8, 8, 1, 1)
    return network(
        f"a = Conv(x, w); b = {between}(a); c = Conv(b, v); {ending}",
        SHAPE,
        w=np.concatenate([lift + weights(8, 16, 1, 1, seed=1), lift]),
        v=np.concatenate([eye, -eye], axis=1),
    )


def test_float64_is_the_arithmetic_of_the_graph():
    w, v, (x,) = weights(4, 3, 1, 1), weights(4, 2, 2, 2), arrays(1)
    model = network("a = Conv(x, w, b); r = Relu(a); y = ConvTranspose<strides=[2,2]>(r, v)", w=w, v=v, b=np.ones(4))
    hidden = np.maximum(np.einsum("nchw,oc->nohw", np.float64(x), w[:, :, 0, 0]) + 1, 0)
    expected = np.einsum("nchw,coij->nohiwj", hidden, v).reshape(1, 2, 24, 20)
    np.testing.assert_allclose(Float64Engine(model)(x)[0], expected, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["y = Identity(c)", "y = ArgMax<axis=1>(c)"])
def test_amplified_rounding_is_no_fault(tmp_path, ending):
    model, samples = amplifying(ending), arrays(16, shape=SHAPE)
    report = netkiln.build(model, tmp_path, samples, target="portable")
    assert report.passed
    assert netkiln.check(model, samples, target="portable").passed
    if "Identity" in ending:
        assert 1e-4 < report.verification.error <= 2 * report.verification.reference_error
        make_test(tmp_path, "CFLAGS=-O0")


def test_merged_layers_are_not_blamed_for_being_more_exact_than_the_reference():
    assert netkiln.check(amplifying(between="Identity"), arrays(4, shape=SHAPE), target="portable").passed


def test_a_wrong_kernel_is_not_excused_as_rounding(tmp_path, monkeypatch):
    packed = direct._packed
    monkeypatch.setattr(direct, "_packed", lambda *arguments: packed(*arguments) * np.float32(1.002))
    report = netkiln.build(amplifying(), tmp_path, arrays(2, shape=SHAPE), target="portable")
    assert report.passed is False and report.verification.reference_error > 1e-4


@pytest.mark.slow
def test_one_image_cannot_show_that_a_quantized_build_holds(tmp_path):
    report = netkiln.build(chain(), tmp_path, arrays(1), precision="int8", target="portable")
    assert (report.verification.passed, report.passed, report.images_needed) == (True, None, 20)
    checked = netkiln.check(chain(), arrays(1), precision="fp16", engine="reference")
    assert (checked.passed, checked.images_needed) == (None, 4)


def test_signed_activations_beside_a_reshape_load_in_onnx_runtime():
    body = "q = QuantizeLinear(x, s, z); d = DequantizeLinear(q, s, z); r = Reshape(d, shape); y = Sin(r)"
    proto = onnx_model((1, 4, 6), body, opset=18, s=0.01, z=np.int8(-3), shape=np.array([1, 24]))
    feeds = {"x": 2 * weights(1, 4, 6)}
    ours, theirs = (
        onnxruntime.InferenceSession(side.SerializeToString()).run(None, feeds)[0]
        for side in (netkiln.load(proto).to_proto(), proto)
    )
    np.testing.assert_array_equal(ours, theirs)


def test_a_build_survives_a_peer_that_cannot_be_timed(tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise UnsupportedError("ONNX Runtime cannot run net")

    monkeypatch.setattr("netkiln.building.results.open_session", refuse)
    report = netkiln.build(network("y = Relu(x)"), tmp_path, target="portable")
    assert report.passed and report.time_ms and report.onnxruntime_ms is None


def test_placeholders_are_never_run(tmp_path):
    (tmp_path / "net.cfg").write_text("[net]\nwidth=8\nheight=8\nchannels=3\n[convolutional]\nfilters=2\nsize=1\n")
    with pytest.raises(ModelError, match="has no weights"):
        netkiln.compile(netkiln.load(tmp_path / "net.cfg"), "reference")


@pytest.mark.slow
def test_kernels_that_round_too_much_give_way_to_direct_ones(tmp_path, monkeypatch):
    packed, random = winograd._packed, np.random.default_rng(0)

    def coarse(*arguments):
        exact = packed(*arguments)
        return exact * np.float32(1 + 1e-6 * random.standard_normal(exact.shape))

    monkeypatch.setattr(winograd, "_packed", coarse)
    lift, eye, shape = 2000 * weights(32, 32, 3, 3), np.eye(32).reshape(32, 32, 1, 1), (1, 32, 24, 24)
    constants = {"w": np.concatenate([lift + weights(32, 32, 3, 3, seed=1), lift]), "v": np.hstack([eye, -eye])}
    model = network("i = Relu(x); a = Conv<pads=[1,1,1,1]>(i, w); y = Conv(a, v)", shape, **constants)
    report = netkiln.build(model, tmp_path, arrays(4, shape=shape), target="portable")
    assert report.passed and report.without_winograd
