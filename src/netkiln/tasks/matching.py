"""Which of the data's classes each of a model's classes is: by name, else by id, and never by a folder's rank."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from netkiln.data.datasets import Dataset
from netkiln.errors import DataError
from netkiln.keywords import Keyword
from netkiln.model.graph import Array
from netkiln.tasks import task_named
from netkiln.text import some

_SYNONYMS = {
    # Pascal VOC and COCO
    "aeroplane": "airplane",
    "motorbike": "motorcycle",
    "sofa": "couch",
    "tvmonitor": "tv",
    "hairdrier": "hairdryer",
    # CamVid and Cityscapes
    "pavement": "sidewalk",
    "tree": "vegetation",
    "signsymbol": "trafficsign",
    "pedestrian": "person",
    "bicyclist": "rider",
}
_NONE = ("background", "???")
_WORDNET_ID = re.compile(r"n\d{8}(?!\d)")


def _advice() -> str:
    return f"Give {Keyword('labels')}: a file that names the model's classes in its order, as the data spells them."


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", _WORDNET_ID.sub("", unicodedata.normalize("NFC", name)).casefold())


def _wordnet_id(name: str) -> str:
    match = _WORDNET_ID.match(name)
    return match[0] if match else ""


def _first_name(name: str) -> str:
    first = _plain(name).partition(",")[0]
    return _SYNONYMS.get(first, first)


# From the strictest to the loosest. Each pairs only what those before it left over.
_SPELLINGS: tuple[Callable[[str], str], ...] = (str.strip, _wordnet_id, _plain, _first_name)


def match_classes(model: str, labels: Sequence[str], dataset: Dataset, *, named: bool) -> Array:
    """For each label, the index of its class in the data, or -1. `named` is False where the labels are made up."""
    if not (classes := dataset.classes):
        return np.zeros(0, int)
    if named and (classes.named or set(classes.names) <= set(labels)):
        to_data = by_name(labels, classes.names)
        if any(index >= 0 and _plain(label) != "background" for label, index in zip(labels, to_data, strict=True)):
            _refuse_misspellings(to_data, model, labels, dataset)
            return to_data
        if not all(label.isdecimal() for label in labels):
            raise DataError(
                f"{dataset.path} and {model} have no class in common",
                f"The data has {some(classes.names)}; the model has {some(labels)}.",
                _advice(),
            )
    return _by_id(model, labels, dataset)


def by_name(labels: Sequence[str], names: Sequence[str]) -> Array:
    to_data = np.full(len(labels), -1)
    for spell in _SPELLINGS:
        groups: dict[str, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for index in np.flatnonzero(to_data < 0).tolist():
            groups[spell(labels[index])][0].append(index)
        for index in np.setdiff1d(np.arange(len(names)), to_data).tolist():
            groups[spell(names[index])][1].append(index)
        for key, (own, theirs) in groups.items():
            # Several labels may name one class. Namesakes, such as ImageNet's two cranes, pair in order.
            if key and len(theirs) in (1, len(own)):
                to_data[own] = theirs
    return to_data


def _refuse_misspellings(to_data: Array, model: str, labels: Sequence[str], dataset: Dataset) -> None:
    """Like names at one place of two lists may be one class or two, and the score differs with the choice."""
    names, matched = dataset.classes.names, set(to_data.tolist())
    left = (
        [at for at in range(len(labels)) if to_data[at] < 0 and at not in matched] if len(labels) == len(names) else []
    )
    alike = [at for at in left if difflib.SequenceMatcher(None, _plain(labels[at]), _plain(names[at])).ratio() >= 0.7]
    if pairs := some([f"{labels[at]} and {names[at]}" for at in alike], 3):
        raise DataError(
            f"{model} and {dataset.path} may spell classes differently: {pairs}",
            _advice(),
            "If they are different classes, give the model's a name that is plainly different.",
        )


def _by_id(model: str, labels: Sequence[str], dataset: Dataset) -> Array:
    count = len(labels)
    classes, ids = dataset.classes, dataset.classes.ids
    if ids is None:
        raise DataError(f"{model} has no class names, and {dataset.path} has only names, in no order", _advice())
    # A list of as many classes as the model has, numbered from 1 or with gaps, as COCO's 80 are.
    if len(ids) == count <= max(ids) and classes.named:
        return np.argsort(ids)
    # Masks without a list of names may end in a void class, as CamVid's do.
    per_pixel = task_named(dataset.task).per_pixel
    ends_in_void = per_pixel and not classes.named and max(ids) == count
    # A model may have one class past the data's: a mask's void, or one that unnamed data happens not to show.
    # But that class may also be a background in front, which would shift all the others.
    may_shift = not per_pixel and 0 in ids and (classes.named or count == 1001 or _plain(labels[0]) in _NONE)
    if (max(ids) >= count and not ends_in_void) or count > max(ids) + (1 if may_shift else 2):
        raise DataError(
            f"{dataset.path} has {len(ids):,} classes, numbered {min(ids)} to {max(ids)}, and {model} has {count:,}",
            _advice()
            if classes.named
            else f"Name the classes of both: classes.txt in the data set, and {Keyword('labels')}.",
        )
    indices = {number: index for index, number in enumerate(ids)}
    return np.array([indices.get(number, -1) for number in range(count)])
