"""Every kernel against ONNX Runtime, on seeded shapes that fit no tile."""

import numpy as np
import pytest

import netkiln
from netkiln.compiler.targets import find_target

from support import odd_layers, require
from support.compiling import (
    SEED,
    assert_compiled_like_onnx_runtime,
    kernels_of,
    make_test,
    make_test_on_simde,
    with_answers,
    write_program,
)
from support.onnx_text import onnx_model, run_onnx, weights

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("target", ["host", "portable"])
@pytest.mark.parametrize("kind", odd_layers.KINDS)
def test_odd_layers_match_onnx_runtime(kind, target):
    layers = odd_layers.seeded(kind, 5 if kind.__name__ in ("conv", "winograd", "transposed") else 10, SEED)
    engine = assert_compiled_like_onnx_runtime(layers, target=target, threads=3)
    kernels = kernels_of(engine.plan)
    assert kind.__name__ in kernels or kind.__name__ not in ("conv", "winograd", "depthwise", "pool")


def test_depthwise_pixels_that_share_a_vector_match_at_every_edge():
    def layer(channels, width, kernel, dilation, pads):
        window = f"group={channels}, dilations=[1,{dilation}], pads=[1,{pads[0]},1,{pads[1]}]"
        body = f"a = Conv(x, k); d = Conv<{window}>(a, w, b); p = PRelu(d, s); y = Conv(p, k)"
        shapes = {"k": (channels, channels, 1, 1), "w": (channels, 1, 3, kernel), "b": (channels,)}
        constants = {name: weights(*shape) for name, shape in (shapes | {"s": (channels, 1, 1)}).items()}
        return onnx_model((1, channels, 5, width), body, **constants)

    cases = [(8, 70, 3, 1, (1, 1)), (4, 40, 5, 1, (2, 2)), (2, 8, 3, 3, (3, 3)), (4, 9, 2, 1, (0, 0))]
    layers = [layer(*case) for case in (*cases, (4, 96, 3, 35, (35, 35)), (2, 3, 3, 1, (0, 7)))]
    plan = assert_compiled_like_onnx_runtime(layers, threads=2).plan
    variants = [call.variant for step in plan.steps for call in step.call.parts() if call.kernel == "depthwise"]
    assert any("pixels as one" in variant for variant in variants) == (plan.target.lanes > 1)


def test_a_sigmoid_that_is_faint_everywhere_passes_its_build(tmp_path):
    model = netkiln.load(onnx_model((1, 3, 8, 8), "d = Sub(x, b); y = Sigmoid(d)", b=np.float32([14])))
    x = weights(1, 3, 8, 8)
    report = netkiln.build(model, tmp_path, [x])
    assert report.passed
    exact = 1 / (1 + np.exp(14 - x.astype(float)))
    np.testing.assert_allclose(report.verification.test_vector[1], exact, rtol=1e-5)


def test_a_vector_times_a_stack_of_matrices_adds_each_ones_own_residual():
    body = "r = Tanh(other); p = MatMul(x, w); y = Add(p, r)"
    assert_compiled_like_onnx_runtime([onnx_model("float[5] x, float[3, 7] other", body, w=weights(3, 5, 7))])


@pytest.fixture(scope="module")
def mixture():
    layers = [layer for kind in odd_layers.KINDS for layer in odd_layers.seeded(kind, 3, SEED + 1)]
    model, inputs, expected = with_answers(layers)
    return model, [*inputs, *(array for _, array in expected)]


@pytest.mark.parametrize("target", ["host", "portable"])
def test_the_sanitizers_find_nothing(mixture, target, tmp_path):
    folder = write_program(tmp_path, *mixture, target, threads=2)
    make_test(folder, "CC=gcc", "CFLAGS=-O0 -g -fsanitize=address,undefined -fno-sanitize-recover=all")


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("target", ["host", "portable"])
def test_the_c_compiles_without_a_warning(mixture, target, compiler, tmp_path):
    require(compiler)
    folder = write_program(tmp_path, *mixture, target, threads=2)
    result = make_test(folder, "all", f"CC={compiler}", "CFLAGS=-O2 -Wall -Wextra -pedantic -Werror")
    assert result.stderr == ""


@pytest.mark.parametrize("target", ["avx2", "avx512"])
def test_each_x86_target_matches(mixture, target, tmp_path):
    if not find_target(target).runs_here:
        pytest.skip(f"this CPU cannot run {target}")
    make_test(write_program(tmp_path, *mixture, target))


def test_avx512_matches_on_any_cpu_through_simde(mixture, tmp_path):
    make_test_on_simde(write_program(tmp_path, *mixture, "avx512"))


def test_the_thread_count_changes_no_bit(mixture):
    model, vector = mixture
    inputs = vector[: len(model.input_shapes)]
    alone = netkiln.compile(model)(*inputs)
    for threads in (2, 7):
        for actual, expected in zip(netkiln.compile(model, threads=threads)(*inputs), alone, strict=True):
            np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("target", ["host", "portable"])
def test_a_large_bias_costs_one_rounding(target):
    """A channel that barely varies is scaled up by the next layer, and its rounding with it."""
    body = "y = Conv<strides=[2,2]>(x, w, b); z = Conv<group=16>(x, d, b)"
    filters, bias = {"w": weights(16, 16, 3, 3), "d": weights(16, 1, 5, 5)}, np.full(16, 3000, np.float32)
    x, exact = weights(1, 16, 9, 9), onnx_model((1, 16, 9, 9), body, outputs="y, z", b=0 * bias, **filters)
    model = netkiln.load(onnx_model(x.shape, body, outputs="y, z", b=bias, **filters))
    for actual, sums in zip(netkiln.compile(model, target=target)(x), run_onnx(exact, x), strict=True):
        assert np.abs(actual - (sums.astype(float) + 3000)).max() < 0.6 * np.spacing(np.float32(3000))
