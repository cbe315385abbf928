"""YOLO text, found through Darknet's .data, Ultralytics' data.yaml, a list of images, or the folders alone."""

import dataclasses
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from netkiln import limits
from netkiln.data.datasets.base import (
    UNSPLIT,
    Classes,
    Dataset,
    Finding,
    Sample,
    Size,
    Truth,
    faulty,
    given_label,
)
from netkiln.data.datasets.names import COLOR_FILES, NAME_FILES, find_classes, read_classes, read_fields, yaml_files
from netkiln.data.datasets.pairing import pair, without_image
from netkiln.data.datasets.splits import SCORED, apply_lists, split_of
from netkiln.data.datasets.yolo.formats import row_format
from netkiln.data.datasets.yolo.rows import read_truth, rows_in
from netkiln.data.datasets.yolo.sources import SPLIT_KEYS, images_of, listed, ultralytics_sources
from netkiln.data.listing import IMAGE_SUFFIXES, LIST_SUFFIXES, require_some_image
from netkiln.data.objects import Extras
from netkiln.data.paths import children, exists, is_folder, locate, numbered_lines, walk
from netkiln.data.split_names import is_split, split_in
from netkiln.errors import DataError
from netkiln.text import whole_number

_Entry = tuple[Path, Path | None, str]  # image, label file, split


def read_darknet(path: Path, wanted: Extras | None = None) -> Dataset | None:
    files = [file for file in (children(path) if path.is_dir() else [path]) if file.suffix.lower() == ".data"]
    if len(files) != 1 or not files[0].is_file():
        return None
    file = files[0]
    rows = (re.sub(r"\s[#;].*", "", line).partition("=") for _, line in numbered_lines(file))
    fields = {key.strip().lower(): value.strip() for key, _, value in rows}
    listing = listed(file, [(key, fields[key], locate(fields[key], file)) for key in SPLIT_KEYS if fields.get(key)])
    entries = _with_labels(listing.images)
    names = fields.get("labels") or fields.get("names")
    names_file = locate(names, file) if names else None
    if names and not names_file:
        raise DataError(f"{file} names its classes in {names}, which does not exist")
    count = _count(file, fields.get("classes"))
    classes = _counted(file, read_classes(names_file, count, partial(_used, entries)) if names_file else None, count)
    if classes and "labels" in fields and not any(label for _, label, _ in entries):
        samples = tuple(_classified(image, split, classes) for image, split in listing.images)
        return listing.noted_in(Dataset(file, "Darknet classes", "classify", classes, samples))
    return listing.noted_in(_dataset(file, entries, classes, _unused_labels(entries), wanted))


def read_ultralytics(path: Path, wanted: Extras | None = None) -> Dataset | None:
    for file in yaml_files(path):
        fields = read_fields(file)
        if ("names" in fields or "nc" in fields) and fields.keys() & SPLIT_KEYS:
            listing = listed(file, ultralytics_sources(file, fields))
            classes = classes_in(file, fields)
            entries = _with_labels(listing.images)
            return listing.noted_in(_dataset(file, entries, classes, _unused_labels(entries), wanted, fields))
    return None


def classes_in(file: Path, fields: dict[str, Any]) -> Classes | None:
    """From the fields of a data.yaml."""
    return _counted(file, _yaml_classes(file, fields.get("names")), _count(file, fields.get("nc")))


def read_plain(path: Path, wanted: Extras | None = None) -> Dataset | None:
    if path.is_dir():
        files = [file for file in walk(path, {".txt"}) if _may_be_labels(file)]
        pairing = pair(path, walk(path, IMAGE_SUFFIXES) if files else (), files)
        if not pairing.pairs:
            return None
        found: list[tuple[Path, Path | None]] = [*pairing.pairs, *((image, None) for image in pairing.lone_images)]
        # Pictures neither beside a labelled one nor under images/, such as masks and plots, are not part of the set.
        homes = {image.parent for image, _ in pairing.pairs}
        homes |= {image.parent for image in pairing.lone_images if "images" in image.relative_to(path).parts}
        entries = [(image, label, split_of(image, path)) for image, label in sorted(found) if image.parent in homes]
        label_homes = dict.fromkeys(label.parent for _, label in pairing.pairs)
        lone = [label for label in pairing.lone_labels if label.parent != path or path in label_homes]
        classes = find_classes(path, path / "labels", *label_homes, used=partial(_used, entries))
        return apply_lists(_dataset(path, entries, classes, without_image(lone), wanted), path)
    if path.suffix.lower() not in LIST_SUFFIXES:
        return None
    entries = _with_labels([(image, split_in(path.stem) or UNSPLIT) for image in images_of(path)])
    if not any(label for _, label, _ in entries):
        return None
    return _dataset(path, entries, find_classes(path.parent, used=partial(_used, entries)), (), wanted)


