"""Follows each tutorial as a reader would, and finds in the output the lines that it shows, whatever their figures."""

import re
import shutil
from pathlib import Path

import cv2
import pytest

from support import ROOT, require, shared, toys
from support.browser import served, tab
from support.compiling import run
from support.packages import skier
from support.pages import commands, run_command, shortened
from support.stand_ins import write_files_for

pytestmark = pytest.mark.slow

AS_A_PI = "CC=aarch64-linux-gnu-gcc AR=aarch64-linux-gnu-ar LDFLAGS=-static RUNNER=qemu-aarch64"


def without_figures(text):
    return re.sub(r" +", " ", re.sub(r"\d[\d.,]*(e[+-]\d+)?", "0", text))


@pytest.fixture
def follow(tmp_path, cli, monkeypatch, activated):
    monkeypatch.chdir(tmp_path)

    def follow(name, adapt=str, *, compare=True):
        """All that the commands printed."""
        page, printed = (ROOT / "docs" / "tutorials" / name).read_text(encoding="utf-8"), ""
        for kind, title, block in re.findall(r'(?ms)^```(\w+)(?: title="(.*?)")?\n(.*?)^```', page):
            if title:
                toys.save(tmp_path / title, block)
            elif kind == "sh" and not re.search(r"pip install|http\.server", block):
                printed += "".join(run_command(words, cli, monkeypatch) for words in commands(adapt(block)))
            elif kind == "text" and compare:
                for line in block.splitlines():
                    assert without_figures(line) in without_figures(printed), printed
        return printed

    return follow


def test_a_yolo_export_to_a_raspberry_pi(follow):
    require("aarch64-linux-gnu-gcc", "qemu-aarch64")
    shutil.copy(shared("models/tflite/yolov8n/yolov8n_int8.tflite"), "yolov8n.tflite")
    shutil.copy(shared("data/coco/images/val2017/000000000785.jpg"), "skier.jpg")
    Path("photos").mkdir()
    for photo in sorted(shared("data/coco/images/val2017").iterdir())[:100]:
        shutil.copy(photo, "photos")

    def emulated(block):
        return block.replace("make ", f"make {AS_A_PI} ").replace("finder/demo", "qemu-aarch64 finder/demo")

    box = re.search(r"(?m)^person ([\d. ]+)$", follow("raspberry-pi.md", emulated))[1]
    # Ultralytics' own answer.
    assert list(map(float, box.split())) == pytest.approx([0.938, 281, 45, 503, 388], rel=0.01)


def test_a_tflite_model_to_a_microcontroller(follow, tmp_path):
    require("arm-none-eabi-gcc", "qemu-system-arm")
    shutil.copy(shared("models/tflite/person-detect/person_detect.tflite"), tmp_path)
    shutil.copy(shared("data/coco/images/val2017/000000008532.jpg"), "portrait.jpg")
    follow("microcontroller.md")

    # The reader's own function takes the demo's place on the board.
    portrait = cv2.resize(cv2.imread("portrait.jpg"), (320, 240), interpolation=cv2.INTER_AREA)
    frames = [cv2.cvtColor(portrait, cv2.COLOR_BGR2BGR565).tobytes(), bytes(2 * 320 * 240)]
    arrays = ", ".join("{" + ",".join(map(str, frame)) + "}" for frame in frames)
    program = f"#include <stdio.h>\nstatic const unsigned char frames[2][153600] = {{{arrays}}};\n"
    program += Path("look.c").read_text() + 'int main(void) { printf("%d %d", look(frames[0]), look(frames[1])); }'
    Path("firmware/programs/demo.c").write_text(program)
    assert run("make", "-s", "-C", "firmware", "run").stdout == "1 0"


def test_photos_to_a_detector_in_the_browser(follow, tmp_path):
    """The detector learns ten small drawings and is shown a photo, so only the page's own work is checked."""
    require("node")
    write_files_for("detection", tmp_path)
    follow("browser.md", shortened, compare=False)
    with served(tmp_path / "site") as address, tab() as page:
        page.goto(address)
        page.wait_for_selector("input:enabled")
        page.set_input_files("input", toys.save(tmp_path / "skier.png", skier()))
        page.wait_for_selector("p:has-text('Found: ')")
        assert page.evaluate("document.querySelector('canvas').width") == 640
