"""The integer kernels against the numpy reference, bit for bit."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings, strategies

import netkiln
from netkiln.compiler import make_plan
from netkiln.compiler.lower.integers import fit_line
from netkiln.compiler.rescaling import Rescaling
from netkiln.compiler.targets import TARGETS
from netkiln.compiler.tensor import SMALL_INT8
from netkiln.model.integer import ROUNDING

from support import assert_close, odd_layers, qdq, require
from support.compiling import (
    assert_bit_exact,
    kernels_of,
    make_test_on_simde,
    quantized_mixture,
    side_by_side,
    with_answers,
    write_program,
)
from support.onnx_text import batch_norm, onnx_model, weights

HERE = [name for name, target in TARGETS.items() if target.runs_here and not target.extends]


@pytest.mark.slow
@pytest.mark.parametrize("target", HERE)
def test_odd_layers_are_bit_exact(target):
    model, inputs = quantized_mixture()
    engine = assert_bit_exact(model, inputs, target=target, threads=3)
    assert kernels_of(engine.plan) >= {
        *("integer_conv", "integer_depthwise", "pool", "lookup"),
        *("integer_sum", "integer_elementwise", "integer_softmax"),
    }


def test_the_mixture_takes_every_route_of_rounding_twice():
    layers = [
        call.layer for step in make_plan(qdq.rounding_twice(), TARGETS["portable"]).steps for call in step.call.parts()
    ]
    rescalings = [
        getattr(layer, "epilogue", layer).rescaling for layer in layers if layer.name in ("conv", "integer_sum")
    ]
    assert [(r.product, r.leaky, r.twice) for r in rescalings] == [
        ("rounded_product", True, False),
        ("long_product", False, True),
    ]
    assert any(getattr(layer, "second", None) for layer in layers)


def test_tflite_takes_halves_away_from_zero_after_a_float_layer():
    body = "a = Add(x, z); q = QuantizeLinear(a, step, zero); y = DequantizeLinear(q, step, zero)"
    model = netkiln.load(onnx_model("float[1,4] x, float[1,4] z", body, step=np.float32(2), zero=np.uint8(128)))
    next(node for node in model.graph if node.op_type == "QuantizeLinear").metadata_props[ROUNDING] = "tflite"
    (y,) = netkiln.compile(model)(np.float32([[-6, -2, 0, 4]]), np.ones((1, 4), np.float32))
    assert y.tolist() == [[-6, -2, 2, 6]]


def test_a_product_finishes_in_floats_in_a_model_that_stores_none():
    body = (
        "i = DequantizeLinear(x, one, zero); r = DequantizeLinear(w, one, signed); p = MatMul(i, r); "
        "a = Abs(p); q = QuantizeLinear(a, one, zero); y = Transpose(q)"
    )
    constants = {"w": np.int8([[1, -30], [2, -4]]), "one": np.float32(1), "zero": np.uint8(0), "signed": np.int8(0)}
    (y,) = netkiln.compile(netkiln.load(onnx_model("uint8[1,2] x", body, **constants)))(np.uint8([[1, 2]]))
    assert y.tolist() == [[5], [38]]


@pytest.mark.slow
def test_avx512_is_bit_exact_on_any_cpu_through_simde(tmp_path):
    model, inputs = quantized_mixture()
    vector = [*inputs, *netkiln.compile(model, "reference")(*inputs)]
    make_test_on_simde(write_program(tmp_path, model, vector, "avx512", tolerance=0))


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_portable_c_stays_exact_with_the_flags_of_this_cpu(compiler, monkeypatch):
    require(compiler)
    monkeypatch.setenv("CC", f"{compiler} -march=native")
    assert_bit_exact(*quantized_mixture(), target="portable")


@cache
def foreign(folder):
    """Unsigned weights have zero points, so they need 16 bits."""
    models = []
    for name in ("residual", "classifier", "decoder", "attention"):
        (folder / name).mkdir()
        proto = qdq.quantized_by_onnxruntime(
            netkiln.load(qdq.network(name)), folder / name, weight="QUInt8", per_channel=False
        )
        models.append(netkiln.load(proto))
    return side_by_side(models)


@pytest.mark.slow
@pytest.mark.parametrize("target", HERE)
def test_files_of_other_tools_are_bit_exact(target, tmp_path_factory):
    model = foreign(tmp_path_factory.getbasetemp())
    engine = assert_bit_exact(model, qdq.inputs(4, seed=5), target=target)
    assert any(s.call.kernel == "integer_conv" and s.call.layer.weight_type == np.int16 for s in engine.plan.steps)


@pytest.mark.slow
@pytest.mark.parametrize("target", [name for name in HERE if TARGETS[name].small])
def test_products_of_bytes_are_taken_up_to_the_last_pair_that_cannot_saturate(target):
    """255 * 128 fits 16 bits, and 255 * 129 does not."""
    pairs = {"a": (127, 1), "b": (-64, -64), "c": (127, -128), "d": (127, 2), "e": (-65, -64)}
    layers = (
        f"{name}_r = DequantizeLinear({name}_w, one, signed); {name} = Conv(i, {name}_r); "
        f"{name}_q = QuantizeLinear({name}, coarse, signed); y_{name} = DequantizeLinear({name}_q, coarse, signed)"
        for name in pairs
    )
    body = f"q = QuantizeLinear(x, one, zero); i = DequantizeLinear(q, one, zero); {'; '.join(layers)}"
    constants = {f"{name}_w": np.resize(np.int8(pair), (16, 8, 1, 1)) for name, pair in pairs.items()}
    constants |= {"one": np.float32(1), "coarse": np.float32(1100), "zero": np.uint8(0), "signed": np.int8(0)}
    model = netkiln.load(onnx_model((1, 8, 1, 1), body, outputs=", ".join(f"y_{name}" for name in pairs), **constants))
    engine = netkiln.compile(model, target=target)
    for found, pair in zip(engine(np.full((1, 8, 1, 1), 255, np.float32)), pairs.values(), strict=True):
        assert (found == round(4 * 255 * sum(pair) / 1100) * 1100).all()
    layers = [step.call.layer for step in engine.plan.steps if step.call.kernel == "integer_conv"]
    assert [layer.weight_type == SMALL_INT8 for layer in layers] == [True, True, True, False, False]


def test_netkilns_own_weights_allow_the_products_of_bytes():
    body = "a = Conv<strides=[2,2]>(x, v); r = Relu(a); y = Conv(r, w)"
    model = netkiln.load(onnx_model((1, 6, 9, 9), body, v=weights(64, 6, 2, 2), w=weights(200, 64, 1, 1)))
    model = netkiln.quantize(model, "int8", [weights(1, 6, 9, 9, seed=seed) for seed in range(16)], verify=False)
    calls = [step.call for step in make_plan(model, TARGETS["avx2"], fuse=False).steps]
    assert [call.layer.weight_type for call in calls if call.kernel == "integer_conv"] == [SMALL_INT8] * 2


@pytest.mark.slow
@pytest.mark.parametrize("target", HERE)
def test_inputs_of_255_against_weights_of_127_do_not_saturate(target, largest_weights):
    signs = np.resize([1.0, -1.0], 32).reshape(32, 1, 1, 1)
    body = "i = Relu(x); y = Conv<pads=[1,1,1,1]>(i, w); p = Conv(i, k); d = Conv<group=64>(i, e)"
    constants = {
        "w": signs * np.ones((32, 64, 3, 3)),
        "k": signs * np.ones((32, 64, 1, 1)),
        "e": np.ones((64, 1, 5, 5)),
    }
    model = netkiln.load(onnx_model((1, 64, 12, 12), body, outputs="y, p, d", **constants))
    ones = np.ones((1, 64, 12, 12), np.float32)
    samples = [ones * np.float32(level) for level in np.linspace(0, 1, 16)]
    engine = assert_bit_exact(
        netkiln.quantize(model, "int8", samples, verify=False, calibration="minmax"), [ones], target=target
    )
    for output, total in zip(engine(ones), (9 * 64, 64, 25), strict=True):
        assert output.max() == pytest.approx(total, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("target", HERE)
def test_integer_winograd_gives_the_direct_sums(target):
    layers = odd_layers.seeded(odd_layers.winograd, 2) + [
        onnx_model(
            (1, depth, 13, 22), "i = Relu(x); y = Conv<pads=[1,1,1,1]>(i, w)", w=weights(filters, depth, *kernel)
        )
        for depth, filters, kernel in ((40, 19, (3, 3)), (6, 70, (3, 3)), (32, 16, (1, 3)), (34, 16, (3, 1)))
    ]
    model, inputs = quantized_mixture(layers)
    for wanted in ("F(4", "F(2"):
        engine = assert_bit_exact(model, inputs, target=target, prefer=wanted)
        assert target == "portable" or "integer_winograd" in kernels_of(engine.plan)


@pytest.mark.slow
def test_transposed_convolutions_that_work_out_their_own_padding_are_bit_exact():
    windows = ('auto_pad="SAME_UPPER"', 'auto_pad="SAME_LOWER"', "output_shape=[10,11]")
    layers = [
        onnx_model((1, 3, 5, 6), f"y = ConvTranspose<strides=[2,2], {window}>(x, w)", w=weights(3, 4, 3, 4))
        for window in windows
    ]
    _, inputs, expected = with_answers(layers)
    engine = assert_bit_exact(quantized_mixture(layers)[0], inputs)
    for actual, (_, wanted) in zip(engine(*inputs), expected, strict=True):
        assert_close(actual, wanted, 0.15)


@pytest.mark.slow
def test_maxima_and_minima_of_bytes_are_bit_exact():
    bodies = [
        "c = Conv(x, w); m = GlobalMaxPool(c); y = Conv(m, k)",
        "c = Conv(x, w); m = ReduceMin(c, axes); y = Conv(m, k)",
        "c = Conv(x, w); t = Transpose<perm=[0,1,3,2]>(c); m = Max(c, t); y = Conv(m, k)",
    ]
    constants = {"w": weights(21, 3, 1, 1), "k": weights(4, 21, 1, 1), "axes": [3]}
    assert_bit_exact(*quantized_mixture([onnx_model((1, 3, 9, 9), body, **constants) for body in bodies]))


@pytest.mark.slow
def test_products_with_constants_are_bit_exact_in_a_concatenation_on_any_axis():
    body = "a = MatMul(x, w); b = MatMul(x, k); y = Concat<axis={}>(a, b)"
    constants = {"w": weights(6, 5), "k": weights(6, 5, seed=1)}
    layers = [onnx_model((1, 4, 8, 6), body.format(axis), **constants) for axis in (1, 2, 3)]
    assert_bit_exact(*quantized_mixture(layers))


@pytest.mark.slow
@pytest.mark.parametrize("how", [{"weight_bits": 4}, {"rescale": "shift"}, {"rescale": "double-shift"}], ids=str)
def test_narrow_weights_and_shifts_are_bit_exact(how):
    body = "a = Conv<pads=[1,1,1,1]>(x, w); r = Relu(a); b = Conv<group=2>(r, k); s = Relu(b); y = Conv(s, v)"
    constants = {"w": weights(66, 5, 3, 3), "k": weights(70, 33, 3, 3), "v": weights(9, 70, 1, 1)}
    model = netkiln.load(onnx_model((1, 5, 9, 9), body, **constants))
    samples = qdq.inputs(16, shape=(1, 5, 9, 9))
    small = netkiln.quantize(model, "int8", samples, verify=False, **how)
    for target in {HERE[0], HERE[-1]}:
        plan = assert_bit_exact(small, samples[:1], target=target).plan
        products = [step.call for step in plan.steps if step.call.kernel == "integer_conv"]
        if "rescale" in how:
            assert {call.layer.epilogue.rescaling.product for call in products} == {"low_product"}
        elif target == "portable":
            assert products[1].operands[2].buffer.nbytes == pytest.approx(constants["k"].size / 2, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("target", HERE)
def test_batch_norm_after_an_activation_is_computed_as_lines(target):
    body = "c = Conv(x, w); r = Relu(c); n = BatchNormalization(r, g, b, m, v); y = Conv<pads=[1,1,1,1]>(n, k)"
    layers = [
        onnx_model(
            (1, 2, 30, 16), body, w=weights(channels, 2, 1, 1), k=weights(2, channels, 3, 3), **batch_norm(channels)
        )
        for channels in (4, 24)
    ]
    joined = body.replace("y = Conv<pads=[1,1,1,1]>(n, k)", "j = Concat<axis=1>(n, r); y = Conv(j, k)")
    layers += [onnx_model((1, 2, 5, 7), joined, w=weights(8, 2, 1, 1), k=weights(2, 16, 1, 1), **batch_norm(8))]
    plan = assert_bit_exact(*quantized_mixture(layers), target=target, threads=2).plan
    assert [step.call.variant for step in plan.steps].count("lines") >= 2


@given(strategies.floats(-40, 40), strategies.floats(-500, 500))
def test_a_line_is_fitted_only_where_it_gives_every_entry(slope, offset):
    x = np.arange(256)
    table = np.clip(np.rint(slope * x + offset), 0, 255)
    if line := fit_line(table, 0, 255):
        np.testing.assert_array_equal(np.clip((x * line[0] + line[1]) >> 16, 0, 255), table)
    assert fit_line(np.abs(x - 100), 0, 255) is None


@settings(max_examples=300)
@given(strategies.integers(0, 2**32))
def test_each_route_of_rescaling_is_exact_in_32_bits(seed):
    random = np.random.default_rng(seed)
    largest, zero = int(2 ** random.uniform(1, 30.9)), int(random.integers(256))
    multiplier, shift = int(2 ** random.uniform(0, 30.9)) * int(random.choice([1, -1])), int(random.integers(1, 63))
    fields, multipliers, shifts = Rescaling(
        np.array([[multiplier]]), np.array([shift]), np.array([largest]), zero, 0, 255
    ).route()
    m, s = multipliers.item(), shifts.item()
    for total in (largest, -largest, 0, 1, *random.integers(-largest, largest, 20).tolist()):
        lifted = total << fields.lift
        product = lifted * m >> 32 if fields.product == "high_product" else lifted * m
        rounded = product + ((2 * fields.early_zero + 1) << (s - 1))
        assert fields.product == "long_product" or max(map(abs, (lifted, m, product, rounded))) < 2**31
        assert (rounded >> s) + fields.late_zero == ((total * multiplier + 2 ** (shift - 1)) >> shift) + zero
