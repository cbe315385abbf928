"""Trained networks give the answers that other runtimes gave with them."""

import numpy as np
import pytest

import netkiln
from netkiln.data.images import read_image
from netkiln.engines.reference import ReferenceEngine
from netkiln.tasks.tail import append_decoding

from support import shared
from support.heads import as_rows, assert_same_boxes

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::netkiln.errors.NetkilnWarning")]

YOLOX_FLAGS = {"task": "detect", "channels": "bgr", "mean": 0, "std": 1, "resize": "letterbox"}
YOLOX_CARD = """
preprocessing: {channels: bgr, resize: letterbox, pad_value: 114, pad_anchor: top-left}
decoding: {layout: yolox, classes: 80}
"""


def coco_photo(number):
    return shared("data", "coco", "images", "val2017", f"{number:012}.jpg")


def yolox(**options):
    return netkiln.load(shared("models", "onnx", "yolox-nano", "yolox_nano.onnx"), **options)


def test_yolox_gives_the_same_boxes_from_flags_from_a_card_and_decoded_in_a_saved_graph(tmp_path):
    (tmp_path / "card.yaml").write_text(YOLOX_CARD)
    append_decoding(yolox(**YOLOX_FLAGS)).save(tmp_path / "decoded.onnx")
    expected = as_rows(ReferenceEngine(yolox(**YOLOX_FLAGS)).predict(coco_photo(785)).boxes)
    assert list(expected[:, 0]) == [0, 30]  # a person on skis
    for model in (yolox(card=tmp_path / "card.yaml"), netkiln.load(tmp_path / "decoded.onnx")):
        assert_same_boxes(as_rows(ReferenceEngine(model).predict(coco_photo(785)).boxes), expected)


def test_a_sigmoid_map_finds_the_person_in_a_portrait():
    model = netkiln.load(shared("models", "onnx", "prismanet-portrait", "prisma_nchw.onnx"), std=255)
    mask = ReferenceEngine(model).predict(coco_photo(8532)).mask == 1
    truth = read_image(shared("data", "coco", "person_masks", "val2017", "000000008532.png"))[..., 0] > 0
    assert np.sum(mask & truth) / np.sum(mask | truth) == pytest.approx(0.934, abs=0.005)
