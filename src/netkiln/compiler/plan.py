"""The Plan: a Model as a list of kernel calls on placed memory. Everything in the C follows from it."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from netkiln.compiler.structs import Driver, Layer, Winograd
from netkiln.compiler.targets import Target
from netkiln.compiler.tensor import Buffer, Tensor

ArithmeticName = Literal["float", "half", "bfloat", "integer"]
# The entries beside that of floats. int8: with the signed tensors of the source. rows: fed by the pixel entry.
EntryName = Literal["integer", "int8", "rows"]
Operands = tuple[Tensor | None, ...]


@dataclass(frozen=True)
class Rows:
    """How a call goes down one operand: its output row y reads `reach` rows from y * stride - pad."""

    height: int
    row_bytes: int
    stride: int = 1
    pad: int = 0
    reach: int = 1


@dataclass(frozen=True)
class ByRows:
    """What a call needs to be a link of a chain."""

    # For its first operands; None for one that is only read whole.
    rows: tuple[Rows | None, ...]
    # The same call, for tasks of at most this many rows.
    call: Callable[[int], "Call"]
    # Tasks start at a multiple of this many rows.
    unit: int = 1


@dataclass(frozen=True)
class Call:
    """A kernel with its constants, called once for each item of the operands' batch. The first one is the output."""

    layer: Layer
    operands: Operands
    # An item's rough cost, which steers planning and decides whether threads are worth waking. 0 is one thread.
    cycles: float
    scratch_bytes: int = 0
    # What was chosen within the kernel, for people to read.
    variant: str = ""
    arithmetic: ArithmeticName = "float"
    # Whether the output may take the memory of an input that is laid out alike.
    in_place: bool = False
    by_rows: ByRows | None = None
    # What other entries call instead, where this call reads or writes the caller's floats.
    stand_ins: "Mapping[EntryName, Call]" = field(default_factory=dict, hash=False)
    # Only for a chain, whose operands are all those of its links that exist whole.
    chain: "Chain | None" = None

    @property
    def kernel(self) -> str:
        """Its name in reports."""
        is_other = isinstance(self.layer, Driver) and self.arithmetic != "float"
        return f"{self.arithmetic}_" * is_other + self.layer.name

    @property
    def out(self) -> Tensor:
        assert self.operands[0] is not None
        return self.operands[0]

    @property
    def batch(self) -> int:
        return max(math.prod(axis.size for axis in tensor.batch) for tensor in self.operands if tensor)

    def in_entry(self, entry: EntryName | None) -> "Call":
        return self.stand_ins.get(entry, self.stand_ins.get("integer", self)) if entry else self

    def unchained(self) -> list["Call"]:
        """A chain's links, or else this call alone."""
        return [link.call for link in self.chain.links] if self.chain else [self]

    def parts(self) -> Iterator["Call"]:
        """The calls of kernels that this one stands for, in any entry."""
        for call in self.unchained():
            yield from (call, *call.stand_ins.values())


@dataclass(frozen=True)
class Link:
    call: Call
    rows: tuple[Rows | None, ...]
    # Output rows at a time.
    chunk: int
    unit: int
    layers: tuple[str, ...]


@dataclass(frozen=True)
class Line:
    """A few rows of a buffer, in scratch."""

    offset: int
    row_bytes: int
    capacity: int


@dataclass(frozen=True)
class Chain:
    """Calls that run depth first, as kernels/chain.h describes."""

    links: tuple[Link, ...]
    lines: Mapping[Buffer, Line]
    line_bytes: int


@dataclass(frozen=True)
class Step:
    call: Call
    # The layers that this step computes or helps to compute, by their authors' names.
    layers: tuple[str, ...]
    # The values that can be read once this step has run.
    taps: Mapping[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Port:
    """An input or output: a dense tensor in the caller's memory."""

    name: str
    tensor: Tensor
    # In the integer entry: real value = (integer - zero) * scale, with one pair, or one per position along `axis`.
    scales: tuple[float, ...] = ()
    zeros: tuple[float, ...] = ()
    axis: int = 0


@dataclass(frozen=True)
class Entry:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]


@dataclass(frozen=True)
class Plan:
    target: Target
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    steps: tuple[Step, ...]
    # Where each buffer starts in the arena or the weights, in bytes.
    offsets: Mapping[Buffer, int]
    activation_bytes: int
    scratch_bytes: int  # per thread, after the activations
    weight_bytes: int
    entries: Mapping[EntryName, Entry] = field(default_factory=dict)
    seeded_weights: bool = False

    @property
    def integer_inputs(self) -> tuple[Port, ...]:
        return self.entries["integer"].inputs if self.entries else ()

    @property
    def integer_outputs(self) -> tuple[Port, ...]:
        return self.entries["integer"].outputs if self.entries else ()

    def arena_bytes(self, threads: int = 1) -> int:
        return self.activation_bytes + threads * self.scratch_bytes

    @property
    def stack_bytes(self) -> int:
        """The most that a run takes of each thread's stack, when optimised. Winograd keeps a tile there."""
        has_tiles = any(isinstance(call.layer, Winograd) for step in self.steps for call in step.call.parts())
        vectors = 64 + 128 * has_tiles + 64 * (self.target.vectors == "sse2")  # Its sums do not fit its registers.
        return 1024 + 4 * self.target.lanes * vectors + 1024 * (not self.target.is_bare_metal)

    def offset_of(self, tensor: Tensor) -> int:
        """In bytes, from the start of the tensor's space."""
        return self.offsets.get(tensor.buffer, 0) + tensor.offset * tensor.dtype.itemsize
