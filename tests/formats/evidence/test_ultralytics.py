import numpy as np
import pytest

from netkiln.engines.reference import ReferenceEngine
from netkiln.errors import UnsupportedError
from netkiln.formats.evidence.ultralytics import card_from_metadata
from netkiln.model import Preprocessing

from support.heads import fixed_model, photo

V5 = {"stride": "32", "names": "{0: 'cat', 1: \"dog's bowl\"}"}
V8 = {**V5, "author": "Ultralytics", "task": "detect", "args": "{'batch': 1, 'nms': False}", "end2end": "False"}


@pytest.mark.parametrize(
    ("metadata", "shape", "layout"),
    [
        (V8, (1, 6, 8400), "yolov8"),
        (V5, (1, 25200, 7), "yolov5"),
        ({**V5, "names": "['cat', \"dog's bowl\"]"}, (1, 25200, 7), "yolov5"),
    ],
)
def test_metadata_fills_a_detectors_card(metadata, shape, layout):
    card = card_from_metadata(metadata, [shape])
    assert (card.task, card.labels, card.decoding.layout) == ("detect", ("cat", "dog's bowl"), layout)
    assert card.preprocessing == Preprocessing(std=(255,), resize="letterbox", pad_value=114)


def test_classifiers_crop_and_only_yolov5_subtracts_a_mean():
    v8, v5 = (card_from_metadata(metadata, [(1, 2)]) for metadata in ({**V8, "task": "classify"}, V5))
    assert (v8.task, v8.preprocessing.resize, v8.preprocessing.mean) == ("classify", "crop", (0,))
    assert v5.preprocessing.mean == pytest.approx(np.array([0.485, 0.456, 0.406]) * 255)


POSE = {**V8, "task": "pose", "kpt_shape": "[4, 2]"}


@pytest.mark.parametrize(
    ("metadata", "shapes", "layout"),
    [
        ({**V8, "task": "segment"}, [(1, 38, 126), (1, 32, 16, 24)], "yolov8-seg"),
        ({**V8, "task": "segment"}, [(1, 16, 24, 32), (1, 38, 126)], "yolov8-seg"),
        ({**V8, "task": "segment", "end2end": "True"}, [(1, 100, 38), (1, 32, 16, 24)], "end-to-end-seg"),
        (POSE, [(1, 14, 126)], "yolov8-pose"),
        (POSE, [(1, 300, 14)], "end-to-end-pose"),
        ({**V8, "task": "obb"}, [(1, 7, 126)], "yolov8-obb"),
        ({**V8, "args": "{'nms': True}"}, [(1, 100, 6)], "end-to-end"),
        ({**V8, "names": "{0: 'cat'}"}, [(1, 100, 6)], "end-to-end"),
        (V8, [(1, 126, 6)], "yolov8"),
        (V5, [(1, 378, 39), (1, 32, 16, 24)], "yolov5-seg"),
    ],
)
def test_metadata_names_the_layout_of_every_task(metadata, shapes, layout):
    card = card_from_metadata(metadata, shapes)
    engine = ReferenceEngine(fixed_model([np.zeros(shape, np.float32) for shape in shapes], card))
    assert card.decoding.layout == layout
    assert engine.predict(photo(9, 9)).boxes == ()


@pytest.mark.parametrize("shape", [(1, 300, 6), (1, 300, 7)])
def test_rt_detr_stretches_and_gives_centres_in_fractions(shape):
    card = card_from_metadata({**V8, "head": "RTDETRDecoder", "names": "['a', 'b', 'c']"}, [shape])
    rows = np.zeros(shape, np.float32)
    rows[0, :2] = (0.5, 0.25, 0.2, 0.1, 0.9, 2) if shape[2] == 6 else (0.5, 0.25, 0.2, 0.1, 0, 0, 0.9)
    boxes = ReferenceEngine(fixed_model([rows], card)).predict(photo(100, 200)).boxes
    assert [(box.label, *np.round(box.xyxy)) for box in boxes] == [("c", 40, 40, 60, 60)] * 2


@pytest.mark.parametrize(
    ("metadata", "shapes", "reason"),
    [
        ({**V8, "task": "pose"}, [(1, 57, 126)], "not boxes of 2 classes"),
        (V8, [(1, 9, 126)], "not boxes of 2 classes"),
        ({**V8, "task": "unheard-of"}, [(1, 6, 126)], "unheard-of"),
    ],
)
def test_other_exports_are_not_decoded_even_when_asked(metadata, shapes, reason):
    card = card_from_metadata(metadata, shapes).replace(task="detect")
    engine = ReferenceEngine(fixed_model([np.ones(shape, np.float32) for shape in shapes], card))
    with pytest.raises(UnsupportedError, match=reason):
        engine.predict(photo(9, 9))


@pytest.mark.parametrize("metadata", [{}, {"names": V5["names"]}, {**V8, "names": "dict(a=1)"}, {**V8, "names": "{0:"}])
def test_other_metadata_gives_no_card(metadata):
    assert card_from_metadata(metadata, [(1, 6, 8400)]) is None
