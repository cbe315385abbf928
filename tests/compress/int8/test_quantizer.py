"""Quantized Models against the float ones that they came from, and against ONNX Runtime on the saved file."""

import numpy as np
import onnx
import pytest

import netkiln
from netkiln.compiler import lower_model
from netkiln.compress.int8 import summarise
from netkiln.engines.integer import IntegerEngine
from netkiln.model.graph import attribute, constant_of
from netkiln.ops.evaluate import open_session
from netkiln.passes.integer import to_integer
from netkiln.passes.integer.true_units import meaning_of, true_grids

from support.onnx_text import batch_norm, onnx_model, operators, run_onnx, weights
from support.qdq import NETWORKS, inputs, network

pytestmark = pytest.mark.filterwarnings("ignore::netkiln.NetkilnWarning")

IMAGE = (1, 4, 9, 11)
UNEVEN = np.float32([1e-3, 0.03, 1, 30, 1e3, 5]).reshape(6, 1, 1, 1)


def quantized(proto, **options):
    model = netkiln.load(proto)
    return netkiln.quantize(model, "int8", inputs(16, shape=model.input_shapes["x"]), verify=False, **options)


def outputs_of(proto, model):
    """The float file's first output and the integer engine's, on inputs that calibration did not see."""
    arrays, engine = inputs(4, seed=7, shape=model.input_shapes["x"]), IntegerEngine(model)
    return np.array([run_onnx(proto, x)[0] for x in arrays]), np.array([engine(x)[0] for x in arrays])


def decibels(expected, actual):
    return 10 * np.log10(np.square(expected).mean() / np.square(expected - actual).mean())


def snr(proto, **options):
    return decibels(*outputs_of(proto, quantized(proto, **options)))


def float_layers(model):
    return [layer.operator for layer in summarise(model).float_layers]


def products(model):
    return [node for node in to_integer(model).graph if attribute(node, "multipliers") is not None]


