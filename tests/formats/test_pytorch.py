import pytest

import netkiln
from netkiln.engines.choose import create_engine
from netkiln.errors import ModelError, UsageError

from support import assert_close, toys
from support.onnx_text import run_onnx, weights


@pytest.fixture
def module():
    import torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Conv2d(1, 4, 3)
            self.blocks = nn.Sequential(nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)), nn.ReLU())
            self.drop = nn.Dropout(0.25)
            self.head = nn.ModuleDict({"fc": nn.Linear(4, 2)})

        def forward(self, x):
            x = self.blocks(self.stem(x))
            pooled = nn.functional.adaptive_avg_pool2d(x, 1).view(x.size(0), -1)
            return self.head["fc"](self.drop(pooled)), x

    torch.manual_seed(0)
    net = Net()
    net(torch.randn(4, 1, 8, 8))
    net.stem.eval()
    return net


def test_a_module_keeps_its_layers_names_and_state(module):
    import torch

    modes, statistics = [layer.training for layer in module.modules()], module.blocks[0][1].running_mean.clone()
    model = netkiln.load(module, size=(8, 6))
    assert [layer.training for layer in module.modules()] == modes
    assert torch.equal(module.blocks[0][1].running_mean, statistics)
    layers = {node.name: node.op_type for node in model.graph}
    named = {"stem": "Conv", "blocks.0.1": "BatchNormalization", "blocks.1": "Relu", "drop": "Dropout"}
    assert layers.items() >= named.items()
    x = weights(1, 1, 6, 8)
    for actual, expected in zip(run_onnx(model.to_proto(), x), module.eval()(torch.from_numpy(x)), strict=True):
        assert_close(actual, expected.detach().numpy())


def test_a_module_needs_a_size_that_it_runs_at(module):
    with pytest.raises(UsageError, match="size="):
        netkiln.load(module)
    with pytest.raises(ModelError, match="Net does not run on an image of 2x2"):
        netkiln.load(module, size=(2, 2))
    assert module.training


@pytest.fixture
def idioms():
    """SegNet's unpooling and PSPNet's pooling, neither of which PyTorch's tracing exporter takes."""
    import torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.encode, self.decode = nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 4, 1)
            self.pool, self.unpool = nn.MaxPool2d(2, return_indices=True), nn.MaxUnpool2d(2)
            self.average, self.largest = nn.AdaptiveAvgPool2d((5, 3)), nn.AdaptiveMaxPool2d((3, None))
            self.head = nn.Linear(60, 2)

        def forward(self, x):
            x = self.encode(x)
            pooled, indices = self.pool(x)
            x = self.unpool(self.decode(pooled), indices, output_size=x.size())
            return self.head(self.average(x).flatten(1)), self.largest(x)

    torch.manual_seed(0)
    return Net()


def assert_as_module(run, module, width, height):
    import torch

    x = weights(1, 3, height, width)
    for actual, expected in zip(run(x), module(torch.from_numpy(x)), strict=True):
        assert_close(actual, expected.detach().numpy())


@pytest.mark.parametrize(("own", "size"), [((8, 10), (8, 10)), ((8, 10), (7, 13)), ((11, 9), (6, 4))])
def test_unpooling_and_adaptive_pooling_load_and_take_another_size(idioms, own, size):
    model = netkiln.load(netkiln.load(idioms, size=own).to_proto(), size=size)
    assert {node.name: node.op_type for node in model.graph}["unpool"] == "MaxUnpool"
    assert_as_module(lambda x: run_onnx(model.to_proto(), x), idioms, *size)


@pytest.mark.parametrize("engine", ["torch", pytest.param("native", marks=pytest.mark.slow)])
def test_unpooling_and_adaptive_pooling_run_at_an_odd_size(idioms, engine):
    assert_as_module(create_engine(netkiln.load(idioms, size=(11, 9)), engine), idioms, 11, 9)


def test_a_module_may_assign_to_slices():
    import torch

    class Net(torch.nn.Module):
        def forward(self, x):
            y = x * 2
            y[..., :2] = y[..., :2].sigmoid()
            y[:, 1] = 0
            y[:, :, 1::2, 2:4] += 1
            return (y,)

    model = netkiln.load(Net(), size=(7, 6))
    assert not any("Scatter" in node.op_type for node in model.graph)
    assert_as_module(lambda x: run_onnx(model.to_proto(), x), Net(), 7, 6)


@pytest.mark.slow
def test_a_module_that_unpools_and_pools_adaptively_trains(idioms, tmp_path):
    for index in range(16):
        color = (200, 10 * index, 0) if index % 2 else (0, 10 * index, 200)
        for split in "train", "val":
            toys.save(tmp_path / "data" / split / str(index % 2) / f"{index}.png", toys.plain(color, 11, 9))
    model = netkiln.load(idioms, size=(11, 9), outputs=["output0"], std=255)
    assert netkiln.train(model, tmp_path / "data", tmp_path / "run", epochs=20, batch=8).metrics["top1"] == 1
