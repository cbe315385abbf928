import ast
import re

import numpy as np
import onnx
import pytest

import netkiln
from netkiln.errors import ModelError, NetkilnWarning, UnsupportedError, UsageError
from netkiln.formats.onnx.original import run_original
from netkiln.model import Card, Model, Source
from netkiln.model.graph import MISSING
from netkiln.passes import simplify

from support import assert_close, shared
from support.onnx_text import assert_same, batch_norm, loaded, onnx_model, operators, run_onnx, saved, weights

IMAGE = (1, 3, 8, 8)
KERNEL = weights(4, 3, 3, 3)
FREE = "float[N, 3, H, W] x"
UP_TO_INPUT = """p = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x); s = Shape(x); y = Resize(p, , , s)"""


def test_shape_arithmetic_is_folded_and_batch_norm_and_dropout_stay():
    body = """c = Conv(x, w); n = BatchNormalization(c, g, b, m, v); d = Dropout(n); s = Shape(d);
        zero = Constant<value_int=0>(); k = Gather(s, zero); u = Unsqueeze<axes=[0]>(k);
        rest = Constant<value_ints=[-1]>(); t = Concat<axis=0>(u, rest); y = Reshape(d, t)"""
    model = loaded(onnx_model(FREE, body, 12, w=KERNEL, **batch_norm(4)), size=(8, 6))
    assert operators(model) == ["Conv", "BatchNormalization", "Dropout", "Reshape"]
    assert netkiln.load(model, size=(5, 5)).output_shapes == {"y": (1, 36)}


def test_a_size_that_was_folded_in_is_never_changed_silently(tmp_path):
    loaded(onnx_model(FREE, UP_TO_INPUT), size=(8, 6)).save(tmp_path / "a.onnx")
    with pytest.raises(ModelError, match="fixed at 8x6"):
        netkiln.load(tmp_path / "a.onnx", size=(16, 12))


def test_a_dialect_that_changes_nothing_gets_a_warning(tmp_path):
    onnx.save(onnx_model(IMAGE, "y = Conv(x, w)", w=KERNEL), tmp_path / "a.onnx")
    with pytest.warns(NetkilnWarning, match="tflite_micro.* does not apply to .*a.onnx"):
        netkiln.load(tmp_path / "a.onnx", dialect="tflite_micro")


def test_a_fixed_file_is_resized_before_its_shapes_are_folded():
    assert_same(netkiln.load(onnx_model(IMAGE, UP_TO_INPUT), size=(12, 6)), onnx_model(FREE, UP_TO_INPUT))


def test_a_free_size_is_asked_for_unless_the_metadata_has_it():
    proto = onnx_model("float[N, C, H, W] x", "y = Conv(x, w)", w=KERNEL)
    with pytest.raises(UsageError, match="`size"):
        netkiln.load(proto)
    onnx.helper.set_model_props(proto, {"imgsz": "[6, 10]"})
    assert loaded(proto).input_shapes == {"x": (1, 3, 6, 10)}


def test_ultralytics_metadata_fills_the_card_of_the_whole_graph_only():
    proto = onnx_model(IMAGE, "c = Conv(x, w); y = Reshape(c, s)", w=weights(6, 3, 1, 1), s=[1, 6, -1])
    onnx.helper.set_model_props(proto, {"task": "detect", "stride": "32", "names": "{0: 'cat', 1: 'dog'}"})
    card = netkiln.load(proto).card
    assert (card.labels, card.decoding.layout) == (("cat", "dog"), "yolov8")
    assert netkiln.load(proto, outputs=["c"]).card == Card(task="raw", preprocessing=card.preprocessing)


def test_weights_listed_as_inputs_stale_shapes_and_unsorted_nodes():
    body = "c = Conv(x, w); y = Relu(c)"
    proto = onnx_model("float[1, 3, 8, 8] x, float[4, 3, 3, 3] w", body, 8, "float[1, 9] y", w=KERNEL)
    proto.graph.value_info.append(onnx.helper.make_tensor_value_info("c", onnx.TensorProto.INT8, [7, 7]))
    proto.graph.node.reverse()
    assert_same(netkiln.load(proto), onnx_model(IMAGE, body, w=KERNEL))


def test_every_layer_gets_a_name_of_its_own():
    proto = onnx_model(IMAGE, "[same] a = Relu(x); [same] b = Neg(a); c = Abs(b); [same_1] y = Exp(c)")
    assert [node.name for node in netkiln.load(proto).graph] == ["same", "same_2", "c", "same_1"]


