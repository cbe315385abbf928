"""Direct convolution: kernels/conv.h."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from netkiln.compiler import calls
from netkiln.compiler.calls import TYPES, describe_geometry, describe_loops
from netkiln.compiler.convolution import POINTWISE, Convolution
from netkiln.compiler.plan import Banding, Call, Constants
from netkiln.compiler.select.arithmetic import describe, operand_rows
from netkiln.compiler.select.tiles import (
    FIRST_LEVEL_CACHE,
    FLOATS,
    Candidate,
    Packer,
    Tile,
    in_steps,
    panels,
    prefetch_step,
    product_cycles,
    tiles,
)
from netkiln.compiler.targets import Dot, Target
from netkiln.compiler.tensor import Tensor, aligned, ceil_div, round_up, temporary
from netkiln.model.graph import Array

# Each row of a tile that leaves its row of pixels needs a general register for its pointer.
_MAX_ROWS = 8


@dataclass(frozen=True)
class _Reading:
    """How the products read the input."""

    dot: Dot
    staged: bool
    # Channels per pixel, as staged; and for floats, whether rows are staged as planes.
    depth: int
    planes: bool
    # Per kernel row: how many runs of input channels there are, and their length.
    runs: int
    run: int

    def steps(self, convolution: Convolution) -> int:
        return convolution.window.kernel[0] * self.runs * ceil_div(self.run, self.dot.depth)


def candidates(convolution: Convolution, target: Target, *, lean: bool) -> Iterator[Candidate]:
    """With `lean`, blocks are as short as they can be, to save scratch."""
    for reading in _readings(convolution, target):
        steps = reading.steps(convolution)
        count = convolution.groups * round_up(convolution.filters, target.lanes) * steps * reading.dot.depth
        weight_bytes = count * convolution.weights.dtype.itemsize // (1 + convolution.has_nibbles)
        for tile in tiles(target, reading.dot, convolution.filters):
            if tile.rows > _MAX_ROWS and convolution.out.shape[2] % tile.rows:
                continue
            product = product_cycles(tile, target, reading.dot, convolution.pixels, steps, convolution.filters)
            # A tile that crosses rows works out where each of its pixels is.
            crosses = convolution.window != POINTWISE and convolution.out.shape[2] % tile.rows
            cycles = convolution.groups * (product + (3 * convolution.pixels if crosses else 0))
            streaming = weight_bytes / target.memory_bytes_per_cycle
            cycles = (
                max(cycles, streaming) + 0.05 * min(cycles, streaming) + _staging_cycles(convolution, target, reading)
            )
            name = f"{tile}{' of padded pixels' * (reading.depth > convolution.depth)}"
            yield Candidate(name, cycles, weight_bytes, partial(_build, target, reading, tile, cycles, lean))


def _readings(convolution: Convolution, target: Target) -> Iterator[_Reading]:
    source, window, depth = convolution.source, convolution.window, convolution.depth
    dot = FLOATS if not convolution.is_integer else target.dot if convolution.weights.dtype == np.int8 else target.pairs
    is_planar = not source.is_adjacent(0) and source.strides[2] == 1 and source.shape[2] > 1

    def reading(staged: bool, depth: int) -> _Reading:
        joined = window.dilations[1] == 1 and (staged or source.strides[2] == depth)
        runs = 1 if joined else window.kernel[1]
        planes = dot is FLOATS and is_planar and isinstance(convolution.weights, np.ndarray)
        return _Reading(dot, staged, depth, planes, runs, window.kernel[1] // runs * depth)

    readable = source.dtype.itemsize == dot.unit_bytes and not dot.offset and source.is_adjacent(0)
    # The last step of a run must not read past the tensor.
    yield reading(convolution.is_padded or not readable or reading(False, depth).run % dot.depth != 0, depth)
    if dot is not FLOATS and is_planar and depth < 4 and isinstance(convolution.weights, np.ndarray):
        yield reading(True, 4)


def _staging_cycles(convolution: Convolution, target: Target, reading: _Reading) -> float:
    source = convolution.source
    in_vectors = source.is_adjacent(0) or reading.planes or (reading.depth == 4 and source.strides[2] == 1)
    return reading.staged * source.size * (reading.dot.unit_bytes / 4 / target.lanes if in_vectors else 1.2)


def _flattened(convolution: Convolution) -> Convolution:
    """A pointwise convolution as one column of pixels, where its tensors allow: kernels then divide by no width."""
    same_size = convolution.source.shape[1:] == convolution.out.shape[1:]
    if convolution.window != POINTWISE or not same_size or not convolution.source.is_adjacent(0):
        return convolution
    tensors = [convolution.out, convolution.source, convolution.epilogue.residual or convolution.out]
    out, source, residual = (tensor.reshaped((tensor.shape[0], convolution.pixels, 1)) for tensor in tensors)
    if out is None or source is None or residual is None:
        return convolution
    epilogue = replace(convolution.epilogue, residual=convolution.epilogue.residual and residual)
    return replace(convolution, out=out, source=source, epilogue=epilogue)


def _block_size(convolution: Convolution, target: Target, tile: Tile, weight_bytes: int, unit_bytes: int) -> int:
    """Pixels per block. A block's input stays in cache while every panel of weights passes over it."""
    window, width = convolution.window, convolution.out.shape[2]
    pixel_bytes = convolution.depth * unit_bytes * window.strides[0] * window.strides[1]
    if weight_bytes > target.cache_bytes // 2 or convolution.has_nibbles:
        wanted = max(target.cache_bytes // 2 // pixel_bytes, 64)
    else:
        # Weights that stay in cache allow short blocks, which finish each cache line of the output while it is near.
        output_bytes = convolution.filters * convolution.out.dtype.itemsize
        wanted = max(FIRST_LEVEL_CACHE // 2 // (pixel_bytes + output_bytes), 4 * tile.rows)
    if convolution.is_padded or convolution.taps > 1:
        # Rows that neighbouring blocks share are staged twice.
        wanted = max(wanted, width * 2 * ceil_div(convolution.reach(0, 1), window.strides[0]))
    blocks = max(1, round(convolution.pixels / wanted))
    if 1 < width <= wanted and width % tile.rows == 0:
        return ceil_div(convolution.out.shape[1], blocks) * width
    return round_up(ceil_div(convolution.pixels, blocks), tile.rows)


def _packed(convolution: Convolution, matrix: Array, reading: _Reading, tile: Tile, lanes: int) -> Array:
    if reading.depth > matrix.shape[1]:
        matrix = np.pad(matrix, [(0, 0), (0, reading.depth - matrix.shape[1]), (0, 0), (0, 0)])
    by_run = matrix.transpose(0, 2, 1, 3) if reading.planes else matrix.transpose(0, 2, 3, 1)
    parts = [
        in_steps(panel.reshape(-1, reading.run, panel.shape[-1]), reading.dot, lanes)
        for group in np.split(by_run, convolution.groups)
        for panel in panels(group, tile, lanes)
    ]
    if convolution.has_nibbles:
        halves = (np.pad(part, (0, len(part) % 2)).view(np.uint8).reshape(2, -1) for part in parts)
        parts = [(low & 15 | high << 4).view(np.int8) for low, high in halves]
    return np.concatenate(parts)


def _build(
    target: Target, reading: _Reading, tile: Tile, cycles: float, lean: bool, whole: Convolution, packer: Packer
) -> list[Call]:
    matrix, dot = whole.weights, reading.dot
    if isinstance(matrix, Tensor):
        weights, before = pack_at_run_time(whole, matrix, dot, tile, target.lanes)
    else:
        weights = packer.pack(
            matrix, (tile.vectors, reading), partial(_packed, whole, matrix, reading, tile, target.lanes)
        )
        before = []

    convolution = _flattened(whole)
    _, height, width = convolution.out.shape
    constants, operands = describe(convolution, weights, target.lanes, dot.offset if weights.dtype == np.int8 else None)
    if not reading.staged:
        # Only staging needs it, and without it more layers share one function.
        constants.pop("zero", None)
    step_bytes = tile.vectors * target.lanes * dot.depth * weights.dtype.itemsize
    blocking = describe_geometry(convolution.out, convolution.source, convolution.window) | {
        "groups": convolution.groups,
        "weight_type": TYPES[weights.dtype],
        "tile": tile.describe(),
        "depth": reading.depth,
        "staged_w": reading.staged * convolution.reach(1, width),
        "planes": reading.planes,
    }
    usual = _block_size(convolution, target, tile, weights.buffer.nbytes // convolution.groups, dot.unit_bytes)
    if lean and reading.staged:
        usual = min(usual, round_up(max(width, 8), tile.rows))

    def call(chunk: int | None) -> Call:
        per_row = whole.out.shape[2] if chunk else 0
        most = chunk * per_row if chunk else convolution.pixels
        block = round_up(ceil_div(most, ceil_div(most, usual)), tile.rows) if chunk else usual
        rows = min(ceil_div(block + (width - 1 if block % width else 0), width), most // width, height)
        # A run's last step may read a little further.
        staged = reading.staged and convolution.reach(0, rows) * convolution.reach(1, width) * reading.depth + dot.depth
        scratch, fields = staged * dot.unit_bytes, {"blocking": {**blocking, "block": block, "per_row": per_row}}
        if weights.buffer.nbytes > target.cache_bytes // 2 and target.lanes > 1 and not whole.has_nibbles:
            fields["blocking"]["prefetch"] = prefetch_step(step_bytes, block // tile.rows)
        unpacking = {"nibbles": 1, "unpacked_at": aligned(scratch)} if whole.has_nibbles else {}
        if unpacking:
            scratch = aligned(scratch) + reading.steps(convolution) * step_bytes + 1
        kernel = "integer_conv" if whole.is_integer else "conv"
        return Call(kernel, fields | constants | unpacking, operands, cycles, scratch, str(tile))

    return [*before, replace(call(None), banding=None if before else Banding(operand_rows(whole), call))]


def pack_at_run_time(
    convolution: Convolution, matrix: Tensor, dot: Dot, tile: Tile, lanes: int
) -> tuple[Tensor, list[Call]]:
    """Panels in the order of `in_steps`, and the calls that fill them. Bytes become shorts less their zero point."""
    channels, depth = matrix.shape
    padded_depth, width = round_up(depth, dot.depth), tile.vectors * lanes
    packed = temporary([round_up(channels, lanes) * padded_depth], np.int16 if convolution.is_integer else matrix.dtype)
    steps = [calls.fill(packed, 0)] if packed.size > matrix.size else []

    def copy(out: Tensor, source: Tensor) -> None:
        constants: Constants = {"out_type": calls.TYPES[out.dtype], "in_type": calls.TYPES[source.dtype]}
        constants |= {"loops": describe_loops(out.shape, [out.strides, source.strides])}
        centred = Call("copy", {**constants, "zero": convolution.epilogue.weights_zero}, (out, source), out.size)
        steps.append(centred if convolution.is_integer else calls.copy(out, source))

    # Whole panels, then the last panel's whole vectors, then its last lanes: (first channel, panels, vectors, lanes).
    whole, last_vectors = channels // width, -(-(channels % width) // lanes)
    parts = [(0, whole, tile.vectors, lanes), (whole * width, 1, channels % width // lanes, lanes)]
    parts += [(channels - channels % lanes, 1, 1, channels % lanes)]
    for index, (first, count, vectors, used) in enumerate(parts):
        if not count * vectors * used:
            continue
        start, stored = (0, tile.vectors) if index == 0 else (whole * width, last_vectors)
        out = packed.slice(0, start * padded_depth, count * stored * lanes * padded_depth)
        out = out.reshape(count, padded_depth // dot.depth, stored, dot.depth // dot.adjacent, lanes, dot.adjacent)
        out = out.slice(2, (first - start) // lanes, vectors).slice(4, 0, used)
        source = matrix.slice(0, first, count * vectors * used).reshape(count, vectors, used, depth)
        for member in range(min(dot.depth, depth)):
            length = len(range(member, depth, dot.depth))
            place = out.select(5, member % dot.adjacent).select(3, member // dot.adjacent).slice(1, 0, length)
            copy(place, source.slice(3, member, length, dot.depth).transpose([0, 3, 1, 2]))
    return packed, steps
