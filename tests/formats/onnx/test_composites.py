"""Operators that load as others."""

import numpy as np
import pytest

import netkiln

from support import assert_close
from support.onnx_text import loaded, onnx_model, operators, run_onnx, weights


def einsum(equation, shapes):
    names = "abc"[: len(shapes)]
    declared = ", ".join(f"float{list(shape) or ''} {name}" for name, shape in zip(names, shapes, strict=True))
    return onnx_model(declared, f'[mix] y = Einsum<equation="{equation}">({", ".join(names)})')


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij->ij", [(2, 3)]),
        ("ji", [(2, 3)]),
        ("ij->", [(2, 3)]),
        ("...ii ->...i", [(2, 5, 5)]),
        ("iji,kii", [(3, 2, 3), (4, 3, 3)]),
        ("i,i", [(5,), (5,)]),
        ("i,j->ji", [(5,), (2,)]),
        (",i->i", [(), (2,)]),
        ("bqc,bchw->bqhw", [(2, 3, 5), (2, 5, 6, 7)]),
        ("bmchw,bnmc->bmhwn", [(1, 2, 3, 5, 6), (1, 7, 2, 3)]),
        ("bchw,bchw->bhw", [(2, 5, 6, 7), (2, 5, 6, 7)]),
        ("...ij,...jk", [(4, 1, 2, 3), (5, 3, 6)]),
        ("ij,jk->ki", [(2, 1), (3, 4)]),
        ("Ab,bc,cxD", [(2, 3), (3, 4), (4, 5, 6)]),
        ("bi,oij,bj->bo", [(2, 3), (5, 3, 4), (2, 4)]),
    ],
)
def test_einsum_computes_what_numpy_does(equation, shapes):
    model, arrays = netkiln.load(einsum(equation, shapes)), [weights(*s, seed=n) for n, s in enumerate(shapes)]
    assert "Einsum" not in operators(model) and "mix" in [node.name for node in model.graph]
    (actual,), expected = run_onnx(model.to_proto(), *arrays), np.einsum(equation, *arrays)
    assert actual.shape == expected.shape
    assert_close(actual, expected, 1e-5)


def test_einsum_multiplies_by_its_weights_on_the_right():
    proto = onnx_model((1, 5, 6), '[mix] y = Einsum<equation="oc,bcn->bno">(w, x)', w=weights(3, 5))
    (product,) = [node for node in loaded(proto).graph if node.op_type == "MatMul"]
    assert product.name == "mix" and product.inputs[1].const_value is not None


@pytest.mark.parametrize("equation", ["ij->j", "ij,jk->iz", "ij,jk->ii", "ijk,jk", "i j,k1", "ij,ik", "i..j,jk"])
def test_an_equation_that_does_not_fit_is_named(equation):
    with pytest.raises(netkiln.NetkilnError, match=r"layer mix \(Einsum\)"):
        netkiln.load(einsum(equation, [(2, 3), (3, 4)]))


@pytest.mark.parametrize("power", [1, 2, 3])
def test_global_lp_pool(power):
    x, model = weights(2, 5, 4, 6), netkiln.load(onnx_model((2, 5, 4, 6), f"y = GlobalLpPool<p={power}>(x)"))
    expected = np.linalg.norm(x.reshape(2, 5, 1, 1, -1), power, axis=-1)
    assert_close(run_onnx(model.to_proto(), x)[0], expected, 1e-5)


def test_image_scaler():
    x, body = weights(1, 3, 4, 6), "y = ImageScaler<scale=0.5, bias=[1.0, -2.0, 3.0]>(x)"
    model = netkiln.load(onnx_model(x.shape, body, opset=8))
    assert_close(run_onnx(model.to_proto(), x)[0], x / 2 + np.float32([1, -2, 3])[:, None, None], 1e-6)


@pytest.mark.parametrize(("name", "opset"), [("RMSNormalization", 23), ("SimplifiedLayerNormalization", 17)])
@pytest.mark.parametrize("axis", [-1, 1])
def test_rms_norm(name, opset, axis):
    scale = weights(*(2, 5, 6)[axis:])
    loaded(onnx_model((2, 5, 6), f"y = {name}<axis={axis}, epsilon=0.1>(x, g)", opset, g=scale))
