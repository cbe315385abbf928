"""Most budgets here are for a target that is never timed, so that no result depends on the machine's load."""

import json
import re

import numpy as np
import pytest

import netkiln
from netkiln import formats
from netkiln.errors import OutputError, UsageError
from netkiln.model.graph import constant_of, set_constant
from netkiln.passes.seed import SEEDED

from support import toys
from support.cell_detectors import cell_detector
from support.detectors import block_photos, small_detector
from support.lessons import assert_same_weights, at_step, mask_set, weights_of, wide_segmenter

pytestmark = pytest.mark.filterwarnings("ignore::netkiln.NetkilnWarning")
SHORT = {"target": "cortex-m4", "steps": 2, "batch": 4, "threads": 1}


@pytest.fixture
def masks(tmp_path):
    return mask_set(tmp_path / "data")


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def widths(result):
    return {width.layer: width.after for width in result.thinning.widths}


def operations(model):
    return sum(layer.flops for layer in netkiln.inspect(model).layers)


def test_the_channels_that_go_are_those_that_do_nothing(masks, run):
    model = wide_segmenter()
    reader, idle = next(node for node in model.graph if node.name == "third"), np.arange(96) % 4 != 1
    set_constant(reader.inputs[1], constant_of(reader.inputs[1]) * ~idle[:, None, None])
    result = netkiln.prune(model, masks, run, speedup=2, **SHORT)
    thinned, x = netkiln.load(run / "thinned.onnx"), np.random.default_rng(0).random((1, 3, 12, 16), np.float32)
    kept = widths(result)
    assert kept["second"] < 48 and kept["second"] % 4 == 0
    np.testing.assert_allclose(*(netkiln.compile(one, "reference")(x)[0] for one in (thinned, model)), atol=1e-4)
    assert 1.9 < operations(model) / operations(netkiln.load(result.best)) < 2.4
    assert result.thinning.widths[-1].left_alone == "they are outputs" and result.plan.teacher == "wide"


