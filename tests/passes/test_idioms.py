"""The graphs are those that PyTorch's exporters write. ONNX Runtime on them, or numpy, gives the expected values."""

import numpy as np
import pytest

import netkiln
from netkiln.errors import ModelError
from netkiln.passes.size import set_size

from support import assert_close
from support.onnx_text import loaded, onnx_model, operators, run_onnx, simplified, weights

UNPOOL = """
p, i = MaxPool<kernel_shape=[{k},{k}], strides=[2,2], pads=[{p},{p},{p},{p}]>(x)
same, every = MaxPool<kernel_shape=[1,1]>(x); first = Slice(every, starts, ends, axes); local = Sub(i, first)
counted = Add(local, planes); listed = Reshape(counted, flat); places = Unsqueeze(listed, flat)
doubled = Add(p, p); values = Reshape(doubled, flat); filled = ScatterND(zeros, places, values)
y = Reshape(filled, shape)"""


def unpooling(height, width, k=2, p=0, **changed):
    constants = {"starts": [0, 0], "ends": [1, 1], "axes": [2, 3], "flat": [-1], "shape": [1, 3, height, width]}
    constants |= {"planes": np.arange(3).reshape(1, 3, 1, 1) * height * width, "zeros": np.zeros(3 * height * width)}
    return onnx_model((1, 3, height, width), UNPOOL.format(k=k, p=p), **constants | changed)


@pytest.mark.parametrize("case", [(8, 6), (9, 7), (9, 6, 3, 1), (8, 7, 3, 0)])
def test_a_scatter_at_a_poolings_indices_is_unpooling(case):
    assert operators(loaded(unpooling(*case))) == ["MaxPool", "Add", "MaxUnpool"]


@pytest.mark.parametrize("change", [{"zeros": np.ones(144)}, {"planes": np.array([96, 48, 0]).reshape(3, 1, 1)}])
def test_another_scatter_is_not_unpooling(change):
    assert "MaxUnpool" not in operators(loaded(unpooling(8, 6, **change)))


def test_unpooling_follows_the_size_from_even_to_odd():
    x = weights(1, 3, 11, 9)
    (expected,) = run_onnx(unpooling(11, 9), x)
    for model in netkiln.load(unpooling(8, 6), size=(9, 11)), set_size(netkiln.load(unpooling(8, 6)), (9, 11)):
        assert_close(run_onnx(model.to_proto(), x)[0], expected)


def windows(length, count):
    starts, ends = np.arange(count) * length // count, np.ceil(np.arange(1, count + 1) * length / count).astype(int)
    return starts, ends


def adaptive_average(height, width, rows, columns, shift=0):
    """Every window is gathered at the largest length, and what lies beyond its own end is zeroed."""
    (top, bottom), (left, right) = windows(height, rows), windows(width, columns)
    down = (top[:, None] + np.arange(max(bottom - top)))[:, :, None, None]
    across = left[:, None] + np.arange(max(right - left))
    places = np.stack(np.broadcast_arrays(np.minimum(down, height - 1), np.minimum(across + shift, width - 1)), -1)
    beyond = (down >= bottom[:, None, None, None]) | (across >= right[:, None])
    body = "t = Transpose<perm=[2,3,0,1]>(x); g = GatherND(t, places); v = Transpose<perm=[4,5,0,1,2,3]>(g)"
    body += "; m = Where(beyond, zero, v)"
    taps = list(np.ndindex(places.shape[1], places.shape[3]))
    for n, (i, j) in enumerate(taps):
        body += f"; r{n} = Gather<axis=3>(m, n{i}); c{n} = Gather<axis=4>(r{n}, n{j})"
        body += f"; s{n} = Add(s{n - 1}, c{n})" if n else "; s0 = Identity(c0)"
    numbers = {f"n{n}": n for n in range(max(map(max, taps)) + 1)}
    counts = np.outer(bottom - top, right - left).astype(float)
    body += f"; y = Div(s{len(taps) - 1}, counts)"
    return onnx_model((1, 2, height, width), body, places=places, beyond=beyond, zero=0.0, counts=counts, **numbers)


