"""Makes a GELU that is spelled out, with erf or with tanh, one node. Never if a value inside it is read elsewhere."""

import math

import onnx_ir as ir

from netkiln.model.graph import set_attributes, shape_of
from netkiln.passes.patterns import Pattern, join, matches

_ROOT, _CUBIC = math.sqrt(2 / math.pi), 0.044715
_SQUARE = [("Mul", "x", "x"), ("Pow", "x", 2)]
_CUBIC_TERM = [
    ("Mul", _CUBIC, [("Pow", "x", 3), ("Mul", _SQUARE, "x")]),
    ("Mul", ("Mul", ("Mul", _CUBIC, "x"), "x"), "x"),
]
_FACTORED = ("Add", 1, [("Mul", ("Mul", _CUBIC, "x"), "x"), ("Mul", _CUBIC, _SQUARE)])
# By ONNX's attribute `approximate`.
_CURVES = {
    "none": ("Erf", [("Div", "x", math.sqrt(2)), ("Mul", "x", math.sqrt(0.5))]),
    "tanh": ("Tanh", [("Mul", _ROOT, ("Add", "x", _CUBIC_TERM)), ("Mul", ("Mul", _ROOT, "x"), _FACTORED)]),
}


def _halved(pattern: Pattern) -> Pattern:
    return [("Mul", pattern, 0.5), ("Div", pattern, 2)]


def _gelu(curve: Pattern) -> Pattern:
    gate = ("Add", curve, 1)
    half_gate = [_halved(gate), ("Add", _halved(curve), 0.5)]
    return [_halved(("Mul", "x", gate)), ("Mul", _halved("x"), gate), ("Mul", "x", half_gate)]


_PATTERNS = {approximate: _gelu(curve) for approximate, curve in _CURVES.items()}


def join_gelus(graph: ir.Graph) -> None:
    for node in list(graph):
        for approximate, pattern in _PATTERNS.items():
            match = next(matches(pattern, node), None)
            if match and shape_of(match.values["x"]) == shape_of(node.outputs[0]):
                set_attributes(join(match.nodes, "Gelu", match.values["x"]), approximate=approximate)
