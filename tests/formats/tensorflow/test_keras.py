"""Keras files and SavedModels, against Keras's own answers."""

import json

import numpy as np
import pytest

import netkiln
from netkiln.errors import ModelError, NetkilnWarning, UnsupportedError
from netkiln.tasks.preprocess import preprocess

from support.tensorflow import assert_computes, layers, pixels, small_unet

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::netkiln.errors.NetkilnWarning")]
X = pixels(1, 16, 12, 3)


@pytest.mark.parametrize("name", ["net.keras", "net.h5", "NET.HDF5"])
def test_a_keras_model_keeps_its_names_and_its_batch_norm(tf, tmp_path, name):
    network = small_unet(tf)
    network.save(saved := tmp_path / name.lower())
    model = netkiln.load(saved.rename(tmp_path / name))
    assert_computes(model, X, network(X))
    assert (list(model.input_shapes), list(model.output_shapes)) == (["photo"], ["mask"])
    assert layers(model, "BatchNormalization") == ["norm/FusedBatchNormV3"]
    assert not layers(model, "Tile")
    assert len(layers(model, "Transpose")) == 1


def test_a_keras_model_is_cut_at_a_layer_and_resized(tf, tmp_path):
    network = small_unet(tf, (None, None, 3))
    network.save(tmp_path / "net.keras")
    part = tf.keras.Model(network.input, network.get_layer("up").output)
    assert_computes(netkiln.load(tmp_path / "net.keras", outputs=["up"], size=(12, 16)), X, part(X))
    small_unet(tf).save(tmp_path / "fixed.keras")
    x = pixels(1, 8, 20, 3)
    assert_computes(netkiln.load(tmp_path / "fixed.keras", size=(20, 8)), x, network(x))


def test_a_model_that_rescales_its_pixels_is_not_divided_again(tf, tmp_path):
    steps = [tf.keras.Input((16, 12, 3)), tf.keras.layers.Rescaling(1 / 255), tf.keras.layers.Conv2D(2, 3)]
    (network := tf.keras.Sequential(steps)).save(tmp_path / "net.keras")
    model = netkiln.load(tmp_path / "net.keras")
    photo = np.random.default_rng(0).integers(0, 256, (16, 12, 3), np.uint8)
    tensor, _ = preprocess(photo, model.card.preprocessing, model.size)
    assert_computes(model, np.moveaxis(tensor, 1, 3), network(photo[None].astype(np.float32)))


def test_a_dialect_that_changes_nothing_gets_a_warning(tf, tmp_path):
    small_unet(tf).save(tmp_path / "net.keras")
    with pytest.warns(NetkilnWarning, match="tflite-micro.* does not apply to .*net.keras"):
        netkiln.load(tmp_path / "net.keras", dialect="tflite-micro")


def test_json_with_weights_beside_it(tf, tmp_path):
    network = small_unet(tf)
    (tmp_path / "net.json").write_text(network.to_json())
    network.save_weights(tmp_path / "net.weights.h5")
    assert_computes(netkiln.load(tmp_path / "net.json"), X, network(X))
    with pytest.raises(ModelError, match="holds weights but no network"):
        netkiln.load(tmp_path / "net.weights.h5")


def test_a_saved_model_is_read_by_its_signature(tf, tmp_path):
    network = small_unet(tf)
    network.export(tmp_path / "exported", verbose=False)
    for path in (tmp_path / "exported", tmp_path / "exported" / "saved_model.pb"):
        model = netkiln.load(path)
        assert (model.name, list(model.input_shapes)) == ("exported", ["photo"])
        assert_computes(model, X, network(X))
        assert len(layers(model, "Transpose")) == 1


def test_a_saved_model_with_a_training_argument(tf, tmp_path):
    module = tf.Module()
    module.kernel = tf.Variable(pixels(3, 3, 3, 4))

    @tf.function(input_signature=[tf.TensorSpec([None, 16, 12, 3]), tf.TensorSpec([], tf.bool)], autograph=False)
    def serve(image, training):
        y = tf.nn.conv2d(image, module.kernel, 1, "SAME")
        return {"b": tf.cond(training, lambda: y + tf.random.normal([4]), lambda: tf.nn.relu(y)), "a": -y}

    tf.saved_model.save(module, tmp_path, signatures=serve)
    model, expected = netkiln.load(tmp_path), serve(X, False)
    assert list(model.output_shapes) == ["a", "b"]
    assert_computes(model, X, expected["a"], expected["b"])


