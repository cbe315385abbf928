"""The files that a Darknet command line names."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from netkiln.api.compile import compile
from netkiln.cli.legacy.command import Command
from netkiln.cli.legacy.flags import Arguments, note
from netkiln.engines.base import Engine
from netkiln.engines.choose import why_no_gpu
from netkiln.errors import DataError, UsageError
from netkiln.formats.darknet import Section, file_named, read_cfg, read_data
from netkiln.formats.darknet.reader import already_reported
from netkiln.report.terminal import waiting
from netkiln.running.encoding import is_ours
from netkiln.task_names import TaskName
from netkiln.tasks import require_task

# Darknet has no limit on an image's boxes. This one is far above what a trained network gives.
MOST_BOXES = 1000
# The IoU at which its `test` and `demo` suppress a box.
NMS = 0.45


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

    def require(self, *keys: str) -> Path:
        if (found := file_named(self.data, *keys)) is None:
            raise DataError(f"{self.data.origin} has no {keys[0]}= that names an existing file")
        return found

    def command(self, verb: str, *arguments: str | Path, **options: Any) -> Command:
        labels = file_named(self.data, "labels", "names")
        if labels is None and (key := next((key for key in ("labels", "names") if key in self.data), None)):
            note(f"{self.data.describe(key)} does not exist, so the classes go by numbers or by names beside the cfg")
        resize = "letterbox" if "-letter_box" in self.given else None
        own: dict[str, Any] = {
            "weights": self.weights,
            "labels": labels,
            "resize": resize,
            "threads": self.given.get("--threads"),
        }
        if self.gpu is not None:
            # `profile` times both ways.
            own |= {"engine": "cuda", "no_cuda_graph": verb != "profile" and not self._asks_for_graph}
        return Command(verb, self.cfg, *arguments, **own, **options)

    @cached_property
    def gpu(self) -> int | None:
        """The number of the GPU to use. None, with a note of why, for the CPU."""
        flag = next((flag for flag in ("-gpus", "-i") if flag in self.given), None)
        first, *others = self.given[flag] if flag else [0]
        if "-nogpu" in self.given or first < 0:
            return None
        if reason := why_no_gpu():
            note(f"this runs on the CPU: {reason}")
            if flag:
                note(f"{flag} {','.join(map(str, self.given[flag]))} is passed over: there is no GPU to choose")
            return None
        if others:
            note(f"of the GPUs that {flag} names, this uses only GPU {first}")
        return int(first)

    @cached_property
    def _asks_for_graph(self) -> bool:
        with already_reported():
            return read_cfg(self.cfg)[0].flag("use_cuda_graph")

    def may_draw_on(self, picture: Path) -> bool:
        """Such a picture stands in for Darknet's window: it shows what is latest, of whichever network."""
        if "--force" in self.given or not picture.exists() or (picture.is_file() and is_ours(picture)):
            return True
        note(f"{picture} is left as it is, because netkiln did not write it; --force replaces it")
        return False

    def engine(self, command: Command, task: TaskName) -> Engine:
        """Prints the command, and compiles its model."""
        command.announce()
        model = command.model_options().load()
        require_task(model, task, self.cfg)
        if self.gpu is None and self._asks_for_graph:
            note(f"use_cuda_graph=1 in {self.cfg} is passed over: only a GPU replays graphs")
        elif self.gpu is not None:
            graphs = "replays a CUDA graph" if self._asks_for_graph else "would replay a graph with use_cuda_graph=1"
            note(f"this runs on GPU {self.gpu}, and {graphs}")
            return compile(model, "cuda", gpu=self.gpu, cuda_graph=self._asks_for_graph)
        with waiting("Compiling"):
            return compile(model, threads=self.given.get("--threads", 1))
