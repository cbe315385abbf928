"""The `reference` engine for INT8: integer arithmetic in numpy, which every target must equal bit for bit.

Sums of integers use floats only where those hold them exactly.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import onnx_ir as ir

from netkiln.engines.base import Engine
from netkiln.model import Model
from netkiln.model.graph import Array, attribute, constant_of, dtype_of, name_of, shape_of
from netkiln.model.integer import ATTENTION_CHUNK, added, rescale, rounding_of, shares_of
from netkiln.model.resize import fixed_weights, resize_taps
from netkiln.model.windows import convolve, convolve_transposed, padded, taps, window_of
from netkiln.ops import QUANTIZATION
from netkiln.ops.evaluate import evaluate
from netkiln.ops.weights import to_rows
from netkiln.passes.integer import to_integer
from netkiln.passes.integer.grids import grid_of
from netkiln.passes.integer.tflite import nearest

# In `Node.meta`, once a product has run: the type that holds its sums.
_EXACT = "exact"


class IntegerEngine(Engine):
    """Runs a QDQ Model. `trace` yields the tensors of `integer`, its integer form."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.integer = to_integer(model)
        self._last_readers = {value: node for node in self.integer.graph for value in node.inputs}

    def _run(self, inputs: list[Array]) -> list[Array]:
        wanted = list(self.integer.output_shapes)
        found = dict(zip(self.integer.input_shapes, inputs, strict=True))
        found.update(item for item in self._trace(inputs, {}) if item[0] in wanted)
        return [found[name] for name in wanted]

    def _trace(self, inputs: list[Array], replace: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
        live = dict(zip(self.integer.graph.inputs, inputs, strict=True))
        for node in self.integer.graph:
            given = [value for value in node.inputs if value is not None]
            arrays = [live[value] if value in live else np.asarray(constant_of(value)) for value in given]
            for value, array in zip(node.outputs, run_node(node, arrays), strict=True):
                if value.name:
                    yield value.name, array
                    live[value] = np.asarray(replace.get(name_of(value), array), dtype_of(value))
            for value in given:
                if self._last_readers[value] is node:
                    live.pop(value, None)


def run_node(node: ir.Node, arrays: list[Array]) -> list[Array]:
    """One node of the integer form, given an array for each input that it has."""
    is_border = node.op_type in QUANTIZATION
    if node.op_type in OPERATORS and not (is_border and grid_of(node) is None):
        return [OPERATORS[node.op_type](node, *arrays)]
    if is_border or node.op_type == "Cast" or not arrays or arrays[0].dtype not in (np.uint8, np.uint16):
        return evaluate(node, arrays)
    # ONNX Runtime lacks some operators for these types. Moving and comparing the same numbers as floats is exact.
    results = evaluate(
        node, [array.astype(np.float32) if array.dtype == arrays[0].dtype else array for array in arrays]
    )
    return [
        array.astype(dtype_of(value)) if value.name else array
        for value, array in zip(node.outputs, results, strict=True)
    ]


def _centred(node: ir.Node, x: Array, zero: str = "x_zero") -> Array:
    return x.astype(np.int64) - int(attribute(node, zero))


def _finish(node: ir.Node, values: Array) -> Array:
    values = np.asarray(values + attribute(node, "y_zero"))
    return np.clip(values, attribute(node, "low"), attribute(node, "high"), out=values).astype(
        dtype_of(node.outputs[0])
    )


def _rescale(node: ir.Node, sums: Array, multiplier: Array | int, shift: Array | int) -> Array:
    return _finish(node, rescale(sums, multiplier, shift, twice="twice" in node.attributes))


def _rescale_all(node: ir.Node, sums: Array) -> Array:
    return _rescale(node, sums, attribute(node, "multiplier"), attribute(node, "shift"))


def _rescale_channels(node: ir.Node, products: Array, bias: Array, axes_after: int) -> Array:
    def shaped(array: Array) -> Array:
        return array.reshape(-1, *[1] * axes_after)

    sums = products.astype(np.int64)
    sums += shaped(bias)
    if (scales := attribute(node, "scales")) is not None:
        return np.asarray(sums.astype(np.float32) * shaped(scales) + shaped(attribute(node, "offsets")))
    multipliers = shaped(attribute(node, "multipliers"))
    if (negative := attribute(node, "negative_multipliers")) is not None:
        multipliers = np.where(sums < 0, shaped(negative), multipliers)
    return _rescale(node, sums, multipliers, shaped(attribute(node, "shifts")))


def _exact_type(node: ir.Node, weights: Array) -> type[np.floating]:
    """The narrowest float that holds every partial sum of a product, in any order. float32 does up to 2**24."""
    if _EXACT not in node.meta:
        rows, zero = to_rows(node, weights), attribute(node, "x_zero")
        up, down = (np.abs(side(rows, 0).sum(axis=1, dtype=np.int64)) for side in (np.maximum, np.minimum))
        largest = np.maximum((255 - zero) * up + zero * down, (255 - zero) * down + zero * up).max()
        node.meta[_EXACT] = np.float32 if largest <= 2**24 else np.float64
    exact: type[np.floating] = node.meta[_EXACT]
    return exact


def conv(node: ir.Node, x: Array, weights: Array, bias: Array) -> Array:
    exact, slide = _exact_type(node, weights), convolve if node.op_type == "IntegerConv" else convolve_transposed
    images, size = np.subtract(x, attribute(node, "x_zero"), dtype=exact), shape_of(node.outputs[0])[2:]
    products = slide(images, to_rows(node, weights).astype(exact), attribute(node, "group", 1), window_of(node), size)
    return _rescale_channels(node, products, bias, len(size))


def matmul(node: ir.Node, x: Array, weights: Array, bias: Array) -> Array:
    exact = np.float64 if weights.dtype == np.uint8 else _exact_type(node, weights)
    right = np.subtract(weights, attribute(node, "weights_zero", 0), dtype=exact)
    return _rescale_channels(node, np.subtract(x, attribute(node, "x_zero"), dtype=exact) @ right, bias, 0)


def add(node: ir.Node, a: Array, b: Array) -> Array:
    return added({name: attribute(node, name) for name in node.attributes}, a, b)


def mul(node: ir.Node, a: Array, b: Array) -> Array:
    return _rescale_all(node, _centred(node, a, "a_zero") * _centred(node, b, "b_zero"))


def lookup(node: ir.Node, x: Array, table: Array) -> Array:
    rows = 0 if table.ndim == 1 else 256 * np.arange(len(table)).reshape(-1, *[1] * (x.ndim - 2))
    return np.asarray(table.take(np.add(x, rows, dtype=np.intp)))


def average_pool(node: ir.Node, x: Array) -> Array:
    window, size = window_of(node), shape_of(node.outputs[0])[2:]
    sums = sum(taps(padded(_centred(node, x), window, size), window, size))
    counted = np.ones((1, 1, *x.shape[2:]), np.int64)
    if attribute(node, "count_include_pad"):
        pads = [(0, 0), (0, 0), *zip(window.pads_begin, window.pads_end, strict=True)]
        counted = np.pad(counted, pads, constant_values=1)
        window = dataclasses.replace(window, pads_begin=(0,) * len(size))
    divisors = sum(taps(padded(counted, window, size), window, size))
    return _rescale(
        node, np.asarray(sums), attribute(node, "multipliers")[divisors], attribute(node, "shifts")[divisors]
    )


def reduce_sum(node: ir.Node, x: Array, axes: Array) -> Array:
    return _rescale_all(node, _centred(node, x).sum(tuple(axes), keepdims=bool(attribute(node, "keepdims", 1))))


def resize(node: ir.Node, x: Array, *_: Array) -> Array:
    sums = _centred(node, x)
    for axis, found in resize_taps(node).items():
        weights = fixed_weights(found.weights).T.reshape(found.weights.shape[1], -1, *[1] * (x.ndim - axis - 1))
        terms = zip(found.indices.T, weights, strict=True)
        sums = np.asarray(sum(sums.take(indices, axis) * weight for indices, weight in terms))
    return _rescale_all(node, sums)


def softmax(node: ir.Node, x: Array, table: Array) -> Array:
    axis = attribute(node, "axis")
    powers = table.astype(np.int64)[x.max(axis, keepdims=True) - x]
    if "twice" in node.attributes:
        return _finish(node, shares_of(powers, axis))
    total = powers.sum(axis, keepdims=True)
    return _finish(node, (powers * attribute(node, "multiplier") + (total << 7)) // (total << 8))


def attention(node: ir.Node, *operands: Array) -> Array:
    queries, keys, values = (x.astype(np.float64) - n for x, n in zip(operands, attribute(node, "zeros"), strict=True))
    scores = (np.rint(queries.astype(np.float32) * attribute(node, "factors")) @ keys).astype(np.int32)
    shift = attribute(node, "shift")
    gaps = np.minimum(scores.max(axis=-1, keepdims=True) - scores, 16 << shift)
    fractions = (gaps >> max(shift - 10, 0) << max(10 - shift, 0)) & 1023
    weights = ((173 * fractions - 698700) * fractions + 1071884000) >> 15 >> (gaps >> shift)
    chunks = (slice(first, first + ATTENTION_CHUNK) for first in range(0, weights.shape[-1], ATTENTION_CHUNK))
    parts = ((weights[..., part] @ values[..., part, :]).astype(np.float32) for part in chunks)
    total = sum(part * attribute(node, "scales") for part in parts)
    return np.asarray(total * (1 / weights.sum(axis=-1, keepdims=True).astype(np.float32)))


def max_unpool(node: ir.Node, x: Array, indices: Array, *_: Array) -> Array:
    y = np.full(shape_of(node.outputs[0]), attribute(node, "zero", 0), x.dtype)
    y.put(indices, x)
    return y


def quantize(node: ir.Node, x: Array, scale: Array, zero: Array) -> Array:
    return np.asarray(np.clip((nearest if rounding_of(node) else np.rint)(x / scale) + zero, 0, 255), np.uint8)


def dequantize(node: ir.Node, x: Array, *_: Array) -> Array:
    grid = grid_of(node)
    assert grid is not None
    return np.asarray((x.astype(np.float32) - grid.zero.astype(np.float32)) * grid.scale.astype(np.float32))


OPERATORS: dict[str, Callable[..., Array]] = {
    "DequantizeLinear": dequantize,
    "IntegerAdd": add,
    "IntegerAttention": attention,
    "IntegerAveragePool": average_pool,
    "IntegerConv": conv,
    "IntegerConvTranspose": conv,
    "IntegerLookup": lookup,
    "IntegerMatMul": matmul,
    "IntegerMul": mul,
    "IntegerReduceSum": reduce_sum,
    "IntegerResize": resize,
    "IntegerSoftmax": softmax,
    "MaxUnpool": max_unpool,
    "QuantizeLinear": quantize,
}
