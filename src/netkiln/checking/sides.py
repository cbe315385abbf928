"""One side of a comparison: a Model, and what each tensor that its engines store stands for."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from netkiln.checking.agreement import Precision
from netkiln.compress.fp16 import is_fp16, scales_of
from netkiln.compress.fp16.record import read_record
from netkiln.model import Model
from netkiln.model.bfloat16 import has_bfloats, is_bfloat_cast
from netkiln.model.graph import Array, dtype_of, name_of, shape_of
from netkiln.passes.editor import is_used
from netkiln.passes.integer import is_quantized, to_integer
from netkiln.passes.integer.grids import Grid
from netkiln.passes.integer.true_units import true_grids


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A tensor as an engine stores it."""

    value: ir.Value
    # The name of the FP32 tensor that it stands for, and the layer that gives it; None for an input.
    tensor: str
    layer: ir.Node | None
    # Floats hold their true value times `scale`; integers that stand for real values have a grid.
    scale: float = 1.0
    grid: Grid | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.value)

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtype_of(self.value)

    def to_true(self, array: Array) -> Array:
        if self.grid:
            return self.grid.real(array).astype(np.float32)
        if self.dtype.kind != "f":
            return array
        with np.errstate(over="ignore"):
            floats = array.astype(np.float32, copy=False)
            return floats if self.scale == 1 else np.asarray(floats / np.float32(self.scale))

    def from_true(self, array: Array) -> Array:
        if self.grid:
            return self.grid.integers(array)
        with np.errstate(over="ignore"):
            return array if self.scale == 1 else np.asarray(array * np.float32(self.scale))


@dataclass(frozen=True, eq=False)
class Side:
    model: Model
    precision: Precision
    # By the names that `Engine.trace` yields, in the order of computing. No two stand for the same tensor.
    stored: Mapping[str, StoredTensor]

    def true_tensors(self, inputs: Iterable[Array], trace: Iterable[tuple[str, Array]]) -> dict[str, Array]:
        """A run's inputs and tensors in their true scale, by the FP32 names."""
        tensors = dict(zip(self.model.input_shapes, inputs, strict=True))
        for name, array in trace:
            if stored := self.stored.get(name):
                tensors[stored.tensor] = stored.to_true(array)
        return tensors

    def replacing(self, tensors: Mapping[str, Array]) -> "Replacements":
        """The reverse of `true_tensors`, for `Engine.trace`."""
        return Replacements((entry, tensors[entry.tensor]) for entry in self.stored.values() if entry.tensor in tensors)


class Replacements(Mapping[str, Array]):
    """True values as `Engine.trace` takes them. Each is converted when it is read, so that no copies pile up."""

    def __init__(self, true_values: Iterable[tuple[StoredTensor, Array]]) -> None:
        self._entries = {name_of(stored.value): (stored, array) for stored, array in true_values}

    def __getitem__(self, name: str) -> Array:
        stored, array = self._entries[name]
        return stored.from_true(array.reshape(stored.shape))

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def side_of(model: Model) -> Side:
    if is_quantized(model):
        return _integer_side(model)
    # The tensors, and the nodes, that only change another tensor's type or scale.
    casts = (node for node in model.graph if is_bfloat_cast(node) and not node.outputs[0].is_graph_output())
    copies = {*read_record(model.graph).copies, *(name_of(node.outputs[0]) for node in casts)}
    scales, stored = scales_of(model), {}
    for value in _computed(model.graph):
        name, layer = name_of(value), value.producer()
        while layer is not None and layer.name in copies and layer.inputs[0] is not None:
            layer = layer.inputs[0].producer()
        if name not in copies:
            stored[name] = StoredTensor(value, name, layer, scales.get(name, 1.0))
    return Side(model, precision_of(model), stored)


def _integer_side(model: Model) -> Side:
    integer, grids = to_integer(model), true_grids(model)
    stored: dict[str, StoredTensor] = {}
    for value in _computed(integer.graph):
        name, layer = name_of(value), value.producer()
        tensor, grid = grids.get(name, (name, None))
        assert layer is not None and layer.inputs[0] is not None
        if layer.op_type == "QuantizeLinear":
            layer = layer.inputs[0].producer()
        elif layer.op_type == "DequantizeLinear" and not value.is_graph_output():
            continue
        # Of a float tensor and its integers, the integers are what later layers see.
        if grid or (tensor not in stored and dtype_of(value) not in (np.uint8, np.uint16)):
            stored[tensor] = StoredTensor(value, tensor, layer, grid=grid)
    order = {value: index for index, value in enumerate(_computed(integer.graph))}
    entries = sorted(stored.values(), key=lambda entry: order[entry.value])
    return Side(model, "int8", {name_of(entry.value): entry for entry in entries})


def _computed(graph: ir.Graph) -> Iterator[ir.Value]:
    """The tensors that depend on an input and that an output depends on."""
    needed = set(graph.outputs)
    for node in reversed(graph):
        if not needed.isdisjoint(node.outputs):
            needed.update(value for value in node.inputs if value is not None)
    varying = set(graph.inputs)
    for node in graph:
        if not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
            yield from (value for value in node.outputs if value in needed and is_used(value) and all(shape_of(value)))


def precision_of(model: Model) -> Precision:
    if is_quantized(model):
        return "int8"
    return "fp16" if is_fp16(model) else "bf16" if has_bfloats(model.graph) else "fp32"
