"""Darknet's verbs that go through a list of images, with its own lines and files."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from netkiln.auditing.anchors import fit_anchors
from netkiln.auditing.boxes import boxes_in
from netkiln.cli.legacy.command import Command
from netkiln.cli.legacy.darknet.project import MOST_BOXES, Project
from netkiln.cli.legacy.flags import Arguments, leave_out, note
from netkiln.data.datasets import Truth, open_dataset
from netkiln.data.images import read_photo
from netkiln.data.listing import find_images
from netkiln.data.objects import Extras
from netkiln.engines.base import Engine
from netkiln.errors import DataError, UnsupportedError
from netkiln.files import FileNames, safe_stem
from netkiln.jobs import Job, replacing, require_replaceable
from netkiln.loading.sources import named_origin
from netkiln.model.graph import Array
from netkiln.passes.size import size_text
from netkiln.report.terminal import progress_bar
from netkiln.report.text import printable
from netkiln.task_names import TaskName
from netkiln.tasks import task_of
from netkiln.tasks.classify.scoring import ClassScorer
from netkiln.tasks.detect.average_precision import darknet_ap, darknet_verdicts
from netkiln.tasks.detect.overlap import overlaps_of
from netkiln.tasks.detect.scoring import BoxScorer
from netkiln.tasks.results import Box, Prediction
from netkiln.text import counted

# COCO numbers its 80 categories from 1 to 90.
_COCO_IDS = [number for number in range(1, 91) if number not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
_ANCHORS = Path("anchors.txt")


def _answers(project: Project, task: TaskName, **limits: Any) -> tuple[Engine, Iterator[tuple[Prediction, Truth]]]:
    """For each validation image."""
    split = "val" if "valid" in project.data else "train"
    dataset = open_dataset(project.data.origin, split, task, Extras())
    engine = project.engine(project.command("eval", data=dataset.path, split=split, **limits), task)
    if len(dataset.classes) != (count := len(task_of(engine.model).labels)):
        raise DataError(f"{dataset.path} has {len(dataset.classes)} classes, and {project.cfg} has {count}")

    def each() -> Iterator[tuple[Prediction, Truth]]:
        scored = 0
        for sample in dataset.samples:
            photo, truth = sample.read_photo()
            if truth.fault:
                leave_out(truth.fault, project.given)
            else:
                assert photo is not None
                scored += 1
                yield engine.predict(photo, **limits), truth
        if not scored:
            raise DataError(f"{dataset.path}: no image can be scored, out of {len(dataset.samples):,}")

    return engine, each()


def _detections(project: Project, score: float, iou: float) -> tuple[Engine, Iterator[tuple[Array, Array, Truth]]]:
    """For each validation image: its boxes as rows of score and class, their overlaps with the truth, and that."""
    engine, answers = _answers(project, "detect", score=score, iou=iou, max_boxes=MOST_BOXES)

    def compared(boxes: tuple[Box, ...], truth: Truth) -> tuple[Array, Array, Truth]:
        found, wanted = (np.reshape([box.xyxy for box in side], (-1, 4)) for side in (boxes, truth.boxes))
        return np.reshape([(box.score, box.index) for box in boxes], (-1, 2)), overlaps_of(found, wanted), truth

    return engine, (compared(prediction.boxes, truth) for prediction, truth in answers)


def mean_ap(given: Arguments) -> None:
    engine, images = _detections(Project.of(given), BoxScorer.limits.score, 0.45)
    labels = task_of(engine.model).labels
    least, match, points = given.get("-thresh", 0.25), given.get("-iou_thresh", 0.5), given.get("-points", 0)
    rows, wanted = [np.empty((0, 4))], np.zeros(len(labels), int)
    with progress_bar() as progress:
        for boxes, overlaps, truth in images:
            progress("Scoring", len(rows), None)
            indices = np.array([box.index for box in truth.boxes], int)
            verdicts = darknet_verdicts(overlaps, boxes[:, 1], truth.boxes, match)
            best = (overlaps * (boxes[:, 1:] == indices)).max(axis=1, initial=0)
            rows.append(np.column_stack([boxes, verdicts, best])[verdicts >= 0])
            np.add.at(wanted, indices, 1)
    scores, classes, hits, overlap = np.concatenate(rows).T
    print(f" detections_count = {len(scores)}, unique_truth_count = {wanted.sum()}  ")
    sure, aps = scores > least, []
    for index, label in enumerate(labels):
        own = classes == index
        aps.append(darknet_ap(scores[own], hits[own], wanted[index], points))
        counts = f"TP = {hits[own & sure].sum():.0f}, FP = {(1 - hits[own & sure]).sum():.0f}"
        print(f"class_id = {index}, name = {printable(label)}, ap = {aps[-1]:.2%}   \t ({counts}) ")
    true, claimed, total = int(hits[sure].sum()), int(sure.sum()), int(wanted.sum())
    shares = true / max(claimed, 1), true / max(total, 1), 2 * true / max(claimed + total, 1)
    start, mean_iou = f" for conf_thresh = {least:.2f},", 100 * (overlap * hits)[sure].sum() / max(claimed, 1)
    print(f"\n{start} precision = {shares[0]:.2f}, recall = {shares[1]:.2f}, F1-score = {shares[2]:.2f} ")
    print(f"{start} TP = {true}, FP = {claimed - true}, FN = {total - true}, average IoU = {mean_iou:.2f} % ")
    method = f"{points} Recall-points" if points else "Area-Under-Curve for each unique Recall"
    print(f"\n IoU threshold = {100 * match:2.0f} %, used {method} ")
    print(f" mean average precision (mAP@{match:.2f}) = {np.mean(aps):f}, or {100 * np.mean(aps):.2f} % ")


def recall(given: Arguments) -> None:
    """How many true boxes some box finds, whatever its class."""
    proposals, best = 0, np.empty(0)
    for index, (boxes, overlaps, _) in enumerate(_detections(Project.of(given), 0.001, 0.4)[1]):
        proposals, best = proposals + len(boxes), np.append(best, overlaps.max(axis=0, initial=0))
        correct, total = int((best > 0.5).sum()), max(len(best), 1)
        shares = f"IOU: {best.sum() / total:.2%}\tRecall:{correct / total:.2%}"
        print(f"{index:5} {correct:5} {len(best):5}\tRPs/Img: {proposals / (index + 1):.2f}\t{shares}", flush=True)


def valid(given: Arguments) -> None:
    """Writes the boxes for COCO's or Pascal VOC's own scorer."""
    project = Project.of(given)
    kind, folder = project.data.text("eval", "voc"), Path(project.data.text("results", "results"))
    if kind not in ("voc", "coco"):
        raise UnsupportedError(f"{project.data.describe('eval')} cannot be written", "netkiln writes voc and coco.")
    listed = project.require("valid")
    command = project.command("run", listed, score=0.001, iou=0.6, max_boxes=MOST_BOXES, json=True)
    engine, images = project.engine(command, "detect"), find_images(listed)
    labels = task_of(engine.model).labels
    start, free = given.get("-out", "comp4_det_test_"), FileNames()
    names = [free.take(start + safe_stem(label), ".txt") for label in labels]
    names = [f"{given.get('-out', 'coco_results')}.json"] * len(labels) if kind == "coco" else names
    if kind == "coco" and len(set(map(_coco_id, images))) < len(images):
        raise DataError(
            f"some images in {listed} get the same image_id, so their boxes would be mixed",
            "It is the last number in a file's name. Rename the files, or write eval=voc.",
        )
    files: dict[str, list[str]] = {name: [] for name in names}
    job = named_origin(project.cfg, project.weights)
    require_replaceable([folder / name for name in files], job, force="--force" in given)
    with progress_bar() as progress:
        for index, path in enumerate(images):
            progress("Detecting", index, len(images))
            photo = read_photo(path)
            rgb = photo.pixels
            for box in engine.predict(photo, score=0.001, iou=0.6, max_boxes=MOST_BOXES).boxes:
                row = _coco_row(path, box, rgb, len(labels)) if kind == "coco" else _voc_row(path, box, rgb)
                files[names[box.index]].append(row)
    for name, rows in files.items():
        with replacing(folder / name, job, force="--force" in given) as partial:
            text = "[\n" + ",\n".join(rows) + "\n]\n" if kind == "coco" else "".join(rows)
            partial.write_text(text, encoding="utf-8", errors="surrogateescape")
    note(f"the boxes of {counted(len(images), 'image')} are in {folder / names[0] if len(files) == 1 else folder}")


def _coco_id(image: Path) -> int:
    return int((re.findall(r"\d+", image.stem) or [0])[-1])


def _coco_row(image: Path, box: Box, rgb: Array, classes: int) -> str:
    left, top, right, bottom = np.clip(box.xyxy, 0, rgb.shape[1::-1] * 2)
    category = _COCO_IDS[box.index] if classes <= len(_COCO_IDS) else box.index + 1
    place = f"{left:f}, {top:f}, {right - left:f}, {bottom - top:f}"
    return f'{{"image_id":{_coco_id(image)}, "category_id":{category}, "bbox":[{place}], "score":{box.score:f}}}'


def _voc_row(image: Path, box: Box, rgb: Array) -> str:
    """VOC counts pixels from 1."""
    edges = np.clip(np.add(box.xyxy, 1), 1, rgb.shape[1::-1] * 2)
    return f"{image.stem} {box.score:f} {' '.join(f'{edge:f}' for edge in edges)}\n"


def accuracy(given: Arguments) -> None:
    project = Project.of(given)
    top = project.data.integer("top", 1, least=1)
    engine, answers = _answers(project, "classify")
    labels = task_of(engine.model).labels
    scorer, count = ClassScorer(labels, np.arange(len(labels))), 0
    with progress_bar() as progress:
        for count, answer in enumerate(answers, start=1):
            progress("Scoring", count, None)
            scorer.add(*answer)
    print(f"{count - 1}: top 1: {scorer.extra_metric('top1'):f}, top {top}: {scorer.extra_metric(f'top{top}'):f}")


def calc_anchors(given: Arguments) -> None:
    job = Job.of(Path(given.positional[0]))
    data, count, size = given.positional[0], given.get("-num_of_clusters", 5), (given["-width"], given["-height"])
    Command("data", data, anchors=count, size=size_text(size)).announce()
    fit = fit_anchors(boxes_in(open_dataset(data, "train", "detect", Extras()), size), count, size)
    text = ", ".join(f"{width:3.0f},{height:3.0f}" for width, height in fit.anchors)
    with replacing(_ANCHORS, job, force="--force" in given) as partial:
        partial.write_text(text)
    print(f" avg IoU = {100 * fit.mean_iou:.2f} % \n\nSaving anchors to the file: {_ANCHORS} \nanchors = {text}")
