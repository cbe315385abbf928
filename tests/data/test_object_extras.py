import json
import pickle

import numpy as np
import pytest
from faster_coco_eval.core import mask as coco_masks

from netkiln.data.datasets import open_dataset
from netkiln.data.objects import Extras, unpacked_runs
from netkiln.errors import DataError

from support.toys import noise, save

MASKS, ROTATED, BOXES = Extras(masks=True), Extras(rotated=True), Extras()
# The photo is 16x12, and the object covers 4, 3, 12, 9.
RECTANGLE = np.pad(np.ones((6, 8), bool), ((3, 3), (4, 4)))
OUTLINE = [4, 3, 12, 3, 12, 9, 4, 9]
DIAMOND = "0 .5 .25 .75 .5 .5 .75 .25 .5"
POINTS = "0 .5 .5 .5 .5 .5 .5 .25 .75 0 0"


def yolo(root, rows, more=""):
    save(root / "images" / "a.png", noise(0))
    save(root / "labels" / "a.txt", rows)
    return save(root / "data.yaml", f"val: images\nnames: [dog]\n{more}")


def coco(root, *annotations, name="labels.json", **category):
    save(root / "a.png", noise(0))
    box = {"image_id": 1, "category_id": 3, "bbox": [4, 3, 8, 6]}
    document = {
        "images": [{"id": 1, "file_name": "a.png"}],
        "categories": [{"id": 3, "name": "dog", **category}],
        "annotations": [{"id": 70 + place, **box, **more} for place, more in enumerate(annotations)],
    }
    return save(root / name, json.dumps(document))


def truth_of(path, wanted=None):
    (sample,) = pickle.loads(pickle.dumps(open_dataset(path, wanted=wanted).samples))
    return sample.read()[1]


def only_box(path, wanted=None):
    truth = truth_of(path, wanted)
    (box,) = truth.boxes
    assert (box.xyxy, truth.findings) == ((4, 3, 12, 9), ())
    return box


def packed(mask):
    return coco_masks.encode(np.asfortranarray(mask, np.uint8))["counts"].decode()


@pytest.mark.parametrize(
    "segmentation",
    [
        [OUTLINE],
        OUTLINE,
        [[4, 3, 8, 3, 8, 9, 4, 9], [8, 3, 12, 3, 12, 9, 8, 9]],
        {"size": [12, 16], "counts": [51, *[6] * 15, 51]},
        {"size": [12, 16], "counts": packed(RECTANGLE)},
    ],
)
def test_each_form_of_a_coco_mask_gives_its_pixels(tmp_path, segmentation):
    assert (only_box(coco(tmp_path, {"segmentation": segmentation})).mask.pixels() == RECTANGLE).all()


def test_packed_runs_are_those_of_the_mask():
    for seed in range(5):
        mask = np.random.default_rng(seed).random((90, 70)) < 0.2**seed
        runs = unpacked_runs(packed(mask))
        assert (np.repeat(np.arange(len(runs)) % 2, runs) == mask.T.ravel()).all()


@pytest.mark.parametrize(
    ("fields", "kind", "fatal", "words"),
    [
        ({"segmentation": []}, "shape", False, "has no mask"),
        ({"segmentation": [[4, 3, 12, 9]]}, "shape", False, "encloses nothing"),
        ({"segmentation": [[4, 3, 12, 3, 12]]}, "unreadable", True, "2 numbers for each"),
        ({"segmentation": [[4, 3, 12, 3, 1e8, 9]]}, "size", True, "far outside"),
        ({"segmentation": [[0.2, 0.2, 0.7, 0.2, 0.7, 0.7]]}, "units", True, "fractions"),
        ({"segmentation": {"size": [16, 12], "counts": [192]}}, "size", True, "a mask of 12x16"),
        ({"segmentation": {"size": [12, 16], "counts": [100, 900]}}, "unreadable", True, "do not add up"),
        ({"segmentation": {"size": [12, 16], "counts": "\u00e9"}}, "unreadable", True, "run-length"),
        ({"keypoints": [5, 5, 2]}, "shape", True, "each of its 2 keypoints"),
        ({"keypoints": [5, 5, 2, 5, 5, 7]}, "shape", True, "visibility of 7"),
        ({"keypoints": [5, 5, 2, 30, 5, 1]}, "outside-box", False, "keypoint 1 at 30, 5"),
    ],
)
def test_a_coco_fault_names_its_annotation_and_spares_plain_boxes(tmp_path, fields, kind, fatal, words):
    sound = {"segmentation": [OUTLINE], "keypoints": [5, 5, 2, 0, 0, 0]}
    file = coco(tmp_path, sound, sound | fields, keypoints=["nose", "tail"])
    (finding,) = truth_of(file).findings
    assert (finding.file, finding.kind, finding.fatal) == (file, kind, fatal)
    assert "a.png: annotation 71" in finding.problem and words in finding.problem
    plain = truth_of(file, BOXES)
    assert not plain.findings and [(box.mask, box.keypoints) for box in plain.boxes] == [(None, None)] * 2


