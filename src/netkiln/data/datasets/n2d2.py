"""The [database] of an N2D2 INI file: DIR_Database, MNIST, CIFAR, GTSRB, and ILSVRC2012 as class folders."""

import dataclasses
import hashlib
import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from netkiln.data.datasets import cifar, gtsrb, idx
from netkiln.data.datasets.base import Classes, Dataset, Sample, given_label
from netkiln.data.ini import Ini, Section, read_ini
from netkiln.data.listing import IMAGE_SUFFIXES
from netkiln.data.paths import children, numbered_lines, subfolders
from netkiln.data.split_names import split_in
from netkiln.errors import DataError
from netkiln.keywords import Keyword

MNIST = ("MNIST_IDX_Database", "Fashion_MNIST_IDX_Database")
CIFAR = ("CIFAR10_Database", "CIFAR100_Database")
_FOLDERS, _IMAGENET, _GTSRB = "DIR_Database", "ILSVRC2012_Database", "GTSRB_DIR_Database"
# Within $N2D2_DATA.
_USUAL_PATHS = {
    MNIST[0]: "mnist",
    MNIST[1]: "mnist/fashion",
    CIFAR[0]: "cifar-10-batches-bin",
    CIFAR[1]: "cifar-100-binary",
    _GTSRB: "GTSRB",
    _IMAGENET: "ILSVRC2012",
}
_FIRST_FILES = ("data_batch_1.bin", "train.bin")
_SPLITS = ("train", "val", "test")
_FOLDER_KEYS = """Type DataPath Depth LabelName LabelDepth Learn Validation Test PerLabelPartitioning LoadMore
    EquivLabelPartitioning RandomPartitioning ValidExtensions IgnoreMasks LoadInMemory ROIFile ROIDir ROIExtension
    ROIsMargin DefaultLabel DataFileLabel CompositeLabel ForceCompositeLabel"""


def _or_replace() -> str:
    return f"Or give another data set with {Keyword('data')}."


@dataclasses.dataclass(frozen=True)
class _Folder:
    """A folder whose images have one label."""

    path: Path
    label: str
    # The section that loads it; and its split, where the layout decides that.
    section: Section
    split: str | None = None


def read(path: Path) -> Dataset | None:
    if path.suffix.lower() != ".ini" or not path.is_file():
        return None
    ini = read_ini(path)
    database = _database(ini)
    if database.text("Type") not in (_FOLDERS, _IMAGENET):
        return _with_validation(database, _published(database))
    folders = _folders(database)
    names, outputs = _classes(database, [folder.label for folder in folders])
    samples: list[Sample] = []
    for section in dict.fromkeys(folder.section for folder in folders):
        by_label: dict[str, list[Sample]] = {}
        for folder in folders:
            if folder.section is section and outputs[folder.label] >= 0:
                truth = partial(given_label, outputs[folder.label])
                found = [Sample(image, folder.split or "", truth) for image in sorted(_images(folder.path, section))]
                (samples if folder.split else by_label.setdefault(folder.label, [])).extend(found)
        samples += _partitioned(section, list(by_label.values()))
    return Dataset(path, f"N2D2 {database.text('Type')}", "classify", Classes.listed(names), tuple(samples))


def labels_of(ini: Ini) -> tuple[str, ...]:
    """The classes in the order of the network's outputs, without listing every image. Raises DataError."""
    database = _database(ini)
    if database.text("Type") in (_FOLDERS, _IMAGENET):
        return _classes(database, [folder.label for folder in _folders(database)])[0]
    return tuple("0123456789") if database.text("Type") in MNIST else _published(database).classes.names


def _database(ini: Ini) -> Section:
    if (database := ini.sections.get("database")) is None:
        raise DataError(f"{ini.path} has no [database]", f"Give a data set with {Keyword('data')}.")
    if (kind := database.text("Type")) not in (_FOLDERS, *_USUAL_PATHS):
        raise database.error(
            f"is a {kind}, which netkiln does not read",
            f"It reads {', '.join([_FOLDERS, *_USUAL_PATHS])}.",
            _or_replace(),
            key="Type",
            kind=DataError,
        )
    return database


def _root(section: Section) -> Path:
    usual = "${N2D2_DATA}/" + _USUAL_PATHS[kind] if (kind := section.text("Type", "")) in _USUAL_PATHS else None
    if (root := section.find("DataPath", usual)) is None or not root.is_dir():
        problem = f"has its data in {os.path.expandvars(section.text('DataPath', usual))}, which is not found"
        raise section.error(problem, f"Set DataPath or N2D2_DATA. {_or_replace()}", key="DataPath", kind=DataError)
    return root


