"""What the user has changed since the checkpoint applies and is named, or is refused. Nothing is passed over."""

import numpy as np
import onnx_ir as ir
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import netkiln
from netkiln import Recipe
from netkiln.errors import ModelError, UsageError

from support.detectors import block_photos, small_detector
from support.lessons import segmenter
from support.toys import save

STEPS = "policy=steps steps=6 scales=.5"


def rates(result, start):
    return [point.rate for point in result.history[start:]]


@pytest.fixture
def train_cfg(tmp_path, run):
    data = block_photos(tmp_path / "blocks", count=2)
    return lambda net, **options: netkiln.train(small_detector(tmp_path, net, classes=3), data, run, **options)


def test_edits_of_a_cfg_apply_and_earlier_flags_stay_where_it_is_unchanged(train_cfg):
    train_cfg("batch=2 subdivisions=2 max_batches=1", optimizer={"rate": 0.002})
    result = train_cfg("batch=4 subdivisions=2 max_batches=2", resume=True)
    assert (result.plan.batch, result.plan.passes, rates(result, 1)) == (4, 2, [0.002])
    assert "has gained these lines since then: batch=4, max_batches=2." in " ".join(result.plan.notices)
    result = train_cfg("batch=4 subdivisions=2 max_batches=3 learning_rate=0.0005", resume=True)
    assert rates(result, 2) == [0.0005] and "optimizer.rate from 0.002 to 0.0005" in result.plan.notices[-1]


def test_an_edited_schedule_is_not_stretched_as_the_old_one_was(train_cfg):
    assert rates(train_cfg(f"batch=2 max_batches=12 {STEPS}", steps=2), 0) == [0.001, 0.0005]
    assert rates(train_cfg(f"batch=2 max_batches=7 {STEPS}", resume=True), 2) == [0.001] * 4 + [0.0005]


def test_a_checkpoint_with_no_record_of_the_cfg_follows_the_command(train_cfg, run):
    train_cfg("batch=2 max_batches=1")
    with safe_open(path := run / "checkpoint.safetensors", "np") as file:
        header = file.metadata()["netkiln.checkpoint"]
    save_file(load_file(path), path, {"netkiln.checkpoint": header.replace('"inputs":', '"other":')})
    assert rates(train_cfg("batch=2 max_batches=2 learning_rate=0.0005", resume=True), 1) == [0.0005]


def test_a_line_that_is_taken_out_of_a_recipe_file_no_longer_holds(masks, run, tmp_path):
    file = save(tmp_path / "recipe.yaml", "steps: 1\nbatch: 3\noptimizer: {rate: 0.5, decay: 0.1}")
    netkiln.train(segmenter(), masks, run, recipe=file)
    assert netkiln.train(segmenter(), masks, run, resume=True, steps=2).plan.batch == 3
    save(file, "steps: 3\noptimizer: {decay: 0.2}")
    netkiln.train(segmenter(), masks, run, recipe=file, resume=True)
    recipe = Recipe.read(run / "recipe.yaml")
    # The docs' defaults for a segmenter.
    assert (recipe.steps, recipe.batch, recipe.optimizer.rate, recipe.optimizer.decay) == (3, 6, 0.002, 0.2)


def test_another_recipe_object_applies(masks, run):
    netkiln.train(segmenter(), masks, run, recipe=Recipe(steps=1, batch=2))
    assert netkiln.train(segmenter(), masks, run, recipe=Recipe(steps=2, batch=3), resume=True).plan.batch == 3


def test_another_preprocessing_or_other_weights_are_refused(masks, run):
    options = {"load_options": {"channels": "bgr"}, "steps": 1}
    netkiln.train(segmenter(), masks, run, **options)
    with pytest.raises(UsageError, match=r"another preprocessing.*channels from bgr to rgb"):
        netkiln.train(segmenter(), masks, run, resume=True, steps=2)
    with pytest.raises(UsageError, match=r"did not start from best\.onnx"):
        netkiln.train(segmenter(), masks, run, resume=True, weights=run, **options)


@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (np.inf, "infinity")])
@pytest.mark.parametrize("as_weights", [False, True])
def test_starting_weights_that_are_not_finite_are_named(masks, run, tmp_path, value, word, as_weights):
    model, path = segmenter(), tmp_path / "bad.onnx"
    mean = model.graph.node("norm").inputs[3]
    mean.const_value = ir.Tensor(np.float32([0] * 7 + [value]), name=mean.name)
    model.save(path)
    with pytest.raises(ModelError, match=rf"bad\.onnx has {word} in layer norm: 1 of the 8 values"):
        netkiln.train(segmenter() if as_weights else path, masks, run, weights=path if as_weights else None, steps=1)
    assert not run.exists()


def test_a_cfg_cannot_hold_a_mean_of_the_users_own_so_the_run_keeps_only_onnx_files(train_cfg, run):
    with pytest.warns(netkiln.NetkilnWarning, match="cannot hold this model's preprocessing"):
        train_cfg("batch=2 max_batches=1", load_options={"mean": 100})
    assert netkiln.load(run / "best.onnx").card.preprocessing.mean == (100,) and not list(run.glob("*.weights"))
