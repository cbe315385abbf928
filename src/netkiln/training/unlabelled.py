"""Photos without labels as a run's data: the teacher names the classes, and answers for those that are held out."""

import pickle
import zlib
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from netkiln.data.datasets import Classes, Dataset, Finding, Sample, Truth
from netkiln.data.datasets.base import NO_CLASSES, UNSPLIT, Size
from netkiln.data.listing import find_images, require_some_image
from netkiln.data.pipeline import ahead
from netkiln.errors import DataError
from netkiln.files import StrPath
from netkiln.model import Model
from netkiln.progress import Progress
from netkiln.tasks import limits_for, scorer_of, task_of
from netkiln.tasks.scoring import as_truth
from netkiln.training.data import TrainingData, gather
from netkiln.training.scoring import OnDevice


def gather_photos(
    images: StrPath, teacher: Model, *, skip_bad: bool, progress: Progress, device: torch.device | None = None
) -> TrainingData:
    """As `gather`. The photos to train on have no truth; that of the others is the teacher's answer."""
    path, task = Path(images).expanduser(), task_of(teacher)
    require_some_image(path, files := find_images(path))
    photos = Dataset(path, "photos", task.name, NO_CLASSES, tuple(Sample(file, UNSPLIT, _no_truth) for file in files))
    data = gather(photos, None, None, skip_bad=skip_bad, progress=progress)

    scorer, engine = scorer_of(task.name), OnDevice(teacher, device or torch.device("cpu"))
    # The student is allowed no more boxes than this when it is scored.
    most_boxes = limits_for(teacher, usual=scorer.limits).max_boxes
    answered, is_blank = [], True
    for sample, photo in ahead((sample, sample.photo()) for sample in data.validation.samples):
        truth = as_truth(engine.predict(photo, max_boxes=most_boxes))
        is_blank = is_blank and not scorer.count(truth, len(task.labels)).any()
        # Masks are as large as their photos, and a thousand may be held out.
        read = partial(_kept_truth, sample.path, photo.size, zlib.compress(pickle.dumps(truth), 1))
        answered.append(replace(sample, read_truth=read))
        progress("Asking the teacher", len(answered), len(data.validation.samples))
    if is_blank:
        raise DataError(
            f"the teacher {teacher.name} finds nothing in the {len(answered):,} photos held out of {path}",
            "Agreement with it cannot be scored. Give photos that show its classes.",
        )
    classes = replace(Classes.listed(task.labels), named=bool(teacher.card.labels), colors=teacher.card.colors)
    return replace(
        data,
        train=replace(data.train, classes=classes),
        validation=replace(data.validation, classes=classes, samples=tuple(answered)),
        labelled=False,
    )


def _no_truth(size: Size) -> Truth:
    return Truth()


def _kept_truth(path: Path, answered: Size, packed: bytes, size: Size) -> Truth:
    if size != answered:
        return Truth(findings=(Finding(path, "size", "has another size than when the teacher saw it"),))
    truth: Truth = pickle.loads(zlib.decompress(packed))
    return truth
