"""Finds activations and RMS norms that exporters spell out in several nodes, and makes each one node.

The Model's opset has no `Swish`, no `HardSwish` with a slope of its own, and no RMS norm: the result is for lowering.
"""

import math

import numpy as np
import onnx_ir as ir

from netkiln.compiler.lower.norms import LONGEST_ROW, RMS
from netkiln.model.graph import add_constant, attribute, constant_of, set_attributes, shape_of
from netkiln.ops.axes import reduced
from netkiln.passes.layer_norms import RMS_NORM
from netkiln.passes.patterns import Match, Pattern, join, matches, scalar_of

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


def join_rms_norms(graph: ir.Graph) -> None:
    """Only over the last axes. A constant scale along them goes in too."""
    for node in reversed(list(graph)):
        if node.graph is graph:
            any(_join_rms_norm(graph, match) for match in matches([("Mul", RMS_NORM, "scale"), RMS_NORM], node))


def _join_rms_norm(graph: ir.Graph, match: Match) -> bool:
    source, scale, epsilon = match.values["x"], match.values.get("scale"), scalar_of(match.values["epsilon"])
    mean, shape = next(node for node in match.nodes if node.op_type == "ReduceMean"), shape_of(source)
    axis = len(shape) - len(reduced(mean))
    if list(reduced(mean)) != list(range(axis, len(shape))) or not attribute(mean, "keepdims", 1) or epsilon is None:
        return False
    if scale and (constant_of(scale) is None or shape_of(scale) != shape[axis:]):
        return False
    if shape_of(match.nodes[-1].outputs[0]) != shape or not 1 < math.prod(shape[axis:]) <= LONGEST_ROW:
        return False
    scale = scale or add_constant(graph, f"{mean.name}.ones", np.ones(shape[axis:], np.float32))
    node = join(match.nodes, "LayerNormalization", source, scale)
    set_attributes(node, axis=axis, epsilon=epsilon)
    node.meta[RMS] = True
    return True
