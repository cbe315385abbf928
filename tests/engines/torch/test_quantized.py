"""Quantization-aware fine-tuning."""

import numpy as np
import pytest
import torch

import netkiln
from netkiln.engines.torch import TorchNetwork
from netkiln.formats import darknet
from netkiln.passes.integer import to_integer

from support import qdq
from support.detectors import block_photos, small_detector
from support.lessons import weights_of
from support.onnx_text import operators


@pytest.mark.filterwarnings("ignore::netkiln.NetkilnWarning")
@pytest.mark.parametrize("name", ["residual", "gated", "decoder"])
def test_training_moves_the_integers_alone_and_the_integer_engine_agrees(name):
    inputs = qdq.inputs(16)
    model = netkiln.quantize(netkiln.load(qdq.network(name)), "int8", inputs, verify=False, weight_bits=4)
    network, x = TorchNetwork(model), torch.from_numpy(np.concatenate(inputs))
    optimizer, losses = torch.optim.Adam(network.parameters(), 2e-3), []
    target = network(x)[0].detach() / 2
    for _ in range(30):
        optimizer.zero_grad()
        losses.append((network(x)[0] - target).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2

    trained = network.to_model()
    before, after = weights_of(model), weights_of(trained)
    changed = [array for key, array in after.items() if not np.array_equal(array, before[key])]
    assert {array.dtype.name for array in changed} <= {"int8", "int32"}
    assert all(array.min() >= -8 and array.max() <= 7 for array in changed if array.dtype == np.int8)
    assert operators(to_integer(trained)) == operators(to_integer(model))
    exact, simulated = netkiln.compile(trained, "reference")(x.numpy())[0], network(x)[0].detach().numpy()
    assert np.linalg.norm(exact - simulated) < 0.02 * np.linalg.norm(exact)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::netkiln.NetkilnWarning")
def test_training_an_int8_detector_gives_an_int8_detector(tmp_path):
    (tmp_path / "data").mkdir()
    data = block_photos(tmp_path / "data")
    netkiln.train(small_detector(tmp_path), data, tmp_path / "float", steps=2, threads=1)
    model = netkiln.quantize(netkiln.load(tmp_path / "float" / "last.onnx"), "int8", tmp_path / "data", verify=False)
    netkiln.train(model, data, tmp_path / "int8", steps=5, threads=1)
    trained = netkiln.load(tmp_path / "int8" / "last.onnx")
    assert (trained.card, operators(trained)) == (model.card, operators(model))
    assert any(not np.array_equal(array, weights_of(model)[name]) for name, array in weights_of(trained).items())
    with pytest.raises(netkiln.NetkilnError, match=r"small\.cfg"):
        darknet.write(trained, tmp_path / "out" / "small.cfg")
