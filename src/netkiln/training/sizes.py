"""The input size at which a zoo network is trained, where the user names none."""

import math

from netkiln.model import Model
from netkiln.passes.size import FIXED_SIZE
from netkiln.tasks import task_type

# Every zoo network runs at multiples of this.
_STRIDE = 32
_MOST_SEGMENTED_PIXELS = 512 * 512
# Below this, a classifier's last layers would see a single position.
_SMALLEST_SIDE = 64


def size_for(model: Model, photo: tuple[int, int]) -> tuple[int, int]:
    """A segmenter takes the photos' own shape, within a limit. A classifier only shrinks, for photos that are small."""
    assert model.size is not None
    if FIXED_SIZE in model.graph.metadata_props:
        return model.size
    if task_type(model).per_pixel:
        scale = min(1, math.sqrt(_MOST_SEGMENTED_PIXELS / math.prod(photo)))
        return _rounded(scale * photo[0]), _rounded(scale * photo[1])
    side = _rounded(min(photo))
    return min(model.size[0], side), min(model.size[1], side)


def _rounded(length: float) -> int:
    return max(_SMALLEST_SIDE, _STRIDE * round(length / _STRIDE))
