"""A training run in the terminal, with a live display while it runs, and as a page."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from statistics import fmean

from rich.console import Console, Group
from rich.filesize import decimal
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from netkiln.auditing.views import findings_section
from netkiln.errors import OutputError, warn
from netkiln.evaluation.views import (
    NAMES,
    by_class_section,
    class_table,
    confusion_section,
    fraction,
    print_class_scores,
    print_metrics,
)
from netkiln.keywords import Keyword
from netkiln.passes.size import size_text
from netkiln.report.charts import grid, line, linear_scale, percent, text
from netkiln.report.page import Chart, Facts, Figure, Gallery, Notes, Page, Section, Shape, Table, Tone, write_page
from netkiln.report.pictures import beside_truth
from netkiln.report.terminal import make_console, print_table, say
from netkiln.report.text import printable
from netkiln.tasks import scorer_of
from netkiln.text import counted
from netkiln.training.processes import is_first_process
from netkiln.training.results import PAGE, SKIPPED, Plan, Point, Status, Training

# Where stderr is not a terminal, a line is written this often.
_LINE_SECONDS = 30
_FAULTS_SHOWN = 20
_MOST_POINTS = 200
_STATES: dict[str, tuple[str, Tone]] = {
    "running": ("Still training", "main"),
    "finished": ("Finished", "good"),
    "interrupted": ("Interrupted", "warn"),
    "failed": ("Stopped by a fault", "bad"),
}

Curve = Sequence[tuple[float, float]]  # step, value


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))).removeprefix("0:") if math.isfinite(seconds) else "?"


def metric_name(plan: Plan, key: str) -> str:
    name = NAMES.get(key, key)
    return name if plan.labelled else f"Agreement ({name})"


def plan_facts(plan: Plan) -> dict[str, str]:
    crop = f", on crops of {size_text(plan.crop)}" if plan.crop != plan.size else ""
    frozen = f"{plan.trained_parameters:,} of {plan.parameters:,} parameters are trained"
    passes = f" in {plan.passes} passes" if plan.passes > 1 else ""
    processes = f"{plan.processes} processes, " if plan.processes > 1 else ""
    length = f"{plan.minutes:g} minute{'s' * (plan.minutes != 1)}" if plan.minutes else counted(plan.steps or 0, "step")
    classes, images = counted(len(plan.labels), "class", "classes"), counted(plan.train_images, "image")
    lesson = "beside the labels" if plan.labelled else "with no labels, so scores are agreement with it"
    return {
        "Model": f"{plan.model} at {size_text(plan.size)}{crop}; {frozen}",
        "Data": f"{plan.data}: {classes}, {images} to train on, {plan.validation_images:,} to score",
        **({"Teacher": f"{plan.teacher}, {lesson}"} if plan.teacher else {}),
        "Run": f"{length}, batch {plan.batch}{passes}, {processes}{plan.device.upper()}, {plan.precision}",
        "Memory": f"about {decimal(plan.memory.needed)} of {decimal(plan.memory.available)}",
    }


def _shown_metrics(plan: Plan) -> dict[str, str]:
    """By key, the titles of the metric that picks best.onnx, and then of the task's usual ones."""
    scorer = scorer_of(plan.task)
    return {key: metric_name(plan, key) for key in (plan.metric, scorer.finer, scorer.headline) if key}


def _scores(plan: Plan, metrics: Mapping[str, float]) -> list[str]:
    return [f"{title} {fraction(metrics.get(key, math.nan))}" for key, title in _shown_metrics(plan).items()]


def _plan_lines(plan: Plan) -> Iterator[tuple[str, str | None]]:
    yield from ((f"{name:<8}{fact}", None) for name, fact in plan_facts(plan).items())
    yield from ((f"note: {notice}", "cyan") for notice in plan.notices)
    yield from ((f"skipped: {fault}", "yellow") for fault in plan.skipped[:_FAULTS_SHOWN])
    if len(plan.skipped) > _FAULTS_SHOWN:
        yield f"skipped: {len(plan.skipped) - _FAULTS_SHOWN:,} more, which {SKIPPED} lists", "yellow"


