"""Class names from a file that lies beside a model."""

from contextlib import suppress
from pathlib import Path

from netkiln.data.paths import children
from netkiln.errors import ModelError, NetkilnError
from netkiln.model import Model
from netkiln.tasks.conventions import task_of
from netkiln.tasks.recognize import recognize_decoding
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
        labels = () if model.card.labels else labels_beside(path)
        if labels and len(labels) in _class_counts(model):
            return model.with_card(model.card.replace(labels=labels))
    return model


def _class_counts(model: Model) -> set[int]:
    task, shape = task_of(model), next(iter(model.output_shapes.values()))
    if task == "detect":
        decoding = model.card.decoding or recognize_decoding(model)
        return {decoding.classes} if decoding else set()
    if task == "classify":
        return {max(shape, default=1)}
    if task == "segment" and len(shape) == 4 and model.size:
        return {shape[3] if shape[1:3] == model.size[::-1] else shape[1]}
    return set()
