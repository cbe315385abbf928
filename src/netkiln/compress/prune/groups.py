"""The groups of channels that can be thinned, and what keeps the others.

A channel here is a set that a `Coupling` has joined, and is named by its root. Channels that pass through the same
tensors form a group, so each of a group's channels costs the same.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
import onnx_ir as ir

from netkiln.model import Model
from netkiln.model.graph import CONNECTIONS, Array, attribute, constant_of, name_of, shape_of
from netkiln.ops import OPERATORS, PRODUCTS
from netkiln.ops.channels import Coupling, couple, line_along, varying_axes
from netkiln.ops.weights import channel_axis
from netkiln.passes.channels import obstacle


@dataclass(frozen=True)
class Groups:
    model: Model
    coupling: Coupling
    # Each group's channels.
    members: list[Array]
    # For each tensor that has any of them, the channel at each position along the one axis that they lie on.
    lines: dict[ir.Value, Array]
    # The layers that read them and make new ones.
    readers: list[ir.Node]
    # By name, the layers whose channels must all stay, and why.
    left_alone: dict[str, str]

    @property
    def count(self) -> int:
        """Every channel's number is below this."""
        return len(self.coupling.roots())


def find_groups(model: Model) -> Groups:
    """A copy of the Model gets the same numbers."""
    graph, coupling = model.graph, couple(model.graph)
    _onto_one_axis(coupling)
    roots = coupling.roots()
    reasons: dict[int, str] = {}
    for numbers, reason in _needed(graph, coupling):
        for root in np.unique(roots[numbers]).tolist():
            reasons.setdefault(root, reason)
    products = [node for node in graph if node.op_type in PRODUCTS and constant_of(node.inputs[1]) is not None]
    made = {node: np.unique(roots[coupling.numbers[node.outputs[0]]]) for node in products}
    is_free = np.zeros(len(roots), bool)
    for channels in made.values():
        is_free[channels] = True
    is_free[list(reasons)] = False

    # A sum of one random number for each tensor tells the sets of tensors apart.
    rng, signatures, lines = np.random.default_rng(0), np.zeros(len(roots), np.uint64), {}
    for value, numbers in coupling.numbers.items():
        line = _line(roots[numbers])
        np.add.at(signatures, line, rng.integers(2**63, dtype=np.uint64))
        lines[value] = line
    free = np.flatnonzero(is_free)
    alike = (free[signatures[free] == signature] for signature in dict.fromkeys(signatures[free].tolist()))
    members = [group for group in alike if len(group) > 1]
    is_free = np.isin(np.arange(len(roots)), np.concatenate([[], *members]))
    lines = {value: line for value, line in lines.items() if is_free[line].any()}
    left_alone = {
        name_of(node): next(filter(None, map(reasons.get, channels.tolist())), "they can only go all at once")
        for node, channels in made.items()
        if node.outputs[0] not in lines
    }
    readers = [node for node in products if node.inputs[0] in lines and attribute(node, "group", 1) == 1]
    return Groups(model, coupling, members, lines, readers, left_alone)


def _onto_one_axis(coupling: Coupling) -> None:
    """A channel shuffle lays the channels out as a matrix, which can only lose whole rows."""
    for numbers in coupling.numbers.values():
        if len(axes := varying_axes(roots := coupling.roots()[numbers])) > 1:
            coupling.join_across(numbers, max(axes, key=lambda axis: len(np.unique(line_along(roots, axis)))))


def _line(roots: Array) -> Array:
    axes = varying_axes(roots)
    return line_along(roots, axes[0]) if axes else roots.ravel()[:1]


def _needed(graph: ir.Graph, coupling: Coupling) -> Iterator[tuple[Array, str]]:
    """The channels that must stay. Without the others, the network gives what it would with zeros in their place."""
    numbers, roots = coupling.numbers, coupling.roots()

    def because(node: ir.Node, reason: str) -> str:
        return f"{node.name} ({node.op_type}): {reason}"

    for values, reason in ((graph.outputs, "they are outputs"), (graph.inputs, "they are tied to the input's")):
        yield from ((numbers[value], reason) for value in values if value in numbers)
    for node, needed in coupling.fixed:
        yield needed, because(node, "it needs these very channels")
    for weight in coupling.weights:
        if constant_of(weight.node.inputs[weight.index]) is None:
            yield weight.numbers, because(weight.node, "its weights are quantized or computed")
        if CONNECTIONS in weight.node.metadata_props:
            yield weight.numbers, because(weight.node, "it has a table of connections")
    for value, own in numbers.items():
        for node, axis in product(value.consumers(), varying_axes(roots[own])):
            if objection := _objection(graph, numbers, node, value, axis):
                touched = [own] + [numbers[output] for output in node.outputs if output in numbers]
                yield from ((part, because(node, objection)) for part in touched)


def _objection(
    graph: ir.Graph, numbers: dict[ir.Value, Array], node: ir.Node, value: ir.Value, axis: int
) -> str | None:
    """Why a layer that reads a tensor cannot lose positions along this axis of it."""
    if node.graph is not graph or node.op_type not in OPERATORS:
        return "it needs these very channels"
    operator, maker = OPERATORS[node.op_type], value.producer()
    if maker and maker.op_type == "MaxPool" and value.index() == 1 and node.op_type != "MaxUnpool":
        return "it reads indices that count all channels"
    if operator.channels == "moved":
        return obstacle(node, axis) if value is node.inputs[0] else None
    if operator.channels == "filtered":
        return None if axis == channel_axis(node) % len(shape_of(value)) else "it needs these very channels"
    is_padded = node.op_type == "Pad" and numbers[node.outputs[0]].size > 1
    return "it mixes them" if value is node.inputs[0] and axis in operator.axes(node) and not is_padded else None
