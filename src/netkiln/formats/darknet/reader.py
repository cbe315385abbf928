"""A cfg and its weights as a Model."""

from pathlib import Path

from netkiln.errors import ModelError
from netkiln.formats.darknet.card import card_of, check_masks, class_count
from netkiln.formats.darknet.cfg import parse_cfg
from netkiln.formats.darknet.companions import find_labels, find_weights
from netkiln.formats.darknet.dialects import EPSILONS, choose_dialect, warn_of_tiny_variances
from netkiln.formats.darknet.keys import warn_of_ignored_keys
from netkiln.formats.darknet.network import build_network
from netkiln.formats.darknet.weights import SEEN, fill, read_weights
from netkiln.formats.options import ReadOptions
from netkiln.model import Model, Source
from netkiln.model.graph import MISSING
from netkiln.text import read_text

FORMAT = "darknet"


def read(path: Path, options: ReadOptions) -> Model:
    text = read_text(path, ModelError)
    sections = parse_cfg(text, str(path))
    dialect = choose_dialect(options.dialect, str(path))
    network = build_network(sections, path.stem, options.size, EPSILONS[dialect])
    card = card_of(network, path)

    weights_path = options.weights or find_weights(path)
    weights = read_weights(weights_path) if weights_path else None
    try:
        fill(network, weights, dialect, options.seed)
    finally:
        # A misspelt key is a likely reason for weights that do not fit.
        warn_of_ignored_keys(sections)
    if weights:
        network.builder.graph.metadata_props[SEEN] = str(weights.seen)
        if options.dialect is None:
            warn_of_tiny_variances(network, str(weights_path))
    if not check_masks(network, is_trained=not any(MISSING in node.metadata_props for node in network.builder.graph)):
        card = card.replace(decoding=None)
    if classes := class_count(network):
        card = card.replace(labels=find_labels(path, weights_path, classes))
    return network.builder.finish(network.outputs, card, Source(FORMAT, text))
