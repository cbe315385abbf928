"""Batch norm that an exporter folded is there while a network trains, and gone from what it saves."""

import numpy as np
import pytest
import torch

import netkiln
from netkiln.data.datasets import open_dataset
from netkiln.engines.torch import TorchNetwork
from netkiln.tasks.samples import prepare_image
from netkiln.training.unfolding import refolded, unfolded

from support import assert_close
from support.cell_detectors import cell_detector
from support.detectors import block_photos
from support.lessons import weights_of
from support.onnx_text import operators, run_onnx


@pytest.fixture(scope="module")
def blocks(tmp_path_factory):
    return block_photos(tmp_path_factory.mktemp("blocks"), 3, splits=("train",))


def test_unfolding_keeps_the_function_and_folding_keeps_what_was_learned(blocks):
    model, samples = cell_detector("yolox", ("cat",)), open_dataset(blocks, task="detect").samples
    ends = [node.name for node in model.graph if node.name.startswith("head") and node.op_type == "Conv"]
    images = np.concatenate([prepare_image(sample.path, model)[0] for sample in samples])
    network = TorchNetwork(unfolded(model, ends, samples, ())).train()
    assert operators(network.model).count("BatchNormalization") == 6
    # Live statistics of the very photos that were measured.
    expected = np.concatenate([run_onnx(model.to_proto(), image[None])[0] for image in images])
    assert_close(network(torch.from_numpy(images))[0].detach().numpy(), expected, 1e-4)

    generator = torch.Generator().manual_seed(0)
    for tensor in network.state_dict().values():
        tensor *= 0.5 + torch.rand(tensor.shape, generator=generator)
    learned = network.to_model()
    folded = refolded(learned)
    assert [(node.name, node.outputs[0].name) for node in folded.graph] == [
        (node.name, node.outputs[0].name) for node in model.graph
    ]
    assert_close(run_onnx(folded.to_proto(), images[:1])[0], run_onnx(learned.to_proto(), images[:1])[0], 1e-5)


@pytest.mark.filterwarnings("ignore::netkiln.NetkilnWarning")
def test_a_run_saves_the_graph_that_it_was_given_and_frozen_layers_keep_their_bits(blocks, tmp_path):
    model = cell_detector("picodet", ("red", "green", "blue"))
    last = netkiln.load(netkiln.train(model, blocks, tmp_path, steps=2, freeze=["conv", "conv_1"], threads=1).best)
    before, after = weights_of(model), weights_of(last)
    assert operators(last) == operators(model)
    moved = {
        node.name
        for node in model.graph
        for v in node.inputs[1:]
        if v.name in before and (before[v.name] != after[v.name]).any()
    }
    assert {"conv_2", "tower", "head"} <= moved
    assert moved.isdisjoint({"conv", "conv_1"})
