"""Reading a prototxt and its caffemodel."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from netkiln.data.paths import locate
from netkiln.errors import ModelError, UsageError, warn
from netkiln.formats.caffe.build import build
from netkiln.formats.caffe.caffemodel import read_caffemodel
from netkiln.formats.caffe.companions import weights_beside
from netkiln.formats.caffe.inputs import read_input
from netkiln.formats.caffe.layer import Layer, Weights
from netkiln.formats.caffe.layers import WITH_BLOBS
from netkiln.formats.caffe.network import Network, Spec, inference_network
from netkiln.formats.caffe.prototxt import Prototxt, SolverFile, parse
from netkiln.formats.caffe.snapshot_check import warn_of_training_snapshot
from netkiln.formats.labels import labels_beside
from netkiln.formats.options import ReadOptions
from netkiln.model import Card, Model, Source
from netkiln.model.graph import Array
from netkiln.text import read_text

FORMAT = "caffe"
# A deploy file has no field for preprocessing or labels, so the writer leaves the Card in a comment.
CARD_COMMENT = "# netkiln.card: "


@dataclass(frozen=True)
class NetworkFile:
    path: Path
    text: str
    prototxt: Prototxt


def read(path: Path, options: ReadOptions) -> Model:
    """Reads a network from its prototxt, or from a solver that names it."""
    file = network_file(path)
    model, layers = read_network(file, options, options.weights or weights_beside(file.path))
    warn_of_training_snapshot(model, layers.values())
    return model


def read_network(
    file: NetworkFile, options: ReadOptions, source: Path | None, misfits: list[str] | None = None
) -> tuple[Model, dict[Spec, Layer]]:
    """The Model with the weights of `source`, and what became of each layer. `misfits` is as in `Weights`."""
    path, text, prototxt = file.path, file.text, file.prototxt
    if options.dialect:
        raise UsageError(f"--dialect {options.dialect} does not apply to {path}", "Every Caffe fork is read alike.")
    for place in prototxt.unknown_fields():
        warn(f"{place} is ignored")
    network = inference_network(prototxt, options.outputs)
    blobs = _blobs_by_layer(source, prototxt, network, chosen=options.weights is not None) if source else {}
    inputs = [
        read_input(top, network, path, None if index else options.size, blobs)
        for index, top in enumerate(network.inputs)
    ]
    if options.size and len(inputs[0].shape) != 4:
        raise UsageError(f"{path} has no image input, so --size does not apply")
    shapes = [item.shape for item in inputs]
    weights = Weights(blobs, source, np.random.default_rng(options.seed), misfits)
    model, layers = build(path.stem, network, shapes, weights)

    stored = re.search(rf"^{re.escape(CARD_COMMENT)}(.*)", text, re.MULTILINE)
    card = Card.from_json(stored[1], str(path)) if stored else Card(preprocessing=inputs[0].preprocessing)
    card = card.replace(labels=card.labels or labels_beside(path))
    if options.outputs and not any(len(card.labels) in shape[1:] for shape in model.output_shapes.values()):
        # Inner layers are not classes.
        card = Card(preprocessing=card.preprocessing)
    return Model(model.graph, card, Source(FORMAT, text)), layers


def network_file(path: Path, *, follow_solver: bool = True) -> NetworkFile:
    text = read_text(path, ModelError)
    try:
        return NetworkFile(path, text, parse(text, str(path)))
    except SolverFile as solver:
        net = locate(solver.net, path) if follow_solver else None
        if net is None:
            raise
    return network_file(net, follow_solver=False)


def _blobs_by_layer(path: Path, prototxt: Prototxt, network: Network, *, chosen: bool) -> dict[str, list[Array]]:
    """Matches saved layers to the network's by name; layers that share a name pair up in order."""
    saved = read_caffemodel(path)
    names = {layer.name for layer in prototxt.net.layer}
    if not any(layer.name in names for layer in saved):
        problem = f"{path} has weights for no layer of {prototxt.origin}"
        if chosen:
            raise ModelError(problem, f"Weights load by layer name, and its first layer is {saved[0].name}.")
        warn(f"{problem}, and is passed over")
        return {}
    # SegNet's absorber leaves the layers that it folded in the weights, as zeros.
    norms = [layer.name for layer in saved if layer.type in ("BatchNorm", "BN") and layer.blobs[0].any()]
    unused = [name for name in norms if name not in names]
    if unused:
        warn(
            f"{path} has {len(unused)} batch-norm layer(s) that {prototxt.origin} lacks, such as {unused[0]}. "
            "If the prototxt is a folded one, it needs the folded weights."
        )
    queues = defaultdict(list)
    for layer in saved:
        queues[layer.name].append(layer.blobs)
    return {
        spec.name: queues[spec.message.name].pop(0)
        for spec in network.layers
        if spec.type in WITH_BLOBS and queues[spec.message.name]
    }
