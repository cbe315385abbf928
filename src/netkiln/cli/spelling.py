"""Spells the options that advice names so that the command at hand takes them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

from typer.main import get_command

from netkiln.keywords import Keyword, spelled_by
from netkiln.report.text import shell_line

# The flags of the keywords that Python calls otherwise. A verb's is the first that it has.
_RENAMED = {
    "sizes": ("--size",),
    **dict.fromkeys(("folder", "output", "out"), ("-o",)),
    "samples": ("--samples", "--images"),
    "weight": ("--teacher-weight",),
    "reference": ("--against",),
    "precision": ("--precision", "--mixed-precision"),
}
# Where advice sends those whose command lacks a flag, by preference.
_VERBS = ("eval", "build", "quantize", "check", "profile", "run", "train", "prune", "convert", "data", "inspect")


@dataclass
class CommandAtHand:
    # The verb that runs, or that an older tool's command line was last translated to.
    verb: str = ""
    # For an older tool: what it has for each keyword, which is a flag or else a line of its files.
    equivalents: Mapping[str, str] | None = None

    def spell(self, keyword: Keyword) -> str:
        own = flag_of(keyword, self.verb) if self.equivalents is None else self.equivalents.get(keyword.name)
        if own and own.startswith("-"):
            return _with_value(own, keyword)
        if own and (keyword.value is None or keyword.value is True):
            return own
        for verb in (self.verb, *_VERBS):
            if flag := flag_of(keyword, verb):
                return f"`netkiln {verb} {_with_value(flag, keyword)}`"
        return f"Python's {keyword.in_python()}"


AT_HAND = CommandAtHand()


@contextmanager
def spelled_for(verb: str) -> Iterator[None]:
    AT_HAND.verb, AT_HAND.equivalents = verb, None
    with spelled_by(AT_HAND.spell):
        yield


def flag_of(keyword: Keyword, verb: str) -> str | None:
    name = keyword.name.rpartition(".")[2]
    plain = f"--{'no-' * (keyword.value is False)}{name.replace('_', '-')}"
    return next((flag for flag in _RENAMED.get(name, (plain,)) if flag in _flags().get(verb, ())), None)


@cache
def _flags() -> dict[str, set[str]]:
    from netkiln.cli import app

    verbs = get_command(app).commands  # type: ignore[attr-defined]
    return {
        name: {flag for option in verb.params for flag in (*option.opts, *option.secondary_opts)}
        for name, verb in verbs.items()
    }


def _with_value(flag: str, keyword: Keyword) -> str:
    if keyword.value is None or isinstance(keyword.value, bool):
        return flag
    values = keyword.value if isinstance(keyword.value, tuple | list) else [keyword.value]
    parts = [f"{value:.7g}" if isinstance(value, float) else str(value) for value in values]
    if flag == "-is":
        return shell_line(flag, *parts)
    return shell_line(flag, ("x" if flag in ("--size", "--crop") else ",").join(parts) or "none")
