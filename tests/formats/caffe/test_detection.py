"""PriorBox and DetectionOutput, against OpenCV."""

import cv2
import numpy as np
import pytest

import netkiln
from netkiln.engines.reference import ReferenceEngine
from netkiln.errors import UnsupportedError
from netkiln.formats import caffe

from support import shared
from support.caffe import conv, data, layer, save
from support.heads import as_rows, assert_same_boxes, photo
from support.onnx_text import weights

PHOTO = photo(48, 32)
VARIANCES = "variance: 0.1 variance: 0.15 variance: 0.2 variance: 0.25"
PLAIN = "code_type: CENTER_SIZE background_label_id: 0"


def ssd(folder, priors=VARIANCES, output=PLAIN):
    """Four priors for each cell, and three classes."""
    text, blobs = data(1, 3, 32, 48), {}
    for name, fields in (("loc", 4), ("conf", 3)):
        text += conv(name, "data", 4 * fields, "kernel_size: 8 stride: 8 bias_term: false")
        text += layer("Permute", f"{name}_last", name, "permute_param { order: 0 order: 2 order: 3 order: 1 }")
        text += layer("Flatten", f"{name}_flat", f"{name}_last", "flatten_param { axis: 1 }")
        blobs[name] = [weights(4 * fields, 3, 8, 8) / 4]
    sizes = "min_size: 10 max_size: 20 aspect_ratio: 2 flip: true"
    text += layer("PriorBox", "priors", "loc data", f"prior_box_param {{ {sizes} {priors} }}")
    text += layer("Sigmoid", "scores", "conf_flat")
    limits = "num_classes: 3 nms_param { nms_threshold: 0.3 top_k: 25 } keep_top_k: 24 confidence_threshold: 0.3"
    shares = "" if "share_location" in output else "share_location: true"
    settings = f"detection_output_param {{ {limits} {shares} {output} }}"
    return save(folder, text + layer("DetectionOutput", "found", "loc_flat scores priors", settings), blobs)


def opencv_rows(path, pixels):
    network = cv2.dnn.readNetFromCaffe(str(path), str(path.with_suffix(".caffemodel")))
    network.setInput(cv2.dnn.blobFromImage(pixels, 1 / 255))
    rows = network.forward()[0, 0, :, 1:]
    return rows[rows[:, 1] > 0] * (1, 1, *pixels.shape[1::-1] * 2)


@pytest.mark.parametrize(
    ("priors", "output"),
    [
        (f"{VARIANCES} clip: false", PLAIN),
        ("variance: 0.1 clip: true step: 7 offset: 0.25", "code_type: CORNER background_label_id: 2"),
        (f"{VARIANCES} clip: false", "code_type: CENTER_SIZE background_label_id: 3"),
    ],
)
def test_an_ssd_finds_opencvs_boxes(tmp_path, priors, output):
    path = ssd(tmp_path, priors, output)
    boxes = ReferenceEngine(netkiln.load(path, preprocess="unit")).predict(PHOTO).boxes
    assert len(boxes) > 10
    assert_same_boxes(as_rows(boxes), opencv_rows(path, PHOTO))


def test_an_ssd_is_written_back_whole(tmp_path):
    path = ssd(tmp_path, f"{VARIANCES} clip: false")
    caffe.write(netkiln.load(path, preprocess="unit"), tmp_path / "copy.prototxt")
    np.testing.assert_array_equal(opencv_rows(tmp_path / "copy.prototxt", PHOTO), opencv_rows(path, PHOTO))
    boxes = ReferenceEngine(netkiln.load(tmp_path / "copy.prototxt")).predict(PHOTO).boxes
    assert_same_boxes(as_rows(boxes), opencv_rows(path, PHOTO))


def test_what_the_card_cannot_do_is_refused_with_the_raw_heads(tmp_path):
    path = ssd(tmp_path, output="share_location: false")
    with pytest.raises(UnsupportedError, match=r"(?s)a box for each class.*'loc_flat', 'scores'"):
        netkiln.load(path)
    assert netkiln.load(path, outputs=["loc_flat", "scores"]).card.decoding is None


@pytest.mark.slow
def test_wechats_ssd_finds_a_qr_code_where_opencv_does():
    path, grey = shared("models", "caffe", "wechat-qr-ssd", "detect.prototxt"), np.full((384, 384), 128, np.uint8)
    code = cv2.QRCodeEncoder.create().encode("netkiln")
    grey[100:250, 120:270] = cv2.resize(code, (150, 150), interpolation=cv2.INTER_NEAREST)
    boxes = ReferenceEngine(netkiln.load(path, preprocess="unit")).predict(np.dstack([grey] * 3)).boxes
    assert boxes[0].score > 0.99
    assert_same_boxes(as_rows(boxes), opencv_rows(path, grey))
