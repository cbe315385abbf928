"""Darknet's `train`: a run whose lines and whose files in `backup` have Darknet's form.

As in Darknet, `backup` is all that a run needs to go on. Its folder in `runs` only adds the momentum and the log.
"""

import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from netkiln.cli.legacy.darknet.chart import TrainingChart
from netkiln.cli.legacy.darknet.project import Project
from netkiln.cli.legacy.flags import Arguments, note
from netkiln.cli.legacy.training import (
    checkpoint_in,
    is_copy,
    require_no_other_run,
    require_writable,
    set_aside,
    train_watched,
)
from netkiln.data.datasets import open_dataset
from netkiln.data.objects import Extras
from netkiln.errors import ModelError, OutputError, UsageError, warn
from netkiln.files import writing
from netkiln.formats.darknet import read_cfg
from netkiln.formats.darknet.layer import HEADS
from netkiln.formats.darknet.reader import already_reported, network_of
from netkiln.formats.darknet.training import recipe_of
from netkiln.formats.darknet.weights import WeightsFile, other_class_count, read_weights
from netkiln.report.text import printable
from netkiln.running.encoding import encode_picture
from netkiln.tasks.detect.overlap import MATCH_IOU
from netkiln.training.results import Plan, Point, Status, Training
from netkiln.training.run_names import default_folder, earlier_folders

_CHART, _CHART_EVERY = "chart.png", 100


