"""Writes what `run` finds: overlays, masks, arrays, annotated video and JSON Lines, under names that harm nothing."""

import dataclasses
import hashlib
import itertools
import json
import os
import re
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from netkiln.data.arrays import ARRAY_SUFFIXES
from netkiln.data.listing import IMAGE_SUFFIXES
from netkiln.data.masks import Color
from netkiln.data.sources import Frame, MediaSource
from netkiln.data.video import VIDEO_SUFFIXES, VideoWriter
from netkiln.errors import OutputError, UsageError, warn
from netkiln.files import FileNames
from netkiln.jobs import Job, StampList, objection, replacing
from netkiln.keywords import Keyword
from netkiln.model.graph import Array
from netkiln.running.encoding import encode, encode_picture, is_ours
from netkiln.running.pipeline import Result, picture_of
from netkiln.tasks.base import Task

_JSON_LINES = "results.jsonl"
_STAMPS = ".netkiln-results"
_RESULT_NAME = re.compile(r"\.(overlay|mask|depth|result|uncertainty|outputs)[./]")
# What there is for each frame, in a folder; or for a photo, in a file.
_PER_FRAME = {
    "mask": ("mask", "png"),
    "depth": ("depth", "npy"),
    "result": ("result", "png"),
    "uncertainty": ("uncertainty", "png"),
    "npz": ("outputs", "npz"),
}
_INPUTS_NAMED = 3


def is_result(path: Path, output: Path | None) -> bool:
    """Whether a file in an input folder is what an earlier run wrote to the same output."""
    is_inside = output is not None and path.resolve().is_relative_to(output.resolve())
    return is_inside and _RESULT_NAME.search(path.as_posix()) is not None and path.is_file() and is_ours(path)


class _CutShort(Exception):
    """Leaves `writing` before it renames anything."""


