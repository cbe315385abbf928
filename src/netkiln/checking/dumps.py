"""Per-layer .npy files: a folder for each sample, and in it a file for each input and each tensor."""

import io
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from netkiln.checking.sides import Side, StoredTensor, side_of
from netkiln.engines.base import Engine
from netkiln.errors import DataError
from netkiln.files import Files, safe_stem
from netkiln.folders import earlier_files, require_writable, write_folder
from netkiln.jobs import Job
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.model.graph import Array, dtype_of, name_of, shape_of, unique_name
from netkiln.tasks.samples import Sample
from netkiln.text import counted

# In bytes.
_LONGEST_STEM = 120
# An input further than this from the photo's was not merely resized another way.
_SAME_INPUT = 0.02


def file_stems(side: Side) -> dict[str, str]:
    """The file name, without .npy, of each input and tensor. No two differ in case or punctuation alone."""
    stems: dict[str, str] = {}
    taken: set[str] = set()
    for name in dict.fromkeys([*side.model.input_shapes, *(stored.tensor for stored in side.stored.values())]):
        stem = _plain(name)
        key = unique_name(_key(stem), taken)
        taken.add(key)
        stems[name] = stem + key.removeprefix(_key(stem))
    return stems


class DumpWriter:
    def __init__(self, folder: Path, side: Side, job: Job, *, force: bool) -> None:
        require_writable(folder, (), force=True)
        for sample in folder.glob("*/"):
            if sample.is_dir():
                require_writable(sample, earlier_files(sample), job, force=force)
        self._folder, self._side, self._job, self._force = folder, side, job, force
        self._stems, self._written = file_stems(side), set[Path]()

    def write(self, index: int, sample: Sample, engines: Sequence[Engine]) -> None:
        """Each tensor comes from the first of the `engines` that stores it."""
        tensors: dict[str, Array] = {}
        for engine in engines:
            tensors = self._side.true_tensors(sample.inputs, engine.trace(*sample.inputs)) | tensors
        tensors.update(zip(self._side.model.input_shapes, sample.inputs, strict=True))
        files: Files = {}
        while tensors:
            name, array = tensors.popitem()
            np.save(buffer := io.BytesIO(), array)
            files[f"{self._stems[name]}.npy"] = buffer.getvalue()
        folder = self._folder / f"{index:04d}-{_plain(Path(sample.name).stem)}"
        write_folder(folder, files, self._job, force=self._force)
        self._written.add(folder)

    def others(self) -> list[Path]:
        """Samples that were in the folder already."""
        return [folder for folder in _sample_folders(self._folder) if folder not in self._written]


class DumpReader:
    """A file may have the name of the tensor or of its layer, in any case and with any punctuation."""

    def __init__(self, folder: Path, side: Side) -> None:
        if not folder.is_dir():
            raise DataError(f"{folder} is not a folder", f"{Keyword('against_dump')} takes a folder of .npy files.")
        self.folder, self._side, self._stems = folder, side, file_stems(side)
        self._folders = _sample_folders(folder)
        if not self._folders:
            raise DataError(f"{folder} holds no .npy files", f"A check with {Keyword('dump', 'DIR')} shows the layout.")
        self._keys = {name: [_key(stem), f"{_key(stem)}_0"] for name, stem in self._stems.items()}
        tensor_keys = {keys[0] for keys in self._keys.values()}
        for stored in side.stored.values():
            layer = stored.layer and _key(_plain(name_of(stored.layer)))
            if layer and layer not in tensor_keys and stored.dtype != np.int64:
                self._keys[stored.tensor] += [layer, f"{layer}_0"]
        # A closing _0 stands for TensorFlow's :0, unless a tensor of that very name exists.
        for keys in self._keys.values():
            keys[1:] = [key for key in keys[1:] if key not in tensor_keys]
        self._listed: tuple[int, dict[str, Path]] = (-1, {})
        self.other_inputs: list[str] = []

    def __len__(self) -> int:
        return len(self._folders)

    def has_halves(self) -> bool:
        return any(_load(path, header_only=True).dtype == np.float16 for path in self._files(0).values())

    def unknown_files(self) -> list[str]:
        """Those of the first sample that stand for no tensor."""
        known = {key for keys in self._keys.values() for key in keys}
        return [path.name for key, path in self._files(0).items() if key not in known]

    def nothing_found(self, index: int) -> DataError:
        example = self._stems[next(iter(self._side.model.output_shapes))]
        return DataError(
            f"no file in {self._folders[index]} has the name of a layer of {self._side.model.name}",
            f"Name each file after its layer or tensor, as in {example}.npy.",
        )

    def samples(self, given: Sequence[Sample] | None) -> Iterator[Sample]:
        """The inputs in the dump. `given` supplies those that it lacks, and the photos."""
        if given is not None and len(given) != len(self):
            raise DataError(
                f"{self.folder} holds {counted(len(self), 'sample')}, for {counted(len(given), 'image')}",
                "Give the images that the dump was made from, or put each input into the dump.",
            )
        for index, folder in enumerate(self._folders):
            photo = None if given is None else given[index]
            inputs = [self._input(index, place, photo) for place in range(len(self._side.model.graph.inputs))]
            yield replace(photo, inputs=inputs) if photo else Sample(folder.name, inputs)

    def tensor(self, index: int, stored: StoredTensor, expected: Array) -> Array | None:
        """The true values. Where the file's layout or scale is in doubt, the reading nearest to `expected` wins."""
        if (path := self._path(index, stored.tensor)) is None:
            return None
        array = _load(path)
        if stored.grid and array.dtype.kind != "f":
            scalings = [
                stored.to_true(layout.astype(np.int32) + 128 * (array.dtype == np.int8))
                for layout in _layouts(path, array, stored.shape)
            ]
        elif stored.dtype.kind == "f" or stored.grid:
            with np.errstate(over="ignore"):
                scalings = [layout.astype(np.float32) for layout in _layouts(path, array, stored.shape)]
            scalings += [stored.to_true(layout) for layout in scalings if stored.scale != 1]
        else:
            scalings = [layout.astype(stored.dtype) for layout in _layouts(path, array, stored.shape)]
        return _nearest(scalings, expected.reshape(stored.shape))

    def _input(self, index: int, place: int, photo: Sample | None) -> Array:
        value = self._side.model.graph.inputs[place]
        if (path := self._path(index, name_of(value))) is None:
            if photo is None:
                raise DataError(
                    f"{self._folders[index]} lacks the input, {self._stems[name_of(value)]}.npy",
                    f"Save the preprocessed input under that name, or give the photos with {Keyword('samples')}.",
                )
            return photo.inputs[place]
        layouts = [layout.astype(dtype_of(value)) for layout in _layouts(path, _load(path), shape_of(value))]
        if photo is None:
            return min(layouts, key=_roughness) if len(layouts) > 1 else layouts[0]
        nearest, wanted = _nearest(layouts, photo.inputs[place]), photo.inputs[place]
        if np.abs(nearest - wanted).mean() > _SAME_INPUT * np.ptp(wanted):
            self.other_inputs.append(photo.name)
        return nearest

    def _path(self, index: int, name: str) -> Path | None:
        files = self._files(index)
        return next((files[key] for key in self._keys[name] if key in files), None)

    def _files(self, index: int) -> dict[str, Path]:
        if self._listed[0] != index:
            self._listed = index, {_key(path.stem): path for path in _arrays_in(self._folders[index])}
        return self._listed[1]


