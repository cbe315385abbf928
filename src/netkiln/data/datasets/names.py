"""The files that name a data set's classes, and the classes of well-known data sets."""

import csv
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from netkiln.data.datasets.base import Classes
from netkiln.data.masks import Color
from netkiln.data.paths import children, numbered_lines
from netkiln.errors import DataError
from netkiln.model.documents import read_yaml
from netkiln.model.names import read_class_names
from netkiln.text import read_names, read_text, require_unicode

NAME_FILES = ("classes.txt", "class_names.txt", "synset_words.txt", "labels.txt", "names.txt", "_darknet.labels")
COLOR_FILES = ("class_dict.csv", "label_colors.txt", "labelmap.txt", "colors.txt", "colors.csv")

VOC = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable", "dog"),
    *("horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)
# SegNet's eleven classes and its void, with the colours of its tutorial.
CAMVID: dict[str, Color] = {
    "Sky": (128, 128, 128),
    "Building": (128, 0, 0),
    "Pole": (192, 192, 128),
    "Road": (128, 64, 128),
    "Pavement": (60, 40, 222),
    "Tree": (128, 128, 0),
    "SignSymbol": (192, 128, 128),
    "Fence": (64, 64, 128),
    "Car": (64, 0, 128),
    "Pedestrian": (64, 64, 0),
    "Bicyclist": (0, 128, 192),
    "Unlabelled": (0, 0, 0),
}

_CHANNEL = re.compile(r"(25[0-5]|2[0-4]\d|[01]?\d?\d)(\.0*)?")
_COLOR_ADVICE = "Write a line for each class, as in: road,128,64,128"


def voc_color(index: int) -> Color:
    """Pascal VOC's colour map: the index's bits are dealt to red, green and blue, from their top bit down."""
    red, green, blue = (
        sum((index >> (3 * place + channel) & 1) << (7 - place) for place in range(8)) for channel in range(3)
    )
    return red, green, blue


def find_file(folders: Iterable[Path], names: Sequence[str]) -> Path | None:
    """The first of `names` in the first folder that has one. A name may be a pattern."""
    for folder in folders:
        files = [file for file in children(folder) if file.is_file()] if folder.is_dir() else []
        for name in names:
            found = [file for file in files if Path(file.name.lower()).match(name)]
            if len(found) == 1:
                return found[0]
    return None


def find_classes(
    *folders: Path, darknet: bool = True, used: Callable[[], Collection[int]] | None = tuple
) -> Classes | None:
    """The classes that a file in one of the folders lists. `darknet` also accepts a .names file.

    `used` gives the ids that the labels hold. It is None for labels that hold names, which need no ids.
    """
    file = find_file(folders, (*NAME_FILES, "*.names") if darknet else NAME_FILES)
    if file is None:
        return None
    try:
        return read_classes(file, None, used or tuple)
    except DataError:
        if used or not (names := read_names(file, DataError)):
            raise
        return Classes(names, None, file)


def read_classes(file: Path, count: int | None = None, used: Callable[[], Collection[int]] = tuple) -> Classes:
    if not (names := read_class_names(file, DataError, count, used)):
        raise DataError(f"{file} names no classes")
    return Classes(tuple(names.values()), tuple(names), file)


def read_colored_classes(file: Path) -> Classes:
    """A name with its red, green and blue on each line: in either order, or as a heading of r, g and b says.

    A column headed `id` gives the numbers that masks of indices hold. Otherwise they count the lines from 0.
    """
    names: list[str] = []
    heading: list[str] = []
    ids: list[int] = []
    colors: list[Color] = []
    columns: list[int] = []
    for number, line in numbered_lines(file):
        require_unicode(line, file, DataError, number)
        # CVAT writes name:r,g,b::
        try:
            fields = _fields(re.sub(r":(\d+,\d+,\d+):.*", r",\1", line))
        except csv.Error as cause:
            raise DataError(f"{file} line {number} cannot be read: {cause}", _COLOR_ADVICE) from cause
        if not names and not any(field[:1].isdigit() for field in fields):
            if found := _color_columns(titles := [field.lower() for field in fields]):
                heading, columns = titles, found
        elif any(fields):
            name, color = _name_and_color(fields, columns)
            if not name or len(color) != 3 or not all(map(_CHANNEL.fullmatch, color)):
                raise DataError(f"{file} line {number} is not a class and its colour", _COLOR_ADVICE)
            red, green, blue = (int(channel.partition(".")[0]) for channel in color)
            number_given = dict(zip(heading, fields, strict=False)).get("id", str(len(names)))
            if not re.fullmatch(r"-?[0-9]{1,9}", number_given) or int(number_given) in ids:
                raise DataError(f"{file} line {number} has the id {number_given!r}", "Give each class its own number.")
            ids.append(int(number_given))
            names.append(name)
            colors.append((red, green, blue))
    if not names:
        raise DataError(f"{file} gives no class a colour", _COLOR_ADVICE)
    return Classes(tuple(names), tuple(ids), file, colors=tuple(colors))


def _fields(line: str) -> list[str]:
    """Split at whichever separator the line has most of."""
    separator = max(",;|", key=line.count)
    fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True)) if separator in line else line.split()
    return [field.strip() for field in fields]


def _color_columns(heading: list[str]) -> list[int]:
    """Where the name, red, green and blue are; nothing for a line that is no such heading."""
    for channels in (("r", "g", "b"), ("red", "green", "blue")):
        others = [place for place, title in enumerate(heading) if title not in (*channels, "id", "index", "")]
        if others and set(channels) <= set(heading):
            name = next((place for place in others if "name" in heading[place]), others[0])
            return [name, *map(heading.index, channels)]
    return []


def _name_and_color(fields: list[str], columns: list[int]) -> tuple[str, list[str]]:
    if columns and len(fields) > max(columns) and _CHANNEL.fullmatch(fields[columns[1]]):
        return fields[columns[0]], [fields[column] for column in columns[1:]]
    fields = [field for field in fields if field]
    if all(map(_CHANNEL.fullmatch, fields[:3])) and not all(map(_CHANNEL.fullmatch, fields[-3:])):
        return " ".join(fields[3:]), fields[:3]
    return " ".join(fields[:-3]), fields[-3:]


def read_fields(file: Path) -> dict[str, Any]:
    """A YAML file's mapping, with every scalar as text. A file of another shape has no fields."""
    fields = read_yaml(file, DataError, as_text=True)
    return fields if isinstance(fields, dict) else {}


def yaml_files(path: Path) -> list[Path]:
    """The file itself if it is YAML, or a folder's YAML files with data.yaml alone where there is one."""
    files = [file for file in (children(path) if path.is_dir() else [path]) if file.suffix.lower() in (".yaml", ".yml")]
    named = [file for file in files if file.stem.lower() in ("data", "dataset")]
    for file in named:
        # Passing over it would read the folders without their classes and splits.
        if not read_text(file, DataError).strip():
            raise DataError(f"{file} is empty", "Restore it, or remove it.")
    return named or files
