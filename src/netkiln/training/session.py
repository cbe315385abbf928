"""From a Model and a data set to a finished run: prepares, claims the folder, and starts the loop."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from netkiln.formats.training import SnapshotWriter
from netkiln.model import Model
from netkiln.model.recipe import Recipe
from netkiln.passes.size import size_text
from netkiln.progress import Progress
from netkiln.training import prepare, resuming
from netkiln.training.checkpoint import Checkpoint, Inputs, State, read_checkpoint
from netkiln.training.folder import RunFolder
from netkiln.training.hardware import accelerator_for
from netkiln.training.learner import Learner, make_network
from netkiln.training.loader import Loader, Photos
from netkiln.training.loop import Loop
from netkiln.training.material import Material
from netkiln.training.memory import host_bytes, local_processes
from netkiln.training.objectives import objective_for
from netkiln.training.record import Keeping, Record
from netkiln.training.results import CHECKPOINT, Training, Watch, no_watch

# The share of the memory that training leaves free which decoded photos may fill.
_PHOTO_SHARE = 0.4
_MOST_GPU_LOADERS = 8


@dataclass(frozen=True)
class Job:
    model: Model
    material: Material
    # Trained weights to take by layer name, and their file's name.
    donor: tuple[Model, str] | None
    # None: netkiln's own.
    recipe: Recipe | None
    changes: prepare.Changes
    # Those of the changes that a recipe file makes, and the name of the starting weights that the user gave.
    recipe_file: dict[str, Any] | None
    weights: str | None
    # The steps that the starting weights have had, and the best weights of those steps.
    first_step: int
    best: Model | None
    snapshots: SnapshotWriter | None
    save_every: int | None
    notices: tuple[str, ...]
    # None only in a dry run.
    folder: Path | None
    resume: bool
    dry_run: bool
    skip_bad: bool
    memory_limit: int | None
    threads: int | None
    # By `time.monotonic`. A timed run counts its minutes from here.
    began: float


def run_job(job: Job, watch: Watch, progress: Progress) -> Training:
    material, path = job.material, job.folder and job.folder / CHECKPOINT
    stamp = job.folder and RunFolder(job.folder).stamp
    checkpoint = read_checkpoint(path) if path and job.resume and path.exists() else None
    model, notices = prepare.fitted_model(job.model, material, job.donor)
    inputs, given = _inputs(job, model), job.recipe or prepare.default_recipe(model, material, job.changes)
    if checkpoint:
        given = resuming.edited_recipe(checkpoint, inputs, given, len(material.train.samples))
    recipe = prepare.chosen_recipe(model, material, given, job.changes)
    model, fresh = prepare.started(model, recipe)
    objective = objective_for(material.train.task)(model, material, recipe)
    network, trained = make_network(objective)
    notices = [*job.notices, *notices, *fresh]
    if path and checkpoint:
        resuming.require_same_run(checkpoint, path, inputs, network, recipe)
        notices = list(resuming.resumed_notices(checkpoint, inputs, recipe, material))
        inputs = inputs.after(checkpoint.inputs)
    elif job.first_step:
        notices.append(f"Going on after step {job.first_step:,}, from the weights alone: momentum starts at 0.")
    elif job.resume:
        notices.append(f"{job.folder} has no checkpoint to resume from, so the run starts at step one.")

    with accelerator_for(recipe.precision, job.threads) as accelerator:
        setting = prepare.Setting(accelerator, job.folder, job.memory_limit, job.dry_run)
        plan = prepare.make_plan(objective, network, trained, setting, notices)
        is_first, on_cpu = accelerator.is_main_process, accelerator.device.type == "cpu"
        watch = watch if is_first else no_watch
        if job.dry_run or job.folder is None:
            watch(plan)
            return Training(plan, "planned", skipped=plan.skipped)
        # Making the Learner waits for every process, so each has looked at the folder before the first writes to it.
        learner = Learner(network, trained, objective, accelerator)
        state, checkpoint = _restored(learner, checkpoint) if checkpoint else _new_state(job, recipe), None
        spare = plan.memory.available - plan.memory.needed if on_cpu else host_bytes() // local_processes()
        photos = Photos(material.train.samples, int(_PHOTO_SHARE * spare), skip_bad=job.skip_bad)
        rank, processes = accelerator.process_index, accelerator.num_processes
        share = range(rank * recipe.batch // processes, (rank + 1) * recipe.batch // processes)
        cores = (os.cpu_count() or 1) // local_processes()
        loader = Loader(objective, photos, max(1, cores // 4 if on_cpu else min(cores, _MOST_GPU_LOADERS)), share)
        folder = RunFolder(job.folder)
        with folder.claimed() if is_first else nullcontext(), deferred_interrupts() as interrupt:
            if is_first:
                # Again, for another run may have started there during the audit.
                folder.require_usable(resume=job.resume)
                folder.require_unchanged(stamp)
            watch(plan)
            best = job.best and prepare.fitted_model(job.best, material, None)[0]
            keeping = Keeping(inputs, job.snapshots, job.save_every, best)
            record = Record(plan, learner, state, photos, keeping) if is_first else None
            return Loop(plan, learner, loader, state, accelerator, record, interrupt, watch, progress).run()


def _inputs(job: Job, model: Model) -> Inputs:
    assert model.card.preprocessing is not None and model.size is not None
    return Inputs(
        own_recipe=job.recipe.model_dump(mode="json") if job.recipe else None,
        recipe_file=job.recipe_file,
        source=job.model.source.text if job.model.source else "",
        size=size_text(model.size),
        preprocessing=model.card.preprocessing.model_dump(mode="json"),
        weights=job.weights,
    )


def _new_state(job: Job, recipe: Recipe) -> State:
    step, images = job.first_step, job.first_step * recipe.batch
    return State(step, images, opening_seconds=time.monotonic() - job.began, first_step=step, first_images=images)


def _restored(learner: Learner, checkpoint: Checkpoint) -> State:
    is_same = learner.recipe.optimizer.kind == checkpoint.recipe.optimizer.kind
    learner.restore({name: x for name, x in checkpoint.tensors.items() if is_same or not name.startswith("optimizer/")})
    return checkpoint.state


@contextmanager
def deferred_interrupts() -> Iterator[threading.Event]:
    """Ctrl-C, a request to terminate and a closing terminal set the event. A second Ctrl-C stops at once."""
    asked = threading.Event()

    def note(number: int, _: object) -> None:
        if asked.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        asked.set()

    before = {}
    if threading.current_thread() is threading.main_thread():
        # SIGBREAK is Ctrl-Break on Windows, and how one program asks another to stop there.
        for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK"):
            # Under nohup, a closing terminal is no reason to stop.
            if (number := getattr(signal, name, None)) and (
                name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN
            ):
                before[number] = signal.signal(number, note)
    try:
        yield asked
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