class ResultFiles:
    """`output` is a folder, or one file: JSON Lines, or the overlay or arrays of a single source.

    Without `force`, a file is replaced only if it came from the same `model` and the same input. Without `colors`,
    nothing is drawn on the photos.
    """

    def __init__(
        self,
        output: Path,
        sources: Sequence[MediaSource],
        model: Job,
        task: Task,
        colors: Sequence[Color] | None,
        *,
        force: bool,
    ) -> None:
        self._task, self._colors, self._force = task, colors, force
        self._inputs = {source.path.resolve() for source in sources if source.path}
        # The one file that was asked for, by its kind.
        self._named: dict[str, Path] = {}
        self._lines_path: Path | None = None
        self._stamps: StampList | None = None
        suffix = "" if output.is_dir() else output.suffix.lower()
        if suffix in (".jsonl", ".json"):
            self._lines_path, self._stems = output, {}
        elif suffix in IMAGE_SUFFIXES | VIDEO_SUFFIXES | ARRAY_SUFFIXES:
            if len(sources) > 1 or suffix not in _suffixes_for(sources[0], draws=task.draws):
                single = (
                    ".jpg or .png for one image, .mp4 for one video" if task.draws else ".npz for one image or array"
                )
                raise UsageError(
                    f"{Keyword('output', str(output))} cannot hold these results",
                    f"Give a folder; or {single}, or .jsonl for the answers.",
                )
            self._named[task.picture if task.draws else "npz"] = output
            self._stems = {sources[0]: output.with_suffix("")}
        elif output.exists() and not output.is_dir():
            raise OutputError(f"{output} is a file", "Give a folder for the results.")
        else:
            self._lines_path, self._stems = output / _JSON_LINES, _free_stems(output, sources, self._inputs)
            self._stamps = StampList(output / _STAMPS)
        started = datetime.now()
        self._jobs = {source: Job.of(model, _identity(source, source.path, started)) for source in self._stems}
        self._whole_job = Job.of(model, *_few([_identity(source, source.given, started) for source in sources]))
        # For each source that has an answer: the files of an earlier run that this one has not written again.
        self._stale: dict[MediaSource, set[Path]] = {}
        if self._lines_path:
            self._require_replaceable([self._lines_path], self._whole_job)
        for source, job in self._jobs.items():
            self._require_replaceable(self._earlier(source), job)
        self._lines: TextIO | None = None
        self._video: tuple[MediaSource, VideoWriter, int] | None = None
        self._open_lines, self._open_video = ExitStack(), ExitStack()

    def write(self, frame: Frame, result: Result) -> Result:
        """Writes one result's files, and gives it back with their paths."""
        if self._lines_path and not self._lines:
            partial = self._open_lines.enter_context(self._growing(self._lines_path, self._whole_job))
            self._lines = self._open_lines.enter_context(partial.open("w", encoding="utf-8", newline="\n"))
        if frame.source in self._stems:
            result = dataclasses.replace(result, files=self._write_files(frame, result))
        if self._lines:
            try:
                print(json.dumps(result.to_record()), file=self._lines)
            except OSError as cause:
                raise OutputError(f"{self._lines_path} cannot be written: {cause.strerror}") from cause
        return result

    def close(self) -> None:
        """Puts the video and the JSON Lines in place, and removes earlier results that would pass for this run's."""
        try:
            self._open_video.close()
        except BaseException:
            self.abandon()
            raise
        self._open_lines.close()
        while self._stale:
            for path in self._stale.popitem()[1]:
                if path.is_file() and is_ours(path):
                    path.unlink()

    def abandon(self) -> None:
        """Keeps the video and the JSON Lines as NAME.unfinished.*, and leaves those of an earlier run in place."""
        self._stale.clear()
        for stack in (self._open_video, self._open_lines):
            with suppress(_CutShort, OutputError), stack:
                raise _CutShort

    def _write_files(self, frame: Frame, result: Result) -> dict[str, Path]:
        if result.prediction is None:
            return {}
        source, job, files = frame.source, self._jobs[frame.source], {}
        if source.kind == "arrays" and frame.index is not None and "npz" in self._named:
            raise UsageError(
                f"{Keyword('output', str(self._named['npz']))} cannot hold the results of a batch", "Give a folder."
            )
        contents, shown = self._contents(result), self._task.picture
        if self._task.draws and result.rgb is not None and (source.kind != "arrays" or shown not in contents):
            files[shown] = self._picture_path(source, is_video=frame.index is not None)
            contents.pop(shown, None)
            picture = picture_of(result, self._task, self._colors)
            if frame.index is None:
                with self._writing(files[shown], job) as partial:
                    encode_picture(partial, picture)
            else:
                self._add_to_video(files[shown], source, frame.index, frame.fps, picture)
        for kind, content in contents.items():
            name, suffix = _PER_FRAME[kind]
            place = "" if frame.index is None else f"/{frame.index:06d}"
            files[kind] = self._named.get(kind) or Path(f"{self._stems[source]}.{name}{place}.{suffix}")
            with self._writing(files[kind], job) as partial:
                encode(partial, content)
        if source not in self._stale:
            self._stale[source] = set(self._earlier(source))
        self._stale[source] -= set(files.values())
        return files

    def _contents(self, result: Result) -> dict[str, Any]:
        contents = dict(result.summary.files)
        if result.uncertainty is not None:
            # White is the most that samples can disagree: certain each time, and spread evenly over the classes.
            most = (len(self._task.labels) - 1) / len(self._task.labels) ** 2
            contents["uncertainty"] = np.rint((result.uncertainty / most).clip(0, 1) * 65535).astype(np.uint16)
        return contents

    def _picture_path(self, source: MediaSource, *, is_video: bool) -> Path:
        kind = self._task.picture
        suffix = "mp4" if is_video else _PER_FRAME[kind][1] if kind in _PER_FRAME else "jpg"
        return self._named.get(kind) or Path(f"{self._stems[source]}.{kind}.{suffix}")

    def _earlier(self, source: MediaSource) -> list[Path]:
        """The files that lie where this source's results go."""
        paths = [*self._named.values()] or [self._picture_path(source, is_video=video) for video in (False, True)]
        for name, suffix in _PER_FRAME.values():
            base = f"{self._stems[source]}.{name}"
            paths += [Path(f"{base}.{suffix}"), *sorted(Path(base).glob(f"{'[0-9]' * 6}*.{suffix}"))]
        return [path for path in dict.fromkeys(paths) if path.is_file()]

    def _require_replaceable(self, paths: Sequence[Path], job: Job) -> None:
        """Before any work, so that a refusal leaves no mixture of two runs."""
        for path in paths:
            self._require_no_input(path)
            if not self._force and (reason := objection(path, job, self._stamps)):
                raise OutputError(
                    f"{path} {reason}", f"Choose another {Keyword('output')}, or add {Keyword('force', True)}."
                )

    def _add_to_video(self, path: Path, source: MediaSource, index: int, fps: float, overlay: Array) -> None:
        if self._video and self._video[0] is source:
            _, writer, previous = self._video
        else:
            self._open_video.close()
            partial = self._open_video.enter_context(self._growing(path, self._jobs[source]))
            writer, previous = VideoWriter(partial, overlay, fps), index - 1 if source.live else -1
            self._open_video.callback(writer.close)
        # A frame also stands in for those dropped or damaged before it, so that the video keeps time.
        writer.write(overlay, repeats=index - previous)
        self._video = source, writer, index

    @contextmanager
    def _growing(self, path: Path, job: Job) -> Iterator[Path]:
        with self._writing(path, job) as partial:
            try:
                yield partial
            except _CutShort:
                keep_unfinished(partial, path, job, self._stamps)
                raise

    def _writing(self, path: Path, job: Job) -> AbstractContextManager[Path]:
        self._require_no_input(path)
        return replacing(path, job, force=self._force, stamps=self._stamps)

    def _require_no_input(self, path: Path) -> None:
        if path.resolve() in self._inputs:
            raise OutputError(f"{path} is an input, and would be overwritten", f"Choose another {Keyword('output')}.")


