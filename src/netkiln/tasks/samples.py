"""Inputs for running, checking and calibrating a Model: photos, arrays and their files, or seeded stand-ins."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import overload

import cv2
import numpy as np

from netkiln.data import datasets
from netkiln.data.arrays import ARRAY_SUFFIXES, is_array_file, read_arrays
from netkiln.data.datasets import caffe_lmdb, idx
from netkiln.data.datasets.base import UNSPLIT
from netkiln.data.datasets.splits import select
from netkiln.data.images import read_photo
from netkiln.data.levels import pixels_for
from netkiln.data.listing import find_images
from netkiln.data.photo import Photo, is_photo
from netkiln.data.seeded import seeded_inputs
from netkiln.errors import DataError, UsageError
from netkiln.files import StrPath
from netkiln.model import Model, Preprocessing
from netkiln.model.graph import Array, dtype_of, shape_of
from netkiln.tasks import task_type
from netkiln.tasks.conventions import image_size_of, preprocessing_of
from netkiln.tasks.placement import Placement
from netkiln.tasks.preprocess import to_input
from netkiln.tasks.tiles import mirrored
from netkiln.text import counted

_DATA_SUFFIXES = (".ini", ".data", ".yaml", ".yml")
# One array for each input of a Model.
Tensors = list[Array]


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


def at_size_of(model: Model, samples: Sequence[Sample]) -> Sequence[Sample]:
    """Samples of the same network at another size. Photo files are read again; tensors are resized."""

    def resized(array: Array, shape: tuple[int, ...]) -> Array:
        if array.shape == shape:
            return array
        planes = array.reshape(-1, *array.shape[2:]).astype(np.float32)
        return (
            np.stack([cv2.resize(plane, (shape[3], shape[2])) for plane in planes]).reshape(shape).astype(array.dtype)
        )

    def sample(index: int) -> Sample:
        given = samples[index]
        if given.path and model.card.preprocessing:
            return _photo_sample(given.path, model, preprocessing_of(model))
        return Sample(given.name, list(map(resized, given.inputs, model.input_shapes.values())))

    return _LazySamples([partial(sample, index) for index in range(len(samples))])


def prepare_image(
    image: StrPath | Photo | Array, model: Model, preprocessing: Preprocessing | None = None
) -> tuple[Array, Placement]:
    """The model's input for an image file or an array of height x width x channels.

    A network that works at the photo's resolution gets the middle of it, since resizing would smooth its noise away.
    """
    preprocessing, (width, height) = preprocessing or preprocessing_of(model), image_size_of(model)
    pixels = photo_pixels(image, model, preprocessing)
    if task_type(model).keeps_resolution(model):
        for axis, side in enumerate((height, width)):
            pixels = mirrored(pixels, (pixels.shape[axis] - side) // 2, side, axis)
        preprocessing = preprocessing.replace(resize="stretch")
    return to_input(pixels, preprocessing, (width, height))


def photo_pixels(image: StrPath | Photo | Array, model: Model, preprocessing: Preprocessing | None = None) -> Array:
    photo = read_photo(Path(image)) if isinstance(image, str | os.PathLike) else image
    return pixels_for(photo, preprocessing or preprocessing_of(model))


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
    """Image or array files. Of a data set's own file, IDX or LMDB: the validation images, else the training ones."""
    is_described = path.suffix.lower() in _DATA_SUFFIXES and path.is_file()
    read = datasets.open_dataset if is_described else caffe_lmdb.read if caffe_lmdb.databases_in(path) else idx.read
    if not path.exists() or (dataset := read(path)) is None:
        return find_images(path, ARRAY_SUFFIXES)
    return select(dataset, next((split for split in ("val", "train") if split in dataset.splits), UNSPLIT)).samples


def _photo_sample(photo: Path | datasets.Sample, model: Model, preprocessing: Preprocessing) -> Sample:
    if not isinstance(photo, Path) and photo.pixels is not None:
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


def split_batch(item: Array | Sequence[Array], model: Model) -> list[Tensors]:
    """The samples in one array for each input; an array holds one sample, with or without a batch axis, or many."""
    arrays, values = [item] if isinstance(item, np.ndarray) else list(item), model.graph.inputs
    if len(arrays) != len(values):
        raise UsageError(f"{model.name} takes {counted(len(values), 'input')}, and a sample has {len(arrays)}")
    batches = []
    for array, value in zip(map(np.asarray, arrays), values, strict=True):
        shape, dtype = shape_of(value), dtype_of(value)
        unbatched = shape[1:] if shape[:1] == (1,) else shape
        if not _ends_in(array, unbatched) or array.dtype.kind not in ("f" if dtype.kind == "f" else "iub"):
            raise UsageError(
                f"input {value.name} of {model.name} is {dtype} {shape}, and a sample is {array.dtype} {array.shape}",
                "Arrays must be preprocessed already, with channels first. Photos can be given as files.",
            )
        batches.append(array.astype(dtype, copy=False).reshape(-1, *shape))
    if len({len(batch) for batch in batches}) > 1:
        raise UsageError(f"the arrays for the inputs of {model.name} hold different numbers of samples")
    return [list(inputs) for inputs in zip(*batches, strict=True)]


def inputs_in(path: Path, model: Model) -> Sequence[Tensors | Photo]:
    """The samples in a file: preprocessed tensors or, where an image input is given integers, photos."""
    arrays, names = read_arrays(path), list(model.input_shapes)
    if arrays.keys() >= set(names):
        ordered = [arrays[name] for name in names]
    elif len(arrays) == len(names) == 1 or list(arrays) == [f"arr_{place}" for place in range(len(names))]:
        ordered = list(arrays.values())
    else:
        raise DataError(
            f"{path} holds {', '.join(arrays) or 'nothing'}, and {model.name} takes {', '.join(names)}",
            "Save an .npz with an array under each input's name.",
        )
    found: Sequence[Tensors | Photo]
    if model.size and len(names) == 1 and ordered[0].dtype.kind in "iu":
        found = _photos(ordered[0], path, model.input_shapes[names[0]][1])
    else:
        try:
            found = split_batch(ordered, model)
        except UsageError as cause:
            raise DataError(f"{path}: {cause}") from cause
    if not found:
        raise DataError(f"{path} holds no samples")
    return found


def require_numbers(tensors: Tensors, name: str) -> Tensors:
    """Copies, which hold no file open."""
    if not all(np.isfinite(tensor).all() for tensor in tensors):
        raise DataError(f"{name} holds NaN or infinity")
    return [np.array(tensor, order="C") for tensor in tensors]


def _photos(array: Array, path: Path, channels: int) -> list[Photo]:
    if array.ndim in (3, 4) and array.shape[-3] == channels and array.shape[-1] not in (1, 3, 4):
        array = np.moveaxis(array, -3, -1)
    photos = list(array) if array.ndim == 4 else [array]
    if not all(map(is_photo, photos)):
        raise DataError(
            f"{path} holds {array.dtype} {array.shape}, which is neither photos nor a tensor",
            "Photos are [count x] height x width x 1, 3 or 4. Preprocessed tensors are floats.",
        )
    return [Photo.of(pixels, str(path)) for pixels in photos]


def _ends_in(array: Array, shape: tuple[int, ...]) -> bool:
    return array.shape[array.ndim - len(shape) :] == shape
