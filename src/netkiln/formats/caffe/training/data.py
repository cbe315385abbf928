"""The data that a train prototxt names, or the user's in its place, under the loss layer's `ignore_label`."""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from netkiln.data.datasets import Classes, Dataset, Truth, caffe_lmdb, lists, open_dataset
from netkiln.data.datasets.base import Size
from netkiln.data.datasets.mask_sets import Pair, infer_meaning
from netkiln.data.datasets.splits import split_lists
from netkiln.data.masks import IGNORE, MaskCode
from netkiln.data.paths import locate
from netkiln.errors import DataError, UsageError
from netkiln.formats.caffe.inputs import LISTS, database_of
from netkiln.formats.caffe.network import Spec
from netkiln.formats.caffe.training.phase import Phase
from netkiln.keywords import Keyword
from netkiln.tasks import task_named


def listed_data(train: Phase, test: Phase) -> Dataset:
    """Scores come from the TEST phase's list if it has its own, else from a val.txt or test.txt beside the other."""
    advice = f"Give the images and their labels with {Keyword('data')}."
    if train.data.type == "Data":
        return _stored_data(train, test, advice)
    if train.data.type not in LISTS:
        raise train.data.error("names no list of images", advice, kind=UsageError)
    if (source := locate(train.settings.source, train.path)) is None:
        raise train.data.error(f"reads {train.settings.source}, which was not found", advice, kind=DataError)
    folder = train.settings.root_folder
    files = {split: (file, folder) for split, file in split_lists(source.parent).items() if split in ("val", "test")}
    if test.data.type == train.data.type and (named := locate(test.settings.source, test.path)):
        files = files if named.samefile(source) else {"val": (named, test.settings.root_folder)}
    files = {"train": (source, folder)} | {split: row for split, row in files.items() if not row[0].samefile(source)}
    rows = [row for split, (file, prefix) in files.items() for row in lists.rows_of(file, split, prefix)]
    if train.data.type == "DenseImageData":
        dataset = lists.masks_of(source, rows, lambda root, pairs: _meaning(root, pairs, train))
    else:
        dataset = lists.labels_of(source, rows)
    if dataset is None:
        wanted = "its mask" if train.data.type == "DenseImageData" else "its class number"
        raise DataError(f"{source} does not have an image and {wanted} on each line")
    return dataset


def listed_masks(file: Path, phase: Phase) -> Dataset:
    """A list of images and masks, in place of the data layer's."""
    dataset = lists.masks_of(file, lists.rows_of(file, "train"), lambda root, pairs: _meaning(root, pairs, phase))
    if dataset is None:
        raise DataError(f"{file} does not have an image and its mask on each line")
    return dataset


def _stored_data(train: Phase, test: Phase, advice: str) -> Dataset:
    def database(spec: Spec, phase: Phase) -> Path:
        if found := database_of(spec, phase.path):
            return found
        source = spec.message.data_param.source
        problem = "is no LMDB, and LevelDB is not read" if locate(source, phase.path) else "was not found"
        raise spec.error(f"reads {source}, which {problem}", advice, kind=DataError)

    parts = {
        split: caffe_lmdb.Part(database(phase.data, phase), database(phase.masks, phase) if phase.masks else None)
        for split, phase in {"train": train, "val": test}.items()
        if phase.data.type == "Data"
    }
    if parts.get("val") == parts["train"]:
        del parts["val"]
    return caffe_lmdb.dataset_of(parts["train"].images, parts, train.classes, _void_values(train))


def _void_values(phase: Phase) -> set[int]:
    """An inference file has no loss to name one. SegNet's masks have it after the last class."""
    if phase.loss is None:
        return {phase.classes or 255, 255}
    return set() if phase.ignore_label is None else {phase.ignore_label}


def given_data(path: Path, phase: Phase) -> Dataset:
    dataset = open_dataset(path, task="segment" if phase.data.type == "DenseImageData" or phase.masks else None)
    classes = dataset.classes
    if not task_named(dataset.task).per_pixel or phase.ignore_label not in (classes.ids or ()):
        return dataset
    index = (classes.ids or ()).index(phase.ignore_label)
    if index == len(classes) - 1 == phase.classes:
        parts = {name: getattr(classes, name)[:index] for name in ("names", "ids", "colors")}
        classes = dataclasses.replace(classes, **parts)
    elif len(classes) != phase.classes:
        return dataset  # These are not the classes that the prototxt was written for.
    samples = tuple(dataclasses.replace(s, read_truth=_Ignoring(s.read_truth, index)) for s in dataset.samples)
    return dataclasses.replace(dataset, classes=classes, samples=samples)


def _meaning(root: Path, pairs: list[Pair], phase: Phase) -> tuple[Classes, MaskCode]:
    """As in Caffe, a mask's values are the network's outputs. The data's own files may name them."""
    count = phase.classes
    if count is None:
        return infer_meaning(root, pairs)
    classes = Classes.numbered(count)
    with suppress(DataError):
        found = infer_meaning(root, pairs)[0]
        if (found.ids or ())[:count] == classes.ids:
            classes = dataclasses.replace(
                found, names=found.names[:count], ids=classes.ids, colors=found.colors[:count]
            )
    ignored = dict.fromkeys(_void_values(phase), IGNORE)
    return classes, MaskCode({value: value for value in range(count)} | ignored)


@dataclass(frozen=True)
class _Ignoring:
    read: Callable[[Size], Truth]
    index: int

    def __call__(self, size: Size) -> Truth:
        truth = self.read(size)
        if truth.fault:
            return truth
        assert truth.mask is not None
        return dataclasses.replace(truth, mask=np.where(truth.mask == self.index, IGNORE, truth.mask))
