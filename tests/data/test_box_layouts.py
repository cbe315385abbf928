import json
import pickle

import pytest

from netkiln.data.datasets import open_dataset
from netkiln.errors import DataError

from support.toys import noise, save, voc_xml

ROW = "1 0.5 0.5 0.5 0.5\n"
DOG = [("dog", (4, 3, 12, 9))]


def coco(name="a.jpg", **annotation):
    return json.dumps(
        {
            "images": [{"id": 5, "file_name": name, "width": 16, "height": 12}],
            "annotations": [{"id": 1, "image_id": 5, "category_id": 18, "bbox": [4, 3, 8, 6], **annotation}],
            "categories": [{"id": 18, "name": "dog"}, {"id": 17, "name": "cat"}],
        }
    )


def boxes_of(dataset):
    (sample,) = pickle.loads(pickle.dumps(dataset.samples))
    _, truth = sample.read()
    assert not truth.findings
    return [(dataset.classes.names[box.index], box.xyxy) for box in truth.boxes]


LAYOUTS = {
    "VOC": {
        "JPEGImages/a.jpg": None,
        "Annotations/a.xml": voc_xml(("dog", 4, 3, 12, 9)),
        "ImageSets/Main/val.txt": "a",
    },
    "VOC side by side": {"valid/a.jpg": None, "valid/a.xml": "\n<?xml version='1.0'?>" + voc_xml(("dog", 4, 3, 12, 9))},
    "COCO": {"val2017/a.jpg": None, "annotations/instances_val2017.json": coco(), "annotations/captions_val.json": "?"},
    "COCO per split": {"valid/a.jpg": None, "valid/_annotations.coco.json": coco("..\\x\\a.jpg")},
    "YOLO folders": {"images/val/a.jpg": None, "labels/val/a.txt": ROW, "classes.txt": "cat\ndog"},
    "YOLO side by side": {"obj/a.jpg": None, "obj/a.txt": ROW, "obj/classes.txt": "cat\ndog", "val.txt": "obj/a.jpg"},
    "Darknet": {
        "obj/a.jpg": None,
        "obj/a.txt": ROW,
        "obj.names": "cat\r\ndog\r\n\r\n",
        "list.txt": "C:\\darknet\\data\\obj\\a.jpg\r\n",
        "obj.data": "classes= 2\r\nvalid  = data/list.txt\r\n#names = x\r\nnames = data/obj.names\r\nbackup = /b/",
    },
    "Ultralytics": {
        "images/v/a.jpg": None,
        "labels/v/a.txt": ROW,
        "data.yaml": "path: ../datasets/pets\nval: images/v\ntest: # none\nnames:\n  1: dog\n  0: no\n",
    },
    "Roboflow": {
        "valid/images/a.jpg": None,
        "valid/labels/a.txt": ROW,
        "data.yaml": "val: ../valid/images\nnc: 2\nnames: ['cat', 'dog']",
    },
}


def write(root, files):
    for name, content in files.items():
        save(root / name, noise(0) if content is None else content)
    return root


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_box(tmp_path, layout):
    dataset = open_dataset(write(tmp_path, {**LAYOUTS[layout], ".DS_Store": "x"}), "val")
    assert (dataset.task, dataset.findings, boxes_of(dataset)) == ("detect", (), DOG)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_opens_from_inside_its_folder(tmp_path, monkeypatch, layout):
    monkeypatch.chdir(write(tmp_path, LAYOUTS[layout]))
    assert boxes_of(open_dataset(".", "val")) == DOG


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff1 0.5 0.5 0.5 0.5\r\n\r\n",
        "\n  1\t.5\t.5  5e-1\t.5",
        "1.0 0,5 0,5 0,5 0,5",
        "1, 0.5, 0.5, 0.5, 0.5",
        "1 0.25 0.25 0.75 0.25 0.5 0.75",
        ROW.encode("utf-16"),
    ],
)
def test_yolo_rows_as_people_save_them(tmp_path, text):
    assert boxes_of(open_dataset(write(tmp_path, {**LAYOUTS["YOLO folders"], "labels/val/a.txt": text}))) == DOG


def test_keypoints_are_not_taken_for_an_outline(tmp_path):
    files = {**LAYOUTS["Roboflow"], "valid/labels/a.txt": "1 .5 .5 .5 .5 .1 .1 2 .9 .9 2"}
    files["data.yaml"] += "\nkpt_shape: [2, 3]"
    assert boxes_of(open_dataset(write(tmp_path, files))) == DOG


