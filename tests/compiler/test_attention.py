"""Products around a softmax are one step, however they are spelled."""

import re

import numpy as np
import onnx
import pytest

import netkiln
from netkiln.checking.rounding import relative_error
from netkiln.checking.verify import verify
from netkiln.compiler import make_plan
from netkiln.compiler.targets import TARGETS
from netkiln.compress.fp16.convert import to_half
from netkiln.engines.native import NativeEngine
from netkiln.tasks.samples import open_samples

from support import assert_close
from support.compiling import assert_compiled_like_onnx_runtime, side_by_side, with_answers
from support.onnx_suite import node_cases
from support.onnx_text import onnx_model, run_onnx, weights

LOWEST = np.finfo(np.float32).min
SWAP = "Transpose<perm=[0,1,3,2]>"
PLAIN = "s = MatMul(q, k); p = Softmax(s); y = MatMul(p, v)"
NAN_GUARD = "n = IsNaN(p); g = Where(n, zero, p); y = MatMul(g, v)"


def attention(body=PLAIN, heads=(2, 3), queries=19, keys=21, depth=7, values=5, outputs="y", bias=None, **constants):
    """The inputs are q, k with a column for each key, v, and perhaps a bias b."""
    shapes = {"q": (*heads, queries, depth), "k": (*heads, depth, keys), "v": (*heads, keys, values), "b": bias}
    declared = ", ".join(f"float{list(shape)} {name}" for name, shape in shapes.items() if shape)
    constants |= {name: number for name, number in {"c": 0.3, "zero": 0.0}.items() if re.search(rf"\b{name}\b", body)}
    return onnx_model(declared, body, outputs=outputs, **constants)


def scored(middle, end="y = MatMul(p, v)", **options):
    """`middle` makes the scores t from the products s."""
    return attention(f"s = MatMul(q, k); {middle}; p = Softmax(t); {end}", **options)


def mask(*shape):
    """True for half of the keys, and for all those of the second query."""
    masked = weights(*shape) > 0
    masked[..., 1, :] = True
    return masked


def forms():
    masked = mask(19, 21)
    # Only the last key counts, so that whole chunks before it are masked.
    late = np.where(np.arange(300) < 299, -np.inf, 0)
    windows = "a = Add(s, w); r = Reshape(a, split); b = Add(r, m); t = Reshape(b, joined)"
    return {
        "plain": attention(),
        "one of everything": attention(heads=(), queries=1, keys=1, depth=1, values=1),
        "several blocks and chunks": attention(heads=(2,), queries=70, keys=301, depth=17, values=33),
        "scaled operands": attention(
            "a = Mul(c, q); b = Div(k, c); s = MatMul(a, b); p = Softmax(s); y = MatMul(p, v)"
        ),
        "scaled bias": scored("a = Sub(s, w); t = Div(a, c)", w=weights(3, 1, 21)),
        "computed bias": scored("t = Add(b, s)", bias=(3, 19, 21)),
        "windows": scored(
            windows,
            heads=(4, 3),
            w=weights(3, 19, 21),
            m=-100 * mask(2, 1, 19, 21).astype(np.float32),
            split=[2, 2, 3, 19, 21],
            joined=[4, 3, 19, 21],
        ),
        "lowest float": scored("t = Add(s, m)", m=LOWEST * masked.astype(np.float32)),
        "late key": scored("t = Add(s, m)", keys=300, m=late),
        "guarded": scored("t = Add(s, m)", NAN_GUARD, m=np.where(masked, -np.inf, 0)),
        "filled": scored("a = Add(s, w); t = Where(m, f, a)", m=masked, f=-1e9, w=weights(21)),
        "filled first": scored("a = Where(m, s, f); b = Mul(a, c); t = Add(b, w)", m=~masked, f=-2.0, w=weights(21)),
        "filled and guarded": scored("t = Where(m, f, s)", NAN_GUARD, m=masked, f=-np.inf),
        "capped": scored("a = Mul(s, c); b = Tanh(a); t = Div(b, c)"),
        "channels first": attention(
            f"a = Mul(k, c); b = {SWAP}(a); r = {SWAP}(q); s = MatMul(b, r); p = Softmax(s); t = {SWAP}(p);"
            f"u = {SWAP}(v); y = MatMul(u, t)",
            keys=19,
        ),
        "keys first": attention(f"s = MatMul(q, k); p = Softmax<axis=-2>(s); u = {SWAP}(v); y = MatMul(u, p)", keys=19),
        "shared keys": attention(
            "a = Gather(k, i); b = Gather(v, i); s = MatMul(q, a); p = Softmax(s); y = MatMul(p, b)", i=1
        ),
    }


