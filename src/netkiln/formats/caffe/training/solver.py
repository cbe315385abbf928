"""A solver, with its network's data and loss layers, as a Recipe."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from netkiln.errors import ModelError, UnsupportedError
from netkiln.formats.caffe.prototxt import parse_solver
from netkiln.formats.caffe.schema import Message, as_written, choice
from netkiln.formats.caffe.training.phase import Phase
from netkiln.model.recipe import Recipe
from netkiln.text import read_text

_KINDS = ("sgd", "nesterov", "adagrad", "rmsprop", "adadelta", "adam")
_DIVISORS = {"VALID": "labelled", "FULL": "pixels", "BATCH_SIZE": "images"}
# SegNet keeps no running statistics, and measures them on its training images.
_STATISTICS_IMAGES = 64
# What a classifier's images are commonly stored at, over its crop.
_USUAL_MARGIN = 256 / 224


@dataclass(frozen=True)
class Solver:
    path: Path
    message: Message
    notices: tuple[str, ...]


def read_solver(path: Path) -> Solver | None:
    """None if the file is not a solver."""
    parsed = parse_solver(read_text(path, ModelError), str(path))
    return parsed and Solver(path, parsed[0], tuple(f"{place} is ignored." for place in parsed[1]))


def recipe_of(solver: Solver, phase: Phase, zoom: float) -> Recipe:
    """`zoom` is the Model's size over that of the file's crop."""
    settings = solver.message
    if min(settings.max_iter, settings.base_lr, settings.iter_size) <= 0:
        raise ModelError(f"{solver.path} needs a max_iter, a base_lr and an iter_size above 0")
    if phase.settings.batch_size <= 0:
        raise phase.data.error("has no data layer with a batch_size", "A solver needs the network's train prototxt.")
    fields = {
        "steps": settings.max_iter,
        "batch": phase.settings.batch_size * settings.iter_size,
        "passes": settings.iter_size,
        # A database was shuffled as it was made.
        "order": "shuffled" if getattr(phase.settings, "shuffle", True) else "listed",
        "seed": max(settings.random_seed, 0),
        "optimizer": _optimizer(solver),
        "schedule": _schedule(solver),
        "loss": _loss(phase),
        "augment": _augmentation(phase, zoom),
        # SegNet's solvers turn testing off with a huge interval, but best.onnx needs scores.
        "validate_every": settings.test_interval if 0 < settings.test_interval < settings.max_iter else None,
        "statistics_images": _STATISTICS_IMAGES * any(layer.type == "BN" for layer in phase.layers),
        "snapshot_every": settings.snapshot or None,
    }
    return Recipe().changed(fields, str(solver.path))


def _optimizer(solver: Solver) -> dict[str, Any]:
    settings = solver.message
    kind = (settings.type or choice(settings, "solver_type")).lower()
    if kind not in _KINDS:
        raise UnsupportedError(f"{solver.path}: {settings.type} is not a solver type", f"They are {', '.join(_KINDS)}.")
    return {
        "kind": kind,
        "rate": settings.base_lr,
        "momentum": settings.momentum,
        "momentum2": {"rmsprop": settings.rms_decay, "adadelta": settings.momentum}.get(kind, settings.momentum2),
        "epsilon": settings.delta,
        "rate_in_momentum": True,
        "decay": settings.weight_decay,
        "decay_on": "all",
        "decay_norm": settings.regularization_type.lower(),
        # Caffe clips the sum of the passes' gradients, and a Recipe their mean.
        "clip": settings.clip_gradients / settings.iter_size if settings.clip_gradients > 0 else None,
    }


def _schedule(solver: Solver) -> dict[str, Any]:
    settings = solver.message
    policies: dict[str, dict[str, Any]] = {
        "fixed": {"policy": "constant"},
        "step": {"policy": "step", "period": settings.stepsize},
        "multistep": {"policy": "multistep", "milestones": tuple(settings.stepvalue)},
        "exp": {"policy": "step", "period": 1},
        "inv": {"policy": "inverse", "period": 1},
        "poly": {"policy": "poly", "period": settings.max_iter},
        "sigmoid": {"policy": "sigmoid", "period": settings.stepsize},
    }
    if (policy := policies.get(settings.lr_policy)) is None:
        raise UnsupportedError(
            f"{solver.path}: '{settings.lr_policy}' is not an lr_policy", f"They are {', '.join(policies)}."
        )
    if policy.get("period", 1) <= 0:
        raise ModelError(f"{solver.path}: the lr_policy {settings.lr_policy} needs a stepsize above 0")
    return policy | {"gamma": settings.gamma, "power": settings.power}


def _loss(phase: Phase) -> dict[str, Any]:
    if phase.loss is None:
        raise ModelError(f"{phase.path} has no SoftmaxWithLoss layer", "A solver needs the network's train prototxt.")
    settings = phase.loss.loss_param
    by_flag = "VALID" if settings.normalize else "BATCH_SIZE"
    normalization = choice(settings, "normalization") if settings.HasField("normalization") else by_flag
    if normalization not in _DIVISORS:
        raise UnsupportedError(
            f"{phase.path}: layer {phase.loss.name} has normalization: {normalization}",
            "BATCH_SIZE, with base_lr times the batch size and weight_decay divided by it, trains alike.",
        )
    weights = tuple(as_written(weight) for weight in settings.class_weighting if settings.weight_by_label_freqs)
    return {"class_weights": weights or "none", "divide_by": _DIVISORS[normalization]}


def _augmentation(phase: Phase, zoom: float) -> dict[str, Any]:
    fields: dict[str, Any] = {"flip": 0.5 * phase.mirrors}
    if phase.crop and phase.stored_size:
        fields["canvas"] = tuple(round(side * zoom) for side in phase.stored_size)
    elif phase.crop and phase.data.type == "DenseImageData":
        fields |= {"canvas": "photo", "zoom": (zoom, zoom)}
    elif phase.crop:
        fields["canvas"] = tuple(round(side * zoom * _USUAL_MARGIN) for side in phase.crop)
    return fields
