"""COCO JSON boxes, masks and keypoints: annotations/instances_*.json, or one JSON file in each split's folder."""

import dataclasses
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from netkiln.data.datasets.base import UNSPLIT, Classes, Dataset, Finding, Sample, Size, TrueBox, Truth
from netkiln.data.datasets.boxes import WrittenBox, checked_pixel_boxes
from netkiln.data.datasets.splits import HELD_OUT, SCORED, splits_meant
from netkiln.data.objects import Extras
from netkiln.data.paths import children, locate_or_keep, subfolders
from netkiln.data.split_names import is_split, split_in
from netkiln.errors import DataError
from netkiln.files import read_bytes
from netkiln.limits import LABEL_FILE
from netkiln.model.documents import parse_json
from netkiln.text import read_text

# COCO's other annotations, which have the same outline.
_NOT_BOXES = ("captions", "panoptic", "stuff", "image_info")
_KEYPOINTS = "person_keypoints"
_HOLDERS = ("images", "data", "jpegimages", "img", "imgs")
# What a field raises that is absent, of another type, or an infinite number.
_MISFITS = (KeyError, TypeError, ValueError, AttributeError, OverflowError)


def read(path: Path, split: str | None = None, wanted: Extras | None = None) -> Dataset | None:
    """Where `split` has files of its own, the others are not parsed: COCO's train JSON takes gigabytes."""
    files = _candidates(path)
    # COCO labels its people twice: among the instances, and again with keypoints.
    files = [
        file for file in files if file.name.lower().startswith(_KEYPOINTS) == bool(wanted and wanted.keypoints)
    ] or files
    choices = [{name} for name in SCORED] if split == HELD_OUT else [splits_meant(split)] if split else []
    choices = [] if split == UNSPLIT else choices
    for chosen in (*([file for file in files if _split_of(file) in splits] for splits in choices), files):
        if documents := [(file, document) for file in chosen if (document := _load(file, path))]:
            return _dataset(path, documents, wanted)
    return None


def _dataset(path: Path, documents: list[tuple[Path, dict[str, Any]]], wanted: Extras | None) -> Dataset:
    categories: dict[int, str] = {}
    for file, document in documents:
        _add_categories(categories, file, document)
    for number in _parents([document for _, document in documents]):
        del categories[number]
    ids = tuple(sorted(categories))
    classes = Classes(tuple(categories[number] for number in ids), ids, documents[0][0])
    indices = {number: index for index, number in enumerate(ids)}
    extras = _extras([document for _, document in documents], wanted)
    samples: list[Sample] = []
    findings: list[Finding] = []
    owners: dict[tuple[Path, str], Path] = {}
    for file, document in documents:
        try:
            found = _samples(file, document, indices, extras, findings)
        except _MISFITS as cause:
            raise DataError(f"{file}: each image needs an id and a file_name ({cause!r})") from cause
        _claim(file, found, owners)
        samples += found
    return Dataset(path, "COCO JSON", "detect", classes, tuple(samples), tuple(findings), extras=extras)


def _extras(documents: list[dict[str, Any]], wanted: Extras | None) -> Extras:
    """What the data has of what is wanted."""
    entries = (entry for document in documents for entry in document["annotations"] if isinstance(entry, dict))
    outlined = [bool(entry.get("segmentation")) for entry in entries]
    # Labelling tools leave a few outlines among plain boxes.
    masks = any(outlined) and (sum(outlined) >= len(outlined) / 2 if wanted is None else wanted.masks)
    counted = documents if wanted is None or wanted.keypoints else []
    return Extras(masks, max((count for one in counted for count in _keypoint_counts(one).values()), default=0))


