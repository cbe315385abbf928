"""Whole networks against ONNX Runtime."""

import onnx
import pytest
import torch

import netkiln
from netkiln import zoo
from netkiln.engines.torch import TorchNetwork
from netkiln.tasks.samples import open_samples

from support import assert_close, shared
from support.compiling import assert_compiled_like_onnx_runtime
from support.onnx_text import run_onnx
from support.small_networks import yolo11

pytestmark = pytest.mark.slow

TARGETS = ["host", "portable"]
# These also run as plain C, which is slow to run and whose kernels have tests of their own.
PORTABLE = ("mnist", "mobilenet", "fastestdet", "yunet")
# The preprocessing of each, as its authors give it.
PUBLISHED = {
    "mnist/mnist.onnx": {"channels": "gray", "std": (255,)},
    "mobilenet-v1-0.25-128/mobilenet_v1_0.25_128.onnx": {"mean": (127.5,), "std": (127.5,)},
    "prismanet-portrait/prisma_nchw.onnx": {"std": (255,)},
    "fastestdet/FastestDet.onnx": {"channels": "bgr", "std": (255,)},
    "yolox-nano/yolox_nano.onnx": {"channels": "bgr", "std": (1,), "resize": "letterbox"},
    "yunet-n/yunet_n_320_320.onnx": {"channels": "bgr", "std": (1,)},
}


@pytest.mark.parametrize("target", TARGETS)
def test_a_network_shaped_like_yolo11_matches(target):
    assert_compiled_like_onnx_runtime([yolo11()], target=target)


def photos(model, count):
    return open_samples(sorted(shared("data", "coco", "images", "val2017").iterdir())[:count], model)


def assert_matches_on_photos(model, proto, target, count=12):
    engine = netkiln.compile(model, target=target, threads=2)
    for sample in photos(model, count):
        (x,), first = sample.inputs, proto.graph.input[0].type.tensor_type.shape.dim
        is_nhwc = first[3].dim_value == 3
        for actual, expected in zip(engine(x), run_onnx(proto, x.transpose(0, 2, 3, 1) if is_nhwc else x), strict=True):
            assert_close(actual, expected, 1e-4)


@pytest.mark.parametrize(
    ("file", "target"),
    [*((file, "host") for file in PUBLISHED), *((file, "portable") for file in PUBLISHED if file.startswith(PORTABLE))],
    ids=lambda name: name.split("/")[0],
)
def test_published_networks_match_on_photos(file, target):
    path = shared("models", "onnx", file)
    # The next test takes YuNet's further photos.
    count = 3 if file.startswith("yunet") else 12
    assert_matches_on_photos(netkiln.load(path, **PUBLISHED[file]), onnx.load(path), target, count)


@pytest.mark.parametrize("target", TARGETS)
def test_faint_scores_match_double_precision(target):
    """With no face in the photo, a whole output is below 3e-4, and ONNX Runtime's sigmoid is off by 5e-4 of that."""
    file = "yunet-n/yunet_n_320_320.onnx"
    model = netkiln.load(shared("models", "onnx", file), **PUBLISHED[file])
    engine, exact = netkiln.compile(model, target=target), TorchNetwork(model).eval().double()
    for sample in photos(model, 12):
        for actual, expected in zip(
            engine(*sample.inputs), exact(torch.tensor(sample.inputs[0]).double()), strict=True
        ):
            assert_close(actual, expected.detach().numpy(), 1e-4)


@pytest.mark.parametrize(("name", "target"), [("resnet18", "portable"), ("resnet18", "host"), ("resnet50", "host")])
def test_the_resnets_match_on_photos(name, target):
    try:
        model = netkiln.load(name)
    except zoo.OfflineError:
        pytest.skip("the weights cannot be downloaded")
    assert_matches_on_photos(model, model.to_proto(), target, 4)
