"""Lists with an image and its text on each line: PaddleOCR's, ICDAR's gt.txt and EasyOCR's labels.csv."""

import re
from functools import partial
from pathlib import Path

from netkiln import limits
from netkiln.data.datasets.base import NO_CLASSES, UNSPLIT, Dataset, Finding, Sample, Size, Truth
from netkiln.data.images import IMAGE_NAME, is_image
from netkiln.data.paths import children, locate_or_keep
from netkiln.data.split_names import split_in
from netkiln.errors import DataError
from netkiln.text import read_text, require_unicode, trimmed, unquoted

_SEPARATOR = re.compile(r"[,;]?\s*")
_SUFFIXES = (".txt", ".csv", ".tsv")
# What a folder's list is called, unless it is named for its split.
_USUAL_NAMES = ("gt", "labels", "label")


def read(path: Path) -> Dataset | None:
    files = [file for file in children(path) if _is_list_name(file)] if path.is_dir() else [path]
    samples: list[Sample] = []
    findings: list[Finding] = []
    for file in (file for file in files if file.suffix.lower() in _SUFFIXES):
        text, split = read_text(file, DataError, within=limits.LABEL_FILE), split_in(file.stem) or UNSPLIT
        rows = [(number, *_row(line, file)) for number, line in enumerate(text.split("\n"), 1) if trimmed(line)]
        if 2 * sum(is_image(image) and bool(words) for _, image, words in rows) <= len(rows) - 1:
            continue
        require_unicode(text, file, DataError)
        for number, image, words in rows:
            if is_image(image) and words:
                samples.append(Sample(image, split, partial(_given_text, words)))
            elif is_image(image) or number != rows[0][0]:  # The first line may be a heading.
                findings.append(Finding(file, "missing", "does not name an image and its text", number))
    return Dataset(path, "text list", "text", NO_CLASSES, tuple(samples), tuple(findings)) if samples else None


def _is_list_name(file: Path) -> bool:
    return file.is_file() and (file.stem.lower() in _USUAL_NAMES or split_in(file.stem) is not None)


def _row(line: str, file: Path) -> tuple[Path, str]:
    """After a tab, the text is as it stands. After a comma or a space, it may be in quotes."""
    line = trimmed(line)
    name, tab, words = line.partition("\t")
    if not tab:
        name = match[0] if (match := IMAGE_NAME.match(line)) else line
        words = _SEPARATOR.sub("", line[len(name) :], count=1)
        # ICDAR puts a backslash before a quote, where a spreadsheet doubles it.
        words = unquoted(words.replace('\\"', '""')) if words[:1] == '"' == words[-1:] else words
    return locate_or_keep(name, file), words


def _given_text(text: str, size: Size) -> Truth:
    return Truth(text=text)
