"""`train` with no model."""

import json
import shutil
from pathlib import Path

import cv2
import huggingface_hub.constants
import numpy as np
import pytest
from safetensors.numpy import save_file

import netkiln
from netkiln import Recipe, zoo
from netkiln.errors import UsageError
from netkiln.training import choice

from support import ROOT
from support.detectors import block_photos
from support.lessons import class_set, mask_set, segmenter, weights_of
from support.toys import plain, save, stripes, voc_xml

SMALL, LARGE = "unet-1-bn", "unet-2-bn"


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))


@pytest.fixture
def tiny_segmenters(monkeypatch):
    monkeypatch.setitem(choice._NETWORKS, "segment", (SMALL, LARGE))


def plan_of(outcome):
    assert outcome.code == 0, outcome.err
    return json.loads(outcome.out)["plan"]


# 30 epochs of 367 images, at 8 a second, take 22.9 minutes. Of 100 images, they take 6.25.
@pytest.mark.parametrize(
    ("task", "images", "minutes", "on_gpu", "name"),
    [
        ("segment", 367, None, False, "mobilenetv4-seg"),
        ("segment", 367, 22, False, "mobilenetv4-seg"),
        ("segment", 367, 23, False, "resnet18-seg"),
        ("segment", 367, None, True, "resnet18-seg"),
        ("segment", 8, 5, False, "mobilenetv4-seg"),
        ("classify", 8, 7, False, "resnet18"),
        ("classify", 60_000, 600, False, "mobilenetv4-small"),
        ("classify", 60_000, 1, True, "resnet18"),
        ("detect", 205, 6000, True, "mobilenetv4-det"),
    ],
)
def test_the_larger_network_needs_a_gpu_or_time_for_30_epochs(task, images, minutes, on_gpu, name):
    chosen, notice = choice.zoo_network(task, images, minutes, on_gpu=on_gpu)
    assert chosen == name and notice.startswith(f"Chose {name}:")


def test_minutes_count_from_a_recipe_too(tiny_segmenters, masks):
    plan = netkiln.train(data=masks, recipe=Recipe(minutes=7), dry_run=True).plan
    assert plan.model == LARGE and f"Chose {LARGE}: the data has masks, and 7 minutes" in plan.notices[0]


@pytest.mark.slow
def test_a_resumed_run_keeps_its_network_and_folder_whatever_the_minutes(cli, tiny_segmenters, masks):
    first = plan_of(cli("train", "--data", masks, "--steps", 1, "--json"))
    assert (first["model"], Path(first["folder"])) == (SMALL, Path("runs", "data-1"))
    assert plan_of(cli("train", "--data", masks, "--steps", 2, "--resume", "--json"))["folder"] == first["folder"]
    for flags, minutes in (([], None), (["--minutes", 60], 60)):
        plan = plan_of(cli("train", "--data", masks, "-o", first["folder"], "--resume", "--dry-run", "--json", *flags))
        assert (plan["model"], plan["minutes"], plan["notices"][0]) == (SMALL, minutes, "Resuming after step 2.")


def test_an_earlier_run_brings_its_own_network_also_on_resuming(masks, tmp_path):
    Path("earlier").mkdir()
    segmenter(labels=("red", "green", "blue")).save("earlier/best.onnx")
    options = {"data": masks, "out": "run", "optimizer": {"rate": 0}, "threads": 1}
    result = netkiln.train(weights="earlier", steps=1, **options)
    np.testing.assert_array_equal(
        weights_of(netkiln.load(result.best))["first.weight"], weights_of(segmenter())["first.weight"]
    )
    for weights in ("earlier", None):
        plan = netkiln.train(weights=weights, resume=True, dry_run=True, **options).plan
        assert plan.notices == ("Resuming after step 1.",)
    shutil.rmtree("earlier")
    with pytest.raises(UsageError, match=r"(?s)began with .*best\.onnx, which is gone.*last\.onnx"):
        netkiln.train(resume=True, **options)


def test_a_checkpoint_that_names_no_model_asks_for_it(masks):
    with pytest.raises(UsageError, match=r"(?s)does not say which model.*last\.onnx"):
        netkiln.train(data=masks, out=ROOT / "tests" / "fixtures" / "v1" / "run", resume=True, dry_run=True)


def test_boxes_with_masks_need_a_task(cli, tiny_segmenters):
    for name in "ab":
        save(Path("both", "JPEGImages", f"{name}.jpg"), plain("red"))
        save(Path("both", "Annotations", f"{name}.xml"), voc_xml(("red", 1, 1, 9, 9)))
        save(Path("both", "SegmentationClass", f"{name}.png"), stripes(0, 1, width=16, height=12))
    refused = cli("train", "--data", "both")
    assert refused.code == 2 and "both has both masks and boxes" in refused.err
    assert "Add --task segment or --task detect" in refused.err and not Path("runs").exists()
    assert plan_of(cli("train", "--data", "both", "--task", "segment", "--dry-run", "--json"))["model"] == SMALL


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "Add --data"),
        ("--data nowhere", "nowhere does not exist"),
        ("--data pairs", "has pairs of images, which netkiln cannot train on"),
        ("--data data --task depth", "cannot train"),
        ("--data data --task detect", "has masks, and detect needs boxes"),
        ("--data data --weights typo", "typo does not exist"),
        ("--data data --weights net.weights", "Name the model that these weights belong to"),
    ],
)
def test_what_gives_no_network_is_named(cli, masks, line, words):
    for folder in ("noisy", "clean"):
        save(Path("pairs", folder, "a.png"), plain("red"))
    save(Path("net.weights"), "0")
    outcome = cli("train", *line.split())
    assert outcome.code == 2 and words in outcome.err and not Path("runs").exists()


@pytest.mark.slow
def test_offline_each_piece_of_advice_works_on_the_same_command(cli):
    command = ("train", "--data", class_set(Path("colors")), "--dry-run", "--json")
    refused = cli(*command)
    assert refused.code == 2 and "model.safetensors of timm/mobilenetv4" in refused.err
    assert "give it with --weights" in refused.err and "--random-weights trains from scratch" in refused.err
    assert plan_of(cli(*command, "--random-weights"))["model"] == "mobilenetv4-small"
    save_file(weights_of(zoo.create("mobilenetv4-small", pretrained=False)), "model.safetensors")
    notices = plan_of(cli(*command, "--weights", "model.safetensors"))["notices"]
    assert any("have trained weights" in notice for notice in notices)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "name"),
    [(class_set, "mobilenetv4-small"), (mask_set, "mobilenetv4-seg"), (block_photos, "mobilenetv4-det")],
)
def test_each_task_takes_a_step_on_grey_16_bit_photos(cli, make, name):
    data = make(Path("data"))
    for path in data.rglob("*.png"):
        if not path.parent.name.endswith("annot"):
            save(path, cv2.imread(str(path), cv2.IMREAD_GRAYSCALE).astype(np.uint16) * 257)
    outcome = cli("train", "--data", data, "--steps", 1, "--batch", 2, "--size", 64, "--random-weights", "--json")
    assert plan_of(outcome)["model"] == name and outcome.err.count("note: Chose") == 1
    assert netkiln.load("runs/data-1/best.onnx").card.labels == tuple(plan_of(outcome)["labels"])
