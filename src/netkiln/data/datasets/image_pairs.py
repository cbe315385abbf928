"""Pairs of an input and the image or depth that belongs to it: LR/ with HR/, noisy/ with clean/, rgb/ with depth/."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from netkiln.data.arrays import read_arrays
from netkiln.data.datasets.base import NO_CLASSES, Dataset, Finding, Sample, Size, Truth, faulty, unreadable
from netkiln.data.datasets.pairing import pair
from netkiln.data.datasets.splits import apply_lists, split_of
from netkiln.data.images import read_photo
from netkiln.data.listing import IMAGE_SUFFIXES
from netkiln.data.paths import subfolders, walk
from netkiln.data.split_names import is_split
from netkiln.errors import DataError
from netkiln.model.graph import Array
from netkiln.task_names import TaskName

# Words in the name of a folder or, failing that, of a file.
_INPUT = re.compile(r"lr|lrbicx\d|lq|low|lowres|noisy|noise|inputs?|blur|blurr(ed|y)|hazy|rainy?|degraded|source")
_PHOTO = re.compile(r"rgb|images?|imgs?|colou?rs?|photos?")
_TRUE = re.compile(r"gt|groundtruth|truth|targets?")
_IMAGE = re.compile(rf"{_TRUE.pattern}|hr|hq|high|highres|gtmod\d+|clean|clear|sharp|alphas?|mattes?")
_DEPTH = re.compile(r"depths?|depthmaps?")
_SCALE = re.compile(r"(?<![a-wyz])x([1-9])$|^x([1-9])(?!\d)", re.IGNORECASE)
_LEVELS_UP = 2
_SUFFIXES = IMAGE_SUFFIXES | {".npy"}

_FilesIn = Callable[[Path], list[Path]]


def candidates_in(folder: Path) -> list[Path]:
    """All that may be one side of a pair."""
    return list(walk(folder, _SUFFIXES))


def read_images(path: Path, files_in: _FilesIn) -> Dataset | None:
    return _read(path, files_in, "image", "pairs of images", _IMAGE, _true_image)


def read_depths(path: Path, files_in: _FilesIn) -> Dataset | None:
    """In a folder such as gt/, only floats or 16 bits in one channel are depth."""
    read = partial(_read, path, files_in, "depth", "photos with depth maps", read_truth=_true_depth)
    return read(_DEPTH) or read(_TRUE, is_target=_holds_depth)


def _read(
    path: Path,
    files_in: _FilesIn,
    task: TaskName,
    layout: str,
    words: re.Pattern[str],
    read_truth: Callable[[Path, Size], Truth],
    is_target: Callable[[Path], bool] = bool,
) -> Dataset | None:
    for root, inputs, targets in _sides(path, files_in, words):
        stem = _matching_stem(inputs, targets, words)
        if stem and is_target(targets[0]):
            _require_one_kind(root, inputs)
            pairing = pair(root, inputs, targets, stem)
            samples = (Sample(given, split_of(given, root), partial(read_truth, true)) for given, true in pairing.pairs)
            dataset = Dataset(path, layout, task, NO_CLASSES, tuple(samples), pairing.findings("partner"))
            return apply_lists(dataset, path) if root == path else dataset
    return None


def _matching_stem(inputs: list[Path], targets: list[Path], words: re.Pattern[str]) -> Callable[[Path], str] | None:
    """The plainest part of their names that many on both sides share. With few, these are a classifier's files."""
    for stem in (_unscaled, partial(_bare, words)) if inputs and targets else ():
        given, true = ({stem(file).casefold() for file in side} for side in (inputs, targets))
        if len(given & true) >= max(min(len(given), len(true)) / 2, len(given) / 4):
            return stem
    return None


def _sides(path: Path, files_in: _FilesIn, words: re.Pattern[str]) -> Iterator[tuple[Path, list[Path], list[Path]]]:
    """Each way to divide files into inputs and targets, with the folder that holds both."""
    if not path.is_dir():
        return
    files = files_in(path)
    sides = {folder: _side(folder.relative_to(path).parts, words) for folder in {file.parent for file in files}}
    for targeted in ([sides[file.parent] for file in files], [_side((file.stem,), words) or False for file in files]):
        inputs = [file for file, side in zip(files, targeted, strict=True) if side is False and file.suffix != ".npy"]
        yield path, inputs, [file for file, side in zip(files, targeted, strict=True) if side]
    # The path may be one of several folders of inputs, such as DIV2K_valid_LR_bicubic/X2.
    path, files = path.absolute(), [file.absolute() for file in files]
    for root in path.parents[:_LEVELS_UP]:
        if _is_half_of_a_set(path, root, files, words):
            beside = (folder for folder in subfolders(root).values() if _side((folder.name,), words))
            splits = {split_of(file, root) for file in files}
            found = (file for folder in beside for file in files_in(folder))
            yield root, files, [file for file in found if split_of(file, root) in splits]


