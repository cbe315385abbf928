"""Keras files: the .keras archive, HDF5, and JSON with HDF5 weights."""

import io
import json
import re
import shutil
import zipfile
from pathlib import Path
from typing import Any

import h5py
import keras
import tensorflow as tf

from netkiln.errors import ModelError, UnsupportedError
from netkiln.formats.tensorflow.exchange import Conversion, Request
from netkiln.formats.tensorflow.worker.graphs import Signature, convert_graph
from netkiln.formats.tensorflow.worker.keras.config import modernize, refuse_code
from netkiln.formats.tensorflow.worker.nodes import flatten, make_node, port_of
from netkiln.formats.tensorflow.worker.to_onnx import spatial_axes
from netkiln.keywords import Keyword

_ARCHIVED_WEIGHTS = "model.weights.h5"


def convert(request: Request, folder: Path) -> Conversion:
    load = _load_archive if request.kind == "keras" else _load_hdf5
    model, names = load(request, folder)
    for layer in model._flatten_layers():
        layer.dtype_policy = "float32"
        if not isinstance(layer, keras.Model):
            layer.call = _named_call(layer, names.get(layer.name, layer.name))

    def infer(*inputs: Any) -> Any:
        return model(
            keras.tree.pack_sequence_as(model._inputs_struct, inputs) if inputs[1:] else inputs[0], training=False
        )

    specs = [_spec(tensor, resized=request.size is not None) for tensor in model.inputs]
    graph = tf.function(infer, autograph=False).get_concrete_function(*specs).graph
    nodes = flatten(graph.as_graph_def())
    values = {}
    for outer, inner in graph.captures:
        nodes[inner.op.name] = make_node(inner.op.name, "VarHandleOp")
        values[inner.op.name] = outer

    def read_variable(node: Any) -> Any:
        found = [variable for variable in graph.variables if variable.handle is values[node.name]]
        return (found[0] if found else values[node.name]).numpy()

    def ends(symbols: list[Any], tensors: list[Any]) -> dict[str, Any]:
        layers = [symbol._keras_history.operation.name for symbol in symbols]
        keys = [names.get(name, name) + f":{i}" * (layers.count(name) > 1) for i, name in enumerate(layers)]
        return {key: port_of(tensor.name) for key, tensor in zip(keys, tensors, strict=False)}

    signature = Signature(ends(model.inputs, graph.inputs), ends(model.outputs, graph.outputs))
    for layer in model._flatten_layers():
        # A layer's own name stands for the last of its nodes.
        name = names.get(layer.name, layer.name)
        if f"{name}/result" in nodes and name not in nodes:
            nodes[name] = make_node(name, "Identity", [f"{name}/result"])
    return convert_graph(nodes, read_variable, signature, request)


def _spec(tensor: Any, *, resized: bool) -> Any:
    shape = [1, *tensor.shape[1:]]
    free = spatial_axes(shape) if resized else ()
    dtype = tf.as_dtype(tensor.dtype)
    shape = [None if axis in free else extent for axis, extent in enumerate(shape)]
    return tf.TensorSpec(shape, tf.float32 if dtype.is_floating else dtype)


def _named_call(layer: Any, name: str) -> Any:
    """Keras numbers its scopes anew in each trace, and spells batch norm out as arithmetic. This does neither."""
    call = layer.call
    scope = re.sub(r"[^A-Za-z0-9_./-]", "_", name).lstrip("_/-") or "layer"

    def named(inputs: Any, *arguments: Any, **options: Any) -> Any:
        if "training" in options:
            options["training"] = False
        with tf.compat.v1.get_default_graph().name_scope(f"{scope}/"):
            result = _fused_norm(layer, inputs) if _is_fusable(layer, inputs) else call(inputs, *arguments, **options)
            return tf.identity(result, "result") if tf.is_tensor(result) else result

    return named


def _is_fusable(layer: Any, inputs: Any) -> bool:
    return type(layer) is keras.layers.BatchNormalization and inputs.shape.rank == 4 and layer.axis in (-1, 3)


def _fused_norm(layer: Any, inputs: Any) -> Any:
    mean, variance = map(tf.convert_to_tensor, (layer.moving_mean, layer.moving_variance))
    scale = tf.convert_to_tensor(layer.gamma) if layer.scale else tf.ones_like(mean)
    offset = tf.convert_to_tensor(layer.beta) if layer.center else tf.zeros_like(mean)
    return tf.raw_ops.FusedBatchNormV3(
        x=inputs, scale=scale, offset=offset, mean=mean, variance=variance, epsilon=layer.epsilon, is_training=False
    )[0]


def _load_archive(request: Request, folder: Path) -> tuple[Any, dict[str, str]]:
    # Keras gets a copy that holds only what has been looked at, under the suffix that it insists on.
    copy = folder / "model.keras"
    with zipfile.ZipFile(request.path) as archive, zipfile.ZipFile(copy, "w") as vetted:
        config = json.loads(archive.read("config.json"))
        config.pop("compile_config", None)
        is_old = json.loads(archive.read("metadata.json")).get("keras_version", "3").startswith("2.")
        names = modernize(config) if is_old else {}
        refuse_code(config, request.path)
        if _ARCHIVED_WEIGHTS not in archive.namelist():
            raise UnsupportedError(f"{request.path} has no {_ARCHIVED_WEIGHTS}", "Other forms can hold pickles.")
        weights = archive.read(_ARCHIVED_WEIGHTS)
        with h5py.File(io.BytesIO(weights)) as file:
            _refuse_links(file, request.path)
        vetted.writestr("config.json", json.dumps(config))
        vetted.writestr(_ARCHIVED_WEIGHTS, weights)
    return keras.saving.load_model(copy, compile=False, safe_mode=True), names


def _load_hdf5(request: Request, folder: Path) -> tuple[Any, dict[str, str]]:
    """The model, and the names of the layers that Keras 3 needed others for."""
    source, copy = request.weights or request.path, folder / "model.h5"
    shutil.copyfile(source, copy)
    with h5py.File(copy, "r+") as file:
        _refuse_links(file, source)
        text = Path(request.path).read_bytes() if request.weights else file.attrs.get("model_config")
        if text is None:
            raise ModelError(
                f"{source} holds weights but no network",
                f"Save the whole model with model.save, or load its JSON with {Keyword('weights', str(source))}",
            )
        config = json.loads(text)
        config.pop("compile_config", None)
        names = modernize(config)
        refuse_code(config, request.path)
        file.attrs["model_config"] = json.dumps(config)
        if "layer_names" in file.attrs or "layer_names0" in file.attrs:
            _gather_weights(file)
        is_keras_3_weights = "model_weights" not in file
    if is_keras_3_weights:
        model = keras.saving.deserialize_keras_object(config, safe_mode=True)
        model.load_weights(copy.rename(folder / "model.weights.h5"))
        return model, names
    return keras.saving.load_model(copy, compile=False, safe_mode=True), names


def _gather_weights(file: Any) -> None:
    """Lays a file of weights alone out as a whole model's."""
    layers = list(file)
    group = file.create_group("model_weights")
    group.attrs.update(file.attrs)
    for name in layers:
        file.move(name, f"model_weights/{name}")


def _refuse_links(file: Any, origin: str) -> None:
    def reaches_out(name: str, link: Any) -> str | None:
        if not isinstance(link, h5py.HardLink):
            return name
        item = file[name]
        return name if isinstance(item, h5py.Dataset) and (item.external or item.is_virtual) else None

    if name := file.visititems_links(reaches_out):
        raise ModelError(f"{origin}: {name} refers to data elsewhere, which netkiln does not follow")
