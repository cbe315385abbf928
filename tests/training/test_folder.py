"""The run folder stays whole and true: when a run is killed, the disk is full, files change, or names are odd."""

import csv
import dataclasses
import os
import shutil
import sys
from html.parser import HTMLParser
from pathlib import Path

import onnx
import pytest
from safetensors.numpy import load_file

import netkiln
from netkiln import NetkilnWarning, Recipe
from netkiln.data.datasets import Classes, open_dataset
from netkiln.errors import DataError, OutputError
from netkiln.training import prepare
from netkiln.training.results import Training

from support.lessons import assert_same_weights, at_step, classifier, logged_scalars, mask_set, segmenter
from support.toys import noise, save

TWO_SCORINGS = {"steps": 4, "validate_every": 2, "optimizer": {"rate": 0.03}}
NAMES = ["=1+1", "a\"b'c", "two\nlines", "$(touch made)", "<script>alert(1)</script>", "../../out", "\x1b[2Jwiped"]


def assert_whole(run):
    """Each file that is there opens in a reader other than netkiln's."""
    for path in run.glob("[!.]*.onnx"):
        onnx.checker.check_model(path)
    for path in run.glob("[!.]*.safetensors"):
        assert "weights/head.bias" in load_file(path)
    for path in run.glob("[!.]*.csv"):
        text = path.read_text("utf-8")
        assert text.endswith("\n") and len({len(row) for row in csv.reader(text.splitlines())}) == 1
    for path in run.glob("[!.]*.yaml"):
        assert Recipe.read(path).to_yaml() == path.read_text("utf-8")


def true_scores(run, data, **options):
    return netkiln.evaluate(netkiln.load(run / "best.onnx"), data, engine="reference", **options).metrics


@pytest.fixture
def killed(masks, run, tmp_path, monkeypatch):
    """The folder as a kill would leave it in the middle of each file that a run writes, by that file's name."""
    folders, replace = [], Path.replace

    def copy_then_replace(partial, target):
        if target.parent != run:
            return replace(partial, target)
        copy = shutil.copytree(run, tmp_path / f"killed-{len(folders)}", ignore=shutil.ignore_patterns(".lock"))
        os.truncate(copy / partial.name, partial.stat().st_size // 2)
        folders.append((target.name, copy))
        return replace(partial, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copy_then_replace)
        netkiln.train(segmenter(), masks, run, **TWO_SCORINGS)
    return folders


@pytest.mark.slow
def test_killed_in_any_write_a_run_leaves_whole_files_and_resumes_as_if_unbroken(masks, run, killed):
    assert {name for name, _ in killed} == {path.name for path in run.glob("[!.]*.*")}
    for _, folder in killed:
        assert_whole(folder)
        netkiln.train(segmenter(), masks, folder, resume=True, **TWO_SCORINGS)
        assert_same_weights(folder, run)
        assert not list(folder.glob(".partial*"))


def test_a_best_file_that_is_ahead_of_its_checkpoint_is_kept_and_truly_scored(masks, killed):
    folder = [folder for name, folder in killed if name == "checkpoint.safetensors"][-1]
    best = (folder / "best.onnx").read_bytes()
    # With no rate, the weights stay those of the first scoring, which were worse.
    result = netkiln.train(segmenter(), masks, folder, resume=True, optimizer={"rate": 0})
    assert result.history[-1].metrics["miou"] < result.metrics["miou"]
    assert (folder / "best.onnx").read_bytes() == best and result.best_step is None
    assert result.metrics == pytest.approx(true_scores(folder, masks))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*cannot be written")
@pytest.mark.parametrize("victim", ["last.onnx", "checkpoint.safetensors"])
def test_a_full_disk_stops_the_run_and_harms_nothing(masks, run, tmp_path, monkeypatch, victim):
    resource = pytest.importorskip("resource")
    # Python would leave a cut .pyc file, if it imported a module under the limit.
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    limits, events = resource.getrlimit(resource.RLIMIT_FSIZE), []
    fill = at_step(3, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, ((run / victim).stat().st_size - 1, limits[1])))
    try:
        with pytest.raises(OutputError, match=rf"(?s){victim} cannot be written.*state of step 2\. `resume=True`"):
            netkiln.train(segmenter(), masks, run, watch=lambda e: events.append(e) or fill(e), **TWO_SCORINGS)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert isinstance(events[-1], Training) and events[-1].state == "failed"
    assert_whole(run)
    assert not list(run.glob(".partial*"))
    netkiln.train(segmenter(), masks, run, resume=True)
    netkiln.train(segmenter(), masks, tmp_path / "unbroken", **TWO_SCORINGS)
    assert_same_weights(run, tmp_path / "unbroken")


def test_a_log_that_a_spreadsheet_holds_does_not_stop_the_run(masks, run, monkeypatch):
    replace = Path.replace

    def as_on_windows(partial, target):
        if target.name == "log.csv" and target.exists():
            raise PermissionError(13, "Access is denied")
        return replace(partial, target)

    monkeypatch.setattr(Path, "replace", as_on_windows)
    with pytest.warns(NetkilnWarning, match=r"log\.csv cannot be written"):
        assert netkiln.train(segmenter(), masks, run, steps=2).state == "finished"


