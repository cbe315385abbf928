"""A training run in the terminal: its plan, a live display while it runs, and its result."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console, Group
from rich.filesize import decimal
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from netkiln.errors import OutputError, warn
from netkiln.evaluation.views import NAMES, fraction, print_class_scores, print_metrics
from netkiln.passes.size import size_text
from netkiln.report.terminal import make_console, print_table, say
from netkiln.report.text import printable
from netkiln.training.results import PAGE, SKIPPED, Plan, Status, Training

# Where stderr is not a terminal, a line is written this often.
_LINE_SECONDS = 30
_FAULTS_SHOWN = 20


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))).removeprefix("0:") if math.isfinite(seconds) else "?"


def plan_facts(plan: Plan) -> dict[str, str]:
    crop = f", on windows of {size_text(plan.crop)}" if plan.crop != plan.size else ""
    frozen = f"{plan.trained_parameters:,} of {plan.parameters:,} parameters are trained"
    passes = f" in {plan.passes} passes" if plan.passes > 1 else ""
    processes = f"{plan.processes} processes, " if plan.processes > 1 else ""
    length = f"{plan.minutes:g} minutes" if plan.minutes else f"{plan.steps:,} steps"
    return {
        "Model": f"{plan.model} at {size_text(plan.size)}{crop}; {frozen}",
        "Data": f"{plan.data}: {len(plan.labels):,} classes, {plan.train_images:,} images to train on, "
        f"{plan.validation_images:,} to score",
        "Run": f"{length}, batch {plan.batch}{passes}, {processes}{plan.device.upper()}, {plan.precision}",
        "Memory": f"about {decimal(plan.memory.needed)} of {decimal(plan.memory.available)}",
    }


def _plan_lines(plan: Plan) -> Iterator[tuple[str, str | None]]:
    yield from ((f"{name:<8}{fact}", None) for name, fact in plan_facts(plan).items())
    yield from ((f"note: {notice}", "cyan") for notice in plan.notices)
    yield from ((f"skipped: {fault}", "yellow") for fault in plan.skipped[:_FAULTS_SHOWN])
    if len(plan.skipped) > _FAULTS_SHOWN:
        yield f"skipped: {len(plan.skipped) - _FAULTS_SHOWN:,} more, which {SKIPPED} lists", "yellow"


class Display:
    """Shows a run on stderr, and keeps its page up to date."""

    def __init__(self, console: Console, *, show_plan: bool) -> None:
        self._console, self._show_plan = console, show_plan
        self._metric, self._stage = "", ""
        self._status: Status | None = None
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
            self._metric = NAMES.get(event.metric, event.metric)
            for line, style in _plan_lines(event) if self._show_plan else ():
                self._say(line, style)
        elif isinstance(event, Status):
            self._status = event
            if not self._console.is_terminal and time.monotonic() >= self._next_line:
                self._next_line = time.monotonic() + _LINE_SECONDS
                self._say(self._status_line(event))
        else:
            self._show_result(event)

    def _show_result(self, result: Training) -> None:
        from netkiln.report.html.render import write_page
        from netkiln.training.views.page import train_page

        assert result.plan.folder is not None
        if result.state == "interrupted":
            self._say(f"Stopped after step {result.steps:,}, and saved. To go on, add --resume to the same command.")
        elif result.state != "failed" and (point := result.history[-1]).metrics:
            mark = "  (best so far)" if result.best_step == point.step else ""
            value = fraction(point.metrics.get(result.plan.metric, math.nan))
            self._say(f"step {point.step:,}  epoch {point.epoch:.1f}  {self._metric} {value}{mark}", "bold")
        try:
            write_page(train_page(result), result.plan.folder / PAGE, force=True)
        except OutputError as error:
            warn(error.message)

    def _status_line(self, status: Status) -> str:
        parts = [f"step {status.step:,}", f"epoch {status.epoch:.1f}", f"loss {status.loss:.4g}"]
        if status.latest is not None and status.best is not None:
            parts.append(f"{self._metric} {fraction(status.latest)} (best {fraction(status.best)})")
        parts += [f"rate {status.rate:.2g}", f"{status.images_per_second:,.1f} images/s"]
        return "  ".join([*parts, f"{duration(status.seconds_left)} left"])

    def _say(self, line: str, style: str | None = None) -> None:
        self._console.print(printable(line), style=style, soft_wrap=True)


@contextmanager
def training_display(*, show_plan: bool) -> Iterator[Display]:
    console = make_console(stderr=True)
    display = Display(console, show_plan=show_plan)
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
    for line in cautions(result):
        say(line, "yellow")
    if result.best and result.best_step:
        say(f"These are the scores of {result.best}, from step {result.best_step:,}. See {result.best.parent / PAGE}")


def effort(result: Training) -> str:
    return (
        f"{result.steps:,} steps, {result.epochs:,.1f} epochs in {duration(result.seconds)}, "
        f"{result.images_per_second:,.1f} images/s"
    )


def cautions(result: Training) -> Iterator[str]:
    if result.skipped:
        yield f"Faulty files that were left out: {len(result.skipped):,}. {SKIPPED} lists them."
    if result.skipped_steps:
        yield f"Steps that were skipped because they were not finite: {result.skipped_steps:,}."


def _print_dry_run(plan: Plan) -> None:
    memory = plan.memory
    for line, style in _plan_lines(plan):
        say(line, style)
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
        else "Not even one image fits. Use a smaller --crop or --size.",
        "bold",
    )
