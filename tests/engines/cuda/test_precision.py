"""Halves that must not overflow on the way, and float32 that must stay whole."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

import netkiln
from netkiln.engines.cuda import Gpu
from netkiln.engines.torch import TorchNetwork
from netkiln.training import scoring

from support import toys
from support.onnx_text import onnx_model, run_onnx, weights

SHAPE = (1, 4, 5, 5)
# Each result fits a half, though a square or a sum of these inputs does not.
LAYERS = {
    "lrn": "y = LRN <size = 3> (x)",
    "uneven pool": "y = AveragePool <kernel_shape = [2, 2], pads = [0, 0, 1, 1]> (x)",
    "dilated pool": "y = AveragePool <kernel_shape = [2, 2], dilations = [2, 2]> (x)",
    "mean": "y = Mean (x, x, x)",
    "log of a sum": "y = ReduceLogSum (x)",
    "unit length": "y = LpNormalization <axis = 1> (x)",
    "scaled product": "f = Flatten (x); y = Gemm <transB = 1, alpha = 1e-8> (f, f)",
}


@pytest.mark.parametrize("name", LAYERS)
def test_halves_do_not_overflow_inside_a_layer(any_gpu, name):
    x = (60000 * weights(*SHAPE, low=0.5)).astype(np.float16).astype(np.float32)
    (expected,) = run_onnx(onnx_model(SHAPE, LAYERS[name]), x)
    body = f"x = Cast <to = 10> (wide); {LAYERS[name]}; z = Cast <to = 1> (y)"
    model = netkiln.load(onnx_model(f"float{list(SHAPE)} wide", body, outputs="z"))
    np.testing.assert_allclose(netkiln.compile(model, "cuda")(x)[0], expected, rtol=2e-3)


def precisions():
    return torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision


@pytest.fixture(params=["nothing", "everything", "products"])
def asked_for_tf32(request):
    """What the caller has set, by torch's newer names."""
    owner = torch.backends.cuda.matmul if request.param == "products" else torch.backends
    owner.fp32_precision = "none" if request.param == "nothing" else "tf32"
    yield
    owner.fp32_precision = "none"


@pytest.fixture
def gpu_without_streams(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    gpu = Gpu.__new__(Gpu)
    gpu.device = gpu._compute = None
    return gpu


def test_the_engine_turns_tf32_off_and_gives_the_settings_back(asked_for_tf32, gpu_without_streams):
    before = precisions()
    with gpu_without_streams.queueing():
        assert precisions() == ("ieee", "ieee") and torch.backends.cudnn.benchmark
    assert precisions() == before and not torch.backends.cudnn.benchmark


def test_settings_that_followed_the_general_one_still_do(gpu_without_streams, monkeypatch):
    with gpu_without_streams.queueing():
        pass
    monkeypatch.setattr(torch.backends, "fp32_precision", "ieee")
    with gpu_without_streams.queueing():
        pass
    assert precisions() == ("ieee", "ieee")


def test_training_scores_without_tf32(asked_for_tf32, monkeypatch):
    seen, forward = [], TorchNetwork.forward
    monkeypatch.setattr(TorchNetwork, "forward", lambda *given: seen.append(precisions()) or forward(*given))
    model, cpu = toys.color_classifier(), torch.device("cpu")
    scoring.OnDevice(model, cpu).predict(toys.noise(0))
    scoring.with_measured_statistics(model, [toys.noise(0)], 1, (), cpu)
    assert seen == [("ieee", "ieee")] * 2
