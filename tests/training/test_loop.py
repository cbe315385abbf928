"""What a run learns, and what it leaves."""

import csv
import json
import time

import numpy as np
import pytest
import torch
from torch.nn import functional

import netkiln
from netkiln import Recipe
from netkiln.data.datasets import open_dataset
from netkiln.errors import DataError, UsageError
from netkiln.formats.training import TrainingSetup
from netkiln.model.recipe import Optimizer
from netkiln.training.results import Status

from support import assert_close
from support.lessons import class_set, classifier, logged_scalars, mask_set, segmenter, weights_of
from support.toys import save

PLAIN = Recipe(batch=4, order="listed", optimizer=Optimizer(kind="sgd", rate=0.1, decay=0.01))


def last(run):
    return weights_of(netkiln.load(run / "last.onnx"))


def tensors(data):
    read = [sample.read() for sample in open_dataset(data, "train").samples]
    images = torch.tensor(np.stack([photo for photo, _ in read])).permute(0, 3, 1, 2) / 255
    return images, torch.tensor(np.stack([truth.mask for _, truth in read])).long()


def test_the_steps_are_those_of_pytorch_written_by_hand(masks, run):
    model = segmenter()
    netkiln.train(model, masks, run, recipe=PLAIN, steps=5, optimizer={"clip": 0.5}, average=0.2)

    w = {name: torch.tensor(array, requires_grad="running" not in name) for name, array in weights_of(model).items()}
    kernels, others = [w["first.weight"], w["head.weight"]], [w["head.bias"], w["norm.weight"], w["norm.bias"]]
    optimizer = torch.optim.SGD([{"params": kernels, "weight_decay": 0.01}, {"params": others}], 0.1, 0.9)
    average, (images, labels) = {name: tensor.detach().clone() for name, tensor in w.items()}, tensors(masks)
    for step in range(5):
        batch = slice(step % 3 * 4, step % 3 * 4 + 4)
        x = functional.conv2d(images[batch], w["first.weight"], padding=1)
        x = functional.batch_norm(
            x, *(w[f"norm.{key}"] for key in ("running_mean", "running_var", "weight", "bias")), True
        )
        optimizer.zero_grad()
        functional.cross_entropy(
            functional.conv2d(x.relu(), w["head.weight"], w["head.bias"]), labels[batch]
        ).backward()
        torch.nn.utils.clip_grad_norm_(kernels + others, 0.5)
        optimizer.step()
        for name, tensor in w.items():
            average[name].lerp_(tensor.detach(), 1 - min(0.2, (1 + step) / (10 + step)))
    for name, array in last(run).items():
        assert_close(array, average[name].numpy())


def test_passes_add_up_to_the_whole_batch(masks, tmp_path):
    for passes in (1, 3):
        netkiln.train(segmenter(batch_norm=False), masks, tmp_path / str(passes), recipe=PLAIN, steps=3, passes=passes)
    for name, array in last(tmp_path / "1").items():
        assert_close(last(tmp_path / "3")[name], array)


@pytest.mark.slow
def test_the_command_learns_and_fills_the_run_folder(cli, masks, run, tmp_path):
    segmenter(5).save(tmp_path / "net.onnx")
    recipe = save(tmp_path / "mine.yaml", "epochs: 1\noptimizer: {rate: 0.5, decay: 0.5}")
    flags = "--recipe", recipe, "--steps", 40, "--rate", 0.03, "--json"
    outcome = cli("train", tmp_path / "net.onnx", "--data", masks, "-o", run, *flags)
    result = json.loads(outcome.out)
    assert outcome.code == 0 and result["metrics"]["miou"] > 0.9
    assert "had 5 classes" in outcome.err and "images/s" in outcome.err and "left" in outcome.err

    best = netkiln.load(run / "best.onnx")
    assert best.card.labels == ("red", "green", "blue") and not best.missing and not best.graph.metadata_props
    assert netkiln.evaluate(best, masks, engine="reference").metrics == pytest.approx(result["metrics"])
    kept = Recipe.read(run / "recipe.yaml")
    assert (kept.steps, kept.optimizer.rate, kept.optimizer.decay, kept.augment.flip) == (40, 0.03, 0.5, 0.5)
    rows = list(csv.DictReader((run / "log.csv").open()))
    assert [int(row["step"]) for row in rows] == list(range(1, 41))
    assert max(float(row["miou"] or 0) for row in rows) == pytest.approx(result["metrics"]["miou"], rel=1e-5)
    assert logged_scalars(run)["train/loss", 40] == pytest.approx(float(rows[-1]["loss"]), rel=1e-5)
    page = (run / "report.html").read_text("utf-8")
    assert all(words in page for words in ("Finished", "Loss by step", "IoU by class", "data:image/jpeg"))


