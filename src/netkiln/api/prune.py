"""`prune`: from a trained Model and a budget to a run folder with a thinner one."""

import os
import warnings
from collections.abc import Mapping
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
from netkiln.training.results import Plan, Status, Training, Watch, no_watch, or_best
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
    """Removes channels until a model's C meets a budget, and then fine-tunes it with the original as teacher.

    Give at least one of `speedup`, `flash` and `ram`. The result meets every budget that is given. Pruning needs the
    `[train]` extra.

    Args:
        model: A trained Model, model file or zoo name, or a run folder.
        data: A labelled data set of the model's classes.
        out: The run folder, as in `train`. Its best.onnx is the pruned model, in FP32.
        images: Photos without labels, in place of `data`. The original's answers alone then teach the pruned model.
        speedup: How many times as fast as the original the C must be, on one thread. 2 is twice as fast.
        flash: The most bytes that weights and code may take together, as in `build`.
        ram: The most bytes that the arena may take, as in `build`.
        target: The CPU that the budgets are for, as `netkiln targets` lists them. "host" is this machine's.
        precision: The precision that the budgets are for. None takes the model's own.
        mixed_precision: The arithmetic of the fine-tuning, which `train` calls `precision`. None keeps the Recipe's.
        weights: The model's file of weights, as in `load`.
        load_options: Other keywords of `load` for the model.
        watch: Called with the run's plan, statuses and results, as in `train`.
        progress: Called as `progress(stage, done, total)` while it works.
        **training: Other keywords of `train`, such as `resume`, `dry_run` or `minutes`. The minutes include the time
            to remove the channels.

    Returns:
        What `train` returns, and `thinning`: the layers' widths, the times and the scores before fine-tuning.

    Raises:
        UsageError: The budget cannot be met, or the model meets it already. This is raised before any training.

    Example:
        ```python
        result = netkiln.prune("run", "camvid", "thin", speedup=2, minutes=15)
        print(result.metrics["miou"], result.best)
        ```
    """
    if "teacher" in training:
        raise UsageError("pruning takes no teacher, because the original model is the teacher")
    if isinstance(model, str | os.PathLike):
        model = or_best(model)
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
