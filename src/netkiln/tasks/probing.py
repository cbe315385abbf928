"""Runs a graph on made-up images, to learn what its outputs mean."""

from collections.abc import Iterable

import numpy as np

from netkiln.errors import UnsupportedError
from netkiln.model import Model
from netkiln.model.graph import Array, dtype_of, name_of, shape_of
from netkiln.ops.evaluate import open_session

# Quantized scores pass 0 and 1 by a few steps.
SCORE_SLACK = 0.02


def outputs_on(model: Model, images: Iterable[Array | float]) -> list[list[Array]] | None:
    """Each image fills every input, as it broadcasts. None where ONNX Runtime cannot run the graph."""
    try:
        session = open_session(model.to_proto())
    except UnsupportedError:
        return None
    inputs = model.graph.inputs
    feeds = ({name_of(value): np.full(shape_of(value), image, dtype_of(value)) for value in inputs} for image in images)
    return [[np.array(output, np.float64) for output in session.run(None, feed)] for feed in feeds]


def outputs_on_blank(model: Model, level: float = 0) -> list[Array] | None:
    found = outputs_on(model, [level])
    return found[0] if found else None


def are_probabilities(values: Array) -> bool:
    return bool(np.abs(values - 0.5).max(initial=0) <= 0.5 + SCORE_SLACK)
