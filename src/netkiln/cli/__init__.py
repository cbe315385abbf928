"""The command line: one thin file per verb. Heavy imports stay inside the verbs, so that `--help` is quick."""

import gc
import os
import sys
import traceback
import warnings
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from netkiln import __version__
from netkiln.cli.legacy import add_tools
from netkiln.cli.options import expand_groups
from netkiln.cli.spelling import spelled_for
from netkiln.errors import NetkilnError, NetkilnWarning
from netkiln.report.text import error_text, printable
from netkiln.urls import without_passwords

# Each is a module of this package with a function of the same name.
VERBS = (
    *("build", "inspect", "check", "profile", "quantize", "convert"),
    *("run", "eval", "data", "train", "prune", "targets", "cache"),
)


class _Verbs(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """Typer's usage errors quote the argument at fault, which may be a URL with a password."""
        try:
            return super().invoke(ctx)
        except Exception as error:  # Typer does not export their base class.
            if hasattr(error, "format_message") and hasattr(error, "message"):
                error.message = without_passwords(error.message)
            raise


app = typer.Typer(cls=_Verbs, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for _verb in VERBS:
    app.command()(expand_groups(getattr(import_module(f"netkiln.cli.{_verb}"), _verb)))
add_tools(app)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"netkiln {__version__}")
        raise typer.Exit


@app.callback()
def _netkiln(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Compile vision networks to fast, verified, dependency-free C.

    Add --debug to any command to see a traceback.
    """


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {printable(str(message), keep_lines=True)}", file=sys.stderr)


def _show_traceback(_kind: type[BaseException], error: BaseException, _traceback: object) -> None:
    print(without_passwords("".join(traceback.format_exception(error))), end="", file=sys.stderr)


def main(arguments: list[str] | None = None) -> None:
    """Exit 0: fine. 1: a check or audit failed. 2: bad input or usage."""
    given = sys.argv[1:] if arguments is None else arguments
    words = [argument for argument in given if argument != "--debug"]
    if arguments is None:
        # No Windows shell expands *.jpg. Typer does, but only where it reads sys.argv itself.
        sys.argv[1:] = words
        # At the default of 700, the collector spends up to a second on modules and graphs that all stay alive.
        gc.set_threshold(20_000)
        # OpenCV would print its own lines for faults that become our errors. It reads this when it is imported.
        os.environ.setdefault("OPENCV_LOG_LEVEL", "ERROR")
    with warnings.catch_warnings(), spelled_for(words[0] if words else ""):
        warnings.simplefilter("default", NetkilnWarning)
        warnings.showwarning = _show_warning
        try:
            app(None if arguments is None else words, prog_name="netkiln")
        except Exception as error:
            if "--debug" in given:
                if arguments is None:
                    sys.excepthook = _show_traceback
                raise
            if not isinstance(error, NetkilnError):
                error = NetkilnError(f"{type(error).__name__}: {error}", "Add --debug to see where this arose.")
            print(error_text(error), file=sys.stderr)
            sys.exit(2)
