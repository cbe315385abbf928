"""No split stands in for another, and no image gets a namesake's labels."""

import json
import sys
from pathlib import Path

import pytest

from netkiln.data.datasets import coco, open_dataset
from netkiln.data.datasets.pairing import pair
from netkiln.data.datasets.splits import held_out, select
from netkiln.data.listing import find_images
from netkiln.errors import DataError

from support.toys import noise, save, stripes, voc_xml

ROW = "0 0.5 0.5 0.5 0.5"
XML = voc_xml(("dog", 4, 3, 12, 9))


def write(root, *names, **texts):
    """Each image comes with a YOLO label file if it is under images/. In the names of `texts`, _ is a dot."""
    for name in names:
        save(root / name, {".txt": ROW, ".xml": XML, ".png": stripes(0, 1)}.get(Path(name).suffix, noise(0)))
        if "images/" in name:
            save((root / name.replace("images/", "labels/")).with_suffix(".txt"), ROW)
    for name, text in texts.items():
        save(root / name.replace("_", "."), text)
    return root


def scored(path, root, **options):
    dataset = open_dataset(path, **options)
    samples = select(dataset, held_out(dataset)).samples
    return sorted(sample.path.resolve().relative_to(root).as_posix() for sample in samples)


@pytest.mark.parametrize(
    ("text", "images"),
    [
        ("train: ../train/images\nval: ../valid/images", ["set/train/images/a.jpg"]),
        ("train: images\nval: ../valid/images", ["set/images/a.jpg"]),
        ("val: ../valid/images", ["set/images/a.jpg"]),
        ("train: /old/images\nval: /old/holdout/images", ["set/images/a.jpg"]),
        ("train: images/train\nval: images/val", ["set/images/train/a.jpg", "images/val/a.jpg"]),
        ("train: images/train\nval: images/val", ["set/images/train/a.jpg", "set/val/a.jpg"]),
        ("train: images/train\nval: [images/val, images/val2]", ["set/images/train/a.jpg", "set/images/val/b.jpg"]),
        (
            "train: images/train\nval: images/val\ntest: images/test",
            ["set/images/train/a.jpg", "set/images/test/a.jpg"],
        ),
        ("path: ../gone\ntrain: train/images\nval: images", ["set/images/a.jpg"]),
        ("path: /old/gone\nval: images/val", ["images/val/a.jpg"]),
        ("train: images/train\nval: unlabelled", ["set/images/train/a.jpg", "set/unlabelled/a.jpg"]),
    ],
)
def test_a_missing_val_split_is_not_replaced(tmp_path, text, images):
    file = save(write(tmp_path, *images) / "set" / "data.yaml", f"{text}\nnames: [dog]")
    with pytest.raises(DataError, match=r"does not exist|no image there has a label file"):
        scored(file, tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "train: ../train/images\nval: ../valid/images",
        "train: train/images\nvalidation: valid/images",
        "train: /content/pets-1/train/images\nval: /content/pets-1/valid/images",
        "train: pets-1/train/images\nval: pets-1/valid/images",
        "train: train/images\nval: C:\\test\\pets\\valid\\images",
        "path: ../datasets/pets\ntrain: train/images\nval: valid/images\ntest: test/images",
        "path: set\ntrain: ../train/images\nval: ../valid/images",
        "train: train/images\nval: [valid/images, ./valid/images]",
    ],
)
def test_a_moved_set_keeps_its_splits(tmp_path, text):
    root = write(tmp_path / "set", "train/images/a.jpg", "valid/images/b.jpg", data_yaml=f"{text}\nnames: [dog]")
    assert scored(root / "data.yaml", root) == ["valid/images/b.jpg"]


