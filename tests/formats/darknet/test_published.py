"""Darknet's own cfg files, and models that other people trained."""

import cv2
import numpy as np
import pytest
from formats.darknet import torch_darknet
from formats.darknet.darknet_files import image, opencv_outputs, outputs, read

import netkiln
from netkiln.api.evaluate import evaluate
from netkiln.errors import ModelError, UnsupportedError
from netkiln.formats import darknet
from netkiln.ops import flops

from support import assert_close, shared

pytestmark = pytest.mark.filterwarnings(
    "error::netkiln.errors.NetkilnWarning",
    "ignore:.*(are not used|9k.tree was not found|variance below|goes past num|not scored)",
)

REFUSED = {
    "crnn.train": r"\[crnn\]",
    "gru": r"\[gru\]",
    "lstm.train": r"\[lstm\]",
    "rnn": r"\[rnn\]",
    "darknet53_448_xnor": r"\[convolutional\] with xnor=1",
    "yolov3-tiny_xnor": r"\[convolutional\] with xnor=1",
    "yolov4-tiny_contrastive": r"\[contrastive\]",
}
# Wider or deeper versions of others, with no section, key or activation of their own. They would double the time.
LARGER_VERSIONS = {
    *("resnet101", "resnext152-32x4d", "densenet201", "cd53paspp-gamma", "cspx-p7-mish", "cspx-p7-mish-omega"),
    *("yolov4_new", "yolov4-csp-swish", "yolov4-csp-x-mish", "yolov4-csp-x-swish", "yolov4x-mish"),
    *("yolov4-p5-frozen", "yolov4-p6", "yolov7x"),
}
# Where 64x32 will not do: a crop, unpadded layers, or a larger stride.
SIZES = {
    "alexnet": (99, 67),
    "cifar": (32, 32),
    "strided": (230, 226),
    "vgg-16": (230, 226),
    "yolov4-sam-mish-csp-reorg-bfm": (64, 64),
}
# The number of cfg files is not known until the tests run, so they are dealt out to a fixed number of tests.
PARTS = 8
# Each with its AP50 on the COCO sample.
TRAINED = {"yolo-fastest-1.1": 0.370, "yolo-fastest-1.1-xl": 0.450, "mobilenetv2-yolov3-nano-voc": 0.379}


def published(name):
    return shared("formats", "darknet", f"{name}.cfg")


def trained(name):
    cfg = next(shared("models", "darknet", name).glob("*.cfg"))
    return cfg, cfg.with_suffix(".weights")


def skier():
    photo = cv2.imread(str(shared("data", "coco", "images", "val2017", "000000000785.jpg")))
    return cv2.dnn.blobFromImage(photo, 1 / 255, (320, 320), swapRB=True)


@pytest.mark.parametrize("name", REFUSED)
def test_a_published_cfg_is_refused_by_its_section(name):
    with pytest.raises(UnsupportedError, match=rf"{name}.cfg line \d+\): {REFUSED[name]} is not supported"):
        read(published(name))


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_every_other_published_cfg_matches_pytorch(part, tmp_path, subtests):
    left_out = REFUSED.keys() | LARGER_VERSIONS
    cfgs = [cfg for cfg in sorted(shared("formats", "darknet").glob("*.cfg")) if cfg.stem not in left_out]
    assert cfgs[part::PARTS]
    weights = tmp_path / "seeded.weights"
    for cfg in cfgs[part::PARTS]:
        with subtests.test(cfg.stem):
            size = SIZES.get(cfg.stem, (64, 32))
            expected = torch_darknet.run(cfg.read_text(), image(*size), weights)
            model = read(cfg, weights=weights, size=size, dialect="alexeyab")
            weights.unlink()
            assert not model.missing
            for actual, wanted in zip(outputs(model), expected, strict=True):
                assert np.isfinite(wanted).all() and np.ptp(wanted) > 0.1 * np.abs(wanted).max()
                assert_close(actual, wanted)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["yolov4-tiny", "yolov3-tiny-prn", "enet-coco"])
def test_a_seeded_cfg_matches_opencv_before_and_after_folding(name, tmp_path):
    weights, x = tmp_path / "seeded.weights", image(96, 64)
    torch_darknet.run(published(name).read_text(), x, weights)
    model = read(published(name), weights=weights, size=(96, 64), dialect="opencv")
    for files in (darknet.write(model, tmp_path / "a.cfg", fold=fold) for fold in (False, True)):
        for actual, expected in zip(outputs(model), opencv_outputs(*files[:2], x, model), strict=True):
            assert_close(actual, expected)


@pytest.mark.parametrize(
    ("name", "side", "weight_bytes", "bflops"),
    [
        ("yolov3-tiny", 416, 35_434_956, 5.571),
        ("yolov4-tiny", 416, 24_251_276, 6.910),
        ("yolov7-tiny", 416, 24_967_560, 5.802),
        pytest.param("yolov3", 416, 248_007_048, 65.879, marks=pytest.mark.slow),
        pytest.param("yolov4", 608, 257_717_640, 128.459, marks=pytest.mark.slow),
        pytest.param("yolov4-csp", 512, 211_944_840, 77.003, marks=pytest.mark.slow),
    ],
)
def test_a_well_known_network_has_its_published_bytes_and_bflops(name, side, weight_bytes, bflops, tmp_path):
    with (tmp_path / "zeros.weights").open("wb") as file:
        file.write(np.array([0, 2, 5], "<i4").tobytes())
        file.truncate(weight_bytes)
    model = read(published(name), weights=tmp_path / "zeros.weights", size=(side, side))
    assert not model.missing
    assert round(sum(map(flops, model.graph)) / 1e9, 3) == bflops


def test_yolov4_tiny_names_the_class_count_of_other_weights(tmp_path):
    (tmp_path / "one.weights").write_bytes(np.array([0, 2, 5], "<i4").tobytes().ljust(23_521_316, b"\0"))
    with pytest.raises(ModelError, match=r"ends inside layer 35 .*line 262\)\n.*fits classes=1, not classes=80"):
        read(published("yolov4-tiny"), weights=tmp_path / "one.weights")


@pytest.mark.slow
@pytest.mark.parametrize("name", TRAINED)
def test_a_trained_model_matches_opencv_before_and_after_folding(name, tmp_path):
    (cfg, weights), x = trained(name), skier()
    like_opencv, model = read(cfg, dialect="opencv"), read(cfg)
    assert darknet.write(model, tmp_path / "same.cfg")[1].read_bytes() == weights.read_bytes()
    folded = darknet.write(model, tmp_path / "folded.cfg", fold=True)
    for ours, files in ((like_opencv, (cfg, weights)), (model, folded[:2])):
        for actual, expected in zip(outputs(ours, x), opencv_outputs(*files, x, ours), strict=True):
            assert_close(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "ap50"), TRAINED.items())
def test_a_trained_model_reproduces_its_ap50_as_compiled_c(name, ap50):
    # The reference figures are OpenCV's, with its epsilon, its resize and plain NMS.
    model = netkiln.load(*trained(name), dialect="opencv")
    card = model.card.replace(
        preprocessing=model.card.preprocessing.replace(interpolation="linear"),
        decoding=model.card.decoding.replace(nms="iou"),
    )
    engine, x = netkiln.compile(model.with_card(card), "native"), skier()
    for actual, expected in zip(engine(x), opencv_outputs(*trained(name), x, model), strict=True):
        assert_close(actual, expected)
    assert evaluate(engine, shared("data", "coco"), iou=0.45).metrics["ap50"] == pytest.approx(ap50, abs=0.01)
