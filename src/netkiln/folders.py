"""Writes a folder whole or not at all. A manifest tells one job's files from the user's, which are never touched."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from netkiln.errors import OutputError
from netkiln.files import Files, read_bytes, write_files
from netkiln.jobs import Job, blank_stamp, note, objection, stamped
from netkiln.keywords import Keyword
from netkiln.text import some

_MANIFEST, _LOCK, _STAGING = ".netkiln.json", ".netkiln.lock", ".partial-netkiln-"
_NAMES_SHOWN = 8
_UNNAMED = Job.of("this program")


def require_writable(folder: Path, names: Iterable[str], job: Job = _UNNAMED, *, force: bool) -> None:
    """`names` are the files to come, as far as they are known."""
    if folder.exists() and not folder.is_dir():
        raise OutputError(f"{folder} is a file", "Give the name of a folder.")
    if force:
        return
    own, advice = _own_files(folder), f"Choose another folder, or add {Keyword('force', True)}."
    if own and (reason := objection(folder / _MANIFEST, job)):
        raise OutputError(f"{folder} {reason}", f"Its files would be lost: {some(sorted(own), _NAMES_SHOWN)}.", advice)
    if foreign := {name for name in names if (folder / name).exists()} - own:
        listed = some(sorted(foreign), _NAMES_SHOWN)
        raise OutputError(
            f"{folder} has files that netkiln did not write, or that were changed since: {listed}", advice
        )


def earlier_files(folder: Path) -> list[str]:
    """The names in the folder's manifest. The same job will write them again."""
    return list(_digests(folder))


def write_folder(folder: Path, files: Files, job: Job = _UNNAMED, *, force: bool = False) -> None:
    """Everything is written beside its place first, and an earlier build is deleted only once the new one is whole."""
    digests = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    fields = {"version": 1, "files": digests, "stamp": blank_stamp()}
    manifest = stamped([json.dumps(fields, indent=1, sort_keys=True).encode()], job)
    try:
        require_writable(folder, (), force=True)
        folder.mkdir(parents=True, exist_ok=True)
        with _staging(folder) as (new, earlier):
            require_writable(folder, files, job, force=force)
            write_files(new, {**files, _MANIFEST: manifest})
            # With the old files out first, a kill cannot pair old weights with new code. At every moment, the manifest
            # covers the files that are there, so the next build needs no --force.
            old = [name for name in (*sorted({*_own_files(folder), *files}), _MANIFEST) if (folder / name).is_file()]
            moves = [(folder / name, earlier / name) for name in old]
            _move_all([*moves, *((new / name, folder / name) for name in (_MANIFEST, *files))])
            note(folder / _MANIFEST, job)
    except OSError as cause:
        raise OutputError(f"{folder} cannot be written: {cause.strerror or cause}") from cause


@contextmanager
def _staging(folder: Path) -> Iterator[tuple[Path, Path]]:
    """Places for the new files and the earlier ones. Builds into one folder take turns."""
    with FileLock(folder / _LOCK):
        try:
            staging = Path(tempfile.mkdtemp(prefix=_STAGING, dir=folder))
            try:
                yield staging / "new", staging / "earlier"
            except BaseException:
                if not any(path.is_file() for path in staging.glob("earlier/**/*")):
                    shutil.rmtree(staging, ignore_errors=True)
                raise
            # What killed builds have left goes too.
            for leftover in folder.glob(f"{_STAGING}*"):
                shutil.rmtree(leftover, ignore_errors=True)
        finally:
            with suppress(OSError):
                (folder / _LOCK).unlink()


def _move_all(moves: Sequence[tuple[Path, Path]]) -> None:
    """All or none: a move fails on a full disk, at Ctrl-C, or on Windows for a file that a program has open."""
    begun = []
    try:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            begun.append((source, target))
            source.replace(target)
    except BaseException:
        for source, target in reversed(begun):
            if not os.path.lexists(source):
                target.replace(source)
        raise


def _digests(folder: Path) -> dict[str, str]:
    if not (folder / _MANIFEST).is_file():
        return {}
    try:
        return dict(json.loads(read_bytes(folder / _MANIFEST, OutputError))["files"].items())
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return {}


def _own_files(folder: Path) -> set[str]:
    """The files that an earlier build wrote here, and that are still as it wrote them."""
    ours = set()
    for name, digest in _digests(folder).items():
        path, is_plain = folder / name, not Path(name).anchor and ".." not in Path(name).parts
        is_here = is_plain and path.is_file() and path.resolve().is_relative_to(folder.resolve())
        if is_here and hashlib.sha256(read_bytes(path, OutputError)).hexdigest() == digest:
            ours.add(name)
    return ours
