"""Seeded weights for the layers that lack real ones, scaled as a trained network's would be.

Weights drawn blindly make activations vanish or explode with depth, which distorts timings and makes comparisons
empty. So one photo-like input runs through the graph, and each layer is fitted to the values that reach it.
"""

import json
import math
from collections import Counter

import numpy as np
import onnx_ir as ir
from numpy.random import Generator

from netkiln.data.seeded import seeded_inputs
from netkiln.model import Model
from netkiln.model.graph import MISSING, Array, attribute, constant_of, input_of, set_constant, shape_of
from netkiln.ops import PRODUCTS
from netkiln.ops.evaluate import evaluate
from netkiln.ops.weights import connection_mask

# Graph metadata, JSON: {"seed": the seed, "layers": how many were seeded}.
SEEDED = "netkiln.seeded"

# The range that a constant of any other layer is drawn from.
_RANGES = {"Mul": (0.8, 1.2), "Add": (-0.1, 0.1), "PRelu": (0.1, 0.3)}
# Centring before each ReLU multiplies rounding errors by 1.2 a layer; shifting up by a deviation leaves 1.06.
_BATCH_NORM_SHIFT = (0.6, 1.4)
# With fewer values than this in a channel, its statistics say nothing about the next input.
_FEWEST_POSITIONS = 16
_BALANCE_PIXELS = 4096
_BALANCE_STEPS = 30


def seed_missing(model: Model, seed: int = 0) -> Model:
    """A copy in which no layer is missing. Layers with real weights keep them, as do the real parts of batch norms."""
    if not model.missing:
        return model
    model = model.copy()
    nodes = list(model.graph)
    missing = [node for node in nodes if MISSING in node.metadata_props]
    nodes = nodes[: nodes.index(missing[-1]) + 1]
    head = next((node for node in reversed(model.graph) if node.op_type in PRODUCTS), None)
    random = np.random.default_rng(seed)
    live = dict(zip(model.graph.inputs, seeded_inputs(model, seed), strict=True))
    readers = Counter(value for node in nodes for value in node.inputs)
    fitted: set[ir.Value | None] = set()
    for node in nodes:
        lacks = node.metadata_props.pop(MISSING, None)
        # Weights that several layers share stay shared, and are fitted to the first.
        constants = {value for value in node.inputs if constant_of(value) is not None}
        lacks = None if constants <= fitted else lacks
        fitted |= constants
        if lacks and node.op_type in PRODUCTS and constant_of(node.inputs[1]) is not None:
            results = [_seed_linear(node, live, random, is_head=node is head and len(model.graph.outputs) == 1)]
        else:
            if lacks and node.op_type == "BatchNormalization":
                _seed_batch_norm(node, _array(node.inputs[0], live), random, keep_affine=lacks == "statistics")
            elif lacks and node.op_type in _RANGES:
                _seed_elementwise(node, random)
            results = _run(node, live)
        live.update(zip(node.outputs, results, strict=False))
        readers.subtract(node.inputs)
        live = {value: array for value, array in live.items() if readers[value]}
    model.graph.metadata_props[SEEDED] = json.dumps({"seed": seed, "layers": len(missing)})
    return model


def _seed_linear(node: ir.Node, live: dict[ir.Value, Array], random: Generator, *, is_head: bool) -> Array:
    """Draws weights that give the layer's output unit variance, and returns that output."""
    weights = random.standard_normal(shape_of(node.inputs[1]), np.float32)
    shape = shape_of(node.outputs[0])
    is_mask = is_head and len(shape) == 4 and shape[1] > 1 and math.prod(shape[2:]) >= _FEWEST_POSITIONS
    if is_mask and node.op_type == "Conv" and attribute(node, "group", 1) == 1:
        weights = _blind_to_mean(weights, _array(node.inputs[0], live))
    if (connected := connection_mask(node)) is not None:
        weights = weights * connected
    set_constant(node.inputs[1], weights)
    has_bias = constant_of(input_of(node, 2)) is not None
    if has_bias:
        set_constant(node.inputs[2], np.zeros(shape_of(node.inputs[2])))
    output = _run(node, live)[0]
    gain = 1 / _usable(output.std() if output.size >= _FEWEST_POSITIONS else np.sqrt(np.square(output).mean()))
    set_constant(node.inputs[1], weights * gain)
    output = output * gain
    if not has_bias:
        return output
    bias = _balancing_bias(output) if is_mask else random.normal(0, 0.05, shape_of(node.inputs[2]))
    set_constant(node.inputs[2], bias)
    return output + (bias if node.op_type == "Gemm" else bias.reshape(-1, *[1] * (len(shape) - 2))).astype(output.dtype)


def _blind_to_mean(weights: Array, features: Array) -> Array:
    """Takes out the response to the mean feature, which grows with a photo's contrast and would favour one class."""
    mean = features.mean(axis=(0, 2, 3))
    if mean.size == 1:
        return weights
    direction = mean / _usable(np.linalg.norm(mean))
    blind: Array = weights - np.einsum("oihw,i,j->ojhw", weights, direction, direction)
    return blind


def _balancing_bias(logits: Array) -> Array:
    """A bias under which each class wins about as many pixels as any other."""
    scores = _by_channel(logits)
    scores = scores[:, :: max(1, scores.shape[1] // _BALANCE_PIXELS) | 1]
    classes, pixels = scores.shape
    bias: Array = -scores.mean(axis=1)
    for _ in range(_BALANCE_STEPS):
        shares = np.bincount((scores + bias[:, None]).argmax(axis=0), minlength=classes) / pixels
        bias = bias + 0.5 * (1 / classes - shares)
    return bias


def _seed_batch_norm(node: ir.Node, x: Array, random: Generator, *, keep_affine: bool) -> None:
    values = _by_channel(x)
    channels, positions = values.shape
    if positions >= _FEWEST_POSITIONS:
        mean, variance = values.mean(axis=1), values.var(axis=1)
        # A channel that this input leaves flat must not amplify the next input.
        variance = np.maximum(variance, 0.1 * _usable(variance.mean()))
    else:
        power = _usable(np.square(values).mean())
        mean, variance = random.normal(0, 0.1 * power**0.5, channels), power * random.uniform(0.8, 1.2, channels)
    set_constant(node.inputs[3], mean)
    set_constant(node.inputs[4], variance)
    if not keep_affine:
        set_constant(node.inputs[1], random.uniform(*_RANGES["Mul"], size=(channels,)))
        set_constant(node.inputs[2], random.uniform(*_BATCH_NORM_SHIFT, size=(channels,)))


def _seed_elementwise(node: ir.Node, random: Generator) -> None:
    for index, value in enumerate(node.inputs):
        if constant_of(value) is not None:
            set_constant(node.inputs[index], random.uniform(*_RANGES[node.op_type], shape_of(value)))


def _by_channel(array: Array) -> Array:
    return np.moveaxis(array, 1, 0).reshape(array.shape[1], -1)


def _usable(size: float | np.floating) -> float:
    """A divisor: 1 where the measured size is zero or not finite."""
    return float(size) if 0 < size < math.inf else 1.0


def _array(value: ir.Value | None, live: dict[ir.Value, Array]) -> Array:
    assert value is not None
    constant = constant_of(value)
    return live[value] if constant is None else constant


def _run(node: ir.Node, live: dict[ir.Value, Array]) -> list[Array]:
    return evaluate(node, [None if value is None else _array(value, live) for value in node.inputs])
