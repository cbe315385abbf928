"""What a cell's function works with: its settings, its inputs and the graph."""

import dataclasses
import difflib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir
from numpy.random import Generator

from netkiln.data.ini import Section
from netkiln.errors import UnsupportedError
from netkiln.model.graph import Array, integers, shape_of
from netkiln.ops.builder import GraphBuilder, Operand

# Node metadata, JSON: the Mark of the node that stands for a cell.
CELL = "netkiln.n2d2.cell"

# The range of a key that counts channels or pixels.
MOST_CHANNELS = 2**20
MOST_PIXELS = 2**15
# The types of cell that have weights.
WEIGHTED = ("Conv", "Deconv", "Fc", "BatchNorm")

# Read only for training, or shared through a ConfigSection with cells of other types.
_PASSED_OVER = re.compile(
    r"\$.*|ConfigSection.*|(Solvers|\w+Solver)(\..*)?|\w+Filler(\..*)?|BackPropagate|DataType|NoBias|Epsilon"
    r"|MovingAverageMomentum|Dropout|AlignCorners|WeightsExport(Format|Flip)|Q(Weight|Act).*"
    r"|ActivationFunction\.(Quantization(Levels|Delay)|MovingAverage|MA_Window|EMA_Alpha|Log2Rounding(Rate|Power))"
)


@dataclass(frozen=True)
class Mark:
    """The cell's type, and how its weights lie in their file."""

    type: str
    outputs_last: bool = False
    flipped: bool = False
    # The height and width of a kernel, or of the map that an Fc reads, where the file has it transposed.
    turned: Sequence[int] = ()

    @property
    def metadata(self) -> dict[str, str]:
        return {CELL: json.dumps(dataclasses.asdict(self))}


def mark_of(node: ir.Node) -> Mark | None:
    return Mark(**json.loads(node.metadata_props[CELL])) if CELL in node.metadata_props else None


def with_config(section: Section) -> Section:
    """A section's own keys, over those of the sections that its ConfigSection lists."""
    model = section.text("Model", section.ini.top.text("DefaultModel", "Frame"))
    key = f"ConfigSection({model})" if f"ConfigSection({model})" in section else "ConfigSection"
    merged = dataclasses.replace(section, entries={}, was_read=set(section.was_read), asked=set())
    for name in section.names(key):
        if name not in section.ini.sections:
            raise section.error(f"has {key}={name}, and there is no such section", key=key)
        merged.entries |= section.ini.sections[name].entries
    merged.entries |= section.entries
    return merged


def refuse_unread(settings: Section, kind: str, known: tuple[str, ...] = ()) -> None:
    """A key that nothing read is a misspelling, or changes the result in a way that netkiln does not know."""
    for key in settings.entries:
        if key not in settings.was_read and key not in known and not _PASSED_OVER.fullmatch(key):
            close = difflib.get_close_matches(key, settings.asked - settings.entries.keys(), n=1, cutoff=0.75)
            advice = f"Did you mean {close[0]}?" if close else "Remove it if it does not change the result."
            raise settings.error(f"has {key}, which netkiln does not read in {kind}", advice, key=key)


@dataclass
class Cell:
    settings: Section
    type: str
    # By the parents' names, in the order of Input.
    inputs: list[tuple[str, ir.Value]]
    builder: GraphBuilder
    random: Generator
    # The weights, where there are any.
    folder: Path | None = None
    # Whether an Unpool wants this Pool's positions; and for an Unpool, that Pool's node.
    keeps_positions: bool = False
    pool: ir.Node | None = None
    # The node that has the cell's name.
    main: ir.Node | None = field(default=None, init=False)

    @property
    def outputs(self) -> int:
        return self.settings.integer("NbOutputs", least=1, most=MOST_CHANNELS)

    @property
    def channels(self) -> int:
        return sum(image_shape(value)[0] for _, value in self.inputs)

    def require(self, condition: object, problem: str, *advice: str, key: str = "") -> None:
        if not condition:
            raise self.settings.error(problem, *advice, key=key)

    def refusal(self, what: str, *advice: str, key: str = "") -> Exception:
        return self.settings.error(f"{what}, which is not supported", *advice, key=key, kind=UnsupportedError)

    def joined(self, *, image: bool = False) -> ir.Value:
        """The inputs, concatenated. An Fc's output has two axes; `image` makes sure of four."""
        values = [value for _, value in self.inputs]
        if image or len({len(shape_of(value)) for value in values}) > 1:
            values = list(map(self.as_image, values))
        sizes = [f"{name} is {image_shape(value)[2]}x{image_shape(value)[1]}" for name, value in self.inputs]
        self.require(len({shape_of(value)[2:] for value in values}) == 1, "has inputs of different sizes", *sizes)
        return values[0] if len(values) == 1 else self.step("concat", "Concat", *values, axis=1)

    def as_image(self, value: ir.Value) -> ir.Value:
        return value if len(shape_of(value)) == 4 else self.step("image", "Reshape", value, integers(0, -1, 1, 1))

    def pair(self, name: str, axes: tuple[str, str], default: int | None, *, least: int = 1) -> tuple[int, int]:
        """(height, width) of a setting. Files give it as NAMEDims, width first; as one value; or axis by axis."""
        limits, single = {"least": least, "most": MOST_PIXELS}, name if default is not None else f"{name}Size"
        if f"{name}Dims" in self.settings:
            values = self.settings.integers(f"{name}Dims", **limits)
            if len(values) != 2:
                raise self.refusal(f"has {len(values)} values in {name}Dims, not two", key=f"{name}Dims")
        elif single in self.settings:
            values = [self.settings.integer(single, **limits)] * 2
        else:
            values = [self.settings.integer(name + axis, default, **limits) for axis in axes]
        return values[1], values[0]

    def step(self, part: str, op_type: str, *operands: Operand, **attributes: Any) -> ir.Value:
        """Adds a node before or after the main one."""
        return self.builder.op(op_type, *operands, name=f"{self.settings.name}:{part}", **attributes)

    def op(self, op_type: str, *operands: Operand, metadata: dict[str, str] | None = None, **options: Any) -> ir.Value:
        """Adds the main node."""
        metadata = Mark(self.type).metadata | (metadata or {})
        self.main = self.builder.node(op_type, *operands, name=self.settings.name, metadata=metadata, **options)
        return self.main.outputs[0]

    def constant(self, role: str, array: Array) -> ir.Value:
        return self.builder.constant(f"{self.settings.name}.{role}", array)

    def reserve(self, shape: tuple[int, ...]) -> None:
        self.builder.reserve(f"{self.settings.place}: [{self.settings.name}]", shape)


def image_shape(value: ir.Value) -> tuple[int, ...]:
    """(channels, height, width), as N2D2 sees every output."""
    return (*shape_of(value), 1, 1, 1)[1:4]
