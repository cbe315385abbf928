"""Reading text as people save it, and writing results without losing anything."""

import codecs
import os
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from netkiln.errors import NetkilnError, OutputError
from netkiln.limits import DESCRIPTION_FILE, WEIGHT_FILE, Limit

StrPath = str | os.PathLike[str]

_MOST_DIGITS = 20
# As a spreadsheet saves a name that has a comma or a quote in it.
_QUOTED = re.compile(r'"\s*+(?:[^"]|"")++"')


def cache_folder() -> Path:
    return Path(os.environ.get("NETKILN_CACHE") or platformdirs.user_cache_dir("netkiln"))


def read_bytes(
    path: Path, error: type[NetkilnError] = NetkilnError, limit: int = -1, *, within: Limit = WEIGHT_FILE
) -> bytes:
    """The file's first `limit` bytes, or all, if its size is `within` that. Failure raises `error` with its name."""
    try:
        with path.open("rb") as file:
            if limit >= 0:
                return file.read(limit)
            size = os.fstat(file.fileno()).st_size
            within.check(size, path, f"It has {size:,}.", error=error)
            # A pipe or a device has no size, and may have no end.
            content = file.read(-1 if path.is_file() else within.most + 1)
            within.check(len(content), path, error=error)
            return content
    except FileNotFoundError:
        raise error(f"{path} does not exist") from None
    except OSError as cause:
        raise error(f"{path} cannot be read: {cause.strerror}") from cause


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


@contextmanager
def writing(
    path: Path, *, force: bool = False, is_ours: Callable[[Path], bool] | None = None, durable: bool = False
) -> Iterator[Path]:
    """Yields a path beside `path` to write to, and renames it into place if the block ends well.

    An existing file is replaced only with `force`, or if `is_ours` recognises it as netkiln's own output.
    A `durable` file is on the disk before it is renamed, so that a power cut leaves the old one or the new one.
    """
    if path.is_dir():
        raise OutputError(f"{path} is a folder", "Give the name of a file.")
    if path.exists() and not force and not (is_ours and is_ours(path)):
        raise OutputError(f"{path} exists, and netkiln did not write it", "Choose another name, or add --force.")
    # The suffix stays, because image and video writers choose their format by it.
    partial = path.with_name(f".partial-{secrets.token_hex(4)}{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            if durable:
                with partial.open("rb+") as file:
                    os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as cause:
        raise OutputError(f"{path} cannot be written: {cause.strerror or cause}") from cause
