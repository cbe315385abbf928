"""Darknet's `train`: a run whose lines and whose files in `backup` have Darknet's form.

As in Darknet, `backup` is all that a run needs to go on. Its folder in `runs` only adds the momentum and the log.
"""

import re
import shutil
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from netkiln.cli.legacy.darknet.project import Project
from netkiln.cli.legacy.flags import Arguments, note
from netkiln.cli.legacy.training import (
    is_copy,
    require_no_other_run,
    require_writable,
    set_aside,
    stands_at,
    train_watched,
)
from netkiln.errors import ModelError, UsageError
from netkiln.files import writing
from netkiln.formats.darknet import read_cfg
from netkiln.formats.darknet.reader import already_reported
from netkiln.formats.darknet.training import recipe_of
from netkiln.formats.darknet.weights import WeightsFile, read_weights
from netkiln.report.text import printable
from netkiln.training.results import Plan, Status, Training
from netkiln.training.run_names import default_folder, earlier_folders


def train(given: Arguments) -> None:
    project = Project.of(given)
    with already_reported():
        recipe = recipe_of(read_cfg(project.cfg))
    every = project.data.integer("saveweights", 1000 if (recipe.steps or 0) < 10_000 else 10_000, least=1)
    hidden: dict[str, Any] = {"snapshot_every": every, "save_every": project.data.integer("savelast", 100, least=1)}
    options: dict[str, Any] = {"data": project.data.origin, "skip_bad": "--skip-bad" in given}
    start = read_weights(project.weights) if project.weights else None
    backup = _Backup(project)
    if "-clear" in given or start is None or not _goes_on(start, recipe.batch, recipe.steps, backup):
        folder = default_folder(str(project.cfg), resume=False)
        options["weights"] = project.weights
    elif earlier := _run_that_stands_at(start, project.cfg):
        folder, options["resume"] = earlier, True
        backup.adopt(start.path, best=folder / "best.weights")
    else:
        folder, best = default_folder(str(project.cfg), resume=False), backup.best_before(start)
        options["weights"] = start.path
        hidden |= {"first_step": start.seen // recipe.batch, "best_weights": best}
        backup.adopt(start.path, best=best)
    train_watched(project.cfg, folder, _Follower(project, folder, backup).watch, hidden=hidden, **options)


def _goes_on(start: WeightsFile, batch: int, steps: int | None, backup: "_Backup") -> bool:
    """Whether the weights' count of images places them within this cfg's schedule."""
    step = start.seen // batch
    facts = f"{start.path} has seen {start.seen:,} images, which at batch={batch} is iteration {step:,}"
    if not step:
        return False
    if steps is None or step < steps:
        note(f"training goes on from {start.path}, which has seen {start.seen:,} images; -clear starts at iteration 0")
        return True
    if not (ending := backup.ending_of(start.path)):
        note(f"{facts}. That is past max_batches, so training starts at iteration 0, as with -clear")
        return False
    # A run that was killed at its very end still has its final weights to write.
    if ending == "last" and step == steps:
        note(f"{facts}, the last one. To train on, raise max_batches or add -clear")
        return True
    raise UsageError(f"{facts}, and max_batches={steps} leaves nothing to train", "Raise max_batches, or add -clear.")


def _run_that_stands_at(start: WeightsFile, cfg: Path) -> Path | None:
    """The run whose checkpoint is of these very weights."""
    for folder in earlier_folders(str(cfg)):
        if is_copy(start.path, folder / "last.weights") and (place := stands_at(folder)) and place[1] == start.seen:
            return folder
    return None


class _Backup:
    """The `backup` folder. Unless `--force` is given, a file that is not this run's own is renamed, never replaced."""

    def __init__(self, project: Project) -> None:
        written = project.data.text("backup", "backup")
        home = Path(written)
        is_elsewhere = PureWindowsPath(written).anchor and not (home.is_absolute() and home.parent.is_dir())
        self._folder = Path("backup" if is_elsewhere else written.replace("\\", "/"))
        if is_elsewhere:
            note(f"{project.data.describe('backup')} is not on this machine, so the weights go to {self._folder}")
        self._stem, self._force, self._own = project.cfg.stem, "--force" in project.given, set[str]()
        require_writable(self._folder)
        if not self._force:
            snapshots = sorted(path for path in self._folder.iterdir() if self.ending_of(path))
            advice = f"To go on with their run, give one of them after {project.cfg}."
            require_no_other_run(snapshots, project.weights, advice)

    def ending_of(self, path: Path) -> str | None:
        """None unless the file is named as a snapshot of this cfg."""
        match = re.fullmatch(rf"{re.escape(self._stem)}_(\d+|last|best|final)(\.old\d+)?\.weights", path.name)
        return match[1] if match else None

    def best_before(self, start: WeightsFile) -> Path | None:
        """The `_best` file, if it is sound and could be of the run that led to `start`."""
        with suppress(ModelError):
            best = read_weights(self._path("best"))
            if best.size == start.size and best.seen <= start.seen and np.isfinite(best.values).all():
                return best.path
        return None

    def adopt(self, start: Path, *, best: Path | None) -> None:
        """A run takes over the files that hold the weights that it goes on from, and those that it has to beat."""
        held = {"last": start, "final": start, "best": best}
        self._own = {ending for ending, weights in held.items() if is_copy(weights, self._path(ending))}

    def publish(self, source: Path, ending: str) -> None:
        target = self._path(ending)
        with writing(target, force=True, durable=True) as partial:
            shutil.copyfile(source, partial)
            if not (self._force or ending in self._own or is_copy(source, target)):
                set_aside(target)
        self._own.add(ending)
        print(f"Saving weights to {printable(str(target))}", flush=True)

    def _path(self, ending: str) -> Path:
        return self._folder / f"{self._stem}_{ending}.weights"


class _Follower:
    def __init__(self, project: Project, folder: Path, backup: _Backup) -> None:
        self._folder, self._backup, self._shows_scores = folder, backup, "-map" in project.given
        self._published, self._batch = self._snapshots(), 1

    def watch(self, event: Plan | Status | Training) -> None:
        if isinstance(event, Plan):
            self._batch = event.batch
        elif isinstance(event, Status):
            seconds = self._batch / event.images_per_second if event.images_per_second else 0
            losses = f"{event.loss:f}, {event.loss:f} avg loss, {event.rate:f} rate"
            pace = f"{seconds:f} seconds, {event.step * self._batch} images, {event.seconds_left / 3600:f} hours left"
            print(f" {event.step}: {losses}, {pace}", flush=True)
        elif event.state in ("running", "finished") and self._shows_scores:
            metrics = event.history[-1].metrics
            if (score := metrics.get("darknet_map")) is not None:
                print(f" mean average precision (mAP@0.50) = {score:f}, or {100 * score:.2f} % ", flush=True)
            elif "top1" in metrics:
                print(f" accuracy top1 = {metrics['top1']:f} ", flush=True)
        self._publish_new()
        if isinstance(event, Training) and event.state == "finished":
            self._backup.publish(self._folder / "last.weights", "final")

    def _publish_new(self) -> None:
        """`_last` comes first, so that whenever the run is killed, no other snapshot is ahead of it."""
        new = (now := self._snapshots()) - self._published
        for source in sorted((path for path, _ in new), key=lambda path: (path.stem != "last", path)):
            self._backup.publish(source, source.stem.removeprefix("step-"))
        self._published = now

    def _snapshots(self) -> set[tuple[Path, int]]:
        return {(path, path.stat().st_mtime_ns) for path in self._folder.glob("[!.]*.weights")}