BODIES = {
    "relu6": "a = Conv(x, uneven); c = Clip(a, zero, six); d = Conv<group=6, pads=[1,1,1,1]>(c, k); y = Conv(d, v)",
    "relu6 in a sum": "a = Conv(x, w); c = Clip(a, zero, one); b = Conv(c, m); s = Add(c, b); y = Conv(s, v)",
    "clip below zero": "a = Conv(x, w); c = Clip(a, minus, one); y = Conv(c, v)",
    "prelu": "a = Conv(x, w); p = PRelu(a, slopes); b = Conv(p, m); s = Sum(p, b, a); q = PRelu(s, slopes);"
    "y = Conv(q, v)",
    "shuffle": "a = Conv(x, w); f = Reshape(a, split); t = Transpose<perm=[0,2,1,3,4]>(f); r = Reshape(t, whole);"
    "l, h = Split<axis=1, num_outputs=2>(r); n = Relu(h); j = Concat<axis=1>(n, l); y = Conv(j, v)",
    "resize to sizes": "a = Conv(x, w); r = Resize(a, , , sizes); y = Conv(r, v)",
    "space and depth": "a = Conv(x, eight); d = DepthToSpace<blocksize=2>(a); y = Conv(d, two)",
    "unpooling": "a = Conv(x, w); p, i = MaxPool<kernel_shape=[3,1], strides=[3,1]>(a); b = Conv(p, m);"
    "u = MaxUnpool<kernel_shape=[3,1], strides=[3,1]>(b, i); y = GlobalAveragePool(u)",
    "grouped transposed": "a = Conv(x, w); t = ConvTranspose<group=2, strides=[2,2]>(a, grouped); y = Conv(t, v)",
    "depthwise transposed": "a = Conv(x, w); t = ConvTranspose<group=6, strides=[2,1]>(a, k); y = Conv(t, v)",
    "flattened map": "a = Conv(x, w); r = Relu(a); f = Flatten(r); y = Gemm<alpha=0.5>(f, dense)",
    "tokens": "a = Conv(x, w); t = Transpose<perm=[0,2,3,1]>(a); b = MatMul(t, square); r = Relu(b);"
    "y = MatMul(r, square)",
    "channel mean": "a = Conv(x, w); n = ReduceMean(a, channel); s = Sigmoid(n); p = Mul(s, a); y = Conv(p, v)",
    "squeeze and excite": "a = Conv(x, w); n = GlobalAveragePool(a); e = Conv(n, m); s = Sigmoid(e); p = Mul(a, s);"
    "y = Conv(p, v)",
    "maximum": "a = Conv(x, w); b = Conv(a, m); c = Max(a, b); y = Conv(c, v)",
    "downsampler": "a = Conv(x, pair); p = MaxPool<kernel_shape=[1,1]>(x); j = Concat<axis=1>(a, p);"
    "n = BatchNormalization(j, g, beta, mean, variance); q = PRelu(n, slopes); y = Conv(q, v)",
    "padded channels": "a = Conv(x, pair); p = Pad(a, more); b = Conv(x, w); s = Add(p, b); y = Conv(s, v)",
    "output also read": "y = Conv(x, w); r = Relu(y); z = Conv(r, v)",
}
CONSTANTS = {
    "w": weights(6, 4, 1, 1),
    "m": weights(6, 6, 1, 1),
    "v": weights(5, 6, 1, 1),
    "k": weights(6, 1, 3, 3),
    "uneven": weights(6, 4, 1, 1) * np.float32([0.1, 0.3, 1, 3, 9, 5]).reshape(6, 1, 1, 1),
    "eight": weights(8, 4, 1, 1),
    "two": weights(3, 2, 1, 1),
    "pair": weights(2, 4, 1, 1),
    "grouped": weights(6, 3, 2, 2),
    "dense": weights(594, 7),
    "square": weights(6, 6),
    "slopes": weights(6, 1, 1),
    "zero": 0.0,
    "one": 1.0,
    "six": 6.0,
    "minus": -0.5,
    "channel": [1],
    "more": [0, 0, 0, 0, 0, 4, 0, 0],
    "split": [1, 2, 3, 9, 11],
    "whole": [1, 6, 9, 11],
    "sizes": [1, 6, 18, 22],
    **dict(zip(("g", "beta", "mean", "variance"), batch_norm(6).values(), strict=True)),
}


def example(name):
    if name in NETWORKS:
        return network(name)
    return onnx_model(IMAGE, BODIES[name], outputs="y, z" if " z = " in BODIES[name] else "y", **CONSTANTS)


@pytest.mark.parametrize("name", [*NETWORKS, *BODIES])
def test_the_file_is_standard_and_keeps_the_answers(name, tmp_path):
    proto = example(name)
    quantized(proto).save(tmp_path / "int8.onnx")
    saved, model = onnx.load(tmp_path / "int8.onnx"), netkiln.load(tmp_path / "int8.onnx")
    onnx.checker.check_model(saved, full_check=True)
    assert [output.name for output in saved.graph.output] == [output.name for output in proto.graph.output]
    expected, actual = outputs_of(proto, model)
    assert decibels(expected, actual) > (20 if name == "unpooling" else 27)
    assert float_layers(model) == []

    x = inputs(1, seed=7)[0]
    plain = run_onnx(saved, x)[0]
    assert np.abs(plain - actual[0]).max() <= np.ptp(expected) / 60
    assert np.mean(np.isclose(plain, actual[0], atol=1e-3 * np.ptp(expected))) > 0.9
    assert open_session(saved, optimize=True).run(None, {"x": x})[0].shape == plain.shape