def operator():
    """ONNX's own, whose guard is for rows that a computed mask hides wholly."""
    declared = "float[1,20,24] q, float[1,9,24] k, float[1,9,24] v, float[20,9] b"
    body = "m = Less(b, limits); y = Attention<q_num_heads=3, kv_num_heads=3>(q, k, v, m)"
    return onnx_model(declared, body, opset=23, limits=np.where(np.arange(20) == 1, -9.0, 1.0)[:, None])


def with_more_steps():
    return [
        scored("a = Add(s, b); e = Add(a, w); t = Sub(e, b)", bias=(19, 1), w=weights(21)),
        scored("m = Less(b, zero); t = Where(m, c, s)", bias=(2, 1, 19, 21)),
        scored("t = Add(s, b)", "o = MatMul(p, v); y = Concat<axis=1>(o, o)", bias=(21,)),
        operator(),
    ]


def others():
    """Each is nearly attention."""
    return [
        attention(outputs="y, p"),
        attention("s = MatMul(q, k); p = Softmax<axis=-2>(s); y = MatMul(p, v)"),
        attention("s = MatMul(q, k); p = Softmax<axis=1>(s); y = MatMul(p, v)"),
        scored("t = Sub(c, s)"),
        scored("a = Add(s, w); t = Div(w, a)", w=100 + weights(21)),
        scored("t = Mul(s, w)", w=weights(21)),
        scored("a = Add(s, w); t = Tanh(a)", w=weights(21)),
        scored("t = Add(s, w)", "g = Where(m, zero, p); y = MatMul(g, v)", w=weights(21), m=weights(19, 1) > 0),
    ]


def kernels(proto):
    return [step.call.kernel for step in make_plan(netkiln.load(proto), TARGETS["avx2"]).steps]


@pytest.mark.parametrize("name", forms())
def test_each_form_is_one_step(name):
    assert [kernel for kernel in kernels(forms()[name]) if kernel != "transpose"] == ["attention"]


def test_what_only_looks_like_attention_is_left_alone():
    assert not any("attention" in kernels(proto) for proto in others())
    assert all("attention" in kernels(proto) for proto in with_more_steps())


def test_the_arena_holds_no_matrix_of_scores():
    plan = make_plan(netkiln.load(attention(heads=(), queries=4096, keys=4096)), TARGETS["avx512"])
    assert plan.arena_bytes() < 64 * 1024


@pytest.mark.slow
def test_each_form_gives_onnx_runtimes_answer_on_any_threads():
    layers = [*forms().values(), *with_more_steps()]
    engine = assert_compiled_like_onnx_runtime(layers, threads=4)
    inputs = with_answers(layers)[1]
    for alone, shared in zip(netkiln.compile(engine.model)(*inputs), engine(*inputs), strict=True):
        np.testing.assert_array_equal(alone, shared)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["portable", "neon"])
def test_other_targets(target):
    model, inputs, expected = with_answers([forms()[name] for name in ("several blocks and chunks", "guarded")])
    for actual, (_, wanted) in zip(NativeEngine(model, target=target)(*inputs), expected, strict=True):
        assert_close(actual, wanted, 2e-5)


