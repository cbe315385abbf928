"""Whole runs from Darknet's files."""

import json
import struct

import cv2
import numpy as np
import pytest
import torch

import netkiln
from netkiln.engines.torch import TorchNetwork
from netkiln.errors import DataError, ModelError
from netkiln.formats import darknet
from netkiln.model.anchored import trained_heads
from netkiln.model.graph import constant_of
from netkiln.tasks.samples import prepare_image
from netkiln.training.detection.anchored.objective import detection_loss

from support import assert_close, toys
from support.detectors import block_photos, small_detector

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::netkiln.NetkilnWarning")]
PLAIN = "flip=0 batch=8"


@pytest.fixture(scope="module")
def blocks(tmp_path_factory):
    return block_photos(tmp_path_factory.mktemp("blocks"))


def weights_of(model):
    return {name: constant_of(value) for name, value in netkiln.load(model).graph.initializers.items()}


def with_weights(folder, **keys):
    """A three-class cfg with seeded weights beside it."""
    cfg = small_detector(folder, classes=3, **keys)
    darknet.write(netkiln.load(cfg, random_weights=True), folder / "start" / "small.cfg")
    return folder / "start" / "small.cfg"


def test_a_cfg_learns_other_classes_and_opencv_runs_the_result(cli, blocks, tmp_path):
    net = f"{PLAIN} subdivisions=2 learning_rate=.01 burn_in=10 max_batches=120 policy=steps steps=90 scales=.2"
    cfg, run = small_detector(tmp_path, net=net, head="jitter=0 ignore_thresh=.7"), tmp_path / "run"
    outcome = cli("train", cfg, "--data", blocks, "-o", run, "--threads", 1, "--json")
    assert "resized to the data's 3" in outcome.err
    assert json.loads(outcome.out)["metrics"]["ap50"] > 0.9
    assert struct.unpack_from("<3iQ", (run / "last.weights").read_bytes()) == (0, 2, 5, 120 * 8)

    best = netkiln.load(run / "best.onnx")
    assert netkiln.load(run / "best.cfg").card == best.card
    x, _ = prepare_image(blocks / "images" / "val" / "0.png", best)
    opencv = cv2.dnn.readNetFromDarknet(str(run / "best.cfg"), str(run / "best.weights"))
    opencv.setInput(x)
    for actual, expected in zip(
        opencv.forward(list(best.output_shapes)), netkiln.compile(best, "reference")(x), strict=True
    ):
        assert_close(actual, expected, 1e-2)


def test_two_steps_are_darknets_update(blocks, tmp_path):
    """v += delta - decay * batch * w; w += rate * v / batch; v *= momentum."""
    net = f"{PLAIN} subdivisions=2 learning_rate=.002 momentum=.8 decay=.3 max_batches=2"
    cfg = with_weights(tmp_path, net=net, head="jitter=0 iou_loss=ciou iou_normalizer=.07")
    netkiln.train(cfg, blocks, tmp_path / "run", order="listed", precision="fp32", threads=1)

    model = netkiln.load(cfg)
    network, heads = TorchNetwork(model).train(), trained_heads(model)
    names = [str(number) for number in range(8)]
    photos = [cv2.imread(str(blocks / "images" / "train" / f"{name}.png"))[..., ::-1] for name in names]
    images = torch.tensor(np.stack([cv2.resize(photo, (64, 64)) for photo in photos]) / 255).float().permute(0, 3, 1, 2)
    truths = torch.tensor(np.stack([np.loadtxt(blocks / "labels" / "train" / f"{name}.txt") for name in names]))
    learned = [weight for weight in network.weights if weight.role != "statistic"]
    velocities = [0] * len(learned)
    for _ in range(2):
        network.zero_grad()
        for part in (slice(4), slice(4, 8)):
            (4 * detection_loss(network(images[part]), truths[part], heads, (64, 64))).backward()
        for place, weight in enumerate(learned):
            tensor = network.tensor(weight)
            velocities[place] += -tensor.grad - (weight.role == "kernel") * 0.3 * 8 * tensor.data
            tensor.data += 0.002 * velocities[place] / 8
            velocities[place] *= 0.8
    before, after = weights_of(model), weights_of(tmp_path / "run" / "last.onnx")
    for weight in learned:
        expected = network.tensor(weight).detach().numpy() - before[weight.name]
        # The two resizes round differently, by up to one level.
        assert np.linalg.norm(after[weight.name] - before[weight.name] - expected) < 0.05 * np.linalg.norm(expected)


