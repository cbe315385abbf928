"""LSTM, GRU and RNN, against ONNX Runtime and PyTorch."""

import numpy as np
import pytest
import torch

import netkiln
from netkiln.compiler import make_plan
from netkiln.compiler.targets import find_target

from support import assert_close
from support.compiling import assert_compiled_like_onnx_runtime, with_answers
from support.onnx_text import onnx_model, run_onnx, weights

BOTH = ', direction="bidirectional"'


def layer(kind, hidden, options="", given="", steps=5, batch=3, lengths=None):
    """`given` names the optional inputs. The hidden state is computed, and the others are constant."""
    ways, rows = 1 + (BOTH in options), hidden * {"RNN": 1, "GRU": 3, "LSTM": 4}[kind]
    shapes = {"w": (rows, 7), "r": (rows, hidden), "b": (2 * rows,), "c": (batch, hidden), "p": (3 * hidden,)}
    used = "wr" + given + "n" * bool(lengths)
    constants = {name: weights(ways, *shape) / hidden**0.5 for name, shape in shapes.items() if name in used}
    constants |= {"n": np.int32(lengths)} if lengths else {}
    outputs, names = "y, z, s" if kind == "LSTM" else "y, z", ",".join(n * (n in used) for n in "wrbnhcp").rstrip(",")
    declared = f"float{[steps, batch, 7]} x" + f", float{[ways, batch, hidden]} h" * ("h" in given)
    body = f"{outputs} = {kind}<hidden_size={hidden}{options}>(x, {names})"
    return onnx_model(declared, body, outputs=outputs, **constants)


def layers():
    hard = ', activations=["HardSigmoid", "Tanh", "Relu"], activation_alpha=[0.3], activation_beta=[0.4]'
    return [
        layer("LSTM", 3, batch=1, steps=1),
        layer("LSTM", 70, BOTH + ", clip=0.7", "bhcp", lengths=[5, 1, 3]),
        layer("LSTM", 64, hard + ", input_forget=1", "b"),
        layer("GRU", 21, BOTH + ", clip=0.7", "bh", lengths=[2, 5, 4]),
        layer("GRU", 48, ', direction="reverse", linear_before_reset=1', "b", batch=1),
        layer("RNN", 17, BOTH + ', activations=["Relu", "Relu"]', "bh"),
    ]


@pytest.mark.slow
def test_every_option_is_compiled():
    assert_compiled_like_onnx_runtime(layers(), threads=2)


def test_the_torch_engine_recurs_alike():
    model, inputs, expected = with_answers(layers())
    for actual, (_, wanted) in zip(netkiln.compile(model, "torch")(*inputs), expected, strict=True):
        assert_close(actual, wanted, 2e-5)


def test_a_longer_sequence_takes_no_more_steps():
    plans = [make_plan(netkiln.load(layer("LSTM", 8, BOTH, steps=n)), find_target("portable")) for n in (2, 200)]
    assert len(plans[0].steps) == len(plans[1].steps) < 8


def test_the_batch_may_come_first():
    module, x, h = torch.nn.RNN(7, 4, bias=False, batch_first=True), weights(3, 5, 7), weights(3, 1, 4)
    w, r = (parameter.detach().numpy()[None] for parameter in module.parameters())
    proto = onnx_model(x.shape, "y, z = RNN<hidden_size=4, layout=1>(x, w, r, , , h)", outputs="y, z", w=w, r=r, h=h)
    y, z = run_onnx(netkiln.load(proto).to_proto(), x)
    sequence, last = module(torch.tensor(x), torch.tensor(h).transpose(0, 1))
    assert_close(y, sequence.detach().numpy()[:, :, None], 1e-5)
    assert_close(z, last.detach().numpy().swapaxes(0, 1), 1e-5)


@pytest.mark.parametrize(
    ("proto", "reason"),
    [
        (layer("GRU", 4, lengths=[5, 6, 1]), "lengths must be constants from 1 to 5"),
        (layer("RNN", 4, ', activations=["Softplus"]'), "activations must be"),
        (layer("RNN", 4, BOTH + ', activations=["Relu", "Tanh"]'), "the same activations"),
        (layer("GRU", 4, lengths=[5]), "n must be of 3"),
    ],
)
def test_what_cannot_be_run_is_named(proto, reason):
    with pytest.raises(netkiln.NetkilnError, match=reason):
        make_plan(netkiln.load(proto), find_target("portable"))