def test_roboflows_paths_do_not_reach_the_export_above(tmp_path):
    text = "train: ../train/images\nval: ../valid/images\nnames: [dog]\nroboflow: {version: 1}"
    write(tmp_path, "train/images/x.jpg", "valid/images/y.jpg")
    write(tmp_path / "set", "train/images/a.jpg", "valid/images/b.jpg", data_yaml=text)
    assert scored(tmp_path / "set" / "data.yaml", tmp_path) == ["set/valid/images/b.jpg"]


@pytest.mark.parametrize(
    ("names", "texts"),
    [
        (["images/train/a.jpg", "labels/val/b.txt"], {}),
        (["images/a.jpg"], {"train_txt": "images/a.jpg", "val_txt": "images/gone.jpg"}),
        (["images/a.jpg"], {"train_txt": "images/a.jpg", "a_data": "train=train.txt\nvalid=gone/val.txt"}),
        (["images/train/a.jpg", "images/val/a.jpg"], {"data_yaml": "train: images/train\nnames: [dog]"}),
        (["train/cat/a.jpg", "train/dog/a.jpg", "val/a.jpg"], {}),
        (["train/a.jpg", "trainannot/a.png", "valannot/a.png"], {}),
        (["train/a.jpg", "train/a.xml", "valid/a.jpg"], {}),
    ],
    ids=["YOLO", "lists", "Darknet", "no key", "classes", "masks", "VOC"],
)
def test_in_no_layout_are_training_images_scored_for_a_lost_val(tmp_path, names, texts):
    with pytest.raises(DataError, match="lacks its val split"):
        scored(write(tmp_path, *names, **texts), tmp_path)
    assert open_dataset(tmp_path, "train").splits == ("train",)


def test_a_class_named_test_is_no_split(tmp_path):
    write(tmp_path, "train/test/a.jpg", "train/other/a.jpg")
    assert len(scored(tmp_path, tmp_path)) == len(scored(tmp_path / "train", tmp_path)) == 2


def test_training_images_are_not_mixed_into_a_score(tmp_path):
    write(tmp_path, "images/a.jpg", "images/b.jpg", train_txt="images/a.jpg")
    with pytest.raises(DataError, match="`split`: train, unlisted, all"):
        scored(tmp_path, tmp_path)


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("val/a.jpg", ["a.jpg"]),
        ("/old/val/cat/a.jpg", ["cat/a.jpg", "a.jpg"]),
        ("../valid/images/a.jpg", ["images/a.jpg"]),
        ("clip2/a.jpg", ["a.jpg", "clip2/b.jpg"]),
    ],
)
def test_a_listed_image_is_not_replaced_by_its_namesake(tmp_path, line, files):
    (found,) = find_images(write(tmp_path, *files, list_txt=line) / "list.txt")
    assert not found.exists()


def test_lists_tell_clips_apart(tmp_path):
    names = [f"{kind}/{clip}/1.{end}" for clip in "ab" for kind, end in (("JPEGImages", "jpg"), ("Annotations", "xml"))]
    write(tmp_path, *names, train_txt="b/1", val_txt="a/1")
    assert scored(tmp_path, tmp_path) == ["JPEGImages/a/1.jpg"]
    with pytest.raises(DataError, match=r"val\.txt line 1: 1 may be"):
        open_dataset(write(tmp_path, val_txt="1"))


def test_a_mask_that_is_named_like_a_photo_is_not_scored_as_one(tmp_path):
    assert scored(write(tmp_path, "images/val/a.jpg", "masks/val/a.png"), tmp_path) == ["images/val/a.jpg"]
    (tmp_path / "images").rename(tmp_path / "photos")
    with pytest.raises(DataError, match=r"a\.txt may label"):
        open_dataset(tmp_path, task="detect")


