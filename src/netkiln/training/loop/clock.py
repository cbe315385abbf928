"""Where a run is, and what is due there."""

import math
from dataclasses import dataclass

from netkiln.model.recipe import Recipe
from netkiln.training.checkpoint import State
from netkiln.training.schedule import Time, steps_of

# Unless the Recipe says when, a run is scored this often, and at most once an epoch...
_SCORINGS = 20
# ...and in a timed run, only after training for this many times as long as the last scoring took.
_TRAINING_PER_SCORING = 20


@dataclass(frozen=True)
class RunClock:
    recipe: Recipe
    state: State
    train_images: int

    @property
    def now(self) -> Time:
        return Time(self.state.step, self.state.images, self.state.images / self.train_images, self._done)

    @property
    def after_next_step(self) -> Time:
        """In a timed run, this is a guess from the steps so far."""
        step, images = self.state.step + 1, self.state.images + self.recipe.batch
        steps = steps_of(self.recipe, self.train_images)
        return Time(
            step, images, images / self.train_images, step / steps if steps else self._done * step / max(step - 1, 1)
        )

    @property
    def is_over(self) -> bool:
        return self.state.step > 0 and self._done >= 1

    @property
    def seconds_left(self) -> float:
        if self.recipe.minutes:
            return max(0.0, self._timed_seconds - self.state.seconds)
        steps, taken = steps_of(self.recipe, self.train_images) or 0, self.state.step - self.state.first_step
        return self.state.seconds * max(steps - self.state.step, 0) / taken if taken else math.nan

    @property
    def is_scoring_due(self) -> bool:
        state, recipe = self.state, self.recipe
        last = next((point for point in reversed(state.history) if point.metrics), None)
        step, epoch = (last.step, last.epoch) if last else (state.first_step, state.first_images / self.train_images)
        if state.step == step:
            return self.is_over and last is None
        if self.is_over or recipe.validate_every:
            return self.is_over or self.has_passed(recipe.validate_every)
        if self.now.epoch - epoch < 1 - 1e-9:
            return False
        if recipe.minutes:
            gap = max(self._timed_seconds / _SCORINGS, _TRAINING_PER_SCORING * state.scoring_seconds)
            return state.seconds - (last.seconds if last else 0) >= gap and self.seconds_left > gap / 2
        return self._done * (1 - step / state.step) >= 1 / _SCORINGS - 1e-9

    @property
    def is_logging_due(self) -> bool:
        """Every step at first, then ever more rarely."""
        return len(self.state.losses) > min(self.state.step // 100, 99)

    def has_passed(self, every: float | None) -> bool:
        """Whether the last step went past a multiple of so many of the Recipe's `every_unit`."""
        if not every:
            return False
        now, unit = self.now.counted_in(self.recipe.every_unit), self.recipe.every_unit
        step = Time(1, self.recipe.batch, self.recipe.batch / self.train_images, 0).counted_in(unit)
        return math.floor(now / every + 1e-9) > math.floor((now - step) / every + 1e-9)

    def done_at(self, step: int) -> float:
        """The share of the run that is done by a step that is near. A timed run goes by the time that it is now."""
        steps = steps_of(self.recipe, self.train_images)
        return min(1.0, step / steps if steps else self.state.seconds / self._timed_seconds)

    @property
    def _done(self) -> float:
        return self.done_at(self.state.step)

    @property
    def _timed_seconds(self) -> float:
        """What the minutes leave after the audit and for the last scoring; never less than half of them."""
        seconds = 60 * (self.recipe.minutes or 0)
        return max(seconds - self.state.opening_seconds - 1.5 * self.state.scoring_seconds, seconds / 2)
