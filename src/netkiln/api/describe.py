"""Puts what the user says about a Model into its Card."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from netkiln.errors import ModelError, UsageError, warn
from netkiln.files import StrPath
from netkiln.model import Card, Model, Preprocessing
from netkiln.model.card import Task, validation_problems
from netkiln.model.documents import read_yaml
from netkiln.text import read_names, read_text

_SCALES = "Add --std 255 for pixels from 0 to 1, --std 1 for 0 to 255, or the --mean and --std of its training."


def describe(
    model: Model,
    card: Card | StrPath | None,
    *,
    task: Task | None,
    labels: StrPath | Sequence[str] | None,
    **preprocessing: Any,
) -> Model:
    """The Model with its own Card, overridden by the fields that `card` sets, overridden by the other arguments."""
    result = model.card
    if card is not None:
        given = card if isinstance(card, Card) else _read_card(Path(card))
        result = result.replace(**{name: value for name, value in given if value not in (None, ())})
    changes = {name: value for name, value in preprocessing.items() if value is not None}
    try:
        if task is not None:
            result = result.replace(task=task, decoding=result.decoding if task == "detect" else None)
        if changes:
            result = result.replace(preprocessing=_changed(model, result.preprocessing, changes))
    except ValidationError as cause:
        raise UsageError(f"the options for {model.name} are not valid", *validation_problems(cause)) from cause
    if labels is not None:
        result = result.replace(labels=_read_labels(labels))
    if result.labels != model.card.labels:
        if len(result.colors) != len(result.labels):
            result = result.replace(colors=())
        _check_label_count(model, result, os.fspath(labels) if isinstance(labels, str | os.PathLike) else "the list")
    if result.preprocessing and result.preprocessing != model.card.preprocessing:
        _check_channels(model, result.preprocessing)
    return model.with_card(result)


def _read_card(path: Path) -> Card:
    text = read_text(path, ModelError)
    if path.suffix.lower() == ".json" or text.lstrip().startswith('{"'):
        return Card.from_json(text, str(path))
    fields = read_yaml(path, ModelError)
    if isinstance(fields, dict) and isinstance(fields.get("labels"), list):
        fields["labels"] = read_yaml(path, ModelError, as_text=True).get("labels", fields["labels"])
    return Card.from_fields(fields, str(path))


def _read_labels(labels: StrPath | Sequence[str]) -> tuple[str, ...]:
    if not isinstance(labels, str | os.PathLike):
        return tuple(map(str, labels))
    if not (names := read_names(Path(labels), UsageError)):
        raise UsageError(f"{labels} holds no labels", "Write one class name on each line.")
    return names


def _input_channels(model: Model) -> int:
    if model.size is None:
        raise UsageError(f"{model.name} has no image input, so preprocessing does not apply")
    return next(iter(model.input_shapes.values()))[1]


def _changed(model: Model, known: Preprocessing | None, changes: dict[str, Any]) -> Preprocessing:
    for name in changes.keys() & {"mean", "std"}:
        changes[name] = tuple(np.ravel(changes[name]).tolist())
    if (
        "std" in changes
        and len(changes["std"]) == 3
        and all(isinstance(x, float) and 0 < x < 1 for x in changes["std"])
    ):
        warn("--mean and --std are in 0-255 units, and these look like fractions; if so, multiply them by 255")
    if known is None:
        if changes.keys() == {"resize"}:
            raise UsageError(f"{model.name} does not say how its pixels are scaled, so --resize is not enough", _SCALES)
        if not changes.keys() & {"mean", "std"}:
            warn(f"--channels without --mean or --std leaves pixels unscaled. {_SCALES}")
        known = Preprocessing(channels="gray" if _input_channels(model) == 1 else "rgb")
    return known.replace(**changes)


def _check_channels(model: Model, preprocessing: Preprocessing) -> None:
    made, wanted = 1 if preprocessing.channels == "gray" else 3, _input_channels(model)
    if made != wanted:
        raise UsageError(f"{model.name} takes {wanted} channel(s), and {preprocessing.channels} images have {made}")


def _check_label_count(model: Model, card: Card, origin: str) -> None:
    """Refuses where the Card knows the number of classes, and warns where only the output's shape suggests it."""
    count = len(card.labels)
    if card.decoding is not None:
        if count != card.decoding.classes:
            raise UsageError(f"{origin} has {count} labels, and {model.name} detects {card.decoding.classes} classes")
        return
    shapes = list(model.output_shapes.values())
    if card.task == "detect" or len(shapes) != 1 or not count:
        return
    scores = [extent for extent in shapes[0][1:] if extent != 1] or [1]
    if len(scores) == 1 and count != scores[0] and (scores[0], count) != (1, 2):
        hint = "; if its first class is a background, add a line for that" if scores[0] == count + 1 else ""
        warn(f"{origin} has {count} labels, and {model.name} gives {scores[0]} scores{hint}")
    elif card.task == "segment" and len(scores) == 3 and count not in (scores[0], scores[-1]):
        warn(f"{origin} has {count} labels, and the output of {model.name} has shape {shapes[0]}")
