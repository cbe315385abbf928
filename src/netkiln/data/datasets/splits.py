"""The parts of a data set: telling them from names, reading them from lists, and choosing one."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

from netkiln.data.datasets.base import UNSPLIT, Dataset, Finding, Sample
from netkiln.data.listing import is_image, listed_image
from netkiln.data.paths import HOLDERS, children, numbered_lines, subfolders
from netkiln.data.split_names import is_split, split_in
from netkiln.errors import DataError
from netkiln.keywords import Keyword

UNLISTED = "unlisted"
# Stands for whichever split `held_out` chooses, before the data set is opened.
HELD_OUT = "held-out"
SCORED = ("val", "test")

_Item = TypeVar("_Item")


def split_of(path: Path, root: Path) -> str:
    """The split that the folders between `root` and a file speak of."""
    return _split_of_folder(path.parent, root)


@lru_cache(maxsize=64)
def _split_of_folder(folder: Path, root: Path) -> str:
    # In train_and_val/val, the name that is nothing but a split decides.
    names = sorted(folder.relative_to(root).parts, key=lambda name: not is_split(name))
    return next(filter(None, map(split_in, names)), UNSPLIT)


def split_lists(folder: Path) -> dict[str, Path]:
    """train.txt, val.txt and their like. trainval.txt is left out where it only repeats the two."""
    files = [file for file in children(folder) if file.suffix.lower() == ".txt" and is_split(file.stem)]
    lists: dict[str, Path] = {}
    for file in files:
        first = lists.setdefault(split := split_in(file.stem) or UNSPLIT, file)
        if first != file and list(numbered_lines(first)) != list(numbered_lines(file)):
            raise DataError(f"{first} and {file.name} both list the {split} split", "Move one of them away.")
    if "train" in lists and "val" in lists:
        lists.pop("trainval", None)
    return lists


def apply_lists(dataset: Dataset, folder: Path) -> Dataset:
    """Takes the splits from the lists in `folder`, unless the data set's folders gave them already."""
    lists = split_lists(folder) if folder.is_dir() else {}
    if not lists or dataset.splits != (UNSPLIT,):
        return dataset
    finder = _Finder(dataset)
    unpaired = {finding.file.stem for finding in dataset.findings}
    samples: list[Sample] = []
    findings = list(dataset.findings)
    for split, file in lists.items():
        for number, line in numbered_lines(file):
            image = listed_image(line, file)[0]
            found = finder.find(image, file)
            if len(found) > 1:
                both = f"{found[0].path} or {found[1].path}"
                raise DataError(f"{file} line {number}: {line} may be {both}", "Write the image's path in full.")
            if found:
                samples.append(dataclasses.replace(found[0], split=split))
            elif _stem(image) not in unpaired:
                findings.append(Finding(file, "missing", f"names {line}, which is not in the data set", number))
    listed = {sample.path for sample in samples}
    samples += [dataclasses.replace(sample, split=UNLISTED) for sample in dataset.samples if sample.path not in listed]
    return dataclasses.replace(dataset, samples=tuple(samples), findings=tuple(findings))


def _stem(image: Path) -> str:
    return image.stem if is_image(image) else image.name


class _Finder:
    """Finds the samples that a line of a list means, by as much of the end of their paths as it gives."""

    def __init__(self, dataset: Dataset) -> None:
        self._by_path = {sample.path.absolute(): sample for sample in dataset.samples}
        self._by_ending: dict[tuple[str, ...], list[Sample]] = defaultdict(list)
        self._folders: set[str] = set()
        for sample in dataset.samples:
            parts = (*sample.path.parent.relative_to(dataset.path).parts, sample.path.stem)
            self._folders.update(parts[:-1])
            for start in range(len(parts)):
                self._by_ending[parts[start:]].append(sample)

    def find(self, image: Path, file: Path) -> list[Sample]:
        if sample := self._by_path.get(image.absolute()):
            return [sample]
        folder = image.parent.relative_to(file.parent) if image.parent.is_relative_to(file.parent) else image.parent
        parts = (*folder.parts, _stem(image))
        for start in range(len(parts)):
            if found := self._by_ending.get(parts[start:]):
                # A frame that clip2 lacks is not the one of that name in clip1.
                return [] if start and parts[start - 1] in self._folders else found
        return []


