"""Who may replace a file: without `force`, only the job that wrote it, and only while it is as that job left it.

The evidence is kept in two places, because output must be the same on every machine and must hold no path. A note in
the cache has the full paths of the sources, and so tells run1/best.onnx from run2/best.onnx. Where there is no note,
as in a fresh container or a moved folder, the stamp in the output decides: checksums of its files, salted with the
sources' bare names.
"""

import hashlib
import json
import os
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from netkiln.errors import OutputError
from netkiln.files import cache_folder, read_bytes, require_creatable, writing
from netkiln.keywords import Keyword

_STAMP_START = "Written by netkiln. Checksums:"
_STAMP = re.compile(re.escape(_STAMP_START).encode() + rb"((?: [0-9a-f]{8})+)")


@dataclass(frozen=True)
class Job:
    """What an output is made from. Options are no part of it, and neither is what the sources hold today."""

    # Absolute paths, and plain names for what is not a file.
    sources: tuple[str, ...]

    @classmethod
    def of(cls, *sources: "Path | str | Job") -> "Job":
        """A Path is a file or a folder, and a str is a name, such as a zoo network's."""
        parts: list[str] = []
        for source in sources:
            if isinstance(source, Job):
                parts += source.sources
            else:
                parts.append(str(source.absolute()) if isinstance(source, Path) else source)
        return cls(tuple(parts))

    def __str__(self) -> str:
        return " and ".join(self.sources)

    def is_same(self, other: "Job") -> bool:
        return list(map(_real, self.sources)) == list(map(_real, other.sources))

    def reads(self, path: Path) -> bool:
        return any(file.is_absolute() and file.exists() and file.samefile(path) for file in map(Path, self.sources))


def blank_stamp(files: int = 1) -> str:
    """Text for wherever a format allows a remark. `write_outputs` fills it in, at the same length."""
    return _STAMP_START + " 00000000" * files


def stamped(contents: Sequence[bytes], job: Job) -> bytes:
    """The first of the contents, with the checksums of all in its blank stamp."""
    stamp = " ".join([_STAMP_START, *(_checksum(content, job) for content in contents)])
    return contents[0].replace(blank_stamp(len(contents)).encode(), stamp.encode())


class StampList:
    """The stamps of a folder's files, where their formats have no place for one. It is a file in that folder."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._checksums = _checksums_in(file)

    def has(self, path: Path, job: Job) -> bool:
        return _checksum(_digest(path).encode(), job) in self._checksums

    def add(self, path: Path, job: Job) -> None:
        """As with a note, a failure to write costs no more than a later `force`."""
        if (checksum := _checksum(_digest(path).encode(), job)) not in self._checksums:
            self._checksums.add(checksum)
            with suppress(OSError), self._file.open("a", encoding="ascii", newline="\n") as file:
                print(_STAMP_START, checksum, file=file)


def objection(path: Path, job: Job, stamp_in: Path | StampList | None = None) -> str | None:
    """Why the job may not replace this file, as words to follow its name. `stamp_in` is the file with its stamp."""
    if not path.is_file():
        return "is not a plain file" if path.exists() else None
    if job.reads(path):
        return "is the model itself, or another file that is being read, and would be lost"
    if earlier := _noted_job(path):
        return None if earlier.is_same(job) else f"was made from {earlier}, not from {job}"
    if isinstance(stamp_in, StampList):
        if stamp_in.has(path, job):
            return None
    elif (checksums := _checksums_in(stamp_in or path)) and _checksum(read_bytes(path, OutputError), job) in checksums:
        return None
    return f"exists, and netkiln did not write it from {job}, or it has been changed since"


def require_replaceable(paths: Sequence[Path], job: Job, *, force: bool = False) -> None:
    """Finds out before long work whether its files can be written. The first is the one with the stamp."""
    for path in paths:
        require_creatable(path)
        if not force:
            _require_own(path, job, paths[0])


def write_outputs(contents: Mapping[Path, bytes], job: Job, *, force: bool = False, durable: bool = False) -> None:
    """Writes all of the files or none. The first holds a `blank_stamp` for them all."""
    carrier = next(iter(contents))
    contents = {**contents, carrier: stamped(list(contents.values()), job)}
    with ExitStack() as stack:
        for path, content in contents.items():
            partial = stack.enter_context(writing(path, force=True, durable=durable))
            if not force and not _holds(path, content):
                _require_own(path, job, carrier)
            partial.write_bytes(content)
    for path in contents:
        note(path, job)


@contextmanager
def replacing(path: Path, job: Job, *, force: bool = False, stamps: StampList | None = None) -> Iterator[Path]:
    """As `files.writing`, for a format that has no place for a stamp. The note vouches for it, or else `stamps`.

    Writing the same bytes again loses nothing, so a refusal comes only once they are known.
    """
    with writing(path, force=True) as partial:
        is_free = force or not objection(path, job, stamps)
        yield partial
        if not is_free and not (path.is_file() and _digest(path) == _digest(partial)):
            _require_own(path, job, stamps)
    note(path, job)
    if stamps:
        stamps.add(path, job)


def note(path: Path, job: Job) -> None:
    """Remembers on this machine that the job wrote the file. A cache that cannot be written is no reason to fail."""
    with suppress(OutputError, OSError), writing(_note_file(path), force=True) as partial:
        partial.write_text(json.dumps([_digest(path), *job.sources]), encoding="ascii")


def _require_own(path: Path, job: Job, stamp_in: Path | StampList | None) -> None:
    if reason := objection(path, job, stamp_in):
        raise OutputError(f"{path} {reason}", f"Choose another name, or add {Keyword('force', True)}.")


def _checksums_in(file: Path) -> set[str]:
    stamps = _STAMP.findall(read_bytes(file, OutputError)) if file.is_file() else []
    return set(b"".join(stamps).decode().split())


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content


def _noted_job(path: Path) -> Job | None:
    with suppress(OSError, ValueError):
        digest, *sources = json.loads(_note_file(path).read_bytes())
        if digest == _digest(path):
            return Job(tuple(sources))
    return None


def _note_file(path: Path) -> Path:
    return cache_folder() / "jobs" / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checksum(content: bytes, job: Job) -> str:
    names = json.dumps([Path(source).name for source in job.sources])
    return f"{zlib.crc32(_STAMP.sub(b'', content), zlib.crc32(names.encode())):08x}"


def _real(source: str) -> str:
    return os.path.realpath(source) if Path(source).is_absolute() else source
