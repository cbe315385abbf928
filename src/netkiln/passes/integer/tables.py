"""Look-up tables: for any element-wise function of one quantized tensor, and for Softmax.

Functions are computed in float64, so that a table is the same on every machine.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from netkiln.model.graph import Array, absorb, attribute, constant_of, dtype_of, shape_of
from netkiln.model.integer import Rounding, rounding_of
from netkiln.ops import TABULATED
from netkiln.ops.evaluate import evaluate
from netkiln.passes.integer import tflite
from netkiln.passes.integer.epilogues import clip_bounds, linear_step, strip_clips
from netkiln.passes.integer.grids import INT32_MAX, Grid, activation, real_constant, stored
from netkiln.passes.integer.rewriter import Rewriter

_erf = np.vectorize(math.erf, otypes=[np.float64])
_SOFTMAX_ONE = 2**16
_SHARES = Grid(np.array(1 / 256), np.array(0), np.dtype(np.uint8))


def _elu(x: Array, alpha: float) -> Array:
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


def _gelu(node: ir.Node, x: Array) -> Array:
    if attribute(node, "approximate") == "tanh":
        return np.asarray(x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))
    return np.asarray(x / 2 * (1 + _erf(x / math.sqrt(2))))


_PLAIN: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name.lower()) for name in ("Abs", "Add", "Ceil", "Cos", "Exp", "Floor", "Log", "Reciprocal")},
    **{name: getattr(np, name.lower()) for name in ("Sign", "Sin", "Sqrt", "Tanh")},
    "Div": np.divide,
    "Erf": _erf,
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "Identity": lambda x: x,
    "Mean": lambda *terms: np.mean(np.broadcast_arrays(*terms), axis=0),
    "Mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Pow": np.power,
    "PRelu": lambda x, slope: np.where(x < 0, x * slope, x),
    "Round": np.rint,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softplus": lambda x: np.logaddexp(0, x),
    "Sub": np.subtract,
}
_TUNED: dict[str, Callable[[ir.Node, Array], Array]] = {
    "Celu": lambda node, x: attribute(node, "alpha", 1.0) * _elu(x / attribute(node, "alpha", 1.0), 1.0),
    "Elu": lambda node, x: _elu(x, attribute(node, "alpha", 1.0)),
    "Gelu": _gelu,
    "LeakyRelu": lambda node, x: np.where(x < 0, x * attribute(node, "alpha", 0.01), x),
    "Selu": lambda node, x: attribute(node, "gamma", 1.0507010) * _elu(x, attribute(node, "alpha", 1.6732632)),
}


def apply(node: ir.Node, arrays: Sequence[Array]) -> Array:
    """The node's output, given an array for each input that it has."""
    with np.errstate(all="ignore"):
        if node.op_type in _PLAIN:
            return np.asarray(_PLAIN[node.op_type](*arrays))
        if node.op_type in _TUNED:
            return _TUNED[node.op_type](node, arrays[0])
        if bounds := clip_bounds(node):
            return np.clip(arrays[0], *bounds)
        if step := linear_step(node):
            return np.asarray(arrays[0] * step[1] + step[2])
    # The rest, such as Max and HardSigmoid, are exactly rounded, so ONNX Runtime's float32 is the same everywhere too.
    return evaluate(node, [array.astype(np.float32) for array in arrays])[0].astype(np.float64)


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

    def as_tflite(self, value: ir.Value, grid: Grid, rounding: Rounding) -> Array | None:
        """The integers of a value that is one layer past integers, if TFLite has integer arithmetic for it."""
        tail = strip_clips(value)
        node = None if stored(tail.source) else tail.source.producer()
        operands = []
        for found in map(stored, node.inputs if node else [tail.source]):
            if found is None or not found.grid.is_scalar or found.grid.scale <= 0 or found.grid.dtype.itemsize > 1:
                return None
            array, offset = constant_of(found.value), 128 * (found.grid.dtype == np.int8)
            integers = np.asarray(self._integers(found.value) if array is None else array, np.int64)
            operands.append((integers + offset, Grid(found.grid.scale, found.grid.zero + offset, grid.dtype)))
        if (finish := tail.finish(grid, rounding)) is None or not grid.is_scalar or grid.dtype != np.uint8:
            return None
        return tflite.tabulate(node or next(iter(tail.layers), None), operands, grid, finish, rounding)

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
        exact = tabulation.as_tflite(value, grid, rounding) if (rounding := rounding_of(quantize)) else None
        table = (grid.integers(real) if exact is None else exact).reshape(256, -1).T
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
    layers, source, step = [node], activation(node.inputs[0]), 1.0
    as_tflite = rounding_of(quantize) is not None and grid.same_as(_SHARES)
    # TFLite's beta is a factor on the input.
    scaling = node.inputs[0].producer() if as_tflite and node.inputs[0] else None
    if scaling and (line := linear_step(scaling)) and line[1].size == 1 and line[1] > 0 and not line[2].any():
        layers, source, step = [scaling, node], activation(line[0]), line[1].item()
    if source is None or not softmax_fits(node) or not 0 < 256 / grid.scale <= INT32_MAX:
        return False
    step *= float(source.grid.scale)
    table = tflite.softmax_table(step) if as_tflite else np.rint(_SOFTMAX_ONE * np.exp(-np.arange(256) * step))
    rewriter.replace(
        quantize,
        layers,
        "IntegerSoftmax",
        [source.value, table.astype(np.int32)],
        axis=attribute(node, "axis", -1) % len(shape_of(source.value)),
        multiplier=round(256 / float(grid.scale)),
        y_zero=int(grid.zero),
        low=0,
        high=int(np.iinfo(grid.dtype).max),
        **{"twice": 1} if as_tflite else {},
    )
    return True
