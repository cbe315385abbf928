"""Runs `netkiln train` with an eye on it, for the tools whose logs and files appear while they train."""

import os
import shutil
from pathlib import Path
from typing import Any

from typer import Exit

from netkiln.api.train import train
from netkiln.cli.legacy.command import Command
from netkiln.errors import ModelError
from netkiln.files import writing
from netkiln.training.results import CHECKPOINT, Plan, Status, Training, Watch
from netkiln.training.views import print_training, training_display

_INTERRUPTED = 130


def train_watched(
    model: Path, output: Path, watch: Watch, *, hidden: dict[str, Any] | None = None, **options: Any
) -> None:
    """`options` are spelt alike as flags and in `netkiln.train`. `hidden` are its keywords that have no flag."""
    Command("train", model, **options, output=output).announce()
    with training_display(show_plan=True) as display:

        def both(event: Plan | Status | Training) -> None:
            display.watch(event)
            watch(event)

        try:
            result = train(model, out=output, watch=both, progress=display.progress, **options, **(hidden or {}))
        except KeyboardInterrupt:
            raise Exit(_INTERRUPTED) from None
    print_training(result)


def stands_at(folder: Path) -> tuple[int, int] | None:
    """The step of a run's checkpoint, and the images of so many batches. None if it has no checkpoint that opens."""
    from netkiln.training.checkpoint import read_checkpoint

    try:
        checkpoint = read_checkpoint(folder / CHECKPOINT, with_tensors=False)
    except ModelError:
        return None
    return checkpoint.state.step, checkpoint.state.step * checkpoint.recipe.batch


def publish(source: Path, target: Path) -> None:
    """Gives a finished file a second name, replacing what has it. The caller has seen that this loses nothing."""
    with writing(target, force=True) as partial:
        try:
            os.link(source, partial)
        except OSError:
            shutil.copyfile(source, partial)
