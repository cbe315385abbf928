"""TFLite files that TensorFlow's converter makes, against TFLite's interpreter."""

import numpy as np
import onnxruntime
import pytest

import netkiln
from netkiln.compiler import make_plan
from netkiln.compiler.targets import find_target
from netkiln.errors import ModelError, UnsupportedError
from netkiln.passes.integer import is_quantized, to_integer

from support import assert_close, shared
from support.tensorflow import assert_computes, layers, pixels, small_unet

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::netkiln.errors.NetkilnWarning")]
X = pixels(1, 16, 12, 3)


def save(tf, path, network, precision="float"):
    converter = tf.lite.TFLiteConverter.from_keras_model(network)
    converter.optimizations = [] if precision == "float" else [tf.lite.Optimize.DEFAULT]
    if precision == "fp16":
        converter.target_spec.supported_types = [tf.float16]
    if precision in ("int8", "uint8"):
        converter.representative_dataset = lambda: ([X * scale] for scale in (1, -1))
        converter.inference_input_type = converter.inference_output_type = tf.as_dtype(precision)
    path.write_bytes(converter.convert())
    return path


def interpret(tf, path, x):
    """In real numbers at both ends."""
    interpreter = tf.lite.Interpreter(str(path))
    interpreter.allocate_tensors()
    (given,), (taken,) = interpreter.get_input_details(), interpreter.get_output_details()
    scale, zero = given["quantization"]
    if scale:
        x = np.clip(np.rint(x / scale) + zero, np.iinfo(given["dtype"]).min, np.iinfo(given["dtype"]).max)
    interpreter.set_tensor(given["index"], x.astype(given["dtype"]))
    interpreter.invoke()
    scale, zero = taken["quantization"]
    return (interpreter.get_tensor(taken["index"]).astype(np.float32) - zero) * (scale or 1)


def classifier(tf):
    kinds = tf.keras.layers
    tf.keras.utils.set_random_seed(0)
    stack = [kinds.Conv2D(8, 3, activation="relu6"), kinds.DepthwiseConv2D(3, 2, depth_multiplier=2), kinds.LeakyReLU()]
    stack += [kinds.AveragePooling2D(2), kinds.Flatten(), kinds.Dense(32, "relu"), kinds.Dense(5)]
    return tf.keras.Sequential([tf.keras.Input((16, 12, 3)), *stack])


@pytest.mark.parametrize("precision", ["float", "fp16"])
def test_float_files(tf, tmp_path, precision):
    path = save(tf, tmp_path / "net.tflite", small_unet(tf), precision)
    model = netkiln.load(path)
    assert_computes(model, X, interpret(tf, path, X))
    assert len(layers(model, "Transpose")) == 1
    assert not layers(model, "Cast")


@pytest.mark.parametrize(("network", "precision"), [(small_unet, "int8"), (classifier, "uint8")])
def test_quantized_files_stay_integer(tf, tmp_path, network, precision):
    path = save(tf, tmp_path / "net.tflite", network(tf), precision)
    model = netkiln.load(path)
    assert_computes(model, X, interpret(tf, path, X), tolerance=0.03)
    # With its optimiser on, as users run a saved Model.
    onnxruntime.InferenceSession(model.to_proto().SerializeToString())
    integer = to_integer(model)
    floats = [value.producer().op_type for node in integer.graph for value in node.outputs if value.dtype.itemsize == 4]
    assert floats == ["DequantizeLinear"]
    assert len(layers(model, "Transpose")) == (network is small_unet)


def test_integer_weights_with_float_activations_become_a_float_model(tf, tmp_path):
    network = classifier(tf)
    model = netkiln.load(save(tf, tmp_path / "net.tflite", network, "dynamic"))
    assert not is_quantized(model)
    assert_computes(model, X, network(X), tolerance=0.02)


