"""The layers that a cfg keeps from learning, as fields of a Recipe."""

from typing import Any

from netkiln.formats.darknet.cfg import Section
from netkiln.formats.darknet.layer import layer_name


def frozen(layers: list[Section]) -> dict[str, Any]:
    """`stopbackward=1` freezes the layers up to its own, and `stopbackward=N` holds them for N steps."""
    stops = {layer.index: layer.integer("stopbackward", 0) for layer in layers}
    last_frozen = max((index for index, stop in stops.items() if stop == 1), default=-1)
    last_held = max((index for index, stop in stops.items() if stop > 1), default=-1)
    return {
        "freeze": _nodes([layer for layer in layers if layer.index <= last_frozen or layer.flag("dont_update")]),
        "hold": _nodes(layers[: last_held + 1]),
        "hold_steps": stops.get(last_held, 0),
    }


def _nodes(layers: list[Section]) -> list[str]:
    """The names of the nodes that hold these layers' weights."""
    names = []
    for layer in layers:
        if layer.kind in ("convolutional", "connected", "batchnorm"):
            is_normalized = layer.kind != "batchnorm" and (layer.flag("batch_normalize") or layer.flag("cbn"))
            names += [layer_name(layer), *([f"{layer_name(layer)}_bn"] if is_normalized else [])]
    return names
