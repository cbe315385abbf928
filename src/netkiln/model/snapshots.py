"""A Model in the course of training, as it is handed to whoever writes a format's own files."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from netkiln.model.model import Model

SnapshotKind = Literal["periodic", "best", "last", "final", "stopped"]


@dataclass(frozen=True)
class Snapshot:
    # periodic: as `Recipe.snapshot_every` says. best, last: whenever best.onnx or last.onnx is written. final: the end.
    # stopped: Ctrl-C or a faulty file has ended the run early.
    kind: SnapshotKind
    model: Model
    folder: Path
    step: int
    batch: int


# Writes a snapshot in a format's own files, or passes over a kind that the format does not have.
SnapshotWriter = Callable[[Snapshot], object]
