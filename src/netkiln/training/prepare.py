"""All that is settled before step one: the Model, the Recipe, the memory that they need."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator
from rich.filesize import decimal

from netkiln.engines.torch import TorchNetwork, Weight
from netkiln.errors import TrainingError, UnsupportedError, UsageError
from netkiln.keywords import Keyword
from netkiln.model import Model, Preprocessing
from netkiln.model.bfloat16 import has_bfloats
from netkiln.model.graph import name_of
from netkiln.model.recipe import LENGTHS, Recipe
from netkiln.ops import PRODUCTS
from netkiln.passes.cut import cut
from netkiln.passes.dequantize import dequantized
from netkiln.passes.integer import is_quantized
from netkiln.passes.size import set_size
from netkiln.task_names import TaskName
from netkiln.tasks import scorer_of, task_named, task_type
from netkiln.tasks.conventions import PRESETS, image_size_of, preprocessing_of
from netkiln.tasks.matching import by_name
from netkiln.text import some
from netkiln.training import defaults, memory
from netkiln.training.data import TrainingData
from netkiln.training.detection.anchor_free.objective import AnchorFree
from netkiln.training.detection.anchored.objective import Anchored
from netkiln.training.hardware import choose_precision
from netkiln.training.labelling.objective import Classification, Segmentation
from netkiln.training.objective import Objective, RecipeFacts
from netkiln.training.optimizers import frozen_layers
from netkiln.training.processes import local_processes
from netkiln.training.results import BatchMemory, Memory, Plan
from netkiln.training.schedule import steps_of, stretched
from netkiln.training.settings import Changes, with_changes
from netkiln.training.start import initialised, take_weights, weighted_layers, without_seeded
from netkiln.training.teacher import Teacher

_OBJECTIVES: dict[TaskName, tuple[type[Objective], ...]] = {
    "classify": (Classification,),
    "segment": (Segmentation,),
    "detect": (Anchored, AnchorFree),
}


def require_trainable(task: TaskName) -> None:
    if task not in _OBJECTIVES:
        raise UnsupportedError(
            f"netkiln cannot train {task_named(task).noun}", f"It trains to {', '.join(_OBJECTIVES)}."
        )


def objective_for(task: TaskName, model: Model) -> type[Objective]:
    return next(objective for objective in _OBJECTIVES[task] if objective.suits(model))


def fitted_model(model: Model, data: TrainingData, donor: tuple[Model, str] | None) -> tuple[Model, list[str]]:
    """The Model with the data's task and classes, and the donor's weights. Its new layers are still placeholders."""
    image_size_of(model)
    if has_bfloats(model.graph):
        raise UnsupportedError(f"{model.name} is BF16, which cannot be trained", "Train its FP32 original.")
    model = without_seeded(model.with_card(model.card.replace(task=data.train.task)))
    if model.card.preprocessing is None:
        model = model.with_card(model.card.replace(preprocessing=_preprocessing_for(model, donor and donor[0])))
    preprocessing_of(model)
    notices = []
    # Whoever has an INT8 Model of netkiln's has its float original too, whose channels are not rescaled.
    if is_quantized(model) and not model.card.quantization and not _has_classes(model, data.train.classes.names):
        model = dequantized(model)
        notices = [f"The data has other classes, so {model.name} is trained in float. Quantize the result again."]
    model, fitted = objective_for(data.train.task, model).fit_model(model, data)
    notices += fitted
    if donor:
        model, loaded = take_weights(model, _fitted_donor(donor[0], data), donor[1])
        notices = loaded + [notice for notice in notices if "weights" in model.missing.values()]
    return model, notices


def _has_classes(model: Model, names: Sequence[str]) -> bool:
    """Whether it has as many, and none of them in another place."""
    places = enumerate(by_name(names, model.card.labels))
    return len(names) in task_type(model).label_counts(model) and all(place in (-1, at) for at, place in places)


def _fitted_donor(donor: Model, data: TrainingData) -> Model:
    """Where it knows some of the data's classes by name, its head is given them in the data's order."""
    if donor.card.task == data.train.task and (by_name(data.train.classes.names, donor.card.labels) >= 0).any():
        with suppress(UnsupportedError):  # Its other layers still serve.
            return objective_for(data.train.task, donor).fit_model(donor, data)[0]
    return donor


def _preprocessing_for(model: Model, donor: Model | None) -> Preprocessing | None:
    """For a Model that names none: the donor's, or where no layer is trained, any."""
    if donor:
        return donor.card.preprocessing
    if any(model.missing.get(name_of(node)) != "weights" for node in model.graph if node.op_type in PRODUCTS):
        return None
    channels = {1: "gray", 4: "rgba"}.get(next(iter(model.input_shapes.values()))[1], "rgb")
    return Preprocessing.model_validate(PRESETS["unit"][0] | {"channels": channels})


def default_recipe(model: Model, data: TrainingData, changes: Changes, device: torch.device) -> Recipe:
    """netkiln's own, for the length and the optimizer that the user asks for."""
    layers = [name_of(node) for node in weighted_layers(model)]
    missing = model.missing
    new = tuple(name for name in layers if missing.get(name) == "weights")
    asked = with_changes(Recipe(), changes)
    trained = tuple(name for name in layers if name not in new)
    facts = RecipeFacts(model, data, trained, new, device.type != "cpu")
    recipe = objective_for(data.train.task, model).default_recipe(facts)
    return defaults.with_optimizer(recipe, asked.optimizer, facts)


