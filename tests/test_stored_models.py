"""Files that version 1 of the format stored. They are never written again: every later netkiln must open them."""

import json

import numpy as np
import onnx
import pytest

import netkiln
from netkiln.errors import ModelError

from support import ROOT, assert_close
from support.onnx_text import run_onnx, saved, weights

STORED = ROOT / "tests" / "fixtures" / "v1"
X = np.abs(weights(1, 3, 64, 64))


def stored_card(proto):
    return json.loads(next(entry.value for entry in proto.metadata_props if entry.key == "netkiln.card"))


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


# ONNX Runtime computes FP16 and INT8 files in float, so it rounds a little differently.
@pytest.mark.slow
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("fp16", 1e-2), ("int8", 3e-2)])
def test_a_stored_model_opens_whole_and_computes_what_onnx_runtime_does(precision, tolerance):
    proto, model = onnx.load(STORED / f"{precision}.onnx"), netkiln.load(STORED / f"{precision}.onnx")
    assert holds(json.loads(model.card.to_json()), {k: v for k, v in stored_card(proto).items() if k != "version"})
    assert (model.card.task, model.card.labels) == ("detect", ("red", "green"))
    assert [node.name for node in model.graph] == [node.name for node in proto.graph.node]
    for actual, expected in zip(netkiln.compile(model)(X), run_onnx(proto, X), strict=True):
        assert_close(actual, expected, tolerance)


def test_a_stored_model_still_has_its_source(cli, tmp_path):
    assert cli("convert", STORED / "fp32.onnx", "-o", tmp_path / "back.cfg").code == 0
    proto = onnx.load(STORED / "fp32.onnx")
    for actual, expected in zip(
        netkiln.compile(netkiln.load(tmp_path / "back.cfg"), "reference")(X), run_onnx(proto, X), strict=True
    ):
        assert_close(actual, expected)


def test_a_model_from_a_later_version_is_refused_by_name(tmp_path):
    proto = onnx.load(STORED / "fp32.onnx")
    onnx.helper.set_model_props(proto, {"netkiln.card": json.dumps(stored_card(proto) | {"version": 99, "new": 1})})
    with pytest.raises(ModelError, match=r"later\.onnx has a version 99 Card"):
        netkiln.load(saved(proto, tmp_path / "later.onnx"))
