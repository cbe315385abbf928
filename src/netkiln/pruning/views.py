"""A pruning run in the terminal and as a page: a training run's, with the widths and the score against time."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from netkiln.evaluation.views import fraction
from netkiln.pruning.results import Figures, Pruning, Thinning
from netkiln.report.charts import Columns, grid, line, linear_scale, percent, text
from netkiln.report.page import Chart, Page, Section, Shape, Table, Tone
from netkiln.report.terminal import print_table, say
from netkiln.text import some
from netkiln.training.results import Training
from netkiln.training.views import duration, metric_name, print_training, train_page

_REASONS_SHOWN = 5
_TONES: dict[str, Tone] = {"Original": "plain", "Thinned": "second", "Fine-tuned": "main"}


def notices_of(thinning: Thinning) -> Iterator[str]:
    before, after = thinning.before, thinning.after
    thinned = sum(width.after < width.before for width in thinning.widths)
    yield (
        f"Thinned {thinned:,} of {len(thinning.widths):,} layers in {duration(thinning.seconds)}, "
        f"from {before.parameters:,} parameters to {after.parameters:,}. It is {_speed(thinning)}."
    )
    by_reason: dict[str, list[str]] = {}
    for width in thinning.widths:
        if width.left_alone:
            by_reason.setdefault(width.left_alone, []).append(width.layer)
    reasons = list(by_reason.items())
    yield from (f"Left alone: {some(layers, 3)}. Cause: {reason}." for reason, layers in reasons[:_REASONS_SHOWN])
    if others := [layer for _, layers in reasons[_REASONS_SHOWN:] for layer in layers]:
        yield f"Left alone for other causes, which the report gives: {some(others, 3)}."


def _speed(thinning: Thinning) -> str:
    after, budget = thinning.after, thinning.budget
    method = "as measured" if after.milliseconds else "by the compiler's estimate"
    return f"{after.speedup:.2f} times as fast on {budget.target} in {budget.precision.upper()}, {method}"


def _stages(result: Pruning) -> list[tuple[str, Figures, float]]:
    thinning = result.thinning
    figures = thinning.before, thinning.after, thinning.after
    stages = zip(_TONES, figures, (thinning.metrics_before, thinning.metrics_thinned, result.metrics), strict=True)
    return [(name, own, metrics.get(result.plan.metric, math.nan)) for name, own, metrics in stages if metrics]


def _stage_table(result: Pruning) -> tuple[list[str], list[list[str]]]:
    def cells(figures: Figures, score: float) -> dict[str, str]:
        counts = {">Parameters": figures.parameters, ">Flash": figures.flash, ">RAM": figures.ram}
        return {
            f">{metric_name(result.plan, result.plan.metric)}": fraction(score),
            **({">ms": f"{figures.milliseconds:#.3g}".rstrip(".")} if figures.milliseconds else {}),
            ">Speed": f"{figures.speedup:.2f}x",
            **{name: f"{count:,}" for name, count in counts.items() if count},
        }

    rows = [{"Model": name} | cells(figures, score) for name, figures, score in _stages(result)]
    return list(rows[0]), [list(row.values()) for row in rows]


def _width_table(thinning: Thinning) -> tuple[list[str], list[list[str]]]:
    rows = [
        [str(place), width.layer, f"{width.before:,}", f"{width.after:,}", width.left_alone or ""]
        for place, width in enumerate(thinning.widths)
    ]
    return [">#", "Layer", ">Before", ">After", "Left alone"], rows


def print_pruning(result: Pruning) -> None:
    print_training(result)
    if result.state == "planned":
        say()
        print_table(*_width_table(result.thinning))
    say()
    print_table(*_stage_table(result))
    say(f"{result.plan.model} is {_speed(result.thinning)}.", "bold")


def prune_page(result: Training) -> Page:
    assert isinstance(result, Pruning)
    page, thinning = train_page(result), result.thinning
    sections = [
        Section("Score against time", [_score_chart(result), Table(*_stage_table(result))], "Time is on one thread."),
        Section(
            "Widths", [_width_chart(thinning), Table(*_width_table(thinning))], "The channels that each layer makes."
        ),
    ]
    details = [f"It is {_speed(thinning)}.", *page.details]
    figures = {"Speed": f"{thinning.after.speedup:.2f}x", **page.figures}
    return replace(page, verb="prune", details=details, figures=figures, sections=[*sections, *page.sections])


def _score_chart(result: Pruning) -> Chart:
    """Time is in milliseconds where it was measured, and otherwise in percent of the original's."""
    whole, unit = (ms, " ms") if (ms := result.thinning.before.milliseconds) else (100.0, "%")
    points = [(name, whole / own.speedup, score) for name, own, score in _stages(result) if math.isfinite(score)]
    across = linear_scale(1.05 * max((time for _, time, _ in points), default=whole))
    up = linear_scale(max((score for _, _, score in points), default=1))
    places = [(100 - across.place(time), up.place(score)) for _, time, score in points]
    shapes = [*grid(up), *(line(start, end, "plain") for start, end in pairwise(places))]
    shapes += [text(100 - across.place(tick), 100, name + unit, "below") for tick, name in across.ticks.items()]
    for (name, time, score), (x, y) in zip(points, places, strict=True):
        dot: dict[str, str | float] = {"class": _TONES[name], "cx": percent(x), "cy": percent(y), "r": 5}
        shapes.append(Shape("circle", dot, tooltip=f"{name}: {fraction(score)} at {time:.3g}{unit}"))
    return Chart("Score against time", shapes, {name: _TONES[name] for name, _, _ in points})


def _width_chart(thinning: Thinning) -> Chart:
    widths = thinning.widths
    columns = Columns([width.layer for width in widths], linear_scale(max(width.before for width in widths)))
    bars = [columns.bar(place, width.before, "second") for place, width in enumerate(widths)]
    bars += [columns.bar(place, width.after, "main") for place, width in enumerate(widths)]
    tooltips = (f"{width.after:,} of {width.before:,}" for width in widths)
    return columns.chart("Channels by layer", bars, tooltips, {"Kept": "main", "Removed": "second"})
