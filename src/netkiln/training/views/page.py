"""The page of a training run."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean

from netkiln.auditing.page import findings_section
from netkiln.evaluation.confusion import confusion_section
from netkiln.evaluation.page import by_class_section
from netkiln.evaluation.views import NAMES, class_table, fraction
from netkiln.report.html.blocks import Chart, Facts, Figure, Gallery, Notes, Page, Section, Shape, Table, Tone
from netkiln.report.html.charts import grid, line, linear_scale, percent, text
from netkiln.report.html.pictures import beside_truth
from netkiln.tasks import scorer_of
from netkiln.training.results import Point, Training
from netkiln.training.views.terminal import cautions, duration, effort, plan_facts

_MOST_POINTS = 200
_STATES: dict[str, tuple[str, Tone]] = {
    "running": ("Still training", "main"),
    "finished": ("Finished", "good"),
    "interrupted": ("Interrupted", "warn"),
    "failed": ("Stopped by a fault", "bad"),
}

Curve = Sequence[tuple[float, float]]  # step, value


def train_page(result: Training) -> Page:
    plan, (state, tone) = result.plan, _STATES[result.state]
    metric, scored = NAMES.get(plan.metric, plan.metric), [point for point in result.history if point.metrics]
    best = f": {metric} {fraction(result.metrics.get(plan.metric, math.nan))}" if result.metrics else ""
    source = [f"The scores are those of best.onnx, from step {result.best_step:,}."] if result.best_step else []
    scores = [(point.step, point.metrics.get(plan.metric, math.nan)) for point in scored]
    examples = list(_examples(result))
    notes: list[tuple[str, Tone]] = [(notice, "plain") for notice in plan.notices]
    return Page(
        verb="train",
        subject=plan.model,
        verdict=state + best,
        tone=tone,
        details=[f"{effort(result)}.", *source, *cautions(result)],
        figures={NAMES[key]: fraction(value) for key, value in result.metrics.items()},
        sections=[
            Section(f"{metric} by step", _chart(metric, scores, result.steps, dots=True), "On the validation images."),
            Section("Loss by step", _chart("Loss", _thinned(result.history, lambda point: point.loss), result.steps)),
            *([by_class_section(result.classes)] if result.classes else []),
            Section("Predictions", [Gallery(examples)] if examples else [], "On evenly spaced validation images."),
            *([confusion_section(result.confusion, scorer_of(plan.task).counted)] if result.confusion else []),
            Section("Rate by step", _chart("Rate", _thinned(result.history, lambda point: point.rate), result.steps)),
            Section("Run", [Facts(plan_facts(plan)), Notes(notes)], "recipe.yaml has every setting."),
            findings_section("Files that were left out", result.skipped),
            Section("Scorings", [_scorings(scored)] if scored else []),
            Section("Classes", [Table(*class_table(result.classes, plan.task))] if result.classes else []),
        ],
    )


def _thinned(history: Sequence[Point], value_of: Callable[[Point], float]) -> Curve:
    """Means over equal stretches of the run."""
    points = [point for point in history if math.isfinite(value_of(point))]
    width = max(1, math.ceil(points[-1].step / _MOST_POINTS)) if points else 1
    groups = (list(group) for _, group in itertools.groupby(points, lambda point: point.step // width))
    return [(fmean(point.step for point in group), fmean(map(value_of, group))) for group in groups]


def _chart(name: str, curve: Curve, steps: int, *, dots: bool = False) -> list[Chart]:
    if not (curve := [(step, value) for step, value in curve if math.isfinite(value)]):
        return []
    # The first losses can be so large that they would flatten all the others.
    values = sorted(value for _, value in curve)
    scale = linear_scale(min(values[-1], 4 * values[len(values) * 3 // 4]) or values[-1], "{:.3g}".format)
    places = [(100 * step / steps, scale.place(value)) for step, value in curve]
    shapes = [*grid(scale), *(line(start, end, "main") for start, end in itertools.pairwise(places))]
    ticks = [tick for tick in linear_scale(steps).ticks if tick <= steps and tick == round(tick)]
    shapes += [text(100 * tick / steps, 100, f"{tick:,.0f}", "below") for tick in ticks]
    for (x, y), (step, value) in zip(places, curve, strict=True) if dots or len(curve) == 1 else ():
        dot: dict[str, str | float] = {"class": "main", "cx": percent(x), "cy": percent(y), "r": 3.5}
        shapes.append(Shape("circle", dot, tooltip=f"step {step:,.0f}: {value:.3f}"))
    return [Chart(f"{name} by step", shapes)]


def _examples(result: Training) -> Iterator[Figure]:
    labels, colors = result.plan.labels, result.colors
    for example in result.examples:
        yield beside_truth(example.name, example.photo, example.truth, ("best.onnx", example.answer), labels, colors)


def _scorings(scored: Sequence[Point]) -> Table:
    headings = [">Step", ">Epoch", ">Time", *(f">{NAMES[key]}" for key in scored[0].metrics)]
    rows = [
        [f"{point.step:,}", f"{point.epoch:.1f}", duration(point.seconds), *map(fraction, point.metrics.values())]
        for point in scored
    ]
    return Table(headings, rows)
