import warnings

import numpy as np
import onnx_ir as ir
import pytest

import netkiln
from netkiln import zoo
from netkiln.errors import ModelError, NetkilnWarning, UnsupportedError
from netkiln.inspection.health import findings, looks_drawn, require_healthy
from netkiln.model.graph import MISSING
from netkiln.ops.builder import GraphBuilder

from support import shared


def trained(shape=(8, 8, 3, 3)):
    """Like trained weights: each filter has its own mean and strength."""
    random = np.random.default_rng(0)
    return random.normal(0, 0.1, shape) * random.uniform(0.5, 2, (shape[0], 1, 1, 1)) + 0.05 * random.normal(
        size=(shape[0], 1, 1, 1)
    )


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


WEIGHTS, ONES = trained(), np.ones(8)


def network(weights=WEIGHTS, variances=(ONES, ONES), scale=ONES, metadata=None):
    """Two layers of convolution and batch norm; the changes are to the first."""
    net = GraphBuilder("net")
    x = net.input("x", (1, 8, 8, 8))
    for index, (filters, gamma, variance) in enumerate(zip((weights, WEIGHTS), (scale, ONES), variances, strict=True)):
        x = net.op("Conv", x, filters, name=f"conv{index}", metadata=None if index else metadata)
        x = net.op("BatchNormalization", x, gamma, ONES, ONES, variance, name=f"bn{index}")
    return net.finish([x])


def found(model):
    return [(finding.layer, finding.kind, finding.severity) for finding in findings(model)]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, []),
        ({"weights": changed(WEIGHTS, (1, 2, 0, 0), np.nan)}, [("conv0", "non-finite", "error")]),
        ({"weights": changed(WEIGHTS, (1, 2, 0, 0), -np.inf)}, [("conv0", "non-finite", "error")]),
        ({"variances": (changed(ONES, 1, np.inf), ONES), "scale": ONES}, [("bn0", "non-finite", "error")]),
        ({"variances": (changed(ONES, 1, -1), ONES)}, [("bn0", "negative-variance", "error")]),
        ({"variances": (0 * ONES, 0 * ONES)}, [("bn0", "untrained", "error"), ("bn1", "untrained", "error")]),
        ({"variances": (ONES, 0 * ONES)}, [("bn1", "untrained", "error")]),
        (
            {"variances": (changed(ONES, 1, 0), ONES), "scale": changed(ONES, 1, 3e-3)},
            [("bn0", "zero-variance", "warning")],
        ),
        ({"weights": changed(WEIGHTS, 3, 0)}, [("conv0", "dead-channels", "warning")]),
        ({"scale": changed(ONES, 3, 0)}, [("conv0", "dead-channels", "warning")]),
        ({"weights": WEIGHTS * 1e6}, [("conv0", "fp16-range", "warning")]),
        ({"weights": WEIGHTS * 1e3, "scale": ONES * 1e3}, [("conv0", "fp16-range", "warning")]),
        ({"variances": (ONES * 1e5, ONES)}, [("bn0", "fp16-range", "warning")]),
        ({"scale": changed(ONES, 3, 100)}, [("conv0", "int8-range", "warning")]),
        ({"weights": 0 * WEIGHTS, "metadata": {MISSING: "weights"}}, [("conv0", "missing", "error")]),
    ],
)
def test_each_fault_is_found_in_its_layer_and_nowhere_else(changes, expected):
    assert found(network(**changes)) == expected


def test_a_branch_that_training_killed_is_not_untrained():
    model = network(weights=WEIGHTS * 1e-30, variances=(0 * ONES, ONES))
    assert found(model) == [("bn0", "zero-variance", "warning")]


def single(op, weights, channels=8, **attributes):
    net = GraphBuilder("single")
    return net.finish([net.op(op, net.input("x", (1, channels, 4, 4)), weights, name="layer", **attributes)])