@pytest.mark.parametrize("case", [(7, 5, 3, 2), (8, 7, 5, 3), (5, 8, 3, 6), (2, 3, 5, 4)])
def test_gathered_windows_are_average_pooling(case):
    found = operators(loaded(adaptive_average(*case)))
    assert set(found) <= {"Slice", "AveragePool", "Concat"}
    assert (found == ["AveragePool"]) == (case == (7, 5, 3, 2))


def test_other_windows_stay_gathered():
    assert "GatherND" in operators(loaded(adaptive_average(5, 5, 3, 3, shift=1)))


@pytest.mark.parametrize("size", [(6, 6), (4, 11)])
def test_adaptive_pooling_follows_the_size_also_once_saved(size):
    x, proto = weights(1, 2, *size[::-1]), adaptive_average(8, 5, 3, 3)
    (expected,) = run_onnx(adaptive_average(*size[::-1], 3, 3), x)
    for source in proto, netkiln.load(proto).to_proto():
        assert_close(run_onnx(netkiln.load(source, size=size).to_proto(), x)[0], expected)


def assignment(*grid, reduction="none"):
    places = np.stack(np.meshgrid(*grid, indexing="ij"), -1)
    shape = [*places.shape[:-1], *(2, 4, 20)[len(grid) :]]
    body = f'y = ScatterND<reduction="{reduction}">(x, places, new)'
    return onnx_model(f"float[2,4,20] x, float{shape} new", body, places=places)


@pytest.mark.parametrize(
    ("grid", "expected"),
    [
        (([0, 1], [0, 1, 2, 3], [0, 1]), ["Slice", "Concat"]),
        (([0, 1], [-2]), ["Slice", "Slice", "Concat"]),
        (([1], [1, 3], [18, 19]), None),
        (([0, 1], [0, 1, 2, 3], range(1, 20, 2)), ["Concat", "Gather"]),
        (([0, 1],), ["Identity"]),
    ],
)
def test_a_scatter_to_a_grid_is_slices_and_a_concat(grid, expected):
    found = operators(loaded(assignment(*grid)))
    assert found == expected if expected else set(found) == {"Slice", "Concat"}


@pytest.mark.parametrize("proto", [assignment([1, 0]), assignment([1], reduction="add")])
def test_a_scatter_that_reorders_or_adds_stays(proto):
    assert operators(loaded(proto)) == ["ScatterND"]


def test_an_assignment_needs_no_transposes():
    body = """t = Transpose<perm=[2,0,1]>(x); s = ScatterND(t, places, new); b = Transpose<perm=[1,2,0]>(s)
    y = ScatterElements<axis=1>(b, row, zeros)"""
    constants = {"places": [[1], [2]], "new": weights(2, 2, 3), "zeros": np.zeros((2, 1, 5))}
    model = simplified(onnx_model((2, 3, 5), body, row=np.full((2, 1, 5), 2), **constants))
    assert set(operators(model)) == {"Slice", "Concat"}


def test_an_assignment_takes_only_sizes_that_keep_its_axis():
    body = """t = Transpose<perm=[3,1,2,0]>(x); old = Slice(t, start, end); new = Neg(old)
    s = ScatterND(t, places, new); y = Transpose<perm=[3,1,2,0]>(s)"""
    proto, x = onnx_model((1, 3, 6, 8), body, start=[-2], end=[99], places=[[6], [7]]), weights(1, 3, 9, 8)
    expected = np.concatenate([x[..., :6], -x[..., 6:]], axis=3)
    for source in proto, netkiln.load(proto).to_proto():
        assert_close(run_onnx(netkiln.load(source, size=(8, 9)).to_proto(), x)[0], expected)
        with pytest.raises(ModelError, match="fixed positions on an axis of 8"):
            netkiln.load(source, size=(12, 6))
