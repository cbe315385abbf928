"""Whole runs of anchor-free detectors."""

import subprocess
import sys

import numpy as np
import pytest

import netkiln
from netkiln.errors import UsageError
from netkiln.training.checkpoint import read_checkpoint

from support.cell_detectors import FAMILIES, cell_detector
from support.detectors import block_photos
from support.lessons import weights_of
from support.onnx_text import operators
from support.qdq import quantized_by_onnxruntime

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::netkiln.NetkilnWarning")]
PLAIN = {"flip": 0, "zoom": (1, 1), "mosaic": 0, "hue": 0, "saturation": 1, "exposure": 1}


@pytest.fixture(scope="module")
def blocks(tmp_path_factory):
    return block_photos(tmp_path_factory.mktemp("blocks"))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_learns_other_classes_and_then_adapts_to_4_bit_weights(blocks, tmp_path, family):
    settings = {"batch": 8, "augment": PLAIN, "validate_every": 1000, "threads": 1}
    seeded = {"layers": (), "freeze": [], "optimizer": {"rate": 0.01}}
    result = netkiln.train(
        cell_detector(family, ("cat", "dog")), blocks, tmp_path / "a", steps=200, **settings | seeded
    )
    best = netkiln.load(result.best)
    assert netkiln.evaluate(best, blocks, engine="reference").metrics["ap50"] > 0.9

    small = netkiln.quantize(best, "int8", blocks / "images" / "train", weight_bits=4, verify=False)
    result = netkiln.train(small, blocks, tmp_path / "b", steps=60, optimizer={"rate": 1e-4}, **settings)
    tuned = netkiln.load(result.best)
    assert result.history[-1].loss < 0.95 * result.history[0].loss
    assert tuned.card.quantization.weight_bits == 4
    assert netkiln.evaluate(tuned, blocks, engine="reference").metrics["ap50"] > 0.9


@pytest.mark.parametrize("family", ["yolox", "yolov8"])
def test_another_tools_int8_detector_takes_other_classes_in_float(blocks, tmp_path, family):
    model = cell_detector(family, ("blue", "cat", "green", "red"))
    small = netkiln.load(quantized_by_onnxruntime(model, tmp_path))
    result = netkiln.train(small, blocks, tmp_path / "run", steps=1, threads=1)
    assert any("trained in float" in notice for notice in result.plan.notices)
    tuned = netkiln.load(result.best)
    assert "DequantizeLinear" not in operators(tuned)
    assert tuned.card.labels == ("red", "green", "blue")


def test_a_killed_run_with_mosaics_resumes_to_the_same_bits(cli, blocks, tmp_path):
    cell_detector("yolov8", ("cat",)).save(tmp_path / "net.onnx")
    (tmp_path / "recipe.yaml").write_text("augment: {calm: 0.3, mosaic: 0.5}\nvalidate_every: 5\n")
    command = "train", tmp_path / "net.onnx", "--data", blocks, "--recipe", tmp_path / "recipe.yaml"
    command += "--steps", 80, "--threads", 1, "-o"
    killed = [sys.executable, "-m", "netkiln", *map(str, command), tmp_path / "killed"]
    with subprocess.Popen(killed, stderr=subprocess.PIPE) as process:
        next(line for line in process.stderr if b"best so far" in line)
        process.kill()
    assert 0 < read_checkpoint(tmp_path / "killed" / "checkpoint.safetensors").state.step < 80
    assert cli(*command, tmp_path / "killed", "--resume").code == cli(*command, tmp_path / "whole").code == 0
    resumed, whole = (weights_of(netkiln.load(tmp_path / name / "last.onnx")) for name in ("killed", "whole"))
    np.testing.assert_equal(resumed, whole)


def test_weights_of_a_run_give_each_class_its_own_rows(blocks, tmp_path):
    donor = cell_detector("yolov8", ("blue", "red"))
    donor.save(tmp_path / "donor.onnx")
    still = {"steps": 1, "freeze": ["conv*", "tower*"], "optimizer": {"rate": 1e-9}, "threads": 1}
    model = cell_detector("yolov8", ("a", "b", "c"))
    result = netkiln.train(model, blocks, tmp_path / "run", weights=tmp_path / "donor.onnx", **still)
    before, after = weights_of(donor)["head.weight_1"], weights_of(netkiln.load(result.best))["head.weight_1"]
    np.testing.assert_allclose(after[[2, 0]], before, atol=1e-6)


def test_a_model_with_decoding_added_is_refused_by_name(cli, blocks, tmp_path):
    cell_detector("yolox", ("cat",)).save(tmp_path / "raw.onnx")
    assert cli("convert", tmp_path / "raw.onnx", "--decode", "-o", tmp_path / "decoded.onnx").code == 0
    outcome = cli("train", tmp_path / "decoded.onnx", "--data", blocks, "--dry-run")
    assert outcome.code == 2 and "runs, but cannot train" in outcome.err


def test_there_are_no_anchors_to_fit(blocks):
    with pytest.raises(UsageError, match="has no anchors"):
        netkiln.train(cell_detector("yolox", ("cat",)), blocks, dry_run=True, fit_anchors=True)
