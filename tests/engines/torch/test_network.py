import copy
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import netkiln
from netkiln.engines.reference import ReferenceEngine
from netkiln.engines.torch import TorchNetwork
from netkiln.model.graph import DROPOUT, FROZEN, MULTIPLIERS

from support import assert_close, odd_layers
from support.onnx_text import batch_norm, onnx_model, run_onnx, weights

CONSTANTS = {"w": weights(4, 3, 3, 3), "k": weights(2, 4, 1, 1), "bias": weights(2), **batch_norm(4)}
BODY = (
    '[conv] c = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(x, w);'
    "[norm] n = BatchNormalization<momentum=0.8>(c, g, b, m, v);"
    "[relu] r = Relu(n); [head] l = Conv(r, k, bias); y = Softmax<axis=1>(l)"
)


def small(shape=(1, 3, 9, 9)):
    return onnx_model(shape, BODY, **CONSTANTS)


def marked(model, name, key, value):
    next(node for node in model.graph if node.name == name).metadata_props[key] = value
    return model


def step(network, x, output=lambda y: y[0]):
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    output(network(x)).square().mean().backward()
    optimizer.step()


def test_a_training_step_equals_that_of_the_same_network_written_by_hand():
    by_hand = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1, bias=False), nn.BatchNorm2d(4, momentum=0.2), nn.ReLU())
    by_hand.append(nn.Conv2d(4, 2, 1))
    for tensor, name in zip((t for t in by_hand.state_dict().values() if t.ndim), [*"wgbmvk", "bias"], strict=True):
        tensor.copy_(torch.from_numpy(CONSTANTS[name]))
    network, x = TorchNetwork(netkiln.load(small()), ["l"]), torch.from_numpy(weights(5, 3, 9, 9))
    step(by_hand, x, lambda y: y)
    step(network, x)
    (actual,) = run_onnx(network.to_model().to_proto(), x[:1].numpy())
    assert_close(actual, by_hand.eval()(x[:1]).softmax(1).detach().numpy(), 1e-5)
    assert not np.allclose(actual, run_onnx(network.model.to_proto(), x[:1].numpy())[0], atol=1e-3)


def test_it_runs_at_sizes_other_than_the_model_s():
    x = weights(2, 3, 12, 6)
    (actual,) = TorchNetwork(netkiln.load(small())).eval()(torch.from_numpy(x))
    assert_close(actual.detach().numpy(), run_onnx(small(x.shape), x)[0])


def test_an_input_that_does_not_fit_is_named():
    with pytest.raises(netkiln.NetkilnError, match=r"takes batches of \(\(1, 3, 9, 9\),\)"):
        TorchNetwork(netkiln.load(small()))(torch.zeros(2, 1, 9, 9))


def test_frozen_layers_keep_weights_and_statistics():
    network = TorchNetwork(marked(netkiln.load(small()), "norm", FROZEN, "true"), ["l"])
    network.freeze(["conv"])
    step(network, torch.from_numpy(weights(4, 3, 9, 9)))
    changed = {w.name for w in network.weights if not np.array_equal(network.tensor(w).detach(), CONSTANTS[w.name])}
    assert changed == {"k", "bias"}


def test_weights_know_their_roles_and_multipliers():
    model = marked(netkiln.load(small()), "head", MULTIPLIERS, json.dumps({"2": [2, 0]}))
    found = {weight.name: (weight.role, weight.rate, weight.decay) for weight in TorchNetwork(model).weights}
    assert (found["k"], found["bias"], found["v"]) == (("kernel", 1, None), ("bias", 2, 0), ("statistic", 1, None))


def test_preprocessing_and_formulas_are_not_learned():
    body = "s = Mul(x, std); c = Conv(s, w); a = Add(c, bias); h = Mul(a, half); y = Conv(h, k)"
    constants = {"std": weights(3, 1, 1), "w": CONSTANTS["w"], "bias": weights(4, 1, 1), "k": CONSTANTS["k"]}
    network = TorchNetwork(netkiln.load(onnx_model((1, 3, 5, 5), body, half=0.5, **constants)))
    assert [weight.name for weight in network.weights] == ["w", "bias", "k"]


def test_constants_that_an_exporter_merged_are_learned_apart():
    proto = onnx_model((1, 2, 3, 3), "y = BatchNormalization(x, one, zero, zero, one)", one=[1.0, 1], zero=[0.0, 0])
    assert [w.role for w in TorchNetwork(netkiln.load(proto)).weights] == ["scale", "bias", "statistic", "statistic"]


