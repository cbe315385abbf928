"""Heads are found behind any decoding, and take other classes without a change of layout."""

import numpy as np
import onnx
import pytest

import netkiln
from netkiln.data.datasets import Classes
from netkiln.errors import UnsupportedError
from netkiln.model import Model
from netkiln.model.graph import constant_of, set_constant
from netkiln.tasks.tail import TailBuilder
from netkiln.training.detection.anchor_free.cells import Coding
from netkiln.training.detection.anchor_free.resizing import cell_heads, fit_heads

from support import assert_close, shared
from support.cell_detectors import CELLS, FAMILIES, cell_detector
from support.onnx_text import run_onnx, weights

IMAGE = weights(1, 3, 64, 64, low=0)


def outputs_of(model):
    onnx.checker.check_model(model.to_proto(), full_check=True)
    return run_onnx(model.to_proto(), IMAGE)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("classes", [1, 4, 16])
def test_boxes_are_told_from_as_many_classes(family, classes):
    heads = cell_heads(cell_detector(family, tuple(map(str, range(classes)))))
    assert heads.coding == (Coding("center", 0) if family == "yolox" else Coding("distances", 0.5))
    assert [(level.stride, bool(level.objectness)) for level in heads.levels] == [
        (s, family == "yolox") for s in (8, 16)
    ]
    assert {level.classes.picked.stop - level.classes.picked.start for level in heads.levels} == {classes}


def test_known_classes_keep_their_scores_in_the_new_order_and_a_new_one_has_the_mean_logit():
    model = cell_detector("yolov8", ("cat", "dog", "cow"))
    fitted, notices = fit_heads(model, Classes.listed(("Cow", "hen", "cat", "dog")))
    (before,), (after,) = outputs_of(model), outputs_of(fitted)
    assert_close(after[:, [0, 1, 2, 3, 4, 6, 7]], before[:, [0, 1, 2, 3, 6, 4, 5]], 1e-6)
    logits = np.log(before[:, 4:] / (1 - before[:, 4:]))
    assert_close(after[:, 5], 1 / (1 + np.exp(-logits.mean(1))), 1e-5)
    assert (fitted.card.labels, fitted.card.decoding.classes) == (("Cow", "hen", "cat", "dog"), 4)
    assert notices == [
        "The heads had 3 classes and are resized to the data's 4. "
        "They keep their trained weights for boxes and for Cow, cat, dog."
    ]


def test_a_class_keeps_its_weights_under_another_data_sets_spelling():
    model = cell_detector("yolov8", ("person", "motorbike", "potted plant"))
    fitted, _ = fit_heads(model, Classes.listed(("pottedplant", "motorcycle")))
    assert_close(outputs_of(fitted)[0][:, 4:], outputs_of(model)[0][:, [6, 5]], 1e-6)


@pytest.mark.parametrize(("old", "new"), [(("a",), ("b", "a", "c")), (("a", "b", "c", "d"), ("c",))])
def test_one_class_becomes_several_and_several_become_one(old, new):
    name = next(name for name in new if name in old)
    for family, columns in (("yolox", 5), ("picodet", 0)):
        model = cell_detector(family, old)
        before, after = outputs_of(model), outputs_of(fit_heads(model, Classes.listed(new))[0])
        assert after[0].shape[2] == columns + len(new)
        assert_close(after[0][..., columns + new.index(name)], before[0][..., columns + old.index(name)], 1e-6)
        assert_close(after[-1][..., :5], before[-1][..., :5], 1e-6)


def test_a_detector_without_nms_still_gives_its_best_rows():
    model = cell_detector("end-to-end", ("cat",))
    fitted, _ = fit_heads(model, Classes.listed(("cat", "dog")))
    (before,), (after,) = outputs_of(model), outputs_of(fitted)
    assert (fitted.output_shapes, fitted.card.decoding.layout) == (model.output_shapes, "end-to-end")
    # The new class is the mean of the one old class, so each row now comes once for each.
    for label in (0, 1):
        assert_close(after[0, after[0, :, 5] == label, :5], before[0, :15, :5], 1e-5)


def test_a_yolox_that_decodes_in_place_takes_other_classes():
    """As `rows[..., :2] = ...` and `rows[..., 2:4] = ...` are exported."""
    graph = cell_detector("yolox", ("cat", "dog")).graph
    tail, (rows,) = TailBuilder(graph, graph.outputs, "yolox"), graph.outputs
    points, strides = CELLS[0, :2].T - 0.5, CELLS[0, 2:].T
    for start, decode in ((0, lambda x: tail("Add", x, points)), (2, lambda x: tail("Exp", x))):
        places = np.stack(np.meshgrid([0], range(80), range(start, start + 2), indexing="ij"), 3)
        decoded = tail("Mul", decode(tail.pick(rows, range(start, start + 2), axis=2)), strides)
        rows = tail("ScatterND", rows, places, decoded)
    graph.outputs[0] = rows
    proto = Model(graph).to_proto()
    del proto.metadata_props[:]
    model = netkiln.load(proto, layout="yolov5", labels=("cat", "dog"), preprocess="unit")
    fitted, _ = fit_heads(model, Classes.listed(("dog", "hen", "cat")))
    assert cell_heads(fitted).coding == Coding("center", 0)
    assert_close(outputs_of(fitted)[0][..., [0, 1, 2, 3, 4, 7, 5]], outputs_of(model)[0], 1e-6)


@pytest.mark.filterwarnings("ignore::netkiln.NetkilnWarning")
def test_an_fp16_detector_is_trained_in_fp32():
    model = cell_detector("yolov8", ("cat", "dog"))
    fitted, _ = fit_heads(netkiln.quantize(model, "fp16", [IMAGE], verify=False), Classes.listed(("cat",)))
    assert {node.outputs[0].dtype.name for node in fitted.graph} == {"FLOAT"}
    assert_close(outputs_of(fitted)[0], outputs_of(model)[0][:, :5], 1e-2)


def test_a_head_that_its_decoding_reads_otherwise_is_refused():
    doubled = cell_detector("yolov8", ("cat",))
    strides = next(node for node in doubled.graph if node.name == "corners").inputs[1]
    set_constant(strides, 2 * constant_of(strides))
    rooted = cell_detector("yolox", ("cat",), exponents=(0.5, 0.5))
    for model in (doubled, rooted, cell_detector("picodet", ("cat",), axes="yx")):
        with pytest.raises(UnsupportedError, match="runs, but cannot train"):
            cell_heads(model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "shapes"),
    [
        ("onnx/yolox-nano/yolox_nano.onnx", [(1, 3549, 7)]),
        ("tflite/yolov8n/yolov8n_int8.tflite", [(1, 6, 2100)]),
        ("tflite/yolo26n/yolo26n_int8.tflite", [(1, 300, 6)]),
    ],
)
def test_published_detectors_still_find_the_skier_with_two_classes(path, shapes):
    options = {"preprocess": "raw", "channels": "bgr", "resize": "letterbox"} if "yolox" in path else {}
    model = netkiln.load(shared("models", path), **options)
    fitted, _ = fit_heads(model, Classes.listed(("skis", "person")))
    assert list(fitted.output_shapes.values()) == shapes
    photo = shared("data/coco/images/val2017/000000000785.jpg")
    before, after = (netkiln.compile(each, "reference").predict(photo).boxes[0] for each in (model, fitted))
    assert (after.label, after.index) == ("person", 1)
    assert (after.score, *after.xyxy) == pytest.approx((before.score, *before.xyxy), rel=1e-4)
