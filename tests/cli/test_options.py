"""No option is passed over in silence."""

import json
from pathlib import Path

import pytest

import netkiln
from netkiln.errors import NotRunError, UsageError

from support.n2d2 import SMALL_NETWORK, write_ini
from support.projects import DARKNET, enter_project
from support.toys import save


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    enter_project(tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("line", "flag"),
    [
        ("check net.onnx --engine reference", "--target neon"),
        ("check net.onnx --precision fp16 --accumulate fp16", "--target neon"),
        ("check net.onnx --against-dump masks", "--target neon"),
        ("check net.onnx --against-dump masks", "--engine torch"),
        ("check net.onnx --engine reference", "--limit 1"),
        ("run net.onnx masks/images --engine reference", "--cuda-graph"),
        ("quantize net.onnx --images masks/images -o small.onnx", "--engine cuda"),
        ("build net.onnx --data masks", "--split val"),
        ("data masks", "--size 64x64"),
        ("profile net.onnx", "--iterations 3"),
        ("profile net.onnx", "--cuda-graph"),
        ("profile net.onnx --engine torch", "--target neon"),
        ("profile net.onnx --engine torch", "--seconds 2"),
        ("profile net.onnx --engine cuda", "--threads 2"),
    ],
)
def test_one_that_would_mislead_is_refused(cli, line, flag):
    outcome = cli(*line.split(), *flag.split())
    assert outcome.code == 2 and flag.split()[0] in outcome.err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run net.onnx masks/images --engine reference --score 0.9", "do not depend on --score"),
        ("eval net.onnx --data masks --engine reference --iou 0.9", "do not depend on --iou"),
        ("convert net.onnx -o out.onnx --decode --max-boxes 3", "do not depend on --max-boxes"),
        (f"darknet detector recall {DARKNET} -thresh 0.9", "-thresh 0.9 is passed over"),
    ],
)
def test_one_that_is_harmless_is_pointed_out(cli, line, message):
    outcome = cli(*line.split())
    assert outcome.code == 0 and message in outcome.err


def test_a_ready_engine_is_not_checked_in_place_of_another_target():
    with pytest.raises(UsageError, match="a ready Engine"):
        netkiln.check(netkiln.compile(netkiln.load("net.onnx"), "reference"), target="neon")


def test_a_ready_engine_is_not_checked_in_place_of_another_kind():
    with pytest.raises(UsageError, match="a ready Engine"):
        netkiln.check(netkiln.compile(netkiln.load("net.onnx"), "reference"), "masks/images", engine="torch")


def test_a_limit_takes_from_all_over_the_folder(cli):
    for number in range(3, 7):
        save(Path(f"masks/images/a{number}.png"), Path("masks/images/a0.png").read_bytes())
    cli("check", "net.onnx", "--images", "masks/images", "--limit", 4, "--dump", "dump", "--engine", "reference")
    assert sorted(path.name[-1] for path in Path("dump").iterdir()) == [str(7 * place // 4) for place in range(4)]


def test_a_check_that_cannot_run_leaves_no_page_that_says_passed(cli, monkeypatch):
    def refuse(*arguments, **options):
        raise NotRunError("there is no emulator")

    cli("check", "net.onnx", "--engine", "reference", "--html", "page.html")
    monkeypatch.setattr("netkiln.engines.native.NativeEngine.__init__", refuse)
    assert (
        json.loads(cli("check", "net.onnx", "--target", "neon", "--html", "page.html", "--json").out)["passed"] is None
    )
    assert "<h1>NOT RUN: there is no emulator" in Path("page.html").read_text("utf-8")


def test_images_that_share_a_coco_id_are_pointed_out(cli):
    save(Path("obj/b1.png"), Path("obj/a1.png").read_bytes())
    save(Path("list.txt"), "obj/a1.png\nobj/b1.png\n")
    save(Path("obj.data"), Path("obj.data").read_text() + "eval=coco\n")
    assert "the same image_id" in cli("darknet", "detector", "valid", *DARKNET.split()).err


def test_flags_of_older_tools_that_need_or_exclude_another_are_pointed_out(cli):
    assert "-nbbits is passed over" in cli("n2d2", write_ini(Path(), SMALL_NETWORK), "-nbbits", 4).err
    outcome = cli("bonnet", "use", "-p", "net.onnx", "-i", "masks/images/a0.png", "-c", "--probs")
    assert "--probs is passed over" in outcome.err
