import json
import re

import numpy as np
import pytest

import netkiln
from netkiln.auditing.anchors import anchor_warnings, fit_anchors, with_fitted_anchors
from netkiln.auditing.boxes import TrueBoxes, boxes_in, tiny_box_warnings
from netkiln.data.datasets import open_dataset
from netkiln.errors import UsageError
from netkiln.model import Preprocessing
from netkiln.model.anchored import trained_heads

from support import toys
from support.detectors import small_detector


def boxes_of(*rows, size=64):
    """Each row is (image, centre x, centre y, width, height) in pixels."""
    table = np.array(rows, float)
    return TrueBoxes(table[:, 0].astype(int), table[:, 1:3] / size, table[:, 3:] / size)


def warnings_for(folder, boxes, size=None, **keys):
    return list(anchor_warnings(netkiln.load(small_detector(folder, **keys), size=size), boxes))


def test_anchors_are_the_medians_of_the_clusters_however_unequal():
    random = np.random.default_rng(0)
    clusters = {(8, 12): 20, (50, 20): 500, (100, 160): 50}
    sizes = np.concatenate([size * random.uniform(0.98, 1.02, (count, 2)) for size, count in clusters.items()])
    fit = fit_anchors(boxes_of(*([0, 0, 0, *size] for size in sizes), size=416), 3, (416, 416))
    np.testing.assert_allclose(fit.anchors, list(clusters), atol=1)
    assert 0.97 < fit.mean_iou < 1


def test_more_anchors_than_boxes_are_refused_and_equal_boxes_are_not():
    boxes = boxes_of(*[[0, 9, 9, 10, 20]] * 3)
    assert fit_anchors(boxes, 2, (64, 64)).anchors == ((10, 20), (10, 20))
    with pytest.raises(UsageError, match="4 anchors cannot be fitted to 3 boxes"):
        fit_anchors(boxes, 4, (64, 64))


def test_the_data_verb_fits_anchors_to_the_training_boxes(cli, tmp_path):
    for split, row in (("train", "0 0.5 0.25 0.25 0.5"), ("val", "0 0.5 0.5 0.9 0.9")):
        toys.save(tmp_path / "images" / split / "a.png", toys.noise(len(split), 40, 20))
        toys.save(tmp_path / "labels" / split / "a.txt", row)
    assert "anchors = 80,128\n" in cli("data", tmp_path, "--anchors", 1, "--size", "320x256").out
    letterboxed = cli("data", tmp_path, "--anchors", 1, "--size", 320, "--resize", "letterbox", "--json")
    assert json.loads(letterboxed.out)["anchors"] == {
        "size": [320] * 2,
        "anchors": [[80, 80]],
        "mean_iou": 1,
        "boxes": 1,
    }
    boxes = boxes_in(open_dataset(tmp_path, "train"), (320, 320), Preprocessing(resize="letterbox"))
    assert boxes.centres.tolist() == [[0.5, 0.375]]


def test_data_without_boxes_has_no_anchors(cli, tmp_path):
    for name in toys.PRIMARIES:
        toys.save(tmp_path / name / "a.png", toys.plain(name))
    outcome = cli("data", tmp_path, "--anchors", 3)
    assert outcome.code == 2
    assert "needs boxes" in outcome.err


def test_boxes_that_suit_the_network_give_no_warning(tmp_path):
    assert not warnings_for(tmp_path, boxes_of([0, 10, 10, 9, 8], [0, 10, 10, 30, 35], [1, 10, 10, 9, 8]))


def test_bad_anchors_are_reported_and_fitted_ones_are_not(tmp_path):
    boxes = boxes_of(*([image, 30, 30, 40 + image, 5] for image in range(10)))
    (warning,) = warnings_for(tmp_path, boxes)
    assert "cover the boxes badly: 10 of 10 boxes (100%)" in warning
    model, fit = with_fitted_anchors(netkiln.load(small_detector(tmp_path)), boxes)
    assert not list(anchor_warnings(model, boxes))
    assert [head.anchors for head in model.card.decoding.heads] == [fit.anchors[2:], fit.anchors[:2]]
    assert trained_heads(model)[0].anchors == fit.anchors


def test_tiny_boxes_come_with_the_size_that_keeps_them():
    # 1.7 pixels at 64 are 4.25 at 160, and 3.4 at 128.
    boxes = boxes_of([0, 10, 10, 1.7, 8], *([image, 30, 30, 14, 14] for image in range(19)))
    assert list(tiny_box_warnings(boxes, (64, 64))) == [
        "at 64x64, 1 of 20 boxes (5%) shrink to under 4 pixels. `size=(160, 160)` would keep them all."
    ]


def test_boxes_in_one_slot_come_with_the_size_that_parts_them(tmp_path):
    boxes = boxes_of([0, 9, 9, 8, 8], [0, 14, 9, 8, 8])
    (warning,) = warnings_for(tmp_path, boxes)
    assert "1 of 2 boxes (50%) are lost to another box" in warning
    assert not warnings_for(tmp_path, boxes, int(re.search(r"size=\((\d+)", warning)[1]))
    assert "No larger size" in warnings_for(tmp_path, boxes_of(*[[0, 9, 9, 8, 8]] * 2))[0]


@pytest.mark.filterwarnings("ignore:.*repeats mask")
def test_an_anchor_in_no_mask_is_reported_until_anchors_are_fitted(tmp_path):
    boxes = boxes_of(*([image, 30, 30, 8 + image / 10, 8] for image in range(4)))
    assert "4 of 4 boxes (100%) are never learnt" in warnings_for(tmp_path, boxes, head="mask=1,2")[-1]
    model, _ = with_fitted_anchors(netkiln.load(small_detector(tmp_path, head="mask=1,2")), boxes)
    assert not list(anchor_warnings(model, boxes))