def keep_unfinished(partial: Path, path: Path, job: Job, stamps: StampList | None = None) -> None:
    """Moves what a run that was cut short had for `path` to NAME.unfinished.*."""
    marks = itertools.chain(["unfinished"], (f"unfinished.{number}" for number in itertools.count(2)))
    names = (path.with_suffix(f".{mark}{path.suffix}") for mark in marks)
    unfinished = next(name for name in names if objection(name, job) is None)
    if partial.stat().st_size:
        with replacing(unfinished, job, stamps=stamps) as kept:
            partial.replace(kept)
        warn(f"the run was cut short, and what it had for {path} is in {unfinished}")


def _suffixes_for(source: MediaSource, *, draws: bool) -> tuple[str, ...]:
    """Those of the single files that can hold its results."""
    if not draws:
        return (".npz",) if source.kind in ("image", "arrays") else ()
    return {"image": (".jpg", ".jpeg", ".png"), "arrays": ()}.get(source.kind, (".mp4",))


def _identity(source: MediaSource, path: Path | None, started: datetime) -> Path | str:
    """A camera or a pipe never gives the same frames twice, so no later run counts as the same job."""
    return path if path and not source.live else f"{source.name} at {started}"


def _few(inputs: Sequence[Path | str]) -> Sequence[Path | str]:
    """The inputs, with one name for all but the first few, so that an error can list them."""
    inputs = list(dict.fromkeys(inputs))
    if not (rest := inputs[_INPUTS_NAMED:]):
        return inputs
    digest = hashlib.sha256(os.fsencode(str(Job.of(*rest)))).hexdigest()[:12]
    return [*inputs[:_INPUTS_NAMED], f"{len(rest):,} more ({digest})"]


def _free_stems(folder: Path, sources: Sequence[MediaSource], inputs: set[Path]) -> dict[MediaSource, Path]:
    """For each source, a start of names that no other has, even where case does not count, and that no input has."""
    root = folder.resolve()
    inside = (path.relative_to(root).as_posix() for path in inputs if path.is_relative_to(root))
    free = FileNames(name[: match.start()] for name in inside for match in _RESULT_NAME.finditer(name))
    return {source: folder / free.take(source.stem.as_posix()) for source in sources}


def written(
    results: Generator[tuple[Frame, Result], None, None], files: ResultFiles | None, count: Callable[[int], None]
) -> Generator[Result, None, None]:
    """Each result with its files, which are complete once the results end or are closed."""
    is_live = False
    with closing(results):
        try:
            for done, (frame, result) in enumerate(results, start=1):
                is_live = result.live
                count(done)
                yield files.write(frame, result) if files else result
        except BaseException as stop:
            is_meant = isinstance(stop, GeneratorExit) or (is_live and isinstance(stop, KeyboardInterrupt))
            if files and not is_meant:
                files.abandon()
            raise
        finally:
            if files:
                files.close()
