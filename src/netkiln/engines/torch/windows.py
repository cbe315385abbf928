"""Convolution, pooling, unpooling and resizing. ONNX pads each side on its own, and torch pads both alike."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch.nn import functional

from netkiln.engines.torch.layer import CannotRun, Function, Layer
from netkiln.model.graph import shape_of
from netkiln.model.resize import Taps, resize_taps
from netkiln.model.windows import Window, window_of

_MODES: tuple[dict[str, Any], ...] = (
    {"mode": "nearest"},
    {"mode": "bilinear", "align_corners": False},
    {"mode": "bilinear", "align_corners": True},
)


def _function(name: str, layer: Layer) -> Function:
    if not 3 <= len(layer.shape) <= 5:
        raise CannotRun("it must have one to three spatial axes")
    function: Function = getattr(functional, f"{name}{len(layer.shape) - 2}d")
    return function


def _overhangs(layer: Layer, window: Window) -> list[int]:
    """How far past the image the last window ends, along each axis."""
    axes = zip(layer.shape[2:], layer.output_shape[2:], window.kernel, window.strides, window.dilations, strict=True)
    reaches = [(count - 1) * s + (k - 1) * d + 1 - size for size, count, k, s, d in axes]
    return [reach - begin for reach, begin in zip(reaches, window.pads_begin, strict=True)]


def _pads_evenly(layer: Layer, window: Window) -> bool:
    """Whether the first pads, put on both sides, give the same windows."""
    axes = zip(window.pads_begin, _overhangs(layer, window), window.strides, strict=True)
    return all(0 <= begin - end < stride for begin, end, stride in axes)


def _pools_evenly(layer: Layer, window: Window) -> bool:
    is_narrow = all(2 * pad <= size for pad, size in zip(window.pads_begin, window.kernel, strict=True))
    return is_narrow and _pads_evenly(layer, window)


def _sides(begins: tuple[int, ...] | list[int], ends: tuple[int, ...] | list[int]) -> list[int]:
    """Pads in torch's order, which starts at the last axis."""
    return [side for pair in zip(begins[::-1], ends[::-1], strict=True) for side in pair]


def conv(layer: Layer) -> Function:
    convolve, window, groups = _function("conv", layer), window_of(layer.node), layer.get("group", 1)
    if _pads_evenly(layer, window):
        return lambda x, w, b=None: convolve(x, w, b, window.strides, window.pads_begin, window.dilations, groups)
    sides = _sides(window.pads_begin, _overhangs(layer, window))
    return lambda x, w, b=None: convolve(functional.pad(x, sides), w, b, window.strides, 0, window.dilations, groups)


def conv_transposed(layer: Layer) -> Function:
    convolve, window, groups = _function("conv_transpose", layer), window_of(layer.node), layer.get("group", 1)
    axes = zip(layer.shape[2:], layer.output_shape[2:], window.kernel, window.strides, window.dilations, strict=True)
    cuts = [(size - 1) * s + (k - 1) * d + 1 - wanted for size, wanted, k, s, d in axes]
    extras = [2 * begin - cut for begin, cut in zip(window.pads_begin, cuts, strict=True)]
    if all(0 <= extra < stride for extra, stride in zip(extras, window.strides, strict=True)):
        options = window.strides, window.pads_begin, extras, groups, window.dilations
        return lambda x, w, b=None: convolve(x, w, b, *options)
    ends = [begin - cut for begin, cut in zip(window.pads_begin, cuts, strict=True)]
    sides = _sides([-begin for begin in window.pads_begin], ends)

    def run(x: torch.Tensor, w: torch.Tensor, b: torch.Tensor | None = None) -> torch.Tensor:
        y = functional.pad(convolve(x, w, None, window.strides, 0, 0, groups, window.dilations), sides)
        return y if b is None else y + b.reshape(-1, *[1] * len(cuts))

    return run


def average_pool(layer: Layer) -> Function:
    window, counts_pads = window_of(layer.node), bool(layer.get("count_include_pad"))
    ends = _overhangs(layer, window)
    stays_in_pads = all(end <= pad for end, pad in zip(ends, window.pads_end, strict=True))
    if _pools_evenly(layer, window) and stays_in_pads and max(window.dilations) == 1:
        pool = _function("avg_pool", layer)
        return lambda x: pool(x, window.kernel, window.strides, window.pads_begin, False, counts_pads)
    convolve, channels = _function("conv", layer), layer.shape[1]
    ones = layer.tensor(np.ones((channels, 1, *window.kernel)))
    sides = _sides(window.pads_begin, ends)

    def sums(padded: torch.Tensor) -> torch.Tensor:
        return convolve(padded, ones, None, window.strides, 0, window.dilations, channels)

    counted = functional.pad(
        layer.tensor(np.ones((1, *layer.shape[1:]))), _sides(window.pads_begin, window.pads_end), value=int(counts_pads)
    )
    beyond = [end - pad for end, pad in zip(ends, window.pads_end, strict=True)]
    with torch.autocast(layer.device.type, enabled=False):
        divisors = sums(functional.pad(counted, _sides([0] * len(ends), beyond)))
    return lambda x: sums(functional.pad(x, sides)) / divisors


