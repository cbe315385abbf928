"""What the convolution kernels share: candidates, register tiles, their cost, and panels of weights."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

import numpy as np

from netkiln.compiler.convolution import Convolution
from netkiln.compiler.plan import Call, Constants
from netkiln.compiler.targets import Dot, Target
from netkiln.compiler.tensor import Tensor, ceil_div, constant
from netkiln.model.graph import Array

CACHE_LINE, FIRST_LEVEL_CACHE = 64, 32 * 1024
FLOATS = Dot("float", depth=1, adjacent=1, taps=1, unit_bytes=4)
# As in base.h.
_MAX_ROWS, _MAX_VECTORS = 12, 4


class Packer:
    """Packs each array once for each layout, however many convolutions use it."""

    def __init__(self) -> None:
        # Keeping the source alive keeps its id its own.
        self._packed: dict[Hashable, tuple[Array, Tensor]] = {}

    def pack(self, weights: Array, layout: Hashable, make: Callable[[], Array]) -> Tensor:
        key = id(weights), layout
        if key not in self._packed:
            self._packed[key] = weights, constant(make())
        return self._packed[key][1]


@dataclass(frozen=True)
class Candidate:
    """One way to compute a convolution. A cycle is the time of two vector multiply-adds."""

    # Tells it from the convolution's other candidates.
    name: str
    cycles: float
    weight_bytes: int
    build: Callable[[Convolution, Packer], list[Call]]


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int

    def __str__(self) -> str:
        return f"tile {self.rows}x{self.vectors}"

    def describe(self) -> Constants:
        return {"rows": self.rows, "vectors": self.vectors}


def tiles(target: Target, dot: Dot, channels: int) -> Iterator[Tile]:
    """Every tile whose sums, weights and pixels fit the registers."""
    registers = target.registers if dot is FLOATS else target.integer_registers
    for vectors in range(1, min(_MAX_VECTORS, ceil_div(channels, target.lanes)) + 1):
        for rows in range(1, _MAX_ROWS + 1):
            pixels = rows + 1 if target.holds_rows else dot.spare
            if (rows + dot.weight_registers) * vectors + pixels <= registers:
                yield Tile(rows, vectors)


def product_cycles(tile: Tile, target: Target, dot: Dot, rows: int, steps: int, channels: int) -> float:
    """The time for a product of `rows` pixels by `channels` channels in `steps` steps, with everything in cache."""

    def panel(vectors: int) -> float:
        sums, loads = tile.rows * vectors, tile.rows + vectors
        if target.lanes == 1:
            # Small cores overlap nothing.
            step = (sums * dot.cost + loads * (2 * dot.weight_registers - 0.5) + 1) / 2
        else:
            # Bound by two multiply-adds a cycle, by two loads a cycle, or by a multiply-add's latency.
            step = max(sums * dot.cost / 2, loads / 2, 4.5) + 0.12 * loads + 0.25 * vectors * (dot.name == "pairs")
        # Integers are narrowed four vectors at a time, and three take as long.
        finishing = sums if dot is FLOATS else 2.5 * sums + (2 * tile.rows if vectors == 3 else 0)
        return steps * step + finishing + 8 if vectors else 0

    whole, rest = divmod(ceil_div(channels, target.lanes), tile.vectors)
    return ceil_div(rows, tile.rows) * (whole * panel(tile.vectors) + panel(rest))


def prefetch_step(bytes_per_step: int, passes: int) -> int:
    """How far to fetch ahead per step, so that the passes over one panel bring in the whole of the next."""
    return ceil_div(bytes_per_step, passes)


def panels(matrix: Array, tile: Tile, lanes: int) -> Iterator[Array]:
    """Cuts the first axis, the output channels, into panels, and makes it each panel's last axis."""
    width = tile.vectors * lanes
    for start in range(0, len(matrix), width):
        panel = np.moveaxis(matrix[start : start + width], 0, -1)
        if missing := -panel.shape[-1] % lanes:
            panel = np.pad(panel, [(0, 0)] * (panel.ndim - 1) + [(0, missing)])
        yield panel


def in_steps(panel: Array, dot: Dot, lanes: int) -> Array:
    """[run][input channel][output channel], flat in the order that steps read it. Each run is filled up with zeros."""
    if missing := -panel.shape[-2] % dot.depth:
        panel = np.pad(panel, [(0, 0)] * (panel.ndim - 2) + [(0, missing), (0, 0)])
    split = panel.reshape(-1, dot.depth // dot.adjacent, dot.adjacent, panel.shape[-1] // lanes, lanes)
    return split.transpose(0, 3, 1, 4, 2).ravel()
