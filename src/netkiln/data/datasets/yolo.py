"""YOLO text, found through Darknet's .data, Ultralytics' data.yaml, a list of images, or the folders alone."""

import re
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from netkiln import limits
from netkiln.data.datasets.base import UNSPLIT, Classes, Dataset, Finding, Sample, faulty, given_label
from netkiln.data.datasets.names import COLOR_FILES, NAME_FILES, find_classes, read_classes, read_fields, yaml_files
from netkiln.data.datasets.pairing import pair, without_image
from netkiln.data.datasets.splits import apply_lists, is_split, split_in, split_of
from netkiln.data.datasets.yolo_labels import count_classes, no_labels, read_truth
from netkiln.data.images import IMAGE_SUFFIXES, LIST_SUFFIXES, listed_image, require_some_image
from netkiln.data.paths import children, exists, is_folder, locate, numbered_lines, walk
from netkiln.errors import DataError
from netkiln.text import whole_number

_Entry = tuple[Path, Path | None, str]  # image, label file, split
_NOTHING = (None, "", "null", "~")


def read_darknet(path: Path) -> Dataset | None:
    files = [file for file in (children(path) if path.is_dir() else [path]) if file.suffix.lower() == ".data"]
    if len(files) != 1 or not files[0].is_file():
        return None
    file = files[0]
    rows = (re.sub(r"\s[#;].*", "", line).partition("=") for _, line in numbered_lines(file))
    fields = {key.strip().lower(): value.strip() for key, _, value in rows}
    images, findings = _listed(file, [(key, fields[key]) for key in ("train", "valid", "test") if fields.get(key)])
    names = fields.get("labels") or fields.get("names")
    names_file = locate(names, file) if names else None
    if names and not names_file:
        raise DataError(f"{file} names its classes in {names}, which does not exist")
    classes = _counted(file, read_classes(names_file) if names_file else None, fields.get("classes"))
    entries = _with_labels(images)
    if classes and "labels" in fields and not any(label for _, label, _ in entries):
        samples = tuple(_classified(image, split, classes) for image, split in images)
        return Dataset(file, "Darknet classes", "classify", classes, samples, tuple(findings))
    return _dataset(file, entries, classes, [*findings, *_unused_labels(entries)])


def read_ultralytics(path: Path) -> Dataset | None:
    for file in yaml_files(path):
        fields = read_fields(file)
        if ("names" in fields or "nc" in fields) and ("train" in fields or "val" in fields):
            root = locate(str(fields.get("path", "")), file)
            parts = [(key, fields.get(key)) for key in ("train", "val", "valid", "test")]
            written = [(key, str(one)) for key, value in parts for one in _as_list(value) if one not in _NOTHING]
            images, findings = _listed(file, written, [root] if root else [])
            classes = _counted(file, _yaml_classes(file, fields.get("names")), fields.get("nc"))
            entries = _with_labels(images)
            return _dataset(file, entries, classes, [*findings, *_unused_labels(entries)], "kpt_shape" in fields)
    return None


def read_plain(path: Path) -> Dataset | None:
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
        classes = find_classes(path, path / "labels", *label_homes)
        return apply_lists(_dataset(path, entries, classes, without_image(lone)), path)
    if path.suffix.lower() not in LIST_SUFFIXES:
        return None
    entries = _with_labels([(image, split_in(path.stem) or UNSPLIT) for image in _images_of(path)])
    return _dataset(path, entries, find_classes(path.parent), ()) if any(label for _, label, _ in entries) else None


def _dataset(
    path: Path, entries: list[_Entry], classes: Classes | None, findings: Iterable[Finding], keypoints: bool = False
) -> Dataset:
    labels = [label for _, label, _ in entries if label]
    if not labels:
        require_some_image(path, [image for image, _, _ in entries])
        raise DataError(
            f"{path}: none of its {len(entries):,} images has a label file",
            f"For {entries[0][0]}, that is a .txt of the same name beside it, or under labels/ in place of images/.",
        )
    classes = classes or Classes.numbered(count_classes(labels))
    if classes.ids != tuple(range(len(classes))):
        raise DataError(f"{classes.source}: YOLO's classes are numbered from 0, without gaps")
    samples = (
        Sample(
            image, split, partial(read_truth, label, len(classes), keypoints) if label else partial(no_labels, image)
        )
        for image, label, split in entries
    )
    return Dataset(path, "YOLO text", "detect", classes, tuple(samples), tuple(findings))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _yaml_classes(file: Path, names: Any) -> Classes | None:
    if isinstance(names, dict):
        if sorted(names) != sorted(map(str, range(len(names)))):
            raise DataError(f"{file}: names must be numbered from 0 to {len(names) - 1}")
        names = [names[str(index)] for index in range(len(names))]
    if not names:
        return None
    # A class left without a name goes by its number.
    listed = (" ".join(str(name).split()) or str(index) for index, name in enumerate(_as_list(names)))
    return Classes.listed(tuple(listed), file)


def _counted(file: Path, classes: Classes | None, count: Any) -> Classes | None:
    """The classes, held against the number of them that the file states."""
    if (number := whole_number(str(count))) is None:
        return classes
    limits.CLASSES.check(number, file, f"It says that there are {number:,}.", error=DataError)
    if classes and len(classes) != number:
        raise DataError(f"{file} says that there are {count} classes, and {classes.source} names {len(classes)}")
    return classes or Classes.numbered(number)


def _images_of(source: Path) -> list[Path]:
    if source.is_dir():
        return list(walk(source, IMAGE_SUFFIXES))
    return [listed_image(line, source)[0] for _, line in numbered_lines(source)]


def _listed(
    file: Path, parts: list[tuple[str, str]], bases: Sequence[Path] = ()
) -> tuple[list[tuple[Path, str]], list[Finding]]:
    """The images of each (split, folder or list) that `file` names."""
    images, findings = [], []
    for key, written in parts:
        if source := locate(written, file, bases):
            found = _images_of(source)
            images += [(image, split_in(key) or key) for image in found]
            findings += [] if found else [Finding(file, "missing", f"{key} is {written}, which holds no images")]
        else:
            findings.append(Finding(file, "missing", f"{key} is {written}, which does not exist"))
    if not images:
        raise DataError(f"{file} leads to no images", *(finding.problem for finding in findings))
    return images, findings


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
