import numpy as np
import pytest

import netkiln
from netkiln.checking.bits import BitTally
from netkiln.engines.base import Engine
from netkiln.engines.integer import IntegerEngine
from netkiln.tasks.samples import Sample

from support import qdq
from support.checking import arrays, blamed, chain, network
from support.onnx_text import weights
from support.rescaled import tensors

pytestmark = pytest.mark.filterwarnings("ignore:.*looks untrained")


@pytest.fixture(scope="module")
def quantized():
    return netkiln.quantize(chain(), "int8", arrays(16))


class OffByOne(Engine):
    """The integer reference, with the lowest bit of one value flipped in its third tensor."""

    def _run(self, inputs):
        return IntegerEngine(self.model)(*inputs)

    def _trace(self, inputs, replace):
        for index, (name, array) in enumerate(IntegerEngine(self.model).trace(*inputs, replace=replace)):
            yield name, array ^ (np.arange(array.size).reshape(array.shape) == 0) if index == 2 else array


def test_loss_is_explained_by_layer(quantized):
    samples = arrays(3, seed=1)
    report = netkiln.check(quantized, samples, reference=chain(), engine="reference")
    assert report.passed and report.tolerance is None and report.bit_exact is None
    assert [layer.name for layer in report.layers] == ["x", "first", "second", "pool", "last"]
    runs = [tensors(chain(), x) | {"x": x} for x in samples]
    for layer in report.layers:
        values, clipping = np.stack([run[layer.tensor] for run in runs]), layer.clipping
        assert 20 < layer.accumulated.snr_db < 60
        bins = clipping.histogram
        expected, _ = np.histogram(values.clip(bins.low, bins.high), len(bins.counts), (bins.low, bins.high))
        assert (
            sum(bins.counts) == values.size
            and np.abs(expected.cumsum() - np.cumsum(bins.counts)).max() <= 2 + (values == 0).sum()
        )
        assert clipping.low <= layer.range[0] + 1e-4 and clipping.clipped < 0.05


def test_images_unlike_the_calibration_saturate(quantized):
    report = netkiln.check(quantized, [x * 4 for x in arrays(2, seed=1)], reference=chain(), engine="reference")
    assert blamed(report)[1] == "saturation" and 'quantize(model, "int8"' in report.first_failure.command
    assert report.layers[0].clipping.clipped == pytest.approx(0.75, abs=0.04)


def test_the_layer_that_harms_the_outputs_is_blamed_and_not_the_noisiest():
    def branches(rounding):
        body = f"[coarse] a = Conv(x, w); [loud] b = Conv(x, large); {rounding}; t = Mul(db, tiny); y = Add(da, t)"
        constants = {"w": weights(4, 3, 1, 1), "large": weights(4, 3, 1, 1, seed=1) * 100, "tiny": 1e-6}
        return network(body, step=1.0, fine=0.01, zero=np.uint8(128), **constants)

    rounded = branches(
        "qa = QuantizeLinear(a, step, zero); da = DequantizeLinear(qa, step, zero);"
        "qb = QuantizeLinear(b, fine, zero); db = DequantizeLinear(qb, fine, zero)"
    )
    report = netkiln.check(
        rounded, arrays(40), reference=branches("da = Identity(a); db = Identity(b)"), engine="reference"
    )
    own = {layer.name: layer.own.snr_db for layer in report.layers}
    assert blamed(report) == ("coarse", "underflow") and own["loud"] < own["coarse"]


def test_one_bit_fails(quantized):
    report = netkiln.check(OffByOne(quantized), arrays(2), reference=chain())
    assert blamed(report) == ("second", "mismatch") and report.bit_exact is False and report.agreement.passed


def test_a_float_layer_may_tip_a_value_by_one_step_and_no_more():
    reference = IntegerEngine(netkiln.quantize(chain(), "int8", arrays(16), keep_float=["second"]))
    name = [node.outputs[0].name for node in reference.integer.graph if node.op_type == "QuantizeLinear"][-1]
    for step, places, differing in ((1, 1, 0), (2, 1, 1), (1, 50, 50)):
        bits = BitTally(reference)
        bits.add(Sample("one", []), name, np.uint8(np.arange(100) < places) * step, np.zeros(100, np.uint8))
        assert bits.differing.total() == differing


def test_without_the_original_only_the_bits_are_checked(quantized):
    report = netkiln.check(quantized, arrays(1), engine="reference")
    assert report.passed and report.agreement is None and "Accuracy was not checked" in report.notes[0]


def test_an_fp32_model_is_calibrated_on_other_images_than_it_is_checked_on():
    report = netkiln.check(chain(), arrays(33), precision="int8", engine="reference")
    assert report.passed and report.samples == 16 and "17 other" in report.notes[0]


def test_an_input_halfway_between_two_steps_is_no_mismatch_in_a_dump(quantized, tmp_path):
    step = next(node for node in quantized.graph if node.op_type == "QuantizeLinear").inputs[1].const_value.numpy()
    x = np.float32((np.rint(arrays(1)[0] * 100) + 0.5) * step)
    netkiln.check(quantized, [x], engine="reference", dump=tmp_path)
    assert netkiln.check(quantized, against_dump=tmp_path).bit_exact


def test_a_devices_integers_must_be_the_references(quantized, tmp_path):
    netkiln.check(quantized, arrays(1), engine="reference", dump=tmp_path)
    assert netkiln.check(quantized, reference=chain(), against_dump=tmp_path).bit_exact
    integers = list(OffByOne(quantized).trace(*arrays(1)))[2][1]
    np.save(tmp_path / "0000-array_0" / "s.npy", (integers.astype(int) - 128).astype(np.int8))
    report = netkiln.check(quantized, reference=chain(), against_dump=tmp_path)
    assert blamed(report) == ("second", "mismatch") and "1 of its values" in report.first_failure.detail


@pytest.mark.parametrize("name", ["residual", "decoder"])
def test_another_tools_file(name, tmp_path):
    model = netkiln.load(qdq.network(name))
    other = netkiln.load(qdq.quantized_by_onnxruntime(model, tmp_path, activations="QInt8"))
    report = netkiln.check(other, qdq.inputs(2), reference=model, engine="reference")
    assert report.passed and len(report.layers) >= 5 and all(layer.own.snr_db > 25 for layer in report.layers)


@pytest.mark.slow
def test_the_compiled_code_has_every_bit_of_the_reference(quantized):
    samples = arrays(2, seed=1)
    native, plain = (
        netkiln.check(quantized, samples, reference=chain(), engine=name) for name in ("native", "reference")
    )
    assert native.passed and native.bit_exact
    assert [layer.accumulated for layer in native.layers] == [layer.accumulated for layer in plain.layers]
