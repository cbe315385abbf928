"""TFLite_Detection_PostProcess, against TFLite's interpreter."""

import numpy as np
import pytest

import netkiln
from netkiln.engines.reference import ReferenceEngine
from netkiln.errors import UnsupportedError

from support import shared
from support.heads import as_rows, assert_same_boxes, photo
from support.onnx_text import weights

pytestmark = pytest.mark.slow
PHOTO = photo(48, 32)


def ssd(tf, path, **options):
    """A float detector of 96 anchors, and three classes after a background."""
    from flatbuffers import flexbuffers

    from netkiln.formats.tensorflow.worker.lite.graph import LiteGraph

    @tf.function(input_signature=[tf.TensorSpec((1, 32, 48, 3))])
    def heads(x):
        first, second = (tf.nn.conv2d(x, weights(4, 4, 3, 4, seed=seed), 4, "VALID") for seed in (0, 1))
        return tf.reshape(first, (1, 96, 4)), tf.sigmoid(tf.reshape(second, (1, 96, 4)) / 2)

    graph = LiteGraph(tf.lite.TFLiteConverter.from_concrete_functions([heads.get_concrete_function()], heads).convert())
    centres = (np.indices((8, 12)).reshape(2, -1).T + 0.5) / (8, 12)
    anchors = graph.add_constant("anchors", np.float32(np.hstack([centres, np.tile((0.3, 0.2), (96, 1))])))
    ends = sorted(graph.outputs, key=graph.name)
    last = graph.operator("CUSTOM", [*ends, anchors], 0)
    graph.model.operatorCodes[-1].customCode = b"TFLite_Detection_PostProcess"
    settings = {"max_detections": 15, "max_classes_per_detection": 1, "num_classes": 3}
    settings |= {"nms_score_threshold": 0.4, "nms_iou_threshold": 0.35}
    settings |= {"y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0}
    last.customOptions = list(flexbuffers.Dumps(settings | options))
    last.outputs = graph.outputs = [graph.add_tensor("found", ends[0]) for _ in range(4)]
    for index in last.outputs:
        graph.tensors[index].shape = []
    graph.operators.append(last)
    path.write_bytes(graph.to_bytes())
    return path


@pytest.mark.parametrize("options", [{}, {"use_regular_nms": True, "detections_per_class": 6}], ids=["fast", "regular"])
def test_an_ssd_finds_the_interpreters_boxes(tf, tmp_path, options):
    path = ssd(tf, tmp_path / "ssd.tflite", **options)
    interpreter = tf.lite.Interpreter(str(path))
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], np.float32(PHOTO[None] / 255))
    interpreter.invoke()
    boxes, classes, scores, count = (
        interpreter.get_tensor(end["index"])[0] for end in interpreter.get_output_details()
    )
    expected = np.column_stack([classes, scores, boxes[:, [1, 0, 3, 2]] * (48, 32, 48, 32)])[: int(count)]
    assert count > 10
    assert_same_boxes(as_rows(ReferenceEngine(netkiln.load(path, preprocess="unit")).predict(PHOTO).boxes), expected)


def test_several_classes_for_one_box_are_refused_with_the_cut(tf, tmp_path):
    with pytest.raises(UnsupportedError, match=r"(?s)cannot take over.*outputs="):
        netkiln.load(ssd(tf, tmp_path / "ssd.tflite", max_classes_per_detection=2))


@pytest.mark.usefixtures("tf")
def test_googles_ssd_finds_the_skier():
    model = netkiln.load(shared("models", "tflite", "ssd-mobilenet-v1", "detect.tflite"))
    skier = shared("data", "coco", "images", "val2017", "000000000785.jpg")
    person, skis, *_ = netkiln.compile(model, "reference").predict(skier).boxes
    assert (person.label, skis.label, skis.index) == ("person", "skis", 34)
    assert (person.score, skis.score) == pytest.approx((0.656, 0.391), abs=0.02)
    assert person.xyxy == pytest.approx((278, 37, 495, 390), abs=3)
