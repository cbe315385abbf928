"""The samples that a Model is quantized on, and those that are kept back to judge the result."""

from collections.abc import Sequence

from netkiln.checking.agreement import fingerprint
from netkiln.data.datasets import Dataset, open_dataset
from netkiln.data.datasets.splits import select, spread
from netkiln.errors import DataError, warn
from netkiln.files import StrPath
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.tasks import extras_wanted, labels_wanted
from netkiln.tasks.agreement import ENOUGH, FEWEST
from netkiln.tasks.conventions import preprocessing_of
from netkiln.tasks.samples import Sample, SampleSource, open_samples, picked, prepare_image
from netkiln.text import counted

_MOST_FROM_DATA = 500
HELD_OUT_EVERY = 5
_FEW = 16


def calibration_samples(model: Model, samples: SampleSource | None, dataset: Dataset | None) -> Sequence[Sample]:
    """The samples given, or else images of the data set's training split."""
    if samples is not None:
        return open_samples(samples, model)
    if dataset is None:
        raise DataError(
            f"quantizing {model.name} needs calibration images: ranges measured on noise would not fit real ones",
            f"Give {Keyword('samples')} with 20 to 1,000 photos like those that it will see.",
        )
    preprocessing = preprocessing_of(model)
    chosen = spread(select(dataset, "train" if "train" in dataset.splits else "all").samples, _MOST_FROM_DATA)
    return open_samples(
        [item.path if item.pixels is None else prepare_image(item.photo(), model, preprocessing)[0] for item in chosen],
        model,
    )


def hold_out(samples: Sequence[Sample]) -> tuple[Sequence[Sample], Sequence[Sample]]:
    """Samples to calibrate on, and every fifth, up to 100, to judge by. None is kept back where too few would be.

    Copies of one image go to one side, or the verdict would rest on images that calibration has seen.
    """
    keys = [fingerprint(sample) for sample in samples]
    different = list(dict.fromkeys(keys))
    count = min(-(-(len(different) - 1) // HELD_OUT_EVERY), ENOUGH)
    if count < FEWEST:
        return samples, ()
    kept_back = {different[(place + 1) * len(different) // count - 1] for place in range(count)}
    calibration = [index for index, key in enumerate(keys) if key not in kept_back]
    return picked(samples, calibration), picked(samples, sorted(map(keys.index, kept_back)))


def warn_if_few(samples: Sequence[Sample]) -> None:
    different: set[int] = set()
    for sample in samples:
        different.add(fingerprint(sample))
        if len(different) >= _FEW:
            return
    if len(different) == len(samples):
        fault = f"only {counted(len(samples), 'calibration image')}"
    elif len(different) == 1:
        fault = f"all {len(samples)} calibration images are identical"
    else:
        fault = f"the {len(samples)} calibration images are identical copies of only {len(different)}"
    warn(f"{fault}, so other images may fall outside the ranges\n  Give 20 or more that differ.")


def dataset_for(model: Model, data: StrPath | Dataset | None) -> Dataset | None:
    return (
        data
        if data is None or isinstance(data, Dataset)
        else open_dataset(data, task=labels_wanted(model), wanted=extras_wanted(model))
    )
