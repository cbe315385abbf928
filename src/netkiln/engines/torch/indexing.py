"""Computed indices and integer division. They give what the C gives, also where ONNX leaves the result open."""

import math
from functools import partial

import torch

from netkiln.engines.torch.layer import Function, Layer
from netkiln.model.graph import dtype_of
from netkiln.ops import operator_of

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


def _positions(indices: torch.Tensor, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The nearest positions on an axis, and which of them the indices truly name."""
    given = indices.long()
    counted = torch.where(given < 0, given + size, given)
    nearest = counted.clamp(0, size - 1)
    return nearest, nearest == counted


def _flat_positions(indices: torch.Tensor, sizes: tuple[int, ...]) -> tuple[torch.Tensor, torch.Tensor]:
    """The same for tuples of indices, into axes that are taken as one."""
    flat = indices.new_zeros(indices.shape[:-1], dtype=torch.long)
    inside = flat == 0
    for axis, size in enumerate(sizes):
        nearest, is_inside = _positions(indices[..., axis], size)
        flat, inside = flat * size + nearest, inside & is_inside
    return flat, inside


def gather(layer: Layer) -> Function:
    axis = layer.axis(0)
    size = layer.shape[axis]

    def run(x: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        taken = x.index_select(axis, _positions(indices, size)[0].reshape(-1))
        return taken.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))

    return run


def gather_elements(layer: Layer) -> Function:
    axis = layer.axis(0)
    return lambda x, indices: x.gather(axis, _positions(indices, x.shape[axis])[0])


def gather_nd(layer: Layer) -> Function:
    first, shape = layer.get("batch_dims", 0), layer.output_shape

    def run(x: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        sizes = x.shape[first : first + indices.shape[-1]]
        rows = x.reshape(math.prod(x.shape[:first]), math.prod(sizes), -1)
        places = _flat_positions(indices, sizes)[0].reshape(len(rows), -1, 1)
        return rows.gather(1, places.expand(-1, -1, rows.shape[2])).reshape(shape)

    return run


def _scatter(
    layer: Layer, x: torch.Tensor, axis: int, places: torch.Tensor, inside: torch.Tensor, updates: torch.Tensor
) -> torch.Tensor:
    """What is out of range goes to a spare position, which is then cut off."""
    size, reduction = x.shape[axis], _REDUCTIONS.get(layer.get("reduction", "none"))
    x, places = torch.cat([x, x.narrow(axis, 0, 1)], axis), torch.where(inside, places, size).expand(updates.shape)
    updates = updates.to(x.dtype)
    x = x.scatter_reduce(axis, places, updates, reduction) if reduction else x.scatter(axis, places, updates)
    return x.narrow(axis, 0, size)


def scatter_elements(layer: Layer) -> Function:
    axis = layer.axis(0)
    return lambda x, indices, updates: _scatter(layer, x, axis, *_positions(indices, x.shape[axis]), updates)


def scatter_nd(layer: Layer) -> Function:
    def run(x: torch.Tensor, indices: torch.Tensor, updates: torch.Tensor) -> torch.Tensor:
        sizes = x.shape[: indices.shape[-1]]
        rows = x.reshape(math.prod(sizes), -1)
        places, inside = (part.reshape(-1, 1) for part in _flat_positions(indices, sizes))
        return _scatter(layer, rows, 0, places, inside, updates.reshape(-1, rows.shape[1])).reshape(x.shape)

    return run


def top_k(layer: Layer) -> Function:
    axis, largest = layer.axis(-1), bool(layer.get("largest", 1))
    k = layer.output_shape[axis]
    # torch's own topk leaves the order of equal values open.
    return lambda x, _: [part.narrow(axis, 0, k) for part in x.sort(stable=True, dim=axis, descending=largest)]


def cumulative_sum(layer: Layer) -> Function:
    layer.constant(1)  # A computed axis is refused.
    (axis,) = operator_of(layer.node).axes(layer.node)
    flipped, is_exclusive = [axis] * layer.get("reverse", 0), layer.get("exclusive")

    def run(x: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        x = x.flip(flipped)
        if is_exclusive:
            x = torch.cat([torch.zeros_like(x.narrow(axis, 0, 1)), x.narrow(axis, 0, x.shape[axis] - 1)], axis)
        return x.cumsum(axis, dtype=x.dtype).flip(flipped)

    return run


def divide(layer: Layer) -> Function:
    """Div and Mod."""
    is_quotient = layer.node.op_type == "Div"
    remainder: Function = torch.fmod if layer.get("fmod") else torch.remainder
    kind = dtype_of(layer.node.outputs[0]).kind
    if kind == "f":
        return torch.div if is_quotient else remainder
    function: Function = partial(torch.div, rounding_mode="trunc") if is_quotient else remainder

    def run(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        # To divide by 0 or -1 is to multiply by it, and leaves no remainder.
        traps = (b == 0) | (b.long() == -1)
        result = function(a, torch.where(traps, 1, b))
        return torch.where(traps, a * b, result) if is_quotient else result

    return run
