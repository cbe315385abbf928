"""What an INI file leaves to its database: the values of StimuliData sections, and the size of its images."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from netkiln.data.datasets import Dataset, Sample
from netkiln.data.ini import Entry, NotComputedError, Section
from netkiln.data.photo import Photo
from netkiln.errors import DataError, UnsupportedError
from netkiln.formats.n2d2.geometry import Size
from netkiln.formats.n2d2.stimuli import Steps, Stimuli, kind_of, uses_of

_USES = {"val": "val", "test": "test"}
# A database of more values than this, about 4,000 photos of 500x375, is measured on a random part.
_MOST_VALUES = 2**31
_SIZES_COMPARED = 64


def complete(stimuli: Stimuli, data: Dataset) -> None:
    """Writes each statistic in place of the references to it, so that a copy of the INI file needs no data."""
    ini = stimuli.section.ini
    stimuli.measured_size = _common_size(data.samples)
    with suppress(UnsupportedError, NotComputedError):
        for section in ini.sections.values():
            start = f"[{section.name}]_GlobalValue."
            users = [(user, key) for user in ini.sections.values() for key in user.entries]
            users = [(user, key) for user, key in users if start in user.entries[key].text]
            if users and section.name.startswith(f"{stimuli.section.name}.StimuliData"):
                for name, value in _statistics(stimuli, section, data).items():
                    for user, key in users:
                        entry = user.entries[key]
                        user.entries[key] = Entry(entry.text.replace(start + name, repr(value)), entry.place)
    stimuli.settle()


def _common_size(samples: Sequence[Sample]) -> Size | None:
    spread = samples[:: math.ceil(len(samples) / _SIZES_COMPARED)]
    sizes = {photo.size for _, photo in _readable(spread)}
    return sizes.pop() if len(sizes) == 1 else None


def _statistics(stimuli: Stimuli, section: Section, data: Dataset) -> dict[str, float]:
    """Over every channel and pixel of the sets that the section applies to."""
    steps = {use: _steps_above(stimuli, section, use) for use in uses_of(section)}
    samples = [sample for sample in data.samples if _USES.get(sample.split, "learn") in steps]
    order = np.random.default_rng(0).permutation(len(samples))
    count, total, squares, least, most = 0, 0.0, 0.0, math.inf, -math.inf
    for sample, photo in _readable([samples[index] for index in order]):
        if photo.pixels.dtype != np.uint8:
            raise section.error(f"cannot be measured on {photo.name}, which has more than 8 bits", kind=DataError)
        image = photo.viewable()
        step = steps[_USES.get(sample.split, "learn")]
        # Only a transformed image is divided by 255 on its way to the statistics.
        values = (step.apply(image) if step else image).astype(np.float64).ravel()
        count, total, squares = count + values.size, total + values.sum(), squares + float(values @ values)
        least, most = min(least, values.min()), max(most, values.max())
        if count > _MOST_VALUES:
            break
    if not count:
        raise section.error(f"applies to a set for which {data.path} has no image", key="ApplyTo", kind=DataError)
    deviation = math.sqrt(max(squares / count - (total / count) ** 2, 0))
    return {"minVal": float(least), "maxVal": float(most), "mean": float(total / count), "stdDev": deviation}


def _steps_above(stimuli: Stimuli, section: Section, use: str) -> Steps | None:
    """N2D2 measures as it reads the file, so only the transformations above the section have run."""
    names = list(section.ini.sections)
    above = [step for step in stimuli.transformations(use) if step.name in names[: names.index(section.name)]]
    # A random distortion moves pixels about, and leaves their values much as they were.
    plain = [step for step in above if kind_of(step) != "Distortion"]
    is_grey = any(kind_of(step) == "ChannelExtraction" for step in plain)
    return Steps(stimuli, plain, 1 if is_grey else 3) if above else None


def _readable(samples: Sequence[Sample]) -> Iterator[tuple[Sample, Photo]]:
    """Naming the others is left to the audit of the data."""
    for sample in samples:
        with suppress(DataError):
            yield sample, sample.photo()
