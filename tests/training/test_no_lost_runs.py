"""Bad files, values that are not finite, too little memory, and runs that are stopped or killed."""

import json
import os
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch

import netkiln
from netkiln import NetkilnWarning, Recipe
from netkiln.errors import DataError, ModelError, OutputError, TrainingError, UsageError
from netkiln.model.recipe import Optimizer
from netkiln.training.checkpoint import read_checkpoint
from netkiln.training.labelling.objective import Segmentation

from support import assert_close
from support.lessons import assert_same_weights, at_step, root_of_negative, segmenter, weights_of
from support.toys import plain, save

ONE_BY_ONE = Recipe(batch=1, order="listed", optimizer=Optimizer(kind="sgd", rate=0.1))


def test_a_bad_file_stops_the_run_before_it_starts_or_is_skipped(masks, run):
    save(masks / "train/3.png", b"\x89PNG broken")
    save(masks / "valannot/1.png", np.full((12, 16), 9, np.uint8))
    with pytest.raises(DataError, match=r"(?s)train.3\.png.*valannot.1\.png.*skip_bad=True"):
        netkiln.train(segmenter(), masks, run, steps=1)
    assert not run.exists()
    result = netkiln.train(segmenter(), masks, run, epochs=1, skip_bad=True)
    assert (result.plan.train_images, result.plan.validation_images, len(result.skipped)) == (11, 3, 2)
    assert "3.png" in (run / "skipped.txt").read_text("utf-8")


@pytest.mark.parametrize("file", ["train/2.png", "trainannot/2.png", "val/2.png"])
def test_a_file_that_breaks_mid_run_is_named_and_the_run_goes_on_once_it_is_mended(masks, run, tmp_path, file):
    options, content = {"steps": 12, "batch": 4}, (masks / file).read_bytes()
    with pytest.raises(DataError, match=r"(?s)2\.png: is empty.*resume=True"):
        netkiln.train(segmenter(), masks, run, watch=at_step(4, lambda: save(masks / file, b"")), **options)
    assert read_checkpoint(run / "checkpoint.safetensors").state.step >= 4
    save(masks / file, content)
    netkiln.train(segmenter(), masks, run, resume=True, **options)
    netkiln.train(segmenter(), masks, tmp_path / "unbroken", **options)
    assert_same_weights(run, tmp_path / "unbroken")


def test_skip_bad_also_passes_over_a_file_that_vanishes(masks, run):
    with pytest.warns(NetkilnWarning, match=r"5\.png"):
        result = netkiln.train(
            segmenter(), masks, run, steps=9, skip_bad=True, watch=at_step(1, (masks / "train/5.png").unlink)
        )
    assert result.state == "finished" and [fault.file.name for fault in result.skipped] == ["5.png"]


def test_an_error_in_a_loader_thread_names_its_image(masks, run, monkeypatch):
    monkeypatch.setattr(Segmentation, "example", lambda self, draw, size: draw.read() and 1 / 0)
    with pytest.raises(DataError, match=r"0\.png cannot be made into an example: ZeroDivisionError"):
        netkiln.train(segmenter(), masks, run, recipe=ONE_BY_ONE)


def test_a_step_that_is_not_finite_changes_nothing(masks, run, tmp_path):
    save(masks / "train/1.png", plain(255))
    with pytest.warns(NetkilnWarning, match=r"step 2 is skipped.*1\.png"):
        result = netkiln.train(root_of_negative(), masks, run, recipe=ONE_BY_ONE, steps=2)
    netkiln.train(root_of_negative(), masks, tmp_path / "one", recipe=ONE_BY_ONE, steps=1)
    assert result.skipped_steps == 1
    assert_same_weights(run, tmp_path / "one")


@pytest.mark.filterwarnings("ignore:step")
def test_when_it_recurs_the_layer_and_images_are_named_and_the_checkpoint_is_sound(masks, run):
    save(masks / "train/1.png", plain(255))
    with pytest.raises(TrainingError, match=r"(?s)steps 2, 14, 26.*finite is root \(Sqrt\).*train.1\.png"):
        netkiln.train(root_of_negative(), masks, run, recipe=ONE_BY_ONE, steps=100)
    checkpoint = read_checkpoint(run / "checkpoint.safetensors")
    assert checkpoint.state.step == 24 and all(tensor.isfinite().all() for tensor in checkpoint.tensors.values())


