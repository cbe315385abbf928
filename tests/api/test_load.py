import subprocess
import sys

import numpy as np
import pytest

import netkiln
from netkiln.engines.choose import require_weights
from netkiln.errors import ModelError, NetkilnError, UsageError
from netkiln.model import Card, Decoding, Preprocessing
from netkiln.ops.builder import GraphBuilder

from support.onnx_text import onnx_model, saved, weights

CFG = "[net]\nwidth=8\nheight=8\nchannels=3\n[convolutional]\nfilters=2\nsize=1\nactivation=linear\n"


def classifier(channels=3):
    body = "c = Conv(x, w); p = GlobalAveragePool(c); y = Flatten(p)"
    return onnx_model((1, channels, 4, 4), body, w=weights(2, channels, 1, 1))


def test_nothing_is_guessed():
    assert netkiln.load(classifier()).card == Card(task="raw")
    for flags in ({"resize": "crop"}, {"channels": "bgr"}):
        with pytest.raises(UsageError, match="does not say how its pixels are scaled"):
            netkiln.load(classifier(), **flags)


def test_a_preset_keeps_each_colour_s_figures_whoever_says_that_blue_comes_first():
    card = Card(preprocessing=Preprocessing(channels="bgr"))
    for model, told in ((classifier(), card), (netkiln.load(classifier(), card=card), None)):
        found = netkiln.load(model, card=told, preprocess="imagenet").card.preprocessing
        assert found.channels == "bgr"
        assert found.mean == pytest.approx([255 * 0.406, 255 * 0.456, 255 * 0.485])
        assert found.std == pytest.approx([255 * 0.225, 255 * 0.224, 255 * 0.229])


def test_a_network_of_one_channel_takes_grey():
    assert netkiln.load(classifier(1), std=255).card.preprocessing == Preprocessing(channels="gray", std=(255,))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("card.json", '{"task": "classify", "preprocessing": {"mean": [1, 2, 3], "resize": "crop"}}'),
        ("card.yaml", "\ufefftask: classify\r\npreprocessing:\r\n  mean: [1, 2, 3]\r\n  resize: crop\r\n"),
    ],
)
def test_arguments_override_the_card_which_overrides_the_model(name, text, tmp_path):
    (tmp_path / name).write_text(text, encoding="utf-8")
    model = netkiln.load(classifier(), task="segment", labels=["a", "b"], std=9)
    card = netkiln.load(model, card=tmp_path / name, resize="letterbox").card
    expected = Preprocessing(mean=(1, 2, 3), std=(9,), resize="letterbox")
    assert card == Card(task="classify", labels=("a", "b"), preprocessing=expected)


def test_labels_come_from_a_file_as_people_save_it(tmp_path):
    (tmp_path / "labels.txt").write_bytes(b"\xef\xbb\xbfcat \r\n\r\nbig dog")
    assert netkiln.load(classifier(), labels=tmp_path / "labels.txt").card.labels == ("cat", "big dog")


def test_labels_of_the_wrong_count_are_refused():
    with pytest.raises(UsageError, match="3 labels, and net has 2 classes"):
        netkiln.load(classifier(), labels=["a", "b", "c"])
    with pytest.raises(UsageError, match="has 80 classes"):
        netkiln.load(classifier(), labels=["a"], card=Card(decoding=Decoding(layout="yolox", classes=80)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"std": 0}, "std"),
        ({"mean": (1, 2)}, "one for each channel"),
        ({"std": 255, "channels": "gray"}, "takes 3 channel"),
        ({"task": "draw"}, "task"),
        ({"size": (0, 4)}, "not a size"),
        ({"size": "4x4"}, "not a size"),
        ({"weights": "other.weights"}, "own weights"),
        ({"card": "absent.json"}, "absent.json does not exist"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(NetkilnError, match=message):
        netkiln.load(classifier(), **options)


@pytest.mark.parametrize(("source", "message"), [("resnet19", "zoo"), ("a.onnx", "does not exist"), (7, "not a model")])
def test_what_is_no_model_is_named(source, message):
    with pytest.raises(NetkilnError, match=message):
        netkiln.load(source)


@pytest.mark.filterwarnings("ignore::netkiln.errors.NetkilnWarning")
def test_missing_weights_are_required_or_seeded(tmp_path):
    (tmp_path / "a.cfg").write_text(CFG)
    with pytest.raises(ModelError, match=r"(?s)no weights for 1 layer.*random_weights=True"):
        require_weights(netkiln.load(tmp_path / "a.cfg"))
    assert not netkiln.load(tmp_path / "a.cfg", random_weights=True).missing


def test_a_shape_error_from_any_importer_names_the_file_and_the_nearest_sizes(monkeypatch):
    def read(path, options):
        builder = GraphBuilder("net")
        x = builder.input("x", [1, 3, *(options.size or (8, 8))])
        small = builder.op("MaxPool", x, name="pool", kernel_shape=[2, 2], strides=[2, 2])
        large = builder.op("Resize", small, None, np.array([1, 1, 2.0, 2.0]), name="up")
        return builder.finish([builder.op("Add", x, large, name="skip")])

    monkeypatch.setattr("netkiln.formats.read", read)
    with pytest.raises(ModelError, match=r"(?s)a\.cfg.*layer skip.*8x8 and 10x10"):
        netkiln.load("a.cfg", size=(9, 9))


@pytest.mark.slow
def test_loading_a_file_never_imports_torch(tmp_path):
    script = "import sys, netkiln; netkiln.load(sys.argv[1]); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script, saved(classifier(), tmp_path / "a.onnx")]).returncode == 0


@pytest.mark.parametrize(("text", "labels"), [("cat\r\ndog", ("cat", "dog")), ("a\nb\nc", ()), ("\0", ())])
def test_labels_beside_an_onnx_file_are_taken_only_if_they_fit(tmp_path, text, labels):
    netkiln.load(classifier()).save(tmp_path / "model.onnx")
    (tmp_path / "labels.txt").write_text(text)
    assert netkiln.load(tmp_path / "model.onnx").card.labels == labels