@pytest.mark.parametrize("name", ["relu6", "shuffle", "gated", "downsampler"])
def test_true_grids_turn_integers_back_into_the_float_tensors(name, tmp_path):
    original, x = netkiln.load(example(name)), inputs(1)[0]
    quantized(example(name)).save(tmp_path / "int8.onnx")
    model = netkiln.load(tmp_path / "int8.onnx")
    floats, integers = dict(netkiln.compile(original, "reference").trace(x)), dict(IntegerEngine(model).trace(x))
    pairs = [
        (floats[n], grid.real(integers[q]))
        for q, (n, grid) in true_grids(model).items()
        if q in integers and n in floats
    ]
    assert len(pairs) >= 2
    assert min(decibels(*pair) for pair in pairs) > 25
    # A tensor that keeps its name keeps its meaning.
    for tensor, array in netkiln.engines.reference.ReferenceEngine(model).trace(x):
        assert tensor not in floats or decibels(floats[tensor], array) > 25, tensor


@pytest.mark.parametrize("between", ["r = Relu(a)", "r = LeakyRelu(a)", "p = Relu(a); r = Add(p, a)"])
def test_channels_a_million_times_apart_all_keep_their_signal(between):
    body = f"a = Conv(x, w); {between}; d = Conv<group=6, pads=[1,1,1,1]>(r, k); y = Conv(d, v)"
    uneven = np.float32([0.01, 0.03, 1, 30, 10, 5]).reshape(6, 1, 1, 1) if "Add" in between else UNEVEN
    constants = {"w": CONSTANTS["w"] * uneven, "k": CONSTANTS["k"] / uneven, "v": CONSTANTS["v"]}
    assert snr(onnx_model(IMAGE, body, **constants)) > 30


def test_each_group_of_a_transposed_convolution_keeps_its_size_where_it_gives_floats():
    body = "a = Conv(x, w); t = ConvTranspose<group=2, strides=[2,2]>(a, grouped); [last] y = Conv(t, v)"
    grouped = CONSTANTS["grouped"] * np.float32([1, 1, 1, 4, 4, 4]).reshape(6, 1, 1, 1)
    assert snr(onnx_model(IMAGE, body, w=CONSTANTS["w"], grouped=grouped, v=CONSTANTS["v"]), keep_float=["last"]) > 27


def test_channels_behind_nearly_closed_gates_keep_their_signal():
    closed = np.float32([0, -6, 3, -5, -7, 1])
    body = "a = Conv(x, w); n = GlobalAveragePool(a); e = Conv(n, m, b); s = Sigmoid(e); p = Mul(a, s); y = Conv(p, v)"
    opened = CONSTANTS["v"] * (1 + np.exp(-closed)).reshape(6, 1, 1)
    assert snr(onnx_model(IMAGE, body, w=CONSTANTS["w"], m=CONSTANTS["m"] / 4, b=closed, v=opened)) > 30


@pytest.mark.parametrize("integer_only", [False, True])
def test_floats_step_in_where_rows_of_tables_leave_much_error(integer_only):
    """Two channels are nearly equal, and only their difference counts."""
    w, apart = CONSTANTS["uneven"] * UNEVEN, np.zeros((6, 6, 1, 1), np.float32)
    w[1] = 1.003 * w[4]
    apart[:, 1], apart[:, 4], apart[:, 0] = 1, -1, 1e5
    body = "a = Conv(x, w); h = HardSwish(a); d = Conv(h, apart); e = Conv(d, wide); r = Relu(e); y = Conv(r, last)"
    proto = onnx_model(IMAGE, body, w=w, apart=apart[:1], wide=weights(64, 1, 1, 1), last=weights(8, 64, 1, 1))
    model = quantized(proto, integer_only=integer_only)
    assert float_layers(model) == ([] if integer_only else ["HardSwish", "Conv"])
    assert (decibels(*outputs_of(proto, model)) > 25) != integer_only


