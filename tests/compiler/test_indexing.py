"""Computed indices and exact integers, on the ends of their ranges."""

import numpy as np
import pytest

import netkiln
from netkiln.compiler import make_plan
from netkiln.compiler.targets import find_target
from netkiln.errors import ModelError, UnsupportedError

from support.compiling import make_test, write_program
from support.indexing import Cases, arithmetic, assert_exact, every_operator, gathers, scatters
from support.onnx_text import onnx_model, run_onnx, weights


@pytest.mark.slow
@pytest.mark.parametrize(("target", "threads"), [("host", 3), ("cortex-m4", 1)])
def test_every_operator_is_exact(target, threads):
    model, inputs, expected = every_operator()
    assert_exact(netkiln.compile(model, target=target, threads=threads), inputs, expected)


@pytest.mark.slow
def test_no_index_and_no_integer_upsets_the_sanitizers(tmp_path):
    """The data are the caller's own arrays, so that a step past either end of one is seen."""
    cases = Cases()
    arithmetic(cases, np.int64)
    for add in (gathers, scatters):
        add(cases, weights(3, 5, 6).round(), wild=True)
    model, inputs, expected = cases.model()
    folder = write_program(tmp_path, model, [*inputs, *expected.values()], "portable", tolerance=0)
    flags = "-O0 -Wall -Wextra -pedantic -Werror -fsanitize=address,undefined -fno-sanitize-recover=all"
    make_test(folder, "CC=gcc", f"CFLAGS={flags}")


def test_the_indices_of_a_max_pool_can_be_gathered_and_ranked():
    body = (
        "m, i = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x); f = Reshape(i, flat); "
        "y = GatherElements<axis=2>(f, k); t, u = TopK(f, two)"
    )
    proto = onnx_model("float[1,2,4,4] x, int64[1,2,2] k", body, outputs="m, y, t, u", flat=[1, 2, 4], two=[2])
    inputs = weights(1, 2, 4, 4), np.array([[[3, 1], [0, 2]]], np.int64)
    for actual, wanted in zip(netkiln.compile(netkiln.load(proto))(*inputs), run_onnx(proto, *inputs), strict=True):
        np.testing.assert_array_equal(actual, wanted)


def test_the_torch_engine_gives_the_same():
    model, inputs, expected = every_operator()
    assert_exact(netkiln.compile(model, "torch"), inputs, expected)


@pytest.mark.parametrize("operator", ["Div", "Mod"])
def test_the_reference_survives_any_divisor(operator):
    model = netkiln.load(onnx_model("int64[3] a, int64[3] b", f"y = {operator}(a, b)"))
    (y,) = netkiln.compile(model, "reference")(np.array([-(2**63), 5, -7]), np.array([-1, 0, 2]))
    assert y.tolist() == {"Div": [-(2**63), 0, -3], "Mod": [0, 0, 1]}[operator]


def test_the_reference_names_an_index_that_is_out_of_range():
    model = netkiln.load(onnx_model("float[3] x, int64[1] i", "[pick] y = Gather(x, i)"))
    with pytest.raises(UnsupportedError, match=r"(?s)pick.*out of"):
        netkiln.compile(model, "reference")(weights(3), np.array([3]))


@pytest.mark.parametrize(
    ("inputs", "body", "reason"),
    [
        ("int64[1,4] i", "GatherElements(x, i)", "larger than its data"),
        ("int64[3] i", "GatherElements(x, i)", "rank"),
        ("int64[1,3] i, float[1,2] u", "ScatterElements(x, i, u)", "one update for each"),
        ("int64[1,1] i, float[1,4] u", "ScatterND(x, i, u)", "one update for each"),
        ("int64[1,3] i, float[1] u", "ScatterND(x, i, u)", "too many axes"),
        ("int64[1,4,1] i", "GatherND<batch_dims=2>(x, i)", "too many axes|rank"),
        ("float[1] u", "ScatterND(x, at, u)", "outside an axis"),
    ],
)
def test_shapes_that_would_reach_outside_a_tensor_are_refused(inputs, body, reason):
    with pytest.raises(ModelError, match=reason):
        netkiln.load(onnx_model(f"float[1,3] x, {inputs}", f"y = {body}", at=[[0, 3]]))


def test_integers_never_go_through_floats():
    model = netkiln.load(onnx_model("int64[4] x", "[root] y = ReduceL2(x)"))
    with pytest.raises(UnsupportedError, match="on floats, not on int64"):
        make_plan(model, find_target("portable"))
