import math

import cv2
import numpy as np
import pytest
from faster_coco_eval import COCO, COCOeval_faster
from faster_coco_eval.core import mask as coco_masks

from netkiln.data.datasets import TrueBox, Truth
from netkiln.data.objects import Extras, Region
from netkiln.report.pictures import picture
from netkiln.tasks.cutout import Cutout
from netkiln.tasks.detect import Detect
from netkiln.tasks.detect.overlap import rotated_overlaps
from netkiln.tasks.detect.scoring import BoxScorer
from netkiln.tasks.draw import draw
from netkiln.tasks.results import Box, Prediction

SIZE = 120, 90
RED = 255, 0, 0


def turned(centre, sides, degrees):
    return cv2.boxPoints((tuple(centre), tuple(sides), degrees)).astype(float)


def frame(points):
    return (*points.min(axis=0).tolist(), *points.max(axis=0).tolist())


def filled(corners, scale=1):
    pixels = np.zeros((SIZE[1] * scale, SIZE[0] * scale), np.uint8)
    return cv2.fillPoly(pixels, [np.rint(corners * scale - 0.5).astype(np.int32)], 1).astype(bool)


def scene(random):
    """Objects of two classes, some of them crowds or without keypoints, and answers near each."""
    truths, boxes = [], []
    for _ in range(random.integers(5)):
        outline = turned(random.uniform(30, 60, 2), random.uniform(12, 40, 2), random.uniform(0, 90))
        points = np.column_stack([outline.mean(axis=0) + random.normal(0, 5, (17, 2)), random.integers(3, size=17)])
        points[:, 2] *= random.random() > 0.2
        index, mask = int(random.integers(2)), Region(SIZE, (outline,))
        crowd, area = random.random() < 0.15, float(mask.pixels().sum())
        truths.append(TrueBox(index, frame(outline), crowd=crowd, area=area, mask=mask, keypoints=points))
        for _ in range(random.integers(3)):
            moved, found = outline + random.normal(0, 2, 2), points + random.normal(0, random.uniform(0, 3), (17, 3))
            boxes.append(Box("", index, random.random(), frame(moved), Cutout.of(filled(moved)), found))
    return truths, boxes


def cocos_own(scenes, kind):
    truths, found = [], []
    for image, (true_boxes, boxes) in enumerate(scenes):
        for box in true_boxes:
            left, top, right, bottom = box.xyxy
            entry = {"id": len(truths) + 1, "bbox": [left, top, right - left, bottom - top], "iscrowd": int(box.crowd)}
            entry |= {"keypoints": box.keypoints.ravel().tolist(), "num_keypoints": int(box.keypoints[:, 2].sum())}
            entry |= {"segmentation": [box.mask.polygons[0].ravel().tolist()], "area": box.area}
            truths.append({"image_id": image, "category_id": box.index, **entry})
        for box in boxes:
            mask = {"segmentation": coco_masks.encode(np.asfortranarray(box.mask, np.uint8))}
            entry = mask if kind == "segm" else {"keypoints": box.keypoints.ravel().tolist()}
            found.append({"image_id": image, "category_id": box.index, "score": box.score, **entry})
    images = [{"id": image, "width": SIZE[0], "height": SIZE[1]} for image in range(len(scenes))]
    labels = COCO({"images": images, "categories": [{"id": 0}, {"id": 1}], "annotations": truths})
    evaluation = COCOeval_faster(labels, labels.loadRes(found), kind)
    evaluation.run()
    return evaluation.stats[:3]


@pytest.mark.parametrize(("name", "kind"), [("mask", "segm"), ("keypoint", "keypoints")])
def test_ap_is_that_of_cocos_own_evaluation(name, kind):
    scenes = [scene(np.random.default_rng(seed)) for seed in range(40)]
    scorer = BoxScorer(("a", "b"), np.arange(2), Extras(masks=True, keypoints=17))
    for truths, boxes in scenes:
        scorer.add(Prediction("detect", boxes=tuple(boxes)), Truth(boxes=tuple(truths)))
    metrics = scorer.scores().metrics
    expected = cocos_own(scenes, kind)
    assert 0.1 < expected[0] < 0.8
    assert [metrics[f"{name}_{metric}"] for metric in ("ap", "ap50", "ap75")] == pytest.approx(expected, abs=1e-6)


