"""Where the splits are that Darknet's .data and Ultralytics' data.yaml name."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from netkiln.data.datasets.base import Dataset, Finding
from netkiln.data.listing import IMAGE_SUFFIXES, listed_image
from netkiln.data.paths import exists, is_folder, locate, numbered_lines, walk
from netkiln.data.split_names import split_in
from netkiln.errors import DataError

SPLIT_KEYS = ("train", "val", "valid", "validation", "test")
_NOTHING = (None, "", "null", "~")

_Source = tuple[str, str, Path | None]  # key, the path as written, the folder or list that it is


@dataclass(frozen=True)
class Listing:
    file: Path
    images: list[tuple[Path, str]]  # each with its split
    faults: list[tuple[str, str]]  # split, problem

    def noted_in(self, dataset: Dataset) -> Dataset:
        findings = (*(Finding(self.file, "missing", problem) for _, problem in self.faults), *dataset.findings)
        return dataclasses.replace(dataset, findings=findings, absent={**dataset.absent, **dict(self.faults)})


def images_of(source: Path) -> list[Path]:
    if source.is_dir():
        return list(walk(source, IMAGE_SUFFIXES))
    return [listed_image(line, source)[0] for _, line in numbered_lines(source)]


def listed(file: Path, sources: list[_Source]) -> Listing:
    listing, seen = Listing(file, [], []), set[tuple[Path, str]]()
    training = [(_as_path(written), source) for key, written, source in sources if key == "train" and source]
    for key, written, source in sources:
        split = split_in(key) or key
        if source is None or (split != "train" and _is_namesake(_as_path(written), source, training)):
            listing.faults.append((split, f"{key} is {written}, which does not exist"))
            continue
        if not (images := images_of(source)):
            listing.faults.append((split, f"{key} is {written}, which holds no images"))
        for image in images:
            # Repeating a training image gives it weight. In a score, each counts once.
            if split == "train" or (image, split) not in seen:
                listing.images.append((image, split))
                seen.add((image, split))
    if not listing.images:
        raise DataError(f"{file} leads to no images", *(problem for _, problem in listing.faults))
    return listing


def _is_namesake(written: Path, source: Path, training: list[tuple[Path, Path]]) -> bool:
    """Whether dropping leading folders led to the training images, from a path that was written apart from theirs."""
    if source.parts[-len(written.parts) :] == written.parts:
        return False
    return any(found.is_relative_to(source) and not theirs.is_relative_to(written) for theirs, found in training)


def ultralytics_sources(file: Path, fields: dict[str, Any]) -> list[_Source]:
    """A split lies in the data set's folder. It is looked for elsewhere only if the whole set was moved."""
    root = _root(file, fields.get("path"))
    values = {key: value if isinstance(value := fields.get(key), list) else [value] for key in SPLIT_KEYS}
    written = [(key, str(one)) for key in SPLIT_KEYS for one in values[key] if one not in _NOTHING]
    paths = [_as_path(text) for _, text in written]
    as_written = [root / path for path in paths]
    # Roboflow writes ../valid/images for the valid/images beside the file.
    inside = [root.joinpath(*path.parts[path.parts[:1] == ("..",) :]) for path in paths]
    places = max([inside, as_written] if "roboflow" in fields else [as_written, inside], key=_count_existing)
    is_moved = not _count_existing([place for place, path in zip(places, paths, strict=True) if not _is_rooted(path)])

    def find(text: str, place: Path) -> Path | None:
        if exists(place):
            return place
        may_move = _is_rooted(_as_path(text)) or (is_moved and fields.get("path") in _NOTHING)
        return locate(text, file, [root]) if may_move else None

    return [(key, text, find(text, place)) for (key, text), place in zip(written, places, strict=True)]


def _root(file: Path, written: Any) -> Path:
    if written in _NOTHING:
        return file.parent
    path = _as_path(str(written))
    if is_folder(file.parent / path):
        return file.parent / path
    if path.name == file.absolute().parent.name:
        return file.parent
    if found := locate(str(written), file):
        return found
    # Where the folder above it is here, the path is not another machine's: the data set is gone.
    if path.parent != Path("/") and is_folder(file.parent / path.parent):
        raise DataError(
            f"{file}: path is {written}, which does not exist",
            "Correct it, or delete that line if the images lie beside this file.",
        )
    return file.parent


def _as_path(written: str) -> Path:
    return Path(written.strip().replace("\\", "/"))


def _is_rooted(path: Path) -> bool:
    """Absolute, on this machine or on one with drive letters."""
    return bool(path.root) or str(path)[1:2] == ":"


def _count_existing(paths: list[Path]) -> int:
    return sum(map(exists, paths))
