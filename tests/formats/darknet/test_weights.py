import struct

import numpy as np
import pytest
from formats.darknet.darknet_files import CONV, DETECTOR, image, outputs, read, write_cfg, write_weights

from netkiln.errors import ModelError, NetkilnWarning, UsageError
from netkiln.formats import darknet

from support import assert_close

pytestmark = pytest.mark.filterwarnings("error::netkiln.errors.NetkilnWarning")


@pytest.mark.parametrize(
    ("header", "transposed"),
    [
        (struct.pack("<3iQ", 0, 2, 0, 2**40), False),
        (struct.pack("<3iQ", 1, 0, 0, 0), False),
        (struct.pack("<3iI", 0, 1, 0, 7), False),
        (struct.pack("<3iQ", 1001, 0, 0, 7), True),
        (struct.pack("<3fI", 0.001, 0.9, 0.0005, 7), True),
    ],
)
def test_every_header_version_is_read(header, transposed, tmp_path):
    bias, weights = np.array([1.0, 2.0]), np.random.default_rng(0).normal(size=(2, 288))
    write_weights(tmp_path / "net.weights", [*bias, *(weights.T if transposed else weights).ravel()], header)
    model = read(write_cfg(tmp_path, "[connected] output=2 activation=linear"))
    assert_close(outputs(model)[0][0], weights @ image().ravel() + bias)


def test_a_partial_file_fills_the_first_layers_and_marks_the_rest(tmp_path):
    values = np.random.default_rng(0).uniform(0.1, 1, 248).astype(np.float32)
    model = read(write_cfg(tmp_path, DETECTOR), weights=write_weights(tmp_path / "net.conv.1", values))
    assert model.missing == {"conv_1": "weights"}
    assert np.array_equal(model.graph.initializers["conv_0.weights"].const_value.numpy().ravel(), values[32:])


def test_dontload_takes_no_bytes(tmp_path):
    write_weights(tmp_path / "net.weights", 8 + 8 * 8 * 9)
    model = read(write_cfg(tmp_path, f"{CONV} dontload=1 {CONV} batch_normalize=1 dontloadscales=1"))
    assert list(model.missing) == ["conv_0", "conv_1_bn"]


def test_without_weights_the_placeholders_follow_the_seed(tmp_path):
    cfg = write_cfg(tmp_path, DETECTOR)
    first, again, other = (outputs(read(cfg, seed=seed))[0] for seed in (1, 1, 2))
    assert list(read(cfg).missing) == ["conv_0", "conv_0_bn", "conv_1"]
    assert np.array_equal(first, again) and not np.allclose(first, other)


@pytest.mark.parametrize(
    ("floats", "problem", "reason"),
    [
        (248 + 12 * 9, r"ends inside layer 1 \(convolutional, .*net.cfg line 11\)", "fits classes=1, not classes=2"),
        (248 + 20 * 9, "goes on for 216 bytes after layer 1", "fits classes=5, not classes=2"),
        (374 - 24, "ends inside layer 1", "its batch norm folded"),
        (100, "ends inside layer 0", "may be cut short"),
        (375, "goes on for 4 bytes after layer 1", "a larger network"),
    ],
)
def test_weights_of_the_wrong_length_name_the_layer_and_the_reason(floats, problem, reason, tmp_path):
    write_weights(tmp_path / "net.weights", floats)
    sizes = f"The cfg needs 1,516 bytes and the file has {20 + 4 * floats:,}"
    with pytest.raises(ModelError, match=f"net.weights {problem}.*\n.*{sizes}.*{reason}"):
        read(write_cfg(tmp_path, DETECTOR))


def test_a_classifier_is_told_its_class_count_or_its_size(tmp_path):
    cfg = write_cfg(tmp_path, "[connected] output=5 [softmax]")
    with pytest.raises(ModelError, match="fits classes=3, not classes=5"):
        read(cfg, weights=write_weights(tmp_path / "three.weights", 3 * 289))
    with pytest.raises(ModelError, match="leave out `size`"):
        read(cfg, weights=write_weights(tmp_path / "five.weights", 5 * 289), size=(16, 16))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has only 0 bytes"),
        (b"<!DOCTYPE html>\n<html><head>", "is text"),
        (b"PK\3\4" + bytes(99), "a file of another kind"),
        (struct.pack("<3iQ374f", 0, 2, 5, 0, *[-1, 1] * 187), "does not belong to layer 0 .* 4 of 8 variances"),
    ],
)
def test_a_file_of_something_else_is_refused(content, message, tmp_path):
    (tmp_path / "net.weights").write_bytes(content)
    with pytest.raises(ModelError, match=message):
        read(write_cfg(tmp_path, DETECTOR))


@pytest.mark.parametrize(
    ("beside", "found"),
    [
        (["NET.WEIGHTS", "other.cfg"], True),
        (["net_best.weights", "other.cfg"], True),
        (["trained.weights", "._trained.weights"], True),
        (["trained.weights", "other.cfg"], False),
    ],
)
def test_the_one_obvious_weights_file_is_found(beside, found, tmp_path):
    for name in beside:
        write_weights(tmp_path / name, 374)
    assert bool(read(write_cfg(tmp_path, DETECTOR)).missing) != found


def test_several_snapshots_are_listed_and_none_is_guessed(tmp_path):
    for name in ("net_best.weights", "net_1000.weights"):
        write_weights(tmp_path / name, 374)
    with pytest.warns(NetkilnWarning, match="net_1000.weights, net_best.weights.*`weights`"):
        assert read(write_cfg(tmp_path, DETECTOR)).missing


VARIANCES = np.array([0, 1e-12, 1e-6])


@pytest.fixture
def tiny_variances(tmp_path):
    write_weights(tmp_path / "net.weights", [*[0.5] * 3, *[2] * 3, *[0.25] * 3, *VARIANCES, *np.eye(3).ravel()])
    return write_cfg(tmp_path, "[convolutional] filters=3 batch_normalize=1 activation=linear")


@pytest.mark.parametrize(
    ("dialect", "divisors"),
    [
        ("alexeyab", np.sqrt(VARIANCES + 1e-5)),
        ("opencv", np.sqrt(VARIANCES + 1e-6)),
        ("Redmon", np.sqrt(VARIANCES) + 1e-6),
    ],
)
def test_each_fork_has_its_own_batch_norm(dialect, divisors, tiny_variances, tmp_path):
    expected = 2 * (image() - 0.25) / divisors[:, None, None] + 0.5
    model = read(tiny_variances, dialect=dialect)
    same = read(darknet.write(model, tmp_path / "same.cfg")[0], dialect=dialect)
    folded = read(darknet.write(model, tmp_path / "folded.cfg", fold=True)[0])
    for each in (model, same, folded):
        assert_close(outputs(each)[0] * divisors[:, None, None], expected * divisors[:, None, None], 1e-6)


def test_tiny_variances_warn_unless_a_fork_is_chosen(tiny_variances):
    with pytest.warns(NetkilnWarning, match="3 batch-norm channel.*conv_0.*`dialect`"):
        model = read(tiny_variances)
    assert np.array_equal(outputs(model)[0], outputs(read(tiny_variances, dialect="alexeyab"))[0])
    with pytest.raises(UsageError, match="alexeyab, redmon, opencv"):
        read(tiny_variances, dialect="segnet")
