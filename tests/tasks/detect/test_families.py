"""Each preset against its family's own formulas, and how one is chosen."""

import json
import math
import re
import tracemalloc
from dataclasses import replace
from typing import get_args

import cv2
import numpy as np
import pytest

import netkiln
from netkiln.engines.reference import ReferenceEngine
from netkiln.errors import ModelError, UnsupportedError, UsageError
from netkiln.model import Card, Decoding, Preprocessing
from netkiln.task_names import LayoutName
from netkiln.tasks import task_of
from netkiln.tasks.base import Limits
from netkiln.tasks.detect.presets import PRESETS
from netkiln.tasks.placement import unmoved
from netkiln.tasks.tail import append_decoding

from support import ROOT
from support.families import FAMILIES, cells, corners_of, mask_of, softmax
from support.heads import SIZE, as_rows, assert_same_boxes, fixed_model, photo

PHOTO = (200, 90)
SCALE = np.divide(PHOTO, SIZE)


def boxes_of(model, size=PHOTO, **limits):
    return ReferenceEngine(model).predict(photo(*size), **limits).boxes


def expected_rows(family, scale):
    for index, score, one in family.expected(0.3, 0.4):
        points = [one.centre - one.size / 2, one.centre + one.size / 2] if one.angle is None else corners_of(one)
        points = np.clip(points, 0, SIZE) if family.clip else points
        yield (index, score, *np.min(points, axis=0) * scale, *np.max(points, axis=0) * scale), one


@pytest.mark.parametrize("name", FAMILIES)
def test_answers_follow_each_familys_formulas(name):
    family = FAMILIES[name]
    boxes, expected = boxes_of(family.model(), score=0.3, iou=0.4), list(expected_rows(family, SCALE))
    expected = [(row, one) for row, one in expected if one.mask_logits is None or mask_of(one, row[2:], PHOTO).any()]
    assert len(boxes) > 3
    np.testing.assert_allclose(as_rows(boxes), [row for row, _ in expected], atol=2e-3)
    for box, (row, one) in zip(boxes, expected, strict=True):
        assert [part is None for part in (box.keypoints, box.angle, box.mask)] == [
            part is None for part in (one.keypoints, one.angle, one.mask_logits)
        ]
        if one.keypoints is not None:
            points = one.keypoints[:, :2].clip(0, SIZE) if family.clip else one.keypoints[:, :2]
            scores = one.keypoints[:, 2] if one.keypoints.shape[1] == 3 else np.ones(len(points))
            np.testing.assert_allclose(box.keypoints, np.column_stack([points * SCALE, scores]), atol=2e-3)
        if one.angle is not None:
            corners = corners_of(one) * SCALE
            np.testing.assert_allclose(box.corners, corners, atol=2e-3)
            assert box.angle == pytest.approx(math.atan2(*(corners[1] - corners[0])[::-1]), abs=1e-4)
        if one.mask_logits is not None:
            assert np.count_nonzero(box.mask != mask_of(one, row[2:], PHOTO)) <= 1


@pytest.mark.parametrize("name", FAMILIES)
def test_the_graph_decodes_plain_boxes_and_refuses_to_drop_the_rest(name):
    family = FAMILIES[name]
    model = family.model()
    if task_of(model).extras:
        with pytest.raises(UnsupportedError, match=str(task_of(model).extras)):
            append_decoding(model)
        return
    expected = [row for row, _ in expected_rows(replace(family, clip=False), SCALE)]
    assert_same_boxes(as_rows(boxes_of(append_decoding(model, score=0.3, iou=0.4))), np.array(expected))


def test_a_letterboxed_mask_comes_back_in_the_photos_pixels():
    family = FAMILIES["yolov8-seg"]
    # The photo takes rows 8 to 56 of the input, and so 2 to 14 of the prototypes.
    logits = {round(score, 4): one.mask_logits for _, score, one in family.expected(0.3, 0.4)}
    for box in boxes_of(family.model(resize="letterbox"), (192, 96), score=0.3, iou=0.4)[:5]:
        left, top, right, bottom = map(math.ceil, box.xyxy)
        whole = cv2.resize(logits[round(box.score, 4)], (192, 128))[16:112] > 0
        assert np.array_equal(box.mask[top:bottom, left:right], whole[top:bottom, left:right])
        assert box.mask.sum() == box.cutout.pixels == whole[top:bottom, left:right].sum() > 0


