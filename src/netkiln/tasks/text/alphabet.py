"""Which character each class of a text reader writes, and which class is the blank that writes none."""

import math
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from netkiln.errors import UsageError
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.model.card import Origin
from netkiln.model.graph import Array
from netkiln.tasks.base import Evidence
from netkiln.tasks.probing import outputs_on_blank

# An alphabet may also hold a few names, such as <unk>.
_SINGLE_SHARE = 0.8
# Alone in its file, a word that is shorter than the ten digits names a detector's one class.
_NAME = re.compile(r"[\w -]{,9}")


class Table(NamedTuple):
    steps: int
    classes: int
    classes_first: bool

    def read(self, output: Array) -> Array:
        """Steps x classes."""
        return output.reshape(-1, self.steps).T if self.classes_first else output.reshape(self.steps, -1)


def tables_of(model: Model, characters: int | None = None) -> list[Table]:
    """Each way to read the first output. An alphabet of so many `characters` may lack the blank, and a last space."""
    shape = next(iter(model.output_shapes.values()))
    sides = [side for side in shape if side > 1]
    if len(sides) != 2 or model.size is None:
        return []
    tables = [Table(sides[0], sides[1], classes_first=False), Table(sides[1], sides[0], classes_first=True)]
    # A detector's candidates and a segmenter's pixels are far more than the steps along a line.
    tables = [table for table in tables if table.steps <= max(model.size)]
    return [table for table in tables if characters is None or 0 < characters <= table.classes <= characters + 2]


def alphabet_in(text: str) -> tuple[str, ...]:
    """Characters, one on each line or all on one. A line with nothing on it is a space, which editors strip."""
    lines = text.rstrip("\n").split("\n")
    if len(lines) == 1:
        return () if _NAME.fullmatch(lines[0]) else tuple(lines[0])
    return tuple(line if len(line) == 1 else line.strip(" \t") or " " for line in lines)


def is_alphabet(labels: Sequence[str]) -> bool:
    return len(labels) > 1 and sum(len(label) == 1 for label in labels) >= math.floor(_SINGLE_SHARE * len(labels))


def blank_of(
    model: Model, table: Table, labels: Sequence[str], found: Evidence
) -> tuple[Origin, Literal["first", "last"]]:
    """The end of the alphabet that has a name such as <blank>; or else the class that a white image gets."""
    if len(labels) == table.classes and (len(labels[0]) > 1) != (len(labels[-1]) > 1):
        return "labels", "first" if len(labels[0]) > 1 else "last"
    mean, std = found.scale()
    if not (outputs := outputs_on_blank(model, (255 - mean) / std)):
        return "default", "first"
    best = table.read(outputs[0]).argmax(axis=1)
    if np.mean(best == table.classes - 1) > 0.5:
        return "graph", "last"
    return "graph" if np.mean(best == 0) > 0.5 else "default", "first"


def symbols_of(model: Model, classes: int, blank: int) -> tuple[str, ...]:
    """What each class writes."""
    symbols = list(model.card.labels)
    if len(symbols) == classes and len(symbols[blank]) == 1 and model.card.origins.get("blank") == "default":
        raise UsageError(
            f"the alphabet of {model.name} has a character for each class, and nothing shows which is the blank",
            f"Leave the blank out of {Keyword('labels')}, or give it a name such as <blank>.",
            f"If the network was not trained by CTC, {Keyword('task', 'raw')} gives its scores.",
        )
    if len(symbols) == classes - 2 and (blank or " " in symbols):
        raise UsageError(
            f"{model.name} has {classes - 1:,} classes beside the blank, and its alphabet has {len(symbols):,}",
            f"Add the missing one to {Keyword('labels')}. Keras puts [UNK] first.",
        )
    # PaddleOCR leaves the space, which is its last class, out of its lists.
    symbols += [" "] * (len(symbols) == classes - 2)
    symbols[blank : blank + (len(symbols) == classes)] = [""]
    return tuple(symbols)
