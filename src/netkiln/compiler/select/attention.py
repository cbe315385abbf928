"""The register tile and the blocks of kernels/attention.h and integer_attention.h."""

from dataclasses import dataclass, replace

import numpy as np

from netkiln.compiler import structs
from netkiln.compiler.plan import Call, Operands
from netkiln.compiler.select.arithmetic import arithmetic_for
from netkiln.compiler.select.tiles import FIRST_LEVEL_CACHE, product_cycles, tiles
from netkiln.compiler.structs import IDENTITY, Function, Tile
from netkiln.compiler.targets import Target
from netkiln.compiler.tensor import Tensor, ceil_div, round_up
from netkiln.model.bfloat16 import BFLOAT16
from netkiln.model.integer import ATTENTION_CHUNK

# For one vector of scores: its maximum, its exponential and their sum.
_SOFTMAX_CYCLES = 8
# In a chunk. The sums are loaded and stored once for each.
_FEWEST_KEYS = 64


@dataclass(frozen=True, eq=False)
class Attention:
    """What to compute, not yet how. The operands are the kernel's, and their batch holds the heads and windows."""

    operands: Operands
    scores: structs.Scores

    @property
    def out(self) -> Tensor:
        assert self.operands[0] is not None
        return self.operands[0]

    def call(self, target: Target) -> Call:
        out, query, key, values, bias, mask = (
            structs.Matrix(t.dtype, *t.strides) if t else None for t in self.operands
        )
        assert out and query and key and values and self.operands[2]
        (queries, value_depth), (keys, depth) = self.out.shape, self.operands[2].shape
        rounds = key.type == BFLOAT16
        arithmetic = arithmetic_for(target, BFLOAT16 if rounds and target.bfloats else np.dtype(np.float32))

        def cycles(tile: Tile) -> float:
            width = tile.vectors * target.lanes

            def product(rows: int, length: int) -> float:
                (whole, rest), steps = divmod(rows, tile.rows), ceil_div(length, arithmetic.dot.depth)
                parts = (tile, whole * tile.rows), (Tile(rest, tile.vectors), rest)
                return sum(product_cycles(part, arithmetic, count, steps, width) for part, count in parts if count)

            block = product(keys, depth) + product(value_depth, keys) + _SOFTMAX_CYCLES * keys * tile.vectors
            return ceil_div(queries, width) * block

        tile = min(tiles(arithmetic, queries), key=cycles)
        width = tile.vectors * target.lanes
        # A chunk's scores, keys and values are read again and again.
        room = min(FIRST_LEVEL_CACHE, target.cache_bytes // 4) // (4 * (width + depth + value_depth))
        chunk = min(keys, round_up(max(room, _FEWEST_KEYS), tile.rows))
        widened = max(depth * (key.type != np.float32), value_depth * (values.type != np.float32 or rounds))
        scratch = 4 * (width * (depth + value_depth + chunk) + chunk * widened)
        cap = Function("tanh") if self.scores.cap else IDENTITY
        sizes = queries, keys, depth, value_depth, chunk
        terms = bias, mask, bool(bias), bool(mask)
        layer = structs.Attention(out, query, key, values, *terms, *sizes, tile, self.scores, cap)
        return Call(layer, self.operands, cycles(tile), scratch, str(tile))


@dataclass(frozen=True, eq=False)
class IntegerAttention(Attention):
    # Of the queries, keys and values.
    zeros: tuple[int, int, int]
    shift: int

    def call(self, target: Target) -> Call:
        out, query, key, values = (structs.Matrix(t.dtype, *t.strides) for t in self.operands[:4] if t)
        assert self.operands[2]
        (queries, value_depth), (keys, depth) = self.out.shape, self.operands[2].shape
        arithmetic = replace(arithmetic_for(target, np.dtype(np.int16)), finishing=(1, 2, 3, 4))

        def cycles(tile: Tile) -> float:
            width = tile.vectors * target.lanes
            products = ((keys, depth), (value_depth, keys))
            block = sum(product_cycles(tile, arithmetic, rows, ceil_div(n, 2), width) for rows, n in products)
            return ceil_div(queries, width) * (block + _SOFTMAX_CYCLES * keys * tile.vectors)

        tile = min((tile for tile in tiles(arithmetic, queries) if tile.rows <= keys), key=cycles)
        columns, width = round_up(value_depth, tile.rows), tile.vectors * target.lanes
        words = width * (depth + columns + keys) + keys * ceil_div(depth, 2) + ceil_div(keys, 2) * columns
        sizes = queries, keys, depth, value_depth, ATTENTION_CHUNK
        shapes = structs.Attention(
            out, query, key, values, None, None, False, False, *sizes, tile, self.scores, IDENTITY
        )
        layer = structs.IntegerAttention(shapes, *self.zeros, self.shift, arithmetic.dot.adjacent == 2)
        return Call(layer, self.operands, cycles(tile), 4 * (words + target.lanes), str(tile), "integer")