def test_tables_get_rows_only_where_channels_are_uneven():
    def rows(gains):
        body = "a = Conv(x, w); s = Sigmoid(a); m = Mul(a, s); y = Conv(m, v)"
        proto = onnx_model(IMAGE, body, w=np.sign(CONSTANTS["w"]) * gains, v=CONSTANTS["v"] / gains.reshape(1, 6, 1, 1))
        model = quantized(proto)
        assert decibels(*outputs_of(proto, model)) > 30
        (table,) = [node.inputs[1] for node in to_integer(model).graph if node.op_type == "IntegerLookup"]
        return len(table.shape) > 1

    assert rows(np.float32([0.1, 0.1, 1, 1, 30, 30]).reshape(6, 1, 1, 1))
    assert not rows(np.ones((6, 1, 1, 1), np.float32))


@pytest.mark.parametrize("rescale", ["fixed", "shift"])
def test_dead_channels_and_tiny_filters_with_large_biases(rescale):
    filters = CONSTANTS["w"] * np.float32([0, 0, 1e-12, 1e-30, 1, 1]).reshape(6, 1, 1, 1)
    body = "a = Conv(x, w, b); r = Relu(a); y = Conv(r, v)"
    proto = onnx_model(IMAGE, body, w=filters, b=[0.0, -3, 2, 1, 0, 0.5], v=CONSTANTS["v"])
    assert snr(proto, rescale=rescale) > 35


def test_a_layer_that_is_all_dead_gives_its_followers_bias():
    body = "a = Conv(x, w, b); r = Relu(a); y = Conv(r, v, c)"
    assert snr(onnx_model(IMAGE, body, w=CONSTANTS["w"], b=[-9.0] * 6, v=CONSTANTS["v"], c=weights(5))) > 40


def test_attention_over_many_positions_keeps_its_small_probabilities():
    body = (
        "a = Conv(x, w); f = Reshape(a, flat); t = Transpose<perm=[0,2,1]>(f); s = MatMul(t, f); p = Softmax(s);"
        "o = MatMul(p, t); y = MatMul(o, v)"
    )
    assert snr(onnx_model((1, 4, 24, 24), body, w=CONSTANTS["w"], flat=[1, 6, -1], v=weights(6, 3))) > 27


@pytest.mark.parametrize(
    ("tail", "in_float"),
    [
        ("b = Conv(x, wide)", []),
        ("c = Conv(x, small); d = Add(c, cells); b = Mul(d, stride)", ["Add", "Mul", "Concat"]),
    ],
    ids=["raw", "decoded"],
)
def test_an_output_that_mixes_boxes_with_scores_keeps_both(tail, in_float):
    body = f"{tail}; l = Conv(x, w, low); s = Sigmoid(l); y = Concat<axis=1>(b, s)"
    cells = np.arange(99, dtype=np.float32).reshape(9, 11)
    small = weights(4, 4, 1, 1)
    proto = onnx_model(
        IMAGE, body, wide=300 * small, small=small, cells=cells, stride=8.0, w=CONSTANTS["w"], low=[-5.0] * 6
    )
    model = quantized(proto)
    expected, actual = outputs_of(proto, model)
    assert float_layers(model) == in_float
    assert decibels(expected[:, :, :4], actual[:, :, :4]) > (60 if in_float else 33)
    np.testing.assert_allclose(actual[:, :, 4:], expected[:, :, 4:], rtol=0.15, atol=1e-4)


def test_scores_that_calibration_never_showed_are_not_cut_short():
    filters, bias = np.float32([[4] * 4, [0] * 4]).reshape(2, 4, 1, 1), [-8.0, 0.0]
    proto = onnx_model(IMAGE, "l = Conv(x, w, b); y = Sigmoid(l)", w=filters, b=bias)
    model = netkiln.quantize(
        netkiln.load(proto),
        "int8",
        [*(x * 0.2 for x in inputs(16)), np.eye(4, 99, dtype="f4").reshape(IMAGE)],
        verify=False,
    )
    (scores,) = IntegerEngine(model)(np.ones(IMAGE, np.float32))
    assert scores[0, 0].min() > 0.99


