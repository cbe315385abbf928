import json

import numpy as np
import onnx
import pytest

import netkiln

from support import assert_close
from support.onnx_text import assert_same, batch_norm, onnx_model, operators, run_onnx, saved, weights

BODY = "c = Conv(x, w); n = BatchNormalization(c, g, b, m, v); y = GlobalAveragePool(n)"
CFG = """[net]\nwidth=32\nheight=32\nchannels=3\n[convolutional]\nfilters=6\nsize=1\nstride=8\nbatch_normalize=1
activation=linear\n[yolo]\nmask=0\nanchors=8,8\nclasses=1\nnum=1\n"""


@pytest.fixture
def source(tmp_path):
    return saved(onnx_model((1, 3, 4, 4), BODY, 9, w=weights(2, 3, 1, 1), **batch_norm(2)), tmp_path / "in.onnx")


@pytest.mark.parametrize("flags", [[], ["--fold"]])
def test_onnx_is_written_with_its_card_and_folded_only_if_asked(cli, source, flags):
    output = source.with_name("out.onnx")
    outcome = cli("convert", source, "-o", output, "--std", "255", "--json", *flags)
    assert (outcome.code, json.loads(outcome.out)) == (0, {"files": [str(output)]})
    model = netkiln.load(output)
    assert_same(model, onnx.load(source))
    assert ("BatchNormalization" in operators(model)) == (not flags)
    assert model.card.preprocessing.std == (255,)


def test_decoding_a_classifier_gives_probabilities(cli, source):
    output, x = source.with_name("out.onnx"), weights(1, 3, 4, 4)
    assert cli("convert", source, "-o", output, "--decode", "--fold", "--task", "classify").code == 0
    powers = np.exp(run_onnx(onnx.load(source), x)[0].reshape(1, 2))
    assert_close(run_onnx(onnx.load(output), x)[0], powers / powers.sum())


def test_a_darknet_detector_goes_to_onnx_and_back_or_gains_nms(cli, tmp_path):
    cfg, plain, back, decoded = (tmp_path / name for name in ("a.cfg", "a.onnx", "b.cfg", "nms.onnx"))
    cfg.write_text(CFG)
    assert "--random-weights" in cli("convert", cfg, "-o", plain).err
    assert cli("convert", cfg, "-o", plain, "--random-weights").code == 0
    assert cli("convert", plain, "-o", back, "--fold").code == 0
    assert_same(netkiln.load(back), onnx.load(plain))
    assert cli("convert", plain, "-o", decoded, "--decode", "--max-boxes", "7").code == 0
    assert netkiln.load(decoded).output_shapes["boxes"] == (1, 7, 4)


def test_the_input_is_never_overwritten_by_accident(cli, source):
    ours, link = source.with_name("ours.onnx"), source.with_name("link.onnx")
    cli("convert", source, "-o", ours)
    link.symlink_to(ours)
    before = source.read_bytes(), ours.read_bytes()
    for read, written in ((source, source), (ours, ours), (link, ours), (ours, source)):
        outcome = cli("convert", read, "-o", written, "--fold")
        assert (outcome.code, "--force" in outcome.err) == (2, True)
    assert (source.read_bytes(), ours.read_bytes()) == before
    assert cli("convert", ours, "-o", ours, "--fold", "--force").code == 0
    assert ours.read_bytes() != before[1]


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("out.cfg", [], "read from Darknet"),
        ("out.prototxt", ["--decode"], "cannot hold decoding"),
        ("out.tflite", [], "End the name with"),
        ("out.onnx", ["--score", "0.5"], "only with --decode"),
    ],
)
def test_an_impossible_request_writes_nothing(cli, source, name, flags, message):
    outcome = cli("convert", source, "-o", source.with_name(name), *flags)
    assert (outcome.code, message in outcome.err) == (2, True)
    assert list(source.parent.iterdir()) == [source]
