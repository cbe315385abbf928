"""Trained networks give the answers that other runtimes gave with them."""

import json

import numpy as np
import pytest
from faster_coco_eval import COCO, COCOeval_faster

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


def test_yolox_reaches_its_reference_from_flags_alone():
    engine = ReferenceEngine(yolox(**YOLOX_FLAGS))
    truth = COCO(json.loads(next(shared("data", "coco", "annotations").glob("instances*.json")).read_text()))
    categories, found = sorted(truth.getCatIds()), []
    for number in truth.getImgIds():
        for box in engine.predict(coco_photo(number), score=0.005, max_boxes=100).boxes:
            left, top, right, bottom = box.xyxy
            place = [left, top, right - left, bottom - top]
            found.append({"image_id": number, "category_id": categories[box.index], "bbox": place, "score": box.score})
    scorer = COCOeval_faster(truth, truth.loadRes(found), "bbox")
    scorer.run()
    assert list(scorer.stats[:2]) == pytest.approx([0.334, 0.508], abs=0.01)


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


def test_mobilenet_reaches_its_reference_with_a_crop_and_area_resizing():
    how = {"mean": [127.5], "std": [127.5], "resize": "crop", "crop_fraction": 0.875, "interpolation": "area"}
    path = shared("models", "onnx", "mobilenet-v1-0.25-128", "mobilenet_v1_0.25_128.onnx")
    engine = ReferenceEngine(netkiln.load(path, card=netkiln.Card(preprocessing=how)))
    # One photo for each even class, in the classes' order.
    photos = sorted(shared("data", "imagenet", "images").glob("*/*"))
    hits = np.array(
        [[item.index == 2 * rank for item in engine.predict(path).classes] for rank, path in enumerate(photos)]
    )
    assert (hits[:, 0].mean(), hits.any(axis=1).mean()) == pytest.approx((0.462, 0.706), abs=0.01)
