"""Going on from a checkpoint: what the user has changed since then applies and is named, and the rest stays."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from netkiln.engines.torch import TorchNetwork
from netkiln.errors import UsageError
from netkiln.keywords import Keyword
from netkiln.model.recipe import LENGTHS, Recipe, merged
from netkiln.text import some
from netkiln.training.checkpoint import Checkpoint, Inputs
from netkiln.training.data import TrainingData
from netkiln.training.schedule import stretched

Fields = Mapping[str, Any]

# The fields of a Preprocessing that trained weights depend on.
SCALING = ("channels", "mean", "std")

REPEAT = "Resume with the command that started the run."


def edited_recipe(checkpoint: Checkpoint, now: Inputs, base: Recipe, images: int) -> Recipe:
    """The checkpoint's Recipe, with each setting that has been edited in the user's files since then.

    `base` is what a new run would start from: the model's own Recipe, else netkiln's. Earlier flags stay in force
    wherever the files are as they were.
    """
    recipe, then = checkpoint.recipe, checkpoint.inputs
    fields = base.model_dump(mode="json")
    # With no record of the files, the command is taken at its word.
    own = then.own_recipe if then else recipe.model_dump(mode="json")
    edits = _differing(own, now.own_recipe) if own and now.own_recipe else {}
    if then and then.recipe_file and now.recipe_file is not None:
        edits = merged(edits, _removed(then.recipe_file, now.recipe_file, fields))
    if "batch" in edits:
        edits["passes"] = base.passes
    if edits.keys() & {*LENGTHS, "schedule"}:
        # The schedule may have been stretched to another length than its file's.
        edits = merged(edits, {"schedule": {"span": base.schedule.span}})
        return stretched(base, recipe.changed(edits, "the edited settings"), images)
    return recipe.changed(edits, "the edited settings")


def _differing(old: Fields, new: Fields) -> dict[str, Any]:
    """The fields of `new` that have another value in `old`."""
    return {
        key: _differing(old.get(key, {}), value) if isinstance(value, Mapping) else value
        for key, value in new.items()
        if value != old.get(key)
    }


def _removed(old: Fields, new: Fields, base: Fields) -> dict[str, Any]:
    """The values in `base` of the fields that `old` sets and `new` does not."""
    fields = {}
    for key, value in old.items():
        if isinstance(value, Mapping):
            if section := _removed(value, new.get(key, {}), base[key]):
                fields[key] = section
        elif key not in new:
            fields |= {name: base[name] for name in (LENGTHS if key in LENGTHS else [key])}
    return fields


def require_same_run(checkpoint: Checkpoint, path: Path, now: Inputs, network: TorchNetwork, recipe: Recipe) -> None:
    """Raises unless the checkpoint is of this very Model, and all that the command asks for can apply to it."""
    for weight in network.weights:
        saved, shape = checkpoint.tensors.get(f"weights/{weight.name}"), tuple(network.tensor(weight).shape)
        if saved is None or tuple(saved.shape) != shape:
            found = "is not there" if saved is None else f"has shape {tuple(saved.shape)}, not {shape}"
            raise UsageError(f"{path} is of another network: {weight.name} {found}", REPEAT)
    stored = {name.removeprefix("weights/") for name in checkpoint.tensors if name.startswith("weights/")}
    if surplus := sorted(stored - {weight.name for weight in network.weights}):
        raise UsageError(f"{path} is of another network, which also has {some(surplus)}", REPEAT)
    if checkpoint.labels != (labels := network.model.card.labels):
        raise UsageError(f"{path} was trained on other classes: {some(checkpoint.labels)}, not {some(labels)}", REPEAT)
    # netkiln's own rates and decay are made for the kind that the run began with.
    if recipe.optimizer.kind != (kind := checkpoint.recipe.optimizer.kind) and not now.own_recipe:
        raise UsageError(f"{path} holds the state of {kind}, not {recipe.optimizer.kind}", REPEAT)
    if checkpoint.recipe.metric not in (None, recipe.metric):
        raise UsageError(f"{path} picked its best weights by another metric than {recipe.metric}", REPEAT)
    if (then := checkpoint.inputs) is None:
        return
    if changes := list(_changes(then.preprocessing, {name: now.preprocessing[name] for name in SCALING})):
        raise UsageError(
            f"{path} was trained with another preprocessing, and this command changes {'; '.join(changes)}",
            f"{REPEAT} For the new preprocessing, start another run from these weights.",
        )
    if then.labelled != now.labelled:
        raise UsageError(f"{path} was trained {'with' if then.labelled else 'without'} labels", REPEAT)
    if then.teacher and not now.teacher and recipe.distill.weight:
        raise UsageError(
            f"{path} was trained with a teacher, and this command names none",
            f"Add {Keyword('teacher')}, or go on without it by {Keyword('distill.weight', 0)}.",
        )
    if now.weights not in (None, then.weights):
        raise UsageError(
            f"the run in {path.parent} did not start from {now.weights}, and resuming would pass over those weights",
            "Leave them out to go on from the checkpoint, or start a run from them in another folder.",
        )


def resumed_notices(checkpoint: Checkpoint, now: Inputs, recipe: Recipe, data: TrainingData) -> Iterator[str]:
    yield f"Resuming after step {checkpoint.state.step:,}."
    if then := checkpoint.inputs:
        if then.size != now.size:
            yield f"The input's size has changed since then, from {then.size} to {now.size}."
        if changes := list(_changes(then.preprocessing, now.preprocessing)):
            yield f"The preprocessing has changed since then: {'; '.join(changes)}."
        if now.teacher not in (None, then.teacher):
            yield "The teacher is not the same as before." if then.teacher else "Until now, the run had no teacher."
        before, after = (Counter(map(str.strip, inputs.source.splitlines())) for inputs in (then, now))
        for verb, lines in (("gained", after - before), ("lost", before - after)):
            if shown := [line for line in lines if line and not line.startswith("#")]:
                yield f"The model's file has {verb} these lines since then: {some(shown, 10)}."
    if checkpoint.fingerprint != data.fingerprint:
        yield "The training images are not the same as before."
    if recipe.optimizer.kind != checkpoint.recipe.optimizer.kind:
        yield f"The state of {checkpoint.recipe.optimizer.kind} is dropped, and {recipe.optimizer.kind} starts afresh."
    if changes := list(_changes(checkpoint.recipe.model_dump(mode="json"), recipe.model_dump(mode="json"))):
        yield f"The recipe has changed since then: {'; '.join(changes)}."


def _changes(old: Fields, new: Fields, section: str = "") -> Iterator[str]:
    for key, value in _differing(old, new).items():
        if isinstance(value, Mapping):
            yield from _changes(old.get(key, {}), value, f"{section}{key}.")
        else:
            yield key if key == "layers" else f"{section}{key} from {_text(old.get(key))} to {_text(value)}"


def _text(value: object) -> str:
    if isinstance(value, list):
        return f"[{some([*map(_text, value)])}]"
    return f"{value:.7g}" if isinstance(value, float) else "none" if value is None else str(value)
