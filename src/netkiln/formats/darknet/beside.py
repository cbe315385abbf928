"""Finds the weights and the class names that lie beside a cfg."""

import re
from contextlib import suppress
from pathlib import Path

from netkiln.data.paths import locate
from netkiln.errors import ModelError, NetkilnError, warn
from netkiln.formats.darknet.cfg import read_data
from netkiln.keywords import Keyword
from netkiln.model.names import read_labels
from netkiln.text import counted, read_text, some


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
