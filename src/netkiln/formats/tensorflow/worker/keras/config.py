"""Looks through a Keras model's configuration before Keras does, and brings that of Keras 2 up to date."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from netkiln.errors import UnsupportedError
from netkiln.model.graph import unique_name

_EXPORT = 'Where its code is installed, save it as a SavedModel: model.export("folder") or tf.saved_model.save.'

_MODELS = {"Functional", "Model", "Sequential"}
# Built-in, but each holds code, a pickle or the path of another file.
_NOT_DATA = {
    *("Lambda", "__lambda__", "TorchModuleWrapper", "TFSMLayer", "JaxLayer", "FlaxLayer"),
    *("StringLookup", "IntegerLookup", "TextVectorization"),
}
_ONLY_FOR_TRAINING = ("_initializer", "_regularizer", "_constraint")
_DROPPED_KEYS = {
    "DepthwiseConv2D": ("groups",),
    "SeparableConv2D": ("groups",),
    "Conv2DTranspose": ("groups",),
    "InputLayer": ("ragged",),
}
# An operator of Keras 2: the layer for two tensors, and the scale and offset for a tensor and a constant.
_OPERATORS: dict[str, tuple[str | None, Any]] = {
    "__operators__.add": ("Add", lambda y: (1.0, y)),
    "math.add": ("Add", lambda y: (1.0, y)),
    "math.subtract": ("Subtract", lambda y: (1.0, -y)),
    "math.multiply": ("Multiply", lambda y: (y, 0.0)),
    "math.truediv": (None, lambda y: (1 / y, 0.0)),
}


def refuse_code(config: Any, origin: str) -> None:
    """Lets through only Keras's own layers, and of those only the ones that are wholly described by data."""
    layers = [layer for record in _records(config) for layer in _layers(record)]
    for record in _records(config):
        kind, module = record.get("class_name"), str(record.get("module") or "keras")
        if not isinstance(kind, str):
            continue
        is_layer = record is config or any(record is layer for layer in layers)
        built_in = kind in _MODELS or hasattr(keras.layers, kind) or module.startswith("keras.src.ops.")
        # `builtins` marks a function that is looked up by name among Keras's own.
        foreign = module.partition(".")[0] != "keras" and (module, kind) != ("builtins", "function")
        if kind in _NOT_DATA or foreign or (is_layer and not built_in):
            settings = record.get("config")
            name = settings.get("name", kind) if isinstance(settings, dict) else settings
            raise UnsupportedError(f"{origin}: {name} ({kind}) needs Python code, which netkiln never runs", _EXPORT)


def modernize(config: Any) -> dict[str, str]:
    """Works in place, and returns the first names of the layers that were renamed, by their new ones."""
    layers = [layer for record in _records(config) for layer in _layers(record)]
    for layer in layers:
        if layer["class_name"] == "TFOpLambda":
            _replace_operator(layer)
        elif layer["class_name"] == "SpatialDropout2D":
            layer["class_name"] = "Dropout"
        elif layer["class_name"] in _MODELS:
            # Keras 3 does this itself for a Functional among the outputs.
            readers = config if layer["class_name"] == "Sequential" else [item.get("inbound_nodes") for item in layers]
            _count_calls_from_zero(readers, layer["config"]["name"])
        settings, dropped = layer["config"], _DROPPED_KEYS.get(layer["class_name"], ())
        for key in [key for key in settings if key in dropped or key.endswith(_ONLY_FOR_TRAINING)]:
            del settings[key]
        if isinstance(settings.get("axis"), list) and layer["class_name"] == "BatchNormalization":
            (settings["axis"],) = settings["axis"]
    for record in (config, *layers):
        # Keras 2 names modules that have moved since.
        if (
            str(record.get("module")).partition(".")[0] in ("keras", "tf_keras")
            and "keras.src.ops" not in record["module"]
        ):
            is_model = record["class_name"] in _MODELS
            record.update(module="keras.src.models" if is_model else "keras.layers", registered_name=None)
            record["class_name"] = "Functional" if record["class_name"] == "Model" else record["class_name"]
    # Keras 3 allows no slash in a name.
    taken = {layer["config"].get("name", "") for layer in layers}
    renamed = {}
    for name in sorted(name for name in taken if "/" in name):
        renamed[name] = unique_name(name.replace("/", "_"), taken)
        taken.add(renamed[name])
    _rename(config, renamed)
    return {new: old for old, new in renamed.items()}


def _replace_operator(layer: dict[str, Any]) -> None:
    if layer["config"].get("function") not in _OPERATORS or len(layer["inbound_nodes"]) != 1:
        return
    layer.pop("build_config", None)
    merge, affine = _OPERATORS[layer["config"]["function"]]
    *first, options = layer["inbound_nodes"][0]
    other, name = options.get("y"), layer["config"]["name"]
    if other is None or first[0] == "_CONSTANT_VALUE":
        return
    if not (isinstance(other, list) and isinstance(other[0], str)):
        scale, offset = (np.asarray(item).tolist() for item in affine(np.asarray(other, np.float64)))
        settings = {"name": name, "scale": scale, "offset": offset}
        layer.update(class_name="Rescaling", config=settings, inbound_nodes=[[[*first, {}]]])
    elif merge:
        layer.update(class_name=merge, config={"name": name}, inbound_nodes=[[[*first, {}], [*other, {}]]])


def _count_calls_from_zero(config: Any, name: str) -> None:
    """Keras 2 counts the making of a nested model as its call 0."""
    tensors = [item for item in _walk(config) if isinstance(item, list) and len(item) in (3, 4) and item[0] == name]
    if all(isinstance(tensor[1], int) and tensor[1] > 0 for tensor in tensors):
        for tensor in tensors:
            tensor[1] -= 1


def _layers(record: dict[str, Any]) -> list[dict[str, Any]]:
    if record.get("class_name") not in tuple(_MODELS):
        return []
    settings = record["config"]
    return list(settings if isinstance(settings, list) else settings.get("layers", ()))


def _records(config: Any) -> Iterator[dict[str, Any]]:
    return (item for item in _walk(config) if isinstance(item, dict))


def _walk(item: Any) -> Iterator[Any]:
    """Every dict and list, at any depth."""
    if isinstance(item, dict | list):
        yield item
        for child in item.values() if isinstance(item, dict) else item:
            yield from _walk(child)


def _rename(config: Any, names: dict[str, str]) -> None:
    for item in _walk(config):
        for key, child in item.items() if isinstance(item, dict) else enumerate(item):
            if isinstance(child, str):
                item[key] = names.get(child, child)
