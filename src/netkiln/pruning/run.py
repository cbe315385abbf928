"""Turns the request for a run on the original into one on the thinned Model, which its folder then keeps."""

import itertools
import math
import time
import warnings
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from netkiln.compress.prune.choice import Choose, least_harm
from netkiln.compress.prune.costs import tile_of
from netkiln.compress.prune.groups import Groups, find_groups
from netkiln.data.datasets.splits import spread
from netkiln.errors import ModelError, NetkilnWarning, OutputError, UsageError
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.model.card import validation_problems
from netkiln.model.documents import parse_json
from netkiln.progress import Progress
from netkiln.pruning.meter import Meter
from netkiln.pruning.results import RECORD, THINNED_MODEL, Budget, Thinning
from netkiln.pruning.search import search, widths_of
from netkiln.pruning.views import notices_of
from netkiln.quantizing.calibration import calibration_samples
from netkiln.tasks.samples import picked
from netkiln.text import read_text
from netkiln.training import prepare, scoring
from netkiln.training.checkpoint.resuming import REPEAT
from netkiln.training.folder import RunFolder
from netkiln.training.hardware import accelerator_for, batch_memory
from netkiln.training.loop.loader import Batch, Loader, Photos
from netkiln.training.objective import Objective
from netkiln.training.ranking import Ranking, rank
from netkiln.training.results import CHECKPOINT
from netkiln.training.schedule import steps_of
from netkiln.training.session import RunRequest
from netkiln.training.teacher import Teacher, fingerprint

# A round ranks on at most so many images, in batches of so many, and takes about this share of the run at most.
_MOST_RANKED, _BATCH, _SHARE_OF_RUN = 256, 4, 0.01
_CALIBRATED = 4
_RECORD = TypeAdapter(Thinning)


def thinned_run(
    request: RunRequest, budget: Budget, progress: Progress, choose: Choose = least_harm
) -> tuple[RunRequest, Thinning]:
    folder = request.folder
    if folder and request.resume and any((folder / name).exists() for name in (RECORD, CHECKPOINT)):
        model, thinning = _kept(folder, request, budget)
    else:
        if folder and not request.dry_run:
            _require_free(folder)
        model, thinning = _thinned(request, budget, progress, choose)
        if folder and not request.dry_run:
            _keep(RunFolder(folder), model, thinning)
    # Fine-tuning has to beat the thinned Model. A run that has begun has its own best.
    best = None if folder and (folder / CHECKPOINT).exists() else model
    return replace(request, model=model, best=best, notices=(*request.notices, *notices_of(thinning))), thinning


def _thinned(request: RunRequest, budget: Budget, progress: Progress, choose: Choose) -> tuple[Model, Thinning]:
    began, data, device = time.monotonic(), request.data, request.device
    model = prepare.fitted_model(request.model, data, None)[0]
    given = request.recipe or prepare.default_recipe(model, data, request.changes, device)
    recipe = prepare.chosen_recipe(model, data, given, request.changes, device)
    ranked = recipe.replace(batch=min(recipe.batch, _BATCH), passes=1, precision="fp32")
    # The run itself gives these warnings.
    with warnings.catch_warnings(action="ignore", category=NetkilnWarning):
        objective = prepare.objective_for(data.train.task, model)(model, data, ranked)
    # This refuses a model that has not learned the data's classes.
    teacher = Teacher(request.model, objective)
    if model.missing:
        raise UsageError(f"{model.name} is not trained on the classes of {data.train.path}", "Train it, then prune.")
    steps = steps_of(recipe, len(data.train.samples))
    images = min(_MOST_RANKED, _SHARE_OF_RUN * steps * recipe.batch if steps else math.inf)
    seconds = _SHARE_OF_RUN * 60 * (recipe.minutes or math.inf)

    with accelerator_for(device, ranked, request.threads) as accelerator:
        if accelerator.num_processes > 1:
            raise UsageError(
                "the channels are chosen by one process",
                f"Start the run without torchrun, stop it once it trains, and go on with {Keyword('resume', True)}.",
            )
        progress("Planning", 0, None)
        samples, groups = calibration_samples(model, None, data.train), find_groups(model)
        meter = Meter(model, budget, picked(samples, spread(range(len(samples)), _CALIBRATED)))
        stand_in = None if data.labelled else teacher.to(accelerator.device)
        with closing(_loader(objective, request).batches(0, 0, lambda _: 0.0)) as batches:

            def rank_next(left: Groups) -> Ranking:
                some = _within(itertools.islice(batches, math.ceil(images / ranked.batch)), seconds)
                return rank(left, objective, stand_in, some, accelerator.device)

            thinned, after = search(groups, meter, rank_next, choose, progress)
        first, then = (
            scoring.score(one, data.validation, recipe, accelerator.device, progress)[0] for one in (model, thinned)
        )
    # The original's time is the one that was taken in turns with the result's.
    milliseconds = after.milliseconds and after.milliseconds * after.speedup
    before = replace(
        (meter.confirm(meter.start) if budget.flash else meter.start).figures, speedup=1.0, milliseconds=milliseconds
    )
    widths = tuple(widths_of(groups, thinned, tile_of(meter.target, budget.precision)))
    seconds = time.monotonic() - began
    # JSON has no NaN, which is the score of a size of box that the data lacks.
    known = [{name: x for name, x in scores.metrics.items() if math.isfinite(x)} for scores in (first, then)]
    return thinned, Thinning(budget, fingerprint(request.model), before, after, widths, known[0], known[1], seconds)


def _loader(objective: Objective, request: RunRequest) -> Loader:
    photos = Photos(objective.data.train.samples, 0, skip_bad=request.skip_bad)
    return Loader(objective, photos, 1, range(objective.recipe.batch), partial(batch_memory, request.device))


def _within(batches: Iterator[Batch], seconds: float) -> Iterator[Batch]:
    end = time.monotonic() + seconds
    for batch in batches:
        yield batch
        if time.monotonic() > end:
            return


def _require_free(folder: Path) -> None:
    if taken := next((name for name in (RECORD, THINNED_MODEL) if (folder / name).exists()), None):
        going_on = f"Add {Keyword('resume', True)} to go on with it, or choose" if taken == RECORD else "Choose"
        raise OutputError(f"{folder} holds {taken} already", f"{going_on} another folder.")


def _keep(folder: RunFolder, model: Model, thinning: Thinning) -> None:
    with folder.claimed():
        # Again, for another run may have started there meanwhile.
        folder.require_usable(resume=False)
        _require_free(folder.path)
        model.save(folder.path / THINNED_MODEL)
        folder.write_text(RECORD, _RECORD.dump_json(thinning, indent=1).decode())


def _kept(folder: Path, request: RunRequest, budget: Budget) -> tuple[Model, Thinning]:
    original, path = request.model, folder / RECORD
    if not path.exists():
        raise UsageError(f"{folder} holds a run that was not pruned", REPEAT)
    try:
        thinning = _RECORD.validate_python(parse_json(read_text(path, ModelError), str(path), ModelError))
    except ValidationError as cause:
        raise ModelError(f"{path} is damaged, or from a newer netkiln", *validation_problems(cause)) from cause
    if thinning.budget != budget:
        raise UsageError(f"the run in {folder} was pruned to {thinning.budget}", f"{REPEAT} Or choose another folder.")
    if thinning.original != fingerprint(original):
        raise UsageError(f"the run in {folder} was pruned from another model than {original.name} is now", REPEAT)
    return request.read_saved(folder / THINNED_MODEL), thinning
