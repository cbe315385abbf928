"""Each layer against OpenCV, PyTorch or numpy."""

import itertools
import re

import numpy as np
import pytest

import netkiln
from netkiln.errors import ModelError, UnsupportedError
from netkiln.passes.size import set_size

from support import assert_close
from support.caffe import conv, data, layer, noise, opencv, read, run, save
from support.caffe_torch import TorchCaffe

SHAPE = (1, 6, 9, 12)
X = 4 * noise(*SHAPE)
OTHER = conv("other", "data", 6)
SMALL = conv("small", "data", 6, "kernel_size: 4")
GATE = layer("InnerProduct", "gate", "data", "inner_product_param { num_output: 6 }")


def one(kind, settings="", bottoms="data", tops=None):
    return layer(kind, "y", bottoms, settings, tops)


WITH_TORCH = [
    conv("y", "data", 4, "kernel_size: 3 stride: 2 pad: 2 dilation: 2 group: 2"),
    conv("y", "data", 5, "kernel_h: 1 kernel_w: 5 pad_w: 2 stride_h: 2 stride_w: 1 bias_term: false"),
    conv("y", "data", 5, "kernel_size: 3 kernel_size: 2 pad: 1 pad: 0 stride: 1 stride: 2"),
    conv("y", "data", 4, "kernel_size: 4 stride: 2 pad: 1 group: 2", "Deconvolution"),
    conv("y", "data", 3, "kernel_size: 3 dilation: 2 stride: 3", "Deconvolution"),
    one("InnerProduct", "inner_product_param { num_output: 5 transpose: true bias_term: false }"),
    one("InnerProduct", "inner_product_param { num_output: 5 axis: 2 }"),
    one("BatchNorm", "batch_norm_param { eps: 0.01 }"),
    layer("BatchNorm", "bn", "data") + one("Scale", "scale_param { bias_term: true }", "bn"),
    layer("BatchNorm", "bn", "data") + one("Scale", "", "bn"),
    one("BN", "bn_param { bn_mode: INFERENCE }"),
    one("Scale", "scale_param { axis: 2 num_axes: -1 bias_term: true }"),
    one("Scale", "scale_param { num_axes: 0 }"),
    GATE + one("Scale", "scale_param { axis: 0 }", "data gate"),
    GATE + one("Scale", "scale_param { axis: 0 bias_term: true }", "data gate"),
    one("Bias"),
    GATE + one("Bias", "bias_param { axis: 0 }", "data gate"),
    one("LRN", "lrn_param { local_size: 3 alpha: 0.2 k: 2 }"),
    one("LRN", "lrn_param { local_size: 3 alpha: 0.2 k: 2 norm_region: WITHIN_CHANNEL }"),
    one("Normalize"),
    one("Normalize", "norm_param { across_spatial: false channel_shared: false }"),
    one("PReLU"),
    one("PReLU", "prelu_param { channel_shared: true }"),
    one("ReLU6"),
    one("ReLU6", "relu6_param { negative_slope: 0.1 }"),
    one("ShuffleChannel", "shuffle_channel_param { group: 2 }"),
    one("Pooling", "pooling_param { pool: AVE global_pooling: true }"),
    one("Pooling", "pooling_param { global_pooling: true }"),
    one("Pooling", "pooling_param { kernel_size: 3 stride: 2 ceil_mode: false }"),
    one("Pooling", "pooling_param { pool: AVE kernel_h: 2 kernel_w: 5 stride_h: 2 stride_w: 3 pad_w: 1 pad_h: 1 }"),
    one("Upsample", "upsample_param { scale: 3 }"),
    one("Interp", "interp_param { zoom_factor: 2 }"),
    one("Interp", "interp_param { shrink_factor: 2 pad_beg: -1 pad_end: -2 }"),
    one("Interp", "interp_param { shrink_factor: 3 zoom_factor: 2 }"),
    one("Interp", "interp_param { height: 5 width: 20 }"),
    SMALL + one("Interp", "", "small data"),
]

