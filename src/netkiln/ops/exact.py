"""The integer arithmetic that ONNX Runtime takes through floats or dies of, as kernels/exact.h defines it."""

import numpy as np
import onnx_ir as ir

from netkiln.model.graph import Array, attribute, constant_of


def is_defined_here(node: ir.Node) -> bool:
    types = [value.dtype if value else None for value in node.inputs]
    return node.op_type in ("Div", "Mod", "Pow") and all(dtype is not None and dtype.is_integer() for dtype in types)


def may_trap(graph: ir.Graph) -> bool:
    """Whether ONNX Runtime could meet a division by zero, which it refuses, or by -1, which can end the process."""
    divisors = (constant_of(node.inputs[1]) for node in graph if node.op_type != "Pow" and is_defined_here(node))
    return any(divisor is None or np.isin(divisor, (0, -1)).any() for divisor in divisors)


def compute(node: ir.Node, a: Array, b: Array) -> Array:
    with np.errstate(all="ignore"):
        if node.op_type == "Pow":
            powers = np.power(a.astype(np.int64), np.where(b < 0, b % 2, b).astype(np.int64))
            return np.where((b < 0) & (np.abs(a) != 1), 0, powers).astype(a.dtype)
        if node.op_type == "Div":
            return np.asarray((a - np.fmod(a, b)) // b)
        return np.asarray(np.fmod(a, b) if attribute(node, "fmod") else a % b)
