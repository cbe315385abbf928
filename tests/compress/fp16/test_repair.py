import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import netkiln
from netkiln.compress.fp16 import plain_fp16, repair_fp16, rescale, scales_of, widen
from netkiln.errors import DataError, ModelError
from netkiln.model.model import FP16_KEY
from netkiln.passes import simplify
from netkiln.tasks.samples import open_samples

from support import assert_close
from support.checking import arrays, chain, network
from support.onnx_text import batch_norm, weights
from support.rescaled import run_in_halves, tensors, with_constant

# Each makes m, of 6 channels, from a, of 6.
SCALE_PASSES = {
    "leaky": "m = LeakyRelu<alpha=0.1>(a)",
    "prelu": "m = PRelu(a, slopes)",
    "pools": "p = MaxPool<kernel_shape=[2,2]>(a); m = AveragePool<kernel_shape=[3,3]>(p)",
    "unpooling": "p, i = MaxPool<kernel_shape=[1,1]>(a); m = MaxUnpool<kernel_shape=[1,1]>(p, i)",
    "resize": 'm = Resize<mode="linear">(a, , scales)',
    "residual": "r = Relu(a); c = Conv(r, k); m = Add(c, r)",
    "concat": "r = Relu(a); c = Concat<axis=1>(r, a); m = Conv(c, wide)",
    "transposed": "m = ConvTranspose<strides=[2,2]>(a, k)",
    "late batch norm": "r = Relu(a); n = BatchNormalization(r, g, b, mean, v); m = Relu(n)",
    "gate": "z = Conv(x, w0); s = Sigmoid(z); m = Mul(a, s)",
}


def between(body, gain):
    """`body`, where values are about `gain`, between two convolutions."""
    norm = batch_norm(6)
    return network(
        f"[first] a = Conv(x, w, bias); {body}; [last] y = Conv(m, out)",
        w=weights(6, 3, 3, 3) * gain,
        w0=weights(6, 3, 3, 3, seed=1),
        bias=weights(6) * gain,
        out=weights(4, 6, 1, 1) / gain,
        slopes=weights(6, 1, 1),
        scales=[1.0, 1, 2, 2],
        k=weights(6, 6, 1, 1),
        wide=weights(6, 12, 1, 1),
        g=norm["g"],
        b=norm["b"] * gain,
        mean=norm["m"] * gain,
        v=norm["v"],
    )


def repaired(model):
    return repair_fp16(model, open_samples(arrays(2), model))


def assert_holds(repair, model, tolerance=4e-3, brighter=1):
    x = arrays(1, seed=9)[0] * brighter
    onnx.checker.check_model(repair.model.to_proto(), full_check=True)
    (y,), finite = run_in_halves(repair.model, x)
    assert finite and y.dtype == np.float32
    assert_close(y, tensors(model, x)["y"], tolerance)


@pytest.mark.parametrize("gain", [1e-9, 1e7])
@pytest.mark.parametrize("name", SCALE_PASSES)
def test_scale_passes_through(name, gain):
    model, (x,) = between(SCALE_PASSES[name], gain), arrays(1)
    assert not netkiln.check(model, [x], precision="fp16", engine="reference").passed
    repair = repaired(model)
    assert not repair.kept_in_fp32 and bool(repair.overflowing) == (gain > 1)
    assert_holds(repair, model, brighter=4)


@pytest.mark.slow
@given(st.lists(st.floats(-7, 7), min_size=3, max_size=3))
def test_any_gains_are_repaired_and_change_no_bit_in_fp32(powers):
    model, (x,) = chain(*(10.0**power for power in powers)), arrays(1)
    rescaled = rescale(model, open_samples([x], model))
    assert np.array_equal(tensors(rescaled, x)["y"], tensors(simplify(model), x)["y"])
    repair = repaired(model)
    assert not repair.kept_in_fp32 and repair.headroom >= 8
    assert_holds(repair, model)


def test_a_healthy_network_is_only_rounded():
    repair = repaired(chain())
    assert not repair.scaled and not repair.overflowing
    ours, plain = (model.graph.initializers.values() for model in (repair.model, plain_fp16(chain())))
    ours, plain = (
        sorted((v.const_value.numpy() for v in side), key=lambda a: (a.shape, a.flat[0])) for side in (ours, plain)
    )
    for array, nearest in zip(ours, plain, strict=True):
        np.testing.assert_allclose(array, nearest, rtol=2**-8 + 2**-10)


