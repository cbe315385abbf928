"""Names from models, data sets and files stay text, and never choose a path."""

import io
import json
import os
import re
import sys
from pathlib import Path

import pytest

from netkiln.cli import main
from netkiln.report.text import printable, shell_line

from support.caffe import conv, data
from support.n2d2 import SMALL_NETWORK, write_color_classes, write_ini
from support.projects import DARKNET, write_darknet, write_segmenter
from support.toys import save

pytestmark = pytest.mark.skipif(os.name == "nt", reason="Windows allows no such file names")

STEM = "='\"$(touch x)<script>[bold]\x1b[2J\x07"
LINE = f"{STEM}*/[/red]/../../../out"
NAME = f"{LINE}\nFORGED"
SHOWN = r"$(touch x)<script>[bold]\x1b[2J\x07"
PHOTO = f"masks/images/{STEM}\nFORGED0.png"
ON_PHOTOS = "--images masks/images"


@pytest.fixture
def project(tmp_path, monkeypatch):
    (work := tmp_path / "a/b/c/work").mkdir(parents=True)
    monkeypatch.chdir(work)
    monkeypatch.setattr("netkiln.jobs.cache_folder", lambda: work / "cache")
    write_segmenter(NAME, (LINE, f"../{STEM}", "=1+1"), f"{STEM}\nFORGED")
    write_darknet((LINE, f"../{STEM}"), STEM)
    yield work
    assert [path for path in tmp_path.rglob("*") if path.is_file() and not path.is_relative_to(work)] == []
    assert not list(work.rglob("x"))


def assert_text(outcome, code=0):
    shown = outcome.out + outcome.err
    assert outcome.code == code, shown
    assert SHOWN in shown
    assert not re.search(r"[\x1b\x07]|^FORGED", shown, re.MULTILINE)
    for page in Path().rglob("*.html"):
        assert not re.search(r"<script|[\x1b\x07]", page.read_text("utf-8"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        "inspect net.onnx --html p.html",
        f"check net.onnx {ON_PHOTOS} --dump dump --ncsdk --html p.html --engine reference",
        f"profile net.onnx {ON_PHOTOS} --seconds 0 --trace t.json --html p.html",
        f"quantize net.onnx {ON_PHOTOS} -o small.onnx",
        "build net.onnx --html p.html",
        "run net.onnx masks/images -o out --engine reference",
        "eval net.onnx --data masks --html p.html --engine reference",
        "data masks --html p.html",
        "convert net.onnx -o {stem}.onnx",
        "mvNCProfile net.onnx",
        "mvNCCheck net.onnx -on {name}",
        "mvNCCompile net.onnx -o {stem}",
        "bonnet use -p net.onnx -i {photo}",
        "bonnet use -p net.onnx -i {photo} --probs",
        f"darknet detector test {DARKNET} obj/{{stem}}0.png -out r.json -ext_output",
        f"darknet detector map {DARKNET}",
    ],
)
def test_on_every_verb(cli, project, line):
    assert_text(cli(*(word.format(stem=STEM, photo=PHOTO, name=f"{NAME} first") for word in line.split())))


def test_in_warnings_and_errors(cli, project):
    assert_text(cli("run", "net.onnx", PHOTO, "--labels", "obj.names", "--engine", "reference"), 2)
    assert_text(cli("inspect", "net.onnx", "--outputs", "absent"), 2)
    assert_text(cli("darknet", "detector", "test", *DARKNET.split(), NAME), 2)


def test_json_gives_them_exactly(cli, project):
    outcome = cli("run", "net.onnx", PHOTO, "--json", "--engine", "reference")
    record = json.loads(outcome.out)
    assert (record["image"], LINE in record["shares"], "\x1b" in outcome.out) == (PHOTO, True, False)


def test_in_training_and_its_csv(cli, project):
    assert_text(cli("train", "net.onnx", "--data", "masks", "--val-split", "all", "--steps", 1, "--batch", 1))
    (log,) = Path("runs").glob("*/log.csv")
    assert re.fullmatch(r"([\w.,-]|e\+|\n)+", log.read_text())


def test_in_caffe_and_n2d2(cli, project):
    save(Path("deploy.prototxt"), data(1, 3, 7, 7) + conv("NAME", "data").replace("NAME", STEM[3:]))
    assert_text(cli("caffe", "time", "-model", "deploy.prototxt", "-iterations", 1))
    write_color_classes(Path("photos"))
    assert_text(cli("n2d2", write_ini(Path(), SMALL_NETWORK, name=f"{STEM}.ini")))


@pytest.mark.slow
@pytest.mark.parametrize("labels", [(LINE, f"../{STEM}"), ("a/b", "a_b"), ("Cat", "cat"), ("é" * 200, "é" * 201)])
def test_each_class_gets_a_result_file_of_its_own(cli, project, labels):
    write_darknet(labels)
    assert cli("darknet", "detector", "valid", *DARKNET.split()).code == 0
    files = list(Path("results").iterdir())
    assert sorted(path.read_text().split()[0] for path in files) == ["a0", "a1"]
    assert len({path.name.casefold() for path in files}) == 2
    assert not re.search(r'[<>:"\\|?*\x00-\x1f]', "".join(path.name for path in files))


@pytest.mark.parametrize("line", ["inspect net.onnx", "run net.onnx masks/images --engine reference", "data masks"])
def test_a_console_that_lacks_a_character_gets_its_escape(tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    write_segmenter("猫", ("猫", "é", "c"))
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    with pytest.raises(SystemExit) as stop:
        main(line.split())
    assert not stop.value.code and rb"\u732b" in console.buffer.getvalue()


def test_only_a_messages_own_lines_are_kept():
    assert printable("a\nPASSED\n  advice", keep_lines=True) == "a\\nPASSED\n  advice"


def test_commands_are_quoted_for_windows_there(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert shell_line("netkiln", r"a\b.onnx", "my photos") == r'netkiln a\b.onnx "my photos"'
