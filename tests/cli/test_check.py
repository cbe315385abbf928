import json
import shlex

import numpy as np
import pytest

from support.checking import chain, network
from support.rescaled import with_constant
from support.toys import noise, save

FLAGS = ("--mean", "128", "--std", "128", "--engine", "reference")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed in range(3):
        save(tmp_path / "my photos" / f"{seed}.png", noise(seed, 10, 12))
    chain().save("sound.onnx")
    chain(100, 400, 1e-3).save("large.onnx")
    return tmp_path


def test_the_verdict_leads_and_its_command_cures(cli, folder):
    failed = cli("check", "large.onnx", "--precision", "fp16", "--images", "my photos", *FLAGS)
    verdict, image, _, command, *_ = failed.out.splitlines()
    assert failed.code == 1 and verdict.startswith("FAILED: overflow in layer second") and ".png" in image
    assert cli(*shlex.split(command)[1:]).code == 0
    cured = cli("check", "large-fp16.onnx", "--against", "large.onnx", "--images", "my photos", *FLAGS)
    assert cured.code == 0 and cured.out.startswith("PASSED")


def test_a_model_that_passes_outside_ncsdks_limits_ends_with_its_verdict(cli, folder):
    for seed in range(3, 60):
        save(folder / "my photos" / f"{seed}.png", noise(seed, 10, 12))
    outcome = cli("check", "sound.onnx", "--precision", "int8", "--images", "my photos", *FLAGS)
    assert outcome.code == 0 and " fail" in outcome.out
    assert "PASSED" in outcome.out.rpartition(" fail")[2]


def test_json_names_the_first_failure(cli, folder):
    with_constant(chain(), "last", 1, lambda array: array * 2).save("changed.onnx")
    outcome = cli("check", "changed.onnx", "--against", "sound.onnx", "--json", *FLAGS)
    result = json.loads(outcome.out)
    assert outcome.code == 1 and result["passed"] is False and len(result["layers"]) == 7
    assert (result["first_failure"]["name"], result["first_failure"]["cause"]) == ("last", "mismatch")
    assert result["layers"][-1]["own"]["max_error"] == pytest.approx(100)


def test_json_stays_json_when_values_are_not_finite(cli, folder):
    out = cli("check", "large.onnx", "--precision", "fp16", "--json", *FLAGS).out
    assert json.loads(out, parse_constant=pytest.fail)["layers"][-1]["accumulated"]["snr_db"] is None


def test_a_dump_is_written_and_read_back(cli, folder):
    written = cli("check", "sound.onnx", "--images", "my photos", "--dump", "layers", "--repeat", 2, "--ncsdk", *FLAGS)
    assert "2 runs of each sample give the same bits" in written.out and written.out.count("second/Relu") == 2
    read = cli("check", "sound.onnx", "--against-dump", "layers")
    assert read.code == 0 and "on 3 images" in read.out


def test_a_missing_reference_is_bad_input(cli, folder):
    outcome = cli("check", "sound.onnx", "--against", "absent.onnx")
    assert outcome.code == 2 and "absent.onnx" in outcome.err


def test_an_inner_layer_is_not_judged_as_a_mask(cli, folder):
    # Its two channels are equal in FP16, so which is larger changes at nearly every pixel.
    twins = np.array([1, 1.0001]).reshape(2, 1, 1, 1) * np.ones((2, 3, 1, 1))
    model = network("e = Abs(x); [inner] a = Conv(e, w); [last] y = Conv(a, v)", w=twins, v=np.ones((3, 2, 1, 1)))
    model.save("twins.onnx")
    line = "twins.onnx", "--outputs", "inner", "--precision", "fp16", "--images", "my photos", *FLAGS[:4]
    outcome = cli("check", *line, "--engine", "reference")
    assert outcome.code == 0 and "worst output" in outcome.out
    assert cli("quantize", *line, "-o", "half.onnx").code == 0
    assert cli("check", *line, "--engine", "reference", "--task", "segment").code == 1


def test_the_repair_does_not_warn_of_the_weight_that_it_mends(cli, folder):
    chain(1e-3, 1e6, 1e-3).save("heavy.onnx")
    outcome = cli("quantize", "heavy.onnx", "--precision", "fp16", "--images", "my photos", *FLAGS[:4], "-o", "a.onnx")
    assert outcome.code == 0 and "65,504" not in outcome.err
