"""The run folder. One run at a time writes to it, and none removes what another left."""

import csv
import io
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from netkiln.data.datasets import Finding
from netkiln.errors import OutputError, warn
from netkiln.files import writing
from netkiln.keywords import Keyword
from netkiln.text import storable
from netkiln.training.results import BEST, CHECKPOINT, LAST, LOG, PAGE, RECIPE, SKIPPED, TENSORBOARD, Point


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def require_usable(self, *, resume: bool) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise OutputError(f"{self.path} is a file, and a run needs a folder", "Choose another name.")
        # safetensors would refuse to open the checkpoint.
        if storable(str(self.path)) != str(self.path):
            raise OutputError(f"the name {str(self.path)!r} is not UTF-8", "Choose another name.")
        names = (CHECKPOINT, BEST, LAST, LOG, RECIPE, TENSORBOARD, SKIPPED, PAGE)
        taken = next((name for name in names if (self.path / name).exists()), None)
        if taken == CHECKPOINT and not resume:
            raise OutputError(
                f"{self.path} holds a run already",
                f"Add {Keyword('resume', True)} to go on with it, or choose another folder.",
            )
        if taken not in (None, CHECKPOINT):
            raise OutputError(
                f"{self.path} holds {taken}, which a run would replace, and no {CHECKPOINT} to resume from",
                "Choose another folder.",
            )

    @property
    def stamp(self) -> object:
        """Changes whenever the checkpoint is replaced."""
        try:
            stat = (self.path / CHECKPOINT).stat()
        except OSError:
            return None
        return stat.st_ino, stat.st_mtime_ns, stat.st_size

    def require_unchanged(self, stamp: object) -> None:
        if self.stamp != stamp:
            raise OutputError(
                f"another run wrote to {self.path} while this one was starting",
                f"Start again with {Keyword('resume', True)} to go on from there, or choose another folder.",
            )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        lock = FileLock(self.path / ".lock", blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise OutputError(f"{self.path} is in use by a run that is still going") from None
        except OSError as cause:
            raise OutputError(f"{self.path} cannot be written: {cause.strerror or cause}") from cause
        try:
            # What a killed run was in the middle of writing.
            for partial in self.path.glob(f".partial-{'[0-9a-f]' * 8}.*"):
                with suppress(OSError):
                    partial.unlink()
            yield
        finally:
            lock.release()

    def write_text(self, name: str, text: str) -> None:
        with writing(self.path / name, force=True) as partial:
            partial.write_bytes(text.encode(errors="backslashreplace"))

    def write_log(self, history: Sequence[Point]) -> None:
        metrics = dict.fromkeys(name for point in history for name in point.metrics)
        text = io.StringIO()
        table = csv.DictWriter(text, ["step", "epoch", "seconds", "rate", "loss", *metrics], lineterminator="\n")
        table.writeheader()
        for point in history:
            figures = {"epoch": point.epoch, "seconds": point.seconds, "rate": point.rate, "loss": point.loss}
            table.writerow({"step": point.step} | {key: f"{x:.6g}" for key, x in (figures | point.metrics).items()})
        self._write_list(LOG, text.getvalue())

    def write_skipped(self, faults: Sequence[Finding]) -> None:
        if faults:
            # A file's name may hold a line break or a terminal's escapes.
            lines = (line if line.isprintable() else repr(line) for line in map(str, faults))
            self._write_list(SKIPPED, "".join(f"{line}\n" for line in lines))

    def _write_list(self, name: str, text: str) -> None:
        """On Windows, a file that is open in a spreadsheet cannot be replaced. The checkpoint holds its rows too."""
        try:
            self.write_text(name, text)
        except OutputError as error:
            warn(error.message)


class Board:
    """TensorBoard's event file. Its usual writers import TensorFlow wherever that is installed, which takes seconds."""

    def __init__(self, folder: RunFolder, step: int) -> None:
        self._path = folder.path / TENSORBOARD / f"events.out.tfevents.{time.time_ns()}"
        # The second makes TensorBoard forget what an earlier sitting logged after its last checkpoint.
        self._append(Event(file_version="brain.Event:2"))
        self._append(Event(step=step + 1, session_log=SessionLog(status=SessionLog.START)))

    def add(self, point: Point) -> None:
        scalars = {"train/loss": point.loss, "train/rate": point.rate}
        scalars |= {f"val/{name}": value for name, value in point.metrics.items()}
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._append(Event(step=point.step, summary=Summary(value=values)))

    def _append(self, event: Event) -> None:
        event.wall_time = time.time()
        try:
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("ab") as file:
                RecordWriter(file).write(event.SerializeToString())
        except OSError as cause:
            # A log is not worth a run.
            warn(f"{self._path} cannot be written: {cause.strerror or cause}")
