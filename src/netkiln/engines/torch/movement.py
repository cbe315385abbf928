"""Operators that only move or convert elements.

Quantized integers are held as floats, and gradients pass straight through rounding.
"""

import numpy as np
import onnx_ir as ir
import torch
from torch.nn import functional

from netkiln.engines.torch.layer import CannotRun, Function, Layer, as_tensor, stacked_shape, with_gradient_of
from netkiln.model.bfloat16 import BFLOAT16
from netkiln.model.graph import DROPOUT, dtype_of, shape_of
from netkiln.ops.axes import padded, permutation
from netkiln.passes.integer.grids import grid_of


def reshape(layer: Layer) -> Function:
    shape = stacked_shape(layer.output_shape, layer.samples)
    return lambda x, *_: x.reshape(shape)


def cast(layer: Layer) -> Function:
    wanted = dtype_of(layer.node.outputs[0])
    if wanted == BFLOAT16:
        return lambda x, *_: with_gradient_of(x, x.bfloat16().float())
    if wanted.isbuiltin == 2:  # Such as int4 and float8.
        raise CannotRun(f"it casts to {wanted}")
    dtype = as_tensor(np.zeros((), wanted)).dtype
    return lambda x, *_: x.to(dtype)


def dropout(layer: Layer) -> Function:
    ratio, training, gives_mask = layer.constant(1, 0.5), layer.training, len(layer.node.outputs) > 1
    drop = torch.feature_dropout if layer.node.metadata_props.get(DROPOUT) == "channels" else torch.dropout

    def run(x: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
        if not gives_mask:
            return drop(x, ratio, training)
        factors = drop(torch.ones_like(x), ratio, training)
        return x * factors, factors > 0

    return run


def transpose(layer: Layer) -> Function:
    order = permutation(layer.node)
    return lambda x: x.permute(order)


def concat(layer: Layer) -> Function:
    axis = layer.axis(0)
    return lambda *parts: torch.cat(parts, axis)


def split(layer: Layer) -> Function:
    axis = layer.axis(0)
    sizes = [shape_of(value)[axis] for value in layer.node.outputs]
    return lambda x, *_: x.split(sizes, axis)


def expand(layer: Layer) -> Function:
    shape = layer.output_shape
    return lambda x, _: x.expand(shape)


def tile(layer: Layer) -> Function:
    repeats = layer.constant(1)
    return lambda x, _: x.repeat(repeats)


def slice_(layer: Layer) -> Function:
    starts = layer.constant(1)
    axes = [axis % len(layer.shape) for axis in layer.constant(3, range(len(starts)))]
    spans, backwards = [slice(None)] * len(layer.shape), []
    for axis, start, step in zip(axes, starts, layer.constant(4, [1] * len(starts)), strict=True):
        size, count = layer.shape[axis], layer.output_shape[axis]
        if step > 0 and count == size:
            continue
        start = min(max(start + size if start < 0 else start, 0), max(size - 1, 0))
        if step < 0:
            backwards.append(axis)
            start = size - 1 - start
        step = abs(step) if count > 1 else 1
        spans[axis] = slice(start, start + count * step, step)
    index = tuple(spans)
    return lambda x, *_: (x.flip(backwards) if backwards else x)[index]


def pad(layer: Layer) -> Function:
    layer.constant(1), layer.constant(3)  # Computed ones are refused.
    pads, mode = padded(layer.node), layer.get("mode", "constant")
    if mode == "constant":
        sides = [side for axis in reversed(range(len(layer.shape))) for side in pads.get(axis, (0, 0))]
        value = np.ravel(layer.constant(2, 0)).item()
        return lambda x, *_: functional.pad(x, sides, value=value)
    places = {}
    for axis, (before, after) in pads.items():
        kept = np.arange(max(0, -before), layer.shape[axis] + min(0, after))
        places[axis] = layer.tensor(np.pad(kept, (max(0, before), max(0, after)), mode))

    def run(x: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
        for axis, indices in places.items():
            x = x.index_select(axis, indices)
        return x

    return run


def depth_to_space(layer: Layer) -> Function:
    side, (_, channels, height, width) = layer.get("blocksize"), layer.output_shape
    if layer.get("mode", "DCR") == "CRD":
        return lambda x: functional.pixel_shuffle(x, side)
    blocks = (-1, side, side, channels, height // side, width // side)
    return lambda x: x.reshape(blocks).permute(0, 3, 4, 1, 5, 2).reshape(-1, channels, height, width)


def space_to_depth(layer: Layer) -> Function:
    side, shape = layer.get("blocksize"), layer.output_shape[1:]
    blocks = (-1, layer.shape[1], shape[1], side, shape[2], side)
    return lambda x: x.reshape(blocks).permute(0, 3, 5, 1, 2, 4).reshape(-1, *shape)


def _scale_and_zero(layer: Layer) -> tuple[torch.Tensor, torch.Tensor]:
    if (grid := grid_of(layer.node)) is None:
        raise CannotRun("it needs integers, with one constant scale and zero point for the tensor or for each channel")
    return layer.tensor(grid.scale), layer.tensor(grid.zero.astype(np.float32))


def range_of(value: ir.Value | None) -> tuple[int, int]:
    assert value is not None and value.dtype is not None
    if not value.dtype.is_integer():
        raise CannotRun(f"{value.dtype} is not an integer type")
    return int(value.dtype.min), int(value.dtype.max)


def quantize(layer: Layer) -> Function:
    (scale, zero), limits = _scale_and_zero(layer), range_of(layer.node.outputs[0])

    def run(x: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
        steps = x.float() / scale
        # Division keeps no result for its gradient, so this rounds in place, unseen by autograd.
        steps.detach().round_()
        return (steps + zero).clamp(*limits)

    return run


def dequantize(layer: Layer) -> Function:
    (scale, zero), integers = _scale_and_zero(layer), layer.integers
    if integers is None:
        return lambda x, *_: (x - zero) * scale

    def learned(parameter: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
        steps = parameter * integers.per_unit
        return (with_gradient_of(steps, steps.round().clamp(integers.low, integers.high)) - zero) * scale

    return learned
