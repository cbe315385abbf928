"""Carries one calibration over to the same network at another size."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NoReturn

import numpy as np
import onnx_ir as ir

from netkiln.compress.int8.channels import find_channels
from netkiln.compress.int8.ranges import Encoding
from netkiln.compress.int8.units import Unit, has_weights
from netkiln.errors import UnsupportedError
from netkiln.model import Model
from netkiln.model.graph import computed_inputs, name_of, shape_of
from netkiln.ops.channels import compact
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


def encodings_at(
    other: Model, first: Model, units: Sequence[Unit], encodings: Mapping[ir.Value, Encoding]
) -> dict[ir.Value, Encoding]:
    """The first size's encodings, with their steps laid out as the other's tensors are.

    Each computed channel keeps its step. Where layers flatten or join maps, the steps follow their channels.
    """
    nodes, values = {node.name: node for node in other.graph}, {value.name: value for value in encodings}
    channels = find_channels(other, [replace(unit, nodes=[nodes[node.name] for node in unit.nodes]) for unit in units])
    steps = np.zeros(len(channels.ties))
    for source in channels.sources:
        own = encodings[values[source.value.name]].grid.scale.ravel()
        if len(own) not in (1, len(source.numbers)):
            _refuse(first, other, f"tensor {source.value.name} has a scale for each position")
        steps[source.numbers] = own
    found = {}
    for value, numbers in channels.numbers.items():
        encoding, scale = encodings[values[value.name]], compact(steps[numbers])
        if value.is_graph_output() and scale.squeeze().ndim > 1:
            _refuse(first, other, f"output {value.name} would need scales along two axes")
        found[value.name] = replace(encoding, grid=replace(encoding.grid, scale=scale))
    return {value: found[value.name] for value in encodings}


def _refuse(first: Model, other: Model, reason: str) -> NoReturn:
    assert first.size and other.size
    raise UnsupportedError(
        f"{first.name} cannot share INT8 weights between {size_text(first.size)} and {size_text(other.size)}: {reason}",
        "Build each size by itself. Sizes that are all multiples of the network's largest stride may also work.",
    )
