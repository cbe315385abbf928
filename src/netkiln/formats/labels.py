"""Class names from a file that lies beside a model."""

from contextlib import suppress
from pathlib import Path

from netkiln.data.paths import children
from netkiln.errors import ModelError, NetkilnError
from netkiln.formats.evidence.boxes import class_counts
from netkiln.model import Model
from netkiln.tasks.layouts import label_counts
from netkiln.text import read_names

_SUFFIXES = (".names", ".labels")
_FILES = ("labels.txt", "classes.txt", "synset_words.txt")


def labels_beside(path: Path) -> tuple[str, ...]:
    """Those of the list that is named like the model, or else of the only list."""
    files = (entry for entry in children(path.parent) if entry.is_file())
    found = [file for file in files if file.suffix.lower() in _SUFFIXES or file.name.lower() in _FILES]
    found = [file for file in found if file.stem == path.stem] or found
    return read_names(found[0], ModelError) if len(found) == 1 else ()


def with_labels_beside(model: Model, path: Path) -> Model:
    """Gives a Model without labels those beside its file, if there is one for each of its classes."""
    # Nobody asked for that file, so a fault in it must not stop the load.
    with suppress(NetkilnError):
        labels = () if model.card.labels or model.card.undecodable else labels_beside(path)
        if labels and len(labels) in label_counts(model) | (set() if model.card.decoding else class_counts(model)):
            return model.with_card(model.card.replace(labels=labels))
    return model
