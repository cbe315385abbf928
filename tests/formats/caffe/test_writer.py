import dataclasses

import onnx_ir as ir
import pytest

from netkiln.api.load import load
from netkiln.errors import OutputError, UnsupportedError, UsageError
from netkiln.formats import caffe
from netkiln.inspection.statistics import measure_statistics
from netkiln.model.graph import constant_of
from netkiln.passes import simplify
from netkiln.tasks.samples import open_samples

from support import assert_close
from support.caffe import conv, data, layer, noise, opencv, parse, read, run, save
from support.caffe_torch import TorchCaffe

X = noise(1, 4, 7, 9)
INPUT = data(*X.shape)


def normalized(blob, top=None):
    top = top or blob
    scale = layer("Scale", f"{blob}/scale", top, "scale_param { bias_term: true }", top)
    return layer("BatchNorm", f"{blob}/bn", blob, tops=top) + scale


def trained(folder, text, x=X):
    oracle = TorchCaffe(text)
    oracle(x)
    return save(folder, text, oracle.weights)


def types(path):
    return [block.one("type") for block in parse(path.read_text())["layer"]]


@pytest.mark.parametrize(
    ("text", "left"),
    [
        (conv("a", "data") + normalized("a") + layer("ReLU", "y", "a"), "Convolution ReLU"),
        (
            conv("a", "data", 4, "kernel_size: 1 bias_term: false")
            + normalized("a", "b")
            + layer("Eltwise", "y", "b data"),
            "Convolution Eltwise",
        ),
        (conv("a", "data", 4, "kernel_size: 2 stride: 2 group: 2", "Deconvolution") + normalized("a"), "Deconvolution"),
        (layer("InnerProduct", "a", "data", "inner_product_param { num_output: 5 }") + normalized("a"), "InnerProduct"),
        (
            conv("a", "data") + normalized("a", "b") + layer("Eltwise", "y", "a b"),
            "Convolution BatchNorm Scale Eltwise",
        ),
        (
            conv("a", "data") + layer("ReLU", "relu", "a", tops="a") + normalized("a"),
            "Convolution ReLU BatchNorm Scale",
        ),
    ],
)
def test_folded_files_give_opencv_the_unfolded_outputs(tmp_path, text, left):
    path = trained(tmp_path, INPUT + text)
    folded, weights = caffe.write(read(path), tmp_path / "folded.prototxt", fold=True)
    assert types(folded) == left.split()
    assert_close(opencv(folded, X, weights)[0], [*TorchCaffe(INPUT + text)(X).values()][-1], 1e-5)


def test_a_transposed_inner_product_folds(tmp_path):
    text = layer("InnerProduct", "a", "data", "inner_product_param { num_output: 5 transpose: true }")
    model = read(trained(tmp_path, INPUT + text + normalized("a") + layer("Bias", "y", "a")))
    folded, _ = caffe.write(model, tmp_path / "folded.prototxt", fold=True)
    assert types(folded) == ["InnerProduct"]
    assert_close(run(read(folded), X)[0], run(model, X)[0], 1e-5)


@pytest.mark.parametrize(("fold", "names"), [(False, ["w", "w"]), (True, [None, None])])
def test_blobs_share_a_name_only_while_they_are_equal(tmp_path, fold, names):
    settings = 'param { name: "w" } convolution_param { num_output: 4 kernel_size: 1 bias_term: false }'
    text = (
        layer("Convolution", "a", "data", settings)
        + layer("Scale", "s", "a")
        + layer("Convolution", "b", "s", settings)
    )
    kernel = noise(4, 4, 1, 1)
    model = read(save(tmp_path, INPUT + text, {"a": [kernel], "s": [noise(4)], "b": [kernel]}))
    written, _ = caffe.write(model, tmp_path / "out.prototxt", fold=fold)
    convolutions = [block for block in parse(written.read_text())["layer"] if block.one("type") == "Convolution"]
    assert [block.block("param").one("name") for block in convolutions] == names


def test_the_current_weights_are_written_even_after_a_trip_through_onnx(tmp_path):
    text = INPUT + conv("a", "data") + normalized("a") + layer("PReLU", "p", "a") + layer("BatchNorm", "bare", "p")
    model = read(trained(tmp_path, text))
    for value in model.graph.initializers.values():
        value.const_value = ir.Tensor(constant_of(value) * 1.5 + 0.25, name=value.name)
    model.save(tmp_path / "changed.onnx")
    written, _ = caffe.write(load(tmp_path / "changed.onnx"), tmp_path / "out.caffemodel")
    assert_close(opencv(written, X)[0], run(model, X)[0], 1e-5)


SEGNET = (
    layer("DenseImageData", "data", "", "transform_param { mean_value: 100 }", "data label")
    + conv("a", "data")
    + layer("BN", "bn", "a", tops="a")
    + layer("Pooling", "pool", "a", "pooling_param { kernel_size: 2 stride: 2 }", "pool mask")
    + layer("Upsample", "up", "pool mask", "upsample_param { scale: 2 }")
    + layer("SoftmaxWithLoss", "loss", "up label")
)


@pytest.mark.parametrize("fold", [False, True])
def test_a_training_snapshot_becomes_inference_files(tmp_path, fold):
    x = 60 * noise(1, 3, 7, 9)
    (tmp_path / "labels.txt").write_text("a\nb\nc\nd\n")
    snapshot = read(trained(tmp_path, SEGNET, x), size=(9, 7))
    with pytest.raises(UsageError, match="`images`"):
        caffe.write(snapshot, tmp_path / "out" / "net.prototxt", fold=True)
    model = measure_statistics(snapshot, open_samples([x, 2 * x], snapshot))
    written, _ = caffe.write(model, tmp_path / "out" / "net.prototxt", fold=fold)
    again = read(written)
    assert types(written) == ["Convolution", *["BN"] * (not fold), "Pooling", "Upsample"]
    assert parse(written.read_text())["layer"][-1].block("upsample_param") == {"upsample_h": [7], "upsample_w": [9]}
    assert not again.missing
    assert again.card == model.card
    assert_close(run(again, x)[0], run(model, x)[0], 1e-5)


def test_other_peoples_files_are_kept_and_our_own_replaced(tmp_path):
    model = read(trained(tmp_path, INPUT + conv("a", "data")))
    (tmp_path / "out.caffemodel").write_bytes(b"precious")
    with pytest.raises(OutputError, match=r"out\.caffemodel"):
        caffe.write(model, tmp_path / "out.prototxt")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["net.caffemodel", "net.prototxt", "out.caffemodel"]
    assert (tmp_path / "out.caffemodel").read_bytes() == b"precious"
    assert caffe.write(model, tmp_path / "out.prototxt", force=True) == caffe.write(model, tmp_path / "out.prototxt")


def test_what_caffe_files_cannot_hold_is_refused(tmp_path):
    text = INPUT + conv("a", "data") + normalized("a")
    with pytest.raises(UsageError, match="layer a has no weights"):
        caffe.write(read(save(tmp_path, text)), tmp_path / "out.prototxt")
    model = read(trained(tmp_path, text))
    with pytest.raises(UnsupportedError, match="came from Caffe"):
        caffe.write(dataclasses.replace(model, source=None), tmp_path / "out.prototxt")
    with pytest.raises(UnsupportedError, match="differs from its prototxt"):
        caffe.write(dataclasses.replace(simplify(model), source=model.source), tmp_path / "out.prototxt")
    assert not list(tmp_path.glob("out*"))
