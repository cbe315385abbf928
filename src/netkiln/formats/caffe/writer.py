"""Writing a Model that came from Caffe as a deploy prototxt and a caffemodel, with its current weights and size."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx_ir as ir
from google.protobuf import text_format

from netkiln.errors import UnsupportedError, UsageError, warn
from netkiln.formats.caffe.caffemodel import CAFFEMODEL, PROTOTXT, encode_caffemodel
from netkiln.formats.caffe.layer import Layer, Weights
from netkiln.formats.caffe.layers import CONVOLUTIONS
from netkiln.formats.caffe.network import CaffeNetwork, Spec, inference_network
from netkiln.formats.caffe.prototxt import Prototxt, parse
from netkiln.formats.caffe.reader import CARD_COMMENT, FORMAT, build, is_per_channel
from netkiln.formats.caffe.schema import Message, choice, new
from netkiln.jobs import blank_stamp, write_outputs
from netkiln.keywords import Keyword
from netkiln.model import Card, Model
from netkiln.model.graph import MISSING, Array, attribute, constant_of, name_of, shape_of


def write(model: Model, path: Path, *, fold: bool = False, force: bool = False) -> list[Path]:
    """Writes `path` and its other half, and returns the prototxt's path and the caffemodel's.

    With `fold`, batch norm is absorbed wherever it follows a layer with weights.
    """
    prototxt = _source_of(model, path)
    _require_real_numbers(model, path, fold)
    network = inference_network(prototxt, list(model.output_shapes))
    nodes = {name_of(node): node for node in model.graph}
    layers = _rebuilt(model, network, nodes, path)
    blobs = {spec: _current_blobs(layers[spec], nodes) for spec in network.layers}
    for spec in network.layers:
        _settle(layers[spec], blobs[spec], nodes)
    if fold:
        fold_layers(network, blobs)
    _unshare(blobs)
    for place in prototxt.unknown_fields():
        warn(f"{place} is left out of {path.name}")

    net = _deploy_net(model, prototxt.net.name, [spec.message for spec in blobs])
    card = "" if model.card == Card() else f"{CARD_COMMENT}{model.card.to_json()}\n"
    text = f"# {blank_stamp(2)}\n" + card + text_format.MessageToString(net, as_utf8=True)
    paths = (
        [path.with_suffix(PROTOTXT), path]
        if path.suffix.lower() == CAFFEMODEL
        else [path, path.with_suffix(CAFFEMODEL)]
    )
    weights = encode_caffemodel((spec.message, arrays) for spec, arrays in blobs.items())
    write_outputs({paths[0]: text.encode(errors="surrogateescape"), paths[1]: weights}, model.job, force=force)
    return paths


def write_snapshot(model: Model, path: Path, *, force: bool = False) -> None:
    """Writes the caffemodel that Caffe would for the Model's own prototxt, whose LEARN layers hold no statistics."""
    network = inference_network(_source_of(model, path), list(model.output_shapes))
    nodes = {name_of(node): node for node in model.graph}
    layers = _rebuilt(model, network, nodes, path)
    blobs = ((spec.message, _current_blobs(layers[spec], nodes)) for spec in network.layers)
    write_outputs({path: encode_caffemodel(blobs, blank_stamp())}, model.job, force=force)


def _source_of(model: Model, path: Path) -> Prototxt:
    if model.source is None or model.source.format != FORMAT:
        raise UnsupportedError(
            f"{path}: only a model that came from Caffe can be written as Caffe", "Write an .onnx file."
        )
    return parse(model.source.text, f"the prototxt of {model.name}")


def _require_real_numbers(model: Model, path: Path, fold: bool) -> None:
    for name, lacks in model.missing.items():
        if lacks == "weights":
            raise UsageError(
                f"{path} is not written: layer {name} has no weights",
                f"Give {Keyword('weights')} or {Keyword('random_weights', True)}.",
            )
        if fold:
            raise UsageError(
                f"{path} is not written: layer {name} has no statistics to fold",
                f"Give {Keyword('images')} with training images to measure them on.",
            )


