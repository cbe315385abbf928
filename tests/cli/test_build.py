import json

import numpy as np
import pytest

import netkiln
from netkiln import zoo
from netkiln.cli.options import parse_bytes
from netkiln.compiler.select import direct

from support import toys
from support.compiling import make_test
from support.onnx_text import onnx_model, saved, weights
from support.small_networks import mobile_model, photos, tiny

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::netkiln.errors.NetkilnWarning")]


def test_a_build_says_what_it_was_checked_against(cli, tmp_path):
    outcome = cli("build", saved(tiny(), tmp_path / "net.onnx"), "-o", tmp_path / "c", "--html", tmp_path / "page.html")
    assert outcome.code == 0
    assert outcome.out.startswith("PASSED: the C equals ONNX Runtime on the untouched file")
    assert "seeded photo-like" in outcome.out and "the pixel entry needs" in outcome.out
    assert "PASSED" in (tmp_path / "page.html").read_text()


def test_a_mismatch_is_exit_1(cli, tmp_path, monkeypatch):
    packed = direct._packed
    monkeypatch.setattr(direct, "_packed", lambda *arguments: packed(*arguments) * np.float32(1.001))
    outcome = cli("build", saved(tiny(), tmp_path / "net.onnx"), "-o", tmp_path / "c", "--json")
    report = json.loads(outcome.out)
    assert (outcome.code, report["passed"]) == (1, False)
    assert report["verification"]["error"] == pytest.approx(1e-3, rel=0.01)


def test_without_a_network_seeded_weights_stand_in_only_if_asked(cli, tmp_path, monkeypatch):
    create = zoo.create

    def offline(name, options, pretrained=True):
        if pretrained:
            raise zoo.OfflineError("the weights cannot be downloaded")
        return create("unet-8", options)

    monkeypatch.setattr(zoo, "create", offline)
    arguments = ("build", "resnet18", "--size", "16x16", "--target", "portable", "-o", tmp_path)
    assert cli(*arguments).code == 2 and not any(tmp_path.iterdir())
    outcome = cli(*arguments, "--random-weights")
    assert outcome.code == 0, outcome.err
    assert "(seeded weights)" in outcome.out


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_build_quantizes_and_compares_the_answers(precision, cli, tmp_path):
    mobile_model().save(tmp_path / "net.onnx")
    for index, pixels in enumerate(photos(20)[0]):
        toys.save(tmp_path / "photos" / f"{index}.png", pixels[0])
    arguments = ("build", tmp_path / "net.onnx", "--target", "portable", "--json", "-o", tmp_path / "c")
    single = json.loads(cli(*arguments).out)
    report = json.loads(cli(*arguments, "--precision", precision, "--images", tmp_path / "photos").out)
    assert report["passed"] and report["agreement"]["samples"] == 4
    assert report["weight_bytes"] < 0.7 * single["weight_bytes"] and report["arena_bytes"] < 0.7 * single["arena_bytes"]
    assert ("integers" in report["entries"]) == (report["verification"]["tolerance"] == 0) == (precision == "int8")
    make_test(tmp_path / "c", "CFLAGS=-O0")

    refused = cli(*arguments, "--precision", precision)
    assert refused.code == 2 and "needs calibration images" in refused.err


def test_layers_kept_in_float_are_checked_on_the_same_roundings(tmp_path):
    options = {"keep_float": ["depthwise"]}
    report = netkiln.build(mobile_model(), tmp_path, photos(20)[1], precision="int8", quantization=options)
    assert report.passed and report.verification.tolerance == 1e-4


def test_a_flash_budget_gives_up_transformed_weights_or_names_one_that_works(cli, tmp_path):
    proto = onnx_model((1, 32, 24, 24), "i = Relu(x); y = Conv<pads=[1,1,1,1]>(i, w)", w=weights(64, 32, 3, 3))
    arguments = ("build", saved(proto, tmp_path / "net.onnx"), "--target", "portable", "-o", tmp_path / "c", "--json")
    fastest = json.loads(cli(*arguments).out)
    assert fastest["weight_bytes"] > 1.5 * 64 * 32 * 9 * 4
    refused = cli(*arguments, "--flash", "10K")
    assert refused.code == 2
    smallest = int(refused.err.split("--flash ")[1].split(".")[0])
    report = json.loads(cli(*arguments, "--flash", smallest).out)
    assert (
        report["passed"] and report["weight_bytes"] + (report["code_bytes"] or 0) <= smallest < fastest["weight_bytes"]
    )


def test_sizes_are_read_as_linker_scripts_write_them():
    sizes = [parse_bytes("--ram", text) for text in ("49152", "48K", "48 KiB", "48kb", "1.5M", "49,152")]
    assert sizes == [49152, 49152, 49152, 49152, 1572864, 49152]
    with pytest.raises(netkiln.NetkilnError, match="--ram lots"):
        parse_bytes("--ram", "lots")


def test_a_decimal_comma_does_not_make_a_limit_ten_times_as_large():
    assert parse_bytes("--ram", "1,048,576") == parse_bytes("--ram", "1,024K") == 2**20
    with pytest.raises(netkiln.NetkilnError, match="--ram 1,5M"):
        parse_bytes("--ram", "1,5M")
