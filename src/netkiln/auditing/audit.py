"""Reads every image and label of a data set once, for its statistics and its faults."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median_low

import numpy as np

from netkiln.auditing.anchors import AnchorFit
from netkiln.data.datasets import Dataset, Finding, Sample
from netkiln.data.objects import Extras
from netkiln.model.graph import Array
from netkiln.progress import Progress
from netkiln.task_names import TaskName
from netkiln.tasks import scorer_of, task_named

# ENet's and Bonnet's class weight is 1 / ln(share + this).
_LOG_OFFSET = 1.02
_COMMONEST_SIZES = 10
# Samples handed to the threads at a time. It bounds the memory that waiting results take.
_BATCH = 64


@dataclass(frozen=True)
class ClassStatistics:
    name: str
    id: int | None
    # The images that show it; its images, pixels or boxes; and their share of all that are labelled.
    images: int
    count: int
    share: float
    # From the train split where there is one. A class that it lacks gets 0.
    train_share: float
    log_weight: float
    median_frequency_weight: float


@dataclass(frozen=True)
class SizeCount:
    width: int
    height: int
    images: int


@dataclass(frozen=True)
class Audit:
    data: Path
    layout: str
    task: TaskName
    # What it has beside each box.
    extras: Extras
    samples: int
    splits: dict[str, int]
    classes: tuple[ClassStatistics, ...]
    # The share of pixels that belong to no class.
    ignored_share: float
    # The commonest sizes, and how many different ones there are.
    sizes: tuple[SizeCount, ...]
    distinct_sizes: int
    # The median width and the median height.
    median_size: tuple[int, int]
    passed: bool
    findings: tuple[Finding, ...]
    # The places of the samples that have a fatal finding.
    unusable: frozenset[int] = field(repr=False, metadata={"json": False})
    dataset: Dataset = field(repr=False, compare=False, metadata={"json": False})
    # Where they were asked for.
    anchors: AnchorFit | None = None


@dataclass(frozen=True)
class _Summary:
    """What is kept of one sample."""

    findings: tuple[Finding, ...]
    size: tuple[int, int] | None = None
    digest: bytes = b""
    # For each class, then for the ignored pixels.
    counts: Array | None = None


class _Totals:
    def __init__(self, classes: int) -> None:
        self.counts = np.zeros(classes + 1, np.int64)
        self.images = np.zeros(classes + 1, np.int64)
        # For each class, all the pixels of the images that show it.
        self.where_present = np.zeros(classes + 1, np.int64)

    def add(self, counts: Array) -> None:
        self.counts += counts
        self.images += counts > 0
        self.where_present += (counts > 0) * counts.sum()


def audit_dataset(dataset: Dataset, threads: int, progress: Progress) -> Audit:
    findings = list(dataset.findings)
    sizes: Counter[tuple[int, int]] = Counter()
    unusable: set[int] = set()
    first_seen: dict[bytes, Sample] = {}
    whole, train = _Totals(len(dataset.classes)), _Totals(len(dataset.classes))
    for done, (sample, summary) in enumerate(_summaries(dataset, threads), start=1):
        progress("Auditing", done, len(dataset.samples))
        findings += summary.findings
        if any(finding.fatal for finding in summary.findings):
            unusable.add(done - 1)
        if summary.size:
            sizes[summary.size] += 1
            first = first_seen.setdefault(summary.digest, sample)
            if first.split != sample.split:
                findings.append(_duplicate(sample, first))
        if summary.counts is not None:
            whole.add(summary.counts)
            if sample.split == "train":
                train.add(summary.counts)
    train = train if "train" in dataset.splits else whole
    findings += _empty_classes(dataset, whole, train)
    widths, heights = zip(*(sizes.elements() if sizes else [(0, 0)]), strict=True)
    return Audit(
        data=dataset.path,
        layout=dataset.layout,
        task=dataset.task,
        extras=dataset.extras,
        samples=len(dataset.samples),
        splits=dict(Counter(sample.split for sample in dataset.samples)),
        classes=_class_statistics(dataset, whole, train),
        ignored_share=float(whole.counts[-1] / max(whole.counts.sum(), 1)),
        sizes=tuple(SizeCount(*size, count) for size, count in sizes.most_common(_COMMONEST_SIZES)),
        distinct_sizes=len(sizes),
        median_size=(median_low(widths), median_low(heights)),
        passed=not findings,
        # A file that is listed in two splits has its faults once.
        findings=tuple(dict.fromkeys(findings)),
        unusable=frozenset(unusable),
        dataset=dataset,
    )


def _summaries(dataset: Dataset, threads: int) -> Iterator[tuple[Sample, _Summary]]:
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(dataset.samples), _BATCH):
            batch = dataset.samples[start : start + _BATCH]
            yield from zip(batch, pool.map(partial(_summarize, dataset), batch), strict=True)


def _summarize(dataset: Dataset, sample: Sample) -> _Summary:
    photo, truth = sample.read_photo()
    if photo is None:
        return _Summary(truth.findings)
    # Of the pixels, so that a copy in another lossless format, or with other metadata, is found too.
    digest = hashlib.sha1(photo.pixels.tobytes(), usedforsecurity=False).digest()
    return _Summary(truth.findings, photo.size, digest, scorer_of(dataset.task).count(truth, len(dataset.classes)))


def _duplicate(sample: Sample, first: Sample) -> Finding:
    if sample.name == first.name:
        return Finding(sample.path, "duplicate", f"is in both {first.split} and {sample.split}", fatal=False)
    subject = "is" if sample.row is None else f"image {sample.row} is"
    problem = f"{subject} in {sample.split}, and is the same image as {first.name} in {first.split}"
    return Finding(sample.path, "duplicate", problem, fatal=False)


def _empty_classes(dataset: Dataset, whole: _Totals, train: _Totals) -> Iterator[Finding]:
    noun = scorer_of(dataset.task).counted.lower()
    for index in np.flatnonzero(train.counts[:-1] == 0):
        problem = f"class {dataset.classes.names[index]} has no {noun}{' in train' if whole.counts[index] else ''}"
        yield Finding(dataset.classes.source or dataset.path, "empty-class", problem, fatal=False)


def _class_statistics(dataset: Dataset, whole: _Totals, train: _Totals) -> tuple[ClassStatistics, ...]:
    counts, everything = train.counts[:-1], max(train.counts.sum(), 1)
    # Eigen and Fergus, whom SegNet follows, take a class's frequency within the images that show it.
    per_pixel = task_named(dataset.task).per_pixel
    frequencies = counts / (np.maximum(train.where_present[:-1], 1) if per_pixel else everything)
    median = np.median(frequencies[counts > 0]) if counts.any() else 0.0
    labelled = max(whole.counts[:-1].sum(), 1)
    return tuple(
        ClassStatistics(
            name=name,
            id=dataset.classes.ids[index] if dataset.classes.ids else None,
            images=int(whole.images[index]),
            count=int(whole.counts[index]),
            share=float(whole.counts[index] / labelled),
            train_share=float(counts[index] / everything),
            log_weight=1 / math.log(counts[index] / everything + _LOG_OFFSET) if counts[index] else 0.0,
            median_frequency_weight=float(median / frequencies[index]) if counts[index] else 0.0,
        )
        for index, name in enumerate(dataset.classes.names)
    )
