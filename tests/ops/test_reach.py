"""The margin and the stride that are read from a graph, against what moving an image does to its output."""

import numpy as np
import pytest

import netkiln
from netkiln.ops.reach import reach_of

from support.onnx_text import onnx_model, run_onnx, weights

CONSTANTS = {
    "w3": weights(2, 2, 3, 3),
    "w4": weights(2, 2, 4, 4),
    "twice": [1.0, 1, 2, 2],
    "halved": [1.0, 1, 0.5, 0.5],
    "rim": [0, 0, 2, 2, 0, 0, 2, 2],
    "plane": weights(48, 48),
}


def graph(body, side=48):
    return onnx_model((1, 2, side, side), body, **{name: CONSTANTS[name] for name in CONSTANTS if name in body})


@pytest.mark.parametrize(
    "body",
    [
        "y = Conv<pads=[3,3,3,3], dilations=[3,3]>(x, w3)",
        'a = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(x, w3); y = ConvTranspose<strides=[2,2],pads=[1,1,1,1]>(a, w4)',
        "a = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(x); y = ConvTranspose<strides=[2,2]>(a, w3)",
        'a = Pad<mode="reflect">(x, rim); b = Conv(a, w3); y = Resize<mode="cubic">(b, , twice)',
        'a = Resize<mode="linear", antialias=1>(x, , halved); b = Resize<mode="linear">(a, , twice); y = Add(x, b)',
        "a = Conv<pads=[1,1,1,1]>(x, w3); s = SpaceToDepth<blocksize=4>(a); m = Softmax<axis=1>(s);"
        " y = DepthToSpace<blocksize=4>(m)",
    ],
)
def test_a_tile_equals_the_whole_beyond_its_margin(body):
    reach = reach_of(netkiln.load(graph(body)).graph)
    image, start = weights(1, 2, 80, 80), 3 * reach.stride
    (whole,) = run_onnx(graph(body, 80), image)
    (tile,) = run_onnx(graph(body), image[..., start : start + 48, start : start + 48].copy())
    first, side = int(start * reach.scale), tile.shape[-1]
    differs = np.abs(whole[..., first : first + side, first : first + side] - tile).max(axis=(0, 1))[side // 2] > 1e-5
    places = np.flatnonzero(differs)
    found = np.minimum(places + 1, side - places).max()
    assert found <= reach.margin <= 2 * found + 2


@pytest.mark.parametrize(
    "body",
    [
        "m = GlobalAveragePool(x); y = Mul(x, m)",
        "y = Add(x, plane)",
        "y = MatMul(x, plane)",
        "y = Softmax(x)",
        "y = Concat<axis=3>(x, x)",
        "t = Transpose<perm=[0,1,3,2]>(x); y = Add(x, t)",
        'y = Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, , twice)',
    ],
)
def test_what_depends_on_the_whole_image_or_on_the_place_has_no_reach(body):
    assert reach_of(netkiln.load(graph(body)).graph) is None
