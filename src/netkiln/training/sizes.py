"""The size that a zoo network takes for some data, and the windows of its input that it is trained on."""

import math
import warnings

import numpy as np

from netkiln.auditing.boxes import boxes_in
from netkiln.errors import NetkilnError, NetkilnWarning
from netkiln.model import Model
from netkiln.passes.size import FIXED_SIZE, set_size
from netkiln.tasks import task_type
from netkiln.tasks.conventions import image_size_of, preprocessing_of
from netkiln.tasks.placement import place
from netkiln.training.data import TrainingData
from netkiln.training.objective import Size

# Every zoo network runs at multiples of this.
_STRIDE = 32
_MOST_SEGMENTED_PIXELS = 512 * 512
# A detector takes the first of these areas at which at most this share of the boxes is narrower than its finest stride.
_DETECTED_PIXELS, _NARROW_SHARE, _FINEST_STRIDE = (416 * 320, 512 * 384, 640 * 480), 0.1, 8
# Below this, a classifier's last layers would see a single position.
_SMALLEST_SIDE = 64


def size_for(model: Model, data: TrainingData) -> Size:
    """Segmenters and detectors take the photos' own shape, within a limit. A classifier only ever shrinks."""
    own, photo = image_size_of(model), data.audit.median_size
    if FIXED_SIZE in model.graph.metadata_props:
        return own
    if task_type(model).per_pixel:
        return _within(photo, _MOST_SEGMENTED_PIXELS)
    if model.card.decoding:
        *smaller, largest = sizes = [_within(photo, pixels) for pixels in _DETECTED_PIXELS]
        boxes = boxes_in(data.train if data.labelled else data.validation, sizes[0], model.card.preprocessing)
        narrow = (np.count_nonzero((boxes.sizes * size).min(axis=1) < _FINEST_STRIDE) for size in smaller)
        return next((size for size, n in zip(smaller, narrow, strict=True) if n <= _NARROW_SHARE * len(boxes)), largest)
    side = _rounded(min(photo))
    return min(own[0], side), min(own[1], side)


def window_of_side(model: Model, side: int) -> Size | None:
    """A window of about side x side, if the network is much larger and runs at that size."""
    size = image_size_of(model)
    crop = min(size[0], side), min(size[1], side)
    return crop if math.prod(size) >= 1.5 * side * side and runs_at(model, crop) else None


def window_without_margins(model: Model, data: TrainingData) -> Size | None:
    """The window that every photo fills, where a letterbox would leave much of the input empty."""
    if data.audit.distinct_sizes > 1:
        return None
    size = image_size_of(model)
    placement = place(data.audit.median_size, preprocessing_of(model), size)
    margins = size[0] - placement.x.scaled, size[1] - placement.y.scaled
    width, height = (side - max(margin, 0) // _STRIDE * _STRIDE for side, margin in zip(size, margins, strict=True))
    return (width, height) if (width, height) != size and runs_at(model, (width, height)) else None


def runs_at(model: Model, size: Size) -> bool:
    try:
        with warnings.catch_warnings():
            # It warns of layers that keep their size, with which a window would be learned at the wrong scale.
            warnings.simplefilter("error", NetkilnWarning)
            set_size(model, size)
    except (NetkilnError, NetkilnWarning):
        return False
    return True


def _within(photo: Size, pixels: int) -> Size:
    scale = min(1, math.sqrt(pixels / math.prod(photo)))
    return _rounded(scale * photo[0]), _rounded(scale * photo[1])


def _rounded(length: float) -> int:
    return max(_SMALLEST_SIDE, _STRIDE * round(length / _STRIDE))
