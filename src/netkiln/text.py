"""Reading text as people save it."""

import codecs
import re
from pathlib import Path

from netkiln.errors import NetkilnError
from netkiln.files import read_bytes
from netkiln.limits import DESCRIPTION_FILE, Limit

_MOST_DIGITS = 20
# As a spreadsheet saves a name that has a comma or a quote in it.
_QUOTED = re.compile(r'"\s*+(?:[^"]|"")++"')


def read_text(path: Path, error: type[NetkilnError] = NetkilnError, *, within: Limit = DESCRIPTION_FILE) -> str:
    """Text in UTF-8, UTF-16 with a byte-order mark, or Windows-1252, with every line ending made a newline."""
    raw = read_bytes(path, error, within=within)
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    if "\0" in text:
        raise error(f"{path} is not a text file", "It holds zero bytes. If it is text, save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def read_names(path: Path, error: type[NetkilnError] = NetkilnError) -> tuple[str, ...]:
    """One name per line; blank lines are passed over."""
    lines = map(trimmed, read_text(path, error).split("\n"))
    return tuple(line[1:-1].replace('""', '"').strip() if _QUOTED.fullmatch(line) else line for line in lines if line)


def trimmed(line: str) -> str:
    """Without white space at its ends, or the invisible marks that pasting and joining files leave there."""
    return line.strip().strip("\ufeff\u200b").strip()


def storable(name: str) -> str:
    """With ? for what UTF-8 cannot hold, as in the name of a file that was unpacked in another encoding."""
    return name.encode(errors="replace").decode()


def whole_number(text: str) -> int | None:
    """The number, if the text is digits alone. `int` also takes signs and underscores, and raises on long text."""
    return int(text) if text.isdecimal() and len(text) <= _MOST_DIGITS else None