def test_scoring_changes_nothing_in_an_augmented_run(blocks, tmp_path):
    net = "batch=4 max_batches=12 mosaic=1 hue=.1 exposure=1.5 gaussian_noise=5 blur=4"
    cfg = small_detector(
        tmp_path, net=net, head="random=1 resize=1.5 iou_loss=giou", stem="[dropout] [route] layers=-1"
    )
    cfg.write_text(cfg.read_text().replace("layers=3", "layers=5").replace("layers=-1,2", "layers=-1,4"))
    for name, every in (("often", 5), ("once", 100)):
        result = netkiln.train(cfg, blocks, tmp_path / name, validate_every=every, seed=1, threads=1)
    # 32 * round(r * 64 / 32 + 1), for r up to 1.4 either way.
    assert result.plan.crop in ((96, 96), (128, 128))
    assert (tmp_path / "often" / "last.weights").read_bytes() == (tmp_path / "once" / "last.weights").read_bytes()


@pytest.mark.parametrize(("stop", "steps", "moves"), [(1, 3, False), (2, 2, False), (2, 3, True)])
def test_stopbackward_keeps_the_layers_before_it(blocks, tmp_path, stop, steps, moves):
    cfg = with_weights(tmp_path, net=PLAIN, stem=f"stopbackward={stop}")
    netkiln.train(cfg, blocks, tmp_path / "run", steps=steps, threads=1)
    before, after = weights_of(cfg), weights_of(tmp_path / "run" / "last.onnx")
    moved = [(before[f"conv_{layer}.weights"] != after[f"conv_{layer}.weights"]).any() for layer in range(3)]
    assert moved == [moves, moves, True]


def test_minutes_replace_the_schedule_and_say_so_but_keep_what_the_cfg_knows(cli, blocks, tmp_path):
    cfg = with_weights(tmp_path, net="flip=0 batch=64 burn_in=1000 max_batches=500200", stem="stopbackward=1")
    outcome = cli("train", cfg, "--data", blocks, "--minutes", 5, "--dry-run", "--json")
    plan = json.loads(outcome.out)["plan"]
    assert any("own fine-tuning recipe takes its place" in notice for notice in plan["notices"])
    for line in ("kind: adamw", "flip: 0.0", "hue: 0.0", "freeze: [conv_0, conv_0_bn, conv_1, conv_1_bn]"):
        assert line in plan["recipe"]


def test_fitted_anchors_reach_both_kinds_of_file(cli, blocks, tmp_path):
    command = "train", small_detector(tmp_path, net=PLAIN), "--data", blocks, "--steps", 1, "--threads", 1
    assert cli(*command, "--fit-anchors", "-o", tmp_path / "run").code == 0
    fitted = netkiln.audit(blocks, anchors=4, size=(64, 64)).anchors.anchors
    for name in ("best.onnx", "best.cfg"):
        heads = netkiln.load(tmp_path / "run" / name).card.decoding.heads
        assert (*heads[1].anchors, *heads[0].anchors) == fitted


def test_a_data_file_and_partial_weights_train_on_empty_crowded_and_flawed_images(cli, tmp_path):
    cfg = with_weights(tmp_path, net="batch=3 max_batches=2", head="iou_loss=ciou iou_thresh=.2")
    partial = tmp_path / "small.conv.1"
    partial.write_bytes(cfg.with_suffix(".weights").read_bytes()[: 20 + 4 * 8 * (4 + 27)])
    tiny = "".join(f"1 {x:.3f} {y:.3f} 0.03 0.03\n" for x, y in np.random.default_rng(0).uniform(0.1, 0.9, (400, 2)))
    for number, rows in enumerate(["", tiny, "0 0.5 0.5 0 0\n2 0.5 0.5 0.3 0.3\n"]):
        toys.save(tmp_path / "obj" / f"{number}.png", toys.noise(number, 80, 60))
        toys.save(tmp_path / "obj" / f"{number}.txt", rows)
    toys.save(tmp_path / "list.txt", "".join(f"obj/{number}.png\n" for number in range(3)))
    toys.save(tmp_path / "obj.names", "a\nb\nc\n")
    data = toys.save(tmp_path / "obj.data", "classes = 3\ntrain = list.txt\nnames = obj.names\n")
    outcome = cli("train", cfg, "--data", data, "--weights", partial, "-o", tmp_path / "run", "--threads", 1)
    assert outcome.code == 0
    for words in ("shrink to under 4 pixels", "more than 200 boxes", "New layers: conv_1"):
        assert words in outcome.err + outcome.out
    assert all(np.isfinite(array).all() for array in weights_of(tmp_path / "run" / "last.onnx").values())


