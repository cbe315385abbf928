"""Calls of the kernels that walk tensors of any shape and strides: kernels/loops.h."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from netkiln.compiler.plan import Banding, Call, Constants, Rows
from netkiln.compiler.tensor import Tensor, constant, with_item
from netkiln.model.graph import Array
from netkiln.model.windows import Window

_MAX_LOOPS = 7
# Pieces are a multiple of every target's vector of bytes. A strided one is short enough to keep its cache lines until
# the next row uses them.
_PIECE, _STRIDED_PIECE = 4096, 128

Loop = tuple[int, list[int]]


class CannotLower(Exception):
    """A layer is valid, but the kernels cannot compute it. The message completes "Operator (names): ..."."""


def merged_loops(shape: Sequence[int], walkers: Sequence[Sequence[int]]) -> list[Loop]:
    """(size, each walker's stride), innermost first in the first walker's memory. Axes that follow on are one loop."""
    axes = [(size, [strides[axis] for strides in walkers]) for axis, size in enumerate(shape) if size > 1]
    loops: list[Loop] = []
    for size, strides in sorted(axes, key=lambda axis: abs(axis[1][0])):
        if loops and strides == [stride * loops[-1][0] for stride in loops[-1][1]]:
            loops[-1] = (loops[-1][0] * size, loops[-1][1])
        else:
            loops.append((size, strides))
    return loops


def around(run: Loop, outer: Sequence[Loop], piece: int | None = None) -> Constants:
    """An `nk_loops`."""
    if len(outer) > _MAX_LOOPS:
        raise CannotLower(f"it has more than {_MAX_LOOPS + 1} independent axes")
    length, steps = run
    piece = piece or (_PIECE if set(steps) <= {0, 1} else _STRIDED_PIECE)
    return {
        "run": {"size": length, "stride": steps},
        "pieces": max(1, length // piece),
        "piece": piece,
        "rows": math.prod(size for size, _ in outer),
        "count": len(outer),
        "outer": [{"size": size, "stride": strides} for size, strides in outer],
    }


def _split_run(loops: list[Loop], walkers: int, not_along: int | None) -> tuple[Loop, list[Loop]]:
    allowed = [index for index, (_, strides) in enumerate(loops) if not_along is None or strides[not_along] == 0]
    # A run of two or three elements would spend its time on the loops around it.
    best = next((index for index in allowed if loops[index][0] >= 4), allowed[0] if allowed else None)
    return ((1, [0] * walkers), loops) if best is None else (loops[best], loops[:best] + loops[best + 1 :])


def describe_loops(
    shape: Sequence[int], walkers: Sequence[Sequence[int]], *, not_along: int | None = None, piece: int | None = None
) -> Constants:
    """An `nk_loops` over `shape` for walkers with these strides, in the first walker's order of memory.

    The run never follows an axis along which walker `not_along` moves.
    """
    return around(*_split_run(merged_loops(shape, walkers), len(walkers), not_along), piece)


def walking(call: Call, tensors: Sequence[Tensor]) -> Call:
    """Gives a call the `loops` over its first operands, `tensors`. Over a single image, it can be a link of a chain."""
    shape, walkers = tensors[0].shape, [tensor.strides for tensor in tensors]
    call = replace(call, constants={**call.constants, "loops": describe_loops(shape, walkers)})
    # Reshaping and shuffling split the channels' axis, so rows are found from the end.
    axis = len(shape) - 2
    if len(shape) < 4 or shape[0] != 1 or shape[axis] == 1:
        return call

    def in_rows(_: int) -> Call:
        run, outer = _split_run(merged_loops(with_item(shape, axis, 1), walkers), len(walkers), None)
        loops = around(run, [*outer, (shape[axis], [strides[axis] for strides in walkers])], piece=run[0])
        return replace(call, constants={**call.constants, "loops": {**loops, "per_row": loops["rows"] // shape[axis]}})

    rows = tuple(Rows(shape[axis], tensor.strides[axis] * tensor.dtype.itemsize) for tensor in tensors)
    return replace(call, banding=Banding(rows, in_rows))


def with_twin(call: Call, twin: Call) -> Call:
    """Both must read or write the same tensor of the arena, in the same rows."""
    own, other = call.banding, twin.banding

    def both(first: Callable[[int], Call], second: Callable[[int], Call]) -> Callable[[int], Call]:
        return lambda chunk: replace(first(chunk), twin=second(chunk))

    return replace(call, twin=twin, banding=own and other and Banding(own.rows, both(own.call, other.call)))


TYPES = {
    np.dtype(name): f"NK_{name.upper()}"
    for name in ("float32", "float16", "uint8", "int8", "bool", "uint16", "int16", "int32", "int64")
}

# Multiples of every target's lanes.
_REDUCED_PIECE, _TRANSPOSED_PIECE = 64, 64


@dataclass(frozen=True)
class Function:
    """An `nk_function`: `kind` is its name in functions.h, in lower case and without the prefix."""

    kind: str = "identity"
    alpha: float = 0.0
    beta: float = 0.0
    # For "prelu" in an epilogue: one per channel.
    slopes: Array | None = field(default=None, compare=False)

    def describe(self) -> Constants:
        return {"kind": f"NK_{self.kind.upper()}", "alpha": float(self.alpha), "beta": float(self.beta)}


IDENTITY = Function()


def describe_image(tensor: Tensor) -> Constants:
    """An `nk_image`, from a tensor of channels, rows and columns."""
    (channels, height, width), (channel, row, pixel) = tensor.shape, tensor.strides
    return {
        "type": TYPES[tensor.dtype],
        "h": height,
        "w": width,
        "c": channels,
        "row": row,
        "pixel": pixel,
        "channel": 1 if channels == 1 else channel,
    }


def describe_window(window: Window) -> Constants:
    names = ("kernel_h", "kernel_w", "stride_h", "stride_w", "dilation_h", "dilation_w", "pad_top", "pad_left")
    return dict(zip(names, (*window.kernel, *window.strides, *window.dilations, *window.pads_begin), strict=True))


def describe_geometry(out: Tensor, source: Tensor, window: Window) -> Constants:
    """The fields that every kernel with a sliding window starts with."""
    return {"in": describe_image(source), "out": describe_image(out), "window": describe_window(window)}


def rows_of(image: Tensor, window: Window | None = None) -> Rows:
    """How an image is gone through: row for row, or by a window."""
    rows = Rows(image.shape[1], image.strides[1] * image.dtype.itemsize)
    if window is None:
        return rows
    reach = (window.kernel[0] - 1) * window.dilations[0] + 1
    return replace(rows, stride=window.strides[0], pad=window.pads_begin[0], reach=reach)


def row_by_row(call: Call, field: str, rows: tuple[Rows | None, ...]) -> Call:
    """Lets a call whose unit of work is a row be a link of a chain. `field` is its struct that has `per_row`."""
    linked = replace(call, constants={**call.constants, field: {**call.constants[field], "per_row": 1}})
    return replace(call, banding=Banding(rows, lambda _: linked))


def transposition(out: Tensor, source: Tensor, *grid: Tensor) -> Call | None:
    """A copy of floats between different orders, if it is one. Bytes come with their zero points and scales."""
    loops = merged_loops(out.shape, [tensor.broadcast(out.shape).strides for tensor in (out, source, *grid[:1])])
    across = next((loop for loop in loops[1:] if loop[1][1] == 1), None)
    if across is None or loops[0][1][0] != 1 or loops[0][1][1] in (0, 1) or max(loops[0][0], across[0]) < 8:
        return None
    constants = {
        "out_type": TYPES[out.dtype],
        "in_type": TYPES[source.dtype],
        "across": {"size": across[0], "stride": across[1]},
        "loops": around(loops[0], [loop for loop in loops[1:] if loop is not across], _TRANSPOSED_PIECE),
    }
    return Call("transpose", constants, (out, source, *grid), out.size / 3)


def copy(out: Tensor, source: Tensor) -> Call:
    """Broadcasts, and converts the type."""
    if out.dtype.kind == source.dtype.kind == "f":
        if call := transposition(out, source):
            return call
        if out.dtype != source.dtype:
            return elementwise(out, "first", [source])
    constants = {"out_type": TYPES[out.dtype], "in_type": TYPES[source.dtype]}
    is_plain = all(
        loop[1] == [1, 1] for loop in merged_loops(out.shape, [out.strides, source.broadcast(out.shape).strides])[:1]
    )
    cycles = out.size * (out.dtype.itemsize / 16 if is_plain else 1)
    return walking(Call("copy", constants, (out, source), cycles), [out, source.broadcast(out.shape)])


def fill(out: Tensor, value: Any) -> Call:
    return copy(out, constant(np.array(value, out.dtype).reshape(())))


def walk_axis(out: Tensor, source: Tensor, axis: int) -> Constants:
    counter = with_item((0,) * out.rank, axis, 1)
    return describe_loops(out.shape, [out.strides, with_item(source.strides, axis, 0), counter], not_along=2)


def gather(out: Tensor, source: Tensor, axis: int, indices: Array) -> Call:
    """out[..., j, ...] = source[..., indices[j], ...]"""
    offsets = constant((indices * source.strides[axis]).astype(np.int32))
    constants = {"out_type": TYPES[out.dtype], "in_type": TYPES[source.dtype], "gathers": 1}
    return Call("copy", {**constants, "loops": walk_axis(out, source, axis)}, (out, source, offsets), out.size / 2)


def interpolate(out: Tensor, source: Tensor, axis: int, indices: Array, weights: Array) -> Call:
    """out[..., j, ...] = the sum over t of weights[j, t] * source[..., indices[j, t], ...]"""
    tables = constant((indices * source.strides[axis]).astype(np.int32)), constant(weights.astype(np.float32))
    constants = {"out_type": TYPES[out.dtype], "in_type": TYPES[source.dtype], "taps": indices.shape[1]}
    return Call("filter", {**constants, "loops": walk_axis(out, source, axis)}, (out, source, *tables), out.size)


def elementwise(out: Tensor, operation: str, inputs: Sequence[Tensor], function: Function = IDENTITY) -> Call:
    """`operation` is an `nk_operation`, in lower case and without the prefix."""
    tensors = (out, *(tensor.broadcast(out.shape) for tensor in inputs))
    constants = {
        "operation": f"NK_{operation.upper()}",
        "function": function.describe(),
        "types": [TYPES[tensor.dtype] for tensor in tensors],
    }
    variant = " ".join(word for word in (operation, function.kind) if word not in ("first", "identity"))
    cycles = out.size / (3 if function.kind == "identity" else 1)
    return walking(Call("elementwise", constants, tensors, cycles, variant=variant), tensors)


def reduce(
    out: Tensor,
    source: Tensor,
    operation: str,
    *,
    mean: bool = False,
    before: Function = IDENTITY,
    after: Function = IDENTITY,
) -> Call:
    """Reduces along the axes where `out` has size 1."""
    sizes = [size if kept == 1 else 1 for size, kept in zip(source.shape, out.shape, strict=True)]
    reduced = describe_loops(sizes, [source.strides], piece=source.size + 1)
    along = reduced["run"]["stride"] == [1] and reduced["run"]["size"] >= 8
    # Where lanes lie along the reduced run, a third walker that moves on every axis keeps the kept run at one element.
    walkers = [out.strides, source.strides, out.strides]
    constants = {
        "operation": f"NK_{operation.upper()}",
        "before": before.describe(),
        "after": after.describe(),
        "initial": {"add": 0.0, "mul": 1.0, "maximum": -math.inf, "minimum": math.inf}[operation],
        "factor": 1 / math.prod(sizes) if mean else 1.0,
        "out_type": TYPES[out.dtype],
        "in_type": TYPES[source.dtype],
        "kept": describe_loops(out.shape, walkers, not_along=2 if along else None, piece=_REDUCED_PIECE),
        "reduced": reduced,
        "along": int(along),
    }
    return Call("reduce", constants, (out, source), source.size / 3, variant="mean" if mean else operation)


def argmax(out: Tensor, source: Tensor, axis: int, *, smallest: bool, last_wins: bool) -> Call:
    """`out` has size 1 along the axis."""
    constants = {
        "out_type": TYPES[out.dtype],
        "in_type": TYPES[source.dtype],
        "smallest": int(smallest),
        "last_wins": int(last_wins),
        "size": source.shape[axis],
        "stride": source.strides[axis],
        "loops": describe_loops(out.shape, [out.strides, source.strides]),
    }
    return Call("argmax", constants, (out, source), source.size * 2)


def pool(out: Tensor, source: Tensor, window: Window, indices: Tensor | None = None, **fields: int) -> Call:
    """Tensors are single images with adjacent channels; `fields` are further ones of `nk_pooling`."""
    pooling = (
        describe_geometry(out, source, window) | fields | ({"indices": describe_image(indices)} if indices else {})
    )
    cycles = out.size * (math.prod(window.kernel) * out.dtype.itemsize / 16 + bool(indices))
    variant = "average" if fields.get("average") else "max"
    call = Call("pool", {"pooling": pooling}, (out, source, indices), cycles, variant=variant)
    if source.dtype == np.uint8:
        call = replace(call, kernel="integer_pool", constants={**call.constants, "rescaling": {"high": 255}})
    return call if indices else row_by_row(call, "pooling", (rows_of(out), rows_of(source, window)))
