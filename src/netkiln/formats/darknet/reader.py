"""A cfg and the files that belong to it as a Model, which keeps the cfg for the writer."""

import dataclasses
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from netkiln.data.paths import locate
from netkiln.errors import ModelError, NetkilnError, NetkilnWarning, warn
from netkiln.formats import ReadOptions
from netkiln.formats.darknet.card import card_of, check_masks, class_count
from netkiln.formats.darknet.cfg import Section, parse_cfg, read_cfg, read_data
from netkiln.formats.darknet.dialects import DEFAULT, EPSILONS, choose_dialect, warn_of_tiny_variances
from netkiln.formats.darknet.heads import anchored_training
from netkiln.formats.darknet.keys import warn_of_ignored_keys
from netkiln.formats.darknet.network import DarknetNetwork, build_network
from netkiln.formats.darknet.weights import SEEN, fill, keys_for, other_class_count, read_weights
from netkiln.keywords import Keyword
from netkiln.model import Model, Source
from netkiln.model.anchored import AnchoredTraining, Refusal
from netkiln.model.graph import MISSING
from netkiln.model.names import read_labels
from netkiln.text import counted, read_text, some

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


def find_weights(cfg: Path) -> Path | None:
    """The file of the cfg's name, else the one snapshot named after it, else the only one beside the only cfg."""
    beside = _files(cfg.parent, ".weights")
    snapshot = re.compile(re.escape(cfg.stem) + r"_(best|final|last|ema|\d+)", re.IGNORECASE)
    candidates = (
        [path for path in beside if path.stem.lower() == cfg.stem.lower()]
        or [path for path in beside if snapshot.fullmatch(path.stem)]
        or (beside if len(_files(cfg.parent, ".cfg")) <= 1 else [])
    )
    if len(candidates) > 1:
        names = some([path.name for path in candidates])
        warn(f"{cfg} has several weights beside it ({names}); choose one with {Keyword('weights')}")
    return candidates[0] if len(candidates) == 1 else None


def find_labels(cfg: Path, weights: Path | None, classes: int) -> tuple[str, ...]:
    """The names of a .names or .data file beside the model: one named like it, else any with the right count."""
    models = [cfg, weights] if weights else [cfg]
    folders = dict.fromkeys(path.parent for path in models)
    beside = [path for folder in folders for path in _files(folder, ".names", ".data")]
    lists = {path: names for path in beside if (names := _names_from(path, classes))}
    stems = {path.stem.lower() for path in models}
    own = {path: names for path, names in lists.items() if path.stem.lower() in stems}
    fitting = {path: names for path, names in (own or lists).items() if len(names) == classes}
    if len(set(fitting.values())) == 1:
        return next(iter(fitting.values()))
    if fitting:
        warn(
            f"{cfg} has several lists of {classes} names beside it ({some([path.name for path in fitting])}); "
            f"choose with {Keyword('labels')}"
        )
    elif len(own or lists) == 1 or own:
        path, names = next(iter((own or lists).items()))
        given, needed = counted(len(names), "name"), counted(classes, "class", "classes")
        warn(f"{path} gives {given} and {cfg} has {needed}, so its names are not used")
    return ()


def _names_from(path: Path, classes: int) -> tuple[str, ...]:
    found = path if path.suffix.lower() == ".names" else _list_named_in(path)
    try:
        return read_labels(found, ModelError, classes) if found else ()
    except NetkilnError as cause:
        warn(f"{cause}\n  Its names are not used.")
        return ()


def _list_named_in(path: Path) -> Path | None:
    # .data is also the suffix of unrelated files, which must not stop a load.
    with suppress(NetkilnError):
        if path.stat().st_size < 2**16 and re.search(r"^[ \t]*(names|labels)[ \t]*=", read_text(path), re.MULTILINE):
            data = read_data(path, ModelError)
            return locate(data.text("names" if "names" in data else "labels"), path)
    return None


def _files(folder: Path, *suffixes: str) -> list[Path]:
    # A leading dot marks macOS's ._ companions and half-written files.
    matching = (path for path in folder.glob("[!.]*") if path.suffix.lower() in suffixes)
    return sorted(path for path in matching if path.is_file())
