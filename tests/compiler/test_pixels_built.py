"""The pixel entry in folders that `netkiln build` wrote, used as a C or C++ programmer would."""

import numpy as np
import pytest
from PIL import Image

from netkiln.engines.reference import ReferenceEngine
from netkiln.model import Card, Preprocessing
from netkiln.ops.builder import GraphBuilder

from support import require, shared
from support.compiling import run
from support.heads import photo
from support.pixel_entry import SANITIZED

pytestmark = pytest.mark.slow

PROGRAM = """
#include <cstdio>
#include "mask.h"
alignas(MASK_ARENA_ALIGNMENT) static unsigned char arena[MASK_PIXELS_ARENA_BYTES_FOR(1)];
int main() {
    const uint16_t pixels[] = {0x001f, 0x07e0, 0xf800};
    const mask_image image = {pixels, 3, 1, 0, MASK_RGB565};
    uint8_t classes[3];
    if (mask_segment(arena, nullptr, &image, MASK_DEFAULT_SCORE, classes) != MASK_OK) return 1;
    for (uint8_t index : classes) std::printf("%s ", mask_label(index));
}
"""


def build(cli, folder, *arguments, flags="-O2"):
    outcome = cli("build", *arguments, "-o", folder)
    assert outcome.code == 0, outcome.err
    run("make", "demo", f"CFLAGS={flags} -Wall -Wextra -Werror", cwd=folder)


def test_an_argmax_segmenter_serves_the_demo_and_a_cpp_program(cli, tmp_path):
    builder = GraphBuilder("mask")
    strongest = builder.op("ArgMax", builder.input("image", (1, 3, 24, 24)), axis=1, name="strongest")
    how = Preprocessing(channels="bgr", resize="letterbox", interpolation="darknet", mean=(0.013, 0.037, 0))
    model = builder.finish([strongest], Card(task="segment", labels=("blue", "green", "red"), preprocessing=how))
    model.save(tmp_path / "mask.onnx")
    folder, rgb = tmp_path / "c", photo(50, 31)
    build(cli, folder, tmp_path / "mask.onnx", "--name", "mask", "--threads", 2, flags="-O0")
    Image.fromarray(rgb).save(folder / "photo.ppm")
    run("./demo", "photo.ppm", cwd=folder)
    np.testing.assert_array_equal(Image.open(folder / "mask.pgm"), ReferenceEngine(model).predict(rgb).mask)

    require("c++")
    (folder / "main.cpp").write_text(PROGRAM)
    run("c++", "-Wall", "-Wextra", "-Wpedantic", "-Werror", "main.cpp", "libmask.a", "-o", "main", cwd=folder)
    assert run("./main", cwd=folder).stdout == "blue green red "


@pytest.mark.parametrize("flags", ["-O2", " ".join(["-O1", *SANITIZED])], ids=["optimised", "sanitized"])
def test_a_c_program_alone_finds_the_skier(cli, tmp_path, monkeypatch, flags):
    monkeypatch.setenv("ASAN_OPTIONS", "detect_leaks=0")
    folder = tmp_path / "c"
    build(cli, folder, shared("models", "darknet", "yolo-fastest-1.1", "yolo-fastest-1.1.cfg"), flags=flags)
    Image.open(shared("data", "coco", "images", "val2017", "000000000785.jpg")).save(folder / "skier.ppm")
    person, skis = (line.split() for line in run("./demo", "skier.ppm", cwd=folder).stdout.splitlines())
    # OpenCV's figures. It resizes differently from Darknet, which moves them a little.
    assert (person[0], float(person[1])) == ("person", pytest.approx(0.997, abs=0.002))
    assert list(map(float, person[2:])) == pytest.approx([303, 33, 483, 382], abs=2)
    assert (skis[0], float(skis[1])) == ("skis", pytest.approx(0.637, abs=0.02))
