from collections import Counter

import numpy as np
import pytest

from netkiln.data.datasets import open_dataset
from netkiln.errors import DataError

from support.n2d2 import sections, write_cifar, write_gtsrb, write_idx, write_ini
from support.toys import noise, save


def folders(root, **counts):
    for name, count in counts.items():
        (folder := root / name.replace("__", "/")).mkdir(parents=True)
        for index in range(count):
            (folder / f"{index:02}.png").touch()


def census(dataset):
    names = dataset.classes.names
    return Counter(f"{names[sample.read_truth((1, 1)).label]} {sample.split}" for sample in dataset.samples)


def database(folder, keys, **others):
    return open_dataset(write_ini(folder, sections(database=f"Type=DIR_Database | DataPath=d | {keys}", **others)))


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("Learn=0.6 | Validation=0.2", {"a train": 6, "a val": 2, "a test": 2, "b train": 6, "b val": 2, "b test": 12}),
        ("Learn=0.6 | EquivLabelPartitioning=0", {"a train": 6, "a test": 4, "b train": 12, "b test": 8}),
        (
            "PerLabelPartitioning=0 | RandomPartitioning=0 | Learn=12 | Validation=3 | Test=1",
            {"a train": 10, "b train": 2, "b val": 3, "b test": 1},
        ),
        ("Learn=1 | IgnoreMasks=*/0?.png", {"b train": 10}),
    ],
)
def test_partitions(tmp_path, keys, expected):
    folders(tmp_path / "d", a=10, b=20)
    assert census(database(tmp_path, keys)) == expected


def test_a_random_partition_is_the_same_wherever_the_data_lies(tmp_path):
    def learned(folder):
        folders(folder / "d", a=20)
        return sorted(sample.path.name for sample in database(folder, "Learn=0.5").samples if sample.split == "train")

    first = learned(tmp_path / "here")
    assert first == learned(tmp_path / "there") != [f"{index:02}.png" for index in range(10)]


def test_labels_are_numbered_in_the_order_of_their_bytes(tmp_path):
    folders(tmp_path / "d", **{"2": 1, "10": 1, "b": 1, "C": 1, "empty": 0})
    assert database(tmp_path, "Learn=1").classes.names == ("10", "2", "C", "b")


def test_depth_and_further_folders(tmp_path):
    folders(tmp_path / "d", a__x=2, a__y=2, b__x=4)
    folders(tmp_path / "more", b=3, c=3)
    dataset = database(tmp_path, "Depth=2 | Learn=1 | LoadMore=more", more="DataPath=more | Learn=0")
    assert census(dataset) == {"a train": 4, "b train": 4, "b test": 3, "c test": 3}
    assert database(tmp_path, "Depth=2 | LabelDepth=2 | Learn=1").classes.names == ("a/x", "a/y", "b/x")


def test_labels_mapping(tmp_path):
    folders(tmp_path / "d", cat=2, cow=2, dog=2, junk=2)
    (tmp_path / "map.dat").write_text("# animals\n/c* 1\njunk -1\n* -1\ndefault 0\n")
    dataset = database(tmp_path, "Learn=1", **{"fc.Target": "LabelsMapping=${NOWHERE}/map.dat"})
    assert dataset.classes.names == ("dog", "cat+cow")
    assert census(dataset) == {"dog train": 2, "cat+cow train": 4}


def test_mnist_holds_out_a_share_of_its_training_digits(tmp_path, monkeypatch):
    monkeypatch.setenv("N2D2_DATA", str(tmp_path / "data"))
    for prefix, count in (("train", 50), ("t10k", 7)):
        write_idx(tmp_path / "data/mnist", prefix, np.zeros((count, 28, 28), np.uint8), np.ones(count, np.uint8))
    dataset = open_dataset(write_ini(tmp_path / "n", sections(database="Type=MNIST_IDX_Database | Validation=0.2")))
    assert census(dataset) == {"1 train": 40, "1 val": 10, "1 test": 7}


def test_imagenet_is_read_as_class_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("N2D2_DATA", str(tmp_path))
    folders(tmp_path / "ILSVRC2012", train__n02=3, train__n01=2, val__n02=1)
    text = sections(database="Type=ILSVRC2012_Database | Learn=1.0 | BackgroundClass=1")
    dataset = open_dataset(write_ini(tmp_path, text))
    assert dataset.classes.names == ("background", "n01", "n02")
    assert census(dataset) == {"n01 train": 2, "n02 train": 3, "n02 val": 1}


