import numpy as np
import pytest
import torch

import netkiln
from netkiln.data.datasets import Classes
from netkiln.engines.torch import TorchNetwork
from netkiln.errors import ModelError, UnsupportedError
from netkiln.training.labelling.heads import fit_head
from netkiln.training.labelling.logits import find_logits
from netkiln.training.labelling.losses import at_size
from netkiln.training.start import initialised, take_weights

from support import assert_close, shared
from support.lessons import classifier, segmenter, weights_of
from support.onnx_text import batch_norm, onnx_model, run_onnx, weights

X = np.random.default_rng(0).random((1, 3, 12, 16), np.float32)


def softmax(net, x):
    return net.op("Softmax", x, name="p", axis=1)


def channels_last(net, x):
    x = net.op("Reshape", net.op("Transpose", x, name="nhwc", perm=[0, 2, 3, 1]), np.array([1, 192, 5]), name="rows")
    return net.op("Softmax", x, name="p", axis=-1)


def per_class_layers(net, x):
    x = net.op("Add", net.batch_norm(x, "last_norm"), np.arange(5.0).reshape(5, 1, 1), name="shift")
    x = net.op("ConvTranspose", x, np.ones((5, 1, 2, 2)), name="up", group=5, strides=[2, 2])
    return net.op("Resize", x, None, None, np.array([1, 5, 12, 16]), name="down", mode="linear")


def spelled_out_softmax(net, x):
    powers = net.op("Exp", x, name="exp")
    return net.op("Div", powers, net.op("ReduceSum", powers, np.array([1]), name="sum"), name="p")


TAILS = [
    (segmenter, None),
    (segmenter, softmax),
    (segmenter, channels_last),
    (segmenter, per_class_layers),
    (segmenter, lambda net, x: net.op("ArgMax", softmax(net, x), name="mask", axis=1)),
    (segmenter, lambda net, x: net.op("Resize", softmax(net, x), None, np.array([1.0, 1, 2, 2]), name="large")),
    (classifier, None),
    (classifier, lambda net, x: softmax(net, net.op("Reshape", x, np.array([-1, 5, 1, 1]), name="cube"))),
]


def logits(model):
    found = find_logits(model)
    return found.read(TorchNetwork(model, [found.name]).eval()(torch.from_numpy(X))[0]).detach().numpy()


@pytest.mark.parametrize(("network", "tail"), TAILS)
def test_known_classes_keep_their_trained_scores(network, tail):
    model = network(5, tuple("abcde"), tail)
    resized, notices = fit_head(model, Classes.listed(("D", "a")))
    before, after = logits(model), logits(resized)
    assert_close(after[:, 0] - after[:, 1], before[:, 3] - before[:, 0])
    assert resized.card.labels == ("D", "a") and not resized.missing and "keeps" in notices[0]


@pytest.mark.parametrize(("network", "tail"), TAILS)
def test_other_classes_get_a_fresh_head(network, tail):
    model = network(5, tuple("abcde"), tail)
    resized, notices = fit_head(model, Classes.numbered(7))
    assert "head" in resized.missing and "first" not in resized.missing and "had 5 classes" in notices[0]
    fresh = initialised(resized, 0)
    assert logits(fresh).shape[1] == 7 and logits(model).shape[1] == 5
    netkiln.compile(fresh, "reference")(X)
    assert (weights_of(fresh)["first.weight"] == weights_of(model)["first.weight"]).all()


def test_a_sum_over_the_classes_does_not_tie_them():
    resized, _ = fit_head(segmenter(5, tuple("abcde"), spelled_out_softmax), Classes.listed(("d", "a")))
    assert_close(netkiln.compile(resized, "reference")(X)[0].sum(axis=1), np.ones((1, 12, 16)))


def test_a_constant_that_only_has_the_length_of_the_classes_is_left_alone():
    rows = np.arange(12.0).reshape(12, 1)
    model = segmenter(12, tuple("abcdefghijkl"), lambda net, x: net.op("Add", x, rows, name="by_row"))
    assert_close(logits(fit_head(model, Classes.listed(("d", "a")))[0]), logits(model)[:, [3, 0]])


