import numpy as np
import pytest

import netkiln
from netkiln.checking.agreement import AgreementTally, measure_agreement
from netkiln.engines.reference import ReferenceEngine
from netkiln.model import Card
from netkiln.passes.seed import SEEDED
from netkiln.tasks.samples import Sample, seeded_samples

from support.checking import arrays, network
from support.onnx_text import weights
from support.toys import fixed_detector


def agreement(model, pairs, precision="fp16"):
    tally = AgreementTally(model, model, precision)
    for index, (actual, expected) in enumerate(pairs):
        tally.add(Sample(f"sample {index}", [np.array(index)]), [np.float32(actual)], [np.float32(expected)])
    return tally.result()


def identity(shape, task):
    return network("y = Identity(x)", shape).with_card(Card(task=task))


def test_top1_allows_the_misses_that_chance_explains():
    model, same, other = identity((1, 3), "classify"), ([[0, 2, 1]],) * 2, ([[2.001, 2, 1]], [[1.999, 2, 1]])
    # With 1% of misses, 100 images have more than 4 in 0.3% of runs, and more than 3 in 1.8%.
    assert agreement(model, [same] * 96 + [other] * 4).passed
    result = agreement(model, [same] * 95 + [other] * 5)
    assert (result.measure, result.value, result.passed) == ("top1", 0.95, False)
    assert result.worst[0].name == "sample 95"
    assert [answer.classes[0].index for answer in result.worst[0].answers] == [0, 1]


def test_a_mask_that_knows_only_the_background_fails():
    wanted = np.zeros((1, 3, 10, 10))
    wanted[0, 0], wanted[0, 1, 0, :3] = 1, 2
    pairs = [(wanted.clip(0, 1) * [[[1]], [[0]], [[0]]], wanted)] * 2
    result = agreement(identity(wanted.shape, "segment"), pairs, "int8")
    assert result.measure == "pixels" and result.value == pytest.approx(0.97) and result.passed is False


@pytest.mark.parametrize(
    ("second", "share"),
    [
        ((1, 0.245, 20, 20, 30, 30), 1),
        ((1, 0.1, 20, 20, 30, 30), 2 / 3),
        ((0, 0.26, 20, 20, 30, 30), 0.5),
        ((1, 0.26, 12, 20, 22, 30), 0.5),
    ],
)
def test_boxes_match_by_class_and_place_and_may_slip_under_the_cut(second, share):
    first, labels = (0, 0.9, 2, 2, 12, 12), ("cat", "dog")
    engines = [ReferenceEngine(fixed_detector([first, box], labels)) for box in (second, (1, 0.26, 20, 20, 30, 30))]
    result = measure_agreement(*engines, seeded_samples(engines[0].model, 1), "fp16")
    assert result.measure == "boxes" and result.value == pytest.approx(share)


def test_nan_agrees_with_nothing():
    result = agreement(identity((1, 3), "classify"), [([[np.nan, 2, 1]], [[0, 2, 1]])])
    assert (result.value, result.passed, result.worst[0].answers[0]) == (0, False, None)


def test_without_a_task_it_is_the_signal_to_noise_ratio():
    wanted = np.ones((2, 3, 4))
    result = agreement(identity(wanted.shape, None), [(wanted * 1.1, wanted)])
    assert result.measure == "snr_db" and result.value == pytest.approx(20) and not result.passed


def noisy_scores(noise, count, lead=8):
    """Logits with unit spread, whose first class is so far ahead that it stays the answer."""
    random = np.random.default_rng(0)
    wanted = random.standard_normal((count, 1, 1000)) + lead * np.eye(1, 1000)
    return list(zip(wanted + noise * random.standard_normal(wanted.shape), wanted, strict=True))


@pytest.mark.parametrize(("noise", "count", "passed"), [(0.1, 4, True), (0.5, 4, False), (0.1, 1, None), (2, 1, False)])
def test_scores_decide_where_the_few_answers_are_the_same(noise, count, passed):
    result = agreement(identity((1, 1000), "classify"), noisy_scores(noise, count, lead=12), "int8")
    assert (result.value, result.passed) == (1, passed)
    assert result.scores_db == pytest.approx(10 * np.log10(1.144 / noise**2), abs=0.5)