@pytest.mark.parametrize("whole_channels", [False, True])
def test_dropout_is_live_in_training_alone(whole_channels):
    model = netkiln.load(onnx_model((1, 200, 4, 4), "[drop] y = Dropout(x, ratio)", ratio=0.25))
    network = TorchNetwork(marked(model, "drop", DROPOUT, "channels") if whole_channels else model)
    x = torch.ones(4, 200, 4, 4)
    torch.manual_seed(0)
    (y,) = network(x)
    assert (y == 0).float().mean() == pytest.approx(0.25, abs=0.05)
    assert y.max() == pytest.approx(4 / 3)
    assert bool((y.amin((2, 3)) == y.amax((2, 3))).all()) == whole_channels
    assert torch.equal(network.eval()(x)[0], x)


def test_a_copy_learns_on_its_own_under_autocast_and_channels_last():
    network = TorchNetwork(netkiln.load(small()), ["l"]).to(memory_format=torch.channels_last)
    twin, x = copy.deepcopy(network), torch.from_numpy(weights(2, 3, 9, 9)).to(memory_format=torch.channels_last)
    with torch.autocast("cpu"):
        assert twin(x)[0].is_contiguous(memory_format=torch.channels_last)
        step(twin, x)
    kernel = network.weights[0]
    assert np.array_equal(network.tensor(kernel).detach(), CONSTANTS["w"])
    assert not np.array_equal(twin.tensor(kernel).detach(), CONSTANTS["w"])


def test_trace_gives_every_tensor_and_reads_replacements():
    model, x, replace = netkiln.load(small()), weights(1, 3, 9, 9), {"n": weights(1, 4, 5, 5)}
    actual, expected = (
        dict(e.trace(x, replace=replace)) for e in (netkiln.compile(model, "torch"), ReferenceEngine(model))
    )
    assert list(actual) == list(expected)
    for name, array in expected.items():
        assert_close(actual[name], array)


@pytest.mark.parametrize("kind", [odd_layers.pool, odd_layers.resize, odd_layers.chain])
def test_running_reads_no_tensor_back(kind):
    """A fake tensor has no data to read."""
    for proto in odd_layers.seeded(kind, 4):
        network = TorchNetwork(netkiln.load(proto)).eval()
        inputs = [torch.zeros(shape) for shape in network.model.input_shapes.values()]
        with FakeTensorMode(allow_non_fake_inputs=True) as mode:
            outputs = network(*map(mode.from_tensor, inputs))
        assert [y.shape for y in outputs] == list(network.model.output_shapes.values())


def test_an_unknown_operator_is_named():
    with pytest.raises(netkiln.NetkilnError, match=r"Atan \(odd\)"):
        TorchNetwork(netkiln.load(onnx_model((1, 3), "[odd] y = Atan(x)")))


@pytest.mark.slow
def test_without_torch_the_error_names_the_extra():
    code = "import sys; sys.modules['torch'] = None; import netkiln.api.compile, netkiln.engines.torch"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install ".[train]"' in result.stderr


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("s = Sigmoid(x); y = Mul(s, x)", lambda x: x * x.sigmoid()),
        (
            "a = Add(x, three); s = Clip(a, zero, six); m = Mul(x, s); y = Div(m, six)",
            lambda x: x * (x + 3).clamp(0, 6) / 6,
        ),
        (
            "a = Add(three, x); c = Clip(a, zero, six); s = Div(c, six); y = Mul(x, s)",
            lambda x: x * (x + 3).clamp(0, 6) / 6,
        ),
        (
            "a = Add(x, six); s = Clip(a, zero, six); m = Mul(x, s); y = Div(m, six)",
            lambda x: x * (x + 6).clamp(0, 6) / 6,
        ),
    ],
)
def test_a_spelled_out_activation_has_its_value_and_gradient_and_can_still_be_traced(body, expected):
    network = TorchNetwork(netkiln.load(onnx_model((1, 2, 4, 4), body, zero=0.0, three=3.0, six=6.0)))
    x = torch.linspace(-8, 8, 64).reshape(2, 2, 4, 4).requires_grad_()
    for actual, wanted in zip(
        *((y, *torch.autograd.grad(y.sum(), x)) for y in (network(x)[0], expected(x))), strict=True
    ):
        assert_close(actual.detach().numpy(), wanted.detach().numpy(), 1e-6)
    traced = {name: tensor.detach() for _, name, tensor in network.layers(x)}
    assert traced["s"].min() >= 0
    assert_close(traced["y"].numpy(), expected(x).detach().numpy(), 1e-6)