def test_functions_are_inlined():
    function = """<domain: "custom", opset_import: ["" : 13]>
        Block<slope>(a) => (b) { t = LeakyRelu<alpha: float = @slope>(a)  b = ReduceMean<axes=[3]>(t) }"""
    body = "p = custom.Block<slope=0.5>(x); y = custom.Block<slope=0.1>(p)"
    assert operators(loaded(onnx_model(IMAGE, body, 13, functions=function))) == ["LeakyRelu", "ReduceMean"] * 2


@pytest.mark.parametrize(("width", "taken"), [(8, "Softmax"), (5, "Neg")])
def test_if_on_a_shape_takes_its_branch(width, taken):
    body = """s = Shape(x); k = Gather(s, i); e = Equal(k, eight); r = Relu(x);
        y = If(e) <then_branch = a () => (float[A, B, C, D] t) { t = Softmax<axis=3>(r) },
                   else_branch = b () => (float[A, B, C, D] t) { t = Neg(x) }>"""
    used = operators(simplify(loaded(onnx_model(FREE, body, 11, i=3, eight=8), size=(width, 4))))
    assert used == (["Relu", taken] if width == 8 else [taken])


@pytest.mark.parametrize("lengths", [3, [1, 5, 2]])
def test_items_of_a_split_sequence_become_slices(lengths):
    body = "s = SplitToSequence<axis=-1>(x, lengths); y = SequenceAt(s, one); z = SequenceAt(s, last)"
    model = loaded(onnx_model(IMAGE, body, 18, "y, z", lengths=lengths, one=1, last=-1))
    assert operators(model) == ["Slice", "Slice"]


def test_other_sequences_are_refused():
    with pytest.raises(UnsupportedError, match="SequenceConstruct"):
        netkiln.load(onnx_model(IMAGE, "s = SequenceConstruct(x, x); y = ConcatFromSequence<axis=1>(s)"))


def test_outputs_that_are_inputs_or_constants_are_still_computed():
    model = loaded(onnx_model(IMAGE, "y = Shape(x); z = Relu(x)", outputs="y, z, float[1, 3, 8, 8] x"))
    assert all(value.producer() for value in simplify(model).graph.outputs)


def test_other_inputs_stay_as_they_are():
    inputs = "float[N, 3, H, W] left, float[N, 3, H, W] right, float[N, 1] gain, int64[1, 1, 6, 8] index"
    body = "d = Sub(left, right); s = Mul(d, gain); y = GatherElements(s, index)"
    model = netkiln.load(onnx_model(inputs, body), size=(8, 6))
    assert list(model.input_shapes.values()) == [(1, 3, 6, 8), (1, 3, 6, 8), (1, 1), (1, 1, 6, 8)]
    assert operators(model) == ["Sub", "Mul", "GatherElements"]


@pytest.mark.parametrize("dtype", ["float", "uint8", "int32", "float16"])
def test_an_nhwc_image_of_any_type_becomes_float32_nchw(dtype, tmp_path):
    body = "f = Cast<to=1>(x); s = Sub(f, mean); t = Transpose<perm=[0, 3, 1, 2]>(s); y = Conv(t, w)"
    proto = onnx_model(f"{dtype}[N, H, W, 3] x", body, w=KERNEL, mean=[9.0, 50.0, 90.0])
    path = saved(proto, tmp_path / "a.onnx")
    model = netkiln.load(path, size=(8, 6))
    pixels = np.random.default_rng(0).integers(0, 256, (1, 6, 8, 3))
    nchw = pixels.transpose(0, 3, 1, 2).astype(np.float32)
    [expected] = run_onnx(proto, pixels.astype(np.float32 if dtype == "float" else dtype))
    assert model.input_shapes == {"x": (1, 3, 6, 8)}
    assert "Transpose" not in operators(simplify(model))
    assert_close(run_onnx(simplify(model).to_proto(), nchw)[0], expected)
    np.testing.assert_array_equal(run_original(path, model)([nchw])["y"], expected)


@pytest.mark.parametrize(
    ("shape", "body"),
    [((1, 8, 8, 3), "y = Conv(x, w)"), ((1, 8, 8, 3), "y = Relu(x)"), ((1, 3, 8, 3), "y = Transpose(x)")],
)
def test_what_might_be_nchw_is_not_wrapped(shape, body):
    assert loaded(onnx_model(shape, body, w=weights(2, 8, 1, 1))).input_shapes == {"x": shape}


def test_a_fixed_batch_becomes_one(tmp_path):
    proto = onnx_model((4, 3, 8, 8), "c = Conv(x, w); y = Reshape(c, s)", w=KERNEL, s=[4, 144])
    path, batch = saved(proto, tmp_path / "a.onnx"), weights(4, 3, 8, 8)
    model, expected = netkiln.load(path), run_onnx(proto, batch)[0][2:3]
    assert_close(run_onnx(model.to_proto(), batch[2:3])[0], expected)
    assert_close(run_original(path, model)([batch[2:3]])["y"], expected)


