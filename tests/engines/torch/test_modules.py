"""Modules that sample, recur or compute their filters: they load, train as in PyTorch, and shrink."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import netkiln
from netkiln.engines.torch.network import TorchNetwork

from support import assert_close
from support.compiling import side_by_side
from support.onnx_text import operators, weights

X = weights(3, 3, 10, 12)


class SpatialTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.locate, self.head = nn.Conv2d(3, 4, 3), nn.Linear(4, 6), nn.Conv2d(3, 2, 3)

    def forward(self, x):
        theta = self.locate(self.stem(x).mean((2, 3))).view(-1, 2, 3) + torch.eye(2, 3)
        return self.head(functional.grid_sample(x, functional.affine_grid(theta, x.size(), False), align_corners=False))


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 4, 3), nn.Linear(5, 5)
        self.gru, self.lstm = nn.GRU(4, 3, bidirectional=True), nn.LSTM(6, 5, batch_first=True)

    def forward(self, x):
        columns = self.gru(torch.einsum("bchw->wbc", self.stem(x)) / 8)[0]
        return self.head(self.lstm(columns.transpose(0, 1))[0][:, -1])


class Tracker(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 2, 1)

    def forward(self, x):
        x = self.stem(x)
        return self.head(functional.conv2d(x, x[:, :, 2:5, 3:6].reshape(4, 1, 3, 3), groups=4))


def load(kind):
    torch.manual_seed(0)
    module = kind().eval()
    return module, netkiln.load(module, size=(12, 10))


@pytest.mark.parametrize("kind", [SpatialTransformer, Reader, Tracker])
def test_a_batch_has_the_outputs_and_gradients_of_the_module(kind):
    module, model = load(kind)
    network, x = TorchNetwork(model).train(), torch.from_numpy(X)
    (actual,), expected = network(x), torch.cat([module(sample[None]) for sample in x])
    assert_close(actual.detach().numpy(), expected.detach().numpy(), 1e-5)
    (actual.square().sum() + expected.square().sum()).backward()
    # The exporter reorders the gates and joins the directions.
    ours, theirs = (np.sort(torch.cat([p.grad.ravel() for p in net.parameters()])) for net in (network, module))
    assert_close(ours, theirs, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_they_are_compiled_at_lower_precision(precision):
    modules, models = zip(*map(load, (SpatialTransformer, Reader, Tracker)), strict=True)
    samples = [[weights(1, 3, 10, 12, seed=seed)] * 3 for seed in range(20)]
    model = netkiln.quantize(side_by_side(models), precision, samples, verify=False)
    if precision == "fp16":
        assert operators(model).count("Cast") == 6
    for module, actual in zip(modules, netkiln.compile(model)(*samples[0]), strict=True):
        expected = module(torch.from_numpy(samples[0][0])).detach().numpy()
        assert_close(actual, expected, 0.005 if precision == "fp16" else 0.06)
