"""Darknet's verbs that answer for images, named or typed at its prompt."""

import codecs
import itertools
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from netkiln.cli.legacy.darknet.printing import finish, frame_json, print_boxes, relative, report_fault, shown
from netkiln.cli.legacy.darknet.project import MOST_BOXES, NMS, Project
from netkiln.cli.legacy.flags import Arguments
from netkiln.data.images import read_photo
from netkiln.data.photo import Photo
from netkiln.errors import DataError, OutputError
from netkiln.files import writing
from netkiln.formats.darknet import Section
from netkiln.jobs import Job, replacing, require_replaceable
from netkiln.loading.sources import named_origin
from netkiln.model.graph import Array
from netkiln.report.text import printable
from netkiln.running.encoding import encode_picture
from netkiln.tasks import task_of
from netkiln.tasks.draw import draw, palette
from netkiln.tasks.results import Box

_PICTURE, _COCO = Path("predictions.jpg"), Path("cfg/coco.data")
_Answer = TypeVar("_Answer")


def test(given: Arguments) -> None:
    _detect(Project.of(given), given.positional[3:], given.get("-thresh", 0.25))


def detect(given: Arguments) -> None:
    """The short form for COCO, whose names come from cfg/coco.data or else from beside the cfg."""
    cfg, weights, *image = given.positional
    project = Project(given, Section("data", -1, cfg, 1), Path(cfg), Path(weights))
    if _COCO.is_file():
        project = Project.of(Arguments([str(_COCO), cfg, weights], given.flags))
    _detect(project, image, given.get("-thresh", 0.24))


def _detect(project: Project, named: list[str], score: float) -> None:
    given, force = project.given, "--force" in project.given
    job = named_origin(project.cfg, project.weights)
    if "-out" in given:
        require_replaceable([given["-out"]], job, force=force)
    command = project.command("run", *named or ["IMAGE..."], score=score, iou=NMS, max_boxes=MOST_BOXES)
    engine = project.engine(command, "detect")
    labels = task_of(engine.model).labels
    draws = project.may_draw_on(_PICTURE)
    frames: list[str] = []
    faults: list[str] = []
    try:
        answers = _answers(named, lambda one: engine.predict(one, score=score, iou=NMS, max_boxes=MOST_BOXES), faults)
        for number, path, rgb, prediction in answers:
            boxes = shown(prediction)
            print_boxes(boxes, extended="-ext_output" in given)
            frames.append(frame_json(number, path, boxes, rgb))
            if draws:
                drawn = replace(prediction, boxes=tuple(boxes))
                with writing(_PICTURE, force=True) as partial:
                    encode_picture(partial, draw(rgb, drawn, labels, palette(len(labels))))
            if "-save_labels" in given:
                _save_labels(path, boxes, rgb, faults, job, force=force)
    except KeyboardInterrupt:
        # It ends a conversation at the prompt, but a list that was cut short must not look whole.
        if named or not frames or not sys.stdin.isatty():
            raise
    if "-out" in given and (frames or not faults):
        with replacing(given["-out"], job, force=force) as partial:
            partial.write_text("[\n" + ", \n".join(frames) + "\n]", encoding="utf-8")
    finish(project, faults)


def predict(given: Arguments) -> None:
    project, named = Project.of(given), given.positional[3:]
    engine = project.engine(project.command("run", *named or ["IMAGE..."]), "classify")
    labels, faults = task_of(engine.model).labels, list[str]()
    for *_, prediction in _answers(named, engine.predict, faults):
        assert prediction.probabilities is not None
        for index in (-prediction.probabilities).argsort()[: given.get("-t") or project.data.integer("top", 1)]:
            print(f"{printable(labels[index])}: {prediction.probabilities[index]:f}", flush=True)
    finish(project, faults)


def _answers(
    named: list[str], answer: Callable[[Photo], _Answer], faults: list[str]
) -> Iterator[tuple[int, str, Array, _Answer]]:
    """Each image's number, path, pixels and answer. One that cannot be read is reported, and the rest go on."""
    for number, path in enumerate(named or _typed_paths(), start=1):
        try:
            photo = read_photo(path if Path(path).exists() else path.replace("\\", "/"))
            start = time.perf_counter()
            found = answer(photo)
        except DataError as error:
            report_fault(error, faults)
            continue
        print(f"{printable(path)}: Predicted in {(time.perf_counter() - start) * 1e3:f} milli-seconds.", flush=True)
        yield number, path, photo.viewable(), found


def _typed_paths() -> Iterator[str]:
    """Each as soon as its line ends, so that a program can hold a conversation through a pipe."""
    lines = _input_lines()
    while True:
        print("Enter Image Path: ", end="", flush=True)
        if (path := next(filter(None, (line.strip(' \t\r\n\ufeff\x1a"') for line in lines)), None)) is None:
            print()
            return
        yield path


def _input_lines() -> Iterator[str]:
    first = sys.stdin.buffer.readline()
    if first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # As PowerShell saves a list.
        yield from (first + sys.stdin.buffer.read()).decode("utf-16", errors="replace").splitlines()
    else:
        for line in itertools.chain([first], iter(sys.stdin.buffer.readline, b"")):
            yield from map(os.fsdecode, line.splitlines())


def _save_labels(image: str, boxes: list[Box], rgb: Array, faults: list[str], job: Job, *, force: bool) -> None:
    """One line for each box, with its best class. A label file that a person made is not replaced."""
    moved = re.sub(r"/JPEGImages/|/images/(?=(train|val)201[47]/)", "/labels/", image.replace("\\", "/"), count=1)
    best = {box.xyxy: box for box in reversed(boxes)}
    rows = (" ".join([str(box.index), *(f"{x:.4f}" for x in relative(box, rgb).values())]) for box in best.values())
    try:
        with replacing(Path(moved).with_suffix(".txt"), job, force=force) as partial:
            partial.write_text("".join(f"{row}\n" for row in rows))
    except OutputError as error:
        report_fault(OutputError(error.message, "Add --force to replace label files."), faults)
