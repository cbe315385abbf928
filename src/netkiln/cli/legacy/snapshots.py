"""Keeps one run from replacing the snapshots of another, which the older tools give the same names."""

import filecmp
import tempfile
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from netkiln.cli.legacy.flags import note
from netkiln.errors import OutputError
from netkiln.text import some


def require_writable(folder: Path) -> None:
    """Finds out before step one."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as cause:
        raise OutputError(f"snapshots cannot be written to {folder}: {cause.strerror or cause}") from cause


def require_no_other_run(snapshots: Sequence[Path], start: Path | None, advice: str) -> None:
    """A run may write among earlier snapshots only if it starts from one of them."""
    if snapshots and not any(is_copy(start, path) for path in snapshots):
        raise OutputError(
            f"{snapshots[0].parent} holds {some([path.name for path in snapshots])}, which this run would replace",
            f"{advice} For a new run, move them away, or add --force to replace them.",
        )


def is_copy(first: Path | None, second: Path) -> bool:
    # `filecmp` remembers its answers by size and time, and one network's snapshots can agree in both.
    filecmp.clear_cache()
    return first is not None and first.is_file() and second.is_file() and filecmp.cmp(first, second, shallow=False)


def set_aside(*paths: Path) -> None:
    """Renames those that exist, all with one number: obj_4.weights becomes obj_4.old1.weights."""
    number = next(n for n in count(1) if not any(_old(path, n).exists() for path in paths))
    for path in filter(Path.exists, paths):
        try:
            path.rename(_old(path, number))
        except OSError as cause:
            raise OutputError(f"{path} cannot be renamed to make room: {cause.strerror or cause}") from cause
        note(f"the earlier {path} is kept as {_old(path, number).name}")


def _old(path: Path, number: int) -> Path:
    return path.with_stem(f"{path.stem}.old{number}")
