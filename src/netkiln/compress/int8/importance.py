"""Measures how much noise in each channel harms the outputs.

A random change of the outputs is passed backwards. The mean square of a tensor's gradient is then the outputs'
squared error, relative to their size, that independent noise of power 1 in that tensor would cause.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from netkiln.compress.int8.channels import ComputedTensor
from netkiln.compress.int8.statistics import Statistics
from netkiln.compress.int8.units import has_weights, is_real
from netkiln.engines.reference import ReferenceEngine
from netkiln.model import Model
from netkiln.model.graph import Array, attribute, computed_inputs, constant_of, shape_of
from netkiln.model.resize import resize_taps
from netkiln.model.windows import convolve, convolve_transposed, window_of
from netkiln.ops import ADDITIONS, CONVOLUTIONS, INDEXING, SELECTING, TABULATED, operator_of
from netkiln.ops.evaluate import Evaluator
from netkiln.ops.weights import to_rows
from netkiln.passes.editor import values_of
from netkiln.passes.integer.arithmetic import has_integer_form
from netkiln.passes.integer.movers import moved_inputs
from netkiln.progress import Progress
from netkiln.tasks import task_type
from netkiln.tasks.samples import Sample

# A large map averages over its own positions, so the number of samples goes by the elements that each computes.
_ELEMENTS, _FEWEST_SAMPLES, _MOST_SAMPLES = 2**24, 2, 8
# A channel that did not matter on these few samples may on others. This is a share of what is usual in its tensor.
_LEAST = 0.05
_TINY = 1e-30
# The step of a finite difference, as a share of the tensor's typical size.
_NUDGE = 1e-3

Gradients = dict[ir.Value, Array]


def measure_importance(
    model: Model,
    sources: Sequence[ComputedTensor],
    statistics: Mapping[ir.Value, Statistics],
    samples: Sequence[Sample],
    progress: Progress,
) -> dict[ir.Value, Array]:
    """For each source, one figure for each channel."""
    by_value, found = {source.value: source for source in sources}, {s.value: np.zeros(len(s.numbers)) for s in sources}
    values = {value.name: value for value in values_of(model.graph)}
    engine, run, random = ReferenceEngine(model), Evaluator(), np.random.default_rng(0)
    elements = sum(math.prod(shape_of(source.value)) for source in sources)
    count = min(len(samples), _MOST_SAMPLES, max(_FEWEST_SAMPLES, _ELEMENTS // elements))
    for index in range(count):
        progress("Measuring sensitivity", index, count)
        inputs = samples[index * len(samples) // count].inputs
        tensors = dict(zip(model.graph.inputs, inputs, strict=True))
        tensors |= {values[name]: array for name, array in engine.trace(*inputs)}
        with np.errstate(all="ignore"):
            for value, gradient in _gradients(model, tensors, run, random):
                if source := by_value.get(value):
                    found[value] += np.nan_to_num(np.square(source.rows(gradient), dtype="f8").sum(axis=1), posinf=0)
    found = {value: total / count for value, total in found.items()}
    return found | {value: _floored(found[value], statistics[value]) for value in found.keys() & statistics.keys()}


def _floored(importance: Array, statistics: Statistics) -> Array:
    """What is usual is taken both as it is and for the channel's size, since either may span many powers of ten."""
    sizes = np.square(np.ptp(statistics.edges, axis=1)) + _TINY
    usual, usual_for_size = (np.median(array) or array.mean() for array in (importance, importance * sizes))
    return np.asarray(np.clip(importance, _TINY + _LEAST * np.minimum(usual, usual_for_size / sizes), 1 / _TINY))


def _gradients(
    model: Model, tensors: Gradients, run: Evaluator, random: np.random.Generator
) -> Iterator[tuple[ir.Value, Array]]:
    pending = {}
    for value in filter(tensors.__contains__, _ends(model.graph)):
        sizes = 1 if task_type(model).gives_class_scores else _field_sizes(tensors[value])
        pending[value] = _random(random, tensors[value] / sizes, 1) / sizes
    for node in reversed(model.graph):
        given = {value: pending.pop(value) for value in node.outputs if value in pending}
        yield from given.items()
        for value, gradient in _back(node, tensors, given, run, random).items():
            pending[value] = pending[value] + gradient if value in pending else gradient
    yield from pending.items()


