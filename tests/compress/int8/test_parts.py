"""The quantizer's arithmetic, each part against something independent."""

import numpy as np
import pytest

import netkiln
from netkiln.compress.int8.clipping import METHODS
from netkiln.compress.int8.importance import pass_back
from netkiln.compress.int8.quantizer import ErrorSource, rank
from netkiln.compress.int8.rounding import Patches, positions_of, round_filters
from netkiln.compress.int8.statistics import BINS, Statistics
from netkiln.engines.reference import ReferenceEngine
from netkiln.model.graph import constant_of
from netkiln.ops.evaluate import Evaluator
from netkiln.ops.weights import to_rows

from support.onnx_text import onnx_model, weights

SHAPE = (1, 4, 7, 6)
CONSTANTS = {"w": weights(4, 4, 3, 2), "half": weights(4, 2, 3, 3), "m": weights(6, 5), "sizes": [1, 4, 9, 13]}
CONSTANTS |= {"row": weights(6)}
PRODUCTS = [
    "y = Conv<pads=[1,0,2,1], strides=[2,1], dilations=[1,2]>(x, w)",
    "y = ConvTranspose<pads=[1,0,0,1], strides=[2,3], output_padding=[1,1]>(x, w)",
    "y = MatMul(x, m)",
]


def layer(body):
    model = netkiln.load(onnx_model(SHAPE, body, **CONSTANTS))
    return model.graph[0], ReferenceEngine(model)


@pytest.mark.parametrize("body", PRODUCTS)
def test_filters_times_patches_give_the_layers_output(body):
    (node, engine), x = layer(body), weights(*SHAPE)
    made = to_rows(node, constant_of(node.inputs[1])) @ Patches(node, np.arange(positions_of(node)))(x)
    expected = np.moveaxis(engine(x)[0], -1 if node.op_type == "MatMul" else 1, 0)
    np.testing.assert_allclose(made, expected.reshape(made.shape), atol=1e-5)


@pytest.mark.parametrize(
    "body",
    [
        *PRODUCTS,
        "y = Conv<group=2, strides=[2,2]>(x, half)",
        "y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)",
        "y = AveragePool<kernel_shape=[2,2]>(x)",
        "y = GlobalAveragePool(x)",
        'y = Resize<mode="linear">(x, , , sizes)',
        "y = Resize(x, , , sizes)",
        "y = Concat<axis=1>(x, x)",
        "y = Softmax<axis=1>(x)",
        "y = Mul(x, x)",
        "y = Tanh(x)",
        "y = LayerNormalization(x, row)",
    ],
)
def test_gradients_predict_the_change_of_the_output(body):
    (node, engine), x, nudge = layer(body), weights(*SHAPE), 1e-3 * weights(*SHAPE, seed=1)
    (y,), (moved,) = engine(x), engine(x + nudge)
    given, (source, output) = weights(*y.shape, seed=2), (node.inputs[0], node.outputs[0])
    found = pass_back(node, {source: x, output: y}, {output: given}, Evaluator())
    assert np.sum(found[source] * nudge) == pytest.approx(np.sum(given * (moved - y)), rel=0.02)


def test_gradients_pass_to_both_factors_of_a_matrix_product():
    node = netkiln.load(onnx_model(SHAPE, "t = Transpose<perm=[0,1,3,2]>(x); y = MatMul(x, t)")).graph[1]
    left, right, given = weights(*SHAPE), weights(1, 4, 6, 7, seed=1), weights(1, 4, 7, 7, seed=2)
    found = pass_back(node, dict(zip(node.inputs, (left, right), strict=True)), {node.outputs[0]: given}, Evaluator())
    np.testing.assert_allclose(found[node.inputs[0]], np.einsum("bhqk,bhdk->bhqd", given, right), atol=1e-5)
    np.testing.assert_allclose(found[node.inputs[1]], np.einsum("bhqk,bhqd->bhdk", given, left), atol=1e-5)


def correlated(random, length=200, positions=2000):
    inputs = random.normal(0, 9, (length, 12)) @ random.normal(size=(12, positions)) + random.normal(
        0, 3, (length, positions)
    )
    return (inputs - inputs.mean(axis=1, keepdims=True)).astype(np.float32)[None]


@pytest.mark.parametrize("longest", [4608, 100])
def test_compensated_rounding_beats_plain_rounding(longest):
    random = np.random.default_rng(0)
    both, filters = correlated(random, positions=4000), random.uniform(-6, 6, (1, 5, 200))
    seen, unseen = both[:, :, :2000], both[:, :, 2000:]
    nothing = np.zeros((1, 5, 2000), np.float32)
    rounded, _, change = round_filters(filters, np.ones((1, 1, 5)), seen, nothing, -8, 7, longest)
    np.testing.assert_allclose(change, (rounded - filters) @ seen, atol=0.01)
    assert -8 <= rounded.min() < rounded.max() <= 7
    assert np.square((rounded - filters) @ unseen).mean() < np.square((np.rint(filters) - filters) @ unseen).mean() / 10


def test_an_error_in_the_input_is_made_up_for():
    random = np.random.default_rng(1)
    true, filters = correlated(random), random.uniform(-60, 60, (1, 5, 200))
    shrunk = 0.8 * true
    missing = (filters @ (true - shrunk)).astype(np.float32)
    rounded, _, _ = round_filters(filters, np.ones((1, 1, 5)), shrunk, missing, -127, 127, 200)
    assert np.square(rounded @ shrunk - filters @ true).mean() < np.square(missing).mean() / 50


@pytest.mark.parametrize("bounds", [(-9.0, 7.0), (-1.0, 2.5)])
def test_a_histogram_follows_its_bounds(bounds):
    values = np.random.default_rng(0).normal(size=200_000).clip(-5, 5)

    def shares(low, high):
        return np.histogram(values.clip(low, high), BINS, (low, high))[0] / len(values)

    found = Statistics(np.full((2, 1), -5.0), np.full((2, 1), 5.0), np.tile(shares(-5, 5), (2, 1, 1)))
    found.move_bounds(*(np.full((2, 1), bound) for bound in bounds))
    np.testing.assert_allclose(found.shares[1, 0].cumsum(), shares(*bounds).cumsum(), atol=1e-3)


def test_only_minmax_follows_a_rare_outlier():
    values = np.random.default_rng(0).laplace(size=2_000_000)
    values[0] = 50
    counts, edges = np.histogram(values, 2048)
    highs = {name: method(counts / counts.sum(), edges)[1] for name, method in METHODS.items()}
    assert highs["minmax"] == 50
    assert highs["percentile"] == pytest.approx(np.quantile(values, 0.9999), abs=0.05)
    assert 7 < highs["kl"] < 20

    def error(high):
        step = (high - values.min()) / 255
        return np.square(np.rint(values.clip(max=high) / step) * step - values).mean()

    assert error(highs["mse"]) < 1.05 * min(map(error, (10, 15, 20, 30, 50)))


def test_layers_are_ranked_by_the_error_that_each_added_one_removes():
    error_sources = [
        ErrorSource(("a",), 1),
        ErrorSource(("b",), 4),
        ErrorSource(("a", "c", "d"), 6),
        ErrorSource(("b", "e"), 3),
    ]
    assert rank(error_sources) == (("b",), ("b", "e"), ("a", "c", "d"))