@pytest.mark.slow
def test_a_classifier_learns_from_folders_without_splits(tmp_path, run):
    model = classifier(tail=lambda net, x: net.op("Softmax", x, name="p"))
    result = netkiln.train(model, class_set(tmp_path / "data"), run, steps=30, optimizer={"rate": 0.03})
    assert (result.plan.train_images, result.plan.validation_images, result.metrics["top1"]) == (27, 3, 1)
    assert "held out" in result.plan.notices[0]
    assert (
        netkiln.compile(netkiln.load(result.best), "reference").predict(tmp_path / "data/red/0.png").classes[0].label
        == "red"
    )


@pytest.mark.slow
def test_a_zoo_network_takes_the_datas_size_and_an_earlier_runs_weights(tmp_path, run, recwarn):
    data = mask_set(tmp_path / "data", 2, 1, (100, 64))
    assert netkiln.train("unet-1", data, run, steps=1).plan.size == (96, 64)
    again = netkiln.train("unet-1", data, tmp_path / "again", weights=run, steps=1, optimizer={"rate": 0})
    assert again.plan.notices[0].startswith("Loaded 23 layers") and not recwarn
    assert all((array == last(run)[name]).all() for name, array in last(tmp_path / "again").items())


def test_frozen_layers_keep_their_weights_and_statistics(masks, run):
    model = segmenter()
    netkiln.train(model, masks, run, steps=2, freeze=["fir*", "norm"], statistics_images=4)
    changed = {name for name, array in last(run).items() if (array != weights_of(model)[name]).any()}
    assert changed == {"head.weight", "head.bias"}
    with pytest.raises(UsageError, match=r"freeze=\['frist'\]` matches no layer"):
        netkiln.train(model, masks, dry_run=True, freeze=["frist"])


def test_statistics_can_be_measured_on_whole_photos(masks, run):
    netkiln.train(segmenter(), masks, run, steps=1, batch=12, statistics_images=12)
    w = last(run)
    features = functional.conv2d(tensors(masks)[0], torch.tensor(w["first.weight"]), padding=1)
    assert_close(w["norm.running_mean"], features.mean((0, 2, 3)).numpy())
    assert_close(w["norm.running_var"], features.var((0, 2, 3)).numpy())


def test_class_weights_fade_over_the_run(masks, tmp_path):
    def losses(name, **loss):
        still = PLAIN.changed({"steps": 2, "optimizer": {"rate": 0}, "loss": loss})
        return [point.loss for point in netkiln.train(segmenter(), masks, tmp_path / name, recipe=still).history]

    faded = losses("faded", class_weights=[0, 1, 9], fade=1)
    assert faded[1] == pytest.approx(losses("roots", class_weights=[0, 1, 3])[1])


def test_minutes_end_the_run_with_its_schedule(masks, run):
    result = netkiln.train(segmenter(), masks, run, minutes=0.02, watch=lambda event: time.sleep(0.02))
    rates = [point.rate for point in result.history]
    assert result.state == "finished" and result.seconds >= 0.6 and result.history[-1].metrics
    assert len(rates) < 3 or rates[-1] < max(rates)


def test_unscored_classes_count_neither_way(masks, run):
    result = netkiln.train(segmenter(), masks, run, steps=1, unscored=[2])
    counts = netkiln.evaluate(netkiln.load(result.best), masks, engine="reference").confusion.matrix[:2, :2]
    assert result.metrics["pixel_accuracy"] == pytest.approx(counts.trace() / counts.sum())


def test_a_formats_recipe_data_and_snapshots_are_used(masks, run, tmp_path, monkeypatch):
    taken = []
    recipe = PLAIN.replace(epochs=2, every_unit="epoch", snapshot_every=1, validate_every=1.5)
    setup = TrainingSetup(segmenter(), recipe, open_dataset(masks), lambda s: taken.append((s.kind, s.step)))
    monkeypatch.setattr("netkiln.formats.read_training", lambda request: setup)
    netkiln.train(save(tmp_path / "net.any", ""), out=run)
    expected = [("periodic", 3), ("last", 5), ("periodic", 6), ("last", 6), ("final", 6)]
    assert [snapshot for snapshot in taken if snapshot[0] != "best"] == expected and ("best", 5) in taken


def test_bf16_then_fp32_in_one_process(masks, tmp_path):
    losses = {}
    for precision in ("bf16", "fp32"):
        events = []
        netkiln.train(segmenter(), masks, tmp_path / precision, steps=1, precision=precision, watch=events.append)
        losses[precision] = next(event.loss for event in events if isinstance(event, Status))
    assert losses["bf16"] != losses["fp32"] and losses["bf16"] == pytest.approx(losses["fp32"], rel=0.02)


def test_data_of_another_task_is_refused(masks, run):
    with pytest.raises(DataError, match="classify"):
        netkiln.train(classifier(), masks, run)
    assert not run.exists()