def with_absences(dataset: Dataset) -> Dataset:
    """Notes each split to score on of which a folder, a list or labels are left, but no labelled image."""
    path = dataset.path
    # A path that names a split is the user's choice of it.
    if dataset.splits == (UNSPLIT,) or is_split(path.stem) or path.suffix.lower() == ".json":
        return dataset
    traces = [(_split_of_file(finding.file, dataset), finding.file) for finding in dataset.findings]
    if path.is_dir() or (dataset.splits == ("train",) and path.suffix.lower() in (".yaml", ".yml")):
        root = path if path.is_dir() else path.parent
        # Below a split's own folder, "test" may be a class.
        holders = [root, *(folder for name, folder in subfolders(root).items() if name in HOLDERS)]
        entries = (entry for holder in holders for entry in children(holder))
        traces += [(split_in(entry.stem) or UNSPLIT, entry) for entry in entries if _is_split_entry(entry)]
    lacking = set(SCORED) - set(dataset.splits)
    absent = {split: f"{trace} is there, but leads to no labelled image" for split, trace in traces if split in lacking}
    return dataclasses.replace(dataset, absent={**absent, **dataset.absent})


def _is_split_entry(entry: Path) -> bool:
    return is_split(entry.stem) and (entry.is_dir() or entry.suffix.lower() == ".txt")


def select(dataset: Dataset, split: str) -> Dataset:
    """One split, by any usual spelling. "all" is every split, and "trainval" is train with val."""
    split = held_out(dataset) if split == HELD_OUT else split
    if split.lower() == UNSPLIT:
        return dataset
    wanted = {split} if split in dataset.splits else splits_meant(split)
    if absent := sorted(wanted & dataset.absent.keys()):
        others = [name for name in dataset.splits if name not in dataset.absent]
        advice = (
            f"Restore it, or choose another with {Keyword('split')}: {', '.join(others)}." if others else "Restore it."
        )
        raise DataError(f"{dataset.path} lacks its {absent[0]} split: {dataset.absent[absent[0]]}", advice)
    samples = [sample for sample in dataset.samples if sample.split in wanted]
    if not samples:
        raise DataError(f"{dataset.path} has no split named {split}", f"It has: {', '.join(dataset.splits)}.")
    return narrowed(dataset, samples, wanted)


def splits_meant(name: str) -> set[str]:
    split = split_in(name) or name
    return {split, "train", "val"} if split == "trainval" else {split}


def narrowed(dataset: Dataset, samples: Sequence[Sample], splits: Iterable[str | None]) -> Dataset:
    """The data set with only these samples, and without the findings that plainly concern other splits."""
    kept = {UNSPLIT, *splits}
    findings = tuple(finding for finding in dataset.findings if _split_of_file(finding.file, dataset) in kept)
    absent = {split: cause for split, cause in dataset.absent.items() if split in kept}
    return dataclasses.replace(dataset, samples=tuple(samples), findings=findings, absent=absent)


def _split_of_file(file: Path, dataset: Dataset) -> str:
    root = dataset.path if dataset.path.is_dir() else dataset.path.parent
    by_folder = split_of(file, root) if file.parent.is_relative_to(root) else UNSPLIT
    return (split_in(file.stem) if is_split(file.stem) else None) or by_folder


def held_out(dataset: Dataset) -> str:
    """The split to score on when the user names none. No other stands in for one that is absent."""
    splits = dataset.splits
    chosen = next((split for split in SCORED if split in splits or split in dataset.absent), UNSPLIT)
    if chosen == UNSPLIT and len(splits) > 1 and {"train", "trainval"} & set(splits):
        raise DataError(
            f"{dataset.path} has no val or test split, and scoring everything would count its training images",
            f"Choose with {Keyword('split')}: {', '.join(dict.fromkeys((*splits, UNSPLIT)))}.",
        )
    return chosen


def spread(samples: Sequence[_Item], count: int | None) -> Sequence[_Item]:
    """At most `count`, evenly spaced, because data sets are sorted by class or by scene."""
    if count is None or count >= len(samples):
        return samples
    return [samples[place * len(samples) // count] for place in range(count)]
