"""Reads an old tool's arguments by a table of its flags, and notes or refuses those that netkiln does not follow."""

import difflib
import math
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from typer import Exit

from netkiln.cli.legacy.tools import equivalents_in, example_of
from netkiln.cli.spelling import AT_HAND
from netkiln.errors import DataError, UsageError, warn
from netkiln.report.text import printable
from netkiln.urls import without_passwords

_HELP = {"-h", "-help", "--help"}
_FLAG = re.compile(r"--?[A-Za-z]")


@dataclass(frozen=True)
class Flag:
    """One or two leading dashes mean the same, and `-flag=value` is `-flag value`."""

    # Its spellings, such as "-d --data". The first is its key in `Arguments`.
    names: str
    help: str = ""
    # How many values follow it. "+" is one or more.
    values: int | Literal["+"] = 1
    # str, int, float, or any function that raises ValueError.
    kind: Callable[[str], Any] = str
    required: bool = False
    # Why it has no meaning here. It is noted and passed over.
    ignored: str = ""
    # Why it cannot be honoured, and what to do instead. It is an error.
    refused: str = ""

    @property
    def key(self) -> str:
        return self.names.split()[0]


FORCE = Flag("--force", "netkiln's own: replace files that are in the way, whoever wrote them.", values=0)
SKIP_BAD = Flag("--skip-bad", "netkiln's own: leave out faulty files, and list them.", values=0)


@dataclass(frozen=True)
class Arguments:
    positional: list[str]
    # By key: True for a switch, the value of a flag that takes one, and a list for a flag that takes several.
    flags: dict[str, Any]

    def __contains__(self, key: str) -> bool:
        return key in self.flags

    def __getitem__(self, key: str) -> Any:
        return self.flags[key]

    def get(self, key: str, default: Any = None) -> Any:
        return self.flags.get(key, default)


def natural(text: str) -> int:
    """A kind: a whole number from 0."""
    if not text.isdecimal():
        raise ValueError("It takes a whole number, 0 or more.")
    return int(text)


def positive(text: str) -> int:
    """A kind: a whole number from 1."""
    if not text.isdecimal() or not int(text):
        raise ValueError("It takes a whole number, 1 or more.")
    return int(text)


def one_of(*choices: str) -> Callable[[str], str]:
    """A kind: one of these words."""

    def chosen(text: str) -> str:
        if text not in choices:
            raise ValueError(f"It is one of {', '.join(choices)}.")
        return text

    return chosen


def note(message: str) -> None:
    print(f"note: {printable(without_passwords(message))}", file=sys.stderr)


def leave_out(fault: object, given: Arguments) -> None:
    """Raises without --skip-bad: the old tools' lines cannot say that a score is of fewer images than the list has."""
    if "--skip-bad" not in given:
        raise DataError(str(fault), "Mend it, or add --skip-bad to score the other images.")
    warn(f"{fault}; the image is left out")


def choose_verb(tool: str, words: Sequence[str], verbs: Mapping[str, Callable[[list[str]], None]]) -> None:
    """Hands the words after the first to the function that the first names."""
    listed = f"The verbs are {', '.join(verbs)}."
    if words and words[0] in _HELP:
        print(f"Usage: netkiln {tool} VERB ...\n\n{listed} Add -h after one for its flags.\n{example_of(tool)}")
        raise Exit
    if not words:
        raise UsageError(f"{tool} needs a verb", listed)
    if words[0] not in verbs:
        raise UsageError(f"netkiln does not have {tool} {words[0]}", listed)
    verbs[words[0]](list(words[1:]))


def parse(command: str, positional: str, flags: Sequence[Flag], words: Sequence[str]) -> Arguments:
    """`command` is as in "darknet detector map", and `positional` as in "DATA CFG [WEIGHTS]"."""
    usage = " ".join(f"netkiln {command} {positional} [FLAGS]".split())
    if not _HELP.isdisjoint(words):
        _print_help(command, usage, flags)
    followed = {name for flag in flags if not (flag.ignored or flag.refused) for name in flag.names.split()}
    AT_HAND.equivalents = equivalents_in(command, followed)
    by_name = {name.lstrip("-"): flag for flag in flags for name in flag.names.split()}
    found, notes, waiting = Arguments([], {}), [], list(words)
    while waiting:
        word = waiting.pop(0)
        if not _FLAG.match(word):
            found.positional.append(word)
            continue
        name, equals, attached = word.partition("=")
        flag = by_name.get(name.lstrip("-")) or _refuse_unknown(command, name, flags)
        if flag.refused:
            raise UsageError(f"{command} {name} cannot be honoured", flag.refused)
        texts = [attached] if equals else []
        while waiting and not _FLAG.match(waiting[0]) and (flag.values == "+" or len(texts) < flag.values):
            texts.append(waiting.pop(0))
        found.flags[flag.key] = _value(f"{command} {name}", flag, texts)
        if flag.ignored:
            notes.append(f"{' '.join([name, *texts])} is passed over: {flag.ignored}")

    names, count = positional.split(), len(found.positional)
    needed = [name for name in names if not name.startswith("[")]
    if missing := needed[count:] + [flag.key for flag in flags if flag.required and flag.key not in found]:
        raise UsageError(f"{command} needs {', '.join(missing)}", f"Usage: {usage}")
    if count > len(names):
        raise UsageError(f"{command} has no place for {found.positional[len(names)]}", f"Usage: {usage}")
    for line in notes:
        note(line)
    return found


def _value(place: str, flag: Flag, texts: list[str]) -> Any:
    if len(texts) != flag.values and not (flag.values == "+" and texts):
        wanted = {0: "no value", 1: "a value", "+": "one or more values"}.get(flag.values, f"{flag.values} values")
        raise UsageError(f"{place} takes {wanted}")
    try:
        values = [flag.kind(text) for text in texts]
        if any(isinstance(value, float) and not math.isfinite(value) for value in values):
            raise ValueError
    except ValueError as cause:
        kinds: dict[object, str] = {int: "It takes a whole number.", float: "It takes a number."}
        raise UsageError(f"{place} cannot be {' '.join(texts)}", kinds.get(flag.kind, str(cause))) from None
    return values[0] if flag.values == 1 else values or True


def _refuse_unknown(command: str, name: str, flags: Sequence[Flag]) -> NoReturn:
    close = difflib.get_close_matches(name, [spelling for flag in flags for spelling in flag.names.split()], n=1)
    advice = f"Did you mean {close[0]}?" if close else f"`netkiln {command} -h` lists its flags."
    raise UsageError(f"{command} has no flag {name} in netkiln", advice)


def _print_help(command: str, usage: str, flags: Sequence[Flag]) -> NoReturn:
    rows = {}
    for flag in flags:
        values = " VALUE..." if flag.values == "+" else " VALUE" * flag.values
        fate = f"Passed over: {flag.ignored}" if flag.ignored else f"Refused. {flag.refused}"
        rows[", ".join(flag.names.split()) + values] = fate if flag.ignored or flag.refused else flag.help
    width = max(map(len, rows), default=0)
    print(f"Usage: {usage}\n", *(f"  {left:{width}}  {right}".rstrip() for left, right in rows.items()), sep="\n")
    print(example_of(command))
    raise Exit
