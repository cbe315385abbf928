"""What a layer's function works with: its inputs, its settings, its blobs and the graph."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from netkiln.formats.caffe.network import Spec
from netkiln.formats.caffe.schema import Message
from netkiln.model.graph import MISSING, Array, shape_of
from netkiln.ops.builder import GraphBuilder, Operand
from netkiln.passes.size import FIXED_SIZE
from netkiln.text import counted

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Weights:
    """The blobs of each layer by its unique name, and the file that they came from."""

    blobs: dict[str, list[Array]] = field(default_factory=dict)
    path: Path | None = None
    random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))
    # For fine-tuning: a layer that its blobs do not fit is listed here and goes without them, which is then no error.
    misfits: list[str] | None = None
    # `SavedLayer.is_snapshot`, by name.
    snapshots: dict[str, bool | None] = field(default_factory=dict)

    @property
    def is_for_training(self) -> bool:
        return self.misfits is not None


@dataclass(frozen=True)
class Blob:
    """A blob that a layer needs."""

    role: str
    # As Caffe stores it.
    shape: Shape
    # What stands in for it when it is missing; None for random values.
    placeholder: Callable[[], Array] | float | None = 0.0
    # As the graph holds it, where that differs.
    view: Shape | None = None


@dataclass
class Layer:
    spec: Spec
    inputs: Sequence[ir.Value]
    builder: GraphBuilder
    weights: Weights
    # For a BatchNorm, the Scale that completes it.
    partner: "Layer | None" = None
    # Filled by `blobs`, in Caffe's order. The writer finds the current weights by it.
    stored: list[tuple[Blob, ir.Value]] = field(default_factory=list)

    @property
    def message(self) -> Message:
        return self.spec.message

    @property
    def x(self) -> ir.Value:
        return self.bottoms(1)[0]

    @property
    def shape(self) -> Shape:
        """The first input's."""
        return shape_of(self.inputs[0])

    @property
    def marks(self) -> dict[str, str]:
        """Metadata for the node that holds this layer's blobs."""
        return {} if self.spec.name in self.weights.blobs else {MISSING: "weights"}

    def bottoms(self, *counts: int) -> Sequence[ir.Value]:
        given = len(self.inputs)
        self.require(given in counts, f"has {counted(given, 'bottom')}, and takes {_either(counts)}")
        return self.inputs

    def require(self, condition: object, problem: str, *advice: str) -> None:
        if not condition:
            raise self.spec.error(problem, *advice)

    def axis(self, axis: int) -> int:
        """An axis of the first input, counted from the front."""
        rank = len(self.shape)
        self.require(-rank <= axis < rank, f"has axis {axis}, and its input is {spelled(self.shape)}")
        return axis % rank

    def image_shape(self) -> Shape:
        """(channels, height, width) of the first input."""
        self.require(len(self.shape) == 4, f"needs an input of four axes, and gets {spelled(self.shape)}")
        return self.shape[1:]

    def node(self, op_type: str, *operands: Operand, part: str = "", **options: Any) -> ir.Node:
        """Adds the node that gives the layer's result or, named by `part`, a step towards it."""
        name = f"{self.spec.name}:{part}" if part else self.spec.name
        return self.builder.node(op_type, *operands, name=name, **options)

    def op(self, op_type: str, *operands: Operand, **options: Any) -> ir.Value:
        return self.node(op_type, *operands, **options).outputs[0]

    def fix_size(self) -> None:
        """Notes that the nodes hold at this size alone, so that another size means reading the prototxt again."""
        self.builder.graph.metadata_props[FIXED_SIZE] = self.spec.name

    def arrays(self, *blobs: Blob) -> list[Array]:
        """The layer's blobs from the caffemodel, or placeholders if it has none for this layer."""
        saved = self.weights.blobs.get(self.spec.name)
        if saved is None:
            return [self._placeholder(blob) for blob in blobs]
        if len(saved) != len(blobs) or not all(_fits(a.shape, b.shape) for a, b in zip(saved, blobs, strict=True)):
            if self.weights.misfits is not None:
                self.weights.misfits.append(self.spec.name)
                del self.weights.blobs[self.spec.name]
                return self.arrays(*blobs)
            needs = ", ".join(f"{blob.role} {spelled(blob.shape)}" for blob in blobs)
            raise self.spec.error(
                f"does not fit its weights in {self.weights.path}",
                f"It needs {needs}; the file has {', '.join(spelled(array.shape) for array in saved)}.",
                self._likely_reason(saved, blobs),
            )
        return [array.reshape(blob.shape) for array, blob in zip(saved, blobs, strict=True)]

    def constant(self, blob: Blob, array: Array) -> ir.Value:
        shape = blob.shape if blob.view is None else blob.view
        value = self.builder.constant(f"{self.spec.name}.{blob.role}", array.reshape(shape))
        self.stored.append((blob, value))
        return value

    def blobs(self, *blobs: Blob) -> list[ir.Value]:
        """`arrays`, as constants of the graph."""
        return [self.constant(blob, array) for blob, array in zip(blobs, self.arrays(*blobs), strict=True)]

    def _placeholder(self, blob: Blob) -> Array:
        self.builder.reserve(self.spec.place, blob.shape)
        if blob.placeholder is not None:
            return np.full(
                blob.shape, blob.placeholder() if callable(blob.placeholder) else blob.placeholder, np.float32
            )
        array = self.weights.random.random(blob.shape, np.float32)
        array -= 0.5
        array *= math.sqrt(24 / math.prod(blob.shape[1:]))  # He's variance of 2 / fan-in
        return array

    def _likely_reason(self, saved: list[Array], blobs: Sequence[Blob]) -> str:
        advice = "Use the prototxt that these weights were trained with."
        if len(saved) != len(blobs):
            has_bias_term = self.spec.type in ("Convolution", "Deconvolution", "InnerProduct", "Scale")
            return f"{'Its bias_term differs' if has_bias_term else 'They are from another fork'}. {advice}"
        if self.spec.type == "InnerProduct" and blobs[0].shape[0] in saved[0].shape[-2:]:
            return "This layer fixes the input's size: use the size that it was trained at."
        return f"{advice} To train a layer anew, rename it."


def spelled(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "1"


def _either(counts: Sequence[int]) -> str:
    return " or ".join(map(str, counts))


def _fits(saved: Shape, needed: Shape) -> bool:
    """Older files pad shapes with leading ones, and forks store a vector along different axes."""
    if math.prod(saved) != math.prod(needed):
        return False
    is_vector = all(sum(size != 1 for size in shape) <= 1 for shape in (saved, needed))
    return is_vector or (1,) * len(needed) + saved == (1,) * len(saved) + needed