WITH_OPENCV = [
    *(one(kind) for kind in ("ReLU", "Sigmoid", "TanH", "AbsVal", "BNLL", "Dropout", "Softmax", "Flatten", "ELU")),
    one("ReLU", "relu_param { negative_slope: 0.1 }"),
    one("Softmax", "softmax_param { axis: 3 }"),
    one("Power", "power_param { power: 2 scale: 0.5 shift: -1 }"),
    one("Power"),
    OTHER + one("Eltwise", "eltwise_param { coeff: 1 coeff: -2 coeff: 0.5 }", "data other data"),
    OTHER + one("Eltwise", "eltwise_param { operation: PROD }", "data other"),
    OTHER + one("Eltwise", "eltwise_param { operation: MAX }", "data other"),
    OTHER + one("Concat", "concat_param { axis: 2 }", "data other"),
    SMALL + one("Crop", "crop_param { axis: 2 offset: 1 offset: 3 }", "data small"),
    SMALL + one("Crop", "crop_param { offset: 2 }", "data small"),
    layer("Slice", "s", "data", "slice_param { slice_point: 1 slice_point: 4 }", "a b c") + one("Concat", "", "c a b"),
    layer("Slice", "s", "data", "slice_param { axis: 3 }", "a b") + one("Concat", "", "b a"),
    layer("Split", "s", "data", "", "a b") + one("Eltwise", "", "a b"),
    one("Flatten", "flatten_param { axis: 1 end_axis: 2 }"),
    one("Reshape", "reshape_param { shape { dim: 0 dim: -1 dim: 4 } }"),
    one("Reshape", "reshape_param { shape { dim: 2 dim: 3 } axis: 1 num_axes: 1 }"),
    one("Permute", "permute_param { order: 0 order: 2 order: 3 order: 1 }"),
    one("Pooling", "pooling_param { pool: AVE kernel_size: 3 stride: 2 pad: 1 }"),
]


@pytest.mark.parametrize("text", WITH_TORCH)
def test_layer_matches_pytorch(tmp_path, text):
    oracle = TorchCaffe(data(*SHAPE) + text)
    expected = oracle(X)["y"]
    model = read(save(tmp_path, data(*SHAPE) + text, oracle.weights))
    assert not model.missing
    assert_close(run(model, X)[0], expected, 1e-5)


@pytest.mark.parametrize("text", WITH_OPENCV)
def test_layer_matches_opencv(tmp_path, text):
    weights = {"other": [noise(6, 6, 3, 3), noise(6)], "small": [noise(6, 6, 4, 4), noise(6)]}
    path = save(tmp_path, data(*SHAPE) + text, weights if "Convolution" in text else None)
    assert_close(run(read(path), X)[0], opencv(path, X)[0], 1e-5)


WINDOWS = [(2, 2, 0), (3, 2, 0), (3, 2, 1), (2, 2, 1), (3, 1, 1), (3, 3, 1), (5, 3, 2)]


@pytest.mark.parametrize(("method", "window"), list(itertools.product(["MAX", "AVE"], WINDOWS)))
def test_pooling_rounds_as_caffe_does_at_any_size(tmp_path, method, window):
    settings = "pooling_param {{ pool: {} kernel_size: {} stride: {} pad: {} }}".format(method, *window)
    text = data(*SHAPE) + one("Pooling", settings)
    model = read(save(tmp_path, text))
    for width, height in [(5, 6), (7, 8), (10, 9)]:
        x = noise(1, 6, height, width) - 3
        assert_close(run(set_size(model, (width, height)), x)[0], TorchCaffe(text)(x)["y"], 1e-6)


def unpooling(settings):
    pool = layer("Pooling", "pool", "data", f"pooling_param {{ {settings} }}", "pool mask")
    return data(*SHAPE) + pool + one("Upsample", "upsample_param { upsample_h: 9 upsample_w: 12 }", "pool mask")


@pytest.mark.parametrize("size", [(12, 9), (8, 8), (7, 10), (11, 5)])
@pytest.mark.parametrize("more", ["2", "3", "3 pad: 1", "2 pad: 1", "2 round_mode: FLOOR"])
def test_unpooling_returns_to_the_poolings_input_size(tmp_path, size, more):
    text = unpooling(f"stride: 2 kernel_size: {more}")
    # Few distinct values make many ties, of which the first must win.
    x = noise(1, 6, *size[::-1]).round() - 5
    (y,) = run(read(save(tmp_path, text), size=size), x)
    np.testing.assert_array_equal(y, TorchCaffe(text)(x)["y"])


@pytest.mark.slow
def test_every_layer_compiles(tmp_path):
    unpoolings = [unpooling(f"stride: 2 kernel_size: {more}").partition("\n")[2] for more in ("2", "3 pad: 1")]
    cases = [*WITH_TORCH, *WITH_OPENCV, *unpoolings, one("ArgMax", "argmax_param { axis: 1 }")]
    renamed = [re.sub(r'((?:name|top|bottom): ")(?!data")', rf"\g<1>case{i}_", text) for i, text in enumerate(cases)]
    model = netkiln.load(save(tmp_path, data(*SHAPE) + "".join(renamed)), random_weights=True)
    assert len(model.output_shapes) == len(cases)
    for native, reference in zip(netkiln.compile(model)(X), run(model, X), strict=True):
        assert_close(native, reference)


