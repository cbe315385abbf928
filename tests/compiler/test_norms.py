"""Layer norm in one step."""

import pytest

import netkiln
from netkiln.compiler import make_plan
from netkiln.compiler.targets import TARGETS

from support.compiling import assert_compiled_like_onnx_runtime
from support.onnx_text import onnx_model, weights


def norm(*shape, axis=-1, before="Identity", after="Identity", parameters=None, inputs="g, b"):
    body = f"t = {before}(x); n = LayerNormalization<axis={axis}>(t, {inputs}); y = {after}(n)"
    parameters = parameters or shape[axis:]
    return onnx_model(shape, body, g=weights(*parameters), b=weights(*parameters, seed=1))


def in_one_step():
    return [
        *(norm(1, rows, size) for rows, size in ((1, 1), (3, 5), (16, 17), (37, 40), (50, 192))),
        norm(2, 3, 4, 5, axis=2),
        norm(3, 18, 35, inputs="g", after="Gelu"),
    ]


def test_a_layer_norm_is_one_step():
    for proto in in_one_step():
        assert [step.call.kernel for step in make_plan(netkiln.load(proto), TARGETS["avx2"]).steps] == ["norm"]


@pytest.mark.slow
def test_rows_of_any_length_and_layout():
    others = [
        norm(1, 6, 5, 7, before="Transpose<perm=[0,2,3,1]>", after="Transpose<perm=[0,3,1,2]>", parameters=(6,)),
        norm(2, 3, 4, 5, axis=2, parameters=(5,)),
        norm(2, 9000),
        # A mean far above the spread, which a sum of squares would lose.
        onnx_model((3, 40), "t = Add(x, far); y = LayerNormalization(t, g)", far=30.0, g=weights(40)),
    ]
    assert_compiled_like_onnx_runtime([*in_one_step(), *others], 1e-4, threads=2)
