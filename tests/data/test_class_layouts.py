import gzip
import struct

import numpy as np
import pytest

from netkiln.data.datasets import open_dataset
from netkiln.errors import DataError

from support.toys import noise, save


def labels_of(dataset):
    return [dataset.classes.names[sample.read()[1].label] for sample in dataset.samples]


def photos(root, *names):
    for seed, name in enumerate(names):
        save(root / name, noise(seed))
    return root


def test_class_folders_under_splits_share_their_classes(tmp_path):
    photos(tmp_path, "train/bus/a.jpg", "train/train/a.jpg", "val/train/a.jpg")
    assert labels_of(open_dataset(tmp_path, "val")) == ["train"]
    assert labels_of(open_dataset(tmp_path / "train")) == ["bus", "train"]
    assert open_dataset(tmp_path).classes.ids is None


def test_a_splits_folder_of_images_is_no_class(tmp_path):
    photos(tmp_path, "train/cat/images/a.jpg", "train/dog/images/a.jpg", "val/images/dog/a.jpg", "test/images/a.jpg")
    dataset = open_dataset(tmp_path)
    assert (dataset.classes.names, labels_of(dataset)) == (("cat", "dog"), ["cat", "dog", "dog"])


def test_a_list_of_names_gives_folders_their_ids(tmp_path):
    photos(tmp_path, "images/n00000003/a.jpg")
    save(tmp_path / "synset_words.txt", "n00000001 tench\nn00000002 hen\nn00000003 jay, bird\n")
    assert open_dataset(tmp_path).samples[0].read()[1].label == 2


def test_case_tells_classes_apart_only_in_folders_side_by_side(tmp_path):
    pets = photos(tmp_path / "pets", "train/cat/1.jpg", "train/dog/1.jpg", "val/Cat/1.jpg")
    assert labels_of(open_dataset(pets)) == ["cat", "dog", "cat"]
    if (pets / "val" / "cat").exists():
        pytest.skip("this file system ignores case")
    assert labels_of(open_dataset(photos(tmp_path / "letters", "A/1.jpg", "B/1.jpg", "a/1.jpg"))) == ["A", "B", "a"]


def test_numbered_folders_keep_their_numbers(tmp_path):
    assert open_dataset(photos(tmp_path, "10/a.jpg", "02/a.jpg")).classes.ids == (2, 10)


def test_a_class_named_mask_is_not_a_folder_of_masks(tmp_path):
    photos(tmp_path, "mask/1.jpg", "face/1.jpg")
    assert labels_of(open_dataset(tmp_path)) == ["face", "mask"]


def test_caffes_list_of_images_and_numbers(tmp_path):
    photos(tmp_path, "x/a.jpg", "x/b.jpg")
    save(tmp_path / "labels.txt", "0 cat\n1 dog")
    assert labels_of(open_dataset(save(tmp_path / "val.txt", "x/a.jpg 1\nx/b.jpg 0"))) == ["dog", "cat"]


def test_darknet_takes_the_class_from_the_path(tmp_path):
    photos(tmp_path, "x/1_cat.jpg", "x/2_cattle.jpg")
    save(tmp_path / "labels.list", "cattle\ncat")
    save(tmp_path / "test.list", "x/1_cat.jpg\nx/2_cattle.jpg")
    data = save(tmp_path / "farm.data", "classes=2\nvalid=test.list\nlabels=labels.list")
    assert labels_of(open_dataset(data)) == ["cat", "cattle"]


def test_idx_files_plain_and_gzipped(tmp_path):
    pixels = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    content = struct.pack(">4i", 0x803, 2, 2, 3) + pixels.tobytes()
    images = save(tmp_path / "t10k-images-idx3-ubyte.gz", gzip.compress(content))
    save(tmp_path / "t10k-labels.idx1-ubyte", struct.pack(">2i", 0x801, 2) + bytes([7, 2]))
    dataset = open_dataset(tmp_path, "test")
    assert labels_of(dataset) == ["7", "2"]
    np.testing.assert_array_equal(dataset.samples[1].photo().viewable(), np.dstack([pixels[1]] * 3))
    save(images, content[:-1])
    with pytest.raises(DataError, match="has 27 bytes, and its header needs 28"):
        open_dataset(images)


@pytest.mark.parametrize("names", [("a.jpg",), ("train/a.jpg", "val/a.jpg"), ("images/a.jpg",)])
def test_images_without_labels_are_not_a_data_set(tmp_path, names):
    with pytest.raises(DataError, match="not a labelled data set"):
        open_dataset(photos(tmp_path, *names))
