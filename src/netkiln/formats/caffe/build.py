"""From a network's layers to a Model's graph."""

from collections.abc import Sequence

import onnx_ir as ir

from netkiln.errors import UnsupportedError
from netkiln.formats.caffe.layer import Layer, Shape, Weights
from netkiln.formats.caffe.layers import LAYERS
from netkiln.formats.caffe.network import CaffeNetwork, Spec, Top
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.model.graph import dtype_of, set_multipliers
from netkiln.ops.builder import GraphBuilder
from netkiln.ops.shapes import ShapeError


def build(
    name: str, network: CaffeNetwork, shapes: Sequence[Shape], weights: Weights
) -> tuple[Model, dict[Spec, Layer]]:
    """The Model, without Card or source, and what became of each layer. `shapes` are the inputs'."""
    builder = GraphBuilder(name)
    values = {top: builder.input(top.blob, shape) for top, shape in zip(network.inputs, shapes, strict=True)}
    layers: dict[Spec, Layer] = {}
    for spec in network.layers:
        if spec.type not in LAYERS:
            raise _refusal(spec)
    for spec in network.layers:
        if spec in layers:
            continue
        layer = layers[spec] = Layer(spec, _bottoms(spec, values), builder, weights)
        following = network.sole_reader(spec) if spec.type == "BatchNorm" else None
        if following and following.type == "Scale" and is_per_channel(following):
            layer.partner = layers[following] = Layer(following, [], builder, weights)
        try:
            results = LAYERS[spec.type](layer)
        except ShapeError as cause:
            raise spec.error(
                "does not fit its input", f"The {cause}", f"Check the layer's settings and {Keyword('size')}."
            ) from cause
        last = layer.partner.spec if layer.partner else spec
        values.update(zip(last.tops, [results] if isinstance(results, ir.Value) else results, strict=False))
    for layer in layers.values():
        _note_multipliers(layer)
    outputs = [_value(top, values) for top in network.outputs]
    _name_after_blobs(builder.graph, values, network.wanted)
    return builder.finish(outputs), layers


def is_per_channel(spec: Spec) -> bool:
    """Whether a Scale or Bias has one stored number for each channel."""
    settings = spec.message.scale_param if spec.type == "Scale" else spec.message.bias_param
    return len(spec.bottoms) == 1 and (settings.axis, settings.num_axes) == (1, 1)


def _note_multipliers(layer: Layer) -> None:
    """Keeps each blob's lr_mult and decay_mult on the node that reads it."""
    for (_, value), rates in zip(layer.stored, layer.message.param, strict=False):
        for node, index in value.uses():
            set_multipliers(node, index, float(f"{rates.lr_mult:.7g}"), float(f"{rates.decay_mult:.7g}"))


def _bottoms(spec: Spec, values: dict[Top, ir.Value]) -> list[ir.Value]:
    bottoms = [_value(top, values) for top in spec.bottoms]
    # Caffe's masks are floats that count within a channel; ONNX's count through the whole tensor.
    if any(dtype_of(value).kind != "f" for value in bottoms[: 1 if spec.type == "Upsample" else None]):
        raise spec.error("computes with a pooling's mask, which only Upsample can read", kind=UnsupportedError)
    return bottoms


def _value(top: Top, values: dict[Top, ir.Value]) -> ir.Value:
    if top not in values:
        raise top.layer.error(f"has the extra top {top.blob}, which is not supported", kind=UnsupportedError)
    return values[top]


def _name_after_blobs(graph: ir.Graph, values: dict[Top, ir.Value], kept: Sequence[str]) -> None:
    """Gives each blob's last value the blob's name, unless a layer has that name."""
    taken = {item.name for node in graph for item in (node, *node.inputs, *node.outputs) if item is not None}
    for blob, value in {top.blob: value for top, value in values.items()}.items():
        if blob and blob not in taken and value.producer() and value.name not in kept:
            value.name = blob


def _refusal(spec: Spec) -> Exception:
    advice = f"To run the network up to an earlier layer, name that layer with {Keyword('outputs')}."
    if spec.type in ("PriorBox", "DetectionOutput"):
        advice = f"For an SSD's raw heads, name them as in {Keyword('outputs', ['mbox_loc', 'mbox_conf_flatten'])}."
    return spec.error("is of a type that is not supported", advice, kind=UnsupportedError)