def test_classes_that_are_reordered_after_the_head_are_not_mixed_up():
    model = segmenter(3, tuple("abc"), lambda net, x: net.op("Gather", x, np.array([2, 0, 1]), name="order", axis=1))
    with pytest.raises(UnsupportedError, match=r"layer head .* not the classes, one for one"):
        fit_head(model, Classes.listed(("b", "a", "c")))


@pytest.mark.parametrize("style", ["half_pixel", "align_corners"])
def test_the_loss_sees_the_scores_that_the_network_gives(style):
    def shrunk_and_enlarged(net, x):
        x = net.op("AveragePool", x, name="pool", kernel_shape=[4, 4], strides=[4, 4])
        scales = np.array([1.0, 1, 4, 4])
        return net.op("Resize", x, None, scales, name="up", mode="linear", coordinate_transformation_mode=style)

    model = segmenter(tail=shrunk_and_enlarged)
    seen = at_size(torch.from_numpy(logits(model)), torch.zeros(1, 12, 16))
    assert_close(seen, netkiln.compile(model, "reference")(X)[0])


def test_one_sigmoid_stands_for_two_classes_and_becomes_a_softmax_for_more():
    model = segmenter(1, tail=lambda net, x: net.op("Sigmoid", x, name="p"))
    kept, _ = fit_head(model, Classes.listed(("background", "thing")))
    probabilities = torch.from_numpy(logits(kept)).softmax(1)[:, 1:]
    assert_close(probabilities, netkiln.compile(model, "reference")(X)[0])
    (output,) = netkiln.compile(initialised(fit_head(model, Classes.numbered(3))[0], 0), "reference")(X)
    assert_close(output.sum(axis=1), np.ones((1, 12, 16)))


def test_weights_are_taken_by_name_and_the_rest_is_named():
    model, donor = segmenter(4, batch_norm=True), initialised(fit_head(classifier(), Classes.numbered(2))[0], 0)
    taken, notices = take_weights(initialised(model, 1), donor, "old.onnx")
    assert (weights_of(taken)["norm.bias"] == weights_of(donor)["norm.bias"]).all()
    assert notices == ["Loaded 2 layers from old.onnx.", "Not loaded from old.onnx: head. Their shapes differ."]
    with pytest.raises(ModelError, match="no layer with the name and shape"):
        take_weights(segmenter(4, batch_norm=False), classifier(), "old.onnx")


def test_constants_that_an_exporter_merged_each_take_their_own_weights():
    body = "[conv] a = Conv(x, w); [norm] y = BatchNormalization(a, {})"
    fresh = onnx_model(X.shape, body.format("g, b, b, g"), w=weights(4, 3, 1, 1), g=np.ones(4), b=np.zeros(4))
    trained = onnx_model(X.shape, body.format("g, b, m, v"), w=weights(4, 3, 1, 1, seed=1), **batch_norm(4))
    taken, _ = take_weights(netkiln.load(fresh), netkiln.load(trained), "old.onnx")
    assert_close(netkiln.compile(taken, "reference")(X)[0], run_onnx(trained, X)[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["caffe/enet-cityscapes", "caffe/lenet-mnist", "onnx/mobilenet-v1-0.25-128"])
def test_published_networks_take_other_classes(name):
    folder = shared("models", name)
    model = netkiln.load(next(path for path in sorted(folder.iterdir()) if path.suffix in (".onnx", ".prototxt")))
    model = model.with_card(model.card.replace(task="segment" if "enet-" in name and "city" in name else "classify"))
    resized = initialised(fit_head(model, Classes.listed(("x", "y", "z")))[0], 0)
    assert find_logits(resized).count == 3
    (shape,) = resized.input_shapes.values()
    assert np.isfinite(netkiln.compile(resized, "reference")(np.ones(shape, np.float32))[0]).all()
