"""The layers that the user keeps in float."""

import difflib
from collections.abc import Sequence

from netkiln.errors import UsageError
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.model.graph import layer_names


def require_layers(model: Model, names: Sequence[str]) -> None:
    known = [name for node in model.graph for name in layer_names(node)]
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known)
            advice = f"Did you mean {' or '.join(close)}?" if close else "`netkiln inspect` lists its layers."
            raise UsageError(f"{Keyword('keep_float', [name])}: {model.name} has no such layer", advice)
