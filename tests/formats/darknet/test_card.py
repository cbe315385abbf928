import pytest
from formats.darknet.darknet_files import CONV, DETECTOR, NET, read, write_cfg, write_weights

from netkiln.errors import ModelError, NetkilnWarning
from netkiln.model import Decoding, Head, Preprocessing

pytestmark = pytest.mark.filterwarnings("error::netkiln.errors.NetkilnWarning")

DARKNET = Preprocessing(std=(255,), interpolation="darknet")
REGION = "[conv] filters=8 [region] classes=3 anchors=1.5,2"


def test_a_detector_gives_its_raw_heads_in_file_order(tmp_path):
    second = "[route] layers=0 [conv] filters=7 stride=2 [yolo] classes=2 num=3 mask=0 anchors=1,2,3,4,5,6"
    model = read(write_cfg(tmp_path, f"{DETECTOR} nms_kind=diounms {second} scale_x_y=2 new_coords=1"))
    assert model.output_shapes == {"conv_1": (1, 14, 8, 12), "conv_4_logistic": (1, 7, 4, 6)}
    heads = (
        Head(kind="yolo", anchors=[(3, 4), (5, 6)]),
        Head(kind="yolo", anchors=[(1, 2)], scale_xy=2, new_coords=True),
    )
    assert model.card.decoding == Decoding(layout="darknet", classes=2, heads=heads, nms="iou")
    assert (model.card.task, model.card.preprocessing) == ("detect", DARKNET)


@pytest.mark.parametrize(
    ("kind", "nms", "beta"), [("default", "iou", 0.6), ("greedynms", "diou", 0.6), ("diounms", "diou", 0.8)]
)
def test_the_nms_kind_is_darknets(kind, nms, beta, tmp_path):
    decoding = read(write_cfg(tmp_path, f"{DETECTOR} nms_kind={kind} beta_nms=.8")).card.decoding
    assert (decoding.nms, decoding.nms_beta) == (nms, beta)


@pytest.mark.parametrize(
    ("layers", "head"),
    [
        (f"{REGION} softmax=1", Head(kind="region", anchors=[(1.5, 2)], softmax=True)),
        ("[conv] filters=12 [Gaussian_yolo] classes=3 anchors=7,9", Head(kind="gaussian", anchors=[(7, 9)])),
        (
            "[conn] output=52 [detection] classes=3 side=2 num=2 sqrt=1",
            Head(kind="detection", side=2, boxes=2, sqrt=True),
        ),
    ],
)
def test_the_other_heads_are_described(layers, head, tmp_path):
    assert read(write_cfg(tmp_path, layers)).card.decoding == Decoding(
        layout="darknet", classes=3, heads=[head], nms="iou"
    )


def test_a_mask_past_num_uses_the_listed_anchors(tmp_path):
    with pytest.warns(NetkilnWarning, match="mask=1,2 goes past num"):
        model = read(write_cfg(tmp_path, DETECTOR.replace("num=3", "num=2")))
    assert model.card.decoding.heads[0].anchors == ((3, 4), (5, 6))
    write_weights(tmp_path / "net.weights", 374)
    with pytest.warns(NetkilnWarning, match="boxes cannot be decoded.*write num=3"):
        assert read(tmp_path / "net.cfg").card.decoding is None


def test_a_blank_line_may_hold_the_place_of_a_class(tmp_path):
    (tmp_path / "net.names").write_text("cat\n\ndog\n")
    assert read(write_cfg(tmp_path, REGION)).card.labels == ("cat", "1", "dog")


def test_a_class_tree_is_read_or_decoding_is_left_out(tmp_path):
    cfg = write_cfg(tmp_path, f"{REGION} softmax=1 tree=data/my.tree")
    with pytest.warns(NetkilnWarning, match="tree=data/my.tree was not found"):
        assert read(cfg).card.decoding is None
    (tmp_path / "my.tree").write_text("animal -1\ncat 0\ndog 0\n")
    assert read(cfg).card.decoding.heads[0].parents == (-1, 0, 0)


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ("classes=2", "classes=3", "layer 2 .* needs filters=16 in the layer before it, which gives 14"),
        ("mask=1,2", "mask=-1,2", "mask=-1,2 must count from 0"),
        ("4,5,6", "4,5", "has 5 numbers, and this head needs 6"),
    ],
)
def test_a_head_that_contradicts_itself_is_named(before, after, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        read(write_cfg(tmp_path, DETECTOR.replace(before, after)))


@pytest.mark.parametrize(
    ("net", "layers", "task", "changes"),
    [
        (f"{NET} letter_box=1", DETECTOR, "detect", {"resize": "letterbox"}),
        (NET, f"{CONV} [avgpool] [softmax] [cost]", "classify", {"resize": "crop"}),
        (NET.replace("=3", "=1"), CONV, None, {"channels": "gray"}),
    ],
)
def test_preprocessing_follows_the_cfg(net, layers, task, changes, tmp_path):
    card = read(write_cfg(tmp_path, layers, net)).card
    assert (card.task, card.preprocessing) == (task, DARKNET.replace(**changes))


NAMES = "red cell\r\nplatelet\r\n\r\n"


@pytest.mark.parametrize(
    "files",
    [
        {"net.names": NAMES, "other.names": "a\nb"},
        {"obj.NAMES": NAMES, "coco.names": "a\nb\nc", "model.onnx.data": "\0"},
        {"obj.data": "classes = 2\nnames = data/cells.list", "data/cells.list": NAMES},
    ],
)
def test_labels_are_found_beside_the_model(files, tmp_path):
    (tmp_path / "data").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert read(write_cfg(tmp_path, DETECTOR)).card.labels == ("red cell", "platelet")


@pytest.mark.parametrize(
    ("files", "warning"),
    [
        ({"a.names": NAMES, "b.names": "a\nb"}, "several lists of 2 names .*a.names, b.names"),
        ({"net.names": "a", "b.names": "a\nb"}, "net.names gives 1 name and .* has 2 classes"),
    ],
)
def test_doubtful_labels_are_not_guessed(files, warning, tmp_path):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.warns(NetkilnWarning, match=warning):
        assert read(write_cfg(tmp_path, DETECTOR)).card.labels == ()
