"""Whole runs of anchor-free detectors."""

import subprocess
import sys

import numpy as np
import pytest

import netkiln
from netkiln.errors import UsageError
from netkiln.passes.dequantize import dequantized
from netkiln.tasks.samples import prepare_image
from netkiln.training.checkpoint import read_checkpoint

from support.cell_detectors import FAMILIES, cell_detector
from support.detectors import block_photos
from support.lessons import weights_of
from support.onnx_text import run_onnx

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::netkiln.NetkilnWarning")]
PLAIN = {"flip": 0, "zoom": (1, 1), "mosaic": 0, "hue": 0, "saturation": 1, "exposure": 1}


@pytest.fixture(scope="module")
def blocks(tmp_path_factory):
    return block_photos(tmp_path_factory.mktemp("blocks"))


def overfit(family, blocks, folder):
    model = cell_detector(family, ("cat", "dog"))
    settings = {"layers": (), "freeze": [], "optimizer": {"rate": 0.01}, "augment": PLAIN, "validate_every": 1000}
    return netkiln.train(model, blocks, folder, steps=200, batch=8, threads=1, **settings)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_learns_other_classes_as_onnx_runtime_scores_it(blocks, tmp_path, family):
    result = overfit(family, blocks, tmp_path)
    assert netkiln.evaluate(netkiln.load(result.best), blocks, engine="reference").metrics["ap50"] > 0.9


@pytest.mark.parametrize("family", FAMILIES)
def test_fine_tuning_wins_back_what_4_bit_weights_lose(blocks, tmp_path, family):
    best = netkiln.load(overfit(family, blocks, tmp_path / "float").best)
    small = netkiln.quantize(best, "int8", blocks / "images" / "train", weight_bits=4, verify=False)
    tuned = netkiln.load(
        netkiln.train(small, blocks, tmp_path / "tuned", steps=60, validate_every=30, augment=PLAIN, threads=1).best
    )
    before, after = (netkiln.evaluate(model, blocks, engine="reference").metrics["ap"] for model in (small, tuned))
    assert after > before + 0.05
    assert tuned.card.quantization.weight_bits == 4


@pytest.mark.parametrize("family", FAMILIES)
def test_an_int8_detector_with_other_classes_starts_from_its_dequantized_weights(blocks, tmp_path, family):
    photos = blocks / "images" / "train"
    model = cell_detector(family, ("red", "cat", "blue", "green"))
    small = netkiln.quantize(model, "int8", photos, verify=False)
    result = netkiln.train(small, blocks, tmp_path, steps=1, optimizer={"rate": 1e-9}, threads=1)
    assert any("trained in float" in notice for notice in result.plan.notices)
    assert netkiln.load(result.best).card.quantization is None
    image = prepare_image(photos / "0.png", model)[0]
    for actual, expected in zip(
        *(run_onnx(each.to_proto(), image) for each in (dequantized(small), model)), strict=True
    ):
        # Rows that all but tie may swap their places.
        assert np.median(np.abs(actual - expected)) < 0.02 * expected.std()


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


def test_there_are_no_anchors_to_fit(blocks):
    with pytest.raises(UsageError, match="has no anchors"):
        netkiln.train(cell_detector("yolox", ("cat",)), blocks, dry_run=True, fit_anchors=True)
