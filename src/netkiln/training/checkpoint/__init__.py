"""A run's whole state in one safetensors file: tensors, and JSON in its header. Nothing in it is code."""

import json
import math
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from netkiln.data.datasets import Finding
from netkiln.errors import ModelError
from netkiln.files import writing
from netkiln.keywords import Keyword
from netkiln.model.recipe import Recipe
from netkiln.tasks.scoring import ClassResult, Confusion, Scores
from netkiln.training.results import Point

# Version 2 only added fields.
CHECKPOINT_VERSION = 2

_KEY = "netkiln.checkpoint"
_CONFUSION = "best/confusion"


@dataclass
class State:
    """How far a run has come."""

    step: int = 0
    images: int = 0
    # Since step one, over all sittings; and the part of that which the steps took.
    seconds: float = 0.0
    step_seconds: float = 0.0
    # Of a timed run: the time that went before step one, and that the latest scoring and saving took.
    opening_seconds: float = 0.0
    scoring_seconds: float = 0.0
    history: list[Point] = field(default_factory=list)
    # The losses since the last Point.
    losses: list[float] = field(default_factory=list)
    failed_steps: list[int] = field(default_factory=list)
    faults: list[Finding] = field(default_factory=list)
    best: Scores | None = None
    best_step: int | None = None
    # How far the weights had come before this run took them over. The seconds do not cover that part.
    first_step: int = 0
    first_images: int = 0

    @property
    def images_per_second(self) -> float:
        return (self.images - self.first_images) / self.step_seconds if self.step_seconds else 0.0

    def forget_best(self) -> None:
        """The next weights that are scored become the best. A run that was at its end has one more scoring to do."""
        self.best = self.best_step = None
        if self.history and self.history[-1].step == self.step:
            self.history[-1] = replace(self.history[-1], metrics={})


@dataclass(frozen=True)
class Inputs:
    """What the user's files and options said, in JSON's types. Resuming compares it with what they say then."""

    # The Recipe in the model's own files, and the fields that a recipe file sets. None: there is no such file.
    own_recipe: dict[str, Any] | None
    recipe_file: dict[str, Any] | None
    # The text that the Model was read from, if any.
    source: str
    size: str
    preprocessing: dict[str, Any]
    # The name of the starting weights, if the user named any.
    weights: str | None
    # The model's zoo name or full path. None: it was an object, or the file has no record.
    model: str | None = None
    # The teacher's fingerprint, and whether the data has labels.
    teacher: str | None = None
    labelled: bool = True

    def after(self, earlier: "Inputs | None") -> "Inputs":
        """A file that is not given again stays in force."""
        names = ("own_recipe", "recipe_file", "weights", "model") if earlier else ()
        return replace(self, **{name: getattr(earlier, name) for name in names if getattr(self, name) is None})


@dataclass(frozen=True)
class Checkpoint:
    recipe: Recipe
    # Of the training images, and the classes in the Model's order.
    fingerprint: str
    labels: tuple[str, ...]
    state: State
    tensors: dict[str, torch.Tensor]
    # Version 1 has none.
    inputs: Inputs | None = None


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """The old file stays whole until the new one is on the disk."""
    tensors = {name: tensor.cpu().contiguous() for name, tensor in checkpoint.tensors.items()}
    state = asdict(checkpoint.state)
    if state["best"]:
        tensors[_CONFUSION] = torch.from_numpy(np.ascontiguousarray(state["best"]["confusion"].pop("matrix")))
    header = {
        "version": CHECKPOINT_VERSION,
        "recipe": checkpoint.recipe.model_dump(mode="json"),
        "fingerprint": checkpoint.fingerprint,
        "labels": checkpoint.labels,
        "inputs": checkpoint.inputs and asdict(checkpoint.inputs),
        "state": state,
    }
    with writing(path, force=True, durable=True) as partial:
        partial.write_bytes(save(tensors, {_KEY: json.dumps(header, default=os.fspath)}))


def read_checkpoint(path: Path, *, with_tensors: bool = True) -> Checkpoint:
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[_KEY])
            if (version := header["version"]) > CHECKPOINT_VERSION:
                raise ModelError(
                    f"{path} is a version {version} checkpoint, and this netkiln reads up to {CHECKPOINT_VERSION}",
                    "Upgrade netkiln.",
                )
            names = [name for name in file.keys() if with_tensors or name == _CONFUSION]  # noqa: SIM118 (no dict)
            tensors = {name: file.get_tensor(name).clone() for name in names}
        state = _state(header["state"], tensors.pop(_CONFUSION, None))
        inputs = Inputs(**header["inputs"]) if header.get("inputs") else None
        recipe = Recipe().changed(header["recipe"], str(path))
        return Checkpoint(recipe, header["fingerprint"], tuple(header["labels"]), state, tensors, inputs)
    except (SafetensorError, OSError, KeyError, ValueError, TypeError) as cause:
        last = path.with_name("last.onnx")
        raise ModelError(
            f"{path} is damaged, or is not a netkiln checkpoint ({type(cause).__name__}: {cause})",
            f"To go on from the last scored weights, start a new run with {Keyword('weights', str(last))}",
        ) from cause


def start_branch(content: bytes, path: Path, origin: Path) -> None:
    """Makes `path` the start of a new run, which goes on from an earlier checkpoint whose bytes `origin` has kept."""
    with writing(path) as partial:
        partial.write_bytes(content)
        try:
            checkpoint = read_checkpoint(partial)
        except ModelError as cause:
            raise ModelError(cause.message.replace(str(partial), str(origin))) from cause
        checkpoint.state.forget_best()
        write_checkpoint(partial, checkpoint)


def _state(fields: dict[str, Any], confusion: torch.Tensor | None) -> State:
    state = State(**fields)
    state.history = [Point(**point) for point in fields["history"]]
    state.faults = [Finding(**fault | {"file": Path(fault["file"])}) for fault in fields["faults"]]
    if best := fields["best"]:
        classes = tuple(ClassResult(**row) for row in best["classes"])
        state.best = Scores(
            best["metrics"], classes, Confusion(tuple(best["confusion"]["labels"]), np.asarray(confusion))
        )
    if not 0 <= state.seconds < math.inf or min(state.step, state.images) < 0:
        raise ValueError("its counts are out of range")
    return state
