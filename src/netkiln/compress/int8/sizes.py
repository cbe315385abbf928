"""Whether one calibration can serve a network at another size."""

from collections.abc import Mapping
from typing import NoReturn

import numpy as np
import onnx_ir as ir

from netkiln.compress.int8.ranges import Encoding
from netkiln.compress.int8.units import has_weights
from netkiln.errors import UnsupportedError
from netkiln.model import Model
from netkiln.model.graph import computed_inputs, name_of, shape_of
from netkiln.passes.editor import values_of
from netkiln.passes.size import size_text


def require_same_layers(first: Model, other: Model) -> None:
    """Attributes and constants that are no weights, such as padding and a grid of anchors, may differ."""

    def layers(model: Model) -> dict[str, object]:
        return {
            name_of(node): (
                node.op_type,
                [value.name for value in (*computed_inputs(node), *node.outputs)],
                has_weights(node) and shape_of(node.inputs[1]),
            )
            for node in model.graph
        }

    ours, theirs = layers(first), layers(other)
    for name in (*(name for name in theirs if name not in ours), *(name for name in ours if name not in theirs), *ours):
        if ours.get(name) != theirs.get(name):
            _refuse(first, other, f"they differ at layer {name}")


def require_same_channels(first: Model, other: Model, encodings: Mapping[ir.Value, Encoding]) -> None:
    shapes = {value.name: shape_of(value) for value in values_of(other.graph)}
    for value, encoding in encodings.items():
        scale = np.asarray(encoding.grid.scale)
        if any(
            count not in (1, size) for count, size in zip(scale.shape[::-1], shapes[value.name][::-1], strict=False)
        ):
            _refuse(first, other, f"tensor {value.name} has a scale for each position")


def _refuse(first: Model, other: Model, reason: str) -> NoReturn:
    assert first.size and other.size
    raise UnsupportedError(
        f"{first.name} cannot share INT8 weights between {size_text(first.size)} and {size_text(other.size)}: {reason}",
        "Take sizes that are multiples of the network's largest stride, or build each size by itself.",
    )