@pytest.mark.slow
def test_nan_is_hidden_only_by_a_guard():
    bias = np.where(mask(19, 21), -np.inf, 0)
    protos = [scored("t = Add(s, m)", *end, m=bias) for end in ((), (NAN_GUARD,))]
    inputs = [weights(*shape) for shape in netkiln.load(protos[0]).input_shapes.values()]
    inputs[0][0, 0, 4, 0] = np.nan
    plain, guarded = netkiln.compile(side_by_side([netkiln.load(proto) for proto in protos]))(*inputs, *inputs)
    assert np.isnan(plain).any(axis=-1).sum() == 2 * 3 + 1
    np.testing.assert_allclose(guarded, np.nan_to_num(plain), atol=1e-6)
    np.testing.assert_allclose(guarded, run_onnx(protos[1], *inputs)[0], atol=1e-6)


def encoder():
    """A transformer's block, as PyTorch exports it."""
    body = """
        n = LayerNormalization(x, gamma, beta); l = MatMul(n, w); r = Reshape(l, split);
        t = Transpose<perm=[2,0,3,1,4]>(r); q = Gather(t, first); k = Gather(t, second); v = Gather(t, third);
        a = Mul(q, c); u = Transpose<perm=[0,1,3,2]>(k); b = Mul(u, c); s = MatMul(a, b); p = Softmax(s);
        o = MatMul(p, v); h = Transpose<perm=[0,2,1,3]>(o); j = Reshape(h, joined); y = MatMul(j, z)
    """
    arrays = {"gamma": weights(40), "beta": weights(40, seed=1), "w": weights(40, 120) / 3, "z": weights(40, 8)}
    shapes = {"split": [1, 70, 3, 2, 20], "joined": [1, 70, 40]}
    return onnx_model((1, 70, 40), body, **arrays, **shapes, first=0, second=1, third=2, c=0.47)


def test_heads_are_split_and_joined_without_copies():
    assert kernels(encoder()) == ["norm", "dense", "attention", "conv"]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_reduced_models_keep_the_one_step(precision):
    samples = [[weights(1, 70, 40, seed=seed)] for seed in range(8)]
    model = netkiln.quantize(netkiln.load(encoder()), precision, samples, verify=False)
    engine = netkiln.compile(model)
    (call,) = (step.call for step in engine.plan.steps if step.call.kernel.endswith("attention"))
    assert call.out.dtype == (np.float16 if precision == "fp16" else np.float32)
    assert_close(engine(*samples[0])[0], netkiln.compile(model, "reference")(*samples[0])[0], 1e-2)


@pytest.mark.slow
def test_fp16_passes_where_only_rounded_scores_would_differ():
    """Scores near 2,000 are whole numbers in FP16, and the kernel never rounds them."""
    samples = [[weights(1, 19, 8, seed=seed) / 4 + 16] for seed in range(2)]
    body = "k = Transpose<perm=[0,2,1]>(x); v = Sub(x, mean); s = MatMul(x, k); p = Softmax(s); y = MatMul(p, v)"
    model = to_half(netkiln.load(onnx_model((1, 19, 8), body, mean=16.0)))
    engine, reference = netkiln.compile(model), netkiln.compile(model, "reference")
    assert relative_error(engine(*samples[0])[0], reference(*samples[0])[0]) > 0.02
    assert verify(engine, reference, open_samples(samples, model), "fp16").passed


def test_onnxs_operator_is_saved_at_our_opset_and_compiled_as_one_step():
    onnx.checker.check_model(netkiln.load(operator()).to_proto())
    assert [kernel for kernel in kernels(operator()) if kernel not in ("copy", "elementwise")] == ["attention"]


@pytest.mark.slow
def test_onnxs_own_cases_are_one_step_unless_they_give_out_scores():
    """test_onnx_suite.py checks their values."""
    cases = {name: proto for name, proto, _, _ in node_cases() if name.startswith("attention")}
    cases = {name: proto for name, proto in cases.items() if len(proto.graph.node[0].output) < 4}
    assert len(cases) > 60
    assert [name for name, proto in cases.items() if "attention" not in kernels(proto)] == []