def test_a_resumed_run_keeps_its_channels_and_ends_as_an_unbroken_one(masks, tmp_path, monkeypatch):
    def stop():
        raise KeyboardInterrupt

    options = SHORT | {"speedup": 1.5, "steps": 4, "save_every": 1}
    netkiln.prune(wide_segmenter(), masks, tmp_path / "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        netkiln.prune(wide_segmenter(), masks, tmp_path / "broken", watch=at_step(2, stop), **options)
    monkeypatch.setattr("netkiln.pruning.run.rank", None)
    with pytest.raises(OutputError, match="holds a run already"):
        netkiln.prune(wide_segmenter(), masks, tmp_path / "broken", **options)
    with pytest.raises(UsageError, match=r"was pruned to `speedup=1\.5`"):
        netkiln.prune(wide_segmenter(), masks, tmp_path / "broken", resume=True, **options | {"speedup": 2})
    netkiln.prune(wide_segmenter(), masks, tmp_path / "broken", resume=True, **options)
    assert_same_weights(tmp_path / "whole", tmp_path / "broken")


def test_a_budget_out_of_reach_is_refused_with_one_that_works(masks, run):
    with pytest.raises(UsageError, match="cannot be pruned") as refusal:
        netkiln.prune(wide_segmenter(), masks, run, speedup=5000, **SHORT)
    assert not run.exists()
    offered = float(re.search(r"works is `speedup=([\d.]+)`", " ".join(refusal.value.details))[1])
    result = netkiln.prune(wide_segmenter(), masks, speedup=offered, dry_run=True, **SHORT)
    assert result.thinning.after.speedup >= offered > 20
    assert max(widths(result)[name] for name in ("first", "second", "third")) <= 16


@pytest.mark.parametrize(
    ("budget", "words"),
    [({}, "needs a budget"), ({"speedup": 1}, "not above 1"), ({"ram": 10**9}, "meets this budget as it is")],
)
def test_a_budget_that_asks_for_nothing_is_refused(budget, words, masks, run):
    with pytest.raises(UsageError, match=words):
        netkiln.prune(wide_segmenter(), masks, run, **budget, **SHORT)


def test_harmful_fine_tuning_does_not_replace_the_thinned_model(masks, tmp_path):
    trained = netkiln.train(wide_segmenter(), masks, tmp_path / "first", steps=20, threads=1).best
    result = netkiln.prune(trained, masks, tmp_path / "run", speedup=1.2, layers=(), optimizer={"rate": 3}, **SHORT)
    assert result.metrics["miou"] == pytest.approx(result.thinning.metrics_thinned["miou"])
    assert result.metrics["miou"] > result.history[-1].metrics["miou"]


def test_an_untrained_model_is_refused(masks, run):
    with pytest.raises(UsageError, match="not trained"):
        netkiln.prune("unet-8", masks, run, speedup=2, load_options={"size": 32})


def test_another_teacher_is_refused(masks, run):
    with pytest.raises(UsageError, match="the original model is the teacher"):
        netkiln.prune(wide_segmenter(), masks, run, speedup=2, teacher=wide_segmenter())


def test_photos_alone_serve_from_the_command_line(masks, run, tmp_path, cli):
    wide_segmenter().save(path := tmp_path / "wide.onnx")
    words = "prune", path, "--images", masks / "train", "--speedup", 2, "--target", "cortex-m4", "--steps", 2, "-o", run
    outcome = cli(*words)
    assert outcome.code == 0 and "by the compiler's estimate" in outcome.out, outcome.err
    assert all(title in (run / "report.html").read_text() for title in ("Widths", "Score against time"))
    thinning = json.loads(cli(*words, "--resume", "--json").out)["thinning"]
    assert thinning["metrics_before"]["pixel_accuracy"] == 1 and thinning["after"]["speedup"] >= 2


@pytest.mark.slow
@pytest.mark.parametrize("budget", [{"flash": 40_000}, {"ram": 9_000}], ids=["flash", "ram"])
def test_build_fits_the_result_into_the_budget_that_it_refuses_the_original(budget, masks, run, tmp_path):
    where = {"target": "portable", "precision": "int8", **budget}
    with pytest.raises(UsageError, match="does not fit"):
        netkiln.build(wide_segmenter(), tmp_path / "whole", masks / "train", **where)
    result = netkiln.prune(wide_segmenter(), masks, run, **SHORT | where)
    assert result.thinning.after.milliseconds > 0
    assert netkiln.build(netkiln.load(result.best), tmp_path / "thin", masks / "train", **where).verification.passed


@pytest.mark.slow
@pytest.mark.parametrize("family", ["darknet", "yolov8"])
def test_a_pruned_detector_trains_on(family, run, tmp_path):
    blocks, model = block_photos(tmp_path / "blocks", 4), cell_detector("yolov8", tuple(toys.PRIMARIES))
    if family == "darknet":
        model = netkiln.load(small_detector(tmp_path, classes=3), labels=tuple(toys.PRIMARIES), random_weights=True)
        del model.graph.metadata_props[SEEDED]
    pruned = netkiln.load(netkiln.prune(model, blocks, run, speedup=1.05, **SHORT).best)
    assert pruned.output_shapes == model.output_shapes and operations(pruned) < operations(model)
    # No box here is large, so that score is NaN.
    assert netkiln.prune(model, blocks, run, speedup=1.05, resume=True, **SHORT).steps == 2
    again = netkiln.load(netkiln.train(pruned, blocks, tmp_path / "again", steps=2, threads=1).best)
    assert any(not np.array_equal(array, weights_of(pruned)[name]) for name, array in weights_of(again).items())
    with pytest.raises(UsageError, match="Darknet"):
        formats.write(pruned, tmp_path / "pruned.cfg")
