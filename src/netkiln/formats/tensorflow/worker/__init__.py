"""The converting process. It alone imports TensorFlow, and it runs no operator that could touch a file."""

import json
from importlib import import_module
from pathlib import Path

from netkiln.errors import ModelError, NetkilnError
from netkiln.formats.tensorflow.exchange import FAILURE, REQUEST, RESULT, Request
from netkiln.keywords import spelled_by, unspelled

_READERS = {"tflite": "lite", "keras": "keras", "hdf5": "keras"}


def serve(folder: Path) -> None:
    """Answers the request in the folder with a result or a failure."""
    request = Request.from_json((folder / REQUEST).read_text())
    reader = import_module(f"{__name__}.{_READERS.get(request.kind, 'graph_files')}")
    try:
        with spelled_by(unspelled):
            reader.convert(request, folder).save(folder / RESULT)
    except Exception as error:  # A damaged file can make TensorFlow raise anything.
        if not isinstance(error, NetkilnError):
            reason = " ".join(f"{type(error).__name__}: {error}".split())
            error = ModelError(f"{request.path} cannot be converted", reason[:400])
        kind = next(base for base in type(error).__mro__ if base.__module__ == NetkilnError.__module__)
        (folder / FAILURE).write_text(json.dumps([kind.__name__, error.message, *error.details]))
