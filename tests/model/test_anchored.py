"""A cfg's settings for training, as they travel in the Model."""

import dataclasses
import json

import onnx
import pytest

import netkiln
from netkiln.data.datasets import Classes
from netkiln.errors import ModelError, UnsupportedError
from netkiln.formats import darknet
from netkiln.model.anchored import YoloHead, trained_heads, training_of, with_anchors
from netkiln.passes import simplify
from netkiln.training.detection.anchored.heads import fit_heads

from support import toys
from support.detectors import small_detector
from support.onnx_text import saved

ANCHORS = ((8, 8), (14, 14), (22, 22), (34, 34))
KEYS = "iou_loss=ciou max_delta=5 scale_x_y=1.1 counters_per_class=5,9"
LOSS = {"iou_loss": "ciou", "max_delta": 5, "scale_x_y": 1.1, "counters_per_class": (5, 9)}
HEADS = [YoloHead(ANCHORS, (2, 3), **LOSS), YoloHead(ANCHORS, (0, 1), **LOSS)]


def detector(folder, head=KEYS, **keys):
    return netkiln.load(small_detector(folder, head=head, **keys), random_weights=True)


def written(model, folder):
    return darknet.write(model, folder / "out" / "new.cfg", force=True)[0]


def test_settings_need_no_cfg_text_and_survive_passes_and_files(tmp_path):
    model = dataclasses.replace(detector(tmp_path, net="flip=0 hue=.01", stem="stopbackward=1"), source=None)
    simplify(netkiln.load(model, size=96)).save(tmp_path / "a.onnx")
    again = netkiln.load(tmp_path / "a.onnx")
    assert trained_heads(again) == HEADS
    known, _ = training_of(again)
    assert (known.flip, known.hue, known.freeze) == (False, 0.01, ("conv_0", "conv_0_bn", "conv_1", "conv_1_bn"))


def test_a_file_that_has_only_the_cfg_text_gets_its_settings_when_it_is_loaded(tmp_path):
    proto = detector(tmp_path, net="flip=0").to_proto()
    del proto.graph.metadata_props[:]
    old = netkiln.load(saved(proto, tmp_path / "old.onnx"))
    assert trained_heads(old) == HEADS
    assert not training_of(old)[0].flip


def test_each_head_keeps_its_own_list_with_the_anchors_in_no_mask(tmp_path):
    cfg = small_detector(tmp_path)
    cfg.write_text(cfg.read_text().replace("num=4\nanchors=8,8,14,14,", "num=5\nanchors=7,7,14,14,", 1))
    cfg.write_text(cfg.read_text().replace("34,34", "34,34,50,60", 1))
    first, second = trained_heads(netkiln.load(cfg))
    assert (first.anchors, second.anchors) == (((7, 7), *ANCHORS[1:], (50, 60)), ANCHORS)


def test_a_change_to_the_card_reaches_every_loss_and_the_written_cfg(tmp_path):
    model = detector(tmp_path)
    coarse, fine = model.card.decoding.heads
    heads = coarse.replace(anchors=((20, 21), (40, 41)), scale_xy=1.2), fine
    model = model.with_card(model.card.replace(decoding=model.card.decoding.replace(heads=heads)))
    assert [head.anchors for head in trained_heads(model)] == [(*ANCHORS[:2], (20, 21), (40, 41))] * 2
    again = netkiln.load(written(model, tmp_path))
    assert (again.card.decoding.heads, trained_heads(again)) == (heads, trained_heads(model))


def test_new_classes_and_anchors_reach_the_cfg_by_way_of_an_onnx_file(cli, tmp_path):
    model, new = detector(tmp_path), ((3, 4), (5, 6.5), (7, 8), (9, 10))
    with_anchors(fit_heads(model, Classes.numbered(3))[0], [new, new]).save(tmp_path / "a.onnx")
    assert netkiln.load(tmp_path / "a.onnx").source == model.source
    assert cli("convert", tmp_path / "a.onnx", "-o", tmp_path / "a.cfg").code == 0
    lines = (tmp_path / "a.cfg").read_text().split()
    assert [lines.count(line) for line in ("classes=3", "filters=16", "anchors=3,4,5,6.5,7,8,9,10")] == [2, 3, 2]
    assert trained_heads(model) == HEADS


@pytest.mark.parametrize(
    ("keys", "error", "message"),
    [
        ("map=coco9k.map", UnsupportedError, "line 38: map=coco9k.map is not supported in training"),
        ("counters_per_class=1,2,3", ModelError, "for each of the 2 classes"),
    ],
)
def test_a_list_of_classes_stops_training_until_there_are_other_classes(tmp_path, keys, error, message):
    same, _ = fit_heads(detector(tmp_path, keys), Classes.numbered(2))
    with pytest.raises(error, match=message):
        trained_heads(same)
    assert keys in written(same, tmp_path).read_text()
    back, _ = fit_heads(fit_heads(same, Classes.numbered(3))[0], Classes.numbered(2))
    assert not trained_heads(back)[0].counters_per_class
    assert keys not in written(back, tmp_path).read_text()


@pytest.mark.parametrize("keys", ["iou_loss=siou", "ignore_thresh=high", "iou_loss=\udcb5"])
def test_an_invalid_loss_stops_training_alone(tmp_path, keys):
    cfg = small_detector(tmp_path, head="KEYS")
    cfg.write_bytes(cfg.read_bytes().replace(b"KEYS", keys.encode(errors="surrogateescape")))
    netkiln.load(cfg, random_weights=True).save(tmp_path / "a.onnx")
    model = netkiln.load(tmp_path / "a.onnx")
    netkiln.compile(model, "reference").predict(toys.noise(0))
    assert keys.split("=")[0].encode() in written(model, tmp_path).read_bytes()
    with pytest.raises(ModelError, match=r"^small\.cfg line 38: " + keys.split("=")[0]):
        fit_heads(model, Classes.numbered(2))


def test_heads_in_another_order_lose_their_settings(tmp_path):
    model = detector(tmp_path)
    assert trained_heads(netkiln.load(model, outputs=list(model.output_shapes))) == HEADS
    swapped = netkiln.load(model, outputs=list(model.output_shapes)[::-1]).with_card(model.card)
    with pytest.raises(UnsupportedError, match="not a whole Darknet detector"):
        trained_heads(swapped)


@pytest.mark.parametrize(
    "head", [{"mask": "all"}, {"mask": [0]}, {"mask": [2, 9]}, {"loss": {"iou_loss": "siou"}}, {"loss": {"new": 1}}]
)
def test_damaged_settings_are_named(tmp_path, head):
    proto = detector(tmp_path).to_proto()
    (text,) = (entry.value for entry in proto.graph.metadata_props if entry.key == "netkiln.anchored")
    fields = json.loads(text)
    fields["heads"][0] |= head
    onnx.helper.set_metadata_props(proto.graph, {"netkiln.anchored": json.dumps(fields)})
    with pytest.raises(ModelError, match=r"small: .* netkiln\.anchored"):
        trained_heads(netkiln.load(proto))
