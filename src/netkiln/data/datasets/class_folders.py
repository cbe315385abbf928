"""A folder per class, directly or under train/, val/ and test/."""

import unicodedata
from collections.abc import Callable
from functools import partial
from pathlib import Path

from netkiln.data.datasets.base import UNSPLIT, Classes, Dataset, Finding, Sample, faulty, given_label
from netkiln.data.datasets.names import find_classes
from netkiln.data.listing import IMAGE_SUFFIXES, is_image
from netkiln.data.paths import children, natural_order, walk
from netkiln.data.split_names import is_split, split_in

_WRAPPERS = ("images", "data")


def read(path: Path) -> Dataset | None:
    if not path.is_dir():
        return None
    root = _unwrapped(path)
    named = [(split_in(part.name) or UNSPLIT, _unwrapped(part)) for part in _folders(root) if is_split(part.name)]
    # "train" is also a class of vehicle, so a split is a folder that holds folders.
    parts = [(split, part) for split, part in named if _folders(part)]
    if not parts and all(is_split(folder.name) or folder.name.lower() in _WRAPPERS for folder in _folders(root)):
        return None
    own_split = split_in(root.name) if is_split(root.name) else None
    parts = parts or [(own_split or UNSPLIT, root)]
    folders = [(split, folder) for split, part in parts for folder in _folders(part)]
    above = [path.absolute().parent] if own_split or path.name.lower() in _WRAPPERS else []
    # Case counts only where folders side by side differ by nothing else, as the letters A and a do.
    key = _key if len({(folder.parent, _key(folder.name)) for _, folder in folders}) == len(folders) else _cased_key
    own = _from_names({folder.name for _, folder in folders}, key)
    classes = find_classes(path, root, *above, used=partial(set, own.ids) if own.ids else None) or own
    indices = _indices(classes, key)
    samples = []
    for split, folder in folders:
        index = indices.get(key(folder.name))
        for image in walk(folder, IMAGE_SUFFIXES):
            if index is None:
                finding = Finding(image, "class", f"is in {folder.name}, which {classes.source} does not list")
                samples.append(Sample(image, split, partial(faulty, finding)))
            else:
                samples.append(Sample(image, split, partial(given_label, index)))
    loose = [file for _, part in parts for file in children(part) if is_image(file)]
    if len(samples) <= len(loose):
        return None
    findings = tuple(Finding(file, "missing", "is in no class's folder") for file in loose)
    return Dataset(path, "folder per class", "classify", classes, tuple(samples), findings)


def _folders(folder: Path) -> list[Path]:
    return [entry for entry in children(folder) if entry.is_dir()]


def _unwrapped(folder: Path) -> Path:
    """A lone folder with a name such as `images` is no class, but holds the classes or unlabelled photos."""
    inside = _folders(folder)
    return inside[0] if len(inside) == 1 and inside[0].name.lower() in _WRAPPERS else folder


def _key(name: str) -> str:
    return _cased_key(name).casefold()


def _cased_key(name: str) -> str:
    # macOS stores the accents of a folder's name as characters of their own.
    return str(int(name)) if name.isdecimal() else unicodedata.normalize("NFC", name).replace("_", " ")


def _from_names(names: set[str], key: Callable[[str], str]) -> Classes:
    ordered = tuple({key(name): name for name in sorted(names, key=natural_order)}.values())
    if all(name.isdecimal() for name in ordered):
        return Classes(ordered, tuple(map(int, ordered)), named=False)
    return Classes(ordered, None)


def _indices(classes: Classes, key: Callable[[str], str]) -> dict[str, int]:
    """What a class's folder may be called: its id, the first word of its name (a WordNet id), or best, its name."""
    indices = {str(number): index for index, number in enumerate(classes.ids or ())}
    for spellings in (
        [name.split()[0] for name in classes.names],
        [name.split(",")[0] for name in classes.names],
        classes.names,
    ):
        found: dict[str, list[int]] = {}
        for index, spelling in enumerate(spellings):
            found.setdefault(key(spelling), []).append(index)
        indices |= {name: owners[0] for name, owners in found.items() if len(owners) == 1}
    return indices
