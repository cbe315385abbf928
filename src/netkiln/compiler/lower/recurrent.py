"""LSTM, GRU and RNN: one product of the input for all steps, then a loop over them. The state is always float32."""

import math

import numpy as np
import onnx_ir as ir

from netkiln.compiler import calls, structs
from netkiln.compiler.calls import CannotLower
from netkiln.compiler.convolution import Epilogue
from netkiln.compiler.lower.context import Context, constant_input, require_floats
from netkiln.compiler.lower.convolutions import multiply
from netkiln.compiler.plan import Call
from netkiln.compiler.structs import IDENTITY, Function
from netkiln.compiler.tensor import Tensor, constant, round_up, row_major, temporary
from netkiln.model.graph import Array, attribute, constant_of, input_of, shape_of
from netkiln.ops.recurrent import recurrence_of
from netkiln.passes.editor import is_used

# Each is a multiple of every target's vector.
_BLOCKS = 64, 48, 32, 16


def recurrent(context: Context, node: ir.Node) -> None:
    require_floats(node.inputs[0])
    try:
        recurrence = recurrence_of(node)
    except ValueError as reason:
        raise CannotLower(str(reason)) from None
    steps, directions, batch, hidden = shape_of(node.outputs[0])
    gates, padded = recurrence.gates, round_up(hidden, _BLOCKS[-1])
    block = next(block for block in _BLOCKS if padded % block == 0)

    def by_gate(array: Array) -> Array:
        """From [direction][gate and unit]... to [direction][gate][padded unit][the rest]."""
        split = array.reshape(directions, array.shape[1] // hidden, hidden, -1)
        return np.pad(split, [(0, 0), (0, 0), (0, padded - hidden), (0, 0)])

    forward, back = (by_gate(constant_input(node, index, "weights")) for index in (1, 2))
    biases = by_gate(constant_input(node, 3, "bias", np.zeros((directions, 2 * gates * hidden), back.dtype)))
    peepholes = by_gate(constant_input(node, 7, "peepholes", np.zeros((directions, 3 * hidden), back.dtype)))
    panels = np.concatenate([biases[:, gates:], back], axis=3).reshape(directions, -1, block, hidden + 1).swapaxes(2, 3)
    parts = [panels, peepholes] if gates == 4 else [panels]
    weights = constant(np.concatenate([part.reshape(directions, -1) for part in parts], axis=1))

    rows = context.reshape(context.tensor(node.inputs[0]), steps * batch, forward.shape[3])
    products = temporary((steps * batch, directions * gates * padded), np.float32)
    multiply(context, products, rows, forward.reshape(-1, forward.shape[3]).T, Epilogue(biases[:, :gates].ravel()))

    state = _initial_state(context, node, padded)
    # With the directions side by side, the reshaping that usually follows moves nothing.
    out = context.result(node.outputs[0], (0, 2, 1, 3))
    courses = [[(length, backwards) for length in recurrence.lengths] for backwards in recurrence.backwards]
    operands = (
        out.transpose([1, 2, 0, 3]),
        products.reshape(steps, batch, directions, gates * padded).transpose([2, 1, 0, 3]),
        weights.insert_axis(1, batch),
        state,
        constant(np.array(courses, np.int32)),
    )
    functions = [Function(a.name.replace("hard", "hard_"), a.alpha, a.beta) for a in recurrence.activations]
    gate, candidate, output, *_ = *functions, IDENTITY, IDENTITY
    layer = structs.Recurrent(
        *(out.dtype, weights.dtype, gates, steps, hidden, padded, block, out.strides[0], batch * products.shape[1]),
        *(gate, candidate, output),
        clip=recurrence.clip if math.isfinite(recurrence.clip) else 0.0,
        reset_last=bool(attribute(node, "linear_before_reset")),
        peepholes=bool(peepholes.any()),
        coupled=bool(attribute(node, "input_forget")),
    )
    cycles, scratch = steps * gates * padded * hidden / 8, 4 * (gates + 1) * padded
    context.emit(Call(layer, tuple(tensor.batched(2) for tensor in operands), cycles, scratch, node.op_type))
    context.bind(node.outputs[0], out)
    for part, value in enumerate(node.outputs[1:]):
        if is_used(value):
            last = context.result(value, row_major(3), strict=False)
            context.emit(calls.copy(last, state.select(2, part).slice(2, 0, hidden)))
            context.bind(value, last)


def _initial_state(context: Context, node: ir.Node, padded: int) -> Tensor:
    """[direction][sequence][hidden, cell][padded unit]"""
    _, directions, batch, hidden = shape_of(node.outputs[0])
    state = temporary((directions, batch, 2, padded), np.float32)
    context.emit(calls.fill(state, 0))
    for part, value in enumerate((input_of(node, 5), input_of(node, 6))):
        if value is not None and ((array := constant_of(value)) is None or array.any()):
            context.emit(calls.copy(state.select(2, part).slice(2, 0, hidden), context.tensor(value)))
    return state
