"""Trained networks on real photos, and files from NNCF."""

import sys

import numpy as np
import pytest

import netkiln
from netkiln.compress.int8 import summarise
from netkiln.data.listing import find_images
from netkiln.passes.integer import to_integer
from netkiln.tasks.samples import open_samples

from support import shared
from support.onnx_text import operators, run_onnx
from support.qdq import inputs, network

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::netkiln.NetkilnWarning")]


def test_mobilenet_keeps_its_answers_in_the_compiled_c():
    """The peers agree with FP32 on 0.78 of these photos at best."""
    path = shared("models/onnx/mobilenet-v1-0.25-128/mobilenet_v1_0.25_128.onnx")
    model = netkiln.load(path, mean=(127.5,), std=(127.5,), channels="rgb", resize="crop")
    photos = find_images(shared("data/imagenet/images"))
    small = netkiln.quantize(model, "int8", photos[::5], verify=False)
    assert summarise(small).float_layers == ()
    native, floats = netkiln.compile(small), netkiln.compile(model, "reference")
    arrays = [sample.inputs[0] for sample in open_samples(photos[1::5] + photos[3::5], model)]
    assert np.mean([native(x)[0].argmax() == floats(x)[0].argmax() for x in arrays]) >= 0.85
    np.testing.assert_array_equal(native(arrays[0])[0], netkiln.compile(small, "reference")(arrays[0])[0])


def test_a_detector_keeps_its_boxes():
    model = netkiln.load(shared("models/darknet/yolo-fastest-1.1/yolo-fastest-1.1.cfg"))
    photos = find_images(shared("data/coco/images"))
    small = netkiln.quantize(model, "int8", photos[-24:], verify=False)
    # In FP32 too, four cells find the skier within 0.003 of one score, so rounding decides which NMS keeps.
    skier = shared("data/coco/images/val2017/000000000785.jpg")
    best = netkiln.compile(small, "reference").predict(skier, iou=1).boxes[:4]
    assert all(box.label == "person" and box.score > 0.95 for box in best)
    assert min(np.abs(np.subtract(box.xyxy, (303, 33, 483, 382))).max() for box in best) < 12  # OpenCV's, in FP32


@pytest.mark.parametrize("name", ["residual", "classifier", "gated"])
def test_files_from_nncf_give_onnxruntimes_answers(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)  # NNCF then sends none.
    nncf = pytest.importorskip("nncf")
    samples = nncf.Dataset([{"x": array} for array in inputs(8)])
    proto = nncf.quantize(netkiln.load(network(name)).to_proto(), samples, subset_size=8)
    model, (x,) = netkiln.load(proto), inputs(1, seed=3)
    assert "IntegerConv" in operators(to_integer(model))
    expected = run_onnx(proto, x)[0]
    for engine in ("reference", "native"):
        np.testing.assert_allclose(netkiln.compile(model, engine)(x)[0], expected, atol=np.ptp(expected) / 50)
