"""Real detectors give their makers' answers. `python -m benchmarks.detectors` asks the same of their C demos."""

import pytest

import netkiln
from benchmarks import detectors
from netkiln.engines.reference import ReferenceEngine

from support import shared
from support.tensorflow import tf  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::netkiln.errors.NetkilnWarning")]

# Their formats' own tests hold these to the same answers.
ELSEWHERE = {"yolo11n-nms", "yolov8n", "ssd-mobilenet-v1", "yolox-nano", "wechat-qr-ssd"}


@pytest.mark.parametrize("name", [name for name in detectors.NAMES if name not in ELSEWHERE])
def test_a_detector_gives_its_makers_answer(name, tmp_path, request):
    shared("models")
    reference = detectors.reference_of(name)
    if reference.source.startswith(("tflite", "tensorflow")):
        request.getfixturevalue("tf")
    engine = ReferenceEngine(reference.load())
    assert reference.misses(detectors.from_python(engine, reference.photo(tmp_path))) == []


def test_fastestdet_reaches_its_makers_average_precision():
    engine = ReferenceEngine(detectors.reference_of("fastestdet").load())
    scores = netkiln.evaluate(engine, shared("data", "coco"), score=0.005, max_boxes=100).metrics
    assert (scores["ap50"], scores["ap"]) == pytest.approx((0.357, 0.191), abs=0.003)


def test_an_answer_that_is_a_little_off_is_a_miss():
    shared("models")
    reference = detectors.reference_of("yolo11n-seg")
    right = [{**box, "label": str(box["index"])} for box in reference.best]
    right += right[-1:] * (reference.count - len(right))
    assert reference.misses(right) == [] and reference.misses(right[:-1])
    for key, change in (("score", -0.011), ("mask_pixels", 3000), ("xyxy", 1.1)):
        wrong = [right[0][key][0] + change, *right[0][key][1:]] if key == "xyxy" else right[0][key] + change
        assert len(reference.misses([right[0] | {key: wrong}, *right[1:]])) == 1
