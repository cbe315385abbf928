import os
import re
import subprocess

import cv2
import numpy as np
import pytest

import netkiln
from netkiln.engines.reference import ReferenceEngine

from support import ROOT, require, toys
from support.compiling import run
from support.frames import turned, upright
from support.packages import PERSON, skier, yolo_fastest


@pytest.mark.slow
def test_from_training_to_int8_c_offline(tmp_path, activated):
    command = ["sh", ROOT / "examples/train_to_c.sh", tmp_path / "shapes"]
    done = subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    trained, compiled = map(float, re.findall(r"^ +Mean IoU +([\d.]+)", done.stdout, re.MULTILINE))
    assert trained > 0.85 and compiled > trained - 0.02


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """The C and C++ examples, built by their CMakeLists.txt on Yolo-Fastest and a classifier of colours."""
    require("cmake", "c++")
    folder = tmp_path_factory.mktemp("examples")
    for name, model in (("detector", yolo_fastest()), ("classifier", toys.color_classifier())):
        assert netkiln.build(model, folder / name, package="shared", name=name, target="host").passed
    flags = [f"-DCMAKE_{language}_FLAGS=-Wall -Wextra -Wpedantic -Werror" for language in ("C", "CXX")]
    paths = f"-DCMAKE_PREFIX_PATH={folder / 'detector'};{folder / 'classifier'}"
    run("cmake", "-S", ROOT / "examples", "-B", folder / "out", paths, *flags)
    run("cmake", "--build", folder / "out")
    return lambda name, data, *arguments: subprocess.run(
        [folder / "out" / name, *arguments], input=data, capture_output=True
    )


@pytest.mark.slow
def test_the_camera_loop_finds_the_skier_in_the_frames_that_show_her(programs):
    rgb = turned(skier()[:424], -1)
    frames = [cv2.cvtColor(picture, cv2.COLOR_RGB2YUV_I420).tobytes() for picture in (rgb, np.zeros_like(rgb), rgb)]
    done = programs("camera_loop", b"".join(frames), "424x640", "yuv420p", "1")
    people = [line.split() for line in done.stdout.decode().splitlines() if " person " in line]
    assert done.returncode == 0 and [words[0] for words in people] == ["0", "2"]
    left, top, right, bottom = PERSON
    assert list(map(float, people[1][3:])) == pytest.approx([top, 640 - right, bottom, 640 - left], abs=4)

    done = programs("camera_loop", frames[0], "424x640", "yuyv422")
    assert done.returncode == 2 and b"ends inside a frame" in done.stderr


@pytest.mark.slow
def test_a_classifier_looks_at_each_box_of_the_detector(programs):
    rgb, classifier = skier(), ReferenceEngine(toys.color_classifier())
    done = programs("detect_then_classify", rgb.tobytes(), "640x425")
    lines = re.findall(r"(\w+) \S+ at (\d+) (\d+) (\d+) (\d+): (\w+) (\S+)", done.stdout.decode())
    assert done.returncode == 0 and [line[0] for line in lines] == ["person", "skis"]
    for _, *crop, label, score in lines:
        best = classifier.predict(upright(rgb, list(map(int, crop)), 0)).classes[0]
        assert (label, float(score)) == (best.label, pytest.approx(best.score, abs=2e-3))
    assert lines[0][-2:] != lines[1][-2:]
