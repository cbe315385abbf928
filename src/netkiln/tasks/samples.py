"""Inputs for running, checking and calibrating a Model: photos, ready tensors, or seeded stand-ins."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import overload

import numpy as np

from netkiln.data import datasets
from netkiln.data.arrays import ARRAY_SUFFIXES, is_array_file
from netkiln.data.datasets import idx
from netkiln.data.datasets.base import UNSPLIT
from netkiln.data.datasets.splits import select
from netkiln.data.images import find_images, read_photo
from netkiln.data.photo import Photo
from netkiln.data.seeded import seeded_inputs
from netkiln.errors import DataError
from netkiln.files import StrPath
from netkiln.model import Model, Preprocessing
from netkiln.model.graph import Array
from netkiln.tasks.array_files import Tensors, inputs_in, require_numbers, split_batch
from netkiln.tasks.conventions import image_size_of, preprocessing_of
from netkiln.tasks.placement import Placement
from netkiln.tasks.preprocess import preprocess

_DATA_SUFFIXES = (".ini", ".data", ".yaml", ".yml")


@dataclass(frozen=True, eq=False)
class Sample:
    name: str
    inputs: list[Array] = field(repr=False)
    path: Path | None = None
    # Where the photo lies in the input, for samples that are photos.
    placement: Placement | None = field(default=None, repr=False)


SampleSource = StrPath | Array | Iterable[StrPath | Array | Sequence[Array] | Sample]


class _LazySamples(Sequence[Sample]):
    """Makes each sample when it is asked for, so that memory does not grow with their number."""

    def __init__(self, makers: Sequence[Callable[[], Sample]]) -> None:
        self._makers = makers

    def __len__(self) -> int:
        return len(self._makers)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Sample]: ...
    def __getitem__(self, index: int | slice) -> Sample | Sequence[Sample]:
        return _LazySamples(self._makers[index]) if isinstance(index, slice) else self._makers[index]()


def picked(samples: Sequence[Sample], indices: Iterable[int]) -> Sequence[Sample]:
    """Some of the samples, still made only when they are asked for."""
    return _LazySamples([partial(samples.__getitem__, index) for index in indices])


def prepare_image(
    image: StrPath | Photo | Array, model: Model, preprocessing: Preprocessing | None = None
) -> tuple[Array, Placement]:
    """The model's input for an image file or an array of height x width x channels."""
    photo = read_photo(Path(image)) if isinstance(image, str | os.PathLike) else image
    return preprocess(photo, preprocessing or preprocessing_of(model), image_size_of(model))


def open_samples(source: SampleSource, model: Model) -> Sequence[Sample]:
    """Samples from a folder, a list, image or .npy files, or preprocessed arrays (a tuple of them for several inputs).

    Photos need the Card's preprocessing.
    """
    if isinstance(source, _LazySamples):
        return source
    makers: list[Callable[[], Sample]] = []
    for item in [source] if isinstance(source, str | os.PathLike | np.ndarray) else source:
        if isinstance(item, Sample):
            makers.append(partial(Sample, item.name, item.inputs, item.path, item.placement))
        elif isinstance(item, str | os.PathLike):
            for file in _photos_at(Path(item)):
                if isinstance(file, Path) and is_array_file(file):
                    makers += _array_makers(file, model)
                else:
                    makers.append(partial(_photo_sample, file, model, preprocessing_of(model)))
        else:
            for inputs in split_batch(item, model):
                makers.append(partial(Sample, f"array {len(makers)}", inputs))
    if not makers:
        raise DataError(f"there are no samples in {source if isinstance(source, str | os.PathLike) else 'the list'}")
    return _LazySamples(makers)


def _photos_at(path: Path) -> Sequence[Path | datasets.Sample]:
    """Image or array files. Of a data set's own file or of IDX files: the validation images, else the training ones."""
    read = datasets.open_dataset if path.suffix.lower() in _DATA_SUFFIXES and path.is_file() else idx.read
    if not path.exists() or (dataset := read(path)) is None:
        return find_images(path, ARRAY_SUFFIXES)
    return select(dataset, next((split for split in ("val", "train") if split in dataset.splits), UNSPLIT)).samples


def _photo_sample(photo: Path | datasets.Sample, model: Model, preprocessing: Preprocessing) -> Sample:
    if not isinstance(photo, Path) and photo.row is not None:
        tensor, placement = prepare_image(photo.photo(), model, preprocessing)
        return Sample(Path(photo.name).name, [tensor], None, placement)
    path = photo if isinstance(photo, Path) else photo.path
    tensor, placement = prepare_image(path, model, preprocessing)
    return Sample(path.name, [tensor], path, placement)


def _array_makers(path: Path, model: Model) -> list[Callable[[], Sample]]:
    def sample(name: str, item: Tensors | Photo) -> Sample:
        if not isinstance(item, Photo):
            return Sample(name, require_numbers(item, str(path.with_name(name))))
        tensor, placement = prepare_image(item, model)
        return Sample(name, [tensor], None, placement)

    items = inputs_in(path, model)
    if len(items) == 1:
        # Read again in its turn, so that a folder of them is neither in memory nor open all at once.
        return [lambda: sample(path.name, inputs_in(path, model)[0])]
    return [partial(sample, f"{path.name}#{index}", item) for index, item in enumerate(items)]


def seeded_samples(model: Model, count: int, seed: int = 0) -> Sequence[Sample]:
    def sample(index: int) -> Sample:
        return Sample(f"seeded {index}", seeded_inputs(model, seed, index))

    return _LazySamples([partial(sample, index) for index in range(count)])
