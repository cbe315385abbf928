"""Activations that exporters spell out in several nodes, each as one call."""

from collections.abc import Collection

import onnx_ir as ir
from torch.nn import functional

from netkiln.engines.torch.layer import Function
from netkiln.passes.patterns import Match, Pattern, matches

_RAMP = ("Clip", ("Add", "x", 3), 0, 6)
_ACTIVATIONS: tuple[tuple[Pattern, Function], ...] = (
    (("Mul", "x", ("Sigmoid", "x")), functional.silu),
    ([("Div", ("Mul", "x", _RAMP), 6), ("Mul", "x", ("Div", _RAMP, 6))], functional.hardswish),
)


def activation_ending_in(node: ir.Node, seen: Collection[ir.Value]) -> tuple[Match, Function] | None:
    """Its nodes, and its function of the value named x. None if one of the values between them must be `seen`."""
    for pattern, function in _ACTIVATIONS if node.outputs[0].dtype == ir.DataType.FLOAT else ():
        for match in matches(pattern, node):
            is_hidden = not any(inner.outputs[0] in seen for inner in match.nodes[:-1])
            if is_hidden and match.values["x"].shape == node.outputs[0].shape:
                return match, function
    return None