def test_one_convolution_that_gives_both_boxes_and_scores():
    proto = onnx_model(
        IMAGE, "y = Conv(x, w)", w=CONSTANTS["w"] * np.float32([500] * 4 + [0.5] * 2).reshape(6, 1, 1, 1)
    )
    model = netkiln.load(proto)
    model = netkiln.quantize(
        model.with_card(model.card.replace(undecodable="a detector")), "int8", inputs(16), verify=False
    )
    expected, actual = outputs_of(proto, model)
    assert decibels(expected[:, :, 4:], actual[:, :, 4:]) > 25


@pytest.mark.parametrize("method", ["minmax", "percentile", "mse", "kl"])
def test_each_method_is_used_and_recorded(method):
    model = quantized(network("residual"), calibration=method)
    assert [meaning.method for meaning in map(meaning_of, model.graph) if meaning][1] == method
    assert model.card.quantization.calibration == method
    assert decibels(*outputs_of(network("residual"), model)) > 22


@pytest.mark.parametrize(("rescale", "bits_set"), [("shift", 1), ("double-shift", 2)])
def test_shift_modes_leave_multipliers_of_few_bits(rescale, bits_set):
    model = quantized(network("residual"), rescale=rescale)
    multipliers = np.concatenate([attribute(node, "multipliers") for node in products(model)])
    assert max(int(multiplier).bit_count() for multiplier in multipliers) == bits_set
    assert decibels(*outputs_of(network("residual"), model)) > 27


def test_a_part_that_is_cut_out_rescales_as_the_whole_does(tmp_path):
    constants = {"w": weights(6, 4, 3, 3), "v": weights(2, 6, 1, 1)}
    proto = onnx_model(IMAGE, "a = Conv(x, w); r = Relu(a); y = Conv(r, v)", **constants)
    (whole := quantized(proto, rescale="shift")).save(tmp_path / "whole.onnx")
    end = [node for node in whole.graph if node.op_type == "Conv"][-1].inputs[0].name
    for source in (whole, tmp_path / "whole.onnx"):
        part = netkiln.load(source, outputs=[end])
        (first,) = products(part)
        np.testing.assert_array_equal(attribute(first, "multipliers"), attribute(products(whole)[0], "multipliers"))
        assert summarise(part).rescale == "shift"