def _published(database: Section) -> Dataset:
    """One of the data sets that come with their own test set."""
    kind, root = database.text("Type"), _root(database)
    if kind not in MNIST:
        _refuse_other_keys(database, f"{_FOLDER_KEYS} UseCoarse ExtractROIs")
        if database.flag("ExtractROIs") and database.integer("ROIsMargin", 0):
            problem = "has a ROIsMargin, and netkiln cuts signs out without one"
            raise database.error(problem, _or_replace(), key="ROIsMargin", kind=DataError)
    if kind in MNIST:
        dataset, wanted = idx.read(root), "IDX files"
    elif kind in CIFAR:
        dataset, wanted = cifar.read(root, coarse=database.flag("UseCoarse")), "binary version of CIFAR"
    else:
        dataset, wanted = gtsrb.read(root, cropped=database.flag("ExtractROIs")), "Final_Training/Images"
    if dataset is None:
        raise database.error(f"names {root}, which holds no {wanted}", _or_replace(), key="DataPath", kind=DataError)
    dataset = dataclasses.replace(dataset, path=database.ini.path)
    return dataset if kind in MNIST else _renumbered(database, dataset)


def _renumbered(database: Section, dataset: Dataset) -> Dataset:
    """N2D2 numbers labels as it meets them, so that CIFAR-10's first output is that of its first image: frog."""
    for finding in dataset.findings:
        if finding.file.name in _FIRST_FILES or database.text("Type") == _GTSRB:
            raise DataError(str(finding), "N2D2 numbers the classes as it meets them, so their order depends on it.")
    labels = [None if (index := _label(sample)) is None else dataset.classes.names[index] for sample in dataset.samples]
    names, outputs = _classes(database, [label for label in labels if label is not None])
    truths = {label: partial(given_label, output) for label, output in outputs.items() if output >= 0}
    samples = tuple(
        sample if label is None else dataclasses.replace(sample, read_truth=truths[label])
        for sample, label in zip(dataset.samples, labels, strict=True)
        if label is None or label in truths
    )
    return dataclasses.replace(dataset, classes=Classes.listed(names), samples=samples)


def _label(sample: Sample) -> int | None:
    return sample.read_truth((0, 0)).label


def _with_validation(database: Section, dataset: Dataset) -> Dataset:
    """Holds back a share of the learning set, which for GTSRB is that share of each class."""
    share, by_class = database.number("Validation", 0, least=0, most=1), database.text("Type") == _GTSRB
    groups: dict[int | None, list[Sample]] = {}
    for sample in _in_order(database, [sample for sample in dataset.samples if sample.split == "train"]):
        groups.setdefault(_label(sample) if by_class else None, []).append(sample)
    held_out = {id(sample) for group in groups.values() for sample in group[len(group) - round(len(group) * share) :]}
    samples = [dataclasses.replace(one, split="val") if id(one) in held_out else one for one in dataset.samples]
    return dataclasses.replace(dataset, samples=tuple(samples))


def _folders(database: Section) -> list[_Folder]:
    if database.text("Type") == _IMAGENET:
        root = _root(database)
        parts = {split_in(name): part for name, part in subfolders(root).items() if subfolders(part)}
        parts = {split: parts[split] for split in _SPLITS if split in parts} or {"train": root}
        return [
            _Folder(folder, folder.name, database, None if split == "train" else split)
            for split, part in parts.items()
            for folder in children(part)
            if folder.is_dir() and any(_images(folder, database))
        ]
    chain = [database]
    while name := chain[-1].text("LoadMore", ""):
        if (more := database.ini.sections.get(name)) is None or more in chain:
            raise chain[-1].error(f"has LoadMore={name}, which is not a further section", key="LoadMore")
        chain.append(more)
    return [folder for section in chain for folder in _labelled_folders(section)]


def _refuse_other_keys(section: Section, known: str) -> None:
    for key in section.other_keys(known.split()):
        advice = f"Delete it if it changes no image and no label. {_or_replace()}"
        raise section.error(f"has {key}, which netkiln does not read", advice, key=key, kind=DataError)


def _labelled_folders(section: Section) -> Iterator[_Folder]:
    _refuse_other_keys(section, _FOLDER_KEYS)
    for key in ("ROIFile", "ROIDir"):
        if section.text(key, ""):
            raise section.error(f"has {key}, and netkiln does not read N2D2's regions", _or_replace(), kind=DataError)
    root, prefix = _root(section), section.text("LabelName", "").strip("/")
    depth, label_depth = section.integer("Depth", 1, least=-1), section.integer("LabelDepth", 1, least=-1)
    pending, seen = [root], set()
    while pending:
        folder = pending.pop()
        parts = folder.relative_to(root).parts
        label = "/".join(filter(None, (prefix, *parts[: max(label_depth, 0)])))
        if label and any(_images(folder, section)):
            yield _Folder(folder, label, section)
        if (depth < 0 or len(parts) < depth) and folder.resolve() not in seen:
            seen.add(folder.resolve())
            pending += reversed([entry for entry in children(folder) if entry.is_dir()])


