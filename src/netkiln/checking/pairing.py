"""Finds the reference's counterpart of each of the subject's tensors."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from netkiln.checking.sides import Side, StoredTensor
from netkiln.checking.ties import choosers_of
from netkiln.errors import UsageError
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.model.graph import Array, computed_inputs, name_of, shape_of
from netkiln.ops import ARITHMETIC, of_kind
from netkiln.ops.weights import filters_of
from netkiln.passes import simplify

# Two exports of one network apply these to the same tensors. Arithmetic with constants and reshaping they order freely.
_PLAIN = of_kind("function", "pooling", "reduction") | {"Concat"}
# Names are trusted if this share of the subject's tensors has a namesake of the same shape.
_MOSTLY = 0.5


@dataclass(eq=False)
class Tap:
    """A tensor that both sides have."""

    stored: StoredTensor
    # The reference's name for it.
    counterpart: str
    is_output: bool
    # The reference's node, for a tensor of indices.
    chooser: ir.Node | None
    # The nearest taps before and after it.
    sources: list["Tap"] = field(default_factory=list, repr=False)
    readers: list["Tap"] = field(default_factory=list, repr=False)

    @property
    def name(self) -> str:
        return name_of(self.stored.layer) if self.stored.layer else self.stored.tensor


def find_taps(subject: Side, reference: Side) -> dict[str, Tap]:
    """By the names that the subject's engines yield, in the order of computing."""
    ours, theirs = (list(side.model.input_shapes.values()) for side in (subject, reference))
    if ours != theirs:
        message = f"the input of {subject.model.name} is {ours}, and that of its reference is {theirs}"
        raise UsageError(message, f"Give both the same size, with {Keyword('size')}.")
    shapes = {stored.tensor: stored.shape for stored in reference.stored.values()} | reference.model.input_shapes
    pairs = {
        stored.tensor: stored.tensor for stored in subject.stored.values() if shapes.get(stored.tensor) == stored.shape
    }
    if len(pairs) < _MOSTLY * len(subject.stored):
        pairs = _by_weights(simplify(subject.model), simplify(reference.model))
    pairs |= dict(zip(subject.model.input_shapes, reference.model.input_shapes, strict=True))
    pairs |= pair_outputs(subject.model, reference.model)

    choosers, outputs = choosers_of(reference.model), subject.model.output_shapes
    taps = {
        name: Tap(stored, counterpart, stored.tensor in outputs, choosers.get(counterpart))
        for name, stored in subject.stored.items()
        if (counterpart := pairs.get(stored.tensor)) and counterpart in shapes
    }
    if not taps:
        raise UsageError(
            f"{subject.model.name} and {reference.model.name} have no layer and no output in common",
            "Layers are paired by name or by their weights, and outputs by their shapes.",
        )
    return taps


def link(taps: list[Tap]) -> None:
    """Sets each tap's sources and readers, among those given."""
    by_value = {tap.stored.value: tap for tap in taps}
    for tap in taps:
        tap.readers.clear()
    for tap in taps:
        pending, seen = [tap.stored.value], set()
        tap.sources.clear()
        while pending:
            node = pending.pop().producer()
            for value in node.inputs if node else ():
                if value is None or value in seen:
                    continue
                seen.add(value)
                if value in by_value:
                    tap.sources.append(by_value[value])
                    by_value[value].readers.append(tap)
                else:
                    pending.append(value)


def pair_outputs(subject: Model, reference: Model) -> dict[str, str]:
    """By name, and then in order among those of one shape."""
    ours, theirs = subject.output_shapes, reference.output_shapes
    pairs = {name: name for name, shape in ours.items() if theirs.get(name) == shape}
    for name, shape in ours.items():
        free = [
            other for other in theirs if _squeezed(theirs[other]) == _squeezed(shape) and other not in pairs.values()
        ]
        if name not in pairs and free:
            pairs[name] = free[0]
    return pairs


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]


def _by_weights(subject: Model, reference: Model) -> dict[str, str]:
    """Pairs each linear layer with the one of its shape whose weights are most alike, and then the layers between."""
    candidates: dict[object, dict[ir.Value, Array]] = defaultdict(dict)
    for node in reference.graph:
        if (filters := filters_of(node)) is not None:
            candidates[filters.shape, shape_of(node.outputs[0])][node.outputs[0]] = _signs(filters)
    pairs = dict(zip(subject.graph.inputs, reference.graph.inputs, strict=True))
    for node in subject.graph:
        if (filters := filters_of(node)) is not None:
            if free := candidates[filters.shape, shape_of(node.outputs[0])]:
                signs = _signs(filters)
                likeness = {value: np.count_nonzero(signs == theirs) for value, theirs in free.items()}
                pairs[node.outputs[0]] = max(likeness, key=likeness.__getitem__)
                del free[pairs[node.outputs[0]]]
        elif other := _counterpart(node, pairs):
            pairs.update(zip(node.outputs, other.outputs, strict=False))
    return {ours.name: theirs.name for ours, theirs in pairs.items() if ours.name and theirs.name}


def _signs(filters: Array) -> Array:
    """Unlike the weights themselves, their signs survive rescaling, and one wild weight hardly counts."""
    return filters > 0


def _counterpart(node: ir.Node, pairs: dict[ir.Value, ir.Value]) -> ir.Node | None:
    """The reference's node that does the same to the same tensors."""
    operands = computed_inputs(node)
    is_join = node.op_type in ARITHMETIC and len(operands) == 2
    if not operands or not (is_join or node.op_type in _PLAIN) or not all(value in pairs for value in operands):
        return None
    wanted = {pairs[value] for value in operands}
    for other in pairs[operands[0]].consumers():
        is_free = shape_of(other.outputs[0]) == shape_of(node.outputs[0]) and other.outputs[0] not in pairs.values()
        if other.op_type == node.op_type and set(computed_inputs(other)) == wanted and is_free:
            return other
    return None