def _plain(name: str) -> str:
    """Without punctuation. Of a long name the end is kept, which is where the names of layers differ."""
    stem = re.sub(r"[^\w.-]+", "_", name).strip("._").encode()[-_LONGEST_STEM:].decode(errors="ignore")
    return safe_stem(stem.lstrip(".")) or "tensor"


def _key(stem: str) -> str:
    return re.sub(r"[\W_]+", "_", stem).strip("_").casefold()


def _arrays_in(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if path.suffix.lower() == ".npy" and path.name[0] != ".")
    except OSError as cause:
        raise DataError(f"{folder} cannot be read: {cause.strerror}") from cause


def _sample_folders(folder: Path) -> list[Path]:
    """The folder itself if it holds arrays, and else those of its folders that do, with numbers in their order."""
    if _arrays_in(folder):
        return [folder]
    inner = [path for path in folder.iterdir() if path.is_dir() and path.name[0] != "." and _arrays_in(path)]
    return sorted(inner, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name))


def _load(path: Path, *, header_only: bool = False) -> Array:
    try:
        array = np.load(path, mmap_mode="r" if header_only else None, allow_pickle=False)
    except (OSError, ValueError, EOFError) as cause:
        raise DataError(f"{path} is not a whole .npy file of numbers", "Write it with numpy.save.") from cause
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
        raise DataError(f"{path} is not one array of numbers", "Write it with numpy.save.")
    return array


def _layouts(path: Path, array: Array, shape: tuple[int, ...]) -> list[Array]:
    """The array as a tensor of `shape`, if it has its channels first, and if it has them last."""
    last = (shape[0], *shape[2:], shape[1]) if len(shape) > 2 else shape
    own = [length for length in array.shape if length > 1]
    is_flat = len(own) <= 1 and array.size == math.prod(shape)
    layouts = []
    if is_flat or own == [length for length in shape if length > 1]:
        layouts.append(array.reshape(shape))
    if len(shape) > 2 and (is_flat or own == [length for length in last if length > 1]):
        layouts.append(np.ascontiguousarray(np.moveaxis(array.reshape(last), -1, 1)))
    if not layouts:
        raise DataError(
            f"{path} has shape {array.shape}, and the tensor has {shape}",
            f"The dump is of another network, or of another size ({Keyword('size')}).",
        )
    return layouts


def _nearest(readings: Sequence[Array], expected: Array) -> Array:
    def distance(reading: Array) -> float:
        with np.errstate(all="ignore"):
            gaps = np.abs(reading.astype(np.float64) - expected)
        return float(gaps.sum(where=np.isfinite(gaps)))

    return min(readings, key=distance) if len(readings) > 1 else readings[0]


def _roughness(image: Array) -> float:
    """Read in the wrong layout, a photo is no longer smooth."""
    return sum(float(np.abs(np.diff(image.astype(np.float32), axis=axis)).sum()) for axis in range(2, image.ndim))


def dump_names(model: Model) -> dict[str, str]:
    """As `file_stems`, by the names that engines yield."""
    side = side_of(model)
    stems = file_stems(side)
    stored = {
        name: stems[entry.tensor] for name, entry in side.stored.items() if entry.tensor not in model.input_shapes
    }
    return {name: stems[name] for name in model.input_shapes} | stored
