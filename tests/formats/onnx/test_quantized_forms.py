"""Files made by ONNX Runtime's own quantizer, against its own answers."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization as ort

import netkiln
from netkiln.engines.choose import create_engine
from netkiln.errors import NetkilnWarning
from netkiln.passes.integer import to_integer

from support import assert_close
from support.onnx_text import onnx_model, operators, run_onnx, weights

BODY = """
c = Conv<pads=[1,1,1,1]>(x, w, b); l = LeakyRelu<alpha=0.2>(c); s = Sigmoid(c); m = Mul(l, s); a = Add(m, c)
p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a); v = AveragePool<kernel_shape=[2,2], strides=[2,2]>(a)
j = Concat<axis=1>(p, v); u = Resize(j, , twice); d = Pad(u, pads); e, f = Split<axis=1>(d, halves)
h = Where(mask, e, f); g = GlobalAveragePool(h); r = Reshape(g, row)
k = MatMul(r, matrix); z = Gemm<transB=1>(k, dense, bias); y = Softmax(z)"""
SHAPE = (1, 3, 8, 8)


def network():
    constants = {"w": weights(4, 3, 3, 3), "b": weights(4), "matrix": weights(4, 6), "dense": weights(5, 6)}
    constants |= {"twice": [1.0, 1, 2, 2], "pads": [0, 0, 1, 0, 0, 0, 0, 1], "halves": [4, 4], "row": [1, 4]}
    proto = onnx_model(
        SHAPE, BODY, 17, "float[1,5] y, float[1,4,9,9] h", bias=weights(5), mask=weights(9, 9) > 0, **constants
    )
    del proto.opset_import[1:]
    for node in proto.graph.node:
        node.name = f"layer_{node.output[0]}"
    return proto


class Samples(ort.CalibrationDataReader):
    def __init__(self):
        self.feeds = ({"x": weights(*SHAPE, seed=seed)} for seed in range(4))

    def get_next(self):
        return next(self.feeds, None)


def qoperator_file(path, kind, per_channel):
    types = {"activation_type": ort.QuantType[kind], "weight_type": ort.QuantType[kind]}
    # Without VNNI, ONNX Runtime's own sums saturate unless weights keep to 7 bits.
    options = {"quant_format": ort.QuantFormat.QOperator, "per_channel": per_channel, "reduce_range": True}
    ort.quantize_static(
        network(), path, Samples(), extra_options={"ForceQuantizeNoInputCheck": True}, **types, **options
    )
    return onnx.load(path)


@pytest.mark.parametrize(("kind", "per_channel"), [("QUInt8", False), ("QUInt8", True), ("QInt8", True)])
def test_the_qoperator_form_becomes_qdq(tmp_path, kind, per_channel):
    proto = qoperator_file(tmp_path / "q.onnx", kind, per_channel)
    assert len({node.op_type for node in proto.graph.node if node.op_type.startswith(("QL", "QG"))}) == 12
    model = netkiln.load(tmp_path / "q.onnx")
    onnx.checker.check_model(model.to_proto(), full_check=True)
    assert not {"Conv", "MatMul", "Gemm", "Add", "Softmax", "AveragePool"} & set(operators(to_integer(model)))
    x = weights(*SHAPE)
    for actual, expected in zip(create_engine(model, "reference")(x), run_onnx(proto, x), strict=True):
        # Runtimes round halves differently, by one step in 255.
        assert_close(actual, expected, 0.01)


def dynamic_file(path, per_channel=False):
    ort.quantize_dynamic(network(), path, per_channel=per_channel, weight_type=ort.QuantType.QUInt8)
    return path


@pytest.mark.parametrize("per_channel", [False, True])
def test_the_dynamic_form_loads_with_float_weights_and_says_so(tmp_path, per_channel):
    with pytest.warns(NetkilnWarning, match="dynamically quantized, .* in 3 layers"):
        model = netkiln.load(dynamic_file(tmp_path / "d.onnx", per_channel))
    assert not [name for name in operators(model) if "Quantize" in name or "Integer" in name or name == "Cast"]
    x = weights(*SHAPE)
    for actual, expected in zip(run_onnx(model.to_proto(), x), run_onnx(network(), x), strict=True):
        assert_close(actual, expected, 0.02)


@pytest.mark.parametrize(
    "body",
    [
        "y = com.microsoft.DynamicQuantizeMatMul(x, w, scale, zero, bias)",
        "q, s, z = DynamicQuantizeLinear(x); y = com.microsoft.MatMulIntegerToFloat(q, w, s, scale, z, zero, bias)",
    ],
)
def test_fused_dynamic_products_load(body):
    w, zero, scale = (weights(4, 3) * 100).astype(np.int8), np.array([1, 0, -5], np.int8), weights(3, low=0.1)
    with pytest.warns(NetkilnWarning, match="float weights"):
        model = netkiln.load(onnx_model((2, 4), body, w=w, zero=zero, scale=scale, bias=weights(3)))
    x = weights(2, 4)
    assert_close(run_onnx(model.to_proto(), x)[0], x @ ((w - zero) * scale) + weights(3))


@pytest.mark.slow
def test_both_forms_build_and_pass(tmp_path):
    qoperator_file(tmp_path / "q.onnx", "QInt8", True)
    report = netkiln.build(netkiln.load(tmp_path / "q.onnx"), tmp_path / "q", original=tmp_path / "q.onnx")
    assert (report.passed, report.precision) == (True, "int8")
    with pytest.warns(NetkilnWarning, match="float weights"):
        model = netkiln.load(dynamic_file(tmp_path / "d.onnx"))
    report = netkiln.build(model, tmp_path / "d", original=tmp_path / "d.onnx")
    assert (report.passed, report.reference) == (True, "ONNX Runtime on the graph as loaded")


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamically_quantized_lstm_loads(tmp_path, per_channel):
    body = '[lstm] y = LSTM<hidden_size=3, direction="bidirectional">(x, w, r)'
    proto = onnx_model((5, 1, 4), body, 17, "float[5,2,1,3] y", w=weights(2, 12, 4), r=weights(2, 12, 3))
    del proto.opset_import[1:]
    x = weights(5, 1, 4)
    (expected,) = run_onnx(proto, x)
    ort.quantize_dynamic(proto, tmp_path / "d.onnx", per_channel=per_channel)
    with pytest.warns(NetkilnWarning, match="float weights"):
        model = netkiln.load(tmp_path / "d.onnx")
    assert_close(run_onnx(model.to_proto(), x)[0], expected, 0.02)