def test_a_model_that_unpools_is_never_resized_into_a_wrong_one(tmp_path):
    model = read(save(tmp_path, unpooling("stride: 2 kernel_size: 2")))
    with pytest.raises(ModelError, match=r"size=\(13, 13\)"):
        set_size(model, (13, 13))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("axis: 1", X.argmax(1, keepdims=True)),
        ("axis: -1 out_max_val: true", X.max(3, keepdims=True)),
        ("axis: 1 top_k: 2", np.argsort(-X, 1)[:, :2]),
        ("", X.argmax().reshape(1, 1, 1, 1)),
        ("top_k: 3 out_max_val: true", np.reshape([np.argsort(-X, None)[:3], -np.sort(-X, None)[:3]], (1, 2, 3, 1))),
    ],
)
def test_argmax_gives_floats(tmp_path, settings, expected):
    (y,) = run(read(save(tmp_path, data(*SHAPE) + one("ArgMax", f"argmax_param {{ {settings} }}"))), X)
    np.testing.assert_array_equal(y, expected.astype(np.float32), strict=True)


def test_a_fixed_bilinear_deconvolution_needs_no_weights(tmp_path):
    settings = 'kernel_size: 4 stride: 2 pad: 1 group: 6 bias_term: false weight_filler { type: "bilinear" }'
    text = one("Deconvolution", f"param {{ lr_mult: 0 }} convolution_param {{ num_output: 6 {settings} }}")
    model = read(save(tmp_path, data(*SHAPE) + text))
    ramp = np.broadcast_to(np.arange(12, dtype=np.float32), SHAPE)
    assert not model.missing
    assert_close(run(model, ramp)[0][0, 0, 5, 1:-1], np.arange(0.25, 11, 0.5))


def test_batch_norm_that_saw_no_data_lacks_statistics(tmp_path):
    path = save(tmp_path, data(*SHAPE) + one("BatchNorm"), {"y": [noise(6), noise(6), [0]]})
    assert read(path).missing == {"y": "statistics"}


def test_a_deployed_batch_norm_without_global_statistics_uses_the_images(tmp_path):
    text = data(*SHAPE) + one("BatchNorm", "batch_norm_param { use_global_stats: false }")
    model = read(save(tmp_path, text, {"y": [noise(6), noise(6) ** 2, [1]]}))
    expected = (X - X.mean((2, 3), keepdims=True)) / np.sqrt(X.var((2, 3), keepdims=True) + 1e-5)
    assert_close(run(model, X)[0], expected)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (conv("y", "data", 4, "kernel_size: 3 group: 4"), "group 4"),
        (conv("y", "data", 4, ""), "kernel_size"),
        (conv("y", "data", 4, "kernel_size: 3 stride: 0"), "stride"),
        (conv("y", "data", 4, "kernel_size: 11"), "does not fit its input"),
        (conv("y", "data", 0), "num_output"),
        (conv("y", "data", 10**9), "weights in one network"),
        (one("ReLU", "", "data data"), "2 bottom"),
        (one("ReLU", "", "absent"), "reads absent"),
        (one("Softmax", "softmax_param { axis: 4 }"), "axis 4"),
        (one("Pooling", "pooling_param { kernel_size: 20 }"), "only 9x12"),
        (one("Pooling", "pooling_param { kernel_size: 1 stride: 2 }"), "wholly outside"),
        (one("Pooling", "pooling_param { kernel_size: 2 pool: STOCHASTIC }"), "STOCHASTIC"),
        (one("Upsample", "", "data data"), "mask of a MAX Pooling"),
        (one("Reshape", "reshape_param { shape { dim: 1 dim: 7 } }"), "648 values"),
        (one("Slice", "", tops="a b c d"), "cannot cut 6 into 4"),
        (SMALL.strip() + one("Eltwise", "", "data small"), "1x6x9x12 and 1x6x6x9"),
        (SMALL.strip() + one("Crop", "crop_param { offset: 4 }", "data small"), "cannot cut"),
        (one("Python"), "not supported"),
    ],
)
def test_a_faulty_layer_is_named_with_its_line(tmp_path, text, problem):
    with pytest.raises((ModelError, UnsupportedError), match=rf"(?s)layer y \(\w+, .*net.prototxt line 2\).*{problem}"):
        read(save(tmp_path, data(*SHAPE) + text))