def _rebuilt(model: Model, network: CaffeNetwork, nodes: dict[str, ir.Node], path: Path) -> dict[Spec, Layer]:
    """Builds the source again, which shows where each blob lies, and that the Model is still that network."""
    advice = "Caffe files are written from a model as it was loaded or trained. Write an .onnx file instead."
    if [top.blob for top in network.inputs] != list(model.input_shapes):
        raise UnsupportedError(f"{path} is not written: {model.name} no longer has its prototxt's inputs", advice)
    for spec in network.layers:
        # Fine-tuning gives the last layer another number of classes.
        if spec.name in nodes and spec.type in (*CONVOLUTIONS, "InnerProduct"):
            shape = shape_of(nodes[spec.name].outputs[0])
            if spec.type == "InnerProduct":
                spec.message.inner_product_param.num_output = shape[-1]
            else:
                spec.message.convolution_param.num_output = shape[1]
    skeleton, layers = build(model.name, network, list(model.input_shapes.values()), Weights())
    expected, actual = (
        [(node.name, node.op_type) for node in graph if node.op_type != "Identity"]
        for graph in (skeleton.graph, model.graph)
    )
    if changed := set(expected) ^ set(actual):
        first = next(name for name, op_type in expected + actual if (name, op_type) in changed)
        raise UnsupportedError(
            f"{path} is not written: {model.name} differs from its prototxt at layer {first}", advice
        )
    return layers


def _current_blobs(layer: Layer, nodes: dict[str, ir.Node]) -> list[Array]:
    arrays = []
    for blob, value in layer.stored:
        ((reader, index),) = value.uses()
        arrays.append(_constant(nodes[name_of(reader)], index).reshape(blob.shape))
    if layer.spec.type == "BatchNorm":
        # A count of 0 says that the statistics were never measured.
        arrays.append(np.full(1, MISSING not in nodes[layer.spec.name].metadata_props, np.float32))
        scale, shift = (_constant(nodes[layer.spec.name], index) for index in (1, 2))
        learned = len(layer.partner.stored) if layer.partner else 0
        if (learned < 1 and (scale != 1).any()) or (learned < 2 and shift.any()):
            arrays[:2] = _statistics_with_affine(layer, nodes[layer.spec.name], keeps_scale=learned == 1)
    return arrays


def _statistics_with_affine(layer: Layer, node: ir.Node, *, keeps_scale: bool) -> list[Array]:
    """Moves a scale and shift that the node has gained, and that Caffe has no blob for, into its mean and variance."""
    scale, shift, mean, variance = (_constant(node, index).astype(np.float64) for index in range(1, 5))
    epsilon = attribute(node, "epsilon")
    layer.require(scale.all() if keeps_scale else (scale > 0).all(), "has gained a scale that it cannot store")
    mean = mean - shift * np.sqrt(variance + epsilon) / scale
    return [mean, variance if keeps_scale else (variance + epsilon) / scale**2 - epsilon]


def _settle(layer: Layer, blobs: list[Array], nodes: dict[str, ir.Node]) -> None:
    """Brings a layer's settings, and a BN's blobs, in line with the Model."""
    message, node = layer.message, nodes.get(layer.spec.name)
    message.ClearField("include")
    message.ClearField("exclude")
    if node is None:
        return
    if message.type == "BatchNorm" and message.batch_norm_param.HasField("use_global_stats"):
        message.batch_norm_param.use_global_stats = True
    elif message.type == "BN" and choice(message.bn_param, "bn_mode") == "LEARN" and MISSING not in node.metadata_props:
        scale, shift, mean, variance = (_constant(node, index).astype(np.float64) for index in range(1, 5))
        scale /= np.sqrt(variance + attribute(node, "epsilon"))
        blobs[:] = [array.reshape(1, -1, 1, 1) for array in (scale, shift - scale * mean)]
        message.bn_param.bn_mode = "INFERENCE"
        del message.top[1:]
    elif message.type == "Upsample" and len(message.bottom) == 2:
        height, width = shape_of(node.outputs[0])[2:]
        doubles = (height, width) == (2 * layer.shape[2], 2 * layer.shape[3])
        sizes = {"scale": 2} if doubles else {"upsample_h": height, "upsample_w": width}
        message.upsample_param.CopyFrom(new("upsample", **sizes))


