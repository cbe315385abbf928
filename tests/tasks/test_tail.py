import dataclasses

import numpy as np
import onnx
import pytest

from netkiln.engines.choose import require_compilable
from netkiln.engines.reference import ReferenceEngine
from netkiln.errors import NetkilnWarning, UsageError
from netkiln.formats.onnx.nms import without_nms
from netkiln.model import Card, Preprocessing
from netkiln.tasks.tail import TailBuilder, append_decoding

from support.heads import DETECTORS, SIZE, as_rows, assert_same_boxes, expected_boxes, fixed_model, photo

INPUT = np.zeros((1, 3, 64, 96), np.float32)


@pytest.mark.parametrize("family", [name for name in DETECTORS if name != "diou"])
def test_the_graph_finds_the_boxes_of_the_formulas(family):
    detector = DETECTORS[family]
    decoded = append_decoding(detector.model(), score=0.35, iou=0.3, max_boxes=900)
    onnx.checker.check_model(decoded.to_proto(), full_check=True)
    assert decoded.output_shapes == {"boxes": (1, 900, 4), "scores": (1, 900), "classes": (1, 900), "count": (1,)}
    boxes, scores, classes, (count,) = ReferenceEngine(decoded)(INPUT)
    if family in ("yolov5", "yolov8"):
        boxes = boxes.clip(0, SIZE * 2)
    rows = np.column_stack([classes[0], scores[0], boxes[0]])
    assert_same_boxes(rows[:count], expected_boxes(detector, SIZE, 0.35, 0.3))
    np.testing.assert_array_equal(rows[count:], [[-1, 0, 0, 0, 0, 0]] * (900 - count))


@pytest.mark.parametrize("family", ["yolo", "yolov8", "across_classes", "limited_classes"])
def test_a_decoded_model_hands_its_nms_back_to_the_card_to_be_compiled(family):
    def from_the_image(model):
        tail = TailBuilder(model.graph, model.graph.outputs, model.name)
        nothing = tail("ReduceMin", tail("Mul", model.graph.inputs[0], 0.0), keepdims=0)
        outputs = [tail("Add", output, nothing) for output in model.graph.outputs]
        model.graph.outputs.clear()
        model.graph.outputs.extend(outputs)
        return model

    detector = DETECTORS[family]
    lifted = without_nms(append_decoding(from_the_image(detector.model()), score=0.35, iou=0.3, max_boxes=30))
    require_compilable(lifted)
    rows = as_rows(ReferenceEngine(lifted).predict(photo(*SIZE)).boxes)
    if family == "yolov8":
        rows[:, 2:] = rows[:, 2:].clip(0, SIZE * 2)
    assert_same_boxes(rows, expected_boxes(detector, SIZE, 0.35, 0.3)[:30])


@pytest.mark.parametrize(("limits", "count"), [({"max_boxes": 5}, 5), ({"score": 1}, 0)])
def test_a_decoded_model_predicts_what_the_original_does(limits, count):
    model = DETECTORS["yolo"].model(resize="letterbox")
    expected = ReferenceEngine(model).predict(photo(70, 200), **limits).boxes
    decoded = append_decoding(model, **limits)
    assert len(expected) == count and len(model.graph) == 2
    assert_same_boxes(as_rows(ReferenceEngine(decoded).predict(photo(70, 200)).boxes), as_rows(expected))
    with pytest.raises(UsageError, match="already decodes"):
        append_decoding(decoded)


def test_distance_nms_becomes_plain_with_a_warning():
    detector = DETECTORS["diou"]
    with pytest.warns(NetkilnWarning, match="distance-IoU"):
        decoded = append_decoding(detector.model(), score=0.5, iou=0.3)
    plain = dataclasses.replace(detector, decoding=detector.decoding.replace(nms="iou"))
    assert ReferenceEngine(decoded)(INPUT)[3] == len(expected_boxes(plain, SIZE, 0.5, 0.3))


@pytest.mark.parametrize("last", [(), [("Softmax", {})]])
def test_a_classifier_gives_probabilities(last):
    model = fixed_model([np.log(np.float32([[1, 3, 4]]))], Card(task="classify"), last)
    np.testing.assert_allclose(ReferenceEngine(append_decoding(model))(INPUT)[0], [[0.125, 0.375, 0.5]], 1e-6)


def test_probabilities_that_the_graph_does_not_show_get_no_second_softmax():
    model = fixed_model([np.float32([[0.125, 0.375, 0.5]])], Card(task="classify"))
    np.testing.assert_array_equal(ReferenceEngine(append_decoding(model))(INPUT)[0], [[0.125, 0.375, 0.5]])


@pytest.mark.parametrize("shape", [(1, 4, 64, 96), (1, 64, 96, 4), (1, 1, 64, 96)])
def test_a_segmenter_gives_its_mask(shape):
    maps = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    engine = ReferenceEngine(append_decoding(fixed_model([maps], Card(task="segment", preprocessing=Preprocessing()))))
    expected = maps.argmax(axis=shape.index(4)) if 4 in shape else maps[0] > 0
    np.testing.assert_array_equal(engine(INPUT)[0], expected)
    np.testing.assert_array_equal(engine.predict(photo(*SIZE)).mask, expected[0])
