"""Measures how much noise in each channel error_sources the outputs.

A random change of the outputs is passed backwards. The mean square of a tensor's gradient is then the outputs'
squared error, relative to their size, that independent noise of power 1 in that tensor would cause.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from netkiln.compress.int8.channels import Source
from netkiln.compress.int8.gradients import Gradients, pass_back
from netkiln.compress.int8.statistics import Statistics
from netkiln.compress.int8.units import computed_inputs, is_real
from netkiln.engines.reference import ReferenceEngine
from netkiln.model import Model
from netkiln.model.graph import Array, shape_of
from netkiln.ops import INDEXING
from netkiln.ops.evaluate import Evaluator
from netkiln.passes.editor import values_of
from netkiln.progress import Progress
from netkiln.tasks import task_type
from netkiln.tasks.samples import Sample

# A large map averages over its own positions, so the number of samples goes by the elements that each computes.
_ELEMENTS, _FEWEST_SAMPLES, _MOST_SAMPLES = 2**24, 2, 8
# A channel that did not matter on these few samples may on others. This is a share of what is usual in its tensor.
_LEAST = 0.05
_TINY = 1e-30


def measure_importance(
    model: Model,
    sources: Sequence[Source],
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
    return {value: _floored(total / count, statistics[value]) for value, total in found.items()}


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
    encodings = [np.maximum(squares.mean(others, keepdims=True), least) for others in axes or [()]]
    return np.asarray(np.sqrt(max(encodings, key=lambda sizes: float(np.log(sizes).std()))))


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
    if not given and node.op_type != "ArgMax":
        return {}
    if (found := pass_back(node, tensors, given, run)) is not None:
        return found
    # Without a rule, a layer is taken to pass relative errors on as they are.
    size = sum(float(np.linalg.norm(gradient * tensors[value])) for value, gradient in given.items()) or 1
    return {value: _random(random, tensors[value], size) for value in computed_inputs(node) if is_real(value)}