@pytest.mark.parametrize("bits", [4, 5, 7])
def test_narrow_weights_use_their_bits_and_no_more(bits):
    model = quantized(network("residual"), weight_bits=bits)
    stored = np.concatenate([constant_of(node.inputs[1]).ravel() for node in products(model)])
    assert (stored.min(), stored.max()) == (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    assert to_integer(model).graph.metadata_props["netkiln.weight_bits"] == str(bits)
    assert decibels(*outputs_of(network("residual"), model)) > 3.5 * bits


@pytest.mark.slow
def test_a_filter_too_long_for_full_weights_cannot_overflow():
    proto = onnx_model((1, 70_000), "y = Gemm(x, w)", w=np.ones((70_000, 1), np.float32))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("netkiln.compress.int8.fitting._MOST_HELD", 2)
        (node,) = products(quantized(proto))
    assert 2**28 < 255 * np.abs(constant_of(node.inputs[1]).astype(int)).sum() < 2**31


def test_layers_kept_in_float_are_found_by_any_of_their_names():
    body = "[first] a = Conv(x, w); [norm] n = BatchNormalization(a, g, b, m, v); r = Relu(n); [last] y = Conv(r, k)"
    proto = onnx_model(IMAGE, body, w=CONSTANTS["w"], k=CONSTANTS["v"], **batch_norm(6))
    model = quantized(proto, keep_float=["norm"])
    assert float_layers(model) == ["Conv", "Relu"]
    assert operators(to_integer(model))[-3:] == ["QuantizeLinear", "IntegerConv", "DequantizeLinear"]
    assert decibels(*outputs_of(proto, model)) > 30


def test_uneven_channels_of_a_float_layer_get_their_own_ranges():
    body = "[first] a = Conv(x, w); y = Conv(a, v)"
    proto = onnx_model(IMAGE, body, w=CONSTANTS["w"] * UNEVEN, v=CONSTANTS["v"] / UNEVEN.reshape(1, 6, 1, 1))
    assert snr(proto, keep_float=["first"]) > 30


def test_the_layers_that_decide_pooling_indices_stay_in_float_unless_forbidden():
    body = (
        "[first] a = Conv(x, w); p, i = MaxPool<kernel_shape=[3,1], strides=[3,1]>(a); b = Conv(p, m);"
        "u = MaxUnpool<kernel_shape=[3,1], strides=[3,1]>(b, i); y = Conv(u, k)"
    )
    proto = onnx_model(IMAGE, body, w=CONSTANTS["w"], m=CONSTANTS["m"], k=weights(6, 6, 3, 3))
    model, integers = quantized(proto), quantized(proto, integer_only=True)
    assert (model.card.quantization.kept_float, float_layers(model)) == (("first",), ["Conv", "MaxPool"])
    assert float_layers(integers) == []
    assert decibels(*outputs_of(proto, model)) > max(33, decibels(*outputs_of(proto, integers)) + 6)


def test_indices_do_not_pull_their_pooling_out_of_float():
    body = (
        "[first] a = Conv(x, pair); n = Neg(x); j = Concat<axis=1>(a, n);"
        "p, i = MaxPool<kernel_shape=[3,1], strides=[3,1]>(j); [second] b = Conv(p, m); c = Conv(b, m);"
        "y = MaxUnpool<kernel_shape=[3,1], strides=[3,1]>(c, i)"
    )
    model = quantized(onnx_model(IMAGE, body, **CONSTANTS), keep_float=["first", "second"])
    assert float_layers(model) == ["Conv", "Neg", "Concat", "MaxPool", "Conv"]


def test_the_float_model_is_left_as_it_was_and_the_result_repeats():
    model = netkiln.load(example("downsampler"))
    before = model.to_proto()
    first, second = (netkiln.quantize(model, "int8", inputs(16), verify=False).to_proto() for _ in range(2))
    assert model.to_proto() == before
    assert first == second


@pytest.mark.parametrize("function", ["s = Sigmoid(c); a = Mul(c, s)", "Mish", "HardSwish", "Tanh", "Elu"])
def test_a_function_may_feed_both_a_batch_norm_and_a_skip(function):
    function = function if "=" in function else f"a = {function}(c)"
    body = f"c = Conv(x, w); {function}; n = BatchNormalization(a, g, b, m, v); d = Conv<pads=[1,1,1,1]>(n, k);"
    constants = {"w": weights(6, 4, 1, 1), "k": weights(6, 6, 3, 3), **batch_norm(6)}
    assert snr(onnx_model(IMAGE, body + "y = Add(d, a)", **constants)) > 25


@pytest.mark.parametrize(
    "middle",
    [
        "s = ReduceMax<keepdims=0>(a); b = Mul(a, s)",
        "s = ReduceMean<keepdims=0>(a); t = Sigmoid(s); b = Mul(a, t)",
        "b = Sum(a)",
        "s = Slice(a, zero, zero, one); b = Concat<axis=1>(a, s)",
    ],
)
def test_scalars_empty_tensors_and_sums_of_one_term_are_quantized(middle):
    proto = onnx_model(IMAGE, f"a = Conv(x, w); {middle}; y = Conv(b, w)", w=weights(4, 4, 1, 1), zero=[0], one=[1])
    model = quantized(proto)
    lower_model(model)
    assert decibels(*outputs_of(proto, model)) > 25


def test_a_mean_with_a_constant_becomes_a_table():
    body = "a = Conv(x, w); m = Mean(a, k); y = Conv(m, w)"
    proto = onnx_model(IMAGE, body, w=weights(4, 4, 1, 1), k=np.full((1, 1, 1, 1), 0.5))
    assert not float_layers(quantized(proto)) and snr(proto) > 30
