"""Labelled photos for the generated folder's `make test` to score."""

from collections.abc import Collection

import numpy as np

from netkiln.compiler.pixels import pixel_entry
from netkiln.data.datasets import Dataset, Truth
from netkiln.data.datasets.splits import held_out, select, spread
from netkiln.data.masks import IGNORE
from netkiln.errors import DataError, UsageError, warn
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.model.graph import Array
from netkiln.packaging.folder import Labelled
from netkiln.tasks.conventions import preprocessing_of, task_of
from netkiln.tasks.layouts import layout_of
from netkiln.tasks.levels import pixels_for
from netkiln.tasks.scores.matching import match_classes


def labelled_samples(model: Model, dataset: Dataset | None, split: str | None, count: int) -> Labelled | None:
    """`count` samples, evenly spaced. As in `evaluate`, classes that the model lacks are not scored."""
    vectors = Keyword("test_vectors")
    if split and not count:
        raise UsageError(f"{Keyword('split')} chooses the photos of {vectors}", "Calibration takes the training split.")
    if not count:
        return None
    if count < 0 or dataset is None:
        raise UsageError(f"{vectors} needs a count, and labelled photos to take them from", f"Give {Keyword('data')}.")
    if not pixel_entry(model, "net"):
        raise UsageError(
            f"{vectors} needs the pixel entry, which {model.name} lacks",
            f"Give its preprocessing, or {Keyword('card')}.",
        )
    if task_of(model) != dataset.task:
        raise DataError(
            f"{dataset.path} is labelled to {dataset.task}, and the task of {model.name} is to {task_of(model)}"
        )
    dataset = select(dataset, split or held_out(dataset))
    to_data = match_classes(model.name, layout_of(model).labels, dataset, named=bool(model.card.labels)).tolist()
    samples = []
    for sample in spread(dataset.samples, count):
        photo, truth = sample.read_photo()
        if photo is None or any(finding.fatal for finding in truth.findings):
            warn(f"{truth.findings[0]}\n  It is left out of the test vectors.")
        elif truth.label is None or truth.label in to_data:
            # The pixel entry reads bytes.
            image = np.rint(pixels_for(photo, preprocessing_of(model))).astype(np.uint8)
            samples.append((image, _stored(truth, to_data)))
    if not samples:
        raise DataError(f"{dataset.path} has no sample that {model.name} can be scored on")
    if len(samples) < count:
        warn(f"only {len(samples)} of the {count} test vectors could be stored")
    classes = len(dataset.classes)
    return Labelled(dataset.task, [index if index >= 0 else classes for index in to_data], classes, samples)


def _stored(truth: Truth, known: Collection[int]) -> Array:
    if truth.label is not None:
        return np.array([truth.label], "<i4")
    if truth.mask is not None:
        return np.where(np.isin(truth.mask, list(known)), truth.mask, IGNORE).astype("<i2")
    return np.array([(box.index, *box.xyxy) for box in truth.boxes if box.index in known and not box.crowd], "<f4")
