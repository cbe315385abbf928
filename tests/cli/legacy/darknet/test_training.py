"""`darknet detector train`, as its users stop it, edit the cfg, roll back, and come back with `backup` alone."""

import random
import re
import shutil
import signal
import struct
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest

import netkiln
from netkiln import formats
from netkiln.training import scoring
from netkiln.training.checkpoint import read_checkpoint, write_checkpoint
from netkiln.training.loop import Loop

from support.detectors import block_photos, small_detector
from support.toys import plain, save

DATA = "classes=3\ntrain=train.txt\nvalid=val.txt\nbackup=backup/\n"
LAST = "backup/small_last.weights"


class Killed(BaseException):
    """Nothing catches it, so nothing is saved."""


@pytest.fixture
def train(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    block_photos(Path("blocks"), count=2)
    for split in ("train", "val"):
        save(Path(f"{split}.txt"), "\n".join(map(str, sorted(Path("blocks/images", split).iterdir()))))
    save(Path("small.data"), DATA + "saveweights=2")

    def run(net, rest=""):
        small_detector(Path(), f"{net} batch=2" if "batch=" not in net else net, classes=3)
        return cli(*f"darknet detector train small.data small.cfg {rest} -dont_show".split())

    return run


def darknet(cli, line):
    return cli("darknet", *line.split())


def before_iteration(patch, number, action):
    step = Loop._step
    patch.setattr(Loop, "_step", lambda loop, batch: (loop.state.step + 1 == number and action(), step(loop, batch)))


def kill():
    raise Killed


def rates(outcome):
    assert outcome.code == 0, outcome.err
    return {int(n): float(rate) for n, rate in re.findall(r"^ (\d+): .* ([\d.]+) rate", outcome.out, re.MULTILINE)}


def backup():
    return {path.stem.removeprefix("small_"): path.read_bytes() for path in Path("backup").iterdir()}


def seen(ending):
    return struct.unpack_from("<Q", backup()[ending], 12)[0]


def test_it_fills_backup_and_goes_on_with_the_edited_cfg(train):
    result = train("max_batches=3", "-map -gpus 0,1")
    assert re.search(r"^ 3: [\d.]+, [\d.]+ avg loss, 0\.001000 rate, [\d.]+ seconds, 6 images", result.out, re.M)
    assert "mean average precision (mAP@0.50) = " in result.out
    assert backup().keys() == {"2", "last", "best", "final"}
    result = train("max_batches=5 learning_rate=0.0001 batch=4", LAST)
    assert rates(result) == {4: 0.0001, 5: 0.0001} and "5 steps, batch 4," in result.err
    assert "optimizer.rate from 0.001 to 0.0001" in result.err and "batch from 2 to 4" in result.err
    assert backup().keys() == {"2", "4", "last", "best", "final"} and seen("final") == 5 * 4
    assert cv2.dnn.readNetFromDarknet("small.cfg", "backup/small_final.weights").getLayerNames()


def test_a_longer_run_keeps_its_steps_where_the_cfg_has_them(train):
    policy = "policy=steps steps=3 scales=.1"
    train(f"max_batches=2 {policy}")
    assert rates(train(f"max_batches=4 {policy}", LAST)) == {3: 0.001, 4: 0.0001}


@pytest.mark.slow
def test_after_ctrl_c_it_ends_as_an_unbroken_run(train, monkeypatch):
    train("max_batches=5")
    unbroken = backup()
    shutil.rmtree("backup")
    with monkeypatch.context() as patch:
        before_iteration(patch, 3, lambda: signal.raise_signal(signal.SIGINT))
        assert train("max_batches=5").code == 130
    assert list(rates(train("max_batches=5", LAST))) == [4, 5]
    assert backup() == unbroken


@pytest.mark.slow
def test_rolling_back_starts_from_the_named_snapshot_and_loses_no_later_one(train):
    train("max_batches=6")
    before = backup()
    assert rates(train("max_batches=4 learning_rate=0", "backup/small_2.weights")) == {3: 0, 4: 0}
    after = backup()
    # The first layer's 8 biases.
    assert after["last"][20:52] == before["2"][20:52] != before["last"][20:52] and seen("last") == seen("final") == 8
    assert set(before.values()) <= set(after.values())
    assert (after["4.old1"], after["6"], after["last.old1"]) == (before["4"], before["6"], before["last"])
    assert list(rates(train("max_batches=5", "backup/small_4.old1.weights"))) == [5]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_killed_at_a_random_step_it_goes_on_from_backup_alone(train, monkeypatch, seed):
    save(Path("small.data"), DATA + "savelast=2")
    net, stop = "max_batches=9 burn_in=5 power=1 policy=steps steps=7 scales=.1", random.Random(seed).randint(3, 9)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        before_iteration(patch, stop, kill)
        train(net)
    shutil.rmtree("runs")
    monkeypatch.setenv("NETKILN_CACHE", str(Path("another cache").absolute()))
    done = seen("last") // 2
    assert stop - 2 <= done < stop
    result = train(net, LAST)
    wanted = {n: 0.001 * min(n / 5, 1) * (0.1 if n > 7 else 1) for n in range(done + 1, 10)}
    # The killed run's lines come first.
    assert dict(list(rates(result).items())[-len(wanted) :]) == pytest.approx(wanted)
    assert f"Going on after step {done}," in result.err
    assert backup().keys() == {"last", "best", "final"} and seen("last") == seen("final") == 18


@pytest.mark.slow
def test_last_is_written_every_100_iterations(train, monkeypatch):
    save(Path("small.data"), DATA)
    before_iteration(monkeypatch, 101, kill)
    with pytest.raises(Killed):
        train("max_batches=100000")
    assert seen("last") == 200


def test_with_backup_alone_the_best_weights_stay_until_they_are_beaten(train, monkeypatch):
    train("max_batches=2")
    best = backup()["best"]
    shutil.rmtree("runs")
    score, values = scoring.score, iter([1.0])

    def perfect_at_first(*arguments):
        scores, faults = score(*arguments)
        scores.metrics["darknet_map"] = next(values, 0.5)
        return scores, faults

    monkeypatch.setattr(scoring, "score", perfect_at_first)
    assert list(rates(train("max_batches=4", LAST))) == [3, 4]
    assert backup()["best"] == best and backup().keys() == {"2", "4", "last", "best", "final"}


@pytest.mark.slow
def test_a_checkpoint_that_names_no_metric_goes_on_with_its_momentum(train):
    train("max_batches=2")
    path = Path("runs/small-1/checkpoint.safetensors")
    saved = read_checkpoint(path)
    assert saved.recipe.metric == "darknet_map"
    write_checkpoint(path, replace(saved, recipe=saved.recipe.replace(metric=None), inputs=None))
    outcome = train("max_batches=3", LAST)
    assert list(rates(outcome)) == [3] and "Resuming after step 2" in outcome.err
    assert read_checkpoint(path).recipe.metric == "darknet_map"


@pytest.mark.slow
def test_a_run_at_its_end_writes_its_final_weights_and_says_how_to_train_on(train):
    train("max_batches=2")
    shutil.rmtree("runs")
    refused = train("max_batches=2", "backup/small_final.weights")
    assert refused.code == 2 and "Raise max_batches, or add -clear" in refused.err
    Path("backup/small_final.weights").unlink()
    before = backup()
    assert rates(train("max_batches=2", LAST)) == {}
    assert np.allclose(*(np.frombuffer(x, "<f4", offset=20) for x in (backup()["final"], before["last"])))
    before = backup()
    assert list(rates(train("max_batches=2", "backup/small_final.weights -clear"))) == [1, 2]
    assert set(before.values()) <= set(backup().values())


def test_a_new_run_replaces_the_snapshots_of_another_only_if_asked(train):
    train("max_batches=2")
    before = backup()
    refused = train("max_batches=1")
    assert refused.code == 2 and "which this run would replace" in refused.err and backup() == before
    shutil.copy(LAST, "pretrained.weights")
    assert list(rates(train("max_batches=1", "pretrained.weights --force"))) == [1]
    assert backup().keys() == before.keys() and seen("final") == 2


def test_a_snapshot_that_cannot_be_written_is_an_error(train, monkeypatch):
    save(Path("backup"), "a file")
    refused = train("max_batches=2")
    assert refused.code == 2 and "snapshots cannot be written to backup" in refused.err and not Path("runs").exists()
    Path("backup").unlink()
    before_iteration(monkeypatch, 2, lambda: (shutil.rmtree("backup"), save(Path("backup"), "a file")))
    failed = train("max_batches=4")
    assert failed.code == 2 and f"error: {Path(LAST)} cannot be written" in failed.err and " 3: " not in failed.out


def test_nan_in_the_starting_weights_is_named_before_step_one(train, cli):
    train("max_batches=1")
    content = bytearray(backup()["last"])
    shutil.rmtree("backup")
    # Past the header, the first layer (4 x 8 + 8 x 27 values) and the second one's 4 x 16, among its kernels.
    struct.pack_into("<f", content, 20 + 4 * (248 + 64 + 5), np.nan)
    save(Path("small.weights"), bytes(content))
    for outcome in (train("max_batches=3", "small.weights"), cli("train", "small.cfg", "--data", "small.data")):
        assert outcome.code == 2 and re.search(r"small\.weights has NaN in layer conv_1\b", outcome.err), outcome.err
        assert not outcome.out


@pytest.mark.slow
def test_the_chart_shows_the_whole_run_and_replaces_none_of_darknets(train):
    save(Path("chart_small.png"), "Darknet's own")
    train("max_batches=2")
    result = train("max_batches=5", LAST)
    assert "chart_small.png is left as it is" in result.err and Path("chart_small.png").read_text() == "Darknet's own"
    assert Path("chart.png").read_bytes() == Path("runs/small-1/chart.png").read_bytes()
    blue, _, red = cv2.imread("chart.png")[71:615, 81:935].astype(int).transpose(2, 0, 1)
    # The axis has 170 pixels for each iteration. The loss starts at the first, and so does the score.
    for color in (blue - red > 150, red - blue > 150):
        columns = np.flatnonzero(color.any(axis=0))
        assert 140 < columns.min() < 175 and color[:, 175:845].any(axis=0).mean() > 0.95


@pytest.mark.slow
def test_whole_weights_of_other_classes_keep_all_but_their_classes(train, cli):
    save(Path("coco/coco.names"), "\n".join("abcde"))
    model = netkiln.load(small_detector(Path("coco"), classes=5), random_weights=True)
    formats.write(model, Path("coco/big.cfg"))
    content = bytearray(Path("coco/big.weights").read_bytes())
    struct.pack_into("<Q", content, 12, 2)
    save(Path("coco/big.weights"), bytes(content))
    result = train("max_batches=1 learning_rate=0", "coco/big.weights")
    assert list(rates(result)) == [1] and "had 5 classes and are resized to the data's 3" in result.err
    before = cv2.dnn.readNetFromDarknet("coco/big.cfg", "coco/big.weights")
    after = cv2.dnn.readNetFromDarknet("runs/small-1/last.cfg", LAST)
    # A layer after the first head, which Darknet would read from the wrong place; and the last head's boxes.
    assert np.array_equal(before.getParam("conv_9"), after.getParam("conv_9"))
    assert np.array_equal(*(net.getParam("conv_10").reshape(2, -1, 24)[:, :5] for net in (before, after)))
    result = train("max_batches=2 learning_rate=0", LAST)
    assert list(rates(result)) == [2] and "classes=" not in result.err
    refused = darknet(cli, "detector test small.data small.cfg coco/big.weights blocks/images/val/0.png")
    assert refused.code == 2 and "That fits classes=5, not classes=3" in refused.err


@pytest.mark.slow
def test_a_classifier_of_other_classes_is_scored_by_its_top_key(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = "[net] batch=2 max_batches=1 learning_rate=0 width=8 height=8 channels=3 [avgpool] [connected] output=3 "
    save(Path("c.cfg"), (words + "activation=linear [softmax]").replace(" ", "\n"))
    save(Path("five.weights"), struct.pack("<3iQ20f", 0, 2, 5, 0, *range(20)))
    # The images are alike, so whatever the weights, two of the three have their class among the best two.
    paths = [save(Path(f"c/{name}.png"), plain("red")) for name in ("ant", "bee", "fly")]
    save(Path("c.list"), "\n".join(map(str, paths)))
    save(Path("c.labels"), "ant\nbee\nfly")
    save(Path("c.data"), "classes=3\ntrain=c.list\nvalid=c.list\nlabels=c.labels\ntop=2")
    result = darknet(cli, "classifier train c.data c.cfg five.weights -topk")
    assert " accuracy top2 = 0.666667" in result.out, result.err
    assert Path("backup/c_final.weights").stat().st_size == 20 + 4 * 12


@pytest.mark.parametrize(("flags", "device"), [("-gpus 1,0", "cuda:1"), ("-i 2", "cuda:2"), ("-nogpu", "cpu")])
def test_its_flags_choose_the_device(train, stand_in_gpus, monkeypatch, flags, device):
    def refuse(asked):
        raise netkiln.NetkilnError(f"chose {asked}")

    monkeypatch.setattr("netkiln.training.hardware.choose_device", refuse)
    assert f"error: chose {device}\n" in train("max_batches=1", flags).err


def test_a_run_that_diverges_is_told_of_the_cfgs_own_rate(train):
    diverged = train("max_batches=9 learning_rate=1e36")
    assert diverged.code == 2 and "a tenth of it with learning_rate= in the cfg" in diverged.err
    assert "--rate" not in diverged.err
