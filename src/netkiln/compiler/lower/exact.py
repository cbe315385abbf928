"""Arithmetic and reductions on integers, which never go through floats."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from netkiln.compiler import calls
from netkiln.compiler.calls import CannotLower
from netkiln.compiler.lower.context import Context, constant_input
from netkiln.compiler.structs import Operation
from netkiln.compiler.tensor import Order, Tensor, constant, temporary
from netkiln.model.graph import dtype_of, input_of

# An operation, and its further operands after the result so far.
Stage = tuple[Operation, Sequence[Tensor]]


def _number(value: int) -> Tensor:
    return constant(np.array(value, np.int64))


def _compute(context: Context, out: Tensor, first: Tensor, stages: Sequence[Stage]) -> Tensor:
    for operation, others in stages:
        context.emit(calls.exact(out, operation, [first, *others]))
        first = out
    return out


def _absolute(source: Tensor) -> list[Stage]:
    return [("mul", [_number(-1)]), ("maximum", [source])]


def _refusal(node: ir.Node) -> CannotLower:
    return CannotLower(f"it is supported on floats, not on {dtype_of(node.inputs[0])}")


def _finish(context: Context, node: ir.Node, order: Order, first: Tensor, stages: Sequence[Stage]) -> None:
    out = context.result(node.outputs[0], order, strict=False)
    context.bind(node.outputs[0], _compute(context, out, first, stages or [("add", [_number(0)])]))


def function(context: Context, node: ir.Node, order: Order) -> None:
    source = context.tensor(node.inputs[0])
    bounds: list[tuple[Operation, ir.Value | None]] = [("maximum", input_of(node, 1)), ("minimum", input_of(node, 2))]
    functions: dict[str, list[Stage]] = {
        "Abs": _absolute(source) if source.dtype.kind == "i" else [],
        "Clip": [(name, [context.tensor(bound).reshape()]) for name, bound in bounds if bound is not None],
        "Neg": [("mul", [_number(-1)])],
        "Relu": [("maximum", [_number(0)])],
        "Sign": [("maximum", [_number(-1)]), ("minimum", [_number(1)])],
    }
    if node.op_type not in functions:
        raise _refusal(node)
    _finish(context, node, order, source, functions[node.op_type])


def operation(context: Context, node: ir.Node, order: Order, name: Operation, inputs: Sequence[Tensor]) -> None:
    first, *others = inputs
    if name == "pow" and others[0].dtype.kind == "f":
        exponents = constant_input(node, 1, "exponent, on integers,")
        if not (np.abs(exponents) < 2**31).all() or (exponents % 1).any():
            raise CannotLower("its exponent, on integers, must be a whole number")
        others = [constant(exponents.astype(np.int32))]
    _finish(context, node, order, first, [(name, others)] if name == "where" else [(name, [x]) for x in others])


def reduction(context: Context, node: ir.Node, name: Operation, out: Tensor) -> None:
    """`out` has the rank of the input. Totals are kept in 64 bits, so that the mean of narrower integers is right."""
    source = context.tensor(node.inputs[0])
    before: dict[str, list[Stage]] = {
        **{f"Reduce{kind}": [] for kind in ("Max", "Mean", "Min", "Prod", "Sum")},
        "ReduceL1": _absolute(source),
        "ReduceSumSquare": [("mul", [source])],
    }
    if node.op_type not in before:
        raise _refusal(node)
    if stages := before[node.op_type]:
        source = _compute(context, temporary(source.shape, np.int64, source.order), source, stages)
    total = temporary(out.shape, np.int64)
    initial = {"add": 0, "mul": 1, "maximum": -(2**63), "minimum": 2**63 - 1}[name]
    context.emit(calls.fill(total, initial), calls.accumulate(total.broadcast(source.shape), name, source))
    _compute(context, out, total, [("div", [_number(source.size // out.size if node.op_type == "ReduceMean" else 1)])])