def test_two_lists_of_one_split_are_refused(tmp_path):
    write(tmp_path, "images/a.jpg", "images/b.jpg", val_txt="images/a.jpg", valid_txt="images/b.jpg")
    with pytest.raises(DataError, match="both list the val split"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(("task", "lists"), [("detect", "Main"), ("segment", "Segmentation")])
def test_each_year_of_a_vocdevkit_keeps_its_splits(tmp_path, task, lists):
    for year, (train, val) in {"VOC2007": "ab", "VOC2012": "ba"}.items():
        kinds = ("JPEGImages/{}.jpg", "Annotations/{}.xml", "SegmentationClass/{}.png")
        root = write(tmp_path / "VOCdevkit" / year, *(kind.format(stem) for kind in kinds for stem in "ab"))
        write(root / "ImageSets" / lists, train_txt=train, val_txt=val)
    expected = ["VOC2007/JPEGImages/b.jpg", "VOC2012/JPEGImages/a.jpg"]
    assert scored(tmp_path, tmp_path / "VOCdevkit", task=task) == expected


def coco_file(root, name, image, categories=({"id": 1, "name": "dog"},), category=1):
    annotations = [{"image_id": 1, "category_id": category, "bbox": [1, 1, 4, 4]}]
    document = {"images": [{"id": 1, "file_name": image}], "annotations": annotations, "categories": categories}
    return save(root / "annotations" / name, json.dumps(document))


def test_a_second_json_does_not_count_images_twice(tmp_path):
    first = coco_file(write(tmp_path, "val/a.jpg", "val/b.jpg"), "instances_val.json", "a.jpg")
    coco_file(tmp_path, "val_part2.json", "b.jpg")
    assert scored(tmp_path, tmp_path) == ["val/a.jpg", "val/b.jpg"]
    coco_file(tmp_path, "instances_val_fixed.json", "a.jpg")
    with pytest.raises(DataError, match="both label the val images"):
        open_dataset(tmp_path, "val")
    assert scored(first, tmp_path) == ["val/a.jpg"]


@pytest.mark.parametrize(("category", "ids"), [(1, (1,)), (0, (0, 1))])
def test_roboflows_parent_category_is_no_class_unless_it_has_boxes(tmp_path, category, ids):
    categories = [{"id": 0, "name": "pets", "supercategory": "none"}, {"id": 1, "name": "dog", "supercategory": "pets"}]
    assert open_dataset(coco_file(tmp_path, "val.json", "a.jpg", categories, category)).classes.ids == ids


@pytest.mark.parametrize(("folder", "split"), [("", "val"), ("", "held-out"), ("val2017", None)])
def test_opening_cocos_val_split_leaves_the_train_json_unread(tmp_path, monkeypatch, folder, split):
    for name in ("train", "val"):
        coco_file(write(tmp_path, f"{name}2017/a.jpg"), f"instances_{name}2017.json", "a.jpg")
    parsed = []
    monkeypatch.setattr(coco, "parse_json", lambda text, name, _: parsed.append(Path(name).name) or json.loads(text))
    assert open_dataset(tmp_path / folder, split).splits == ("val",)
    assert parsed == ["instances_val2017.json"]


def clips(root, kind, count):
    return [root / kind / f"day{clip % 2}" / f"clip{clip}" / f"{frame}.x" for clip in range(count) for frame in (1, 2)]


def test_ten_times_the_clips_are_ten_times_the_work():
    def calls(count):
        root, events = Path(f"set{count}"), []
        images, labels = clips(root, "images", count), clips(root, "labels", count)
        sys.setprofile(lambda *_: events.append(None))
        try:
            pairing = pair(root, images, labels[::-1])
        finally:
            sys.setprofile(None)
        assert sorted(pairing.pairs) == sorted(zip(images, labels, strict=True))
        return len(events)

    assert calls(100) < 12 * calls(10)


def test_a_frame_does_not_get_the_label_of_another_clip():
    images, labels = clips(Path("set"), "images", 2), clips(Path("set"), "labels", 2)
    pairing = pair(Path("set"), images[:3], [labels[0], *labels[2:]])
    assert (pairing.lone_images, pairing.lone_labels) == ([images[1]], [labels[3]])