def keras_2_file(path, layer_list, weights):
    """An HDF5 file as Keras 2 wrote them. A layer is its class, its settings and its inbound nodes."""
    import h5py

    described = [{"class_name": c, "name": s["name"], "config": s, "inbound_nodes": n} for c, s, n in layer_list]
    ends = {"input_layers": [[described[0]["name"], 0, 0]], "output_layers": [[described[-1]["name"], 0, 0]]}
    with h5py.File(path, "w") as file:
        config = {"class_name": "Functional", "config": {"name": "model", "layers": described, **ends}}
        file.attrs.update(model_config=json.dumps(config), keras_version="2.9.0", backend="tensorflow")
        group = file.create_group("model_weights")
        group.attrs["layer_names"] = list(weights)
        for name, array in weights.items():
            group.create_dataset(f"{name}/kernel:0", data=array).parent.attrs["weight_names"] = ["kernel:0"]


INPUT = ("InputLayer", {"name": "in", "batch_input_shape": [None, 16, 12, 3], "ragged": False}, [])


def test_a_keras_2_file_with_what_keras_3_rejects(tf, tmp_path):
    depthwise = {"name": "block/dw", "kernel_size": [1, 1], "use_bias": False, "groups": 1, "kernel_initializer": None}
    described = [
        INPUT,
        ("DepthwiseConv2D", depthwise, [[["in", 0, 0, {}]]]),
        ("TFOpLambda", {"name": "tf.div", "function": "math.truediv"}, [["block/dw", 0, 0, {"y": 4.0}]]),
        ("TFOpLambda", {"name": "tf.sub", "function": "math.subtract"}, [["tf.div", 0, 0, {"y": ["in", 0, 0]}]]),
    ]
    keras_2_file(tmp_path / "old.h5", described, {"block/dw": np.reshape([2.0, 3, 5], (1, 1, 3, 1))})
    model = netkiln.load(tmp_path / "old.h5")
    assert_computes(model, X, X * [2, 3, 5] / 4 - X)
    assert layers(model, "Conv") == ["block/dw/depthwise"]


@pytest.mark.parametrize("kind", ["Functional", "Sequential"])
def test_a_keras_2_file_with_a_nested_model(tf, tmp_path, kind):
    inner = [(INPUT[0], {**INPUT[1], "name": "x"}, []), ("ReLU", {"name": "y"}, [[["x", 0, 0, {}]]])]
    listed = [{"class_name": c, "name": s["name"], "config": s, "inbound_nodes": n} for c, s, n in inner]
    ends = {"input_layers": [["x", 0, 0]], "output_layers": [["y", 0, 0]]} if kind == "Functional" else {}
    base = (kind, {"name": "base", "layers": listed, **ends}, [[["in", 0, 0, {"training": False}]]])
    dropout = ("SpatialDropout2D", {"name": "drop", "rate": 0.5, "trainable": True}, [[["base", 1, 0, {}]]])
    keras_2_file(tmp_path / "old.h5", [INPUT, base, dropout], {})
    assert_computes(netkiln.load(tmp_path / "old.h5"), X, np.maximum(X, 0))


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_a_lambda_is_refused_and_never_run(tf, tmp_path, suffix):
    marker = tmp_path / "ran"
    touch = lambda x, path: (__import__("pathlib").Path(path).touch(), x)[1]  # noqa: E731
    layer = tf.keras.layers.Lambda(touch, arguments={"path": str(marker)}, name="mine")
    tf.keras.Sequential([tf.keras.Input((8, 8, 3)), layer]).save(tmp_path / f"net{suffix}")
    marker.unlink()
    with pytest.raises(UnsupportedError, match=r"mine \(Lambda\) needs Python code"):
        netkiln.load(tmp_path / f"net{suffix}")
    assert not marker.exists()


def test_a_custom_layer_is_named(tf, tmp_path):
    keras_2_file(tmp_path / "old.h5", [INPUT, ("Mish", {"name": "act"}, [[["in", 0, 0, {}]]])], {})
    with pytest.raises(UnsupportedError, match=r"(?s)act \(Mish\).*SavedModel"):
        netkiln.load(tmp_path / "old.h5")


def test_weights_in_another_file_are_not_followed(tf, tmp_path):
    import h5py

    keras_2_file(tmp_path / "old.h5", [INPUT], {})
    with h5py.File(tmp_path / "old.h5", "r+") as file:
        file["model_weights/far"] = h5py.ExternalLink(str(tmp_path / "other.h5"), "/")
    with pytest.raises(ModelError, match="refers to data elsewhere"):
        netkiln.load(tmp_path / "old.h5")
