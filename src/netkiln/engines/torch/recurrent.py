"""LSTM, GRU and RNN, step by step: torch's own have no peepholes or clipping, and only one kind of GRU."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from netkiln.engines.torch.layer import CannotRun, Function, Layer
from netkiln.ops.recurrent import Activation, Recurrence, recurrence_of


def _activation(activation: Activation, clip: float = math.inf) -> Function:
    def hard_sigmoid(x: Tensor) -> Tensor:
        return (activation.alpha * x + activation.beta).clamp(0, 1)

    function: Function = hard_sigmoid if activation.name == "hardsigmoid" else getattr(torch, activation.name)
    return function if math.isinf(clip) else lambda x: function(x.clamp(-clip, clip))


def _cell(layer: Layer, recurrence: Recurrence) -> Function:
    """From the input's product, the weights, their biases, the peepholes and the state, to the next state."""
    gate, *others = (_activation(activation, recurrence.clip) for activation in recurrence.activations)
    output = _activation(recurrence.activations[-1])
    resets_last, is_coupled = layer.get("linear_before_reset"), layer.get("input_forget")

    def rnn(x: Tensor, weights: Tensor, bias: Tensor, _: None, h: Tensor) -> Sequence[Tensor]:
        return [gate(x + h @ weights.T + bias)]

    def gru(x: Tensor, weights: Tensor, bias: Tensor, _: None, h: Tensor) -> Sequence[Tensor]:
        split = 2 * h.shape[-1]
        kept, reset = gate(x[:, :split] + h @ weights[:split].T + bias[:split]).chunk(2, -1)
        sums = (h if resets_last else reset * h) @ weights[split:].T + bias[split:]
        return [kept * h + (1 - kept) * others[0](x[:, split:] + (reset * sums if resets_last else sums))]

    def lstm(x: Tensor, weights: Tensor, bias: Tensor, peeps: Tensor | None, h: Tensor, c: Tensor) -> Sequence[Tensor]:
        sums = (x + h @ weights.T + bias).chunk(4, -1)

        def opened(index: int, cell: Tensor) -> Tensor:
            return gate(sums[index] if peeps is None else sums[index] + peeps.chunk(3)[index] * cell)

        taken = opened(0, c)
        c = (1 - taken if is_coupled else opened(2, c)) * c + taken * others[0](sums[3])
        return [opened(1, c) * output(c), c]

    cells: dict[int, Function] = {1: rnn, 3: gru, 4: lstm}
    return cells[recurrence.gates]


def recurrent(layer: Layer) -> Function:
    try:
        recurrence = recurrence_of(layer.node)
    except ValueError as reason:
        raise CannotRun(str(reason)) from None
    cell, (steps, _, batch, hidden) = _cell(layer, recurrence), layer.output_shape
    running = layer.tensor(np.arange(steps)[:, None, None] < recurrence.lengths[:, None])
    shortest, parts = recurrence.lengths.min(), 2 if recurrence.gates == 4 else 1

    def one_way(backwards: bool, x: Tensor, w: Tensor, r: Tensor, *optional: Tensor | None) -> list[Tensor]:
        biases, *initial, peepholes = optional
        first, second = (x.new_zeros(2 * len(w)) if biases is None else biases).chunk(2)
        state = [x.new_zeros(batch, hidden) if part is None else part for part in initial[:parts]]
        products, outputs = (x @ w.T + first).unbind(), {}
        for t in reversed(range(steps)) if backwards else range(steps):
            new = cell(products[t], r, second, peepholes, *state)
            state = new if t < shortest else [torch.where(running[t], *pair) for pair in zip(new, state, strict=True)]
            outputs[t] = state[0] if t < shortest else torch.where(running[t], state[0], 0)
        return [torch.stack([outputs[t] for t in range(steps)]), *state]

    def run(x: Tensor, *operands: Tensor | None) -> list[Tensor]:
        w, r, biases, _, h, c, peepholes = [*operands, *[None] * 5][:7]
        ways = [
            one_way(backwards, x, *(None if item is None else item[way] for item in (w, r, biases, h, c, peepholes)))
            for way, backwards in enumerate(recurrence.backwards)
        ]
        return [torch.stack(pieces, -3) for pieces in zip(*ways, strict=True)]

    return run