@pytest.mark.filterwarnings("ignore:step")
def test_a_gradient_that_is_not_finite_is_traced(masks, run):
    model = segmenter(tail=lambda net, x: net.op("Sqrt", net.op("Mul", x, 0.0, name="zero"), name="root"))
    with pytest.raises(TrainingError, match=r"gradient is not finite is head"):
        netkiln.train(model, masks, run, steps=9)


@pytest.mark.filterwarnings("ignore:step")
@pytest.mark.parametrize("steps", [1, 50])
def test_a_run_that_diverges_can_be_resumed_at_a_lower_rate(masks, run, steps):
    with pytest.raises(TrainingError, match=r"`optimizer=\{'rate': "):
        netkiln.train(segmenter(), masks, run, recipe=ONE_BY_ONE, steps=steps, optimizer={"rate": 1e36})
    assert not (run / "best.onnx").exists()
    result = netkiln.train(segmenter(), masks, run, resume=True, optimizer={"rate": 0.01})
    assert result.steps == steps and "optimizer" in result.plan.notices[-1]


def test_a_run_whose_every_step_is_skipped_is_an_error(masks, run):
    save(masks / "train/0.png", plain(255))
    with pytest.raises(TrainingError, match=r"(?s)not finite in steps 1,.*root \(Sqrt\)"):
        netkiln.train(root_of_negative(), masks, run, recipe=ONE_BY_ONE, steps=1)


@pytest.mark.slow
def test_a_batch_that_does_not_fit_is_split(cli, masks, run, tmp_path):
    segmenter().save(tmp_path / "net.onnx")
    command = "train", tmp_path / "net.onnx", "--data", masks, "--batch", 8, "--steps", 1
    sizes = {
        row["batch"]: row["bytes"]
        for row in json.loads(cli(*command, "--dry-run", "--json").out)["plan"]["memory"]["by_batch"]
    }
    limit = "--memory", (sizes[2] + 1) / 1e9
    assert "largest batch that fits in one pass is 2" in cli(*command, *limit, "--dry-run", "-o", run).out
    assert not run.exists()
    assert "batch norm sees only 2" in cli(*command, *limit, "-o", run).err
    assert Recipe.read(run / "recipe.yaml").passes == 4
    assert "for one image" in cli(*command, "--memory", 0.001, "-o", tmp_path / "other").err


def test_memory_that_runs_out_all_the_same_splits_the_batch(masks, run, tmp_path, monkeypatch):
    netkiln.train(segmenter(), masks, tmp_path / "split", steps=2, batch=4, passes=2)
    loss = Segmentation.loss

    def limited(self, outputs, targets, size):
        if len(outputs[0]) > 2:
            raise torch.OutOfMemoryError
        return loss(self, outputs, targets, size)

    monkeypatch.setattr(Segmentation, "loss", limited)
    with pytest.warns(NetkilnWarning, match="2 passes"):
        netkiln.train(segmenter(), masks, run, steps=2, batch=4)
    assert_same_weights(run, tmp_path / "split")


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "adagrad", "rmsprop"])
def test_ctrl_c_saves_and_resuming_ends_as_an_unbroken_run(masks, run, tmp_path, optimizer):
    model, options = segmenter(dropout=0.3), {"steps": 6, "average": 0.5, "optimizer": {"kind": optimizer}}
    with pytest.raises(KeyboardInterrupt):
        netkiln.train(model, masks, run, watch=at_step(3, lambda: signal.raise_signal(signal.SIGINT)), **options)
    assert read_checkpoint(run / "checkpoint.safetensors").state.step == 3
    resumed = netkiln.train(model, masks, run, resume=True)
    unbroken = netkiln.train(model, masks, tmp_path / "unbroken", **options)
    assert_same_weights(run, tmp_path / "unbroken")
    assert [(p.step, p.loss, p.metrics) for p in resumed.history] == [
        (p.step, p.loss, p.metrics) for p in unbroken.history
    ]


