"""GridSample, AffineGrid and LpPool, against ONNX Runtime and PyTorch."""

from itertools import product

import numpy as np
import pytest
import torch

import netkiln

from support import assert_close
from support.compiling import assert_compiled_like_onnx_runtime, with_answers
from support.onnx_text import onnx_model, weights

PADDINGS = "zeros", "border", "reflection"


def sampler(image, mode="linear", padding="zeros", aligned=0, places=(4, 5)):
    body = f'y = GridSample<mode="{mode}", padding_mode="{padding}", align_corners={aligned}>(x, grid)'
    return onnx_model(f"float{list(image)} x, float{[image[0], *places, 2]} grid", body)


def samplers():
    images = (1, 3, 5, 7), (2, 19, 4, 3), (1, 1, 1, 6), (3, 32, 9, 11)
    settings = product(("nearest", "linear", "cubic"), PADDINGS, (0, 1))
    grids = [
        onnx_model((2, len(size), len(size) + 1), f"y = AffineGrid<align_corners={aligned}>(x, s)", s=[2, 3, *size])
        for size, aligned in (((5, 18), 0), ((4, 3), 1), ((2, 3, 4), 0))
    ]
    pools = [
        onnx_model((2, 5, 7, 8), f"y = LpPool<p={power}, kernel_shape=[3,2], {options}>(x)")
        for power, options in enumerate(("dilations=[1,2]", "strides=[3,2], ceil_mode=1", "pads=[1,0,2,1]"), start=1)
    ]
    return [sampler(images[index % 4], *options) for index, options in enumerate(settings)] + grids + pools


@pytest.mark.slow
def test_every_mode_padding_and_alignment_is_compiled():
    assert_compiled_like_onnx_runtime(samplers())


def test_the_torch_engine_samples_alike():
    model, inputs, expected = with_answers(samplers())
    for actual, (_, wanted) in zip(netkiln.compile(model, "torch")(*inputs), expected, strict=True):
        assert_close(actual, wanted, 2e-5)


@pytest.mark.slow
def test_wild_coordinates_stay_inside_the_image():
    wild = [np.nan, np.inf, -np.inf, 3e38, -3e38, 2.0**31, -(2.0**31), 1e9, 0.25]
    grid = np.array([list(product(wild, wild))], np.float32).reshape(1, 9, 9, 2)
    model, _, _ = with_answers([sampler((1, 3, 5, 7), padding=padding, places=(9, 9)) for padding in PADDINGS])
    x = weights(1, 3, 5, 7, low=0.5)
    results = netkiln.compile(model)(*[x.reshape(1, -1), grid.reshape(1, -1)] * 3)
    for padding, y in zip(PADDINGS, results, strict=True):
        assert np.isnan(y[:, :, 0]).all() and np.isnan(y[:, :, :, 0]).all()
        if padding == "reflection":
            assert ((y[:, :, 1:, 1:] >= 0.5) & (y[:, :, 1:, 1:] <= 1)).all()
        else:
            near = torch.tensor(grid[:, 1:, 1:]).clamp(-9, 9)
            wanted = torch.nn.functional.grid_sample(torch.tensor(x), near, "bilinear", padding, False)
            assert_close(y[:, :, 1:, 1:], wanted.numpy(), 1e-6)


@pytest.mark.parametrize(
    ("proto", "reason"),
    [
        (sampler((1, 3, 5, 7), padding="wrap"), "padding_mode must be one of"),
        (onnx_model("float[1,3,5,7] x, float[1,4,4,3] g", "y = GridSample(x, g)"), "1x3x5x7, 1x4x4x3"),
        (onnx_model((1, 2, 2), "y = AffineGrid(x, s)", s=[1, 3, 4, 4]), "1 matrix of 2x3"),
    ],
)
def test_operands_that_do_not_fit_are_named(proto, reason):
    with pytest.raises(netkiln.NetkilnError, match=reason):
        netkiln.load(proto)