def lp_pool(layer: Layer) -> Function:
    convolve, window, channels = _function("conv", layer), window_of(layer.node), layer.shape[1]
    ones, power = layer.tensor(np.ones((channels, 1, *window.kernel))), layer.get("p", 2)
    sides, options = _sides(window.pads_begin, _overhangs(layer, window)), (window.strides, 0, window.dilations)

    def run(x: torch.Tensor) -> torch.Tensor:
        sums = convolve(functional.pad(x.abs() ** power, sides), ones, None, *options, channels)
        # The root has no gradient at zero, which is common after a ReLU.
        return torch.where(sums == 0, 0, torch.where(sums == 0, 1, sums) ** (1 / power))

    return run


def _stays_local(layer: Layer, indices: ir.Value | None) -> bool:
    """Whether pooling indices may count within a channel, as torch's do. ONNX's count through the whole tensor."""
    pool = indices.producer() if indices else None
    if indices is None or pool is None or pool.op_type != "MaxPool" or indices in layer.exposed:
        return False
    readers = indices.consumers()
    return all(n.op_type == "MaxUnpool" and shape_of(n.outputs[0]) == shape_of(pool.inputs[0]) for n in readers)


def max_pool(layer: Layer) -> Function:
    pool, window = _function("max_pool", layer), window_of(layer.node)
    indices = next((value for value in layer.node.outputs[1:] if value.name), None)
    is_even = _pools_evenly(layer, window)
    options = window.kernel, window.strides, window.pads_begin if is_even else 0, window.dilations
    ends = [max(end, 0) for end in _overhangs(layer, window)]
    sides = _sides(window.pads_begin, ends)

    def run(x: torch.Tensor) -> torch.Tensor:
        padded = x if is_even else functional.pad(x, sides, value=-math.inf)
        return pool(padded, *options, return_indices=indices is not None)

    is_local, sizes = _stays_local(layer, indices), layer.shape[2:]
    if indices is None or (is_local and is_even and not layer.get("storage_order")):
        return run
    places = np.arange(math.prod(sizes)).reshape(sizes, order="F" if layer.get("storage_order") else "C")
    table = layer.tensor((places if is_even else np.pad(places, [*zip(window.pads_begin, ends, strict=True)])).ravel())
    planes = np.tile(np.arange(math.prod(layer.shape[:2])), layer.samples).reshape(
        -1, layer.shape[1], *[1] * len(sizes)
    )
    starts = layer.tensor(planes * (0 if is_local else places.size))

    def with_onnx_indices(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        y, found = run(x)
        return y, table[found] + starts

    return with_onnx_indices


def max_unpool(layer: Layer) -> Function:
    shape, samples = layer.output_shape, layer.samples
    if len(shape) == 4 and _stays_local(layer, layer.node.inputs[1]):
        return lambda x, indices, *_: torch._C._nn.max_unpool2d(x, indices, shape[2:])
    rows = samples * math.prod(shape[:2]) if _stays_local(layer, layer.node.inputs[1]) else samples
    size = samples * math.prod(shape) // rows

    def run(x: torch.Tensor, indices: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
        return x.new_zeros(rows, size).scatter(1, indices.reshape(rows, -1), x.reshape(rows, -1)).view(-1, *shape[1:])

    return run


def resize(layer: Layer) -> Function:
    """torch's own interpolation where it reads the same places, and the node's taps elsewhere."""
    for index in (1, 2, 3):
        layer.constant(index)
    axes, size = resize_taps(layer.node), layer.output_shape[2:]
    if len(size) == 2 and axes.keys() <= {2, 3}:
        for mode in _MODES:
            if all(_agrees(mode, taps, layer.shape[axis]) for axis, taps in axes.items()):
                return lambda x, *_, mode=mode: functional.interpolate(x, size, **mode)
    steps = [_along(layer, axis, taps) for axis, taps in axes.items()]

    def run(x: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
        for step in steps:
            x = step(x)
        return x

    return run


def _agrees(mode: dict[str, Any], taps: Taps, size: int) -> bool:
    """Tries both on a zigzag, which shows a wrong neighbour or weight, and a ramp, which shows a shift by a period."""
    probes = np.stack([np.arange(size) % 5.0, np.arange(size) / 64])
    theirs = functional.interpolate(torch.tensor(probes).float().view(1, 2, 1, -1), (1, len(taps.indices)), **mode)
    ours = (probes[:, taps.indices] * taps.weights).sum(axis=2)
    return not taps.outside.any() and np.allclose(theirs.numpy().reshape(2, -1), ours, rtol=0, atol=1e-3)


def _along(layer: Layer, axis: int, taps: Taps) -> Function:
    trailing = [1] * (len(layer.shape) - axis - 1)
    indices = layer.tensor(taps.indices.T)
    weights = layer.tensor(taps.weights.T.reshape(len(indices), -1, *trailing))
    outside = layer.tensor(taps.outside.reshape(-1, *trailing)) if taps.outside.any() else None
    filler = layer.get("extrapolation_value", 0.0)

    def run(x: torch.Tensor) -> torch.Tensor:
        terms = [x.index_select(axis, places) for places in indices]
        y = terms[0] if len(terms) == 1 else sum(term * weight for term, weight in zip(terms, weights, strict=True))
        return y if outside is None else torch.where(outside, filler, y)

    return run
