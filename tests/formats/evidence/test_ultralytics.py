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


@pytest.mark.parametrize(
    ("metadata", "shapes", "reason"),
    [
        ({**V8, "task": "segment"}, [(1, 38, 126), (1, 32, 16, 24)], "instance-mask"),
        ({**V8, "task": "pose"}, [(1, 57, 126)], "pose"),
        ({**V8, "task": "obb"}, [(1, 7, 126)], "rotated-box"),
        ({**V8, "args": "{'nms': True}"}, [(1, 300, 6)], "end-to-end"),
        ({**V8, "end2end": "True"}, [(1, 300, 6)], "end-to-end"),
        ({**V8, "names": "{0: 'cat'}"}, [(1, 300, 6)], "not plain boxes"),
        (V5, [(1, 378, 39), (1, 32, 16, 24)], "not plain boxes"),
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
