"""A cfg and its weights as a Model, which keeps the cfg so that it can be read again and its keys changed."""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from netkiln.errors import ModelError, NetkilnWarning
from netkiln.formats.darknet.card import card_of, check_masks, class_count
from netkiln.formats.darknet.cfg import Section, parse_cfg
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


def is_darknet(model: Model) -> bool:
    return model.source is not None and model.source.format == FORMAT


@contextmanager
def already_reported() -> Iterator[None]:
    """A cfg's faults were reported when it was first read."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", NetkilnWarning)
        yield


def sections_of(model: Model) -> list[Section]:
    """[net], then the layers."""
    assert model.source is not None and is_darknet(model)
    with already_reported():
        return parse_cfg(model.source.text, f"{model.name}.cfg")


def with_keys(model: Model, changes: Mapping[int, Mapping[str, object]]) -> Model:
    """The Model with keys of its cfg set, or for None removed, by layer number. The graph stays as it is."""
    assert model.source is not None
    lines = model.source.text.split("\n")
    for section in sections_of(model):
        for key, value in changes.get(section.index, {}).items():
            places = [entry.line - 1 for entry in section.entries if entry.key == key]
            for place in places:
                lines[place] = "" if value is None else f"{key}={value}"
            if not places and value is not None:
                lines[section.line - 1] += f"\n{key}={value}"
    return dataclasses.replace(model, source=Source(FORMAT, "\n".join(lines)))


def asks_for_cuda_graph(model: Model) -> bool | None:
    """The cfg's `use_cuda_graph`; None where it has none, or the Model is not Darknet's."""
    net = sections_of(model)[0] if is_darknet(model) else None
    return net.flag("use_cuda_graph") if net and "use_cuda_graph" in net else None
