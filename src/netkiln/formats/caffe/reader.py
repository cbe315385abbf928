"""Reading a prototxt and its caffemodel."""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
from google.protobuf import text_format

from netkiln.data.paths import locate
from netkiln.errors import ModelError, UnsupportedError, UsageError, warn
from netkiln.formats import ReadOptions
from netkiln.formats.caffe.caffemodel import SavedLayer, read_caffemodel, weights_beside
from netkiln.formats.caffe.inputs import read_input, with_bias_after
from netkiln.formats.caffe.layer import Layer, Shape, Weights
from netkiln.formats.caffe.layers import LAYERS, WITH_BLOBS
from netkiln.formats.caffe.layers.detection import decoding_of
from netkiln.formats.caffe.network import CaffeNetwork, Spec, Top, inference_network, is_active
from netkiln.formats.caffe.prototxt import Prototxt, SolverFile, parse
from netkiln.formats.caffe.schema import as_written
from netkiln.formats.caffe.snapshot_check import check_for_snapshot
from netkiln.formats.labels import with_labels_beside
from netkiln.keywords import Keyword
from netkiln.model import Card, Model, Source
from netkiln.model.graph import Array, dtype_of, set_multipliers
from netkiln.ops.builder import GraphBuilder
from netkiln.ops.shapes import ShapeError
from netkiln.passes.cut import cut
from netkiln.passes.editor import remove_dead
from netkiln.text import read_text

FORMAT = "caffe"
# A deploy file has no field for preprocessing or labels, so the writer leaves the Card in a comment.
CARD_COMMENT = "# netkiln.card: "


@dataclass(frozen=True)
class NetworkFile:
    path: Path
    text: str
    prototxt: Prototxt

    def batch(self, phase: str) -> int:
        """That of the first data layer or input."""
        net = self.prototxt.net
        layers = [layer for layer in net.layer if not layer.bottom and is_active(layer, net.state, phase)]
        shapes = [*net.input_shape, *(shape for layer in layers for shape in layer.input_param.shape)]
        sizes = [getattr(settings, "batch_size", 0) for layer in layers for _, settings in layer.ListFields()]
        firsts = [*sizes, *net.input_dim[:1], *(shape.dim[0] for shape in shapes if shape.dim)]
        return int(next(filter(None, firsts), 1))


def read(path: Path, options: ReadOptions) -> Model:
    """Reads a network from its prototxt, or from a solver that names it."""
    file = network_file(path)
    model, layers = read_network(file, options, options.weights or weights_beside(file.path))
    check_for_snapshot(model, layers.values())
    ends_at_boxes = any(
        spec.type == "DetectionOutput" and options.outputs in [(spec.name,), *((top.blob,) for top in spec.tops)]
        for spec in layers
    )
    # A DetectionOutput ends the network already, with two tensors in place of its one.
    return cut(model, options.inputs, () if ends_at_boxes else options.outputs)


def read_network(
    file: NetworkFile, options: ReadOptions, source: Path | None, misfits: list[str] | None = None
) -> tuple[Model, dict[Spec, Layer]]:
    """The Model with the weights of `source`, and what became of each layer. `misfits` is as in `Weights`."""
    path, text, prototxt = file.path, file.text, file.prototxt
    if options.dialect:
        raise UsageError(
            f"{Keyword('dialect', options.dialect)} does not apply to {path}", "Every Caffe fork is read alike."
        )
    network = inference_network(prototxt, options.outputs)
    _refuse_unknown_settings(prototxt, network)
    for place in prototxt.unknown_fields():
        warn(f"{place} is ignored")
    saved = _saved_layers(source, prototxt, chosen=options.weights is not None) if source else []
    if source and misfits is None:
        _refuse_dropped_norms(saved, source, prototxt, network)
    blobs = _blobs_by_layer(saved, network)
    inputs = [
        read_input(top, network, path, None if index else options.size, blobs)
        for index, top in enumerate(network.inputs)
    ]
    if options.size and len(inputs[0].shape) != 4:
        raise UsageError(f"{path} has no image input, so {Keyword('size')} does not apply")
    shapes = [item.shape for item in inputs]
    for top, item in zip(network.inputs, inputs, strict=True):
        if item.bias is not None:
            name = f"{top.blob}_mean_image"
            prototxt, blobs[name] = with_bias_after(prototxt, top, name), [item.bias]
    if prototxt is not file.prototxt:
        network, text = inference_network(prototxt, options.outputs), text_format.MessageToString(prototxt.net)
    snapshots = {layer.name: layer.is_snapshot for layer in saved}
    weights = Weights(blobs, source, np.random.default_rng(options.seed), misfits, snapshots)
    model, layers = build(path.stem, network, shapes, weights)

    stored = re.search(rf"^{re.escape(CARD_COMMENT)}(.*)", file.text, re.MULTILINE)
    card = Card.from_json(stored[1], str(path)) if stored else Card(preprocessing=inputs[0].preprocessing)
    if options.outputs and not any(len(card.labels) in shape[1:] for shape in model.output_shapes.values()):
        # Inner layers are not classes.
        card = Card(preprocessing=card.preprocessing)
    if model.card.decoding and not card.decoding:
        card = card.replace(decoding=model.card.decoding)
    return with_labels_beside(Model(model.graph, card, Source(FORMAT, text)), path), layers


