"""Finds expressions that exporters spell out in several nodes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from netkiln.model.graph import absorb, constant_of
from netkiln.passes.editor import rewire

# A name stands for any value, and for the same one wherever it occurs. `...` is any value, a number a constant, a list
# any of its patterns, and (operator, *operands) a node. Add and Mul match their operands in either order.
Pattern = Any


@dataclass(frozen=True)
class Match:
    values: dict[str, ir.Value] = field(default_factory=dict)
    # Each node comes after those that it reads.
    nodes: tuple[ir.Node, ...] = ()


def matches(pattern: Pattern, last: ir.Node) -> Iterator[Match]:
    """Each way in which the pattern ends in this node, and nothing else reads the values inside it."""
    for match in _matches(pattern, last.outputs[0], Match()):
        inner = [node.outputs[0] for node in match.nodes[:-1]]
        is_read = any(value.is_graph_output() or not set(value.consumers()) <= set(match.nodes) for value in inner)
        if not is_read and set(inner).isdisjoint(match.values.values()):
            yield match


def _matches(pattern: Pattern, value: ir.Value | None, match: Match) -> Iterator[Match]:
    if value is None:
        return
    if isinstance(pattern, list):
        for alternative in pattern:
            yield from _matches(alternative, value, match)
    elif isinstance(pattern, tuple):
        yield from _node_matches(pattern, value.producer(), match)
    elif isinstance(pattern, str):
        if match.values.get(pattern, value) is value:
            yield Match(match.values | {pattern: value}, match.nodes)
    elif pattern is ... or _equals(value, pattern):
        yield match


def _node_matches(pattern: tuple[Pattern, ...], node: ir.Node | None, match: Match) -> Iterator[Match]:
    operator, *operands = pattern
    if node is None or node.op_type != operator or len(node.inputs) != len(operands):
        return
    for inputs in (node.inputs, node.inputs[::-1]) if operator in ("Add", "Mul") else (node.inputs,):
        partial = [match]
        for operand, source in zip(operands, inputs, strict=True):
            partial = [longer for shorter in partial for longer in _matches(operand, source, shorter)]
        yield from (found if node in found.nodes else Match(found.values, (*found.nodes, node)) for found in partial)


def scalar_of(value: ir.Value | None) -> float | None:
    """The number that a constant of one element holds."""
    array = constant_of(value)
    return float(array.item()) if array is not None and array.size == 1 else None


def _equals(value: ir.Value, number: float) -> bool:
    scalar = scalar_of(value)
    return scalar is not None and math.isclose(scalar, number, rel_tol=1e-6)


def join(nodes: tuple[ir.Node, ...], operator: str, *inputs: ir.Value | None) -> ir.Node:
    """Makes the last node this operator, and removes the others. It has no attributes yet."""
    *inner, last = nodes
    assert last.graph is not None
    rewire(last, operator, inputs)
    for node in inner:
        absorb(last, node)
    last.graph.remove(inner, safe=True)
    return last
