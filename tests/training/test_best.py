"""Which weights become a detector's best.onnx."""

import pytest

import netkiln
from netkiln.errors import UsageError
from netkiln.training import scoring

from support.detectors import block_photos, small_detector

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::netkiln.NetkilnWarning")]


@pytest.fixture
def detector(tmp_path, monkeypatch):
    """A cfg and its data. From each scoring to the next, AP50 falls by 0.01 and AP rises by 0.1."""
    score, scorings = scoring.score, iter(range(100))

    def tighter(*arguments):
        (scores, faults), number = score(*arguments), next(scorings)
        scores.metrics.update(ap50=0.9 - 0.01 * number, ap=0.5 + 0.1 * number)
        return scores, faults

    monkeypatch.setattr(scoring, "score", tighter)
    return small_detector(tmp_path, "batch=2", classes=3), block_photos(tmp_path / "blocks", count=2)


def test_ap_picks_the_best_and_ap50_is_shown_beside_it(cli, detector, run):
    cfg, data = detector
    outcome = cli("train", cfg, "--data", data, "-o", run, "--steps", 2, "--threads", 1)
    assert "AP 0.600  AP50 0.890  (best so far)" in outcome.err and "from step 2" in outcome.out
    page = (run / "report.html").read_text("utf-8")
    assert all(words in page for words in ("Finished: AP 0.600, AP50 0.890", "AP by step", "AP50 by step"))


@pytest.mark.parametrize(("flags", "seed"), [((), 7), (("--seed", 0), 0)])
def test_the_seed_flag_overrides_a_recipes_even_with_zero(cli, detector, run, tmp_path, flags, seed):
    (cfg, data), recipe = detector, tmp_path / "seven.yaml"
    recipe.write_text("seed: 7\nsteps: 1\n")
    assert cli("train", cfg, "--data", data, "-o", run, "--recipe", recipe, "--threads", 1, *flags).code == 0
    assert netkiln.Recipe.read(run / "recipe.yaml").seed == seed


def test_a_recipes_metric_picks_instead_and_stays(detector, run):
    result = netkiln.train(*detector, run, steps=2, metric="ap50", threads=1)
    assert (result.best_step, result.metrics["ap50"]) == (1, 0.9)
    with pytest.raises(UsageError, match="another metric"):
        netkiln.train(*detector, run, metric="ap", resume=True)


@pytest.mark.parametrize(("metric", "best_step"), [(None, 2), ("ap50", None)])
def test_a_run_that_named_no_metric_resumes_by_ap_or_by_the_one_that_is_named_now(detector, run, metric, best_step):
    netkiln.train(*detector, run, steps=1, threads=1)
    result = netkiln.train(*detector, run, steps=2, metric=metric, resume=True, threads=1)
    # The kept weights score otherwise than before, so their step is not known.
    assert (result.steps, result.plan.metric, result.best_step) == (2, metric or "ap", best_step)