def network_file(path: Path, *, follow_solver: bool = True) -> NetworkFile:
    text = read_text(path, ModelError)
    try:
        return NetworkFile(path, text, parse(text, str(path)))
    except SolverFile as solver:
        net = locate(solver.net, path) if follow_solver else None
        if net is None:
            raise
    return network_file(net, follow_solver=False)


def _refuse_unknown_settings(prototxt: Prototxt, network: CaffeNetwork) -> None:
    """Each Caffe refuses what it does not know, so such a field meant something to the fork that the file is for."""
    computing = {spec.message.name: spec for spec in network.layers if spec.type in LAYERS}
    feeding = {top.layer.message.name: top.layer for top in network.inputs}
    for layer, name in prototxt.unknown_settings():
        spec = computing.get(layer.name) or (feeding.get(layer.name) if name.startswith("transform_param") else None)
        if spec and spec.message == layer:
            advice = "If it does not change what the layer computes, delete it."
            raise spec.error(f"has the unknown field {name}", advice, kind=UnsupportedError)


def _saved_layers(path: Path, prototxt: Prototxt, *, chosen: bool) -> list[SavedLayer]:
    saved = read_caffemodel(path)
    names = {layer.name for layer in prototxt.net.layer}
    if not any(layer.name in names for layer in saved):
        problem = f"{path} has weights for no layer of {prototxt.origin}"
        if chosen:
            raise ModelError(problem, f"Weights load by layer name, and its first layer is {saved[0].name}.")
        warn(f"{problem}, and is passed over")
        return []
    return saved


def _refuse_dropped_norms(saved: list[SavedLayer], path: Path, prototxt: Prototxt, network: CaffeNetwork) -> None:
    """Catches the weights from before folding under the prototxt from after it."""
    names, used = {layer.name for layer in prototxt.net.layer}, {spec.message.name for spec in network.layers}
    for before, layer in itertools.pairwise(saved):
        # SegNet's absorber leaves the layers that it folded in the weights, as zeros.
        if (
            layer.type in ("BatchNorm", "BN")
            and layer.blobs[0].any()
            and before.name in used
            and layer.name not in names
        ):
            raise ModelError(
                f"{path} has the batch norm {layer.name} after {before.name}, and {prototxt.origin} lacks it",
                "A folded prototxt needs the folded weights. These need the prototxt that they were trained with.",
            )


def _blobs_by_layer(saved: list[SavedLayer], network: CaffeNetwork) -> dict[str, list[Array]]:
    """Matches saved layers to the network's by name; layers that share a name pair up in order."""
    queues = defaultdict(list)
    for layer in saved:
        queues[layer.name].append(layer.blobs)
    return {
        spec.name: queues[spec.message.name].pop(0)
        for spec in network.layers
        if spec.type in WITH_BLOBS and queues[spec.message.name]
    }


def build(
    name: str, network: CaffeNetwork, shapes: Sequence[Shape], weights: Weights
) -> tuple[Model, dict[Spec, Layer]]:
    """The Model, without source or preprocessing, and what became of each layer. `shapes` are the inputs'."""
    builder = GraphBuilder(name)
    values = {top: builder.input(top.blob, shape) for top, shape in zip(network.inputs, shapes, strict=True)}
    layers: dict[Spec, Layer] = {}
    for spec in network.layers:
        if spec.type not in LAYERS:
            advice = f"To run the network up to an earlier layer, name that layer with {Keyword('outputs')}."
            raise spec.error("is of a type that is not supported", advice, kind=UnsupportedError)
        if spec.type == "DetectionOutput" and network.outputs != tuple(spec.tops):
            advice = f"End the network there, with {Keyword('outputs', [spec.name])}."
            raise spec.error("must give the network's only result", advice, kind=UnsupportedError)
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
    if network.layers and network.layers[-1].type == "DetectionOutput":
        _name_after_blobs(builder.graph, {top: values[top] for top in values if top not in network.outputs}, ())
        assert not isinstance(results, ir.Value)
        model = builder.finish(results, Card(decoding=decoding_of(layers[network.layers[-1]])))
        remove_dead(model.graph)
        return model, layers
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
            set_multipliers(node, index, as_written(rates.lr_mult), as_written(rates.decay_mult))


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
