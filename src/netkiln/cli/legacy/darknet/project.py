"""The files that a Darknet command line names."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from netkiln.api.compile import compile
from netkiln.cli.legacy.command import Command
from netkiln.cli.legacy.flags import Arguments, note
from netkiln.data.paths import locate
from netkiln.engines.base import Engine
from netkiln.errors import DataError, UsageError
from netkiln.formats.darknet import Section, read_data
from netkiln.report.terminal import waiting
from netkiln.task_names import TaskName
from netkiln.tasks import require_task

# Darknet has no limit on an image's boxes. This one is far above what a trained network gives.
MOST_BOXES = 1000


@dataclass(frozen=True)
class Project:
    given: Arguments
    data: Section
    cfg: Path
    weights: Path | None

    @classmethod
    def of(cls, given: Arguments) -> "Project":
        data, cfg, *more = map(Path, given.positional[:3])
        if data.suffix.lower() == ".cfg":
            raise UsageError(f"{data} is in the place of the .data file", "The order is DATA CFG WEIGHTS.")
        return cls(given, read_data(data), cfg, more[0] if more else None)

    def find(self, *keys: str) -> Path | None:
        """The file that the first of these keys names. As in Darknet, the working folder comes first."""
        written = next((self.data.text(key) for key in keys if key in self.data), None)
        if written is None or Path(written).exists():
            return None if written is None else Path(written)
        return locate(written, Path(self.data.origin))

    def require(self, *keys: str) -> Path:
        if (found := self.find(*keys)) is None:
            raise DataError(f"{self.data.origin} has no {keys[0]}= that names an existing file")
        return found

    def command(self, verb: str, *arguments: str | Path, **options: Any) -> Command:
        labels = self.find("labels", "names")
        if labels is None and (key := next((key for key in ("labels", "names") if key in self.data), None)):
            note(f"{self.data.describe(key)} does not exist, so the classes go by numbers or by names beside the cfg")
        resize = "letterbox" if "-letter_box" in self.given else None
        own = {"weights": self.weights, "labels": labels, "resize": resize, "threads": self.given.get("--threads")}
        return Command(verb, self.cfg, *arguments, **own, **options)

    def engine(self, command: Command, task: TaskName) -> Engine:
        """Prints the command, and compiles its model."""
        command.announce()
        model = command.model_options().load()
        require_task(model, task, self.cfg)
        with waiting("Compiling"):
            return compile(model, threads=self.given.get("--threads", 1))