def test_a_class_count_that_contradicts_the_names_is_refused(tmp_path):
    with pytest.raises(DataError, match=r"obj\.data says that there are 2 classes, and .*obj\.names names 3"):
        open_dataset(write(tmp_path, {**LAYOUTS["Darknet"], "obj.names": "a\nb\nc"}))


def test_crowds_and_areas_are_kept(tmp_path):
    write(tmp_path, {"a.jpg": None, "labels.json": coco(iscrowd=1, area=20)})
    (box,) = open_dataset(tmp_path / "labels.json").samples[0].read()[1].boxes
    assert (box.crowd, box.area) == (True, 20)


def test_errors_name_what_the_data_set_has(tmp_path):
    write(tmp_path, LAYOUTS["VOC"])
    with pytest.raises(DataError, match=r"no split named test\n  It has: val"):
        open_dataset(tmp_path, "test")
    with pytest.raises(DataError, match="has boxes, and classify needs a class per image"):
        open_dataset(tmp_path, task="classify")


def test_a_data_file_may_have_comments_and_its_empty_list_is_a_finding(tmp_path):
    save(tmp_path / "obj" / "a.jpg", noise(0))
    for name, text in {"obj/a.txt": ROW, "val.txt": "obj/a.jpg", "train.txt": "", "obj.names": "cat\ndog"}.items():
        save(tmp_path / name, text)
    text = "classes = 2 # pets\ntrain = train.txt\nvalid = val.txt  # held out\nnames = obj.names"
    dataset = open_dataset(save(tmp_path / "obj.data", text))
    assert boxes_of(dataset) == DOG
    assert [finding.problem for finding in dataset.findings] == ["train is train.txt, which holds no images"]


def test_a_labels_folder_is_read_and_not_the_json_beside_it(tmp_path):
    save(tmp_path / "images" / "a.jpg", noise(0))
    save(tmp_path / "annotations" / "instances.json", coco(bbox=[0, 0, 5, 5]))
    save(tmp_path / "classes.txt", "cat\ndog")
    assert boxes_of(open_dataset(save(tmp_path / "labels" / "a.txt", ROW).parent)) == DOG


@pytest.mark.parametrize(("text", "cause"), [("", "is empty"), ("/moved/a.jpg\n/moved/b.jpg", "none can be found")])
def test_a_list_that_leads_nowhere_says_so(tmp_path, text, cause):
    with pytest.raises(DataError, match=cause):
        open_dataset(save(tmp_path / "val.txt", text))


def test_vocs_corners_count_from_1(tmp_path):
    box = "<bndbox><xmin>1</xmin><ymin>4</ymin><xmax>16</xmax><ymax>9</ymax></bndbox>"
    write(tmp_path, {"a.jpg": None, "a.xml": f"<annotation><object><name>dog</name>{box}</object></annotation>"})
    assert boxes_of(open_dataset(tmp_path)) == [("dog", (0, 3, 16, 9))]


@pytest.mark.parametrize(("names", "number"), [("cat\n\ndog", 2), ("cat\n\ndog", 1), ("0 cat\n5 dog", 5)])
def test_a_blank_line_or_a_gap_among_the_names_shifts_no_id(tmp_path, names, number):
    files = {**LAYOUTS["YOLO folders"], "classes.txt": names, "labels/val/a.txt": f"{number}{ROW[1:]}"}
    assert boxes_of(open_dataset(write(tmp_path, files))) == DOG


def test_a_blank_line_that_the_labels_do_not_settle_is_named(tmp_path):
    files = {**LAYOUTS["YOLO folders"], "classes.txt": "cat\n\ndog\nhen", "labels/val/a.txt": f"2{ROW[1:]}"}
    with pytest.raises(DataError, match=r"classes\.txt line 2 has no name"):
        open_dataset(write(tmp_path, files))


def test_a_blank_line_does_not_matter_to_labels_that_hold_names(tmp_path):
    dataset = open_dataset(write(tmp_path, {**LAYOUTS["VOC"], "classes.txt": "cat\n\ndog"}))
    assert (boxes_of(dataset), dataset.classes.ids) == (DOG, None)
