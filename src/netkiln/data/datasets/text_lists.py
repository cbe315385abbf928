"""Lists with an image and its text on each line: PaddleOCR's, ICDAR's gt.txt and EasyOCR's labels.csv."""

import csv
import io
import re
from collections.abc import Iterator
from functools import partial
from itertools import dropwhile
from pathlib import Path

from netkiln import limits
from netkiln.data.datasets import class_folders
from netkiln.data.datasets.base import NO_CLASSES, UNSPLIT, Dataset, Finding, Sample, Size, Truth
from netkiln.data.listing import IMAGE_NAME, is_image
from netkiln.data.paths import children, locate_or_keep
from netkiln.data.split_names import split_in
from netkiln.errors import DataError
from netkiln.text import read_text, require_unicode, trimmed, unquoted

_Row = tuple[int, str, str]  # line number, image, text

_SUFFIXES = (".txt", ".csv", ".tsv")
# What a folder's list is called, unless it is named for its split; and what a table's column of text is.
_USUAL_NAMES = ("gt", "labels", "label")
_TEXT_HEADINGS = ("words", "word", "text", "transcription", "label", "gt")
_SEPARATOR = re.compile(r"[,;]?\s*")


def read(path: Path) -> Dataset | None:
    files = [file for file in children(path) if _is_list_name(file)] if path.is_dir() else [path]
    samples: list[Sample] = []
    findings: list[Finding] = []
    texts: set[str] = set()
    for file in (file for file in files if file.suffix.lower() in _SUFFIXES):
        text, split = read_text(file, DataError, within=limits.LABEL_FILE), split_in(file.stem) or UNSPLIT
        found = _table(text, file) if file.suffix.lower() == ".csv" else _lines(text)
        # Titles and headings come before the first image.
        rows = list(dropwhile(lambda row: not is_image(Path(row[1])), found))
        whole = {number for number, image, words in rows if words and is_image(Path(image))}
        if not whole or 2 * len(whole) < len(rows):
            continue
        require_unicode(text, file, DataError)
        for number, image, words in rows:
            if number in whole:
                samples.append(Sample(locate_or_keep(image, file), split, partial(_given_text, words)))
                texts.add(words)
            else:
                findings.append(Finding(file, "missing", "does not name an image and its text", number))
    # A list beside a folder for each class may only say each image's class again.
    if not samples or ((folders := class_folders.read(path)) and len(texts) <= len(folders.classes)):
        return None
    return Dataset(path, "text list", "text", NO_CLASSES, tuple(samples), tuple(findings))


def _is_list_name(file: Path) -> bool:
    return file.is_file() and (file.stem.lower() in _USUAL_NAMES or split_in(file.stem) is not None)


def _lines(text: str) -> Iterator[_Row]:
    """After a comma or a space, the text may be in quotes. After a tab, only where the image is too."""
    for number, line in enumerate(map(trimmed, text.split("\n")), start=1):
        image, tab, words = line.partition("\t")
        if tab:
            words = words.partition("\t")[0]
            words = unquoted(words) if image.startswith('"') else words
        elif match := IMAGE_NAME.match(line):
            image, words = match[0], _SEPARATOR.sub("", line[match.end() :], count=1)
            # ICDAR puts a backslash before a quote, where a spreadsheet doubles it.
            words = unquoted(words.replace('\\"', '""')) if words[:1] == '"' == words[-1:] else words
        if line:
            yield number, image.strip("\"' "), words


def _table(text: str, file: Path) -> Iterator[_Row]:
    """The text is in the column that is headed so, or else follows the image. EasyOCR leaves its commas unquoted."""
    lines = text.split("\n")
    delimiter = max(",;\t", key=lambda mark: sum(mark in line for line in lines))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    column: slice | None = None
    try:
        for cells in (row for row in reader if any(row)):
            place = next((index for index, cell in enumerate(cells) if is_image(Path(trimmed(cell)))), None)
            if place is not None:
                # The reader drops the space after each comma, which inside the text is a character.
                line = lines[reader.line_num - 1]
                parts = cells if '"' in line else line.split(delimiter)
                words = delimiter.join(parts[column or slice(place + 1, None)])
                yield reader.line_num, trimmed(cells[place]), trimmed(words)
                continue
            yield reader.line_num, "", ""
            at = next((index for index, cell in enumerate(cells) if trimmed(cell).lower() in _TEXT_HEADINGS), None)
            if column is None and at is not None:
                column = slice(at, None if at == len(cells) - 1 else at + 1)
    except csv.Error as cause:
        raise DataError(f"{file} line {reader.line_num} is not CSV: {cause}") from cause


def _given_text(text: str, size: Size) -> Truth:
    return Truth(text=text)
