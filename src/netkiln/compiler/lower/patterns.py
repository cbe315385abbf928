"""Finds activations that exporters spell out in several nodes, and makes each one node.

`Swish` is newer than the Model's opset, and so is a `HardSwish` with a slope of its own: the result is for lowering.
"""

import onnx_ir as ir

from netkiln.model.graph import attribute, set_attributes, shape_of
from netkiln.passes.patterns import Pattern, join, matches

_RELU6 = ("Clip", ("Add", "x", 3), 0, 6)
_PATTERNS: dict[str, Pattern] = {
    "Swish": ("Mul", "x", ("Sigmoid", "x")),
    "Mish": ("Mul", "x", ("Tanh", ("Softplus", "x"))),
    "HardSwish": [
        ("Mul", "x", [("HardSigmoid", "x"), ("Div", _RELU6, 6), ("Mul", _RELU6, 1 / 6)]),
        ("Div", ("Mul", "x", _RELU6), 6),
        ("Mul", ("Mul", "x", _RELU6), 1 / 6),
    ],
}


def join_activations(graph: ir.Graph) -> None:
    for node in list(graph):
        for operator, pattern in _PATTERNS.items():
            match = next(matches(pattern, node), None)
            if match and shape_of(match.values["x"]) == shape_of(node.outputs[0]):
                join(match.nodes, operator, match.values["x"])
                if (gate := match.nodes[0]).op_type == "HardSigmoid":
                    set_attributes(node, alpha=attribute(gate, "alpha", 0.2), beta=attribute(gate, "beta", 0.5))
