"""What the tests that need TensorFlow share."""

from importlib import import_module
from importlib.util import find_spec

import numpy as np
import pytest

import netkiln
from netkiln.formats.tensorflow import conversion, worker

from . import assert_close, lacking


def require_tensorflow():
    if not (find_spec("tensorflow") and find_spec("tf2onnx")):
        lacking("the [tensorflow] extra is not installed")


@pytest.fixture
def tf(monkeypatch, tmp_path_factory):
    """TensorFlow. Conversions run in this process, which saves importing it for each, and share one fresh cache."""
    require_tensorflow()
    monkeypatch.setattr(conversion, "run_worker", worker.serve)
    monkeypatch.setenv("NETKILN_CACHE", str(tmp_path_factory.getbasetemp()))
    return import_module("tensorflow")


def pixels(*shape):
    return np.random.default_rng(1).uniform(-1, 1, shape).astype(np.float32)


def assert_computes(model, nhwc, *expected, tolerance=1e-4):
    outputs = netkiln.compile(model, "reference")(np.moveaxis(nhwc, 3, 1))
    for actual, wanted in zip(outputs, expected, strict=True):
        assert_close(actual, np.asarray(wanted), tolerance)


def layers(model, op_type):
    return [node.name for node in model.graph if node.op_type == op_type]


def small_unet(tf, shape=(16, 12, 3)):
    """A Keras model with the layers that segmenters usually have, and the same weights at every call."""
    kinds = tf.keras.layers
    photo = tf.keras.Input(shape, name="photo")
    skip = kinds.Conv2D(8, 3, padding="same", activation="relu", name="stem")(photo)
    x = kinds.SeparableConv2D(8, 3, strides=2, padding="same", use_bias=False, name="down")(skip)
    x = kinds.Dropout(0.5)(kinds.ReLU(6)(kinds.BatchNormalization(name="norm")(x)))
    x = kinds.Multiply()([x, kinds.Dense(8, "sigmoid")(kinds.GlobalAveragePooling2D()(x))])
    x = kinds.UpSampling2D()(kinds.Conv2D(8, 3, padding="same", dilation_rate=2)(kinds.MaxPooling2D()(x)))
    x = kinds.Conv2DTranspose(4, 3, strides=2, padding="same", activation="relu", name="up")(x)
    network = tf.keras.Model(photo, kinds.Conv2D(3, 1, activation="softmax", name="mask")(kinds.concatenate([x, skip])))
    random = np.random.default_rng(0)
    for weight in network.weights:
        spread = np.prod(weight.shape[:-1]) ** -0.5
        weight.assign(
            random.normal(0, spread, weight.shape) if weight.ndim > 1 else random.uniform(0.1, 1, weight.shape)
        )
    return network
