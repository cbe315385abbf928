"""The reference's model of kernels/half.h, whose sums are rounded to FP16 after every product.

To round as often here would take seconds for an image. But each rounding adds an error in proportion to the partial
sum, so their total follows from the sum of the squares of all the partial sums. The model finds that from the true
partial sums, in the kernels' order, and rounds the result once, just that coarsely. No partial sum is larger than the
root of those squares, which makes it a bound for overflow too.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Set

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

from netkiln.engines.reference import ReferenceEngine
from netkiln.model import Model
from netkiln.model.graph import Array, attribute, constant_of, shape_of
from netkiln.model.half_sums import WINOGRAD_PAIRS, HalfSums, half_sums_in, longest_sum
from netkiln.model.windows import Window, convolve_transposed, padded, taps, window_of
from netkiln.ops import CONVOLUTIONS, PRODUCTS
from netkiln.ops.weights import to_rows

# True partial sums are taken this many steps apart. In between, they are taken to wander at random.
_STRIDE = 16
# Below the first, rounding no longer shrinks with the value. Float32 has this many times the steps of FP16.
_SMALLEST_NORMAL, _FINER = 2.0**-14, 2.0**13
# Winograd gains nothing on fewer input channels, at each stride.
_FEW_CHANNELS: dict[tuple[int, ...], int] = {(1, 1): 8, (2, 2): 64}
# At stride 2, for each point: the inputs' differences that lead to it, and whether its weight is a sum.
_ENDS, _MIDDLE = np.array([1, 0, 0, 0, 1], np.float32), np.array([0, 0, 1, 0, 0], np.float32)
_STRIDED_ROUNDINGS = (np.add.outer(_ENDS, _ENDS) + np.maximum.outer(_MIDDLE, _MIDDLE)).reshape(-1, 1, 1)

# Sums, and for each the total of the squares of all that was rounded on the way to it.
_Sums = tuple[Array, Array]


def most_allowed(node: ir.Node) -> HalfSums:
    """What the model covers, and so the most that a layer can be shown to bear."""
    weights = constant_of(node.inputs[1]) if node.op_type in PRODUCTS else None
    if weights is None or weights.dtype != np.float16 or not weights.size or attribute(node, "alpha", 1) != 1:
        return HalfSums.NONE
    if node.op_type not in CONVOLUTIONS:
        return HalfSums.DIRECT if weights.ndim == 2 else HalfSums.NONE
    window = window_of(node)
    is_plain = node.op_type == "Conv" and {*window.dilations, attribute(node, "group", 1)} == {1}
    kernels = [(3, 3), (1, 3), (3, 1)] if window.strides == (1, 1) else [(3, 3)]
    is_deep = weights.shape[1] >= _FEW_CHANNELS.get(window.strides, math.inf)
    transforms = is_plain and is_deep and window.kernel in kernels
    return HalfSums.WINOGRAD if transforms else HalfSums.DIRECT


class HalfSumsEngine(ReferenceEngine):
    """`allowed` starts as the Model records it. `reach` bounds the values that each such layer has held so far."""

    def __init__(self, model: Model, threads: int = 1, *, rounded: Set[str] | None = None) -> None:
        super().__init__(model, threads, rounded=rounded)
        self.allowed: Mapping[ir.Node, HalfSums] = half_sums_in(model.graph)
        self.reach: dict[ir.Node, float] = {}
        self._transformed: dict[ir.Node, Array] = {}

    def _compute(self, node: ir.Node, arrays: list[Array | None]) -> list[Array]:
        exact = super()._compute(node, arrays)
        allowed = self.allowed.get(node) and min(self.allowed[node], most_allowed(node))
        if not allowed or not exact[0].size:
            return exact
        x, weights, *_ = (array for array in arrays if array is not None)
        with np.errstate(over="ignore", invalid="ignore"):
            if allowed == HalfSums.WINOGRAD:
                if node not in self._transformed:
                    self._transformed[node] = _transform_weights(weights, window_of(node))
                squares, inner = _winograd_squares(node, x, self._transformed[node])
            else:
                squares, inner = _direct_squares(node, x, weights, allowed).reshape(exact[0].shape), 0.0
            size = np.sqrt(squares)
            reach = float(np.maximum(size.max(), inner))
            self.reach[node] = max(self.reach.get(node, 0.0), reach if math.isfinite(reach) else math.inf)
            # A float32 this large has steps as long as those of a half of that size.
            coarse = size * np.float32(_FINER)
            return [(exact[0] + coarse) - coarse]


def _sum_up(runs: Iterable[tuple[Array, Array]], part: int) -> _Sums:
    """Each run is weights as [group][filter][step], and values as [image][group][step][position]."""
    total = running = squares = np.zeros((), np.float32)
    taken = steps = 0
    for weights, values in runs:
        for first in range(0, weights.shape[-1], _STRIDE):
            w, x = weights[..., first : first + _STRIDE], values[..., first : first + _STRIDE, :]
            count = w.shape[-1]
            if taken + count > part:
                total, running, taken = total + running, np.zeros((), np.float32), 0
                squares = squares + np.square(total)
            running = running + (w * x if count == 1 else w @ x)
            # From zero, the partial sums on the way are smaller than the last.
            squares = squares + np.square(running) * np.float32(count if taken else (count + 1) / 2)
            taken, steps = taken + count, steps + count
        if (count := min(weights.shape[-1], _STRIDE)) > 1:
            squares += np.square(weights) @ np.square(values) * np.float32((count - 1) / 6)
    total = total + running
    return total, squares + np.square(total) * (steps > part) + np.float32(steps * _SMALLEST_NORMAL**2)


def _equal_part(steps: int, longest: int) -> int:
    """The kernels make their parts about equal."""
    return _STRIDE * math.ceil(steps / math.ceil(steps / longest) / _STRIDE)


def _direct_squares(node: ir.Node, x: Array, weights: Array, allowed: HalfSums) -> Array:
    rows = to_rows(node, weights)
    steps = rows.shape[1]
    part = _equal_part(steps, longest_sum(allowed, steps))
    if node.op_type not in CONVOLUTIONS:
        columns = x if attribute(node, "transA") else x.reshape(-1, x.shape[-1]).T
        return np.asarray(_sum_up([(rows[None], columns[None, None])], part)[1][0, 0].T)
    window, groups, (batch, filters, *size) = window_of(node), attribute(node, "group", 1), shape_of(node.outputs[0])
    depth, places = x.shape[1] // groups, math.prod(window.kernel)
    by_tap = np.moveaxis(rows.reshape(groups, -1, depth, places), 3, 0)
    if node.op_type == "Conv":
        runs = _runs(by_tap, padded(x, window, (*size,)), window, (*size,))
        return _sum_up(runs, steps if depth == 1 < groups else part)[1]
    # Each tap is a sum of its own here, and lands on its own outputs.
    by_filter = np.moveaxis(by_tap, 0, 2).reshape(groups, -1, depth)
    squares = _sum_up([(by_filter, x.reshape(batch, groups, depth, -1))], part)[1].reshape(batch, -1, *x.shape[2:])
    overlap = math.prod(-(-k // s) for k, s in zip(window.kernel, window.strides, strict=True))
    own_place = np.tile(np.eye(places, dtype=np.float32).ravel() * overlap, (filters, 1))
    return convolve_transposed(squares, own_place, filters, window, (*size,))


def _runs(by_tap: Array, images: Array, window: Window, size: tuple[int, ...]) -> Iterator[tuple[Array, Array]]:
    """One for each tap; or where they have few channels, one for each row of the window."""
    _, groups, _, depth = by_tap.shape
    views = list(taps(images.reshape(len(images), groups, depth, *images.shape[2:]), window, size))
    together = window.kernel[-1] if 1 < depth < _STRIDE else 1
    for first in range(0, len(views), together):
        values = np.concatenate(views[first : first + together], axis=2)
        yield np.concatenate(by_tap[first : first + together], axis=2), values.reshape(*values.shape[:3], -1)


def _winograd_matrices(length: int, stride: int) -> tuple[Array, Array, Array]:
    """For inputs, weights and outputs along an axis of 3 taps or 1, with the most points that halves are allowed."""
    if length == 1:
        return np.ones((1, 1)), np.ones((1, 1)), np.ones((1, 1))
    if stride == 2:
        differences = np.eye(5) - np.outer(_ENDS, _MIDDLE)
        sums = np.array([[1, 0, 0], [0, 1, 0], [1, 0, 1], [0, 1, 0], [0, 0, 1]])
        return differences, sums, np.array([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1]])
    points = np.array([0, *(sign * point for point in WINOGRAD_PAIRS[6] for sign in (1, -1))])
    others = [np.poly(np.delete(points, index)) for index in range(len(points))]
    of_inputs = np.array([*(np.append(other[::-1], 0) for other in others), np.poly(points)[::-1]])
    of_weights = [point ** np.arange(3) / np.polyval(other, point) for point, other in zip(points, others, strict=True)]
    of_outputs = np.column_stack([points ** np.arange(4)[:, None], np.eye(4)[-1]])
    return of_inputs, np.array([*of_weights, np.eye(3)[-1]]), of_outputs


def _in_both_axes(window: Window) -> list[Array]:
    pairs = zip(*map(_winograd_matrices, window.kernel, window.strides), strict=True)
    return [np.kron(down, across).astype(np.float32) for down, across in pairs]


def _transform_weights(weights: Array, window: Window) -> Array:
    """As [point][filter][channel]."""
    by_tap = weights.reshape(-1, math.prod(weights.shape[2:])).T
    return np.asarray(_in_both_axes(window)[1] @ by_tap).reshape(-1, *weights.shape[:2])


def _winograd_squares(node: ir.Node, x: Array, weights: Array) -> tuple[Array, float]:
    """And a bound on the transformed inputs and weights, and on the sums at each point."""
    window, (batch, filters, height, width) = window_of(node), shape_of(node.outputs[0])
    of_inputs, _, of_outputs = _in_both_axes(window)
    stride = window.strides[0]
    tall, wide = (1 if length == 1 else 4 // stride for length in window.kernel)
    down, across = -(-height // tall), -(-width // wide)
    patch = (tall - 1) * stride + window.kernel[0], (wide - 1) * stride + window.kernel[1]
    images = padded(x, window, (down * tall, across * wide))
    tiles = sliding_window_view(images, patch, (2, 3))[:, :, :: tall * stride, :: wide * stride][:, :, :down, :across]
    pixels = tiles.transpose(0, 4, 5, 1, 2, 3).reshape(batch, len(of_inputs), -1)
    shape = batch, len(of_inputs), x.shape[1], -1
    values, spread = (of_inputs @ pixels).reshape(shape), (np.square(of_inputs) @ np.square(pixels)).reshape(shape)
    # In parts of NK_LONGEST_POINT_SUM.
    products, squares = _sum_up([(weights, values)], _equal_part(x.shape[1], 128 if x.shape[1] > 128 else 64))
    largest = max(np.sqrt(squares.max()), (np.abs(of_inputs) @ np.abs(pixels)).max(), np.abs(weights).max())
    # The input's transform rounds on its way, and so does that back. The weights are rounded once.
    rounded = 2 * spread + np.square(values) if stride == 1 else _STRIDED_ROUNDINGS * np.square(values)
    squares += (np.square(weights) + np.float32(_SMALLEST_NORMAL**2)) @ rounded
    squares += 3 * np.square(products)
    outputs = np.square(of_outputs) @ squares.reshape(batch, len(of_inputs), -1)
    outputs = outputs.reshape(batch, tall, wide, filters, down, across).transpose(0, 3, 4, 1, 5, 2)
    return outputs.reshape(batch, filters, down * tall, across * wide)[:, :, :height, :width], float(largest)