def _dataset(
    path: Path,
    entries: list[_Entry],
    classes: Classes | None,
    findings: Iterable[Finding],
    wanted: Extras | None,
    fields: dict[str, Any] | None = None,
) -> Dataset:
    labelled = {split for _, label, split in entries if label}
    if not labelled:
        require_some_image(path, [image for image, _, _ in entries])
        raise DataError(
            f"{path}: none of its {len(entries):,} images has a label file",
            f"For {entries[0][0]}, that is a .txt of the same name beside it, or under labels/ in place of images/.",
        )
    classes = classes or Classes.numbered(max(_used(entries), default=0) + 1)
    if classes.ids and classes.ids[0] and 0 in _used(entries):
        raise DataError(f"{classes.source} numbers its classes from {classes.ids[0]}, and the label files from 0")
    classes = _without_gaps(classes)
    form = row_format(path, fields or {}, [label for _, label, _ in entries if label], wanted)
    samples = (
        Sample(image, split, partial(read_truth, label, len(classes), form) if label else partial(_no_labels, image))
        for image, label, split in entries
    )
    # Each box that a model finds there would count as false.
    bare = {split: image for image, _, split in entries if split in SCORED and split not in labelled}
    absent = {split: f"no image there has a label file, such as {image}" for split, image in bare.items()}
    return Dataset(path, "YOLO text", "detect", classes, tuple(samples), tuple(findings), absent, form.extras)


def _used(entries: list[_Entry]) -> set[int]:
    return {int(row[0]) for row in rows_in(label for _, label, _ in entries if label)}


def _without_gaps(classes: Classes) -> Classes:
    """A label file's class is an index, so an id without a name becomes a class that goes by its number."""
    names = dict(zip(classes.ids or range(len(classes)), classes.names, strict=True))
    ids = range(max(names, default=-1) + 1)
    limits.CLASSES.check(len(ids), str(classes.source), error=DataError)
    return dataclasses.replace(classes, names=tuple(names.get(at, str(at)) for at in ids), ids=tuple(ids))


def _yaml_classes(file: Path, names: Any) -> Classes | None:
    if isinstance(names, dict):
        if sorted(names) != sorted(map(str, range(len(names)))):
            raise DataError(f"{file}: names must be numbered from 0 to {len(names) - 1}")
        names = [names[str(index)] for index in range(len(names))]
    if not names:
        return None
    # A class left without a name goes by its number.
    names = names if isinstance(names, list) else [names]
    return Classes.listed(tuple(" ".join(str(name).split()) or str(at) for at, name in enumerate(names)), file)


def _count(file: Path, written: Any) -> int | None:
    if (count := whole_number(str(written))) is not None:
        limits.CLASSES.check(count, file, f"It says that there are {count:,}.", error=DataError)
    return count


def _counted(file: Path, classes: Classes | None, count: int | None) -> Classes | None:
    """The classes, held against the number of them that the file states."""
    if count is None or classes is None:
        return classes if count is None else Classes.numbered(count)
    filled = _without_gaps(classes)
    if len(filled) != count:
        ids = "" if len(filled) == len(classes) else f", with ids up to {len(filled) - 1}"
        raise DataError(f"{file} says that there are {count} classes, and {classes.source} names {len(classes)}{ids}")
    return filled


def _with_labels(images: list[tuple[Path, str]]) -> list[_Entry]:
    return [(image, _label_file(image), split) for image, split in images]


def _label_file(image: Path) -> Path | None:
    folders = [image.parent]
    for above in image.parents:
        if above.name.lower() in ("images", "jpegimages"):
            folders[:0] = [above.with_name(name) / image.parent.relative_to(above) for name in ("labels", "Labels")]
            break
    files = (folder / f"{image.stem}{suffix}" for folder in folders for suffix in (".txt", ".TXT"))
    return next((file for file in files if exists(file)), None)


def _may_be_labels(file: Path) -> bool:
    name = file.name.lower()
    is_other = name in (*NAME_FILES, *COLOR_FILES) or name.startswith(("readme", "license")) or is_split(file.stem)
    return file.suffix.lower() == ".txt" and not is_other


def _unused_labels(entries: list[_Entry]) -> tuple[Finding, ...]:
    """Label files whose image is gone. One whose image is merely in no list is no fault."""
    homes = {label.parent: image.parent for image, label, _ in entries if label and is_folder(image.parent)}
    lone = []
    for label_home, image_home in homes.items():
        stems = {file.stem for file in children(image_home) if file.suffix.lower() in IMAGE_SUFFIXES}
        lone += [file for file in children(label_home) if _may_be_labels(file) and file.stem not in stems]
    return without_image(lone)


def _classified(image: Path, split: str, classes: Classes) -> Sample:
    """Darknet's rule: an image's class is the name that its path contains. The longest such name wins."""
    for text in (image.name, f"{image.parent.name}/{image.name}"):
        found = [index for index, name in enumerate(classes.names) if name in text]
        if found:
            return Sample(image, split, partial(given_label, max(found, key=lambda index: len(classes.names[index]))))
    return Sample(image, split, partial(faulty, Finding(image, "class", "has no class's name in its path")))


def _no_labels(image: Path, size: Size) -> Truth:
    return Truth(findings=(Finding(image, "missing", "has no label file, so it counts as empty", fatal=False),))