def _is_half_of_a_set(path: Path, root: Path, files: list[Path], words: re.Pattern[str]) -> bool:
    """Whether `path` holds inputs whose targets may lie in `root`, which might otherwise hold unrelated projects."""
    names = path.relative_to(root).parts
    told = [name for name in names if _side((name,), words) is False]
    if _side(names, words) is not False or not (names[0] in told or _SCALE.search(names[0])):
        return False
    # Under a plain name such as photos/, subfolders are classes.
    inner = (name for folder in {file.parent for file in files} for name in folder.relative_to(path).parts)
    return any(map(_INPUT.fullmatch, _words(told[-1]))) or all(map(is_split, inner))


def _side(names: tuple[str, ...], words: re.Pattern[str]) -> bool | None:
    """True for targets and False for inputs, by the last name that tells. In HR/images, `images` does not."""
    found = [_words(name) for name in reversed(names)]
    for name in found:
        if any(map(words.fullmatch, name)) or any(map(_INPUT.fullmatch, name)):
            return any(map(words.fullmatch, name))
    return False if any(_PHOTO.fullmatch(word) for name in found for word in name) else None


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def _unscaled(file: Path) -> str:
    """DIV2K's 0801x2.png belongs to 0801.png."""
    return re.sub(r"[_ -]?[xX][1-9]$", "", file.stem) or file.stem


def _bare(words: re.Pattern[str], file: Path) -> str:
    """Without the words that tell the sides apart, as in rgb_00045.jpg and sync_depth_00045.png."""
    sides = words, _INPUT, _PHOTO, _TRUE, re.compile("sync")
    return "_".join(word for word in _words(_unscaled(file)) if not any(side.fullmatch(word) for side in sides))


def _require_one_kind(root: Path, inputs: list[Path]) -> None:
    """A score over several scales, or several ways of spoiling the same images, would mean nothing."""
    kinds: dict[str, dict[tuple[object, ...], Path]] = defaultdict(dict)
    for file in inputs:
        folders = file.parent.relative_to(root).parts
        scales = [match[0].lower() for name in (*folders, file.stem) if (match := _SCALE.search(name))]
        named = [name for name in folders if any(map(_INPUT.fullmatch, _words(name)))]
        kinds[split_of(file, root)].setdefault((*scales[-1:], *named), file)
    for first, *others in (found.values() for found in kinds.values()):
        if others:
            raise DataError(
                f"{root} has several kinds of input, such as {first} and {others[0]}",
                f"Give the folder of one kind, such as {first.parent}."
                if first.parent != others[0].parent
                else "Put each kind in a folder of its own, and give that.",
            )


def _true_image(path: Path, size: Size) -> Truth:
    """It may have a few rows or columns beyond a whole multiple, which were cut before it was made smaller."""
    try:
        photo = read_photo(path)
    except DataError as error:
        return faulty(unreadable(path, error), size)
    if photo.evident_white() is None:
        return faulty(Finding(path, "units", "has more than 8 bits, and does not say which value is white"), size)
    scale = photo.size[0] // size[0]
    if not scale or tuple(side // scale for side in photo.size) != size:
        return faulty(_wrong_size(path, photo.size, "no whole multiple of", size), size)
    return Truth(image=photo.viewable(), scale=scale)


def _true_depth(path: Path, size: Size) -> Truth:
    try:
        depth = _read_depth(path)
    except DataError as error:
        return faulty(unreadable(path, error), size)
    if depth.shape[::-1] != size:
        return faulty(_wrong_size(path, depth.shape[::-1], "not", size), size)
    if not (depth > 0).any():
        return Truth(depth=depth, findings=(Finding(path, "missing", "has no depth above 0"),))
    return Truth(depth=depth)


def _read_depth(path: Path) -> Array:
    (stored,) = read_arrays(path).values() if path.suffix.lower() == ".npy" else [read_photo(path).pixels]
    if stored.dtype.itemsize == 1 or stored.dtype.kind not in "uif":
        raise DataError(f"{path} holds {stored.dtype}, and depth takes 16 bits or floats: it may be a picture of depth")
    while stored.ndim > 2 and 1 in (stored.shape[0], stored.shape[-1]):
        stored = stored[..., 0] if stored.shape[-1] == 1 else stored[0]
    if stored.ndim != 2:
        raise DataError(f"{path} has shape {stored.shape}, and a depth map has one value for each pixel")
    return stored.astype(stored.dtype.newbyteorder("="))


def _holds_depth(path: Path) -> bool:
    try:
        _read_depth(path)
    except DataError:
        return False
    return True


def _wrong_size(path: Path, found: tuple[int, ...], relation: str, size: Size) -> Finding:
    return Finding(path, "size", f"is {found[0]}x{found[1]}, which is {relation} its input's {size[0]}x{size[1]}")
