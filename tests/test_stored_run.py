"""Run folders of each version. They are never written again: every later netkiln must resume them."""

import csv
import json
import shutil

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import netkiln
from netkiln import Recipe
from netkiln.training.checkpoint import read_checkpoint

from support import ROOT
from support.detectors import block_photos
from support.lessons import logged_scalars, mask_set

STORED = ROOT / "tests" / "fixtures" / "v1" / "run"
CHECKPOINT = "checkpoint.safetensors"


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(STORED, tmp_path / "run")


@pytest.fixture
def resume(cli, run, tmp_path):
    data = mask_set(tmp_path / "data")
    return lambda *flags: cli("train", STORED / "last.onnx", "--data", data, "-o", run, "--resume", *flags)


def header_of(folder):
    with safe_open(folder / CHECKPOINT, "np") as file:
        return json.loads(file.metadata()["netkiln.checkpoint"])


def log_of(folder):
    return list(csv.DictReader((folder / "log.csv").read_text("utf-8").splitlines()))


def test_the_stored_checkpoint_opens_whole():
    checkpoint = read_checkpoint(STORED / CHECKPOINT)
    state, recipe = checkpoint.state, checkpoint.recipe
    assert (checkpoint.labels, state.step, state.images, state.best_step) == (("red", "green", "blue"), 12, 72, 10)
    assert (recipe.steps, recipe.average, recipe.optimizer.kind, recipe.optimizer.rate) == (40, 0.5, "adamw", 0.03)
    assert recipe == Recipe.read(STORED / "recipe.yaml")
    rows = log_of(STORED)
    assert [point.loss for point in state.history] == pytest.approx([float(row["loss"]) for row in rows], rel=1e-5)
    assert state.best.metrics["miou"] == pytest.approx(float(rows[9]["miou"]), rel=1e-5)
    assert state.best.confusion.matrix.sum() == 4 * 16 * 12
    assert [fault.file.name for fault in state.faults] == ["11.png"]


def test_weights_average_and_optimizer_all_reach_the_resumed_run(run, resume):
    """With no step left to take, the tensors are only copied, which is exact on any CPU."""
    assert resume("--steps", 12).code == 0
    before, after = read_checkpoint(STORED / CHECKPOINT).tensors, read_checkpoint(run / CHECKPOINT).tensors
    assert {name.partition("/")[0] for name in before} == {"weights", "average", "optimizer"}
    assert before.keys() == after.keys() and len(after) == len(load_file(STORED / CHECKPOINT)) - 1
    for name, tensor in before.items():
        np.testing.assert_array_equal(after[name], tensor)


def test_the_stored_run_resumes_to_its_end(run, resume, tmp_path):
    outcome = resume("--json")
    assert outcome.code == 0 and "Resuming after step 12" in outcome.err and "warning" not in outcome.err
    result, rows = json.loads(outcome.out), log_of(run)
    assert (result["state"], result["steps"]) == ("finished", 40)
    assert [row["loss"] for row in rows[:12]] == [row["loss"] for row in log_of(STORED)]
    assert [int(row["step"]) for row in rows] == list(range(1, 41))
    assert {step for tag, step in logged_scalars(run) if tag == "train/loss"} == set(range(1, 41))
    assert float(rows[12]["loss"]) < float(rows[0]["loss"]) / 2
    assert (
        netkiln.evaluate(netkiln.load(run / "best.onnx"), tmp_path / "data", engine="reference").metrics["miou"] > 0.9
    )
    assert "Finished" in (run / "report.html").read_text("utf-8")


def test_a_checkpoint_from_a_later_version_is_refused_by_name_and_left_alone(run, resume):
    later = {"netkiln.checkpoint": json.dumps(header_of(STORED) | {"version": 99, "state": "of another form"})}
    save_file(load_file(STORED / CHECKPOINT), run / CHECKPOINT, later)
    files = {path: path.read_bytes() for path in run.rglob("*.*")}
    outcome = resume()
    assert outcome.code == 2 and f"{CHECKPOINT} is a version 99 checkpoint" in outcome.err
    assert {path: path.read_bytes() for path in run.rglob("*.*")} == files


@pytest.mark.filterwarnings("ignore::netkiln.NetkilnWarning")
def test_a_version_2_run_with_a_teacher_and_a_record_of_pruning_resumes(tmp_path):
    run = shutil.copytree(STORED.parents[1] / "v2" / "run", tmp_path / "run")
    checkpoint, recipe = read_checkpoint(run / CHECKPOINT), Recipe.read(run / "recipe.yaml")
    assert (header_of(run)["version"], checkpoint.state.step, checkpoint.recipe) == (2, 3, recipe)
    assert (recipe.augment.calm, recipe.distill.weight) == (0.2, 1)
    data = block_photos(tmp_path / "data", 4)
    result = netkiln.prune(run / "original.onnx", data, run, speedup=4, target="cortex-m4", resume=True, threads=1)
    assert result.steps == 6 and result.thinning.after.speedup >= 4
