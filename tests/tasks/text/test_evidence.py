"""What looks like an alphabet, a text reader or a list of lines, and is not."""

import numpy as np
import pytest

import netkiln
from netkiln.data.datasets import open_dataset
from netkiln.engines.reference import ReferenceEngine
from netkiln.errors import UsageError

from support.answers import saved_photos
from support.heads import HEIGHT, WIDTH, fixed_model, photo


@pytest.mark.parametrize(("shape", "layout"), [((1, 5, 126), "yolov8"), ((1, 30, 6), "end-to-end")])
def test_the_name_of_a_detectors_one_class_is_not_spelled_out(shape, layout, tmp_path):
    (tmp_path / "labels.txt").write_text("face\n")
    detector = fixed_model([np.full(shape, 0.5, np.float32)])
    assert netkiln.load(detector, layout=layout, labels=tmp_path / "labels.txt").card.labels == ("face",)


def test_a_segmenter_may_have_letters_for_classes():
    segmenter = fixed_model([np.zeros((1, HEIGHT * WIDTH, 3), np.float32)])
    assert netkiln.load(segmenter, labels=list("ABC")).card.task == "segment"


def test_no_character_is_taken_for_the_blank_without_evidence():
    captcha = fixed_model([np.eye(6, dtype=np.float32)[None, [0, 3, 3, 1]]])
    with pytest.raises(UsageError, match="nothing shows which is the blank"):
        ReferenceEngine(netkiln.load(captcha, labels=list("abcdef"), preprocess="unit")).predict(photo(9, 9))


@pytest.mark.parametrize("task", [None, "classify"])
@pytest.mark.parametrize("row", ["{0}/{1:03}.png,{0}", "{1:03}.png,{0}"])
def test_class_folders_may_have_a_list_beside_them(row, task, tmp_path):
    for name in ("cat", "dog"):
        saved_photos(tmp_path / name, [photo(8, 8)] * 3)
    rows = (row.format(name, number) for name in ("cat", "dog") for number in range(3))
    (tmp_path / "labels.csv").write_text("\n".join(["file,label", *rows]))
    assert open_dataset(tmp_path, task=task).classes.names == ("cat", "dog")
