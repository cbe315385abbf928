import numpy as np
import pytest

import netkiln
from netkiln.inspection.cost import layer_costs, peak_activation_bytes
from netkiln.ops import flops
from netkiln.ops.builder import GraphBuilder

from support import shared


@pytest.mark.parametrize(
    ("op", "shape", "constants", "attributes", "expected"),
    [
        ("Conv", (1, 6, 8, 8), [(4, 3, 3, 3), (4,)], {"group": 2, "strides": [2, 2]}, 2 * (4 * 3 * 3) * (3 * 3 * 3)),
        ("ConvTranspose", (1, 6, 5, 5), [(6, 2, 4, 4)], {"group": 3, "strides": [2, 2]}, 2 * 6 * 25 * 2 * 16),
        ("Gemm", (1, 7), [(5, 7)], {"transB": 1}, 2 * 7 * 5),
        ("Gemm", (7, 2), [(7, 5)], {"transA": 1}, 2 * 2 * 7 * 5),
        ("MatMul", (1, 4, 3, 7), [(7, 5)], {}, 2 * 4 * 3 * 7 * 5),
        ("MaxPool", (1, 2, 6, 6), [], {"kernel_shape": [3, 3]}, 2 * 16 * 9),
        ("AveragePool", (1, 2, 6, 6), [], {"kernel_shape": [3, 3]}, 2 * 2 * 16 * 9),
        ("GlobalAveragePool", (1, 2, 6, 6), [], {}, 2 * 72),
        ("Softmax", (1, 10), [], {}, 30),
        ("Add", (1, 10), [(10,)], {}, 0),
        ("Relu", (1, 10), [], {}, 0),
    ],
)
def test_flops_of_one_layer(op, shape, constants, attributes, expected):
    net = GraphBuilder("one")
    assert flops(net.node(op, net.input("x", shape), *map(np.ones, constants), name="layer", **attributes)) == expected


def test_a_skip_stays_in_memory_until_its_sum():
    net = GraphBuilder("skip")
    x = net.input("x", (1, 100))
    wide = net.op("MatMul", x, np.ones((100, 300)), name="widen")
    narrow = net.op("MatMul", wide, np.ones((300, 100)), name="narrow")
    model = net.finish([net.op("Add", narrow, x, name="sum")])
    assert peak_activation_bytes(model) == 4 * (100 + 300 + 100)
    assert layer_costs(model)[-1].flops == 100


def test_shared_weights_count_once_and_shapes_and_bounds_not_at_all():
    net = GraphBuilder("shared")
    weights = net.constant("w", np.ones((4, 4)))
    x = net.op("MatMul", net.op("MatMul", net.input("x", (1, 4)), weights, name="a"), weights, name="b")
    x = net.op("Clip", net.op("Add", x, np.ones(4), name="bias"), 0.0, 6.0, name="clip")
    model = net.finish([net.op("Reshape", x, np.array([2, 2]), name="reshape")])
    assert [layer.parameters for layer in layer_costs(model)] == [16, 0, 4, 0, 0]


def test_quantized_weights_count_for_their_layer_at_their_stored_size():
    net = GraphBuilder("int8")
    weights = net.op("DequantizeLinear", np.ones((8, 3, 1, 1), np.int8), 0.1, name="weights")
    (layer,) = layer_costs(net.finish([net.op("Conv", net.input("x", (1, 3, 2, 2)), weights, name="conv")]))
    assert (layer.name, layer.parameters, layer.weight_bytes, layer.flops) == ("conv", 24, 24, 2 * 24 * 4)


@pytest.mark.parametrize(
    ("name", "side", "billions"),
    [
        ("yolov3-tiny", 416, 5.571),
        ("yolov4-tiny", 416, 6.910),
        ("yolov7-tiny", 416, 5.802),
    ],
)
def test_darknets_own_totals_are_reproduced(name, side, billions):
    model = netkiln.load(shared("formats/darknet", f"{name}.cfg"), size=(side, side))
    assert round(sum(map(flops, model.graph)) / 1e9, 3) == billions