def _keypoint_counts(document: dict[str, Any]) -> dict[str, int]:
    """By category id: as many as the category names, or else as its first annotation has."""
    counts: dict[str, int] = {}
    for entries, key, values in ((document["categories"], "id", 1), (document["annotations"], "category_id", 3)):
        for entry in entries:
            if isinstance(entry, dict) and isinstance(points := entry.get("keypoints"), list) and points:
                counts.setdefault(str(entry.get(key)), len(points) // values)
    return counts


def _claim(file: Path, samples: list[Sample], owners: dict[tuple[Path, str], Path]) -> None:
    """Files may share a split as its parts, but not as two versions of it."""
    split = _split_of(file)
    rival = next(
        (other for other in set(owners.values()) if _split_of(other) == split and _years_differ(file, other)), None
    )
    for sample in samples:
        first = owners.setdefault((sample.path.absolute(), split), file)
        rival = rival or (first if first != file else None)
    if rival:
        raise DataError(
            f"{rival} and {file} both label the {split} images", "Give the one that you mean as the data set."
        )


def _years_differ(file: Path, other: Path) -> bool:
    """COCO's 2017 splits are its 2014 images under other names."""
    return len({year for one in (file, other) for year in re.findall(r"(?<=[a-z])201[47]$", one.stem)}) > 1


def _parents(documents: list[dict[str, Any]]) -> set[int]:
    """Roboflow lists the project as a category above the real ones, and gives it no box."""
    entries = [entry for document in documents for entry in document["categories"]]
    above = {str(entry.get("supercategory")) for entry in entries}
    tops = {
        int(entry["id"]) for entry in entries if entry.get("supercategory") == "none" and str(entry["name"]) in above
    }
    boxes = (box for document in documents if tops for box in document["annotations"] if isinstance(box, dict))
    used = {str(box.get("category_id")) for box in boxes}
    return {number for number in tops if str(number) not in used}


def _split_of(file: Path) -> str:
    folder = file.absolute().parent.name
    own = split_in(folder) if is_split(folder) else None
    return split_in(file.stem) or own or UNSPLIT


def _candidates(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] if path.suffix.lower() == ".json" else []
    folders = [path, *(folder for name, folder in subfolders(path).items() if name == "annotations" or is_split(name))]
    files = [file for folder in folders for file in children(folder) if file.suffix.lower() == ".json"]
    return [file for file in files if not file.name.lower().startswith(_NOT_BOXES)]


def _load(file: Path, asked: Path) -> dict[str, Any] | None:
    """The document. JSON of another kind is passed over, unless it was asked for or is named as COCO's are."""
    required = file == asked or file.name.lower().startswith(("instances", "_annotations"))
    if not required and b'"categories"' not in read_bytes(file, DataError, within=LABEL_FILE).replace(b"\0", b""):
        return None
    document = parse_json(read_text(file, DataError, within=LABEL_FILE), str(file), DataError)
    keys = ("images", "annotations", "categories")
    if isinstance(document, dict) and all(isinstance(document.get(key), list) for key in keys):
        return document
    if required:
        raise DataError(f"{file} is not a COCO file", "That has lists named images, annotations and categories.")
    return None


def _add_categories(categories: dict[int, str], file: Path, document: dict[str, Any]) -> None:
    try:
        found = [(int(entry["id"]), str(entry["name"] or entry["id"]).strip()) for entry in document["categories"]]
    except _MISFITS as cause:
        raise DataError(f"{file}: each category needs an id and a name ({cause!r})") from cause
    for number, name in found:
        if categories.setdefault(number, name) != name:
            raise DataError(f"{file}: category {number} is {name} here, and {categories[number]} elsewhere")


def _samples(
    file: Path, document: dict[str, Any], indices: Mapping[int, int], extras: Extras, findings: list[Finding]
) -> list[Sample]:
    counts = _keypoint_counts(document) if extras.keypoints else {}
    entries: dict[str, list[WrittenBox | Finding]] = {str(image["id"]): [] for image in document["images"]}
    if len(entries) < len(document["images"]):
        raise DataError(f"{file}: two images have the same id, so their boxes cannot be told apart")
    for position, annotation in enumerate(document["annotations"]):
        name, image_id = f"annotation {annotation.get('id', position)}", str(annotation.get("image_id"))
        if image_id in entries:
            entry = _box(file, name, annotation, indices)
            entries[image_id].append(_with_extras(file, entry, annotation, extras, counts))
        else:
            findings.append(Finding(file, "missing", f"{name} is for image {image_id}, which is not listed"))
    split = _split_of(file)
    folders = _image_folders(file, split)
    samples = []
    for image in document["images"]:
        path = locate_or_keep(image["file_name"], file, folders)
        stated = int(image.get("width") or 0), int(image.get("height") or 0)
        samples.append(Sample(path, split, partial(_read_truth, file, path, entries[str(image["id"])], stated)))
    return samples


def _image_folders(file: Path, split: str) -> list[Path]:
    """Where the images may be, the split's own folders first. Of val2014 and val2017, the file's name picks one."""
    root = file.absolute().parent.parent if file.parent.name.lower() in ("annotations", "") else file.parent
    general = [folder for base in (file.parent, root) for name, folder in subfolders(base).items() if name in _HOLDERS]
    own = [folder for base in (root, *general) for name, folder in subfolders(base).items() if split_in(name) == split]
    own.sort(key=lambda folder: folder.name not in file.stem)
    return [*own, *(folder / "images" for folder in own), *general, root]


def _box(file: Path, name: str, annotation: dict[str, Any], indices: Mapping[int, int]) -> WrittenBox | Finding:
    try:
        category = int(annotation["category_id"])
        left, top, width, height = map(float, annotation["bbox"])
        area = float(annotation.get("area") or 0) or None
        crowd = bool(int(annotation.get("iscrowd") or 0))
    except _MISFITS:
        return Finding(file, "unreadable", f"{name} needs a category_id and a bbox of four numbers")
    if category not in indices:
        return Finding(file, "class", f"{name} has category {category}, which is not listed")
    box = TrueBox(indices[category], (left, top, left + width, top + height), crowd=crowd, area=area)
    return WrittenBox(box, name=name)


def _with_extras(
    file: Path, entry: WrittenBox | Finding, annotation: dict[str, Any], extras: Extras, counts: Mapping[str, int]
) -> WrittenBox | Finding:
    if isinstance(entry, WrittenBox) and extras.masks:
        entry = dataclasses.replace(entry, segmentation=annotation.get("segmentation") or [])
    if isinstance(entry, WrittenBox) and extras.keypoints:
        points, count = annotation.get("keypoints") or [], counts.get(str(annotation["category_id"]), 0)
        if not isinstance(points, list) or len(points) not in (0, 3 * count):
            return Finding(file, "shape", f"{entry.name} needs x, y and visibility for each of its {count} keypoints")
        # A category with fewer keypoints than another leaves the rest without labels.
        entry = dataclasses.replace(entry, keypoints=points + [0] * (3 * extras.keypoints - len(points)))
    return entry


def _read_truth(file: Path, image: Path, entries: list[WrittenBox | Finding], stated: Size, size: Size) -> Truth:
    truth = checked_pixel_boxes(file, entries, stated, size)
    # One file holds every image's boxes, often on one line, so the image's name is what locates a fault.
    findings = (dataclasses.replace(found, problem=f"{image.name}: {found.problem}") for found in truth.findings)
    return dataclasses.replace(truth, findings=tuple(findings))