def test_near_the_limit_it_asks_for_as_many_images_as_settle_it():
    model = identity((1, 1000), "classify")
    few = agreement(model, noisy_scores(0.22, 4), "int8")
    assert few.passed is None and 8 <= few.samples_needed <= 30
    assert agreement(model, noisy_scores(0.22, few.samples_needed + 2), "int8").passed


def test_copies_of_one_image_are_one_image():
    model = identity((1, 1000), "classify")
    tally, ((actual, expected),) = AgreementTally(model, model, "int8"), noisy_scores(0.01, 1)
    for _ in range(50):
        tally.add(Sample("copy", [np.zeros(3)]), [actual], [expected])
    assert tally.result().passed is None


def test_probabilities_stored_in_8_bits_pass():
    powers = np.exp(2 * np.random.default_rng(0).standard_normal((4, 1, 1000)))
    wanted = powers / powers.sum(axis=-1, keepdims=True)
    model = network("y = Softmax(x)", (1, 1000)).with_card(Card(task="classify"))
    assert agreement(model, zip(np.rint(wanted * 255) / 255, wanted, strict=True), "int8").passed


def test_boxes_whose_scores_have_halved_fail_although_they_match():
    engines = [ReferenceEngine(fixed_detector([(0, score, 2, 2, 12, 12)], ("cat",))) for score in (0.4, 0.9)]
    result = measure_agreement(*engines, seeded_samples(engines[0].model, 4), "int8")
    assert (result.value, result.passed) == (1, False)
    assert result.scores_db == pytest.approx(20 * np.log10(0.9 / 0.5))


@pytest.mark.parametrize(
    ("body", "pixels"),
    [
        ("b, c = Split<axis=1>(x, sizes); s = Sigmoid(c); y = Concat<axis=1>(b, s)", 640),
        ("b, c = Split<axis=1>(x, sizes); s = Sigmoid(c); y = Concat<axis=1>(b, s)", 1),
        ("y = Identity(x)", 640),
    ],
)
def test_lost_scores_do_not_hide_behind_boxes(body, pixels):
    model, random = network(body, (1, 7, 500), sizes=np.array([4, 3])), np.random.default_rng(0)
    wanted = random.random((4, 1, 7, 500)) * np.array([pixels] * 4 + [1e-3, 1e-3, 1e-6])[:, None]
    wanted[:, 0, 4, :3] = 0.9
    # A class that the images lack may round to zero.
    sound, blind = (wanted * (np.arange(7) < kept)[:, None] for kept in (6, 4))
    assert agreement(model, zip(sound, wanted, strict=True), "int8").passed
    result = agreement(model, zip(blind, wanted, strict=True), "int8")
    assert (result.passed, result.part) == (False, "y[:, 4:7, :]")


def depth_network(seed):
    body = "a = Conv<pads=[1,1,1,1]>(x, w); r = Relu(a); y = Conv(r, v, far)"
    return network(body, w=weights(8, 3, 3, 3, seed=seed), v=weights(1, 8, 1, 1, seed=seed) / 3, far=[20.0])


@pytest.mark.filterwarnings("ignore:.*looks untrained")
def test_a_depth_network_passes_against_its_original_and_no_other():
    small = netkiln.quantize(depth_network(0), "int8", arrays(20))
    verdicts = [
        netkiln.check(small, arrays(4, seed=1), reference=depth_network(seed), engine="reference").passed
        for seed in (0, 1)
    ]
    assert verdicts == [True, False]


def test_a_vector_that_no_longer_depends_on_the_image_fails():
    usual = np.array([[320.0, 240, 100, 60]])
    wanted = usual + np.random.default_rng(0).normal(0, 5, (4, 1, 4))
    model = identity((1, 4), None)
    assert agreement(model, [(usual, corners) for corners in wanted], "int8").passed is False
    assert agreement(model, [(corners + 0.2, corners) for corners in wanted], "int8").passed


def test_a_seeded_network_is_judged_by_its_scores_alone():
    model, flipped = identity((1, 3), "classify"), [([[2.001, 2, 1]], [[1.999, 2, 1]])] * 10
    assert agreement(model, flipped).passed is False
    model.graph.metadata_props[SEEDED] = "0"
    assert agreement(model, flipped).passed
