"""A data set's boxes as a network sees them, and those that no detector can learn at its size."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from netkiln.data.datasets import Dataset, require_labels
from netkiln.data.datasets.splits import spread
from netkiln.data.images import image_size
from netkiln.errors import DataError
from netkiln.keywords import Keyword
from netkiln.model import Preprocessing
from netkiln.model.graph import Array
from netkiln.passes.size import Size, size_text

_MOST_IMAGES = 5000
# The shortest side, in input pixels, of a box that can be learnt.
_FEW_PIXELS = 4
_TOLERATED_SHARE = 0.01
_SIZE_STEP, _LARGEST_GROWTH = 32, 16


@dataclass(frozen=True)
class TrueBoxes:
    """A data set's boxes, as fractions of the network's input."""

    images: Array
    centres: Array
    sizes: Array

    def __len__(self) -> int:
        return len(self.images)

    @property
    def tolerated(self) -> float:
        """How many may be too small, or lost, without a warning."""
        return _TOLERATED_SHARE * len(self)

    def share(self, count: int) -> str:
        return f"{count:,} of {len(self):,} boxes ({count / len(self):.0%})"


def boxes_in(dataset: Dataset, size: Size, preprocessing: Preprocessing | None = None) -> TrueBoxes:
    """From up to 5,000 images, evenly spaced. Files that cannot be read are left to the audit."""
    require_labels(dataset, "detect")
    rows: list[list[float]] = []
    for number, sample in enumerate(spread(dataset.samples, _MOST_IMAGES)):
        with suppress(DataError):
            photo = image_size(sample.path)
            # What the input shows, in the photo's pixels.
            view = np.array(photo, float)
            if preprocessing and preprocessing.resize != "stretch":
                view = np.array(size) * (max if preprocessing.resize == "letterbox" else min)(view / size)
            for box in sample.read_truth(photo).boxes:
                if not box.crowd:
                    low, high = np.reshape(box.xyxy, (2, 2))
                    rows.append([number, *((low + high - photo) / 2 / view + 0.5), *((high - low) / view)])
    table = np.array(rows).reshape(-1, 5)
    return TrueBoxes(table[:, 0].astype(int), table[:, 1:3], table[:, 3:])


def tiny_box_warnings(boxes: TrueBoxes, size: Size) -> Iterator[str]:
    def tiny(at: Size) -> int:
        return int(((boxes.sizes * at).min(axis=1) < _FEW_PIXELS - 1e-6).sum())

    return size_warnings(boxes, size, tiny, f"shrink to under {_FEW_PIXELS} pixels")


def size_warnings(boxes: TrueBoxes, size: Size, count_at: Callable[[Size], int], fate: str) -> Iterator[str]:
    """A warning with its cure, if too many boxes meet a fate that a larger input may spare them."""
    if (count := count_at(size)) > boxes.tolerated:
        yield f"at {size_text(size)}, {boxes.share(count)} {fate}. {_cure(count_at, size, boxes.tolerated)}"


def _cure(count_at: Callable[[Size], int], size: Size, limit: float) -> str:
    """The smallest size of the same shape at which few enough boxes are affected."""
    longest = max(size)
    for side in range(longest // _SIZE_STEP + 1, _LARGEST_GROWTH * longest // _SIZE_STEP + 1):
        width, height = (-(-length * side // longest) * _SIZE_STEP for length in size)
        if (count := count_at((width, height))) <= limit:
            return f"{Keyword('size', (width, height))} would keep {f'all but {count:,}' if count else 'them all'}."
    return "No larger size would keep them; check their labels."
