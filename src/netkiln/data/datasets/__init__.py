"""Labelled data sets, recognised from their path. To add a layout, write a reader and give it a row in the table."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from netkiln.data.datasets import (
    bonnet,
    caffe_lmdb,
    cifar,
    cityscapes,
    class_folders,
    coco,
    gtsrb,
    idx,
    image_pairs,
    lists,
    mask_folders,
    n2d2,
    text_lists,
    voc,
    yolo,
)
from netkiln.data.datasets.base import Classes, Dataset, Finding, Sample, TrueBox, Truth
from netkiln.data.datasets.splits import HELD_OUT, narrowed, select, with_absences
from netkiln.data.images import LIST_SUFFIXES, find_images, require_some_image
from netkiln.data.objects import Extras
from netkiln.data.paths import subfolders
from netkiln.data.split_names import is_split
from netkiln.errors import DataError
from netkiln.files import StrPath
from netkiln.task_names import TaskName

__all__ = [
    "HELD_OUT",
    "LABELS",
    "Classes",
    "Dataset",
    "Finding",
    "Sample",
    "TrueBox",
    "Truth",
    "has_labels",
    "open_dataset",
    "require_labels",
]

_Reader = Callable[[Path], Dataset | None]
_Readers = tuple[tuple[_Reader, tuple[TaskName, ...]], ...]

# Each reader, with the tasks that it can give, returns None for a path that is not in its layout.
# Layouts that a file spells out come before those that are told from folders alone.
_READERS: _Readers = (
    (yolo.read_darknet, ("detect", "classify")),
    (yolo.read_ultralytics, ("detect",)),
    (bonnet.read, ("segment",)),
    (n2d2.read, ("classify",)),
    (coco.read, ("detect",)),
    (idx.read, ("classify",)),
    (cifar.read, ("classify",)),
    (gtsrb.read, ("classify",)),
    (caffe_lmdb.read, ("classify", "segment")),
    (cityscapes.read, ("segment",)),
    (voc.read_boxes, ("detect",)),
    (voc.read_masks, ("segment",)),
    (lists.read_masks, ("segment",)),
    (lists.read_labels, ("classify",)),
    (yolo.read_plain, ("detect",)),
    (mask_folders.read, ("segment",)),
    (text_lists.read, ("text",)),
)
# Classes may be named as the sides of pairs are, such as blurry and sharp, so these are not tried for another task.
_PAIR_READERS: _Readers = ((image_pairs.read_depths, ("depth",)), (image_pairs.read_images, ("image",)))
_PART_NAMES = ("images", "img", "jpegimages", "leftimg8bit", "annotations", "labels")
LABELS = {
    "classify": "a class per image",
    "segment": "masks",
    "detect": "boxes",
    "text": "lines of text",
    "depth": "depth maps",
    "image": "pairs of images",
}
_PAIRING = {
    "depth": ["Put photos in rgb/ and their depth in depth/, under the same names."],
    "image": [
        "Put inputs and true images in LR/ and HR/, noisy/ and clean/, or input/ and target/, under the same names."
    ],
}


def open_dataset(
    path: StrPath, split: str | None = None, task: TaskName | None = None, wanted: Extras | None = None
) -> Dataset:
    """The data set at `path`: all of it, or one split, which may be HELD_OUT.

    `task` chooses where it has both boxes and masks. Of the extras that it has for each box, only those that are
    `wanted` are read, or else all.
    """
    # A folder's own name is evidence, and "." or ".." hides it.
    path = Path(path).resolve() if Path(path).name in ("", "..") else Path(path)
    if not path.exists():
        raise DataError(f"{path} does not exist")
    # Nearly any tree of images reads as class folders, so even another task's layout comes before them.
    dataset = _recognise(path, _READERS + _PAIR_READERS, task, split, wanted)
    dataset = dataset or (_recognise(path, _READERS, None, split, wanted) if task else None) or class_folders.read(path)
    if dataset is None:
        if path.is_file() and not path.stat().st_size:
            raise DataError(f"{path} is empty")
        if path.suffix.lower() in LIST_SUFFIXES:
            require_some_image(path, find_images(path))
        raise DataError(
            f"{path} is not a labelled data set in a layout that netkiln knows",
            "Those are: a folder per class, MNIST IDX, CIFAR, GTSRB, LMDB, image and mask folders, list files,",
            "Cityscapes, Bonnet, N2D2, Pascal VOC, COCO JSON, YOLO text with or without .data or data.yaml,",
            "lists of images with their text,",
            "and pairs of folders such as LR and HR, noisy and clean, input and target, or rgb and depth.",
        )
    require_labels(dataset, task or dataset.task)
    if not dataset.samples:
        raise DataError(f"{path} ({dataset.layout}) has no labelled images", *map(str, dataset.findings[:3]))
    dataset = with_absences(dataset)
    return select(dataset, split) if split else dataset


def has_labels(path: Path, task: TaskName) -> bool:
    """Whether a layout at `path` gives sound labels for this task. Folders of classes are not looked for."""
    try:
        dataset = _recognise(path, _READERS, task, None, Extras())
    except DataError:
        return False
    return dataset is not None and dataset.task == task and bool(dataset.samples)


def require_labels(dataset: Dataset, task: TaskName) -> None:
    if dataset.task != task:
        has, needs = LABELS[dataset.task], LABELS[task]
        raise DataError(
            f"{dataset.path} ({dataset.layout}) has {has}, and {task} needs {needs}", *_PAIRING.get(task, ())
        )


def _recognise(
    path: Path, readers: _Readers, task: TaskName | None, split: str | None, wanted: Extras | None
) -> Dataset | None:
    for root in _roots(path):
        # Where the path is one split's folder inside the data set, that split is all that is needed.
        needed = path.name if is_split(path.name) and root != path and path not in root.parents else split
        for read, tasks in readers:
            if path.name.lower() == "labels" and root != path and read in (coco.read, voc.read_boxes):
                continue  # The folder that was asked for holds the labels, whatever lies beside it.
            if task not in (None, *tasks):
                continue
            dataset = _told(read, needed, wanted)(root)
            if dataset and (dataset := _part_under(dataset, root, path)):
                return dataset
    return None


def _told(read: _Reader, split: str | None, wanted: Extras | None) -> _Reader:
    """The reader, with whatever more it can use."""
    if read is coco.read:
        return partial(coco.read, split=split, wanted=wanted)
    readers = yolo.read_darknet, yolo.read_ultralytics, yolo.read_plain
    return next((partial(reader, wanted=wanted) for reader in readers if reader is read), read)


def _roots(path: Path) -> Iterator[Path]:
    """Where the data set may start: inside an archive's one folder, at the path, or above images/val and the like."""
    inner = path
    while len(folders := list(subfolders(inner).values())) == 1 and folders[0].name.lower().startswith("voc"):
        inner = folders[0]
    yield inner
    if len(folders) == 1 and inner == path:
        yield folders[0]
    if len(folders) > 1 and is_split(path.name) and path.absolute().parent.name.lower() not in _PART_NAMES:
        return  # train/ with its class folders, whose neighbours may be anything
    while path.is_dir() and (is_split(path.absolute().name) or path.absolute().name.lower() in _PART_NAMES):
        path = path.parent if path.name else path.absolute().parent
        yield path


def _part_under(dataset: Dataset, root: Path, path: Path) -> Dataset | None:
    """Of a data set found above `path`, the images inside `path`; a folder of labels stands for all of them."""
    if root.absolute().is_relative_to(path.absolute()) or path.name.lower() in ("annotations", "labels"):
        return dataset
    inside = path.resolve()
    homes = {sample.path.parent for sample in dataset.samples}
    homes = {home for home in homes if home.resolve().is_relative_to(inside)}
    samples = [sample for sample in dataset.samples if sample.path.parent in homes]
    if not samples:
        return None
    return dataclasses.replace(narrowed(dataset, samples, {sample.split for sample in samples}), path=path)
