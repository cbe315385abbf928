import itertools
import tracemalloc

import numpy as np
import pytest

import netkiln
from netkiln.errors import DataError, NotRunError, UsageError
from netkiln.model import Card
from netkiln.passes import simplify

from support.checking import (
    Faulty,
    arrays,
    blamed,
    chain,
    first_index_set_to,
    network,
    statuses,
    unpooling,
    with_a_near_tie,
)
from support.onnx_text import weights
from support.rescaled import tensors, with_constant


def check(model, samples=None, **options):
    engine = {"engine": "reference"} if isinstance(model, netkiln.Model) else {}
    return netkiln.check(model, arrays(2) if samples is None else samples, **engine | options)


def one_weight_set_to(value):
    def change(array):
        array.flat[5] = value

    return change


@pytest.mark.slow
def test_the_compiled_code_is_seen_layer_by_layer():
    model, samples = chain(), arrays(2)
    report = check(model, samples, engine="native", repeat=2)
    assert report.passed and report.engine == "native" and report.repeatability.identical
    assert [layer.name for layer in report.layers] == [node.name for node in model.graph]
    assert [layer.name for layer in report.layers if layer.fused] == ["first", "norm", "second"]
    assert report.unfused_difference < 1e-5
    runs = [tensors(model, x) for x in samples]
    for layer in report.layers:
        values = np.stack([run[layer.tensor] for run in runs])
        assert layer.range == pytest.approx((values.min(), values.max()), abs=1e-4)


def test_taps_do_not_change_a_bit():
    engine, (x,) = netkiln.compile(chain()), arrays(1)
    assert dict(engine.trace(x))["y"].tobytes() == engine(x)[0].tobytes()


@pytest.mark.parametrize("engine", ["reference", "native"])
def test_the_culprit_stands_apart_from_its_victims(engine):
    report = check(with_constant(chain(), "second", 1, one_weight_set_to(10)), reference=chain(), engine=engine)
    assert blamed(report) == ("second", "mismatch")
    assert list(statuses(report).values()) == ["passed"] * 3 + ["failed"] + ["inherited"] * 3
    assert all(layer.own.relative_error < 1e-5 < layer.accumulated.relative_error for layer in report.layers[4:])


def test_a_weight_that_the_images_never_reach_may_be_pruned_but_not_changed():
    model, samples = network("[conv] y = Conv(x, w)", w=weights(4, 3, 1, 1)), arrays(1)
    samples[0][:, 2] = 0
    changed, pruned = (with_constant(model, "conv", 1, one_weight_set_to(value)) for value in (10, 0))
    assert blamed(check(changed, samples, reference=model)) == ("conv", "mismatch")
    assert check(pruned, samples, reference=model).passed


def test_two_culprits_are_both_found():
    report = check(chain(first=1.01, last=1.01), reference=chain())
    assert [name for name, status in statuses(report).items() if status == "failed"] == ["first", "last"]


def test_layers_with_other_names_are_paired_by_their_weights():
    other = simplify(with_constant(chain(), "second", 1, one_weight_set_to(10)))
    for index, node in enumerate(other.graph):
        node.name = node.outputs[0].name = f"op{index}"
    report = check(other, reference=chain())
    assert blamed(report) == ("op2", "mismatch") and len(report.layers) == 6


def test_small_errors_that_add_up_fail_at_fp32():
    def steps(gain):
        return network("[a] a = Mul(x, k); [b] b = Mul(a, k); [c] y = Mul(b, k)", k=np.float32(gain))

    assert check(steps(1 + 2e-5), reference=steps(1)).passed
    assert blamed(check(steps(1 + 6e-5), reference=steps(1)))[1] == "mismatch"


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["reference", "native"])
def test_overflow_is_named_with_its_worst_image_and_cure(engine):
    samples = arrays(3)
    report = check(chain(100, 200, 1e-3), [samples[0] / 8, samples[1], samples[2] / 8], precision="fp16", engine=engine)
    assert blamed(report) == ("second", "overflow")
    assert report.first_failure.worst_image == "array 1" and 'quantize(model, "fp16"' in report.first_failure.command
    assert statuses(report) == {"first": "passed", "act": "passed", "second": "failed"} | dict.fromkeys(
        ("second/Relu", "pool", "last"), "inherited"
    )
    assert report.layers[2].non_finite > 0 and not report.agreement.passed


def test_overflow_that_a_relu_removes_is_harmless():
    biases = np.array([0, -6e4], np.float32)
    model = network(
        "[conv] a = Conv(x, w, b); [act] y = Relu(a)", w=weights(2, 3, 1, 1) * [[[[1]]], [[[2e4]]]], b=biases
    )
    report = check(model, precision="fp16")
    assert report.passed and (report.layers[0].status, report.layers[0].cause) == ("harmless", "overflow")


def test_underflow_is_a_fault_only_where_the_output_depends_on_it():
    def faint(body):
        return network(
            f"[faint] a = Mul(x, k); [fainter] b = Mul(a, k); {body}", k=np.float32(3e-4), up=np.float32(6e4)
        )

    assert blamed(check(faint("y = Mul(b, up)"), precision="fp16")) == ("fainter", "underflow")
    report = check(faint("y = Add(b, x)"), precision="fp16")
    assert report.passed and statuses(report)["fainter"] == "harmless"


