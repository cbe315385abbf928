import numpy as np
import pytest

from netkiln.engines.reference import ReferenceEngine
from netkiln.errors import ModelError, UsageError
from netkiln.model import Card, Decoding, Head, Preprocessing

from support.heads import DETECTORS, as_rows, assert_same_boxes, expected_boxes, fixed_model, photo


@pytest.mark.parametrize("family", DETECTORS)
def test_boxes_follow_each_familys_formulas(family):
    detector = DETECTORS[family]
    boxes = ReferenceEngine(detector.model()).predict(photo(200, 90), score=0.35, iou=0.3, max_boxes=9999).boxes
    assert len(boxes) > 10
    assert_same_boxes(as_rows(boxes), expected_boxes(detector, (200, 90), 0.35, 0.3))


def test_the_cap_keeps_the_best_boxes_and_a_high_threshold_keeps_none():
    engine = ReferenceEngine(DETECTORS["yolo"].model())
    assert engine.predict(photo(50, 50), max_boxes=3).boxes == engine.predict(photo(50, 50)).boxes[:3]
    assert engine.predict(photo(50, 50), score=1).boxes == ()


@pytest.mark.parametrize(
    ("preprocessing", "size", "expected"),
    [
        # 96x47 at row 8, which Darknet maps back as 8.5.
        ({"resize": "letterbox"}, (192, 94), (80, 24, 120, 64)),
        ({"resize": "letterbox", "interpolation": "darknet"}, (192, 94), (80, 23, 120, 63)),
        ({"resize": "letterbox", "pad_anchor": "top-left"}, (192, 94), (80, 40, 120, 80)),
        # The central 192x128, from (104, 64).
        ({"resize": "crop", "crop_fraction": 0.5}, (400, 256), (184, 104, 224, 144)),
        ({"resize": "crop", "interpolation": "darknet"}, (400, 128), (184, 40, 224, 80)),
    ],
)
def test_boxes_come_back_in_the_photos_pixels(preprocessing, size, expected):
    decoding = Decoding(layout="yolov8", classes=1)
    card = Card(labels=("cat",), decoding=decoding, preprocessing=Preprocessing(**preprocessing))
    model = fixed_model([np.float32([50, 30, 20, 20, 0.9]).reshape(1, 5, 1)], card)
    (box,) = ReferenceEngine(model).predict(photo(*size)).boxes
    assert box.label == "cat"
    assert box.xyxy == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("decoding", "message"),
    [
        (Decoding(layout="yolox", classes=3), "are 1x126x12, but its Card needs 126x8"),
        (Decoding(layout="darknet", classes=7), "1 outputs, but its Card has 0 heads"),
        (Decoding(layout="darknet", classes=7, heads=(Head(kind="yolo"),)), "no anchors"),
        (
            Decoding(layout="darknet", classes=2, heads=(Head(kind="region", anchors=((1, 1),), parents=(1, -1)),)),
            "tree",
        ),
    ],
)
def test_a_card_that_contradicts_the_outputs_is_refused(decoding, message):
    model = fixed_model(DETECTORS["yolox"].outputs, Card(decoding=decoding, preprocessing=Preprocessing()))
    with pytest.raises(ModelError, match=message):
        ReferenceEngine(model).predict(photo(9, 9))


@pytest.mark.parametrize("limit", [{"score": 25}, {"iou": -0.1}, {"max_boxes": 0}, {"score": float("nan")}])
def test_limits_out_of_range_are_refused(limit):
    with pytest.raises(UsageError, match=next(iter(limit))):
        ReferenceEngine(DETECTORS["yolo"].model()).predict(photo(9, 9), **limit)