@pytest.mark.slow
def test_after_the_validation_images_change_the_scores_are_of_the_new_ones(masks, run):
    first = netkiln.train(segmenter(), masks, run, steps=20, validate_every=20, optimizer={"rate": 0.03})
    for number in range(3):
        save(masks / "val" / f"{number}.png", noise(number))
    result = netkiln.train(segmenter(), masks, run, resume=True, steps=21)
    assert result.metrics == pytest.approx(true_scores(run, masks))
    assert result.metrics["miou"] < first.metrics["miou"] - 0.2


def test_a_best_file_that_is_gone_is_made_again_and_a_foreign_one_is_left_alone(masks, run):
    netkiln.train(segmenter(), masks, run, steps=1)
    (run / "best.onnx").unlink()
    with pytest.warns(NetkilnWarning, match=r"best\.onnx is gone"):
        result = netkiln.train(segmenter(), masks, run, resume=True)
    assert result.metrics == pytest.approx(true_scores(run, masks))
    for content in (b"", classifier().to_proto().SerializeToString()):
        with pytest.raises(OutputError, match=r"(?s)best\.onnx.*Move it away"):
            netkiln.train(segmenter(), masks, save(run / "best.onnx", content).parent, resume=True, steps=2)
        assert (run / "best.onnx").read_bytes() == content


def test_a_run_that_ended_while_this_one_was_starting_is_not_overwritten(masks, run, tmp_path, monkeypatch):
    netkiln.train(segmenter(), masks, tmp_path / "other", steps=3)
    make_plan = prepare.make_plan

    def slow_plan(*arguments):
        shutil.copytree(tmp_path / "other", run)
        return make_plan(*arguments)

    monkeypatch.setattr(prepare, "make_plan", slow_plan)
    with pytest.raises(OutputError, match="another run wrote"):
        netkiln.train(segmenter(), masks, run, resume=True, steps=1)
    assert_same_weights(run, tmp_path / "other")


def test_a_name_that_could_not_be_saved_or_resumed_is_refused_before_step_one(masks, run):
    latin = "r\udcf6d"
    data = dataclasses.replace(open_dataset(masks), classes=Classes.listed((latin, "green", "blue")))
    with pytest.raises(DataError, match=r"class 'r.udcf6d' is not UTF-8"):
        netkiln.train(segmenter(), data, run, steps=1)
    with pytest.raises(OutputError, match="not UTF-8"):
        netkiln.train(segmenter(), masks, run / latin, steps=1)
    assert not run.exists()


class PageText(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
def test_odd_names_stay_text_and_choose_no_path(cli, tmp_path, monkeypatch):
    home, odd = tmp_path / "a" / "b", "".join(NAMES)
    data = mask_set(home / "data")
    (data / "classes.txt").unlink()
    labels = (odd, NAMES[0], NAMES[5])
    model = segmenter(labels=labels)
    model.graph.name = f"{NAMES[5]}{odd}"
    model.graph.node(0).name, model.graph.initializers["first.weight"].name = odd, f"{odd}/weight"
    model.save(home / "net.onnx")
    # Windows allows no more than this in a file's name.
    stem = "=$(touch made)'" if sys.platform == "win32" else odd.replace("/", "")
    for folder in ("train", "trainannot", "val", "valannot"):
        (data / folder / "0.png").rename(data / folder / f"{stem}.png")
    save(data / "train" / f"{stem}.png", b"broken")
    monkeypatch.chdir(home)
    before, command = set(tmp_path.rglob("*")), ("train", "net.onnx", "--data", "data", "--skip-bad", "--steps")

    outcomes = [cli(*command, 1), cli(*command, 2, "--resume")]
    assert [outcome.code for outcome in outcomes] == [0, 0], outcomes
    assert not any("\x1b" in outcome.out + outcome.err for outcome in outcomes)
    run = home / "runs" / "net-1"
    made = {path for path in set(tmp_path.rglob("*")) - before if path.parent != run / "tensorboard"}
    names = "best.onnx last.onnx checkpoint.safetensors recipe.yaml log.csv skipped.txt report.html tensorboard"
    assert made - {run / ".lock"} == {run.parent, run, *(run / name for name in names.split())}

    heading, *rows = csv.reader((run / "log.csv").read_text("utf-8").splitlines())
    assert all(map(str.isidentifier, heading)) and all(float(cell) >= 0 for row in rows for cell in row if cell)
    assert {tag.partition("/")[2] for tag, _ in logged_scalars(run)} == set(heading) - {"step", "epoch", "seconds"}
    (line,) = (run / "skipped.txt").read_text("utf-8").splitlines()
    assert line.isprintable() and "$(touch made)" in line
    page = PageText((run / "report.html").read_text("utf-8"))
    assert "script" not in page.tags and "<script>alert(1)</script>" in page.text and "\x1b" not in page.text
    assert netkiln.load(run / "best.onnx").card.labels == labels
    assert "\x1b" not in (run / "recipe.yaml").read_text("utf-8")
    assert any("two\nlines" in rule.match for rule in Recipe.read(run / "recipe.yaml").layers)