class Display:
    """Shows a run on stderr, and keeps its page up to date."""

    def __init__(self, console: Console, page: Callable[[Training], Page], *, show_plan: bool) -> None:
        self._console, self._page, self._show_plan = console, page, show_plan
        self._metric, self._stage = "", ""
        self._status: Status | None = None
        # Of the latest scoring, besides the metric that a Status has.
        self._other_scores: list[str] = []
        self._next_line = 0.0

    def __rich__(self) -> Group:
        if self._status is None:
            return Group(Text(self._stage))
        bar = ProgressBar(total=1, completed=self._status.done, width=min(self._console.width, 100))
        return Group(Text(self._status_line(self._status)), bar, Text(self._stage, "dim"))

    def progress(self, stage: str, done: int, total: int | None) -> None:
        self._stage = printable(f"{stage} {done:,}" + (f" of {total:,}" if total else ""))

    def watch(self, event: Plan | Status | Training) -> None:
        self._stage = ""
        if isinstance(event, Plan):
            self._metric = metric_name(event, event.metric)
            for words, style in _plan_lines(event) if self._show_plan else ():
                self._say(words, style)
        elif isinstance(event, Status):
            self._status = event
            if not self._console.is_terminal and time.monotonic() >= self._next_line:
                self._next_line = time.monotonic() + _LINE_SECONDS
                self._say(self._status_line(event))
        else:
            self._show_result(event)

    def _show_result(self, result: Training) -> None:
        assert result.plan.folder is not None
        if result.state == "interrupted":
            again = f"add {Keyword('resume', True)} to the same command"
            self._say(f"Stopped after step {result.steps:,}, and saved. To go on, {again}.")
        elif result.state != "failed" and (point := result.history[-1]).metrics:
            mark = "  (best so far)" if result.best_step == point.step else ""
            scores = _scores(result.plan, point.metrics)
            self._other_scores = scores[1:]
            self._say(f"step {point.step:,}  epoch {point.epoch:.1f}  {'  '.join(scores)}{mark}", "bold")
        try:
            write_page(self._page(result), result.plan.folder / PAGE, force=True)
        except OutputError as error:
            warn(error.message)

    def _status_line(self, status: Status) -> str:
        parts = [f"step {status.step:,}", f"epoch {status.epoch:.1f}", f"loss {status.loss:.4g}"]
        if status.latest is not None and status.best is not None:
            parts.append(f"{self._metric} {fraction(status.latest)} (best {fraction(status.best)})")
        parts += [*self._other_scores, f"rate {status.rate:.2g}", f"{status.images_per_second:,.1f} images/s"]
        return "  ".join([*parts, f"{duration(status.seconds_left)} left"])

    def _say(self, words: str, style: str | None = None) -> None:
        self._console.print(printable(words), style=style, soft_wrap=True)


@contextmanager
def training_display(*, show_plan: bool, page: Callable[[Training], Page] | None = None) -> Iterator[Display]:
    console = make_console(stderr=True)
    display = Display(console, page or train_page, show_plan=show_plan)
    if not console.is_terminal or not is_first_process():
        yield display
        return
    with Live(display, console=console, transient=True, redirect_stdout=False, refresh_per_second=2):
        yield display


def print_training(result: Training) -> None:
    plan = result.plan
    if result.state == "planned":
        _print_dry_run(plan)
        return
    print_class_scores(result.classes, plan.task)
    say(f"{plan.model} on {plan.data}: {effort(result)}", "bold")
    print_metrics(result.metrics, plan.metric)
    for caution in cautions(result):
        say(caution, "yellow")
    if result.best and result.best_step:
        say(f"These are the scores of {result.best}, from step {result.best_step:,}. See {result.best.parent / PAGE}")


def effort(result: Training) -> str:
    return (
        f"{counted(result.steps, 'step')}, {result.epochs:,.1f} epochs in {duration(result.seconds)}, "
        f"{result.images_per_second:,.1f} images/s"
    )


def cautions(result: Training) -> Iterator[str]:
    if not result.plan.labelled:
        yield f"These scores are agreement with the teacher {result.plan.teacher}, not accuracy: there are no labels."
    if result.skipped:
        yield f"Faulty files that were left out: {len(result.skipped):,}. {SKIPPED} lists them."
    if result.skipped_steps:
        yield f"Steps that were skipped because they were not finite: {result.skipped_steps:,}."


def _print_dry_run(plan: Plan) -> None:
    memory = plan.memory
    for words, style in _plan_lines(plan):
        say(words, style)
    say()
    rows = (
        [str(row.batch), decimal(row.bytes), "yes" if row.bytes <= memory.available else "no"]
        for row in memory.by_batch
    )
    print_table([">Batch", ">Memory", "Fits"], rows)
    say()
    say(
        f"The largest batch that fits in one pass is {memory.largest_batch:,}."
        if memory.largest_batch
        else f"Not even one image fits. Use a smaller {Keyword('augment.crop')} or {Keyword('size')}.",
        "bold",
    )


def train_page(result: Training) -> Page:
    plan, (state, tone) = result.plan, _STATES[result.state]
    scored = [point for point in result.history if point.metrics]
    best = f": {', '.join(_scores(plan, result.metrics))}" if result.metrics else ""
    source = [f"The scores are those of best.onnx, from step {result.best_step:,}."] if result.best_step else []
    examples = list(_examples(result))
    notes: list[tuple[str, Tone]] = [(notice, "plain") for notice in plan.notices]
    return Page(
        verb="train",
        subject=plan.model,
        verdict=state + best,
        tone=tone,
        details=[f"{effort(result)}.", *source, *cautions(result)],
        figures={metric_name(plan, key): fraction(value) for key, value in result.metrics.items()},
        sections=[
            *(_score_section(key, title, scored, result.steps) for key, title in _shown_metrics(plan).items()),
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


def _score_section(key: str, title: str, scored: Sequence[Point], steps: int) -> Section:
    curve = [(point.step, point.metrics.get(key, math.nan)) for point in scored]
    return Section(f"{title} by step", _chart(title, curve, steps, dots=True), "On the validation images.")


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
    labels, colors, source = result.plan.labels, result.colors, "Truth" if result.plan.labelled else "Teacher"
    for example in result.examples:
        given = "best.onnx", example.answer
        yield beside_truth(example.name, example.photo, example.truth, given, labels, colors, source)


def _scorings(scored: Sequence[Point]) -> Table:
    headings = [">Step", ">Epoch", ">Time", *(f">{NAMES.get(key, key)}" for key in scored[0].metrics)]
    rows = [
        [f"{point.step:,}", f"{point.epoch:.1f}", duration(point.seconds), *map(fraction, point.metrics.values())]
        for point in scored
    ]
    return Table(headings, rows)