def test_the_model_chooses_between_cocos_instances_and_its_people(tmp_path):
    coco(tmp_path, {"segmentation": [OUTLINE]}, name="instances_val.json")
    coco(tmp_path, {"keypoints": [5, 6, 2]}, name="person_keypoints_val.json")
    assert open_dataset(tmp_path).extras == MASKS
    assert only_box(tmp_path, Extras(keypoints=1)).keypoints.tolist() == [[5, 6, 2]]


@pytest.mark.parametrize(
    ("row", "more", "wanted"),
    [
        (POINTS, "kpt_shape: [3, 2]", None),
        (POINTS, "task: pose", None),
        (POINTS, "", Extras(keypoints=3)),
        ("0 .5 .5 .5 .5 .5 .5 2 .25 .75 2 0 0 0", "", None),
    ],
)
def test_evidence_shows_keypoints(tmp_path, row, more, wanted):
    assert only_box(yolo(tmp_path, row, more), wanted).keypoints.tolist() == [[8, 6, 2], [4, 9, 2], [0, 0, 0]]


@pytest.mark.parametrize("wanted", [None, BOXES])
def test_rows_that_may_be_keypoints_or_outlines_are_not_guessed(tmp_path, wanted):
    with pytest.raises(DataError, match=r"rows of 11 numbers may be outlines.*\n.*kpt_shape: \[3, 2\]"):
        open_dataset(yolo(tmp_path, POINTS), wanted=wanted)
    assert truth_of(yolo(tmp_path, POINTS, "task: segment"), wanted).boxes[0].xyxy == (0, 0, 8, 9)


def test_an_outline_among_plain_boxes_is_no_fault(tmp_path):
    truth = truth_of(yolo(tmp_path, "0 .5 .5 .5 .5\n" * 2 + POINTS))
    assert (len(truth.boxes), truth.findings) == (3, ())


def test_nine_numbers_are_what_the_model_or_the_yaml_says(tmp_path):
    corners = [[8, 3], [12, 6], [8, 9], [4, 6]]
    data = yolo(tmp_path, DIAMOND)
    assert only_box(data, ROTATED).corners.tolist() == corners
    assert only_box(data, MASKS).mask.pixels().sum() == 24
    assert not open_dataset(data, wanted=Extras(keypoints=2)).extras
    assert only_box(yolo(tmp_path, DIAMOND, "task: obb")).corners.tolist() == corners
    assert not open_dataset(yolo(tmp_path, DIAMOND, "task: segment"), wanted=ROTATED).extras


@pytest.mark.parametrize(
    ("sound", "row", "more", "kind", "fatal", "words"),
    [
        (DIAMOND, "0 .5 .25 .75 .5 .5 .75", "task: obb", "shape", True, "3 corners"),
        (DIAMOND, "0 .5 .25 .5 .75 .75 .5 .25 .5", "task: obb", "shape", False, "not in order"),
        (DIAMOND, "0 .5 .5 .5 .5", "", "shape", False, "has no mask"),
        (DIAMOND, "0 .5 .25 .75 nan .5 .75", "", "unreadable", True, "not finite"),
        (POINTS, "0 .5 .5 .5 .5 .5 .5", "kpt_shape: [3, 2]", "shape", True, "3 keypoints need 6"),
        (POINTS, "0 .5 .5 .5 .5 8 6 4 9 0 0", "kpt_shape: [3, 2]", "units", True, "9 is in pixels"),
    ],
)
def test_a_yolo_fault_names_its_line(tmp_path, sound, row, more, kind, fatal, words):
    (finding,) = truth_of(yolo(tmp_path, f"{sound}\n\n{row}", more)).findings
    assert (finding.file.name, finding.line, finding.kind, finding.fatal) == ("a.txt", 3, kind, fatal)
    assert words in finding.problem


@pytest.mark.parametrize("more", ["kpt_shape: 17", "kpt_shape: [3, 4]", "kpt_shape: [3, 2]\nkpt_oks_sigmas: [1, 1]"])
def test_a_malformed_description_of_keypoints_is_refused(tmp_path, more):
    with pytest.raises(DataError, match=r"data\.yaml: kpt_"):
        open_dataset(yolo(tmp_path, POINTS, more))