def test_weights_of_another_cfg_are_refused_before_step_one(blocks, tmp_path):
    weights = with_weights(tmp_path).with_suffix(".weights")
    # Whole weights of other classes would be taken, but these fit no number of them.
    weights.write_bytes(weights.read_bytes() + bytes(40))
    with pytest.raises(ModelError, match=r"small\.weights"):
        netkiln.train(small_detector(tmp_path), blocks, tmp_path / "run", weights=weights, steps=1)
    assert not (tmp_path / "run").exists()


def test_data_without_a_single_box_is_refused(tmp_path):
    data = block_photos(tmp_path / "data", 2)
    for file in data.glob("labels/train/*.txt"):
        file.write_text("")
    with pytest.raises(DataError, match="has no boxes to train on"):
        netkiln.train(small_detector(tmp_path), data, tmp_path / "run", steps=1)


def test_a_darknet_classifier_learns_and_is_written_with_its_new_classes(tmp_path):
    words = (
        "[net] width=16 height=16 channels=3 batch=6 learning_rate=.1 max_batches=30 policy=poly power=1 max_crop=20 "
        "[convolutional] batch_normalize=1 filters=8 size=3 pad=1 activation=leaky "
        "[convolutional] filters=10 size=1 activation=linear [avgpool] [softmax] [cost]"
    )
    cfg = toys.save(tmp_path / "colors.cfg", "\n".join(words.split()))
    for number, name in enumerate([*toys.PRIMARIES] * 3):
        toys.save(tmp_path / "data" / name / f"{number}.png", toys.plain(name) // 2 + toys.noise(number) // 2)
    assert netkiln.train(cfg, tmp_path / "data", tmp_path / "run", threads=1).metrics["top1"] == 1
    engine = netkiln.compile(netkiln.load(tmp_path / "run" / "last.cfg"), "reference")
    assert engine.predict(toys.plain("red") // 2 + 64).classes[0].label == "red"


@pytest.mark.parametrize(("kind", "fields"), [("region", 5), ("Gaussian_yolo", 9)])
def test_older_heads_learn_and_their_onnx_file_trains_on(blocks, tmp_path, kind, fields):
    anchors = "2,2,3,3 softmax=1 bias_match=1" if kind == "region" else "16,16,24,24"
    words = (
        f"[net] width=64 height=64 channels=3 {PLAIN} learning_rate=.003 "
        "[convolutional] batch_normalize=1 filters=16 size=16 stride=8 padding=4 activation=leaky "
        f"[convolutional] filters={2 * (fields + 1)} activation=linear "
        f"[{kind}] classes=1 num=2 jitter=0 anchors={anchors}"
    )
    cfg = toys.save(tmp_path / "old.cfg", "\n".join(words.split()))
    first = netkiln.train(cfg, blocks, tmp_path / "first", steps=1, threads=1)
    second = netkiln.train(first.best, blocks, tmp_path / "second", steps=60, threads=1, optimizer={"rate": 0.02})
    assert second.metrics["ap50"] > first.metrics["ap50"] + 0.1


def test_an_int8_detector_trains_and_stays_int8(blocks, tmp_path):
    small = netkiln.quantize(netkiln.load(with_weights(tmp_path)), "int8", blocks / "images" / "train", verify=False)
    result = netkiln.train(small, blocks, tmp_path / "run", steps=2, threads=1)
    trained = netkiln.load(result.best)
    assert trained.card.quantization == small.card.quantization
    assert trained.card.labels == tuple(toys.PRIMARIES)
    assert [node.op_type for node in trained.graph] == [node.op_type for node in small.graph]