def test_a_batch_whose_samples_mix_is_kept():
    model = loaded(onnx_model((4, 3, 8, 8), "c = Conv(x, w); y = Softmax<axis=0>(c)", w=KERNEL))
    assert model.input_shapes == {"x": (4, 3, 8, 8)}


def test_the_original_cannot_serve_a_cut_or_resized_model(tmp_path):
    path = saved(onnx_model(IMAGE, "c = Conv(x, w); y = Relu(c)", w=KERNEL), tmp_path / "a.onnx")
    for options in ({"size": (9, 9)}, {"outputs": ["c"]}, {"inputs": ["c"]}):
        assert run_original(path, netkiln.load(path, **options)) is None


def test_reduced_precision_graphs_load_untouched():
    body = "h = Cast<to=1>(half); q = QuantizeLinear(h, s, z); d = DequantizeLinear(q, s, z); y = Conv(x, d)"
    model = loaded(onnx_model(IMAGE, body, 13, half=KERNEL.astype(np.float16), s=0.01, z=np.int8(0)))
    assert operators(model) == ["Cast", "QuantizeLinear", "DequantizeLinear", "Conv"]


def test_our_own_file_comes_back_whole(tmp_path):
    graph = netkiln.load(onnx_model(IMAGE, "[conv] c = Conv(x, w); y = Relu(c)", w=KERNEL)).graph
    graph[0].metadata_props[MISSING] = "weights"
    graph.metadata_props["note"] = "kept"
    model = Model(
        graph, Card(task="segment", labels=("a", "é", "c", "d")).credited("card"), Source("darknet", "[net]\n")
    )
    model.save(tmp_path / "a.onnx")
    again = netkiln.load(tmp_path / "a.onnx")
    assert again.to_proto() == model.to_proto()
    assert (again.card, again.source, again.missing) == (model.card, model.source, {"conv": "weights"})


UNSUPPORTED = """c = Conv(x, w); [first] a = custom.Magic(c); r = Relu(c); [where] n = NonZero(r); e = Exp(a);
    [second] y = custom.Magic(e); z = Sigmoid(r);
    [again] l = Loop(count, , r) <body = b (int64 i, bool go, float[A, B, C, D] t) => (bool on, float[A, B, C, D] u)
        { on = Identity(go)  u = Add(t, z) }>"""


def test_unsupported_layers_are_listed_at_once_with_a_cut_that_works():
    proto = onnx_model(IMAGE, UNSUPPORTED, outputs="y, n, l", w=KERNEL, count=2)
    with pytest.raises(UnsupportedError) as caught:
        netkiln.load(proto)
    for part in ("4 layers", "custom.Magic (first, second)", "NonZero (where)", "Loop (again)"):
        assert part in str(caught.value)
    names = ast.literal_eval(re.search(r"`outputs=(.*)`", str(caught.value))[1])
    expected = onnx_model(IMAGE, "c = Conv(x, w); r = Relu(c); z = Sigmoid(r)", outputs="c, r, z", w=KERNEL)
    assert_same(netkiln.load(proto, outputs=names), expected)
    with pytest.raises(UsageError, match="no layer or tensor"):
        netkiln.load(proto, outputs=["typo"])


def test_inputs_can_start_after_an_unsupported_layer():
    proto = onnx_model(IMAGE, "a = custom.Magic(x); y = Conv(a, w)", w=KERNEL)
    proto.graph.value_info.append(onnx.helper.make_tensor_value_info("a", onnx.TensorProto.FLOAT, ["N", 3, 5, 5]))
    assert netkiln.load(proto, inputs=["a"]).output_shapes == {"y": (1, 4, 3, 3)}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Add(x, ghost)", "tensor ghost"),
        ("a = Relu(y); y = Relu(a)", "not a valid ONNX graph"),
        ("[c] y = Conv(x, w)", r"layer c \(Conv\).*5 input channel"),
        ("[c] y = Conv(x)", "does not take 1 input"),
    ],
)
def test_a_broken_graph_names_its_file_and_fault(body, message, tmp_path):
    path = saved(onnx_model(IMAGE, body, w=weights(2, 5, 1, 1)), tmp_path / "bad.onnx")
    with pytest.raises(ModelError, match=rf"bad\.onnx.*{message}"):
        netkiln.load(path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "folder", ["fastestdet", "mnist", "mobilenet-v1-0.25-128", "prismanet-portrait", "yolox-nano", "yunet-n"]
)
def test_real_networks_match_their_files(folder):
    [path] = shared("models", "onnx", folder).glob("*.onnx")
    assert_same(simplify(netkiln.load(path)), onnx.load(path), 1e-4)
