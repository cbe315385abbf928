"""The size of every tensor over a set of samples."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from netkiln.engines.reference import ReferenceEngine
from netkiln.errors import DataError, ModelError
from netkiln.model import Model
from netkiln.model.graph import Array
from netkiln.progress import Progress
from netkiln.tasks.samples import Sample


@dataclass(frozen=True)
class Range:
    peak: float
    rms: float


def peak_of(array: Array) -> float:
    """The largest finite magnitude. Infinity is a fair mask or bound, and is the same in FP16."""
    return float(np.abs(array).max(initial=0, where=np.isfinite(array)))


def measure_ranges(model: Model, samples: Sequence[Sample], progress: Progress) -> dict[str, Range]:
    """For each float input and computed tensor, by name."""
    if not samples:
        raise DataError(f"there are no samples to measure the ranges of {model.name} on")
    engine = ReferenceEngine(model)
    peaks: dict[str, float] = defaultdict(float)
    powers: dict[str, float] = defaultdict(float)
    for index, sample in enumerate(samples):
        for name, array in chain(zip(model.input_shapes, sample.inputs, strict=True), engine.trace(*sample.inputs)):
            if array.dtype.kind != "f" or not array.size:
                continue
            peak = float(np.abs(array).max())
            if math.isnan(peak):
                message = f"tensor {name} of {model.name} holds NaN on {sample.name}, even in FP32"
                raise ModelError(message, "`netkiln check` finds the layer at fault.")
            if math.isinf(peak):
                array, peak = np.nan_to_num(array, posinf=0, neginf=0), peak_of(array)
            peaks[name] = max(peaks[name], peak)
            powers[name] += float(np.square(array, dtype=np.float64).mean()) / len(samples)
        progress("Measuring ranges", index + 1, len(samples))
    return defaultdict(lambda: Range(0, 0), {name: Range(peaks[name], math.sqrt(powers[name])) for name in peaks})