@pytest.mark.parametrize("groups", [1, 2])
def test_rounding_does_not_shift_a_channel(groups):
    """The inputs lie far from zero, as after a ReLU. Each channel has a mean of its own."""
    w, b = weights(32, 64 // groups, 1, 1), 10 * weights(32, seed=1)
    w[:, 5] = 0
    model = network(f"y = Conv<group={groups}>(x, w, b)", (1, 64, 8, 8), w=w, b=b)
    *seen, unseen = (
        np.random.default_rng(0).normal(np.linspace(1, 4, 64)[:, None, None], 0.3, (3, 1, 64, 8, 8)).astype("f")
    )
    balanced, exact = repair_fp16(model, open_samples(seen, model)).model, tensors(model, unseen)["y"]
    shifts = [
        np.std((tensors(widen(half), unseen)["y"] - exact).mean((0, 2, 3))) for half in (balanced, plain_fp16(model))
    ]
    assert shifts[0] < shifts[1] / 3
    (stored,) = (v.const_value.numpy() for v in balanced.graph.initializers.values() if len(v.shape) == 4)
    assert not stored[:, 5].any()


def test_only_where_scale_cannot_pass_does_a_layer_stay_fp32():
    model = between("[root] u = Abs(a); [sqrt] q = Sqrt(u); m = Mul(q, q)", 1e7)
    repair = repaired(model)
    assert [layer.name for layer in repair.kept_in_fp32][:1] == ["sqrt"] and "Sqrt" in repair.kept_in_fp32[0].reason
    assert not {"first", "root", "last"} & {layer.name for layer in repair.kept_in_fp32}
    assert_holds(repair, model)


@pytest.mark.parametrize(
    ("join", "last"),
    [
        ("j = Add(r, c)", weights(4, 6, 1, 1) / 1e12),
        ("j = Concat<axis=1>(c, r)", weights(4, 12, 1, 1) / 1e12),
        ("j = Concat<axis=1>(c, r)", weights(4, 12, 1, 1) / np.repeat([1e12, 1], 6).reshape(12, 1, 1)),
    ],
)
def test_a_skip_far_smaller_than_what_it_joins_keeps_its_digits(join, last):
    body = f"a = Conv(x, w); r = Relu(a); c = Conv(r, k); {join}; y = Conv(j, last)"
    model, (x,) = network(body, w=weights(6, 3, 3, 3), k=weights(6, 6, 1, 1) * 1e12, last=last), arrays(1)
    repair = repaired(model)
    assert not repair.kept_in_fp32
    assert_holds(repair, model)
    assert np.array_equal(tensors(rescale(model, open_samples([x], model)), x)["y"], tensors(model, x)["y"])
    assert netkiln.check(repair.model, arrays(4), reference=model, engine="reference").passed


def test_the_saved_file_records_its_scales(tmp_path):
    model, (x,) = chain(100, 200, 1e3), arrays(1)
    repaired(model).model.save(tmp_path / "half.onnx")
    loaded = netkiln.load(tmp_path / "half.onnx")
    stored = dict(netkiln.compile(loaded, "reference").trace(x))["s"]
    assert stored.dtype == np.float16
    assert_close(stored.astype(np.float32) / scales_of(loaded)["s"], tensors(model, x)["s"], 3e-3)
    for reference in (model, None):
        report = netkiln.check(loaded, arrays(4), reference=reference, engine="reference")
        assert report.passed and [layer.name for layer in report.layers][-2:] == ["pool", "last"]


def test_repairing_twice_keeps_the_record_true():
    model, (x,) = chain(100, 200, 1e3), arrays(1)
    again = repair_fp16(repaired(model).model, open_samples([x * 1000], model))
    assert netkiln.check(again.model, [1000 * x for x in arrays(4)], reference=model, engine="reference").passed


def test_a_repaired_model_that_is_cut_gives_true_values():
    model, (x,) = chain(100, 200, 1e3), arrays(1)
    half, expected = repaired(model).model, tensors(model, x)
    assert_close(netkiln.compile(netkiln.load(half, outputs=["s"]), "reference")(x)[0], expected["s"], 3e-3)
    assert_close(netkiln.compile(netkiln.load(half, inputs=["s"]), "reference")(expected["s"])[0], expected["y"], 3e-3)


def test_what_cannot_be_repaired():
    with pytest.raises(DataError, match="no samples"):
        repair_fp16(chain(), [])
    with pytest.raises(ModelError, match="holds NaN on array 0"):
        repaired(with_constant(chain(), "second", 1, lambda array: array * np.nan))
    model = repaired(chain()).model
    model.graph.metadata_props[FP16_KEY] = '{"version": 2}'
    with pytest.raises(ModelError, match="newer netkiln"):
        scales_of(model)
