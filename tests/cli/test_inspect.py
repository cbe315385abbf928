import json

import numpy as np
import pytest

from netkiln.ops.builder import GraphBuilder
from netkiln.tasks.tail import append_decoding

from support.onnx_text import onnx_model, saved
from support.toys import fixed_detector, plain, save


@pytest.mark.slow
def test_the_table_has_layers_totals_and_findings(cli):
    outcome = cli("inspect", "unet-8-bn")
    assert outcome.code == 0
    row = next(line.split() for line in outcome.out.splitlines() if line.split()[:1] == ["conv2d_10"])
    assert row[1:5] == ["Conv", "1x64x16x16", f"{128 * 64 * 9 + 64:,}", "37.7"]
    assert "383.5 MFLOPs" in outcome.out
    assert "warning [seeded]" in outcome.out


def test_json_describes_a_broken_model(cli, tmp_path):
    net = GraphBuilder("broken")
    x = net.op("Conv", net.input("x", (1, 3, 4, 4)), np.full((2, 3, 1, 1), np.nan), np.ones(2), name="conv")
    net.finish([x]).save(tmp_path / "broken.onnx")
    outcome = cli("inspect", tmp_path / "broken.onnx", "--json")
    result = json.loads(outcome.out)
    assert (outcome.code, result["healthy"], result["parameters"], result["flops"]) == (0, False, 8, 2 * 6 * 16)
    assert [(finding["layer"], finding["kind"]) for finding in result["findings"]] == [("conv", "non-finite")]
    assert [(layer["name"], layer["shape"]) for layer in result["layers"]] == [("conv", [1, 2, 4, 4])]


def test_a_model_without_weights_can_be_inspected(cli, tmp_path):
    cfg = "[net]\nwidth=8\nheight=8\nchannels=3\n[convolutional]\nfilters=4\nsize=3\npad=1\nactivation=leaky\n"
    (tmp_path / "net.cfg").write_text(cfg)
    outcome = cli("inspect", tmp_path / "net.cfg")
    assert outcome.code == 0
    assert "error [missing]" in outcome.out
    assert "Parameters  112" in outcome.out


@pytest.mark.slow
def test_a_model_with_nms_in_its_graph_can_be_inspected_and_run(cli, tmp_path):
    append_decoding(fixed_detector([(0, 0.9, 0, 0, 8, 8)], ("cat",))).save(tmp_path / "decoded.onnx")
    layers = json.loads(cli("inspect", tmp_path / "decoded.onnx", "--json").out)["layers"]
    assert [layer["shape"] for layer in layers if layer["op"] == "NonMaxSuppression"] == [[None, 3]]
    outcome = cli("run", tmp_path / "decoded.onnx", save(tmp_path / "a.png", plain("red", 32, 32)))
    assert "cat 0.900 at 0, 0, 8, 8" in outcome.out
    assert "ONNX Runtime" not in outcome.err


def test_a_model_that_cannot_be_compiled_is_shown_with_exit_1(cli, tmp_path):
    proto = onnx_model((1, 8), "[first] r = Relu(x); a = Atan(r); y = Hardmax(a)")
    outcome = cli("inspect", saved(proto, tmp_path / "net.onnx"), "--html", tmp_path / "page.html")
    shown, refusal = outcome.out.split("It cannot be compiled")
    assert outcome.code == 1 and "first" in shown and "Atan" in refusal and "Hardmax" in refusal
    assert "It cannot be compiled" in (tmp_path / "page.html").read_text()
