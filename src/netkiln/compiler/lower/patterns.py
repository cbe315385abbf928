"""Finds activations that exporters spell out in several nodes, and makes each one node.

A pattern fires only when nothing else reads the values inside it. `Swish` is newer than the Model's opset, so the
result is for lowering alone.
"""

import math
from typing import Any

import onnx_ir as ir

from netkiln.model.graph import absorb, attribute, constant_of, shape_of

_X = "x"
# A pattern is _X, a number, or (operator, *operands). Add and Mul match their operands in either order.
_RELU6 = ("Clip", ("Add", _X, 3), 0, 6)
_ERF = [("Add", ("Erf", inner), 1) for inner in (("Div", _X, math.sqrt(2)), ("Mul", _X, math.sqrt(0.5)))]
_PATTERNS: list[tuple[str, Any]] = [
    ("Swish", ("Mul", _X, ("Sigmoid", _X))),
    ("Mish", ("Mul", _X, ("Tanh", ("Softplus", _X)))),
    ("HardSwish", ("Mul", _X, ("HardSigmoid", _X))),
    *(("HardSwish", ("Mul", _X, sixth)) for sixth in (("Div", _RELU6, 6), ("Mul", _RELU6, 1 / 6))),
    ("HardSwish", ("Div", ("Mul", _X, _RELU6), 6)),
    ("HardSwish", ("Mul", ("Mul", _X, _RELU6), 1 / 6)),
    *(("Gelu", ("Mul", ("Mul", _X, erf), 0.5)) for erf in _ERF),
    *(("Gelu", ("Mul", ("Mul", _X, 0.5), erf)) for erf in _ERF),
    *(("Gelu", ("Mul", _X, ("Mul", erf, 0.5))) for erf in _ERF),
]

_Match = tuple[set[ir.Value], list[ir.Node]]


def join_activations(graph: ir.Graph) -> None:
    for node in list(graph):
        if node.op_type not in ("Mul", "Div"):
            continue
        for operator, pattern in _PATTERNS:
            if found := next((match for match in _matches(pattern, node.outputs[0]) if _is_closed(match)), None):
                _replace(graph, operator, found)
                break


def _matches(pattern: Any, value: ir.Value | None) -> list[_Match]:
    """Each way to match: the values that stand for x, and the nodes, the last one last."""
    if value is None:
        return []
    if pattern is _X:
        return [({value}, [])]
    if not isinstance(pattern, tuple):
        array = constant_of(value)
        is_equal = array is not None and array.size == 1 and math.isclose(array.item(), pattern, rel_tol=1e-6)
        return [(set(), [])] if is_equal else []
    node, (operator, *operands) = value.producer(), pattern
    if node is None or node.op_type != operator or len(node.inputs) != len(operands):
        return []
    found = []
    for inputs in (node.inputs, node.inputs[::-1]) if operator in ("Add", "Mul") else (node.inputs,):
        partial: list[_Match] = [(set(), [])]
        for operand, source in zip(operands, inputs, strict=True):
            partial = [(xs | x, nodes + more) for xs, nodes in partial for x, more in _matches(operand, source)]
        found += [(xs, [*nodes, node]) for xs, nodes in partial if len(xs) <= 1]
    return found


def _is_closed(match: _Match) -> bool:
    (source,), nodes = match
    inner = [node.outputs[0] for node in nodes[:-1]]
    same_shape = shape_of(source) == shape_of(nodes[-1].outputs[0])
    return same_shape and all(len(value.uses()) == 1 and not value.is_graph_output() for value in inner)


def _replace(graph: ir.Graph, operator: str, match: _Match) -> None:
    (source,), (*inner, last) = match
    last.op_type = operator
    if inner[0].op_type == "HardSigmoid":
        for name, default in (("alpha", 0.2), ("beta", 0.5)):
            last.attributes[name] = ir.AttrFloat32(name, attribute(inner[0], name, default))
    last.resize_inputs(1)
    last.replace_input_with(0, source)
    for node in inner:
        absorb(last, node)
    graph.remove(inner, safe=True)