def _field_sizes(output: Array) -> Array:
    """The size of each field of an output, along the axis where they differ most. Scores count as of size 1.

    Without this, boxes in pixels would be all that matters, and the scores beside them nothing.
    """
    squares = np.square(output)
    least = min(1, squares.mean()) or 1
    axes = [tuple(other for other in range(output.ndim) if other != axis) for axis in range(output.ndim)]
    choices = [np.maximum(squares.mean(others, keepdims=True), least) for others in axes or [()]]
    return np.asarray(np.sqrt(max(choices, key=lambda sizes: float(np.log(sizes).std()))))


def _ends(graph: ir.Graph) -> list[ir.Value]:
    """The outputs, but the scores in place of their Softmax or ArgMax, which hide all but near ties."""
    ends = []
    for value in graph.outputs:
        node = value.producer()
        hidden = node is not None and node.op_type in ("Softmax", *INDEXING)
        ends.append(node.inputs[0] if node and hidden and node.inputs[0] else value)
    return [value for value in ends if is_real(value)]


def _random(random: np.random.Generator, array: Array, size: float) -> Array:
    """A gradient under which an error as large as the array itself costs `size` squared."""
    return random.standard_normal(array.shape, np.float32) * np.float32(size / (np.linalg.norm(array) or 1))


def _back(
    node: ir.Node, tensors: Gradients, given: Gradients, run: Evaluator, random: np.random.Generator
) -> Gradients:
    if not given and node.op_type not in INDEXING:
        return {}
    if (found := pass_back(node, tensors, given, run)) is not None:
        return found
    # Without a rule, a layer is taken to pass relative errors on as they are.
    size = sum(float(np.linalg.norm(gradient * tensors[value])) for value, gradient in given.items()) or 1
    return {value: _random(random, tensors[value], size) for value in computed_inputs(node) if is_real(value)}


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
    if node.op_type == "MatMul" and all(len(shape_of(value)) > 1 for value in node.inputs):
        return _matmul(node, tensors, gradient)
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
        found[value] = _summed_to(array.shape, through)
    return found


def _summed_to(shape: tuple[int, ...], gradient: Array) -> Array:
    """The reverse of broadcasting."""
    aligned = (1,) * (gradient.ndim - len(shape)) + shape
    spread = tuple(axis for axis, size in enumerate(aligned) if size != gradient.shape[axis])
    return np.asarray(gradient.sum(spread) if spread else gradient).reshape(shape)


def _matmul(node: ir.Node, tensors: Mapping[ir.Value, Array], gradient: Array) -> Gradients:
    left, right = (np.asarray(array).swapaxes(-1, -2) for array in _operands(node, tensors))
    found: Gradients = {}
    for value, through in zip(node.inputs, (gradient @ right, left @ gradient), strict=True):
        if value is not None and value in tensors:
            found[value] = found.get(value, 0) + _summed_to(shape_of(value), through)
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


def _layer_norm(node: ir.Node, tensors: Mapping[ir.Value, Array], gradient: Array) -> Array:
    source, scale = map(np.asarray, _operands(node, tensors)[:2])
    mean = partial(np.mean, axis=tuple(operator_of(node).axes(node)), keepdims=True)
    centred, scaled = source - mean(source), gradient * scale
    variance = mean(np.square(centred)) + np.float32(attribute(node, "epsilon", 1e-5))
    return np.asarray((scaled - mean(scaled) - centred * (mean(scaled * centred) / variance)) / np.sqrt(variance))


_RULES: dict[str, Callable[[ir.Node, Mapping[ir.Value, Array], Array], Array]] = {
    "AveragePool": _average_pool,
    "GlobalAveragePool": _reduce,
    "LayerNormalization": _layer_norm,
    "MaxPool": _max_pool,
    "MaxUnpool": _max_unpool,
    "ReduceMean": _reduce,
    "ReduceSum": _reduce,
    "Resize": _resize,
    "Softmax": _softmax,
}