def test_the_masks_of_a_large_photo_are_not_drawn_until_they_are_asked_for():
    engine, large = ReferenceEngine(FAMILIES["end-to-end-seg"].model()), np.zeros((1500, 2000, 3), np.uint8)
    tracemalloc.start()
    boxes = engine.predict(large, score=0).boxes
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(boxes) > 50 and boxes[0].mask.shape == (1500, 2000)
    assert held < boxes[0].mask.nbytes


def test_run_gives_the_extras_as_json(cli, tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), photo(*PHOTO))
    for name, key in (("yolov8-seg", "mask_pixels"), ("yolov8-pose", "keypoints"), ("yolov8-obb", "corners")):
        FAMILIES[name].model(known=False).save(tmp_path / f"{name}.onnx")
        result = cli("run", tmp_path / f"{name}.onnx", tmp_path / "a.png", "--layout", name, "--json")
        record, box = json.loads(result.out)["boxes"][0], boxes_of(FAMILIES[name].model())[0]
        np.testing.assert_allclose(record[key], box.mask.sum() if box.cutout else getattr(box, key), atol=0.01)


AMBIGUOUS = [name for name in FAMILIES if name.startswith("heads")]


@pytest.mark.parametrize("name", sorted(FAMILIES.keys() - {*AMBIGUOUS, "stored-priors", "yolov8-obb"}))
def test_a_layout_that_alone_fits_is_taken_and_stays_when_saved(name, tmp_path):
    family = FAMILIES[name]
    labels = list("abc") if name.startswith("end-to-end") else None
    netkiln.load(family.model(known=False), task="detect", labels=labels).save(tmp_path / "a.onnx")
    model = netkiln.load(tmp_path / "a.onnx")
    assert (model.card.decoding.layout, model.card.origins["decoding.layout"]) == (family.decoding["layout"], "graph")
    assert_same_boxes(as_rows(boxes_of(model)), as_rows(boxes_of(family.model())))


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_anchors_are_never_guessed_and_the_advice_works(name):
    family = FAMILIES[name]
    with pytest.raises(UsageError, match=r"(?s)layout='yolov5-heads'.*layout='yolov7-heads'"):
        boxes_of(netkiln.load(family.model(known=False), task="detect"))
    model = netkiln.load(family.model(known=False), layout=family.decoding["layout"])
    assert boxes_of(model) == boxes_of(family.model())


def test_boxes_that_the_graph_has_decoded_are_not_decoded_again():
    family = FAMILIES["ultraface"]
    corners = np.array([(*one.centre - one.size / 2, *one.centre + one.size / 2) for one in family.candidates])
    decoded = replace(family, outputs=[family.outputs[1], corners[None] / (SIZE * 2)])
    model = netkiln.load(decoded.model(known=False), task="detect", labels=["face"])
    assert (model.card.decoding.layout, model.card.labels) == ("separate", ("background", "face"))
    assert_same_boxes(as_rows(boxes_of(model)), as_rows(boxes_of(family.model())))


@pytest.mark.parametrize("step", [1, -1])
def test_four_scores_are_told_from_a_box_in_either_order(step):
    logits, boxes = FAMILIES["detr"].outputs
    family = replace(FAMILIES["detr"], outputs=[logits[..., 2:], boxes][::step])
    best = boxes_of(netkiln.load(family.model(known=False), task="detect"))[0]
    assert best.score == pytest.approx(softmax(logits[..., 2:])[..., :3].max())


@pytest.mark.parametrize("name", FAMILIES)
def test_a_gpu_sends_back_enough_for_the_same_answer(name):
    import torch

    from netkiln.engines.cuda.answers import Decoder

    model, limits = FAMILIES[name].model(), Limits(0.3, 0.4)
    decoder, outputs = Decoder(model), [torch.tensor(np.float32(output)) for output in FAMILIES[name].outputs]
    arrays = [tensor.numpy() for tensor in decoder.on(torch.device("cpu"))(*outputs)]
    found, expected = decoder.finish(arrays, unmoved(SIZE), limits).boxes, boxes_of(model, SIZE, score=0.3, iou=0.4)
    assert_same_boxes(as_rows(found), as_rows(expected))
    for extra in ("mask", "keypoints", "corners"):
        np.testing.assert_array_equal(getattr(found[0], extra), getattr(expected[0], extra))


