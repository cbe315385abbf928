"""List files: SegNet's, with an image and its mask on each line, and Caffe's, with an image and its class number."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from netkiln import limits
from netkiln.data.datasets.base import UNSPLIT, Classes, Dataset, Finding, Sample, faulty, given_label
from netkiln.data.datasets.mask_sets import Pair, infer_meaning, mask_dataset
from netkiln.data.datasets.names import find_classes
from netkiln.data.datasets.splits import split_lists
from netkiln.data.listing import LIST_SUFFIXES, is_image, listed_image
from netkiln.data.masks import MaskCode
from netkiln.data.paths import locate_or_keep, numbered_lines
from netkiln.data.split_names import split_in
from netkiln.text import whole_number

_Row = tuple[Path, int, str, Path, str]  # list, line number, split, image, the rest of the line


def read_masks(path: Path) -> Dataset | None:
    return masks_of(path, _rows(path))


def read_labels(path: Path) -> Dataset | None:
    return labels_of(path, _rows(path))


def rows_of(file: Path, split: str, prefix: str = "") -> list[_Row]:
    """`prefix` goes before each path, as Caffe's root_folder does."""
    rows = [(number, *listed_image(prefix + line, file)) for number, line in numbered_lines(file)]
    return [(file, number, split, image, prefix * is_image(Path(rest)) + rest) for number, image, rest in rows]


def masks_of(
    path: Path, rows: list[_Row], meaning: Callable[[Path, list[Pair]], tuple[Classes, MaskCode]] = infer_meaning
) -> Dataset | None:
    pairs, findings = [], []
    for file, number, split, image, rest in rows:
        if is_image(Path(rest.strip("\"'"))):
            pairs.append((image, locate_or_keep(rest, file), split))
        else:
            findings.append(Finding(file, "missing", "does not name an image and its mask", number))
    if len(pairs) < max(1, len(findings)):
        return None
    return mask_dataset(path, "SegNet list", pairs, findings, meaning(_folder(path), pairs))


def labels_of(path: Path, rows: list[_Row]) -> Dataset | None:
    written = [whole_number(rest) for *_, rest in rows]
    numbers = [label for label in written if label is not None and label < limits.CLASSES.most]
    if not numbers or 2 * len(numbers) < len(rows):
        return None
    classes = find_classes(_folder(path), used=lambda: numbers) or Classes.numbered(max(numbers) + 1)
    indices = {number: index for index, number in enumerate(classes.ids or ())}
    samples = []
    for (file, number, split, image, rest), label in zip(rows, written, strict=True):
        if label is not None and label in indices:
            samples.append(Sample(image, split, partial(given_label, indices[label])))
        else:
            finding = Finding(file, "class", f"'{rest}' is not one of the {len(classes)} class numbers", number)
            samples.append(Sample(image, split, partial(faulty, finding)))
    return Dataset(path, "class list", "classify", classes, tuple(samples))


def _folder(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def _rows(path: Path) -> list[_Row]:
    if path.is_dir():
        lists = split_lists(path)
    else:
        lists = {split_in(path.stem) or UNSPLIT: path} if path.suffix.lower() in LIST_SUFFIXES else {}
    return [row for split, file in lists.items() for row in rows_of(file, split)]
