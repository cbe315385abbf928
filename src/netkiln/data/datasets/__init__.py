"""Labelled data sets, recognised from their path. To add a layout, write a reader and give it a row in `_readers`."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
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
from netkiln.data.listing import LIST_SUFFIXES, find_images, require_some_image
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

# A reader, which returns None for a path that is not in its layout, and the tasks that it can give.
_Reader = tuple[Callable[[Path], Dataset | None], tuple[TaskName, ...]]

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


def _readers(split: str | None, wanted: Extras | None, *, above_labels: bool) -> list[_Reader]:
    """Layouts that a file spells out come before those that are told from folders alone."""
    read_coco = partial(coco.read, split=split, wanted=wanted)
    readers: list[_Reader] = [
        (partial(yolo.read_darknet, wanted=wanted), ("detect", "classify")),
        (partial(yolo.read_ultralytics, wanted=wanted), ("detect",)),
        (bonnet.read, ("segment",)),
        (n2d2.read, ("classify",)),
        (read_coco, ("detect",)),
        (idx.read, ("classify",)),
        (cifar.read, ("classify",)),
        (gtsrb.read, ("classify",)),
        (caffe_lmdb.read, ("classify", "segment")),
        (cityscapes.read, ("segment",)),
        (voc.read_boxes, ("detect",)),
        (voc.read_masks, ("segment",)),
        (lists.read_masks, ("segment",)),
        (lists.read_labels, ("classify",)),
        (partial(yolo.read_plain, wanted=wanted), ("detect",)),
        (mask_folders.read, ("segment",)),
        (text_lists.read, ("text",)),
    ]
    # A folder named labels that was asked for holds the labels, whatever lies beside it.
    return [row for row in readers if not (above_labels and row[0] in (read_coco, voc.read_boxes))]


def _pair_readers() -> list[_Reader]:
    """Not tried for another task, since classes may be named as the sides of pairs are, such as blurry and sharp."""
    files_in = cache(image_pairs.candidates_in)  # Both look at every file, so they share one walk.
    return [
        (partial(image_pairs.read_depths, files_in=files_in), ("depth",)),
        (partial(image_pairs.read_images, files_in=files_in), ("image",)),
    ]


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
    dataset = _recognise(path, task, split, wanted, _pair_readers())
    dataset = dataset or (_recognise(path, None, split, wanted) if task else None) or class_folders.read(path)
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
        dataset = _recognise(path, task, None, Extras())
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
    path: Path, task: TaskName | None, split: str | None, wanted: Extras | None, more: Sequence[_Reader] = ()
) -> Dataset | None:
    for root in _roots(path):
        # Where the path is one split's folder inside the data set, that split is all that is needed.
        needed = path.name if is_split(path.name) and root != path and path not in root.parents else split
        above_labels = path.name.lower() == "labels" and root != path
        for read, tasks in (*_readers(needed, wanted, above_labels=above_labels), *more):
            if task in (None, *tasks) and (dataset := read(root)) and (dataset := _part_under(dataset, root, path)):
                return dataset
    return None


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
