"""Look-up tables: for any element-wise function of one quantized tensor, and for Softmax."""

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from netkiln.model.graph import Array, absorb, attribute, constant_of, dtype_of, shape_of
from netkiln.ops import TABULATED
from netkiln.passes.integer.fixed_point import INT32_MAX
from netkiln.passes.integer.functions import apply
from netkiln.passes.integer.grids import Grid, activation, real_constant, stored
from netkiln.passes.integer.rewriter import Rewriter

_SOFTMAX_ONE = 2**16


def fits_table(array: Array, shape: tuple[int, ...]) -> bool:
    """Whether an array that broadcasts to `shape` varies along the channels at most."""
    aligned = (1,) * (len(shape) - array.ndim) + array.shape
    return array.size == 1 or (len(shape) > 1 and array.size == aligned[1])


@dataclass
class _Tabulation:
    """Evaluates values for all 256 integers of their one source, which lie along the first axis."""

    shape: tuple[int, ...]
    # Whether to look behind a table that an earlier match made. Other tools quantize between Sigmoid and Mul.
    through_tables: bool
    source: ir.Value | None = None
    layers: list[ir.Node] = field(default_factory=list)
    known: dict[ir.Value, Array | None] = field(default_factory=dict)

    def real(self, value: ir.Value) -> Array | None:
        if value not in self.known:
            self.known[value] = self._compute(value)
        return self.known[value]

    def _compute(self, value: ir.Value) -> Array | None:
        if (array := real_constant(value)) is not None:
            return array if fits_table(array, self.shape) else None
        if shape_of(value) != self.shape or dtype_of(value).kind != "f":
            return None
        if found := stored(value):
            usable = found.grid.dtype == np.uint8 and fits_table(found.grid.scale, self.shape)
            integers = self._integers(found.value) if usable else None
            return None if integers is None else found.grid.real(integers)
        node = value.producer()
        if node is None or node.op_type not in TABULATED or attribute(node, "training_mode"):
            return None
        inputs = [operand for operand in node.inputs if operand is not None]
        arrays = []
        for operand in inputs[:1] if node.op_type == "BatchNormalization" else inputs:
            if (array := self.real(operand)) is None:
                return None
            arrays.append(array)
        self.layers.append(node)
        return apply(node, arrays)

    def _integers(self, value: ir.Value) -> Array | None:
        node, trailing = value.producer(), [1] * (len(self.shape) - 2)
        if self.through_tables and node is not None and node.op_type == "IntegerLookup" and node.inputs[0]:
            value, table = node.inputs[0], np.asarray(constant_of(node.inputs[1]))
            self.layers += [] if node in self.layers else [node]
        else:
            table = np.arange(256)
        if self.source not in (None, value):
            return None
        self.source = value
        return table.T.reshape(256, -1, *trailing)


def match_lookup(rewriter: Rewriter, quantize: ir.Node, grid: Grid) -> bool:
    value = quantize.inputs[0]
    assert value is not None
    if (found := stored(value)) and found.grid.same_as(grid):
        return _pass_on(rewriter, quantize, found.value)
    if grid.dtype not in (np.uint8, np.uint16) or not fits_table(grid.scale, shape_of(value)):
        return False
    for through_tables in (False, True):
        tabulation = _Tabulation(shape_of(value), through_tables)
        real = tabulation.real(value)
        if real is None or tabulation.source is None:
            continue
        table = grid.integers(real).reshape(256, -1).T
        table = table[0] if (table == table[0]).all() else table
        is_identity = grid.dtype == np.uint8 and np.array_equal(table, np.arange(256))
        if not (is_identity and _pass_on(rewriter, quantize, tabulation.source, tabulation.layers)):
            rewriter.replace(quantize, tabulation.layers, "IntegerLookup", [tabulation.source, table])
        return True
    return False


def _pass_on(rewriter: Rewriter, quantize: ir.Node, source: ir.Value, layers: list[ir.Node] | None = None) -> bool:
    """Removes a QuantizeLinear that gives back the integers that there were."""
    output = quantize.outputs[0]
    if output.is_graph_output():
        rewriter.replace(quantize, layers or [], "Identity", [source])
        return True
    if producer := source.producer():
        for layer in layers or []:
            absorb(producer, layer)
    if source in rewriter.unnamed:
        rewriter.unnamed.remove(source)
        rewriter.take_over(output, source)
    else:
        output.replace_all_uses_with(source)
    rewriter.graph.remove(quantize, safe=True)
    return True


def softmax_fits(node: ir.Node) -> bool:
    return shape_of(node.inputs[0])[int(attribute(node, "axis", -1))] * _SOFTMAX_ONE <= INT32_MAX


def match_softmax(rewriter: Rewriter, quantize: ir.Node, grid: Grid) -> bool:
    node = quantize.inputs[0].producer() if quantize.inputs[0] is not None else None
    if node is None or node.op_type != "Softmax" or not grid.is_scalar or grid.dtype not in (np.uint8, np.uint16):
        return False
    source = activation(node.inputs[0])
    if source is None or not softmax_fits(node) or not 0 < 256 / grid.scale <= INT32_MAX:
        return False
    table = np.rint(_SOFTMAX_ONE * np.exp(-np.arange(256) * source.grid.scale)).astype(np.int32)
    rewriter.replace(
        quantize,
        [node],
        "IntegerSoftmax",
        [source.value, table],
        axis=attribute(node, "axis", -1) % len(shape_of(source.value)),
        multiplier=round(256 / float(grid.scale)),
        y_zero=int(grid.zero),
        low=0,
        high=int(np.iinfo(grid.dtype).max),
    )
    return True
