"""Reading text as people save it."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from netkiln.errors import NetkilnError
from netkiln.files import read_bytes
from netkiln.limits import DESCRIPTION_FILE, Limit

_MOST_DIGITS = 20
# What `read_text` makes of bytes that are not Unicode.
UNDECODED = re.compile("[\ud800-\udfff]")
# As a spreadsheet saves a name that has a comma or a quote in it.
_QUOTED = re.compile(r'"\s*+(?:[^"]|"")++"')


def read_text(path: Path, error: type[NetkilnError] = NetkilnError, *, within: Limit = DESCRIPTION_FILE) -> str:
    """Unicode text, with every line ending made a newline.

    Other bytes become surrogates, so that a comment does no harm and a path still opens. Write such text with
    errors="surrogateescape", and pass names through `require_unicode`.
    """
    raw = read_bytes(path, error, within=within)
    try:
        text = raw.decode(json.detect_encoding(raw), "surrogateescape")
    except UnicodeDecodeError as cause:
        raise error(f"{path} is not a text file, or is cut short", "If it is text, save as UTF-8.") from cause
    if "\0" in text:
        raise error(f"{path} is not a text file", "It holds zero bytes. If it is text, save as UTF-8.")
    # Windows makes \r\r\n of a line that a script ended with \r\n.
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def require_unicode(text: str, origin: str | Path, error: type[NetkilnError], first_line: int = 1) -> str:
    """The text, unless it has bytes of another encoding. Nothing tells which that is, so names would be misread."""
    if not text.isascii() and (found := UNDECODED.search(text)):
        line = first_line + text.count("\n", 0, found.start())
        raise error(f"{origin} line {line} is not Unicode text", "Open the file in an editor, and save as UTF-8.")
    return text


def name_lines(path: Path, error: type[NetkilnError]) -> list[str]:
    """Each line of a file of names, trimmed."""
    return [trimmed(line) for line in require_unicode(read_text(path, error), path, error).split("\n")]


def read_names(path: Path, error: type[NetkilnError] = NetkilnError) -> tuple[str, ...]:
    """The lines that are not blank. Where a line's place is a class's id, use `netkiln.model.names`."""
    return tuple(unquoted(line) for line in name_lines(path, error) if line)


def unquoted(name: str) -> str:
    return name[1:-1].replace('""', '"').strip() if _QUOTED.fullmatch(name) else name


def trimmed(line: str) -> str:
    """Without white space at its ends, or the invisible marks that pasting and joining files leave there."""
    return line.strip().strip("\ufeff\u200b").strip()


def storable(name: str) -> str:
    """With ? for what UTF-8 cannot hold, as in the name of a file that was unpacked in another encoding."""
    return name.encode(errors="replace").decode()


def whole_number(text: str) -> int | None:
    """The number, if the text is digits alone. `int` also takes signs and underscores, and raises on long text."""
    return int(text) if text.isdecimal() and len(text) <= _MOST_DIGITS else None


def some(names: Sequence[str], count: int = 5) -> str:
    return ", ".join(names[:count]) + (f" and {len(names) - count:,} more" if len(names) > count else "")


def counted(count: int, noun: str, plural: str = "") -> str:
    """As in "1 thread" and "2,048 images". Give `plural` where it is not the noun with an s."""
    return f"{count:,} {noun if count == 1 else plural or f'{noun}s'}"
