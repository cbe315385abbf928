"""From a Model and a data set to a finished run: prepares, claims the folder, and starts the loop."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from netkiln.model import Model
from netkiln.model.recipe import Recipe
from netkiln.model.snapshots import SnapshotWriter
from netkiln.passes.size import size_text
from netkiln.progress import Progress
from netkiln.training import prepare
from netkiln.training.checkpoint import Checkpoint, Inputs, State, read_checkpoint, resuming
from netkiln.training.data import TrainingData
from netkiln.training.folder import RunFolder
from netkiln.training.hardware import accelerator_for, batch_memory
from netkiln.training.loop import Loop
from netkiln.training.loop.learner import Learner, make_network
from netkiln.training.loop.loader import Loader, Photos
from netkiln.training.loop.recorder import Recorder, Saving
from netkiln.training.memory import host_bytes
from netkiln.training.processes import local_processes
from netkiln.training.results import CHECKPOINT, Training, Watch, no_watch
from netkiln.training.settings import Changes
from netkiln.training.teacher import Teacher, fingerprint

# The share of the memory that training leaves free which decoded photos may fill.
_PHOTO_SHARE = 0.4
_MOST_GPU_LOADERS = 8


@dataclass(frozen=True)
class RunRequest:
    model: Model
    data: TrainingData
    # Trained weights to take by layer name, and their file's name.
    donor: tuple[Model, str] | None
    # None: netkiln's own.
    recipe: Recipe | None
    changes: Changes
    # Those of the changes that a recipe file makes, and the name of the starting weights that the user gave.
    recipe_file: dict[str, Any] | None
    weights: str | None
    # The steps that the starting weights have had, and the best weights of those steps.
    first_step: int
    best: Model | None
    snapshots: SnapshotWriter | None
    # Reads back a file that `Model.save` wrote.
    read_saved: Callable[[Path], Model]
    save_every: int | None
    notices: tuple[str, ...]
    # None only in a dry run.
    folder: Path | None
    resume: bool
    dry_run: bool
    skip_bad: bool
    memory_limit: int | None
    threads: int | None
    device: torch.device
    # By `time.monotonic`. A timed run counts its minutes from here.
    began: float
    # The model's zoo name or full path, by which a resumed run finds it again.
    model_name: str | None = None
    teacher: Model | None = None


def start_run(request: RunRequest, watch: Watch, progress: Progress) -> Training:
    data, path = request.data, request.folder and request.folder / CHECKPOINT
    stamp = request.folder and RunFolder(request.folder).stamp
    checkpoint = read_checkpoint(path) if path and request.resume and path.exists() else None
    model, notices = prepare.fitted_model(request.model, data, request.donor)
    inputs, device = _inputs(request, model), request.device
    given = request.recipe or prepare.default_recipe(model, data, request.changes, device)
    if checkpoint:
        given = resuming.edited_recipe(checkpoint, inputs, given, len(data.train.samples))
    recipe = prepare.chosen_recipe(model, data, given, request.changes, device)
    model, fresh = prepare.started(model, recipe)
    objective = prepare.objective_for(data.train.task, model)(model, data, recipe)
    network, trained = make_network(objective)
    teacher = Teacher(request.teacher, objective) if request.teacher else None
    notices = [*request.notices, *notices, *fresh]
    if path and checkpoint:
        resuming.require_same_run(checkpoint, path, inputs, network, recipe)
        notices = list(resuming.resumed_notices(checkpoint, inputs, recipe, data))
        inputs = inputs.after(checkpoint.inputs)
    elif request.first_step:
        notices.append(f"Going on after step {request.first_step:,}, from the weights alone: momentum starts at 0.")
    elif request.resume:
        notices.append(f"{request.folder} has no checkpoint to resume from, so the run starts at step one.")

    with accelerator_for(device, recipe, request.threads) as accelerator:
        setting = prepare.Setting(accelerator, request.folder, request.memory_limit, request.dry_run)
        plan = prepare.make_plan(objective, network, trained, setting, notices, teacher)
        is_first, on_cpu = accelerator.is_main_process, accelerator.device.type == "cpu"
        watch = watch if is_first else no_watch
        if request.dry_run or request.folder is None:
            watch(plan)
            return Training(plan, "planned", skipped=plan.skipped)
        # Making the Learner waits for every process, so each has looked at the folder before the first writes to it.
        learner = Learner(network, trained, objective, accelerator, teacher)
        state, checkpoint = _restored(learner, checkpoint) if checkpoint else _new_state(request, recipe), None
        spare = plan.memory.available - plan.memory.needed if on_cpu else host_bytes() // local_processes()
        photos = Photos(data.train.samples, int(_PHOTO_SHARE * spare), skip_bad=request.skip_bad)
        rank, processes = accelerator.process_index, accelerator.num_processes
        share = range(rank * recipe.batch // processes, (rank + 1) * recipe.batch // processes)
        cores = (os.cpu_count() or 1) // local_processes()
        threads = max(1, cores // 4 if on_cpu else min(cores, _MOST_GPU_LOADERS))
        loader = Loader(objective, photos, threads, share, partial(batch_memory, device))
        folder = RunFolder(request.folder)
        with folder.claimed() if is_first else nullcontext(), deferred_interrupts() as interrupt:
            if is_first:
                # Again, for another run may have started there during the audit.
                folder.require_usable(resume=request.resume)
                folder.require_unchanged(stamp)
            watch(plan)
            best = request.best and prepare.fitted_model(request.best, data, None)[0]
            saving = Saving(inputs, request.snapshots, request.save_every, best, request.read_saved)
            recorder = Recorder(plan, learner, state, photos, saving) if is_first else None
            return Loop(plan, learner, loader, state, accelerator, recorder, interrupt, watch, progress).run()


def _inputs(request: RunRequest, model: Model) -> Inputs:
    assert model.card.preprocessing is not None and model.size is not None
    return Inputs(
        own_recipe=request.recipe.model_dump(mode="json") if request.recipe else None,
        recipe_file=request.recipe_file,
        source=request.model.source.text if request.model.source else "",
        size=size_text(model.size),
        preprocessing=model.card.preprocessing.model_dump(mode="json"),
        weights=request.weights,
        model=request.model_name,
        teacher=fingerprint(request.teacher) if request.teacher else None,
        labelled=request.data.labelled,
    )


def _new_state(request: RunRequest, recipe: Recipe) -> State:
    step, images = request.first_step, request.first_step * recipe.batch
    return State(step, images, opening_seconds=time.monotonic() - request.began, first_step=step, first_images=images)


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
