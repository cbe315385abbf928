"""What a run leaves in its folder. Of several processes, only the first keeps the record."""

import dataclasses
import math
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

from netkiln.data.datasets import Finding
from netkiln.errors import ModelError, OutputError, UsageError, warn
from netkiln.model import Model
from netkiln.model.snapshots import Snapshot, SnapshotKind, SnapshotWriter
from netkiln.progress import Progress, no_progress
from netkiln.tasks.draw import palette
from netkiln.tasks.scoring import Scores
from netkiln.training import scoring
from netkiln.training.checkpoint import Checkpoint, Inputs, State, write_checkpoint
from netkiln.training.checkpoint.resuming import REPEAT, SCALING
from netkiln.training.folder import Board, RunFolder
from netkiln.training.loop.learner import Learner
from netkiln.training.loop.loader import Photos, broken_since_audit
from netkiln.training.optimizers import frozen_layers
from netkiln.training.results import BEST, CHECKPOINT, LAST, RECIPE, Plan, Point, RunState, Training
from netkiln.training.unfolding import refolded

# The state is saved this often, but rarely enough that saving takes at most a hundredth of the time.
_SAVE_SECONDS = 30
_TRAINING_PER_SAVE = 100
# Another CPU's rounding moves a score by less than this.
_SAME_SCORE = 1e-3


class Diverged(Exception):
    """The weights give outputs that are not finite."""


@dataclasses.dataclass(frozen=True)
class Saving:
    """What a run is asked to keep, besides the usual."""

    inputs: Inputs
    snapshots: SnapshotWriter | None
    # Steps. If it is set, the last weights are written with every checkpoint, and at least this often.
    save_every: int | None
    # The best weights from before the run's first step.
    best: Model | None
    read_saved: Callable[[Path], Model]


