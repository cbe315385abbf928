"""From a photo to a network's input."""

import cv2
import numpy as np

from netkiln.data.levels import pixels_for
from netkiln.data.photo import Photo
from netkiln.model import Preprocessing
from netkiln.model.graph import Array
from netkiln.tasks.placement import Axis, Placement, place

# Bands of rows this small stay in the cache, which makes interpolation several times faster.
_BAND_VALUES = 1 << 15


def preprocess(photo: Photo | Array, preprocessing: Preprocessing, size: tuple[int, int]) -> tuple[Array, Placement]:
    """The float32 1xCxHxW tensor for a photo, and where the photo lies in it. `size` is (width, height)."""
    return to_input(pixels_for(photo, preprocessing), preprocessing, size)


def to_input(rgb: Array, preprocessing: Preprocessing, size: tuple[int, int]) -> tuple[Array, Placement]:
    """`preprocess` for what `pixels_for` gave."""
    placement = place((rgb.shape[1], rgb.shape[0]), preprocessing, size)
    x, y = placement.x, placement.y
    taken = rgb[y.start : y.start + y.length, x.start : x.start + x.length]
    if preprocessing.channels == "gray":
        taken = cv2.cvtColor(taken, cv2.COLOR_RGB2GRAY)

    tensor = np.empty((1, preprocessing.channel_count, y.size, x.size), np.float32)
    if preprocessing.resize == "letterbox":
        tensor.fill(preprocessing.pad_value)
    planes = tensor[0, :: -1 if preprocessing.channels == "bgr" else 1, y.filled, x.filled]
    _resize(taken, x, y, preprocessing.interpolation, planes)
    if any(preprocessing.mean):
        tensor -= np.array(preprocessing.mean, np.float32).reshape(-1, 1, 1)
    tensor /= np.array(preprocessing.std, np.float32).reshape(-1, 1, 1)
    return tensor, placement


def _resize(image: Array, x: Axis, y: Axis, interpolation: str, planes: Array) -> None:
    """Fills `planes`, the part of the input that shows the photo."""
    if interpolation == "darknet":
        interpolate(image, _corner_aligned(x), _corner_aligned(y), planes)
        return
    if interpolation == "linear":
        resized = cv2.resize(image, (x.scaled, y.scaled), interpolation=cv2.INTER_LINEAR)
    else:
        # OpenCV averages areas exactly only while neither axis grows.
        resized = cv2.resize(image, (min(x.scaled, x.length), min(y.scaled, y.length)), interpolation=cv2.INTER_AREA)
    height, width = resized.shape[:2]
    if (width, height) == (x.scaled, y.scaled):
        for plane, channel in zip(planes, cv2.split(resized), strict=True):
            plane[:] = channel
    else:
        interpolate(resized, _covering(width, x.scaled), _covering(height, y.scaled), planes)
        if image.dtype == np.uint8:
            np.rint(planes, out=planes)


def _covering(length: int, grown: int) -> Array:
    """Positions at which a bilinear sample is the mean of the one or two pixels under each of `grown` narrower ones."""
    first, inside = np.divmod(np.arange(grown) * length, grown)
    return np.asarray(first + np.maximum(inside + length - grown, 0) / length)


def _corner_aligned(axis: Axis) -> Array:
    visible = np.arange(axis.filled.start, axis.filled.stop) - axis.offset
    return np.asarray(visible * ((axis.length - 1) / max(axis.scaled - 1, 1)))


def interpolate(image: Array, columns: Array, rows: Array, planes: Array | None = None) -> Array:
    """Bilinear float32 samples, at positions that lie within the image, as planes: channels x rows x columns."""
    height, width = image.shape[:2]
    lines = np.ascontiguousarray(image).reshape(height, -1)
    channels = lines.shape[1] // width
    above, below, down = neighbours(rows, height)
    left, right, across = neighbours(columns, width)
    # One pass along a line takes each channel's samples in turn.
    left, right = ((side * channels + np.arange(channels)[:, None]).ravel() for side in (left, right))
    across = np.tile(across, channels)
    planes = np.empty((channels, len(rows), len(columns)), np.float32) if planes is None else planes
    step = max(1, _BAND_VALUES // max(lines.shape[1], len(across)))
    for start in range(0, len(rows), step):
        band = slice(start, start + step)
        mixed = _mix(lines[above[band]], lines[below[band]], down[band, None])
        # "wrap" only spares numpy its check of each index.
        mixed = _mix(mixed.take(left, axis=1, mode="wrap"), mixed.take(right, axis=1, mode="wrap"), across)
        planes[:, band] = mixed.reshape(len(mixed), channels, len(columns)).swapaxes(0, 1)
    return planes


def neighbours(positions: Array, length: int) -> tuple[Array, Array, Array]:
    """The pixels on either side of each position, and the second one's share."""
    before = positions.astype(np.intp)
    return before, np.minimum(before + 1, length - 1), (positions - before).astype(np.float32)


def _mix(first: Array, second: Array, share: Array) -> Array:
    """May overwrite `second`."""
    first, mixed = first.astype(np.float32, copy=False), second.astype(np.float32, copy=False)
    mixed -= first
    mixed *= share
    mixed += first
    return mixed
