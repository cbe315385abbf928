"""The one training loop."""

import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import NoReturn

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list, gather_object

from netkiln.errors import DataError, OutputError, TrainingError, warn
from netkiln.keywords import Keyword
from netkiln.progress import Progress
from netkiln.text import some
from netkiln.training.checkpoint import State
from netkiln.training.loop.clock import RunClock
from netkiln.training.loop.learner import Learner
from netkiln.training.loop.loader import Batch, Loader
from netkiln.training.loop.recorder import Diverged, Recorder
from netkiln.training.results import CHECKPOINT, Plan, RunState, Status, Training, Watch
from netkiln.training.schedule import rate_factor

# The run stops at this many skipped steps within so many steps.
_FAILURES, _WITHIN_STEPS = 3, 100
_LOSS_SMOOTHING = 0.9
_IMAGES_NAMED = 64


class _Interrupted(Exception):
    pass


@dataclass
class Loop:
    plan: Plan
    learner: Learner
    loader: Loader
    state: State
    accelerator: Accelerator
    # None in every process but the first.
    recorder: Recorder | None
    interrupt: threading.Event
    watch: Watch
    progress: Progress
    _smooth_loss: float = field(default=math.nan, init=False)
    _rate: float = field(default=0.0, init=False)

    def __post_init__(self) -> None:
        self._clock = RunClock(self.learner.recipe, self.state, self.plan.train_images)
        self._passes, self._mark = self.plan.passes, time.monotonic()

    def run(self) -> Training:
        """Whatever ends the run, the folder can be resumed, and `watch` hears how it ended."""
        try:
            with closing(self.loader.batches(self.state.step, self.state.images, self._clock.done_at)) as batches:
                while self._carry_on(batches):
                    pass
            if self.recorder:
                self.recorder.snapshot("final")
        except _Interrupted:
            self._save()
            self._report("interrupted")
            raise KeyboardInterrupt from None
        except DataError as error:
            self._save()
            self._report("failed")
            raise DataError(
                error.message, *error.details, f"{self._kept} {Keyword('resume', True)} goes on from there."
            ) from error
        except OutputError as error:
            self._report("failed")
            raise OutputError(
                error.message, *error.details, f"{self._kept} {Keyword('resume', True)} goes on from there."
            ) from error
        except TrainingError:
            if self.recorder:
                self.recorder.write_lists()
            self._report("failed")
            raise
        results: list[Training] = broadcast_object_list([self._report("finished")])
        return results[0]

    def _carry_on(self, batches: Iterator[Batch]) -> bool:
        """Scoring comes before the step, so that a run resumed at any moment does the same things in the same order."""
        clock, batch, error = self._clock, None, None
        with self._timed(of_steps=True):
            try:
                batch = next(batches)
            except DataError as cause:
                error = cause
        self._agree()
        is_over = clock.is_over
        if self.recorder and clock.is_scoring_due:
            self._score(self.recorder, is_last=is_over)
        if is_over:
            return False
        self._stop_if_asked(error)
        assert batch is not None
        with self._timed(of_steps=True):
            self._step(batch)
        if self.recorder:
            with self._timed():
                self._keep_record(self.recorder)
        return True

    def _step(self, batch: Batch) -> None:
        state, recipe = self.state, self.learner.recipe
        factor = rate_factor(recipe.schedule, self._clock.now, self._clock.after_next_step, recipe.seed)
        self._rate = factor * recipe.optimizer.rate
        self.learner.objective.done = self._clock.now.run
        loss = self._fitting_step(batch, factor)
        if loss is None:
            self._note_failure(batch)
        else:
            state.losses.append(loss)
            before = loss if math.isnan(self._smooth_loss) else self._smooth_loss
            self._smooth_loss = _LOSS_SMOOTHING * before + (1 - _LOSS_SMOOTHING) * loss
        state.step += 1
        state.images += recipe.batch

    def _fitting_step(self, batch: Batch, factor: float) -> float | None:
        """Splits the batch further where the estimate of memory proves too low."""
        while True:
            try:
                return self.learner.step(batch, self.state.step, factor, self._passes)
            except (RuntimeError, MemoryError) as error:
                if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "allocate memory" not in str(error):
                    raise
                # Other processes would be left waiting in the step that this one repeats.
                if self._passes >= len(batch.images) or self.plan.processes > 1:
                    raise TrainingError(
                        f"step {self.state.step + 1:,} ran out of memory",
                        f"{self._kept} Use more {Keyword('passes')}, or a smaller {Keyword('augment.crop')}, "
                        f"with {Keyword('resume', True)}.",
                    ) from error
            self._passes = min(2 * self._passes, len(batch.images))
            seen = math.ceil(len(batch.images) / self._passes)
            warn(f"out of memory: each batch now takes {self._passes} passes, so batch norm sees only {seen} at a time")

    def _note_failure(self, batch: Batch) -> None:
        state = self.state
        state.failed_steps.append(state.step)
        recent = [step for step in state.failed_steps if step > state.step - _WITHIN_STEPS]
        # A run of one or two steps must not end well with the weights that it began with.
        if len(recent) >= _FAILURES or len(state.failed_steps) + state.first_step == self.plan.steps:
            self._give_up(
                batch, f"the loss or a gradient was not finite in steps {', '.join(f'{n + 1:,}' for n in recent)}"
            )
        if self.recorder:
            warn(f"step {state.step + 1:,} is skipped: its loss or a gradient is not finite. {_named(batch.names)}")

    def _give_up(self, batch: Batch, reason: str) -> NoReturn:
        own = self.learner.first_fault(batch, self.state.step, self._passes), batch.names
        faults, names = zip(*gather_object([own]), strict=True)
        raise TrainingError(
            f"{reason}, so the run has stopped",
            next(filter(None, faults), "Each pass is finite by itself, but the sum of their gradients is not."),
            _named([name for part in names for name in part]),
            f"{self._kept} The usual cause is too high a rate: try a tenth of it with {Keyword('optimizer.rate')}.",
        )

    def _keep_record(self, recorder: Recorder) -> None:
        state, clock = self.state, self._clock
        recorder.note_faults(list(self.loader.photos.faults.values()) if self.loader.photos.skip_bad else [])
        if clock.is_logging_due:
            recorder.log(self._rate, {})
        if is_periodic := clock.has_passed(self.learner.recipe.snapshot_every):
            recorder.snapshot("periodic")
        # Weights that have just failed are not the last good ones.
        if is_periodic or (recorder.is_save_due and state.failed_steps[-1:] != [state.step - 1]):
            recorder.save_on_the_way()
        if state.best is None:
            # Until one has been timed, a scoring is taken to cost half as much per pixel as training.
            pixels = self.plan.validation_images * math.prod(self.plan.size) / math.prod(self.plan.crop)
            state.scoring_seconds = 0.5 * pixels / state.images_per_second
        scored = [point.metrics.get(self.plan.metric) for point in state.history[-1000:] if point.metrics]
        best = state.best.metrics.get(self.plan.metric) if state.best else None
        speed, now = state.images_per_second, clock.now
        latest = scored[-1] if scored else None
        self.watch(
            Status(
                state.step, now.epoch, now.run, self._smooth_loss, self._rate, speed, clock.seconds_left, latest, best
            )
        )

    def _score(self, recorder: Recorder, *, is_last: bool) -> None:
        def progress(stage: str, done: int, total: int | None) -> None:
            if self.interrupt.is_set() and self.plan.processes == 1:
                raise _Interrupted
            self.progress(stage, done, total)

        before = self.state.seconds
        try:
            with self._timed():
                recorder.score(self._rate, progress)
        except Diverged as cause:
            raise TrainingError(
                f"after step {self.state.step:,}, the weights give NaN when they are scored, so the run has stopped",
                f"{self._kept} The usual cause is too high a rate: try a tenth of it with {Keyword('optimizer.rate')}.",
            ) from cause
        # The end of a timed run depends on this, and must not move once it is reached.
        if not is_last:
            self.state.scoring_seconds = self.state.seconds - before
        recorder.save()
        if not is_last:
            self._report("running")

    def _agree(self) -> None:
        """The first process keeps the time for all."""
        if self.plan.processes > 1 and self.plan.minutes:
            times = [self.state.seconds, self.state.opening_seconds, self.state.scoring_seconds]
            first = self.accelerator.gather(torch.tensor(times, dtype=torch.float64, device=self.accelerator.device))
            self.state.seconds, self.state.opening_seconds, self.state.scoring_seconds = first[:3].tolist()

    def _stop_if_asked(self, error: DataError | None) -> None:
        """If one process must stop, all do."""
        stops = [self.interrupt.is_set(), error is not None]
        if self.plan.processes > 1:
            stops = self.accelerator.reduce(torch.tensor(stops, device=self.accelerator.device).float(), "sum").tolist()
        if stops[1]:
            message, *details = next(filter(None, gather_object([error and (error.message, *error.details)])))
            raise DataError(message, *details) from error
        if stops[0]:
            raise _Interrupted

    def _save(self) -> None:
        if self.recorder:
            self.recorder.save()
            self.recorder.snapshot("last", measured=False)
            self.recorder.snapshot("stopped", measured=False)
        if self.plan.processes > 1 and self.interrupt.is_set():
            self.accelerator.wait_for_everyone()

    def _report(self, state: RunState) -> Training | None:
        if self.recorder is None:
            return None
        self.watch(training := self.recorder.result(state))
        return training

    @property
    def _kept(self) -> str:
        assert self.plan.folder is not None
        step = f" of step {self.recorder.saved_step:,}" if self.recorder else ""
        return f"{self.plan.folder / CHECKPOINT} holds the sound state{step}."

    @contextmanager
    def _timed(self, *, of_steps: bool = False) -> Iterator[None]:
        """Counts the time since the last timed block, so that none goes uncounted."""
        began = time.monotonic()
        yield
        now = time.monotonic()
        self.state.seconds += now - self._mark
        self.state.step_seconds += now - began if of_steps else 0
        self._mark = now


def _named(images: Sequence[str]) -> str:
    return f"The batch holds {some(list(dict.fromkeys(images)), _IMAGES_NAMED)}."