class Recorder:
    def __init__(self, plan: Plan, learner: Learner, state: State, photos: Photos, saving: Saving) -> None:
        assert plan.folder is not None
        self._plan, self._learner, self._state, self._photos, self._saving = plan, learner, state, photos, saving
        self._folder, self._data = RunFolder(plan.folder), learner.objective.data
        self._save_after = 0.0
        self.saved_step = state.step
        self._score_kept_best()
        # The checkpoint comes first: a folder that has one can be resumed, whenever the run is killed.
        self.save()
        if saving.best:
            saving.best.save(self._folder.path / BEST, force=True)
            self._score_kept_best()
        self._folder.write_text(RECIPE, plan.recipe)
        self._board = Board(self._folder, state.step)

    @property
    def is_save_due(self) -> bool:
        every = self._saving.save_every
        return time.monotonic() >= self._save_after or (every is not None and self._state.step % every == 0)

    def save_on_the_way(self) -> None:
        self.save()
        if self._saving.save_every:
            self.snapshot("last", measured=False)

    def save(self) -> None:
        """Weights that are not finite never replace the last checkpoint."""
        began, learner = time.monotonic(), self._learner
        if learner.is_finite():
            recipe = learner.recipe.replace(passes=self._plan.passes)
            checkpoint = Checkpoint(
                recipe,
                self._data.fingerprint,
                self._plan.labels,
                self._state,
                learner.tensors(),
                self._saving.inputs,
            )
            write_checkpoint(self._folder.path / CHECKPOINT, checkpoint)
            self.saved_step = self._state.step
        self.write_lists()
        self._save_after = time.monotonic() + max(_SAVE_SECONDS, _TRAINING_PER_SAVE * (time.monotonic() - began))

    def write_lists(self) -> None:
        self._folder.write_log(self._state.history)
        self._folder.write_skipped(self._skipped)

    def log(self, rate: float, metrics: dict[str, float]) -> None:
        state = self._state
        loss = fmean(state.losses) if state.losses else math.nan
        if state.history and state.history[-1].step == state.step:
            earlier = state.history.pop()
            loss, rate = earlier.loss, earlier.rate
        state.history.append(
            Point(state.step, state.images / self._plan.train_images, state.seconds, rate, loss, metrics)
        )
        state.losses.clear()
        self._board.add(state.history[-1])

    def score(self, rate: float, progress: Progress) -> None:
        """Scores the weights, and writes them as last.onnx and perhaps as best.onnx."""
        state, model = self._state, self.model()
        try:
            scores, faults = self._scores_of(model, progress)
        except ModelError as cause:
            raise Diverged from cause
        if faults and not self._photos.skip_bad:
            raise broken_since_audit(faults[0])
        self.note_faults(faults)
        self.log(rate, scores.metrics)
        self.write(model, "last")
        if state.best is None or self._worth(scores) >= self._worth(state.best):
            self.write(model, "best")
            state.best, state.best_step = scores, state.step

    def note_faults(self, faults: list[Finding]) -> None:
        for fault in faults:
            if fault not in self._state.faults:
                self._state.faults.append(fault)
                warn(f"{fault}; going on without it")

    def model(self, *, measured: bool = True) -> Model:
        """With the weights that are scored and shipped."""
        return refolded(self._trained_model(measured=measured))

    def _trained_model(self, *, measured: bool) -> Model:
        learner, recipe = self._learner, self._learner.recipe
        model: Model = (learner.average or learner.network).to_model()
        if not (measured and recipe.statistics_images and any(True for _ in learner.network.buffers())):
            return model
        total = len(self._photos.samples)
        count = min(recipe.statistics_images, total)
        photos = [self._photos.read(place * total // count)[1] for place in range(count)]
        frozen = list(frozen_layers(model, recipe.freeze))
        batch = math.ceil(recipe.batch / self._plan.passes / self._plan.processes)
        return scoring.with_measured_statistics(model, photos, batch, frozen, learner.device)

    def write(self, model: Model, kind: SnapshotKind) -> None:
        if name := {"best": BEST, "last": LAST}.get(kind):
            model.save(self._folder.path / name, force=True)
        if writer := self._saving.snapshots:
            writer(Snapshot(kind, model, self._folder.path, self._state.step, self._plan.batch))

    def snapshot(self, kind: SnapshotKind, *, measured: bool = True) -> None:
        if (self._saving.snapshots or kind == "last") and self._learner.is_finite():
            self.write(self.model(measured=measured), kind)

    def result(self, run_state: RunState) -> Training:
        state, best = self._state, self._folder.path / BEST
        training = Training(
            plan=self._plan,
            state=run_state,
            steps=state.step,
            epochs=state.images / self._plan.train_images,
            seconds=state.seconds,
            images_per_second=state.images_per_second,
            skipped_steps=len(state.failed_steps),
            skipped=self._skipped,
            history=tuple(state.history),
            colors=palette(len(self._plan.labels), self._learner.network.model.card.colors),
        )
        if state.best is None:
            return training
        shown = run_state == "finished" and best.exists()
        return dataclasses.replace(
            training,
            best=best,
            best_step=state.best_step,
            metrics=state.best.metrics,
            classes=state.best.classes,
            confusion=state.best.confusion,
            examples=scoring.examples(self._saving.read_saved(best), self._data.validation, self._learner.device)
            if shown
            else (),
        )

    def _score_kept_best(self) -> None:
        """On resuming, the score to beat is that of best.onnx as it is now, on the images as they are now.

        The checkpoint's may be of other images, or of an older file if the run ended between writing the two.
        """
        state, path = self._state, self._folder.path / BEST
        if not path.exists():
            if state.best is not None:
                warn(f"{path} is gone, so the next weights that are scored take its place")
                state.forget_best()
            return
        advice = "Move it away, and resume again."
        try:
            model = self._saving.read_saved(path)
            card, own = model.card, self._learner.network.model.card
            if (card.task, card.labels) != (own.task, own.labels) or card.preprocessing is None:
                raise OutputError(f"{path} is not a Model of this run's classes", advice)
            scores, _ = self._scores_of(model, no_progress)
        except ModelError as cause:
            raise OutputError(cause.message, advice) from cause
        if any(getattr(card.preprocessing, name) != getattr(own.preprocessing, name) for name in SCALING):
            raise UsageError(f"{path} was trained with another preprocessing", REPEAT)
        if state.best is None or abs(self._worth(scores) - self._worth(state.best)) > _SAME_SCORE:
            state.best_step = None
        state.best = scores

    def _scores_of(self, model: Model, progress: Progress) -> tuple[Scores, list[Finding]]:
        learner = self._learner
        return scoring.score(model, self._data.validation, learner.recipe, learner.device, progress)

    @property
    def _skipped(self) -> tuple[Finding, ...]:
        return tuple(dict.fromkeys((*self._plan.skipped, *self._state.faults)))

    def _worth(self, scores: Scores) -> float:
        value = scores.metrics.get(self._plan.metric, math.nan)
        return -math.inf if math.isnan(value) else value
