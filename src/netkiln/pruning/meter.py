"""Holds a Model against a Budget: by the compiler's Plan, and then by the built C."""

import math
import statistics
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from netkiln.building.code import CodeSettings, Compiled, compile_code, pixel_workspace
from netkiln.compiler import Goal, make_plan
from netkiln.compiler.plan import Plan
from netkiln.compiler.targets import find_target
from netkiln.compress.prune import costs
from netkiln.errors import NetkilnWarning, warn
from netkiln.inspection.cost import layer_costs
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.profiling.timing import turns
from netkiln.pruning.results import Budget, Figures
from netkiln.quantizing import AccuracyGoal, quantize_and_judge
from netkiln.tasks.samples import Sample

# Room for the noise of a measurement, and for what training and calibration change in the code and its tables.
TIME_MARGIN, FLASH_MARGIN = 1.02, 1.01
_TIMED_SECONDS, _MOST_PAIRS = 2.0, 500

CostOf = Callable[[costs.Widths, Plan], costs.Cost]


@dataclass(frozen=True)
class Reading:
    figures: Figures
    # The Model at the Budget's precision, and how it is to be built.
    reduced: Model
    goal: Goal
    plan: Plan
    # The Plan with the smallest arena, where the Budget limits that.
    smallest: Plan | None
    is_confirmed: bool = False


class Meter:
    def __init__(self, original: Model, budget: Budget, samples: Sequence[Sample]) -> None:
        """`samples` calibrate the Budget's precision, and the first is timed."""
        self.budget, self.target, self._samples = budget, find_target(budget.target), samples
        self._original = self._reduced(original)
        self._cycles = costs.cycles_of(make_plan(self._original, self.target))
        self.start = self._estimate(original, self._original)

    def estimate(self, model: Model) -> Reading:
        """Its flash is that of the weights alone."""
        return self._estimate(model, self._reduced(model))

    def confirm(self, reading: Reading) -> Reading:
        """Adds the code to the flash. Where the target runs here, its time is measured in turns with the original's."""
        figures, is_timed = reading.figures, self.target.runs_at_full_speed
        if reading.is_confirmed or not (is_timed or self.budget.flash):
            return replace(reading, is_confirmed=True)
        code = self._compiled(reading.reduced, reading.goal)
        if self.budget.flash:
            if code.code_bytes is None:
                warn(f"the size of the code could not be measured, so {Keyword('flash')} holds the weights alone")
            figures = replace(figures, flash=code.artifact.plan.weight_bytes + (code.code_bytes or 0))
        if is_timed and (engine := code.engine) and (original := self._baseline.engine):
            inputs = self._samples[0].inputs
            pairs = [(original.time_run(*inputs), engine.time_run(*inputs)) for _ in turns(_TIMED_SECONDS, _MOST_PAIRS)]
            speedup = statistics.median(before / after for before, after in pairs)
            figures = replace(figures, speedup=speedup, milliseconds=1e3 * statistics.median(t for _, t in pairs))
        return replace(reading, figures=figures, is_confirmed=True)

    def excesses(self, reading: Reading) -> list[tuple[CostOf, Plan, float]]:
        """For each limit: its Cost, the Plan to take that from, and how many times the limit the Model needs."""
        budget, figures, plan = self.budget, reading.figures, reading.plan
        return [
            (costs.time_cost, plan, (budget.speedup or 0) * TIME_MARGIN / figures.speedup),
            (costs.weights_cost, plan, (figures.flash or 0) * FLASH_MARGIN / (budget.flash or math.inf)),
            (costs.arena_cost, reading.smallest or plan, (figures.ram or 0) / (budget.ram or math.inf)),
        ]

    def excess(self, reading: Reading) -> float:
        """At most 1 where the Budget is met."""
        return max(times for _, _, times in self.excesses(reading))

    def _estimate(self, model: Model, reduced: Model) -> Reading:
        # To fit its flash, `build` gives up transformed weights.
        goal, smallest, ram = Goal(weight_growth=0 if self.budget.flash else None), None, None
        if self.budget.ram:
            goal = replace(goal, workspace=pixel_workspace([reduced]))
            smallest = make_plan(reduced, self.target, replace(goal, optimize="size"))
            goal = replace(goal, ram=max(ram := goal.bytes_for(smallest), self.budget.ram))
        plan = make_plan(reduced, self.target, goal)
        parameters, flash = (
            sum(layer.parameters for layer in layer_costs(model)),
            self.budget.flash and plan.weight_bytes,
        )
        figures = Figures(parameters, self._cycles / costs.cycles_of(plan), None, flash, ram)
        return Reading(figures, reduced, goal, plan, smallest)

    @cached_property
    def _baseline(self) -> Compiled:
        return self._compiled(self._original, Goal())

    def _compiled(self, model: Model, goal: Goal) -> Compiled:
        settings = CodeSettings("network", self.target, goal, None, tune=False, c_arrays=False, weights_section=None)
        return compile_code([model], settings, goal)[0]

    def _reduced(self, model: Model) -> Model:
        if self.budget.precision == "fp32":
            return model
        # So few samples settle a Model's cost, and it is not kept.
        with warnings.catch_warnings(action="ignore", category=NetkilnWarning):
            half_sums, precision = self.target.has_half_arithmetic, self.budget.precision
            return quantize_and_judge(
                model, precision, self._samples, AccuracyGoal(), verify=False, half_sums=half_sums
            ).model
