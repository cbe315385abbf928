"""Arrays as a Model's inputs, given in Python or in .npy and .npz files."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from netkiln.data.arrays import read_arrays
from netkiln.data.photo import Photo, is_photo
from netkiln.errors import DataError, UsageError
from netkiln.model import Model
from netkiln.model.graph import Array, dtype_of, shape_of

# One array for each input of a Model.
Tensors = list[Array]


def split_batch(item: Array | Sequence[Array], model: Model) -> list[Tensors]:
    """The samples in one array for each input; an array holds one sample, with or without a batch axis, or many."""
    arrays, values = [item] if isinstance(item, np.ndarray) else list(item), model.graph.inputs
    if len(arrays) != len(values):
        raise UsageError(f"{model.name} takes {len(values)} input(s), and a sample has {len(arrays)}")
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