def train(given: Arguments) -> None:
    project = Project.of(given)
    with already_reported():
        sections = read_cfg(project.cfg)
        recipe = recipe_of(sections)
    every = project.data.integer("saveweights", 1000 if (recipe.steps or 0) < 10_000 else 10_000, least=1)
    hidden: dict[str, Any] = {"snapshot_every": every, "save_every": project.data.integer("savelast", 100, least=1)}
    options: dict[str, Any] = {"data": project.data.origin, "skip_bad": "--skip-bad" in given}
    if any(flag in given for flag in ("-i", "-gpus", "-nogpu")):
        options["device"] = "cpu" if project.gpu is None else f"cuda:{project.gpu}"
    score = _Score.of(project, is_detector=any(section.kind in HEADS for section in sections))
    hidden["metric"] = score.metric
    if "-mAP_epochs" in given:
        images = len(open_dataset(project.data.origin, "train", "detect", Extras()).samples)
        hidden["validate_every"] = max(given["-mAP_epochs"] * images // recipe.batch, 1)
    if "-letter_box" in given and not sections[0].flag("letter_box"):
        hidden["load_options"] = {"resize": "letterbox"}
        note(f"these weights are trained on letterboxed images: run them with -letter_box, or add it to {project.cfg}")
    start = read_weights(project.weights) if project.weights else None
    backup = _Backup(project)
    chart = TrainingChart(project.cfg.stem, score.title, sections[0].number("max_chart_loss", 0))
    with already_reported():
        classes = start and other_class_count(network_of(project.cfg), start)
    # Weights that differ from the cfg and agree with the data are those of a run whose heads were fitted to it.
    if is_transfer := classes and classes != project.data.integer("classes", 0):
        note(f"{project.weights} has {classes:,} classes, unlike {project.cfg}, so training starts at iteration 0")
    if "-clear" in given or is_transfer or start is None or not _goes_on(start, recipe.batch, recipe.steps, backup):
        folder = default_folder(str(project.cfg), resume=False)
        options["weights"] = project.weights
    elif earlier := _run_that_stands_at(start, project.cfg, score.metric):
        (folder, history), options["resume"] = earlier, True
        chart.add_log(history, score.metric)
        backup.adopt(start.path, best=folder / "best.weights")
    else:
        folder, best = default_folder(str(project.cfg), resume=False), None if classes else backup.best_before(start)
        options["weights"] = start.path
        hidden |= {"first_step": start.seen // recipe.batch, "best_weights": best}
        backup.adopt(start.path, best=best)
    follower = _Follower(project, folder, backup, score, chart)
    train_watched(project.cfg, folder, follower.watch, hidden=hidden, **options)


@dataclass(frozen=True)
class _Score:
    """The one that is printed and drawn, and picks the best weights."""

    # As a Recipe names it, and as Darknet does.
    metric: str
    title: str

    @classmethod
    def of(cls, project: Project, *, is_detector: bool) -> "_Score":
        if not is_detector:
            top = project.data.integer("top", 1, least=1) if "-map" in project.given else 1
            # With as many tries as classes, any weights would be perfect.
            top = top if top < project.data.integer("classes", top + 1) else 1
            return cls(f"top{top}", f"top{top}")
        overlap, points = project.given.get("-iou_thresh", MATCH_IOU), project.given.get("-points", 0)
        is_asked = (overlap, points) != (MATCH_IOU, 0)
        setting = f"@{np.format_float_positional(overlap, trim='-')}" + f"/{points}" * bool(points)
        return cls("darknet_map" + setting * is_asked, f"mAP@{overlap:.2f}")

    def line(self, value: float) -> str:
        if self.title == self.metric:
            return f" accuracy {self.title} = {value:f} "
        return f" mean average precision ({self.title}) = {value:f}, or {100 * value:.2f} % "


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


def _run_that_stands_at(start: WeightsFile, cfg: Path, metric: str) -> tuple[Path, Sequence[Point]] | None:
    """The run whose checkpoint is of these very weights and names no other metric, and its log."""
    for folder in earlier_folders(str(cfg)):
        saved = checkpoint_in(folder) if is_copy(start.path, folder / "last.weights") else None
        if saved and saved.state.step * saved.recipe.batch == start.seen and saved.recipe.metric in (None, metric):
            return folder, saved.state.history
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
    def __init__(self, project: Project, folder: Path, backup: _Backup, score: _Score, chart: TrainingChart) -> None:
        self._folder, self._backup, self._score, self._chart = folder, backup, score, chart
        self._shows_scores = any(flag in project.given for flag in ("-map", "-mAP_epochs"))
        self._published, self._batch = self._snapshots(), 1
        names = Path(_CHART), Path(f"chart_{project.cfg.stem}.png")
        self._charts = [folder / _CHART, *filter(project.may_draw_on, names)]

    def watch(self, event: Plan | Status | Training) -> None:
        if isinstance(event, Plan):
            self._batch, self._chart.steps = event.batch, event.steps or 0
        elif isinstance(event, Status):
            seconds = self._batch / event.images_per_second if event.images_per_second else 0
            losses = f"{event.loss:f}, {event.loss:f} avg loss, {event.rate:f} rate"
            pace = f"{seconds:f} seconds, {event.step * self._batch} images, {event.seconds_left / 3600:f} hours left"
            print(f" {event.step}: {losses}, {pace}", flush=True)
            self._chart.losses[event.step], self._chart.hours_left = event.loss, event.seconds_left / 3600
        elif event.state in ("running", "finished") and self._score.metric in (point := event.history[-1]).metrics:
            self._chart.scores[point.step] = point.metrics[self._score.metric]
            if self._shows_scores:
                print(self._score.line(point.metrics[self._score.metric]), flush=True)
        self._publish_new()
        if isinstance(event, Training) and event.state == "finished":
            self._backup.publish(self._folder / "last.weights", "final")
        if isinstance(event, Training) or (isinstance(event, Status) and event.step % _CHART_EVERY == 0):
            self._write_charts()

    def _write_charts(self) -> None:
        picture = self._chart.picture()
        for path in self._charts:
            try:
                with writing(path, force=True) as partial:
                    encode_picture(partial, picture)
            except OutputError as error:
                # A chart is not worth a run.
                warn(error.message)

    def _publish_new(self) -> None:
        """`_last` comes first, so that whenever the run is killed, no other snapshot is ahead of it."""
        new = (now := self._snapshots()) - self._published
        for source in sorted((path for path, _ in new), key=lambda path: (path.stem != "last", path)):
            self._backup.publish(source, source.stem.removeprefix("step-"))
        self._published = now

    def _snapshots(self) -> set[tuple[Path, int]]:
        return {(path, path.stat().st_mtime_ns) for path in self._folder.glob("[!.]*.weights")}
