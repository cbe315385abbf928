"""`prune`: from a trained Model and a budget to a run folder with a thinner one."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from netkiln.api.load import load
from netkiln.api.train import train
from netkiln.checking.agreement import Precision
from netkiln.checking.sides import precision_of
from netkiln.compiler.targets import find_target
from netkiln.data.datasets import Dataset
from netkiln.errors import SeededWeightsWarning, UnsupportedError, UsageError, warn
from netkiln.files import StrPath
from netkiln.formats.onnx.nms import without_nms
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.passes.dequantize import dequantized
from netkiln.passes.integer import is_quantized
from netkiln.progress import Progress, no_progress
from netkiln.pruning.results import Budget, Pruning, Thinning
from netkiln.quantizing import at_precision
from netkiln.tasks import task_type
from netkiln.tasks.conventions import preprocessing_of
from netkiln.training.results import BEST, Plan, Status, Training, Watch, no_watch
from netkiln.training.start import without_seeded

if TYPE_CHECKING:
    from netkiln.training.session import RunRequest


def prune(
    model: StrPath | Model,
    data: StrPath | Dataset | None = None,
    out: StrPath | None = None,
    *,
    images: StrPath | None = None,
    speedup: float | None = None,
    flash: int | None = None,
    ram: int | None = None,
    target: str = "host",
    precision: Precision | None = None,
    mixed_precision: str | None = None,
    weights: StrPath | None = None,
    load_options: Mapping[str, Any] | None = None,
    watch: Watch = no_watch,
    progress: Progress = no_progress,
    **training: Any,
) -> Pruning:
    """Removes channels until the model's C meets a budget, then fine-tunes it with the original as teacher.

    The result is `out`/best.onnx, in FP32. A budget that cannot be met raises before any training.

    model: a trained model, or a run's folder.
    data: a labelled data set of the model's classes. Or else `images`: photos, on which the original alone teaches.
    speedup: how many times as fast as the original it must be, on one thread.
    flash, ram: budgets in bytes, as `build` takes them. Every budget that is given must hold.
    target, precision: what the budgets are for. The precision is by default the model's own.
    mixed_precision: the arithmetic of training, which `train` calls `precision`.
    weights, load_options: go to `load`.
    training: any other keyword of `train`, such as `minutes`, which includes the thinning, `resume` or `dry_run`.
    """
    if isinstance(model, str | os.PathLike) and (best := Path(model).expanduser() / BEST).is_file():
        model = best
    with warnings.catch_warnings(action="ignore", category=SeededWeightsWarning):
        loaded = without_nms(load(model, weights, **(load_options or {})))
    budget = Budget(speedup, flash, ram, find_target(target).name, precision or precision_of(loaded))
    original = _trained_floats(loaded)
    if data is None and images is None:
        raise UsageError(
            "pruning needs images to rank and fine-tune on",
            f"Add {Keyword('data')} with a labelled data set, or {Keyword('images')} with photos.",
        )
    thinning: Thinning

    def revise(request: "RunRequest") -> "RunRequest":
        from netkiln.pruning.run import thinned_run  # It imports torch, which `train` has found by now.

        nonlocal thinning
        request, thinning = thinned_run(request, budget, progress)
        return request

    def watched(event: Plan | Status | Training) -> None:
        watch(Pruning(**vars(event), thinning=thinning) if isinstance(event, Training) else event)

    result = train(
        original,
        data,
        out,
        images=images,
        teacher=original,
        precision=mixed_precision,
        revise=revise,
        watch=watched,
        progress=progress,
        **training,
    )
    return Pruning(**vars(result), thinning=thinning)


def _trained_floats(model: Model) -> Model:
    if without_seeded(model).missing:
        raise UsageError(
            f"{model.name} has layers that are not trained, so its channels cannot be ranked",
            f"Train it first, and prune the run's best.onnx. Or give its {Keyword('weights')}.",
        )
    preprocessing_of(model)
    if not task_type(model).decodes:
        raise UsageError(f"{model.name} does not say what its task is", f"Add {Keyword('load_options.task')}.")
    if (own := precision_of(model)) == "fp32":
        return model
    floats = dequantized(model) if is_quantized(model) else at_precision(model, "fp32", (), no_progress)
    if is_quantized(floats):
        raise UnsupportedError(f"{model.name} computes on integers that cannot be made floats", "Prune its original.")
    warn(f"{model.name} is {own.upper()}. It is pruned in FP32, so the result must be quantized again")
    return floats
