import math
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import netkiln
from netkiln.auditing.audit import audit_dataset
from netkiln.formats import ReadOptions
from netkiln.formats.bonnet import read_training
from netkiln.formats.training import TrainingRequest
from netkiln.progress import no_progress
from netkiln.training.labelling.losses import class_loss, class_weights
from netkiln.training.schedule import Time, rate_factor

from support import shared
from support.bonnet import DATA, TRAIN, write_files, write_images
from support.onnx_text import weights


@pytest.fixture
def folder(tmp_path):
    write_images(tmp_path / "dataset")
    return tmp_path


def setup_of(net, **request):
    return read_training(TrainingRequest(net, ReadOptions(), **request))


def test_train_yaml_becomes_the_recipe(folder):
    recipe = setup_of(write_files(folder)).recipe
    adam = recipe.optimizer
    assert (adam.kind, adam.rate, adam.momentum, adam.momentum2, adam.epsilon) == ("adam", 0.01, 0.8, 0.99, 1e-7)
    assert (recipe.batch, recipe.passes, recipe.unscored, recipe.loss.ignore) == (4, 2, (2,), (2,))
    assert [rate_factor(recipe.schedule, *[Time(0, 0, epoch, 0)] * 2) for epoch in (9.9, 10, 25)] == [1, 0.5, 0.25]
    assert (recipe.augment.flip, recipe.order) == (0.5, "shuffled")


def test_a_timed_run_says_that_it_takes_another_rate_and_keeps_the_loss(folder):
    net = write_files(folder)
    own, timed = setup_of(net), setup_of(net, timed=True)
    assert (timed.recipe.optimizer.rate, timed.recipe.batch, timed.recipe.schedule.policy) == (0.002, 8, "poly")
    assert (timed.recipe.loss, timed.recipe.augment) == (own.recipe.loss, own.recipe.augment)
    assert not own.notices
    assert "0.002" in timed.notices[0]


def test_without_the_buffer_nothing_is_shuffled_or_augmented(folder):
    recipe = setup_of(write_files(folder, data=DATA + "buff: False\n")).recipe
    assert (recipe.augment.flip, recipe.augment.blur, recipe.order) == (0, 0, "listed")


@pytest.mark.parametrize("kind", ["log", "median_freq", "none"])
def test_class_weights_follow_bonnets_formulas(folder, kind):
    setup = setup_of(write_files(folder, train=TRAIN.replace("log", kind)))
    share = 15 / 32  # Of each class; the void rows are the rest.
    expected = {"log": 1 / math.log(share + 1.02), "median_freq": share / (share + 0.001), "none": 1}[kind]
    np.testing.assert_allclose(
        class_weights(setup.recipe.loss, audit_dataset(setup.data, 1, no_progress)), [expected] * 2 + [0], 1e-6
    )


def test_the_log_weights_are_those_of_a_users_report(tmp_path):
    """Road and motorcycle, at their shares of a million pixels."""
    label = np.repeat(np.uint8([0, 10, 255]), [326_341, 873, 672_786]).reshape(1000, 1000)
    for part in ("img", "lbl"):
        (tmp_path / "dataset" / "train" / part).mkdir(parents=True)
        Image.fromarray(label).save(tmp_path / "dataset" / "train" / part / "a.png")
    setup = setup_of(write_files(tmp_path))
    found = class_weights(setup.recipe.loss, audit_dataset(setup.data, 1, no_progress))
    np.testing.assert_allclose(found, [3.36258, 48.4074, 0], rtol=1.3e-4)


def test_the_loss_is_two_sided_and_counts_void_pixels_in_its_mean(folder):
    loss, logits, w = setup_of(write_files(folder)).recipe.loss, 3 * weights(1, 3, 1, 4), np.float32([2, 5, 0])
    labels, expected = [0, 1, 2, 1], 0.0
    for true, scores in zip(labels, np.exp(logits[0, :, 0].T), strict=True):
        for index, p in enumerate(scores / scores.sum() if w[true] else ()):
            expected -= w[index] * ((1 - p) ** 2 * math.log(p) if index == true else p**2 * math.log(1 - p)) / 4
    actual = class_loss(torch.from_numpy(logits), torch.tensor([[labels]]), torch.from_numpy(w), loss)
    assert float(actual) == pytest.approx(expected, rel=1e-5)


def test_data_in_another_layout_has_no_void_class(folder):
    for part, name in {"img": "images", "lbl": "masks"}.items():
        shutil.copytree(folder / "dataset" / "train" / part, folder / "other" / name)
    (folder / "other" / "classes.txt").write_text("\n".join("abcdefghijk"))
    setup = setup_of(write_files(folder), data=folder / "other")
    assert (setup.recipe.unscored, setup.recipe.loss.ignore) == ((), ())
    assert setup.model.output_shapes == {"head/logits": (1, 11, 16, 32)}


def test_dummy_test_labels_are_no_fault(folder):
    write_files(folder)
    audit = netkiln.audit(folder / "data.yaml")
    assert [(finding.fatal, "2 dummy" in finding.problem) for finding in audit.findings] == [(False, True)]


@pytest.mark.slow
def test_a_small_network_learns_and_leaves_the_data_set_alone(folder):
    before = sorted((folder / "dataset").rglob("*"))
    result = netkiln.train(write_files(folder), out=folder / "run", steps=40, threads=1, precision="fp32")
    assert result.metrics["miou"] > 0.8
    assert netkiln.load(result.best).card.labels == ("road", "car", "crap")
    assert sorted((folder / "dataset").rglob("*")) == before


@pytest.mark.slow
def test_the_cityscapes_files_train_unchanged(tmp_path):
    data = write_images(tmp_path / "dataset", greys=range(0, 190, 10), count=20)
    net = shared("formats", "bonnet", "cityscapes", "net_bonnet.yaml")
    result = netkiln.train(net, data, tmp_path / "run", steps=3, threads=1, load_options={"size": (32, 16)})
    plan = result.plan
    assert (result.steps, plan.batch, plan.passes, len(plan.labels), plan.train_images) == (3, 20, 4, 20, 20)
    assert netkiln.inspect(netkiln.load(result.best)).parameters == 1_871_287
    assert result.history[-1].loss < result.history[0].loss
