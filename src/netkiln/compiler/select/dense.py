"""Matrix products of float32 with wide vectors: kernels/dense.h."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from netkiln.compiler import structs
from netkiln.compiler.convolution import POINTWISE, Convolution
from netkiln.compiler.plan import ByRows, Call
from netkiln.compiler.select.arithmetic import Arithmetic, arithmetic_for
from netkiln.compiler.select.tiles import FIRST_LEVEL_CACHE, Candidate, panels, product_cycles, tiles
from netkiln.compiler.structs import Tile
from netkiln.compiler.targets import Target
from netkiln.compiler.tensor import Tensor, ceil_div, constant, round_up

# Each row of a tile takes a general register. Smaller layers than these gain by sizes that are constants.
_MAX_ROWS, _FEWEST_PIXELS, _LEAST_DEPTH = 8, 32, 32


def fits(convolution: Convolution, target: Target) -> bool:
    source, weights, residual = convolution.source, convolution.weights, convolution.epilogue.residual
    if target.lanes < 8 or convolution.window != POINTWISE or convolution.groups > 1 or convolution.epilogue.rounds:
        return False
    if not isinstance(weights, np.ndarray) or any(x.dtype != np.float32 for x in (weights, source, residual or source)):
        return False
    # A chain may give a link a single row, which must hold a tile. Light weights on large tensors gain by a chain.
    largest = 4 * max(source.size, convolution.out.size)
    if source.shape[2] < _MAX_ROWS and weights.nbytes <= target.cache_bytes // 4 < largest:
        return False
    images = [image for image in (convolution.out, source, residual) if image]
    is_flat = all(image.shape[1:] == source.shape[1:] and _pitch(image) for image in images)
    is_large = convolution.pixels >= _FEWEST_PIXELS and convolution.depth >= _LEAST_DEPTH
    return is_flat and is_large and source.is_adjacent(0) and convolution.filters >= 2 * target.lanes


def _pitch(image: Tensor) -> int:
    """From one pixel to the next, if that is the same for all; else 0."""
    column = image.reshaped((image.shape[0], image.shape[1] * image.shape[2]))
    return column.strides[1] if column else 0


def candidates(convolution: Convolution, target: Target) -> Iterator[Candidate]:
    """With the names and the packing of direct.py's, whose results they give in every bit."""
    arithmetic, depth, filters = arithmetic_for(target, np.dtype(np.float32)), convolution.depth, convolution.filters
    weight_bytes = 4 * round_up(filters, target.lanes) * depth
    streaming = weight_bytes / target.memory_bytes_per_cycle
    for tile in (tile for tile in tiles(arithmetic, filters) if tile.rows <= _MAX_ROWS):
        product = product_cycles(tile, arithmetic, convolution.pixels, depth, filters)
        cycles = max(product, streaming) + 0.05 * min(product, streaming)
        build = partial(_build, convolution, arithmetic, tile, cycles)
        yield Candidate(str(tile), cycles, weight_bytes, build, (tile.vectors, depth, depth))


def _build(convolution: Convolution, arithmetic: Arithmetic, tile: Tile, cycles: float) -> list[Call]:
    assert isinstance(convolution.weights, np.ndarray)
    target, out, depth = arithmetic.target, convolution.out, convolution.depth
    packed = np.concatenate([*panels(convolution.weights[:, :, 0, 0], tile, target.lanes)], None)
    fields, operands = arithmetic.bind(convolution, constant(packed))
    epilogue = next(field for field in fields if isinstance(field, structs.Epilogue))
    # Only that there is a residual is shared.
    epilogue = replace(epilogue, residual=epilogue.residual and structs.Image(epilogue.residual.type, 0, 0, 1, 0, 0, 0))
    is_far, width = packed.nbytes > target.cache_bytes // 2, tile.vectors * target.lanes
    # A block's input stays in cache while every panel passes over it. Near weights allow short blocks.
    room = target.cache_bytes // 2 // depth if is_far else FIRST_LEVEL_CACHE // 2 // (depth + convolution.filters)
    block = min(max(ceil_div(room // 4, tile.rows), 10 if is_far else 4), convolution.pixels // tile.rows)
    whole_panels, last = divmod(convolution.filters - 1, width)
    form = structs.DenseTiles(out.dtype, epilogue, tile, last + 1, is_far * ceil_div(4 * width, block))
    pitches = (_pitch(image) if image else 0 for image in (convolution.source, out, convolution.epilogue.residual))
    layer = structs.Dense(form, convolution.pixels, 0, depth, whole_panels + 1, block, *pitches)
    call = Call(layer, operands, cycles, variant=str(tile))
    linked = replace(call, layer=replace(layer, per_row=out.shape[2]))
    return [replace(call, by_rows=ByRows(convolution.rows, lambda _: linked) if out.shape[2] >= tile.rows else None)]
