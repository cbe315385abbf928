"""A squeeze-and-excite gate moves to the weights that follow it."""

import pytest

import netkiln
from netkiln.model.graph import constant_of
from netkiln.passes import simplify
from netkiln.passes.economy.gates import gate_weights

from support.compiling import assert_compiled_like_onnx_runtime
from support.onnx_text import assert_same, onnx_model, weights


def excited(shape, filters, gate="m = Mul(a, g)", end="y = Relu(c)"):
    body = f"a = Conv(x, k); p = GlobalAveragePool(a); g = Sigmoid(p); {gate}; c = Conv(m, w, b); {end}"
    ones = [1] * (len(shape) - 2)
    return onnx_model(shape, body, k=weights(21, 3, *ones), w=weights(filters, 21, *ones), b=weights(filters))


FIRING = [
    excited((1, 3, 13, 11), 5),
    excited((1, 3, 19, 23), 21, "m = Mul(g, a)", "y = Add(c, a)"),
    excited((1, 3, 70), 3),
    # Large enough for a chain.
    excited((1, 3, 67, 45), 70, end="y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c)"),
]
OTHERS = [
    excited((1, 3, 7, 7), 5),
    excited((1, 3, 13, 11), 5, "t = Concat<axis=0>(a, a); m = Mul(t, g)"),
    excited((1, 3, 19, 23), 21, end="y = Add(c, m)"),
    excited((1, 3, 13, 11), 5, "s = Sigmoid(a); m = Mul(a, s)"),
]


@pytest.mark.parametrize("index", range(len(FIRING + OTHERS)))
def test_only_a_private_gate_of_one_large_image_moves(index):
    proto = (FIRING + OTHERS)[index]
    model = simplify(netkiln.load(proto))
    gate_weights(model.graph)
    assert_same(model, proto)
    moved = any(node.op_type == "Conv" and constant_of(node.inputs[1]) is None for node in model.graph)
    assert moved == (index < len(FIRING))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["host", "portable"])
def test_gated_weights_compile(target):
    plan = assert_compiled_like_onnx_runtime(FIRING, target=target, threads=3).plan
    linked = [link.call for step in plan.steps if step.call.chain for link in step.call.chain.links]
    assert plan.target.lanes < 16 or any(c.kernel == "conv" and c.operands[2].buffer.space == "arena" for c in linked)