def chosen_recipe(model: Model, data: TrainingData, given: Recipe, changes: Changes, device: torch.device) -> Recipe:
    """The `given` Recipe, with the user's changes."""
    images = len(data.train.samples)
    recipe = with_changes(given, changes)
    if not any(getattr(recipe, name) for name in LENGTHS):
        recipe = recipe.changed(defaults.length(images, recipe.batch))
    recipe = stretched(given, recipe, images)
    _require_scorable(recipe, data)
    return recipe.replace(precision=choose_precision(recipe.precision, model, device))


def _require_scorable(recipe: Recipe, data: TrainingData) -> None:
    task, classes = data.train.task, data.train.classes.names
    if recipe.unscored and not task_named(task).per_pixel:
        raise UsageError("the recipe has `unscored` classes, which only a segmenter's scores can leave out")
    if recipe.metric:
        scorer = scorer_of(task)(classes, np.arange(len(classes)))
        if recipe.metric not in (metrics := scorer.scores().metrics) and scorer.extra_metric(recipe.metric) is None:
            raise UsageError(f"{recipe.metric} is not a metric of this task", f"Those are: {', '.join(metrics)}.")


def started(model: Model, recipe: Recipe) -> tuple[Model, list[str]]:
    new = [name for name, lacks in model.missing.items() if lacks == "weights"]
    trained = len(weighted_layers(model)) - len(new)
    notice = f"New layers: {some(new, 3)}. The other {trained:,} have trained weights." if new else ""
    return model if recipe.keep_placeholders else initialised(model, recipe.seed), [notice] if new and trained else []


@dataclass(frozen=True)
class Setting:
    """Where a run takes place."""

    accelerator: Accelerator
    folder: Path | None
    # Bytes, in place of what is free.
    memory_limit: int | None
    dry_run: bool


def make_plan(
    objective: Objective,
    network: TorchNetwork,
    trained: Sequence[Weight],
    setting: Setting,
    notices: Sequence[str],
    teacher: Teacher | None = None,
) -> Plan:
    """Splits the batch into as many passes as it takes to fit the memory."""
    model, data, recipe, accelerator = objective.model, objective.data, objective.recipe, setting.accelerator
    processes, notices = accelerator.num_processes, [*data.notices, *notices, *objective.notices]
    if recipe.batch < processes:
        raise UsageError(
            f"a batch of {recipe.batch} cannot be shared among {processes} processes", f"Raise {Keyword('batch')}."
        )
    counts = [sum(network.tensor(weight).numel() for weight in weights) for weights in (network.weights, trained)]
    need = memory.estimate(set_size(cut(model, outputs=objective.outputs), objective.largest_size), recipe, *counts)
    if teacher:
        need = memory.with_teacher(need, set_size(teacher.model, teacher.size_for(objective.largest_size)))
        notices += teacher.notices
    # Processes on CPUs share one machine's memory.
    sharing = 1 if accelerator.device.type == "cuda" else local_processes()
    available = setting.memory_limit or memory.available_bytes(accelerator.device) // sharing
    share, largest = math.ceil(recipe.batch / processes), need.largest_batch(available)
    if not largest and not setting.dry_run:
        raise TrainingError(
            f"training {model.name} needs about {decimal(need.at(1))} for one image, and {decimal(available)} are free",
            f"Use a smaller {Keyword('augment.crop')} or {Keyword('size')}, or free some memory.",
        )
    passes = min(max(recipe.passes, math.ceil(share / max(largest, 1))), share)
    per_pass, asked = math.ceil(share / passes), math.ceil(share / recipe.passes)
    if passes > recipe.passes:
        notices.append(
            f"{asked} images at once need about {decimal(need.at(asked))}, and "
            f"{decimal(available)} are free. Each batch is split into {passes} passes and its gradients are "
            f"accumulated, so batch norm sees only {per_pass} at a time."
        )
    if frozen := list(dict.fromkeys(frozen_layers(model, recipe.freeze))):
        notices.append(f"Frozen: {some(frozen, 3)}. {Keyword('freeze', [])} trains them too.")
    scorer = scorer_of(data.train.task)
    batches = sorted({*(1 << power for power in range(8)), per_pass})
    return Plan(
        model=model.name,
        task=data.train.task,
        data=data.train.path,
        folder=setting.folder,
        size=objective.input_size,
        crop=objective.size_at(0),
        labels=model.card.labels,
        train_images=len(data.train.samples),
        validation_images=len(data.validation.samples),
        parameters=counts[0],
        trained_parameters=counts[1],
        steps=steps_of(recipe, len(data.train.samples)),
        minutes=recipe.minutes,
        batch=recipe.batch,
        passes=passes,
        processes=processes,
        device=accelerator.device.type,
        precision=recipe.precision,
        memory=Memory(available, need.at(per_pass), tuple(BatchMemory(n, need.at(n)) for n in batches), largest),
        metric=recipe.metric or scorer.finer or scorer.headline,
        recipe=recipe.replace(passes=passes).to_yaml(),
        notices=tuple(notices),
        skipped=data.skipped,
        teacher=teacher.name if teacher else None,
        labelled=data.labelled,
    )
