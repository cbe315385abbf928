"""MNIST's IDX files, plain or gzipped."""

import gzip
import io
import math
import re
import zlib
from functools import partial
from pathlib import Path

import numpy as np

from netkiln.data.datasets.base import UNSPLIT, Classes, Dataset, Finding, Sample, faulty, given_label
from netkiln.data.datasets.names import find_classes
from netkiln.data.paths import children, subfolders
from netkiln.data.split_names import split_in
from netkiln.errors import DataError
from netkiln.files import read_bytes
from netkiln.limits import LABEL_FILE
from netkiln.model.graph import Array
from netkiln.text import counted

_NAME = re.compile(r"(.*)(images|labels)[-.]idx[13][-.]ubyte(\.gz)?", re.IGNORECASE)
_UNSIGNED_BYTES = b"\0\0\x08"


def read(path: Path) -> Dataset | None:
    chosen = None if path.is_dir() else _NAME.fullmatch(path.name)
    if not path.is_dir() and not chosen:
        return None
    # torchvision keeps them in raw/.
    folder = path.parent if chosen else subfolders(path).get("raw", path)
    sets: dict[str, dict[str, Path]] = {}
    for file in children(folder):
        match = _NAME.fullmatch(file.name)
        if match and file.is_file() and (not chosen or match[1] == chosen[1]):
            sets.setdefault(match[1], {}).setdefault(match[2].lower(), file)
    if not sets:
        return None
    parts = {prefix: _read_part(files) for prefix, files in sets.items()}
    used = {label for _, labels in parts.values() for label in labels.tolist()}
    classes = find_classes(folder, used=lambda: used) or Classes.numbered(max(used, default=0) + 1)
    truths = {number: partial(given_label, index) for index, number in enumerate(classes.ids or ())}
    samples = []
    for prefix, (images, labels) in parts.items():
        split = split_in(prefix) or UNSPLIT
        for row, label in enumerate(labels.tolist()):
            problem = f"label {row} is {label}, and there are {len(classes)} classes"
            truth = truths.get(label) or partial(faulty, Finding(sets[prefix]["labels"], "class", problem))
            samples.append(Sample(sets[prefix]["images"], split, truth, row, images[row]))
    return Dataset(path, "MNIST IDX", "classify", classes, tuple(samples))


def _read_part(files: dict[str, Path]) -> tuple[Array, Array]:
    for kind in ("images", "labels"):
        if kind not in files:
            raise DataError(f"{next(iter(files.values()))} has no file of {kind} beside it")
    images, labels = _read_array(files["images"], 3), _read_array(files["labels"], 1)
    if len(images) != len(labels):
        raise DataError(
            f"{files['images']} has {len(images):,} images, and {files['labels']} has {len(labels):,} labels"
        )
    return images, labels


def _read_array(file: Path, rank: int) -> Array:
    content = read_bytes(file, DataError, within=LABEL_FILE)
    # By content: browsers unpack a download and keep its name.
    stream = gzip.open(io.BytesIO(content)) if content.startswith(b"\x1f\x8b") else io.BytesIO(content)  # noqa: SIM115
    start = 4 + 4 * rank
    try:
        header = stream.read(start)
        if header[:4] != _UNSIGNED_BYTES + bytes([rank]) or len(header) < start:
            raise DataError(f"{file} is not an IDX file of bytes with {counted(rank, 'dimension')}")
        shape = np.frombuffer(header, ">u4", rank, offset=4).tolist()
        size = math.prod(shape)
        LABEL_FILE.check(size, f"{file}, by its header,", error=DataError)
        # No more is unpacked than the header asks for.
        values = stream.read(size + 1)
    except (OSError, EOFError, zlib.error) as cause:
        raise DataError(f"{file} is truncated or damaged: {cause}") from cause
    if len(values) != size:
        held = "more" if len(values) > size else f"{start + len(values):,}"
        raise DataError(f"{file} has {held} bytes, and its header needs {start + size:,}")
    return np.frombuffer(values, np.uint8).reshape(shape)