@pytest.mark.parametrize(("keys", "names"), [("", ("z", "x")), (" | UseCoarse=1", ("a", "b"))])
def test_cifar_100_has_its_classes_in_the_order_that_n2d2_meets_them(tmp_path, keys, names):
    rgb, root = noise(0, 32, 32), tmp_path / "cifar-100-binary"
    save(root / "fine_label_names.txt", "x\ny\nz\n\n"), save(root / "coarse_label_names.txt", "a\nb\n")
    write_cifar(root / "train.bin", [(rgb, 0, 2), (rgb, 1, 0)] * 5), write_cifar(root / "test.bin", [(rgb, 1, 0)])
    dataset = open_dataset(write_ini(tmp_path, sections(database=f"Type=CIFAR100_Database | Validation=0.2{keys}")))
    assert dataset.classes.names == names and census(dataset)[f"{names[1]} test"] == 1
    assert Counter(sample.split for sample in dataset.samples) == {"train": 8, "val": 2, "test": 1}
    assert np.array_equal(dataset.samples[3].photo().viewable(), rgb)
    assert census(open_dataset(root)) == {"z train": 5, "x train": 5, "x test": 1}
    save(root / "test.bin", bytes(3073))
    with pytest.raises(DataError, match=r"test\.bin has 3,073 bytes"):
        open_dataset(root)


def test_classes_are_not_numbered_from_a_part_of_the_data(tmp_path):
    root = tmp_path / "cifar-10-batches-bin"
    save(root / "batches.meta.txt", "x\ny\n"), write_cifar(root / "test_batch.bin", [(noise(0, 32, 32), 1)])
    write_gtsrb(tmp_path / "GTSRB", count=1)
    next((tmp_path / "GTSRB/Final_Training/Images/00001").glob("*.csv")).unlink()
    for kind, lacking in (("CIFAR10_Database", "data_batch_1.bin"), ("GTSRB_DIR_Database", "00001")):
        with pytest.raises(DataError, match=f"(?s){lacking}.*their order depends on it"):
            open_dataset(write_ini(tmp_path, sections(database=f"Type={kind}")))


@pytest.mark.parametrize("key", ["ROIsMargin", "UseTestForValidation"])
def test_a_key_that_would_change_gtsrbs_images_is_not_passed_over(tmp_path, key):
    write_gtsrb(tmp_path / "GTSRB", count=1)
    with pytest.raises(DataError, match=key):
        open_dataset(write_ini(tmp_path, sections(database=f"Type=GTSRB_DIR_Database | ExtractROIs=1 | {key}=1")))


def test_gtsrb_holds_back_a_share_of_each_class_and_may_crop_to_the_signs(tmp_path):
    write_gtsrb(tmp_path / "GTSRB", count=5)
    dataset = open_dataset(write_ini(tmp_path, sections(database="Type=GTSRB_DIR_Database | Validation=0.2")))
    assert census(dataset) == {
        f"{n} {split}": k for n in range(3) for split, k in (("train", 4), ("val", 1), ("test", 5))
    }
    cropped = open_dataset(write_ini(tmp_path, sections(database="Type=GTSRB_DIR_Database | ExtractROIs=1")))
    assert np.array_equal(cropped.samples[0].photo().viewable(), dataset.samples[0].photo().viewable()[2:13, 1:15])
    (tmp_path / "GTSRB/GT-final_test.csv").unlink()
    with pytest.raises(DataError, match=r"lacks its test split: .*GT-final_test\.csv"):
        open_dataset(tmp_path / "GTSRB", "test")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("Type=KITTI_Database", r"line 2: \[database\] is a KITTI_Database"),
        ("Type=DIR_Database | DataPath=gone | Learn=1", r"line 3: \[database\] has its data in gone"),
    ],
)
def test_a_database_that_cannot_be_read_points_to_the_data_option(tmp_path, keys, message):
    with pytest.raises(DataError, match=f"(?s){message}.*`data`"):
        open_dataset(write_ini(tmp_path, sections(database=keys)))