def test_infinite_bounds_and_masks_are_healthy():
    assert found(single("Clip", -np.inf)) == []
    assert found(single("Add", np.array([0, 0, 0, -np.inf]))) == []
    assert found(single("Add", np.array([0, 0, 0, np.nan]))) == [("layer", "non-finite", "error")]


def test_a_transposed_convolutions_channels_are_its_outputs():
    weights = changed(trained((8, 3, 2, 2)), (slice(4, 8), 1), 0)
    (finding,) = findings(single("ConvTranspose", weights, group=2))
    assert finding.message.endswith("1 of 6")


def test_zero_weights_are_an_error_and_fresh_ones_a_warning():
    assert found(single("Conv", 0 * WEIGHTS))[0] == (None, "untrained", "error")
    assert found(single("Conv", np.random.default_rng(0).normal(size=(8, 8, 3, 3)))) == [(None, "untrained", "warning")]


@pytest.mark.parametrize("draw", ["standard_normal", "random"])
@pytest.mark.parametrize("shape", [(16, 27), (64, 9), (256, 2304), (10, 512)])
def test_initialisers_are_recognised(draw, shape):
    assert looks_drawn(getattr(np.random.default_rng(1), draw)(shape))


def test_seeded_weights_are_said_to_be_so():
    assert found(zoo.create("unet-2", pretrained=False)) == [(None, "seeded", "warning")]


def test_fp16_weights_are_read():
    net = GraphBuilder("half")
    x = net.op("Cast", net.input("x", (1, 8, 4, 4)), name="cast", to=ir.DataType.FLOAT16)
    model = net.finish([net.op("Conv", x, changed(WEIGHTS, (0, 0, 0, 0), np.inf).astype(np.float16), name="conv")])
    assert found(model) == [("conv", "non-finite", "error")]


@pytest.mark.parametrize(("scale", "kinds"), [(100, []), (0, ["dead-channels"]), (np.nan, ["non-finite"])])
def test_quantized_weights_are_read_in_their_true_scale(scale, kinds):
    net = GraphBuilder("int8")
    integers = (WEIGHTS * 100).astype(np.int8)
    weights = net.op("DequantizeLinear", integers, changed(ONES, 2, scale), name="weights", axis=0)
    model = net.finish([net.op("Conv", net.input("x", (1, 8, 4, 4)), weights, name="conv")])
    assert [(layer, kind) for layer, kind, _ in found(model)] == [("conv", kind) for kind in kinds]


def test_an_error_stops_work_and_names_the_layers():
    with pytest.raises(ModelError, match=r"bn0.*untrained.*bn1"):
        require_healthy(network(variances=(0 * ONES, 0 * ONES)))


def test_ranges_are_findings_but_no_warnings_before_their_cure():
    model = network(weights=WEIGHTS * 1e6)
    assert ("conv0", "fp16-range", "warning") in found(model)
    with warnings.catch_warnings(action="error"):
        require_healthy(model)


@pytest.mark.parametrize("weights", [changed(WEIGHTS, 3, 0), WEIGHTS * 1e-30])
def test_what_training_killed_is_a_finding_but_no_warning(weights):
    model = network(weights=weights, variances=(changed(ONES, 3, 0), ONES))
    assert ("bn0", "zero-variance", "warning") in found(model)
    with warnings.catch_warnings(action="error"):
        require_healthy(model)


def test_a_layer_of_zeros_gets_a_warning():
    with pytest.warns(NetkilnWarning, match="every weight is zero in conv0\n"):
        require_healthy(network(weights=0 * WEIGHTS))


@pytest.mark.slow
def test_trained_networks_have_no_errors_and_do_not_look_untrained():
    paths = [path for kind in ("onnx/*/*.onnx", "*/*/*.cfg", "*/*/*.prototxt") for path in shared("models").glob(kind)]
    inspected = 0
    for path in paths:
        try:
            model = netkiln.load(path)
        except UnsupportedError:  # The folder also holds networks with layers that netkiln lacks.
            continue
        assert not [item for item in found(model) if item[1] == "untrained" or item[2] == "error"], path
        inspected += 1
    assert inspected >= 13
