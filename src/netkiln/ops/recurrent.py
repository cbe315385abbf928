"""What the attributes and lengths of an LSTM, a GRU or an RNN mean."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from netkiln.model.graph import Array, attribute, constant_of, input_of, shape_of

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_USUAL = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


@dataclass(frozen=True)
class Activation:
    """Sigmoid, tanh or relu; or hardsigmoid, with its slope and its value at 0."""

    name: str
    alpha: float = 0.0
    beta: float = 0.0


@dataclass(frozen=True)
class Recurrence:
    gates: int
    # For each direction, whether it runs backwards.
    backwards: tuple[bool, ...]
    # In ONNX's order: of the gates, of the new value, and of an LSTM's output.
    activations: tuple[Activation, ...]
    clip: float
    # Of each sequence. Past it, the output is zero.
    lengths: Array


def recurrence_of(node: ir.Node) -> Recurrence:
    """Raises ValueError, with the reason, for a layer that netkiln's own engines cannot run."""
    backwards, usual = DIRECTIONS[attribute(node, "direction", "forward")], _USUAL[node.op_type]
    alphas, betas = (iter(attribute(node, f"activation_{name}", ())) for name in ("alpha", "beta"))
    activations = tuple(
        Activation(name, next(alphas, 0.2), next(betas, 0.5)) if name == "hardsigmoid" else Activation(name)
        for name in map(str.lower, attribute(node, "activations", usual * len(backwards)))
    )
    if not {activation.name for activation in activations} <= {"sigmoid", "tanh", "relu", "hardsigmoid"}:
        raise ValueError("its activations must be Sigmoid, HardSigmoid, Tanh or Relu")
    if activations[: len(usual) * len(backwards)] != activations[: len(usual)] * len(backwards):
        raise ValueError("both directions must have the same activations")
    if len(activations) < len(usual):
        raise ValueError(f"it needs {len(usual)} activations")
    steps, batch, _ = shape_of(node.inputs[0])
    lengths = np.full(batch, steps) if input_of(node, 4) is None else constant_of(node.inputs[4])
    if lengths is None or lengths.min(initial=1) < 1 or lengths.max(initial=0) > steps:
        raise ValueError(f"its sequences' lengths must be constants from 1 to {steps}")
    return Recurrence(
        GATES[node.op_type], backwards, activations[: len(usual)], attribute(node, "clip", math.inf), lengths
    )
