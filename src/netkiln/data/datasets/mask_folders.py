"""Image and mask folders: images/ with masks/, CamVid's train/ with trainannot/, or a.jpg with a_mask.png."""

import re
from pathlib import Path

from netkiln.data.datasets.base import Dataset
from netkiln.data.datasets.mask_sets import infer_meaning, mask_dataset
from netkiln.data.datasets.pairing import pair
from netkiln.data.datasets.splits import apply_lists, split_of
from netkiln.data.images import opened
from netkiln.data.listing import IMAGE_SUFFIXES
from netkiln.data.paths import walk
from netkiln.errors import DataError

_MASK_FOLDER = re.compile(
    r"mask|annot|label|ground.?truth|trimap|(?<![a-z])(lbls?|gts?|ann|segs?|segmentations?)(?![a-z])"
)
_MASK_ENDING = re.compile(r"[_.-](mask|label|labels|gt|seg|segmentation|L)$", re.IGNORECASE)
_IMAGE_ENDING = re.compile(r"[_.-](image|img|sat|rgb)$", re.IGNORECASE)
_IMAGE_FOLDERS = ("images", "image", "img", "imgs")


def read(path: Path) -> Dataset | None:
    if not path.is_dir():
        return None
    files = list(walk(path, IMAGE_SUFFIXES))
    masks = [file for file in files if _in_mask_folder(file, path)]
    masks = masks or [file for file in files if _MASK_ENDING.search(file.stem)]
    if not masks:
        return None
    taken = set(masks)
    pairing = pair(path, (file for file in files if file not in taken), masks, _stem)
    # With few pairs, or photos for masks, this is a classifier's folder that happens to be named "mask".
    if not pairing.pairs or 2 * len(pairing.pairs) < min(len(masks), len(files) - len(masks)):
        return None
    if all(_is_photo(mask) for _, mask in pairing.pairs[:3]):
        return None
    pairs = [(image, mask, split_of(image, path)) for image, mask in pairing.pairs]
    dataset = mask_dataset(path, "image and mask folders", pairs, pairing.findings("mask"), infer_meaning(path, pairs))
    return apply_lists(dataset, path)


def _in_mask_folder(file: Path, root: Path) -> bool:
    """The nearest folder that speaks of images or of masks decides."""
    for name in map(str.lower, reversed(file.relative_to(root).parts[:-1])):
        if name in _IMAGE_FOLDERS or _MASK_FOLDER.search(name):
            return name not in _IMAGE_FOLDERS
    return False


def _is_photo(file: Path) -> bool:
    """A photo has many colours, and none of them covers much of it."""
    try:
        with opened(file) as image:
            counts = [count for count, _ in image.convert("RGB").getcolors(image.width * image.height) or ()]
    except DataError:
        return False
    return len(counts) > 100 and max(counts) < sum(counts) / 10


def _stem(file: Path) -> str:
    stem = _IMAGE_ENDING.sub("", _MASK_ENDING.sub("", file.stem))
    # a.jpg.png is the mask of a.jpg.
    return Path(stem).stem if Path(stem).suffix.lower() in IMAGE_SUFFIXES else stem
