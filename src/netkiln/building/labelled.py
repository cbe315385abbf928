"""Labelled photos for the generated folder's `make test` to score."""

import numpy as np

from netkiln.compiler.pixels import pixel_entry
from netkiln.data.datasets import Dataset
from netkiln.data.datasets.splits import held_out, select, spread
from netkiln.data.levels import pixels_for
from netkiln.errors import DataError, UsageError, warn
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.packaging.kind import Labelled
from netkiln.tasks import decoded_task_of, require_fitting, scorer_of
from netkiln.tasks.conventions import preprocessing_of
from netkiln.tasks.matching import match_classes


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
    require_fitting(dataset, model)
    dataset = select(dataset, split or held_out(dataset))
    task, named = decoded_task_of(model), bool(model.card.labels)
    to_data = [] if task.labelled_as else match_classes(model.name, task.labels, dataset, named=named).tolist()
    samples = []
    for sample in spread(dataset.samples, count):
        photo, truth = sample.read_photo()
        if photo is None or truth.fault:
            warn(f"{truth.findings[0]}\n  It is left out of the test vectors.")
        elif (stored := scorer_of(task.name).as_test_vector(truth, to_data)) is not None:
            # The pixel entry reads bytes.
            image = np.rint(pixels_for(photo, preprocessing_of(model))).astype(np.uint8)
            samples.append((image, stored))
    if not samples:
        raise DataError(f"{dataset.path} has no sample that {model.name} can be scored on")
    if len(samples) < count:
        warn(f"only {len(samples)} of the {count} test vectors could be stored")
    classes = len(dataset.classes)
    return Labelled(dataset.task, [index if index >= 0 else classes for index in to_data], classes, samples)
