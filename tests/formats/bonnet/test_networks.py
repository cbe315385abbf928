import numpy as np
import pytest
import torch
from torch.nn import functional

import netkiln
from netkiln import zoo
from netkiln.engines.torch import TorchNetwork
from netkiln.model.graph import attribute

from support import assert_close, shared
from support.bonnet import DATA, NET, write_files
from support.onnx_text import weights

INCEPTION = NET.replace('"bonnet"', "bonnet_inception").replace("6, 8, 12, 8, 6, 4", "4, 8, 12, 8, 4, 4")
INCEPTION += "n_b_lyr: [1, 2, 1, 1, 0, 1]\n"
MOBILENETS = NET.replace('"bonnet"', "bonnet_mobilenets").replace(
    "6, 8, 12, 8, 6, 4", "4, 2, 6, 1, 9, 3, 6, 2, 4, 1, 5, 2"
)
MOBILENETS += "n_lyr: [1, 2, 1, 5, 2, 7]\n"


class ByHand:
    """Bonnet's blocks in PyTorch, taking weights in the order that they are needed."""

    def __init__(self, model):
        self.arrays = (torch.tensor(v.const_value.numpy()) for v in model.graph.initializers.values() if v.shape)

    def conv(self, x, stride=1, groups=1):
        w = next(self.arrays)
        # TensorFlow's SAME.
        rows, columns = (size - stride for size in w.shape[2:])
        x = functional.pad(x, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2))
        return functional.conv2d(x, w, stride=stride, groups=groups)

    def bn(self, x):
        scale, shift, mean, variance = (next(self.arrays)[:, None, None] for _ in range(4))
        return (x - mean) / (variance + 0.001).sqrt() * scale + shift

    def leaky(self, x):
        return torch.maximum(x, 0.2 * x)

    def down(self, x):
        return torch.cat([self.leaky(self.bn(self.conv(x, 2))), functional.max_pool2d(x, 2)], 1)

    def up(self, x):
        return functional.conv_transpose2d(x, next(self.arrays), next(self.arrays), 2).relu()

    def res(self, x, count):
        for _ in range(count):
            x = self.leaky(x + self.bn(self.conv(self.conv(self.leaky(self.conv(self.conv(x)))))))
        return x

    def dense(self, x, count):
        stack = x
        for _ in range(count):
            narrow = self.conv(stack)
            branches = torch.cat([self.conv(self.conv(narrow)) for _ in range(3)], 1)
            stack = torch.cat([stack, self.leaky(self.bn(branches))], 1)
        return x + self.conv(stack)

    def inv(self, x, count):
        for _ in range(count):
            x = self.leaky(x + self.conv(self.conv(self.bn(x), groups=x.shape[1])))
        return x

    def bonnet(self, x):
        x = self.res(self.down(self.res(self.down(self.res(self.down(x), 2)), 4)), 8)
        return self.res(self.up(self.res(self.up(self.res(self.up(x), 4)), 4)), 2)

    def bonnet_inception(self, x):
        x = self.down(self.dense(self.down(self.dense(self.down(x), 1)), 2))
        for _ in range(4):
            x = self.dense(x, 1)
        return self.dense(self.up(self.dense(self.up(self.dense(self.up(x), 1)), 0)), 1)

    def bonnet_mobilenets(self, x):
        half = self.inv(self.down(x), 1)
        quarter = self.inv(self.down(half), 2)
        x = self.inv(self.up(self.inv(self.down(quarter), 1)) + quarter, 2)
        return self.inv(self.up(self.inv(self.up(x) + half, 2) + half), 2)


@pytest.mark.parametrize("net", [NET, INCEPTION, MOBILENETS], ids=["bonnet", "inception", "mobilenets"])
def test_each_architecture_computes_what_its_definition_says(tmp_path, net):
    model, x = netkiln.load(write_files(tmp_path, net=net), random_weights=True), weights(1, 3, 16, 32)
    by_hand = ByHand(model)
    expected = by_hand.conv(getattr(by_hand, model.name)(torch.from_numpy(x))) + next(by_hand.arrays)[:, None, None]
    assert next(by_hand.arrays, None) is None
    assert_close(netkiln.compile(model, "reference")(x)[0], expected.numpy())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "name", "total", "trainable"),
    [
        ("cityscapes/net_bonnet.yaml", "bonnet", 1_871_287, 1_868_701),
        ("cityscapes/net_bonnet_inception.yaml", "bonnet-inception", None, 4_366_077),
        ("cityscapes/net_bonnet_mobilenets.yaml", "bonnet-mobilenets", 6_922_503, None),
        ("cwc/net_bonnet.yaml", None, 1_037_950, None),
    ],
)
def test_bonnets_own_files_give_the_known_parameter_counts(file, name, total, trainable):
    model = netkiln.load(shared("formats", "bonnet", file))
    result = netkiln.inspect(model)
    assert total in (None, result.parameters)
    assert trainable in (None, result.parameters - result.running_statistics)
    if name:
        assert (model.size, model.card.labels[19], model.card.colors[1]) == ((768, 384), "crap", (244, 35, 232))
        assert netkiln.inspect(zoo.bonnet(name)).parameters == result.parameters


def test_the_zoo_s_bonnet_has_the_reported_size():
    assert netkiln.inspect(zoo.bonnet("bonnet")).parameters == 1_871_287


def test_the_card_comes_from_data_yaml(tmp_path):
    model = netkiln.load(write_files(tmp_path))
    assert model.output_shapes == {"head/logits": (1, 3, 16, 32)}
    assert (model.card.labels, model.card.colors[0]) == (("road", "car", "crap"), (3, 2, 1))
    assert model.card.preprocessing.model_dump(include={"channels", "mean", "std"}) == {
        "channels": "bgr",
        "mean": (128,),
        "std": (128,),
    }


def test_a_stage_that_is_not_trained_is_frozen(tmp_path):
    flags = "train_lyr: [True, False, yes, yes, no, yes, yes, yes, False]\n"
    network = TorchNetwork(netkiln.load(write_files(tmp_path, net=NET + flags)))
    held = {w.name.split("/")[0] for w in network.weights if w.role == "kernel" and not network.tensor(w).requires_grad}
    assert held == {"down2", "head"}
    momenta = {node.name: attribute(node, "momentum") for node in network.model.graph}
    np.testing.assert_allclose([momenta["down1/bn"], momenta["down1/res1/bn"]], [0.95, 0.8])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"net": NET.replace("6, 8, 12", "6, 6, 12")}, r"net\.yaml: stage down2 needs more channels"),
        ({"net": NET.replace(", 6, 4", "")}, r"(?s)net\.yaml.*needs 6 entries in n_k_lyr, and has 4"),
        ({"net": NET.replace("0.1", "lots")}, r"(?s)net\.yaml.*dropout"),
        ({"net": MOBILENETS.replace("3, 6, 2", "3, 7, 2")}, "up1 has 7 channels, and its skip has 6"),
        ({"net": DATA}, r"net\.yaml is Bonnet's data\.yaml"),
        ({"data": DATA.replace("width: 32", "width: 30")}, r"(?s)data\.yaml.*30x16.*32x16"),
    ],
)
def test_a_fault_is_named_with_its_file(tmp_path, files, message):
    with pytest.raises(netkiln.NetkilnError, match=message):
        netkiln.load(write_files(tmp_path, **files))