def test_heads_that_end_in_their_sigmoid_get_no_second_one():
    family = FAMILIES["heads-nchw"]
    outputs = [np.float32(output) for output in family.outputs]
    model = fixed_model(outputs, Card(preprocessing=Preprocessing()), [("Sigmoid", {})])
    found = boxes_of(netkiln.load(model, layout="yolov7-heads"))
    assert_same_boxes(as_rows(found), as_rows(boxes_of(family.model())))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"layout": "yunet"}, ModelError, "do not fit the layout yunet"),
        ({"layout": "separate"}, ModelError, "not probabilities"),
        ({"layout": "detr", "task": "raw"}, UsageError, "not a detector"),
        ({"layout": "dter"}, UsageError, "layout"),
        ({"layout": "detr", "labels": ["a", "b"]}, UsageError, "has 5 classes"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        netkiln.load(FAMILIES["detr"].model(known=False), **options)


def test_rows_need_a_label_for_each_class_that_they_name():
    rows = FAMILIES["end-to-end"].model(known=False)
    with pytest.raises(ModelError, match="how many classes"):
        netkiln.load(rows, layout="end-to-end")
    with pytest.raises(ModelError, match="class 2, but its Card has 2 classes"):
        boxes_of(netkiln.load(rows, layout="end-to-end", labels=["a", "b"]))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"outputs": None}, "needs a box"),
        ({"outputs": [["box", "box", "classes"]]}, "each field once"),
        ({"outputs": [["box", "classes", "mask"]]}, "prototypes"),
        ({"outputs": [["box", "classes", "angle"]]}, "probiou"),
        ({"keypoints": None}, "how many"),
        ({"units": "strides"}, "need a `grid`"),
        ({"anchors": [[[1, 1]]]}, "a list of sizes"),
        ({"boxes": None}, "boxes: corners"),
    ],
)
def test_a_description_that_is_not_whole_says_what_it_lacks(fields, message):
    family = FAMILIES["stored-priors"]
    with pytest.raises(ModelError, match=message):
        boxes_of(replace(family, decoding=family.decoding | {"classes": 2} | fields).model())


def test_the_docs_describe_retinaface_with_no_code(tmp_path):
    page = (ROOT / "docs/reference/detectors.md").read_text()
    (tmp_path / "card.yaml").write_text(re.search(r"```yaml\n(# RetinaFace.*?)```", page, re.DOTALL)[1])
    sides = {8: (16, 32), 16: (64, 128), 32: (256, 512)}
    priors = [((cell + 0.5) * stride, side) for stride, cell in cells(*sides) for side in sides[stride]]
    offsets, logits = np.random.default_rng(0).normal(size=(1, len(priors), 14)), np.tile([9.0, 0], (1, len(priors), 1))
    logits[0, 201] = 0, 3
    outputs = [np.float32(part) for part in (offsets[..., :4], softmax(logits), offsets[..., 4:])]
    (box,) = boxes_of(netkiln.load(fixed_model(outputs), card=tmp_path / "card.yaml"), SIZE)
    (point, side), raw = priors[201], offsets[0, 201]
    centre, half = point + 0.1 * raw[:2] * side, side * np.exp(0.2 * raw[2:4]) / 2
    assert (box.label, box.xyxy) == ("face", pytest.approx((*centre - half, *centre + half), abs=1e-3))
    np.testing.assert_allclose(box.keypoints[:, :2], point + 0.1 * raw[4:].reshape(5, 2) * side, atol=1e-3)


def test_every_layout_and_field_has_its_row_in_the_docs():
    page = (ROOT / "docs/reference/detectors.md").read_text()
    assert set(PRESETS) == set(get_args(LayoutName))
    assert [name for name in (*PRESETS, *Decoding.model_fields) if f"`{name}`" not in page] == []
