import math

import numpy as np
import pytest

from netkiln.checking.tally import ErrorTally
from netkiln.tasks.samples import Sample


def errors(*pairs):
    tally = ErrorTally()
    for index, (actual, expected) in enumerate(pairs):
        tally.add(Sample(f"sample {index}", []), np.float32(actual), np.float32(expected))
    return tally.result(), tally


def five(result):
    return [result.max_error, result.mean_error, result.wrong_values, result.l2_error, result.sum_difference]


def test_the_five_figures_follow_ncsdk():
    result, _ = errors(([-50, 12, 20.5, 0], [-50, 10, 20, 0]))
    assert five(result) == pytest.approx([4, 1.25, 25, 100 * math.sqrt(4.25 / 4) / 50, 2.5])
    assert not result.ncsdk_passed


def test_a_figure_equal_to_its_limit_passes():
    assert errors(([100, 2, 0, 0], [100, 0, 0, 0]))[0].ncsdk_passed
    assert not errors(([100, 2.01, 0, 0], [100, 0, 0, 0]))[0].ncsdk_passed


def test_the_published_average():
    expected = np.zeros(16 * 16 * 256)
    expected[0] = 27224.69
    assert errors((expected + 111103.30 / expected.size, expected))[0].mean_error == pytest.approx(0.00622708, 1e-4)


def test_a_reference_of_zeros():
    assert five(errors(([0, 0], [0, 0]))[0]) == [0] * 5
    assert five(errors(([0, 1], [0, 0]))[0]) == [math.inf, math.inf, 50, math.inf, 1]


def test_nan_spoils_four_figures_and_is_not_a_wrong_value():
    result, tally = errors(([1, 2], [1, 2]), ([np.nan, 2], [1, 2]), ([1, 2], [1, 2]))
    assert np.isnan(five(result)).tolist() == [True, True, False, True, True]
    assert (result.wrong_values, result.ncsdk_passed) == (0, False)
    assert (tally.worst_image, tally.actual.non_finite, tally.actual.range) == ("sample 1", 1, (1, 2))


@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_noise_and_cosine_cover_all_samples_at_any_scale(size):
    random = np.random.default_rng(0)
    expected = random.normal(size=(3, 500)) * [[1], [5], [0.1]]
    actual = expected + random.normal(0, 0.5, expected.shape)
    result, tally = errors(*zip(actual * size, expected * size, strict=True))
    assert result.snr_db == pytest.approx(10 * np.log10((expected**2).sum() / ((actual - expected) ** 2).sum()), 1e-4)
    assert result.cosine == pytest.approx(np.vdot(actual, expected) / np.linalg.norm(actual) / np.linalg.norm(expected))
    assert result.relative_error == pytest.approx(np.abs(actual - expected).max() / np.abs(expected).max(), 1e-4)
    assert tally.worst_image == "sample 2"
