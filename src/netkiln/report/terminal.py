"""What every verb's output shares: results go to stdout, progress to stderr."""

import dataclasses
import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TaskID, TextColumn, TimeElapsedColumn
from rich.progress import Progress as ProgressBars
from rich.table import Table

from netkiln.progress import Progress
from netkiln.report.text import printable, shortened

_SHORTEST_NAME = 8
VERDICT_STYLES = {True: "bold green", False: "bold red", None: "bold yellow"}


def make_console(*, stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 10_000  # A file or a pipe gets whole lines.
    return console


def say(line: str = "", style: str | None = None) -> None:
    make_console().print(printable(line), style=style, soft_wrap=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], *, one_line: bool = False) -> None:
    """A heading that starts with ">" aligns its column to the right.

    With `one_line`, names are shortened where the terminal is too narrow for them; otherwise they wrap.
    """
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 0 if one_line else 1))
    cells = [[printable(cell) for cell in row] for row in rows]
    for heading in headings:
        table.add_column(heading.lstrip(">"), justify="right" if heading.startswith(">") else "left", overflow="fold")
    console = make_console()
    for row in _fitted(headings, cells, console.width) if one_line else cells:
        table.add_row(*row)
    console.print(table)


def _fitted(headings: Sequence[str], rows: list[list[str]], width: int) -> list[list[str]]:
    """Narrows the widest column of names until the table fits, with a space between columns."""
    widths = [max(map(len, column)) for column in zip((name.lstrip(">") for name in headings), *rows, strict=True)]
    names = [place for place, heading in enumerate(headings) if not heading.startswith(">")]
    while sum(widths) + len(widths) - 1 > width and max(widths[place] for place in names) > _SHORTEST_NAME:
        widths[max(names, key=widths.__getitem__)] -= 1
    mark = "…" if printable("…") == "…" else "~"
    return [[shortened(cell, most, mark) for cell, most in zip(row, widths, strict=True)] for row in rows]


def plain(item: Any) -> Any:
    """Dataclasses, arrays and paths as JSON's own types. JSON has no NaN or infinity, so those become null."""
    if item is None or type(item) in (str, int, bool):
        return item
    if isinstance(item, float):
        return float(item) if math.isfinite(item) else None
    if dataclasses.is_dataclass(item):
        fields = (field for field in dataclasses.fields(item) if field.metadata.get("json", True))
        return {field.name: plain(getattr(item, field.name)) for field in fields}
    if isinstance(item, dict):
        return {str(key): plain(value) for key, value in item.items()}
    if isinstance(item, np.ndarray | np.generic):
        return plain(item.tolist())
    if isinstance(item, list | tuple):
        return [plain(value) for value in item]
    return os.fspath(item) if isinstance(item, os.PathLike) else item


def print_json(result: Any) -> None:
    """One line of JSON. A dataclass field with `metadata={"json": False}` is left out."""
    print(json.dumps(plain(result)), flush=True)


@contextmanager
def progress_bar(*, wanted: bool = True) -> Iterator[Progress]:
    """Shows the current stage while the block runs, if stderr is a terminal."""
    console = make_console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    current: dict[str, TaskID] = {}
    quiet = not (wanted and console.is_terminal)
    with ProgressBars(*columns, console=console, transient=True, redirect_stdout=False, disable=quiet) as bars:

        def update(stage: str, done: int, total: int | None) -> None:
            if stage not in current:
                while current:
                    bars.remove_task(current.popitem()[1])
                current[stage] = bars.add_task(printable(stage), total=total)
            bars.update(current[stage], completed=done, total=total)

        yield update


@contextmanager
def waiting(stage: str) -> Iterator[None]:
    """A bar for work that cannot count its steps."""
    with progress_bar() as progress:
        progress(stage, 0, None)
        yield
