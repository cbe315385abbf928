"""Class names from a file, given or found beside a model."""

from pathlib import Path

from netkiln.data.datasets.names import read_fields
from netkiln.data.datasets.yolo import classes_in
from netkiln.data.paths import children
from netkiln.errors import ModelError, NetkilnError, warn
from netkiln.model import Model
from netkiln.model.names import read_labels
from netkiln.tasks import all_tasks, task_type
from netkiln.text import read_text, require_unicode

_SUFFIXES = (".names", ".labels")
_FILES = ("labels.txt", "classes.txt", "labelmap.txt", "synset_words.txt")


def read_labels_for(model: Model, path: Path, error: type[NetkilnError]) -> tuple[str, ...]:
    """The number of classes settles what a blank line means, so each number that the outputs allow is tried."""
    if path.suffix.lower() in (".yaml", ".yml") and "names" in (fields := read_fields(path)):
        classes = classes_in(path, fields)
        return classes.names if classes else ()
    text = require_unicode(read_text(path, error), path, error)
    if own := next(filter(None, (task.labels_in(model, text) for task in all_tasks())), None):
        return own
    for count in sorted(_counts(model), reverse=True):
        try:
            if len(labels := read_labels(path, error, count)) == count:
                return labels
        except NetkilnError:
            continue
    return read_labels(path, error)


def with_labels_beside(model: Model, path: Path) -> Model:
    """Gives a Model without labels those beside its file, if there is one for each of its classes.

    They are those of the list that is named like the model, or else of the only list.
    """
    if model.card.labels or model.card.undecodable or not _counts(model):
        return model
    try:
        files = (entry for entry in children(path.parent) if entry.is_file())
        found = [file for file in files if file.suffix.lower() in _SUFFIXES or file.name.lower() in _FILES]
        found = [file for file in found if file.stem == path.stem] or found
        labels = read_labels_for(model, found[0], ModelError) if len(found) == 1 else ()
    except NetkilnError as fault:
        # Nobody asked for that file, so a fault in it must not stop the load.
        warn(f"{fault}\n  It is passed over, so the classes have no names.")
        return model
    return model.with_card(model.card.replace(labels=labels)) if len(labels) in _counts(model) else model


def _counts(model: Model) -> set[int]:
    tasks = [task_type(model)] if model.card.decoding else all_tasks()
    return {count for task in tasks for count in task.possible_label_counts(model)}
