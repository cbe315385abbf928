import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import netkiln
from netkiln.model.graph import layer_names
from netkiln.ops.evaluate import evaluate

from support.onnx_text import assert_same, batch_norm, onnx_model, operators, simplified, weights

IMAGE = (1, 3, 5, 6)
KERNEL = weights(3, 3, 3, 3)
SPATIAL = [0, 0, 1, 2, 0, 0, 0, 1]
TO_LAST, TO_FIRST = "Transpose<perm=[0, 2, 3, 1]>", "Transpose<perm=[0, 3, 1, 2]>"


def test_dropout_identities_and_dead_layers_go():
    body = "i = Identity(x); r = Relu(i); unused = Exp(r); c = Cast<to=1>(r); y = Dropout(c)"
    [node] = simplified(onnx_model(IMAGE, body)).graph
    assert layer_names(node) == ["r", "c", "y"]


def test_two_outputs_of_one_value_keep_both_names():
    assert operators(simplified(onnx_model(IMAGE, "y = Relu(x); z = Dropout(y)", outputs="y, z"))) == [
        "Relu",
        "Identity",
    ]


def test_quantizing_a_weight_folds_but_dequantizing_it_does_not():
    body = "q = QuantizeLinear(w, s, z); d = DequantizeLinear(q, s, z); y = Conv(x, d)"
    model = simplified(onnx_model(IMAGE, body, w=KERNEL, s=0.01, z=np.int8(0)), tolerance=0)
    assert operators(model) == ["DequantizeLinear", "Conv"]


@pytest.mark.parametrize(
    ("pad", "pads", "reader", "folds"),
    [
        ("Pad(x, pads)", SPATIAL, "Conv<pads=[1, 0, 1, 0], strides=[2, 2]>(p, w)", True),
        ("Pad(x, pads, , axes)", [1, 2, 3, 0], 'Conv<auto_pad="VALID">(p, w)', True),
        ("Pad(x, pads, one)", SPATIAL, "Conv(p, w)", False),
        ('Pad<mode="edge">(x, pads)', SPATIAL, "Conv(p, w)", False),
        ("Pad(x, pads)", [0, 0, -1, 0, 0, 0, 0, 0], "Conv(p, w)", False),
        ("Pad(x, pads)", [0, 1, 0, 0, 0, -1, 0, 0], "Conv(p, w)", False),
        ("Pad(x, pads)", [1, 0, 0, 0, 0, 0, 0, 0], "Conv(p, w)", False),
        ("Pad(x, pads)", SPATIAL, 'Conv<auto_pad="SAME_UPPER">(p, w)', False),
        ("Pad(x, pads)", SPATIAL, "MaxPool<kernel_shape=[2, 2]>(p)", False),
    ],
)
def test_only_spatial_zeros_fold_into_a_convolution(pad, pads, reader, folds):
    proto = onnx_model(IMAGE, f"p = {pad}; y = {reader}", w=KERNEL, pads=pads, axes=[-1, 2], one=1.0)
    assert ("Pad" not in operators(simplified(proto))) == folds


def test_transposes_cancel_across_a_residual_and_its_constants():
    body = f"""n = Neg(x); a = {TO_LAST}(x); b = {TO_LAST}(n); s = Add(a, b); p = PRelu(s, slope); r = Mul(p, s);
        y = {TO_FIRST}(r); t = {TO_FIRST}(p); z = Softmax(t)"""
    model = simplified(onnx_model(IMAGE, body, outputs="y, z", slope=weights(3)))
    assert operators(model) == ["Neg", "Add", "PRelu", "Mul", "Softmax"]
    assert model.graph[-1].inputs[0].name == "t"


@pytest.mark.parametrize(
    ("body", "outputs", "left"),
    [
        (f"y = {TO_LAST}(a)", "y", 1),
        (f"b = {TO_FIRST}(a); y = Relu(b)", "y", 0),
        (f"r = Relu(a); y = {TO_FIRST}(r)", "y, r", 2),
        (f"r = Softmax(a); y = {TO_FIRST}(r)", "y", 2),
        (f"r = Relu(a); y = {TO_LAST}(r)", "y", 2),
    ],
)
def test_transposes_merge_and_cancel_only_where_that_is_exact(body, outputs, left):
    model = simplified(onnx_model(IMAGE, f"a = {TO_LAST}(x); {body}", outputs=outputs))
    assert operators(model).count("Transpose") == left


def test_a_tensor_plus_its_own_transpose_stays_so():
    flip = "Transpose<perm=[0, 1, 3, 2]>"
    simplified(onnx_model((1, 2, 4, 4), f"a = {flip}(x); r = Relu(a); t = {flip}(r); s = Add(r, t); y = {flip}(s)"))


# Each keeps the shape 1x3x3x3, so that any can follow any.
STEPS = [
    *("Conv<pads=[1, 1, 1, 1]>({a}, w)", "Conv({a}, point, b)", "ConvTranspose({a}, point)", "MatMul({a}, matrix)"),
    *("BatchNormalization({a}, g, b, m, v)", "Mul({a}, s)", "Sub(s, {a})", "Add({a}, b)", "Add({a}, {b})"),
    *("Relu({a})", "Dropout({a})", TO_LAST + "({a})", TO_FIRST + "({a})"),
]


@pytest.mark.slow
@settings(max_examples=100)
@given(
    st.lists(st.tuples(st.sampled_from(STEPS), st.sampled_from([0, 0, 0, 1]), st.integers(0, 3)), min_size=3), st.data()
)
def test_any_mix_of_layers_keeps_its_outputs_and_what_its_names_mean(steps, data):
    names, lines = ["x"], []
    for step, *back in steps[:10]:
        first, second = (names[max(0, len(names) - 1 - distance)] for distance in back)
        names.append(f"t{len(names)}")
        lines.append(f"{names[-1]} = {step.format(a=first, b=second)}")
    outputs = ", ".join(sorted({names[-1], data.draw(st.sampled_from(names[1:]))}))
    constants = {"w": KERNEL, "point": weights(3, 3, 1, 1), "matrix": weights(3, 3), "s": weights(3, 1, 1)}
    constants |= batch_norm(3)
    model = simplified(onnx_model((1, 3, 3, 3), ";".join(lines), outputs=outputs, **constants))
    kept = [node.outputs[0].name for node in model.graph if node.outputs[0].name in names]
    every = onnx_model((1, 3, 3, 3), ";".join(lines), outputs=", ".join(kept), **constants)
    assert_same(netkiln.load(model, outputs=kept), every)


def test_evaluate_takes_absent_inputs_either_way():
    [node] = netkiln.load(onnx_model((3,), "y = Clip(x, , top)", top=0.5)).graph
    x, top = np.array([-1, 0, 1], np.float32), np.float32(0.25)
    for arrays in ([x, None, top], [x, top]):
        assert evaluate(node, arrays)[0].tolist() == [-1, 0, 0.25]
