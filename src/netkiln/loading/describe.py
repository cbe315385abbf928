"""What the user says about a Model, checked and put into its Card."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from netkiln.errors import ModelError, UsageError
from netkiln.files import StrPath
from netkiln.formats.evidence import settle
from netkiln.formats.labels import read_labels_for
from netkiln.keywords import Keyword
from netkiln.model import Card, Model
from netkiln.model.card import Origin, validation_problems
from netkiln.model.documents import read_yaml
from netkiln.task_names import LayoutName, TaskName
from netkiln.tasks import require_task, task_of, task_type
from netkiln.tasks.base import Claims
from netkiln.tasks.conventions import PRESETS, in_fractions, preprocessing_of, refuse_fractions
from netkiln.text import read_text


def describe(
    model: Model,
    card: Card | StrPath | None,
    *,
    task: TaskName | None,
    layout: LayoutName | None,
    labels: StrPath | Sequence[str] | None,
    preprocess: str | None,
    **preprocessing: Any,
) -> Model:
    """The Model with its Card settled. The arguments override `card`, which overrides what the Model says itself."""
    flags = {"task": task, "decoding.layout": layout, "labels": None if labels is None else _read_labels(labels, model)}
    card = card if card is None or isinstance(card, Card) else _read_card(Path(card))
    stated = {} if card is None else card.claims(stated_only=True)
    flags |= _photo_flags(preprocess, preprocessing, (model.card.claims() | stated).get("preprocessing.channels"))
    told: list[tuple[Origin, Claims]] = [("flags", {name: value for name, value in flags.items() if value is not None})]
    if card is not None:
        told.append(("card", stated))
    said = {name: value for _, claims in reversed(told) for name, value in claims.items()}
    if model.size is None and any(name.startswith("preprocessing.") for name in said):
        raise UsageError(f"{model.name} has no image input, so preprocessing does not apply")
    try:
        settled = settle(model, told)
    except ValidationError as cause:
        raise UsageError(f"the options for {model.name} are not valid", *validation_problems(cause)) from cause
    if settled.card.preprocessing not in (None, model.card.preprocessing) and any("." in name for name in said):
        if said.get("preprocessing.white_level") != "keep":
            _check_scale(model.name, said.get("preprocessing.mean", (0,)), said.get("preprocessing.std", (1,)))
        preprocessing_of(settled)
    if layout is not None:
        require_task(settled, "detect", f"{model.name}, given {Keyword('task', task)} beside {Keyword('layout')},")
        task_of(settled)
    if said.get("labels"):
        _check_label_count(settled, os.fspath(labels) if isinstance(labels, str | os.PathLike) else "the list")
    return settled


def _photo_flags(preset: str | None, given: dict[str, Any], known_channels: str | None) -> dict[str, Any]:
    """`known_channels` are those of the Cards, which hold unless the flags or the preset name others."""
    if preset is not None and preset not in PRESETS:
        raise UsageError(f"{Keyword('preprocess', preset)} is not one of {', '.join(PRESETS)}")
    fields = dict(PRESETS[preset][0]) if preset else {}
    channels = given["channels"] or fields.get("channels", known_channels)
    if len(fields.get("mean", ())) == 3 and channels not in (None, "gray", fields.get("channels", "rgb")):
        # Each colour keeps its own figures.
        fields |= {name: fields[name][::-1] for name in ("mean", "std")}
    if preset == "raw" and given["mean"] is None and given["std"] is None:
        fields["white_level"] = "auto"
    for name, value in given.items():
        if value is not None:
            fields[name] = tuple(np.ravel(value).tolist()) if name in ("mean", "std") else value
    return {f"preprocessing.{name}": value for name, value in fields.items()}


def _check_scale(origin: str, mean: Sequence[float], std: Sequence[float]) -> None:
    refuse_fractions(origin, mean, std)
    if max(std) < 1:
        raise in_fractions(origin, mean, std)


def _read_card(path: Path) -> Card:
    text = read_text(path, ModelError)
    if "postprocessing_params" in text:
        from netkiln.formats.tensorflow import ssd_config

        return ssd_config.read_card(path)
    if path.suffix.lower() == ".json" or text.lstrip().startswith('{"'):
        return Card.from_json(text, str(path))
    fields = read_yaml(path, ModelError)
    if isinstance(fields, dict) and isinstance(fields.get("labels"), list):
        fields["labels"] = read_yaml(path, ModelError, as_text=True).get("labels", fields["labels"])
    return Card.from_fields(fields, str(path))


def _read_labels(labels: StrPath | Sequence[str], model: Model) -> tuple[str, ...]:
    if not isinstance(labels, str | os.PathLike):
        return tuple(map(str, labels))
    if not (names := read_labels_for(model, Path(labels), UsageError)):
        raise UsageError(f"{labels} holds no labels", "Write one class name on each line.")
    return names


def _check_label_count(model: Model, origin: str) -> None:
    """Labels that name the classes of no output are the wrong ones, unless the outputs are meant to stay raw."""
    card, counts = model.card, task_type(model).label_counts(model)
    if counts and len(card.labels) not in counts and not card.undecodable:
        hint = " If its first class is a background, add a line for that." * (len(card.labels) + 1 in counts)
        raise UsageError(
            f"{origin} has {len(card.labels)} labels, and {model.name} has {min(counts)} classes",
            f"Give a name for each class, in the order of its outputs.{hint}",
        )