def test_plain_bytes_are_not_normalized_as_the_metadata_says(tf, tmp_path):
    from tensorflow.lite.python import schema_py_generated as schema

    # Its metadata has a mean and a std of 127.5.
    other = shared("models", "tflite", "mobilenet-v1-0.5-160-uint8", "mobilenet_v1_0.5_160_quant.tflite")
    published = schema.ModelT.InitFromPackedBuf(other.read_bytes())
    (entry,) = (entry for entry in published.metadata if entry.name == b"TFLITE_METADATA")

    def describe(graph, last):
        graph.model.buffers.append(published.buffers[entry.buffer])
        graph.model.metadata.append(schema.MetadataT(entry.name, len(graph.model.buffers) - 1))

    kinds = tf.keras.layers
    stack = [tf.keras.Input((16, 12, 3), dtype="uint8"), kinds.Rescaling(1 / 127.5, -1), kinds.Conv2D(4, 3)]
    path = edited(save(tf, tmp_path / "net.tflite", tf.keras.Sequential(stack)), describe)
    preprocessing = netkiln.load(path).card.preprocessing
    assert (preprocessing.mean, preprocessing.std) == ((0,), (1,))


def test_a_free_size_is_set(tf, tmp_path):
    network = small_unet(tf, (None, None, 3))
    model = netkiln.load(save(tf, tmp_path / "net.tflite", network), size=(12, 16))
    assert_computes(model, X, network(X))


def edited(path, edit):
    from netkiln.formats.tensorflow.worker.lite.graph import LiteGraph

    graph = LiteGraph(path.read_bytes())
    edit(graph, graph.operators[-1])
    path.write_bytes(graph.to_bytes())
    return path


def small(tf, activation):
    tf.keras.utils.set_random_seed(0)
    stack = [tf.keras.layers.Conv2D(4, 3, name="head"), tf.keras.layers.Activation(activation)]
    return tf.keras.Sequential([tf.keras.Input((16, 12, 3)), *stack])


def test_a_softmax_temperature_scales_the_input(tf, tmp_path):
    path = save(tf, tmp_path / "net.tflite", small(tf, "softmax"))
    edited(path, lambda graph, last: setattr(last.builtinOptions, "beta", 3.0))
    assert_computes(netkiln.load(path), X, interpret(tf, path, X))


def test_a_fused_clip_to_plus_or_minus_one(tf, tmp_path):
    path = save(tf, tmp_path / "net.tflite", small(tf, lambda x: tf.clip_by_value(x, -1, 1)))
    (output,) = netkiln.compile(netkiln.load(path), "reference")(np.moveaxis(X * 3, 3, 1))
    assert_close(output, interpret(tf, path, X * 3))
    assert (output.min(), output.max()) == (-1, 1)


@pytest.mark.parametrize("precision", ["float", "int8"])
def test_gelu_and_mirrored_padding(tf, tmp_path, precision):
    def layer(x):
        x = tf.pad(tf.nn.gelu(x), [[0, 0], [14, 1], [0, 3], [0, 0]], "SYMMETRIC")
        return tf.nn.gelu(tf.pad(x, [[0, 0], [1, 2], [2, 0], [0, 0]], "REFLECT"), approximate=True)

    path = save(tf, tmp_path / "net.tflite", small(tf, layer), precision)
    model = netkiln.load(path)
    assert_computes(model, X, interpret(tf, path, X), tolerance=1e-5 if precision == "float" else 0.03)
    assert make_plan(model, find_target("portable")).steps


def test_an_unknown_operator_is_named_with_the_cut_that_avoids_it(tf, tmp_path):
    def make_custom(graph, last):
        code = graph.model.operatorCodes[last.opcodeIndex]
        code.builtinCode, code.deprecatedBuiltinCode, code.customCode = 32, 32, b"edgetpu-custom-op"

    path = edited(save(tf, tmp_path / "net.tflite", small(tf, "softmax")), make_custom)
    with pytest.raises(UnsupportedError, match="edgetpu-custom-op") as error:
        netkiln.load(path)
    name = error.value.details[-1].split("'")[1]
    assert netkiln.load(path, outputs=[name]).output_shapes == {name: (1, 14, 10, 4)}
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(ModelError, match="cut short or damaged"):
        netkiln.load(path)
