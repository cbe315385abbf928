"""A cfg and the files that belong to it as a Model, which keeps the cfg for the writer."""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from netkiln.errors import ModelError, NetkilnError, NetkilnWarning
from netkiln.formats import ReadOptions
from netkiln.formats.darknet.beside import find_labels, find_weights
from netkiln.formats.darknet.card import card_of, check_masks, class_count
from netkiln.formats.darknet.cfg import Section, parse_cfg, read_cfg
from netkiln.formats.darknet.dialects import DEFAULT, EPSILONS, choose_dialect, warn_of_tiny_variances
from netkiln.formats.darknet.heads import anchored_training
from netkiln.formats.darknet.keys import warn_of_ignored_keys
from netkiln.formats.darknet.network import DarknetNetwork, build_network
from netkiln.formats.darknet.weights import SEEN, fill, keys_for, other_class_count, read_weights
from netkiln.model import Model, Source
from netkiln.model.anchored import AnchoredTraining, Refusal
from netkiln.model.graph import MISSING
from netkiln.text import read_text

FORMAT = "darknet"


def read(path: Path, options: ReadOptions) -> Model:
    return _read(path, read_text(path, ModelError), options)


def read_with_other_classes(path: Path, options: ReadOptions) -> Model | None:
    """For training, where the cfg has been edited to other classes than the weights have. Otherwise None.

    The graph has the weights' classes, and training fits its heads to the data's. Its source is the cfg as it is.
    """
    assert options.weights is not None
    text = read_text(path, ModelError)
    with already_reported():
        network = network_of(path, options.size)
        if (classes := other_class_count(network, read_weights(options.weights))) is None:
            return None
        # The names beside an edited cfg are most likely those of its new classes, and deserve no warning.
        labels = find_labels(path, options.weights, classes)
        edited = _text_with(text, parse_cfg(text, str(path)), keys_for(network, classes))
    model = dataclasses.replace(_read(path, edited, options, labels), source=Source(FORMAT, text))
    return with_training(model) if network.heads else model


def network_of(cfg: Path, size: tuple[int, int] | None = None) -> DarknetNetwork:
    """Its layers, without weights."""
    return build_network(read_cfg(cfg), cfg.stem, size, EPSILONS[DEFAULT])


def _read(path: Path, text: str, options: ReadOptions, labels: tuple[str, ...] | None = None) -> Model:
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
        card = card.replace(labels=find_labels(path, weights_path, classes) if labels is None else labels)
    model = network.builder.finish(network.outputs, card, Source(FORMAT, text))
    return with_training(model) if network.heads else model


def with_training(model: Model) -> Model:
    """A detector with its cfg's settings for training. A fault in those stops only training."""
    try:
        with already_reported():
            training = anchored_training(sections_of(model))
    except NetkilnError as cause:
        training = AnchoredTraining(refusal=Refusal.of(cause))
    return training.attached_to(model)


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
    return dataclasses.replace(model, source=Source(FORMAT, _text_with(model.source.text, sections_of(model), changes)))


def _text_with(text: str, sections: list[Section], changes: Mapping[int, Mapping[str, object]]) -> str:
    lines = text.split("\n")
    for section in sections:
        for key, value in changes.get(section.index, {}).items():
            places = [entry.line - 1 for entry in section.entries if entry.key == key]
            for place in places:
                lines[place] = "" if value is None else f"{key}={value}"
            if not places and value is not None:
                lines[section.line - 1] += f"\n{key}={value}"
    return "\n".join(lines)


def asks_for_cuda_graph(model: Model) -> bool | None:
    """The cfg's `use_cuda_graph`; None where it has none, or the Model is not Darknet's."""
    net = sections_of(model)[0] if is_darknet(model) else None
    return net.flag("use_cuda_graph") if net and "use_cuda_graph" in net else None