def _images(folder: Path, section: Section) -> Iterator[Path]:
    given = {f".{word.lstrip('.')}" for word in section.text("ValidExtensions", "").lower().split()}
    masks = section.text("IgnoreMasks", "").split()
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                path = Path(entry.path)
                wanted = path.suffix.lower() in (given or IMAGE_SUFFIXES) and not entry.name.startswith(".")
                if wanted and not any(fnmatchcase(path.as_posix(), mask) for mask in masks):
                    yield path
    except OSError as cause:
        raise DataError(f"{folder} cannot be read: {cause.strerror}") from cause


def _classes(database: Section, met: Sequence[str]) -> tuple[tuple[str, ...], dict[str, int]]:
    """The outputs' names, and each label's output, which is -1 for a label that is ignored."""
    labels = list(dict.fromkeys(met))
    labels = ["background", *labels] if database.flag("BackgroundClass") else labels
    targets = [section for section in database.ini.sections.values() if "LabelsMapping" in section]
    if not targets:
        return tuple(labels), {label: index for index, label in enumerate(labels)}
    if len({target.text("LabelsMapping") for target in targets}) > 1:
        raise targets[1].error("has a second LabelsMapping, and netkiln gives an image one class", kind=DataError)
    outputs = _mapped(targets[0], labels)
    names = [
        "+".join(label for label in labels if outputs[label] == output) or str(output)
        for output in range(max(outputs.values(), default=-1) + 1)
    ]
    return tuple(names), outputs


def _mapped(target: Section, labels: Sequence[str]) -> dict[str, int]:
    if (path := target.find("LabelsMapping")) is None or not path.is_file():
        raise target.error("has a LabelsMapping whose file is not found", key="LabelsMapping", kind=DataError)
    outputs: dict[str, int] = {}
    default = None
    for number, line in numbered_lines(path):
        *words, output = line.partition("#")[0].split()
        if not words or len(output) > 5 or not (output == "-1" or output.isdecimal()):
            raise DataError(f"{path} line {number} is not a label and the number of its output")
        pattern = " ".join(words).strip('"')
        default = int(output) if pattern == "default" else default
        # A lone * stands for pixels without a label. N2D2's own labels start with a slash.
        matching = [label for label in labels if pattern != "*" and fnmatchcase(label, pattern.lstrip("/"))]
        outputs |= dict.fromkeys(matching, int(output))
    if default is None and (left := [label for label in labels if label not in outputs]):
        raise DataError(f"{path} gives no output for the label {left[0]}", "Add a line for it, or one for `default`.")
    return {label: outputs.get(label, default or 0) for label in labels}


def _partitioned(section: Section, by_label: list[list[Sample]]) -> Iterator[Sample]:
    together = [sample for samples in by_label for sample in samples]
    if section.text("Type", "") == _IMAGENET:
        learn = round(len(together) * section.number("Learn", 1, least=0, most=1))
        # Spread over the classes, which come one after another.
        return _dealt(sorted(together, key=_lot), (learn, 0, len(together)))
    if not section.flag("PerLabelPartitioning", True):
        counts = section.integer("Learn"), section.integer("Validation", 0), section.integer("Test", len(together))
        if sum(counts[:2]) > len(together):
            raise section.error(f"asks for {sum(counts[:2]):,} images, and there are {len(together):,}", kind=DataError)
        return _dealt(_in_order(section, together), counts)
    learn_share, val_share = section.number("Learn", least=0, most=1), section.number("Validation", 0, least=0, most=1)
    if learn_share + val_share > 1 + 1e-9:
        raise section.error("has Learn and Validation that add up to more than 1", key="Learn", kind=DataError)
    smallest = min(map(len, by_label), default=0) if section.flag("EquivLabelPartitioning", True) else None
    dealt: list[Sample] = []
    for samples in by_label:
        count = smallest or len(samples)
        learn = int(count * learn_share + 0.5)
        val = min(int(count * val_share + 0.5), count - learn)
        dealt += _dealt(_in_order(section, samples), (learn, val, len(samples)))
    return iter(dealt)


def _in_order(section: Section, samples: list[Sample]) -> list[Sample]:
    return sorted(samples, key=_lot) if section.flag("RandomPartitioning", True) else samples


def _lot(sample: Sample) -> bytes:
    """A place in a shuffle that is the same in every run, so that no test image was ever trained on."""
    return hashlib.sha256(os.fsencode(f"{sample.path.parent.name}/{sample.path.name}#{sample.row}")).digest()


def _dealt(samples: list[Sample], counts: Sequence[int]) -> Iterator[Sample]:
    splits = (split for split, count in zip(_SPLITS, counts, strict=True) for _ in range(count))
    return (dataclasses.replace(sample, split=split) for sample, split in zip(samples, splits, strict=False))
