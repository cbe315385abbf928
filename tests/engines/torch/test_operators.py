"""Every operator of the torch engine against ONNX Runtime, one sample at a time and in batches."""

import numpy as np
import pytest
import torch

import netkiln
from netkiln.compiler import make_plan
from netkiln.compiler.lower import OPERATORS as COMPILED
from netkiln.compiler.targets import find_target
from netkiln.engines.reference import ReferenceEngine
from netkiln.engines.torch import TorchNetwork
from netkiln.engines.torch.operators import OPERATORS

from support import assert_close, odd_layers, qdq
from support.onnx_suite import node_cases
from support.onnx_text import onnx_model, run_onnx, weights


def assert_batches_like_single_runs(model, samples):
    """`samples` hold one array for each input."""
    engine = netkiln.compile(model, "torch")
    singles = [engine(*sample) for sample in samples]
    stacks = [torch.from_numpy(np.concatenate(parts)) for parts in zip(*samples, strict=True)]
    stacks = [x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in stacks]
    for actual, parts in zip(engine.network(*stacks), zip(*singles, strict=True), strict=True):
        assert_close(
            actual.numpy().astype(float), np.concatenate([np.atleast_1d(part) for part in parts]).astype(float)
        )


def assert_like_onnx_runtime(proto):
    model = netkiln.load(proto)
    for declared, shape in zip(proto.graph.input, model.input_shapes.values(), strict=True):
        declared.type.tensor_type.shape.dim[0].dim_value = shape[0]  # `load` may have made the batch one.
    samples = [[weights(*shape, seed=seed) for shape in model.input_shapes.values()] for seed in (5, 6, 7)]
    for actual, expected in zip(
        netkiln.compile(model, "torch")(*samples[0]), run_onnx(proto, *samples[0]), strict=True
    ):
        assert actual.dtype == expected.dtype
        assert_close(actual, expected)
    assert_batches_like_single_runs(model, samples)


def test_it_has_every_operator_that_the_compiler_has():
    assert {name for name in COMPILED if not name.startswith("Integer")} <= OPERATORS.keys()


@pytest.mark.parametrize("kind", odd_layers.KINDS)
def test_odd_layers_match_onnx_runtime(kind):
    for proto in odd_layers.seeded(kind, 30 if kind in (odd_layers.pool, odd_layers.resize, odd_layers.chain) else 8):
        assert_like_onnx_runtime(proto)


@pytest.mark.parametrize("outputs", ["y", "y, i"])
@pytest.mark.parametrize(
    "window", ["kernel_shape=[2,2], strides=[2,2]", "kernel_shape=[3,3], strides=[3,3], pads=[1,0,0,0]"]
)
def test_unpooling_puts_maxima_back(window, outputs):
    body = f"p, i = MaxPool<{window}>(x); t = Tanh(p); y = MaxUnpool<{window}>(t, i)"
    assert_like_onnx_runtime(onnx_model((1, 3, 8, 12), body, outputs=outputs))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_shrinking_by_any_whole_factor_reads_the_right_pixels(mode):
    for factor in range(2, 23):
        body = f'y = Resize<mode="{mode}">(x, , , sizes)'
        assert_like_onnx_runtime(onnx_model((1, 2, 3, 2 * factor), body, sizes=[1, 2, 3, 2]))


def test_layers_that_move_the_first_axis_keep_samples_apart():
    body = (
        "r = Reshape(x, heads); t = Transpose<perm=[1,0,2]>(r); q = Gather(t, first); m = ReduceMax<keepdims=0>(x);"
        "s = Mul(q, m); c = Concat<axis=0>(token, s); y = Softmax<axis=0>(c)"
    )
    assert_like_onnx_runtime(onnx_model((1, 6, 2, 2), body, heads=[1, 3, 8], first=1, token=weights(1, 8)))


@pytest.mark.parametrize("name", qdq.NETWORKS)
def test_int8_models_come_within_a_step_of_onnx_runtime(name, tmp_path):
    proto = qdq.quantized_by_onnxruntime(netkiln.load(qdq.network(name)), tmp_path)
    model, (x,) = netkiln.load(proto), qdq.inputs(1, seed=3)
    (actual,), (expected,) = netkiln.compile(model, "torch")(x), run_onnx(proto, x)
    assert np.mean(np.isclose(actual, expected, atol=1e-6)) > 0.97
    assert TorchNetwork(model).to_model().to_proto().graph.initializer == model.to_proto().graph.initializer


def test_fp16_overflows_as_it_does_in_the_reference():
    body = "h = Cast<to=10>(x); m = Mul(h, big); d = Div(m, big); y = Cast<to=1>(d)"
    model, x = netkiln.load(onnx_model((1, 9), body, big=np.float16(60000))), 2 * weights(1, 9)
    (actual,) = netkiln.compile(model, "torch")(x)
    assert np.isinf(actual).any()
    np.testing.assert_array_equal(actual, ReferenceEngine(model)(x)[0])


@pytest.mark.slow
def test_the_onnx_package_s_cases_pass_wherever_they_compile():
    passed, faults = 0, []
    for name, proto, first, outputs in node_cases():
        try:
            model = netkiln.load(proto)
            make_plan(model, find_target("host"))
        except netkiln.NetkilnError:
            continue
        engine = netkiln.compile(model, "torch")
        if list(model.input_shapes.values()) not in ([], [first.shape]):  # `load` made the batch one.
            first, outputs = first[:1], [output[:1] for output in outputs]
        try:
            for actual, expected in zip(engine(*[first][: len(model.input_shapes)]), outputs, strict=True):
                assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
                np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=1e-3, atol=1e-5)
            # Attention gives out its keys, which are constant here and so have no batch.
            if first.ndim and first.size and model.input_shapes and "with_past" not in name:
                assert_batches_like_single_runs(model, [[first], [np.flip(first).copy()]])
            passed += 1
        except Exception as error:
            faults.append(f"{name}: {error!r:.200}")
    assert not faults, "\n".join(faults)
    assert passed > 400
