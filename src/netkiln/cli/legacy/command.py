"""The netkiln command that an old command line stands for."""

import dataclasses
import sys
from pathlib import Path
from typing import Any

from typer import Exit
from typer.main import get_command

from netkiln.cli import app
from netkiln.cli.options import ModelOptions
from netkiln.cli.spelling import AT_HAND
from netkiln.errors import UsageError
from netkiln.files import StrPath
from netkiln.report.text import printable, shell_line


class Command:
    """`Command("eval", "a.cfg", data=path, max_boxes=5, json=True)` is `netkiln eval a.cfg --data ... --json`.

    An option that is None or False is left out, and a list or tuple is joined with commas.
    """

    def __init__(self, verb: str, *arguments: StrPath, **options: Any) -> None:
        self.words = [verb, *map(str, arguments)]
        for name, value in options.items():
            if value is not None and value is not False:
                self.words += ["--" + name.replace("_", "-"), *([] if value is True else [_text(value)])]

    def __str__(self) -> str:
        return shell_line("netkiln", *self.words)

    def announce(self) -> None:
        """Prints it where progress goes, apart from the output that scripts parse."""
        AT_HAND.verb = self.words[0]
        print(f"+ {printable(str(self))}", file=sys.stderr, flush=True)

    def run(self) -> None:
        """Prints it and runs it. Returns only if it succeeds."""
        self.announce()
        try:
            app(self.words, prog_name="netkiln")
        except SystemExit as stop:
            if stop.code:
                raise Exit(stop.code if isinstance(stop.code, int) else 2) from None

    def model_options(self) -> ModelOptions:
        """Its MODEL and loading options, for a caller that runs the verb itself to give output of the old form."""
        verb = get_command(app).commands[self.words[0]]  # type: ignore[attr-defined]
        try:
            given = verb.make_context(self.words[0], self.words[1:]).params
        except Exception as cause:  # Typer does not export the base class of its usage errors.
            raise UsageError(getattr(cause, "format_message", cause.__str__)()) from cause
        values = {field.name: given[field.name] for field in dataclasses.fields(ModelOptions)}
        paths = {name: Path(values[name]) for name in ("weights", "labels", "card") if values[name] is not None}
        values.update(paths)
        return ModelOptions(**values)


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(_text, value))
    return f"{value:.9g}" if isinstance(value, float) else str(value)