def test_rotated_overlap_is_the_share_of_common_pixels():
    random = np.random.default_rng(0)
    shapes = np.array([turned(random.uniform(35, 55, 2), random.uniform(8, 45, 2), 40.0 * at) for at in range(6)])
    shapes[::2] = shapes[::2, ::-1]
    masks = [filled(shape, 8) for shape in shapes]
    counted = [[(one & other).sum() / (one | other).sum() for other in masks] for one in masks]
    assert rotated_overlaps(shapes, shapes) == pytest.approx(np.array(counted), abs=0.01)
    square = turned((0, 0), (2, 2), 0)
    assert rotated_overlaps(square[None], turned((0, 0), (2, 2), 45)[None]).item() == pytest.approx(0.5**0.5)


def test_a_box_turned_the_other_way_is_a_hit_only_by_its_frame():
    true, mirrored = turned((50, 50), (60, 8), 45), turned((50, 50), (60, 8), -45)
    scorer = BoxScorer(("a",), np.arange(1), Extras(rotated=True))
    for corners, score in ((true, 0.9), (mirrored, 0.8)):
        answer = Prediction("detect", boxes=(Box("a", 0, score, frame(corners), corners=corners),))
        scorer.add(answer, Truth(boxes=(TrueBox(0, frame(true), corners=true),)))
    scores = scorer.scores()
    # Half of the objects are found, which is 51 of COCO's 101 recalls.
    assert (scores.metrics["ap"], scores.metrics["rotated_ap"]) == pytest.approx((1, 51 / 101))
    assert scores.headline == "rotated_ap50"


def drawn(box, factor=1):
    size = SIZE[0] * factor, SIZE[1] * factor
    answer = Detect.resized(Prediction("detect", boxes=(box,)), factor, size)
    return draw(np.full((size[1], size[0], 3), 100, np.uint8), answer, ["a"], [RED])


@pytest.mark.parametrize("factor", [1, 3])
def test_masks_are_tinted_and_turned_boxes_have_no_upright_frame(factor):
    diamond = np.array([[60, 25], [90, 55], [60, 85], [30, 55]], float)
    tinted = drawn(Box("a", 0, math.nan, frame(diamond), cutout=Cutout.of(filled(diamond))), factor)[::factor, ::factor]
    assert (tinted[55, 60].tolist(), tinted[80, 35].tolist()) == ([170, 55, 55], [100] * 3)
    outlined = drawn(Box("a", 0, math.nan, frame(diamond), corners=diamond), factor)[::factor, ::factor]
    assert outlined[69:71, 44:46, 0].max() > 200 and (outlined[75:, :40] == 100).all()


@pytest.mark.parametrize("factor", [1, 3])
def test_only_seen_keypoints_are_drawn_and_only_a_persons_are_joined(factor):
    points = np.zeros((17, 3))
    points[[5, 7, 9]] = (20, 50, 0.9), (60, 50, 0.9), (100, 50, 0.1)  # The left shoulder, elbow and wrist
    for count, is_joined in ((17, True), (16, False)):
        row = drawn(Box("a", 0, 0.5, (5, 30, 115, 85), keypoints=points[:count]), factor)[50 * factor, ::factor]
        assert [(row[x] != 100).any() for x in (20, 40, 60, 80, 100)] == [True, is_joined, True, False, False]


def test_a_page_shows_labels_of_every_kind():
    truths, _ = scene(np.random.default_rng(0))
    photo, answer = np.zeros((SIZE[1], SIZE[0], 3), np.uint8), BoxScorer.as_answer(Truth(boxes=tuple(truths)), "ab")
    assert all(box.mask.sum() == true.area for box, true in zip(answer.boxes, truths, strict=True))
    assert picture("", photo, answer, "ab", [RED, RED]) != picture("", photo)