def test_weights_too_small_or_too_large_for_fp16():
    assert blamed(check(chain(1000, 1e-7, 1000), precision="fp16")) == ("second", "underflow")
    report = check(with_constant(chain(), "last", 1, one_weight_set_to(1e5)), precision="fp16")
    assert blamed(report) == ("last", "non-finite weights") and "quantize" in report.first_failure.command


@pytest.mark.parametrize(("layer", "index", "value"), [("second", 1, np.nan), ("norm", 4, -1), ("last", 1, np.inf)])
def test_broken_weights_fail_although_the_reference_has_them_too(layer, index, value):
    assert blamed(check(with_constant(chain(), layer, index, one_weight_set_to(value)))) == (
        layer,
        "non-finite weights",
    )


def test_a_mask_of_minus_infinity_is_no_fault():
    model = network("a = Add(x, mask); r = Relu(x); b = Add(a, r); y = Softmax(b)", mask=[0.0] * 9 + [-np.inf])
    assert check(model).passed


def test_sums_that_overflow_only_in_fp16_accumulators():
    model = network("[dense] y = MatMul(x, w)", (1, 4), w=np.array([[4e4], [4e4], [-4e4], [-3e4]]))
    ones = [np.ones((1, 4), np.float32)]
    assert blamed(check(model, ones, precision="fp16")) is None
    assert blamed(netkiln.check(model, ones, precision="fp16", accumulate="fp16")) == ("dense", "overflow")


def test_a_layer_that_clamps_is_saturated():
    assert blamed(check(Faulty(chain(), "c", lambda c: c.clip(-6, 6)))) == ("second", "saturation")


def test_a_threshold_may_flip_a_few_values_at_fp16():
    shape = (1, 3, 64, 64)
    model = network("g = Greater(x, k); y = Cast<to=1>(g)", shape, k=np.float32(0.8997))
    report = check(model, arrays(2, shape=shape), precision="fp16")
    assert report.layers[0].own.wrong_values > 0 and report.passed


def test_a_near_tie_in_unpooling_is_no_fault_but_a_wrong_index_is():
    shape = (1, 3, 64, 64)
    model, samples = unpooling(shape).with_card(Card(task="segment")), [with_a_near_tie(*arrays(1, shape=shape))]
    report = check(Faulty(model, "i", first_index_set_to(1)), samples)
    assert report.passed and sum(layer.near_ties for layer in report.layers) == 1
    assert blamed(check(Faulty(model, "i", first_index_set_to(64)), samples)) == ("pool", "mismatch")


def test_results_that_vary_between_runs():
    runs = itertools.count()
    report = check(Faulty(chain(), "s", lambda s: s * np.float32(1 + 1e-6 * (next(runs) % 2))), repeat=3)
    assert blamed(report) == ("second/Relu", "mismatch") and not report.repeatability.identical
    assert 0 < report.repeatability.largest_difference < 1e-5


def test_a_target_that_cannot_run_here_neither_passes_nor_fails(monkeypatch, cli, tmp_path):
    def refuse(*arguments, **options):
        raise NotRunError("there is no emulator")

    monkeypatch.setattr("netkiln.engines.native.NativeEngine.__init__", refuse)
    assert check(chain(), engine="native", target="neon").passed is None
    chain().save(tmp_path / "net.onnx")
    outcome = cli("check", tmp_path / "net.onnx", "--target", "neon")
    assert (outcome.code, outcome.out) == (0, "NOT RUN: there is no emulator.\n")


def test_seeded_input_does_not_rule_out_overflow():
    report = netkiln.check(chain(), precision="fp16", engine="reference")
    assert report.passed is None and not report.real_images and "does not rule out overflow" in report.notes[0]


def test_memory_does_not_grow_with_the_images():
    shape = (1, 3, 96, 96)
    model, samples = network("a = Relu(x); b = Neg(a); y = Abs(b)", shape), arrays(40, shape=shape)

    def peak(count):
        tracemalloc.start()
        try:
            assert check(model, samples, limit=count).samples == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(40) < 1.3 * peak(5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp8"}, "not a precision"),
        ({"accumulate": "fp16"}, "Add `precision='fp16'`"),
        ({"accumulate": "fp16", "precision": "fp16", "engine": "native"}, "keeps its sums in FP32"),
        ({"repeat": 0}, "at least 1"),
        ({"reference": "other.onnx"}, "netkiln.load"),
        ({"against_dump": "a", "dump": "b"}, "runs no subject"),
        ({"precision": "int8", "samples": arrays(1)}, "needs real images"),
    ],
)
def test_requests_that_make_no_sense(options, message):
    with pytest.raises(UsageError, match=message):
        check(chain(), **options)


def test_models_that_cannot_be_compared():
    with pytest.raises(UsageError, match="same size"):
        netkiln.check(chain(), reference=netkiln.load(chain(), size=8), engine="reference")
    with pytest.raises(UsageError, match="in common"):
        check(chain(), reference=network("y = Flatten(x)"))


def test_nan_in_a_sample_is_not_the_networks_fault():
    with pytest.raises(DataError, match="array 0"):
        check(chain(), [arrays(1)[0] * np.nan])
