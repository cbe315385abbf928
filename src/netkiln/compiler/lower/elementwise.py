"""Functions of one argument, broadcasting arithmetic and comparisons."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from netkiln.compiler import calls
from netkiln.compiler.calls import CannotLower
from netkiln.compiler.lower import exact
from netkiln.compiler.lower.context import Context, compares_bytes, constant_input
from netkiln.compiler.structs import IDENTITY, Function, Operation
from netkiln.compiler.tensor import Order, Tensor, channels_last, row_major, temporary
from netkiln.model.graph import attribute, constant_of, dtype_of, shape_of, sole_consumer
from netkiln.model.integer import rounding_of
from netkiln.passes.integer.grids import grid_of


def _plain(kind: str, alpha: float = 0.0, beta: float = 0.0) -> Callable[[ir.Node], Function]:
    return lambda node: Function(kind, alpha, beta)


def _tuned(kind: str, alpha: float, beta: float = 0.0, beta_name: str = "beta") -> Callable[[ir.Node], Function]:
    return lambda node: Function(kind, attribute(node, "alpha", alpha), attribute(node, beta_name, beta))


def _clip(node: ir.Node) -> Function:
    low, high = constant_input(node, 1, "minimum", -math.inf), constant_input(node, 2, "maximum", math.inf)
    return Function("clip", float(low.item()), float(high.item()))


FUNCTIONS: dict[str, Callable[[ir.Node], Function]] = {
    **{
        operator: _plain(operator.lower())
        for operator in (
            *("Abs", "Ceil", "Cos", "Erf", "Exp", "Floor", "Log", "Mish", "Reciprocal", "Relu", "Round", "Sigmoid"),
            *("Sign", "Sin", "Softplus", "Softsign", "Sqrt", "Tanh"),
        )
    },
    "Celu": _tuned("celu", 1.0),
    "Clip": _clip,
    "Elu": _tuned("elu", 1.0, 1.0),
    "Gelu": lambda node: Function("gelu_tanh" if attribute(node, "approximate") == "tanh" else "gelu"),
    "HardSigmoid": _tuned("hard_sigmoid", 0.2, 0.5),
    "HardSwish": _tuned("hard_swish", 1 / 6, 0.5),
    "IsInf": lambda node: Function(
        "is_infinite", float(attribute(node, "detect_positive", 1)), float(attribute(node, "detect_negative", 1))
    ),
    "IsNaN": _plain("is_nan"),
    "LeakyRelu": _tuned("leaky", 0.01),
    "Neg": _plain("affine", -1.0),
    "Not": _plain("affine", -1.0, 1.0),
    "Selu": _tuned("elu", 1.6732632, 1.0507010, beta_name="gamma"),
    "Swish": _plain("silu"),
    "ThresholdedRelu": _tuned("threshold", 1.0),
}


def _quantizing(node: ir.Node) -> Function | None:
    """The step before then writes bytes. It takes halves to even, which TFLite's rounding does not."""
    grid, types = grid_of(node), (dtype_of(node.inputs[0]).name, dtype_of(node.outputs[0]).name)
    if grid is None or not grid.is_scalar or types != ("float32", "uint8") or node.outputs[0].is_graph_output():
        return None
    return None if rounding_of(node) else Function("quantize", float(grid.scale), float(grid.zero))


def function_of(node: ir.Node | None) -> Function | None:
    """The node as a function of its first input that can follow another kernel's arithmetic, if it is one."""
    if node is not None and node.op_type == "QuantizeLinear":
        return _quantizing(node)
    if node is None or node.op_type not in FUNCTIONS or dtype_of(node.outputs[0]).kind != "f":
        return None
    if any(value is not None and constant_of(value) is None for value in node.inputs[1:]):
        return None
    return FUNCTIONS[node.op_type](node)


OPERATIONS: dict[str, Operation] = {
    "Add": "add",
    "Sum": "add",
    "Mean": "add",
    "Sub": "sub",
    "Mul": "mul",
    "Div": "div",
    "Mod": "mod",
    "Pow": "pow",
    "Max": "maximum",
    "Min": "minimum",
    "PRelu": "slope",
    "And": "minimum",
    "Or": "maximum",
    "Xor": "sub",
    "Less": "less",
    "LessOrEqual": "less_or_equal",
    "Greater": "less",
    "GreaterOrEqual": "less_or_equal",
    "Equal": "equal",
    "Where": "where",
}
_POWERS = {1.0: IDENTITY, 2.0: Function("square"), 0.5: Function("sqrt"), -1.0: Function("reciprocal")}


def leading_order(context: Context, node: ir.Node) -> Order:
    """The order of memory to compute in: that of the largest computed operand, channels last if any is."""
    shape = shape_of(node.outputs[0])
    operands = [context.tensor(value) for value in node.inputs if value is not None and constant_of(value) is None]
    whole = [tensor for tensor in operands if tensor.shape == shape and 0 not in tensor.strides]
    if len(shape) == 4 and (not whole or any(tensor.has_order(channels_last(4)) for tensor in whole)):
        return channels_last(4)
    return whole[0].order if whole else row_major(len(shape))


def with_activation(context: Context, node: ir.Node) -> tuple[ir.Value, Function]:
    """Takes in the activation that follows the node, if one does. Returns the value to compute, and its function."""
    following = sole_consumer(node.outputs[0]) if context.fuse else None
    if following and (activation := function_of(following)):
        context.absorb(following)
        return following.outputs[0], activation
    return node.outputs[0], IDENTITY


def finish(
    context: Context, node: ir.Node, operation: Operation, inputs: Sequence[Tensor], function: Function = IDENTITY
) -> None:
    """Computes the node's output, and with it the activation that follows if there is room for one."""
    value, function = with_activation(context, node) if function == IDENTITY else (node.outputs[0], function)
    out = context.narrow_result(value, leading_order(context, node))
    context.emit(calls.elementwise(out, operation, inputs, function))
    context.bind(value, out)


def _is_on_integers(node: ir.Node) -> bool:
    return dtype_of(node.inputs[node.op_type == "Where"]).kind in "iu"


def function(context: Context, node: ir.Node) -> None:
    if _is_on_integers(node):
        exact.function(context, node, leading_order(context, node))
    else:
        finish(context, node, "first", [context.tensor(node.inputs[0])], FUNCTIONS[node.op_type](node))


def operation(context: Context, node: ir.Node) -> None:
    order = leading_order(context, node)
    name = "fmod" if attribute(node, "fmod") else OPERATIONS[node.op_type]
    inputs = [context.tensor(value, order) for value in node.inputs]
    if node.op_type.startswith("Greater"):
        inputs.reverse()
    if _is_on_integers(node) and not compares_bytes(node, name):
        exact.operation(context, node, order, name, inputs)
        return
    if name == "mod":
        raise CannotLower("on floats it needs fmod=1")
    exponent = constant_of(node.inputs[1]) if node.op_type == "Pow" else None
    if exponent is not None and exponent.size == 1:
        power = _POWERS.get(exponent.item(), Function("power", exponent.item()))
        finish(context, node, "first", inputs[:1], power)
        return
    while len(inputs) > 2 and name != "where":
        partial = temporary(shape_of(node.outputs[0]), np.float32, order)
        context.emit(calls.elementwise(partial, name, inputs[:2]))
        inputs[:2] = [partial]
    scale = Function("affine", 1 / len(node.inputs)) if node.op_type == "Mean" else IDENTITY
    finish(context, node, name if len(inputs) > 1 else "first", inputs, scale)