def _unshare(blobs: dict[Spec, list[Array]]) -> None:
    """Caffe keeps one copy of the blobs that share a name, so those that training or folding set apart lose it."""
    sharing = defaultdict(list)
    for spec, arrays in blobs.items():
        for rates, array in zip(spec.message.param, arrays, strict=False):
            if rates.name:
                sharing[rates.name].append((rates, array))
    for copies in sharing.values():
        if not all(np.array_equal(array, copies[0][1]) for _, array in copies):
            for rates, _ in copies:
                rates.ClearField("name")


def _deploy_net(model: Model, name: str, layers: list[Message]) -> Message:
    # Every fork reads `input_dim`; the first SegNet fork has no Input layer.
    shapes = model.input_shapes
    net = new("Net", name=name or model.name, input=list(shapes), layer=layers)
    if all(len(shape) == 4 for shape in shapes.values()):
        net.input_dim.extend(size for shape in shapes.values() for size in shape)
    else:
        net.input_shape.extend(new("Shape", dim=shape) for shape in shapes.values())
    return net


def _constant(node: ir.Node, index: int) -> Array:
    array = constant_of(node.inputs[index])
    assert array is not None
    return array


def fold_layers(network: CaffeNetwork, blobs: dict[Spec, list[Array]]) -> None:
    """Updates `blobs` and the layers' messages. An absorbed layer leaves `blobs`; every BN must be in INFERENCE mode.

    A layer is absorbed only if nothing else reads the result before it.
    """
    for spec in network.layers:
        is_product = spec.type == "InnerProduct" and spec.message.inner_product_param.axis == 1
        if spec.type not in CONVOLUTIONS and not is_product:
            continue
        settings = spec.message.inner_product_param if is_product else spec.message.convolution_param
        last = spec
        while (reader := network.sole_reader(last)) and (affine := _affine(reader, blobs[reader])):
            scale, shift = affine
            weight, *bias = blobs[spec]
            blobs[spec] = [_scaled(spec, weight, scale), (bias[0] if bias else 0) * scale + shift]
            settings.bias_term = True
            spec.message.top[0] = reader.message.top[0]
            del blobs[reader]
            last = reader


def _affine(spec: Spec, blobs: list[Array]) -> tuple[Array, Array] | None:
    """(scale, shift) in double precision, if that is all the layer does to each channel."""
    arrays = [blob.astype(np.float64).ravel() for blob in blobs]
    if spec.type == "BatchNorm":
        mean, variance, count = arrays
        scale = 1 / np.sqrt(variance / count + spec.message.batch_norm_param.eps)
        return scale, -mean / count * scale
    if spec.type == "BN" or (spec.type == "Scale" and is_per_channel(spec)):
        return arrays[0], arrays[1] if len(arrays) > 1 else np.zeros_like(arrays[0])
    if spec.type == "Bias" and is_per_channel(spec):
        return np.ones_like(arrays[0]), arrays[0]
    return None


def _scaled(spec: Spec, weight: Array, scale: Array) -> Array:
    """The weights with each output channel's multiplied by its scale."""
    if spec.type == "Deconvolution":
        # Stored as [group, input in group, output in group, kernel].
        group = spec.message.convolution_param.group
        scaled = weight.reshape(group, len(weight) // group, weight.shape[1], -1) * scale.reshape(group, 1, -1, 1)
    elif spec.message.inner_product_param.transpose:
        scaled = weight * scale
    else:
        scaled = weight.reshape(len(weight), -1) * scale[:, None]
    return np.reshape(scaled, weight.shape)
