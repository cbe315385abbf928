"""A convolution as lowering hands it to kernel selection: what to compute, not yet how."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from netkiln.compiler.calls import rows_of
from netkiln.compiler.plan import Rows
from netkiln.compiler.rescaling import Rescaling
from netkiln.compiler.structs import IDENTITY, Function
from netkiln.compiler.tensor import Tensor
from netkiln.model.graph import Array
from netkiln.model.half_sums import HalfSums
from netkiln.model.windows import Window


@dataclass(frozen=True, eq=False)
class Epilogue:
    """What follows the sums, in this order. Arrays have one value per output channel."""

    bias: Array
    first: Function = IDENTITY
    affine: tuple[Array, Array] | None = None
    residual: Tensor | None = None
    last: Function = IDENTITY
    # For float32 weights: the input is rounded to BF16 as it is read. Weights of bfloat16 imply that.
    rounds: bool = False
    # For integers, in place of all but the bias.
    rescaling: Rescaling | None = None
    # For integers that finish as floats do: what a sum is multiplied by before all else.
    units: Array | None = None
    # For integers: the zero points of the input, and of weights that the network computes.
    input_zero: int = 0
    weights_zero: int = 0


@dataclass(frozen=True, eq=False)
class Convolution:
    """Tensors are images of channels, rows and columns, perhaps in a batch. The output's channels are adjacent."""

    out: Tensor
    source: Tensor
    # [output channel][input channel of its group][row][column]. A Tensor is a matrix that the network computes,
    # as [output channel][row, column and input channel].
    weights: Array | Tensor
    window: Window
    groups: int
    epilogue: Epilogue
    half_sums: HalfSums = HalfSums.NONE

    @property
    def rows(self) -> tuple[Rows | None, ...]:
        """How a chain goes down each operand."""
        residual = rows_of(self.epilogue.residual) if self.epilogue.residual else None
        return rows_of(self.out), rows_of(self.source, self.window), None, None, residual

    @cached_property
    def has_nibbles(self) -> bool:
        """Whether the weights fit four bits."""
        weights = self.weights
        return (
            isinstance(weights, np.ndarray) and weights.dtype == np.int8 and -8 <= weights.min() <= weights.max() <= 7
        )

    @property
    def signature(self) -> str:
        """All that the choice of a kernel rests on, but for the weights' values."""
        window, residual = self.window, self.epilogue.residual
        images = (f"{t.dtype}{list(t.shape)}/{list(t.strides)}" for t in (self.source, self.out, residual) if t)
        geometry = (
            f"kernel {window.kernel} strides {window.strides} dilations {window.dilations} pads {window.pads_begin}"
        )
        return f"{' '.join(images)} {geometry} groups {self.groups} {self.weights.dtype}".replace(", ", ",")

    @property
    def depth(self) -> int:
        """Input channels per group."""
        return self.source.shape[0] // self.groups

    @property
    def filters(self) -> int:
        """Output channels per group."""
        return self.out.shape[0] // self.groups

    @property
    def pixels(self) -> int:
        return self.out.shape[1] * self.out.shape[2]

    @property
    def taps(self) -> int:
        return self.window.kernel[0] * self.window.kernel[1]

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.depth == self.filters == 1

    def reach(self, axis: int, outputs: int) -> int:
        """The input rows (axis 0) or columns (axis 1), padding included, that this many outputs read."""
        window = self.window
        return (outputs - 1) * window.strides[axis] + (window.kernel[axis] - 1) * window.dilations[axis] + 1

    @property
    def is_padded(self) -> bool:
        return any(self.window.pads_begin) or any(
            self.reach(axis, self.out.shape[axis + 1]) > self.source.shape[axis + 1] for axis in (0, 1)
        )


POINTWISE = Window((1, 1), (1, 1), (1, 1), (0, 0), (0, 0))
