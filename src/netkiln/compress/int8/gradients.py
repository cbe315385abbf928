"""Passes gradients backwards through single layers, in numpy, for measuring what each tensor's noise costs."""

import math
from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir

from netkiln.compress.int8.prepare import has_weights
from netkiln.compress.int8.units import computed_inputs, is_real
from netkiln.engines.sliding import convolve, convolve_transposed
from netkiln.model.graph import Array, attribute, constant_of, shape_of
from netkiln.model.resampling import resize_taps
from netkiln.model.windows import window_of
from netkiln.ops import ADDITIONS, CONVOLUTIONS, SELECTING, TABULATED, operator_of
from netkiln.ops.evaluate import Evaluator
from netkiln.ops.weights import to_rows
from netkiln.passes.integer.arithmetic import has_integer_form
from netkiln.passes.integer.movers import moved_inputs

# The step of a finite difference, as a share of the tensor's typical size.
_NUDGE = 1e-3

Gradients = dict[ir.Value, Array]


def pass_back(node: ir.Node, tensors: Mapping[ir.Value, Array], given: Gradients, run: Evaluator) -> Gradients | None:
    """The gradients of a node's inputs, from those `given` of its outputs. None where the operator has no rule."""
    if moved_inputs(node) and node.op_type not in SELECTING:
        return _moved(node, tensors, given, run)
    source, gradient = node.inputs[0], given.get(node.outputs[0])
    if source is None or gradient is None:
        return None
    if node.op_type in TABULATED:
        return _elementwise(node, tensors, gradient, run)
    if has_weights(node):
        return {source: _product(node, gradient)}
    if node.op_type in _RULES and ("arithmetic" not in operator_of(node).int8 or has_integer_form(node)):
        return {source: _RULES[node.op_type](node, tensors, gradient)}
    return None


def _operands(node: ir.Node, tensors: Mapping[ir.Value, Array]) -> list[Array | None]:
    return [tensors[value] if value in tensors else constant_of(value) for value in node.inputs]  # type: ignore[index]


def _elementwise(node: ir.Node, tensors: Mapping[ir.Value, Array], gradient: Array, run: Evaluator) -> Gradients:
    found = {}
    for value in filter(is_real, computed_inputs(node)):
        array, through = tensors[value], gradient
        if node.op_type not in ADDITIONS | {"Identity"}:
            step = np.float32(_NUDGE * np.abs(array).mean() or _NUDGE)
            (nudged,) = run(node, _operands(node, {**tensors, value: array + step}))
            through = gradient * (nudged - tensors[node.outputs[0]]) / step
        aligned = (1,) * (through.ndim - array.ndim) + array.shape
        spread = tuple(axis for axis, size in enumerate(aligned) if size != through.shape[axis])
        found[value] = through.sum(spread).reshape(array.shape) if spread else through.reshape(array.shape)
    return found


def _moved(node: ir.Node, tensors: Mapping[ir.Value, Array], given: Gradients, run: Evaluator) -> Gradients:
    """Sends each element's number through the layer, to see where it goes."""
    moved = [value for value in dict.fromkeys(moved_inputs(node)) if value in tensors]
    ends = np.cumsum([1, *(tensors[value].size for value in moved)])
    parts = {value: slice(start, stop) for value, start, stop in zip(moved, ends, ends[1:], strict=False)}
    numbers = {v: np.arange(p.start, p.stop, dtype=np.float32).reshape(shape_of(v)) for v, p in parts.items()}
    total = np.zeros(ends[-1], np.float32)
    for value, places in zip(node.outputs, run(node, _operands(node, {**tensors, **numbers})), strict=True):
        if value in given:
            total += _scattered(places.clip(0, len(total) - 1).astype(np.intp), given[value], total.shape)
    return {value: total[part].reshape(shape_of(value)) for value, part in parts.items()}


def _scattered(places: Array, gradient: Array, shape: tuple[int, ...]) -> Array:
    return np.bincount(places.ravel(), gradient.ravel(), math.prod(shape)).astype(np.float32).reshape(shape)


def _product(node: ir.Node, gradient: Array) -> Array:
    weights = np.asarray(constant_of(node.inputs[1]))
    if node.op_type not in CONVOLUTIONS:
        return np.asarray(gradient @ to_rows(node, weights))
    # Each kind of convolution is the other's transpose, with the same weights.
    other = ir.Node("", "ConvTranspose" if node.op_type == "Conv" else "Conv", [], node.attributes.values())
    slide = convolve_transposed if node.op_type == "Conv" else convolve
    size = shape_of(node.inputs[0])[2:]
    return slide(gradient, to_rows(other, weights), attribute(node, "group", 1), window_of(node), size)


def _average_pool(node: ir.Node, tensors: Mapping[ir.Value, Array], gradient: Array) -> Array:
    window, (_, channels, *size) = window_of(node), shape_of(node.inputs[0])
    rows = np.full((channels, math.prod(window.kernel)), 1 / math.prod(window.kernel), np.float32)
    return convolve_transposed(gradient, rows, channels, window, tuple(size))


def _max_pool(node: ir.Node, tensors: Mapping[ir.Value, Array], gradient: Array) -> Array:
    kept = [entry for entry in node.attributes.values() if entry.name != "storage_order"]
    indexed = ir.Node("", "MaxPool", [ir.val("x")], kept, num_outputs=2, name=node.name)
    _, places = Evaluator()(indexed, _operands(node, tensors))
    return _scattered(places.clip(0), gradient, shape_of(node.inputs[0]))


def _max_unpool(node: ir.Node, tensors: Mapping[ir.Value, Array], gradient: Array) -> Array:
    return gradient.take(np.asarray(_operands(node, tensors)[1]))


def _reduce(node: ir.Node, tensors: Mapping[ir.Value, Array], gradient: Array) -> Array:
    shape, axes = shape_of(node.inputs[0]), operator_of(node).axes(node)
    share = 1 if node.op_type == "ReduceSum" else gradient.size / math.prod(shape)
    return np.broadcast_to(share * gradient.reshape([1 if axis in axes else n for axis, n in enumerate(shape)]), shape)


def _resize(node: ir.Node, tensors: Mapping[ir.Value, Array], gradient: Array) -> Array:
    for axis, taps in resize_taps(node).items():
        matrix = np.zeros((len(taps.indices), shape_of(node.inputs[0])[axis]), np.float32)
        np.add.at(matrix, (np.arange(len(matrix))[:, None], taps.indices), taps.weights)
        gradient = np.moveaxis(np.moveaxis(gradient, axis, -1) @ matrix, -1, axis)
    return gradient


def _softmax(node: ir.Node, tensors: Mapping[ir.Value, Array], gradient: Array) -> Array:
    result = tensors[node.outputs[0]]
    return np.asarray(result * (gradient - (gradient * result).sum(attribute(node, "axis", -1), keepdims=True)))


_RULES: dict[str, Callable[[ir.Node, Mapping[ir.Value, Array], Array], Array]] = {
    "AveragePool": _average_pool,
    "GlobalAveragePool": _reduce,
    "MaxPool": _max_pool,
    "MaxUnpool": _max_unpool,
    "ReduceMean": _reduce,
    "ReduceSum": _reduce,
    "Resize": _resize,
    "Softmax": _softmax,
}