@pytest.mark.parametrize("name", ["SIGTERM", "SIGBREAK"])
def test_a_request_to_stop_saves_the_run(masks, run, monkeypatch, name):
    # Only Windows has SIGBREAK. Elsewhere, a signal that does nothing by itself stands in.
    number = getattr(signal, name, None) or signal.SIGWINCH
    monkeypatch.setattr(signal, name, number, raising=False)
    with pytest.raises(KeyboardInterrupt):
        netkiln.train(segmenter(), masks, run, steps=9, watch=at_step(3, lambda: signal.raise_signal(number)))
    assert read_checkpoint(run / "checkpoint.safetensors").state.step == 3


@pytest.mark.slow
def test_after_kill_9_resuming_ends_as_an_unbroken_run(cli, masks, run, tmp_path):
    segmenter(dropout=0.3).save(tmp_path / "net.onnx")
    command = "train", tmp_path / "net.onnx", "--data", masks, "--steps", 100, "--threads", 1, "-o"
    with subprocess.Popen(
        [sys.executable, "-m", "netkiln", *map(str, command), run], stderr=subprocess.PIPE
    ) as process:
        next(line for line in process.stderr if b"Mean IoU" in line)
        process.kill()
    assert 0 < read_checkpoint(run / "checkpoint.safetensors").state.step < 100
    assert "Resuming after step" in cli(*command, run, "--resume").err
    assert cli(*command, tmp_path / "unbroken").code == 0
    assert_same_weights(run, tmp_path / "unbroken")


def test_a_folder_is_never_wiped_or_shared(masks, run, tmp_path):
    notes = save(run / "notes.txt", "mine")

    def second_run():
        with pytest.raises(OutputError, match="still going"):
            netkiln.train(segmenter(), masks, run, resume=True)

    first = netkiln.train(segmenter(), masks, run, steps=1, watch=at_step(1, second_run))
    best = first.best.read_bytes()
    with pytest.raises(OutputError, match="`resume=True`"):
        netkiln.train(segmenter(), masks, run, steps=1)
    with pytest.raises(UsageError, match="another network"):
        netkiln.train(segmenter(batch_norm=False), masks, run, resume=True)
    assert netkiln.train(segmenter(), masks, run, resume=True).metrics == first.metrics
    assert (first.best.read_bytes(), notes.read_text()) == (best, "mine")
    assert netkiln.train(segmenter(), masks, run, resume=True, steps=3).steps == 3
    with pytest.raises(OutputError, match=r"log\.csv"):
        netkiln.train(segmenter(), masks, save(tmp_path / "other/log.csv", "mine").parent, resume=True)


def test_a_checkpoint_that_is_damaged_is_named(masks, run):
    netkiln.train(segmenter(), masks, run, steps=1)
    path = run / "checkpoint.safetensors"
    with pytest.raises(ModelError, match=r"(?s)checkpoint\.safetensors is damaged.*last\.onnx"):
        read_checkpoint(save(path, path.read_bytes()[:-9]))


@pytest.mark.slow
def test_two_processes_on_loopback_train_as_one(cli, masks, run, tmp_path):
    segmenter(batch_norm=False).save(tmp_path / "net.onnx")
    recipe = save(tmp_path / "recipe.yaml", ONE_BY_ONE.replace(batch=5, steps=6, passes=2).to_yaml())
    command = "train", tmp_path / "net.onnx", "--data", masks, "--recipe", recipe, "--json", "-o"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    finished = subprocess.run(
        [sys.executable, *torchrun, "-m", "netkiln", *map(str, command), run],
        env=os.environ | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert finished.returncode == 0, finished.stderr
    assert json.loads(finished.stdout)["plan"]["processes"] == 2
    assert cli(*command, tmp_path / "one").code == 0
    together = weights_of(netkiln.load(run / "last.onnx"))
    for name, array in weights_of(netkiln.load(tmp_path / "one/last.onnx")).items():
        assert_close(together[name], array)
