"""Files that each version of the formats stored. They are never written again: every later netkiln must open them."""

import json

import numpy as np
import onnx
import pytest

import netkiln
from netkiln.compiler import Goal, lower_model, make_plan
from netkiln.compiler.convolution import Convolution
from netkiln.compiler.select import candidates
from netkiln.compiler.targets import find_target
from netkiln.compiler.tuning import with_tuning
from netkiln.errors import ModelError, UsageError
from netkiln.model.anchored import YoloHead, trained_heads

from support import ROOT, assert_close
from support.detectors import block_photos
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


def test_a_version_2_card_opens_whole():
    path = STORED.with_name("v2") / "fp32.onnx"
    card = netkiln.load(path).card
    assert holds(json.loads(card.to_json()), {k: v for k, v in stored_card(onnx.load(path)).items() if k != "version"})
    assert (card.preprocessing.white_level, card.decoding.max_boxes) == (4095, 10)
    assert (card.origins["preprocessing.resize"], card.origins["decoding.score"]) == ("flags", "card")


def test_a_stored_tflite_model_keeps_its_rounding_and_one_without_that_record_keeps_ours():
    """Two signed inputs, each times 1 / 8. TFLite Micro halves 3 to 2, and quarters that to 1."""
    proto, x = onnx.load(STORED.with_name("v2") / "tflite-micro.onnx"), np.float32([[3, -4]])
    assert netkiln.compile(netkiln.load(proto), "reference")(x)[0].tolist() == [[8, -8]]
    assert "int8" in make_plan(netkiln.load(proto), find_target("portable")).entries
    for node in proto.graph.node:
        del node.metadata_props[:]
    assert netkiln.compile(netkiln.load(proto), "reference")(x)[0].tolist() == [[0, 0]]


def test_a_stored_tflite_model_takes_the_other_dialect_and_one_without_that_record_refuses():
    model, x = netkiln.load(STORED.with_name("v2") / "tflite-micro.onnx"), np.float32([[3, -4]])
    assert netkiln.compile(netkiln.load(model, dialect="tflite"), "reference")(x)[0].tolist() == [[0, -8]]
    assert netkiln.compile(model, "reference")(x)[0].tolist() == [[8, -8]]
    for node in model.graph:
        node.metadata_props.clear()
    with pytest.raises(UsageError, match="has netkiln's own rounding"):
        netkiln.load(model, dialect="tflite-micro")


def test_a_stored_tuning_file_still_names_a_kernel_for_each_convolution():
    target = find_target("portable")
    choices = with_tuning(Goal(), STORED / "tuning.json", target).choices
    work = lower_model(netkiln.load(STORED / "fp32.onnx")).work
    convolutions = {item.task.signature: item.task for item in work if isinstance(item.task, Convolution)}
    assert choices and choices.keys() <= convolutions.keys()
    for signature, name in choices.items():
        assert name in [candidate.name for candidate in candidates(convolutions[signature], target)]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::netkiln.NetkilnWarning")
def test_a_stored_detector_trains_on_other_classes(tmp_path):
    data = block_photos(tmp_path / "data", 4)
    result = netkiln.train(STORED / "fp32.onnx", data, tmp_path / "run", steps=1, threads=1)
    assert netkiln.load(result.best).card.decoding.classes == 3


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_a_stored_detector_has_the_heads_of_its_cfg(precision):
    assert trained_heads(netkiln.load(STORED / f"{precision}.onnx")) == [YoloHead(((14, 14), (30, 30)), (0, 1))]
