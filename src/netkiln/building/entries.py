"""Verifies the code that one sample of tensors never runs: a batch, and a pixel entry that resizes by rows."""

import math
from collections.abc import Sequence

import numpy as np

from netkiln.checking.rounding import relative_error
from netkiln.compiler.pixels import PixelEntry
from netkiln.data.seeded import photo_like
from netkiln.engines.native import NativeEngine
from netkiln.model import Model
from netkiln.progress import Progress
from netkiln.tasks.conventions import image_size_of, preprocessing_of
from netkiln.tasks.preprocess import preprocess
from netkiln.tasks.samples import Sample


def fault_in_batch(engine: NativeEngine, inputs: Sequence[Sample], progress: Progress) -> tuple[float, str, str] | None:
    """The error, place and output of the first result that is not, in every bit, that of its sample alone."""
    known = [sample.inputs for sample in inputs[: engine.batch]]
    # Where the samples run out they are moved round, so that no two places hold the same.
    batch = [
        [np.roll(array, place // len(known)) for array in known[place % len(known)]] for place in range(engine.batch)
    ]
    for place, (sample, results) in enumerate(zip(batch, engine.run_batch(batch), strict=True)):
        progress("Checking the batch", place, len(batch))
        for name, found, alone in zip(engine.model.output_shapes, results, engine(*sample), strict=True):
            if found.tobytes() != alone.tobytes():
                return relative_error(found, alone) or math.inf, f"place {place} of the batch", name
    return None


def fault_in_frame(model: Model, engine: NativeEngine, pixels: PixelEntry) -> tuple[float, str, str] | None:
    """The error, place and output of the first result that is not, in every bit, that of the Python pipeline."""
    width, height = pixels.trial_size
    planes = photo_like(np.random.default_rng(0), 3, height, width)
    photo = np.ascontiguousarray(np.moveaxis(planes, 0, -1), np.uint8)
    expected = engine(preprocess(photo, preprocessing_of(model), image_size_of(model))[0])
    found = zip(model.output_shapes, engine.run_frame(photo, pixels.workspace), expected, strict=True)
    for name, actual, wanted in found:
        if error := relative_error(actual, wanted.astype(np.float32).ravel()):
            return error, f"a seeded {width}x{height} frame", name
    return None
