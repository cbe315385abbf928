"""The demo program and its image reader, under the address and undefined-behaviour sanitizers."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from netkiln.engines.reference import ReferenceEngine
from netkiln.model import Card, Preprocessing

from support import require
from support.compiling import fixed_addresses
from support.heads import DETECTORS, as_rows, fixed_model, photo
from support.pixel_entry import SANITIZED, compile_c, write_entry

pytestmark = pytest.mark.slow

READER = """
#include "ppm.h"
int main(int argc, char **argv) {
    ppm_image image = {NULL, 0, 0, 0};
    const char *problem = ppm_read(argv[argc - 1], &image);
    if (problem) printf("%s", problem);
    for (int i = 0; !problem && i < image.width * image.height * image.channels; i++) printf("%d ", image.pixels[i]);
    free(image.pixels);
    return 0;
}
"""
LOGITS = np.log(np.float32([[1, 3, 4]]))


def run(folder, *arguments):
    # The leak checker needs ptrace, which containers often forbid.
    environment = {**os.environ, "ASAN_OPTIONS": "detect_leaks=0"}
    return subprocess.run([folder / "demo", *arguments], cwd=folder, env=environment, capture_output=True, text=True)


def build_demo(folder, model, outputs, rgb):
    write_entry(folder, model, outputs)
    compile_c(folder, *SANITIZED, "demo.c", "net_pixels.c", "net_labels.c", "network.c", "-o", "demo", "-lm")
    Image.fromarray(rgb).save(folder / "photo.ppm")


def test_the_demo_prints_classes(tmp_path):
    model = fixed_model(
        [LOGITS], Card(task="classify", labels=("a", "b", "c"), preprocessing=Preprocessing(interpolation="area"))
    )
    build_demo(tmp_path, model, [LOGITS], photo(301, 17))
    assert run(tmp_path, "photo.ppm").stdout == "c 0.500\nb 0.375\na 0.125\n"
    for arguments, message in [((), "usage:"), (("absent.ppm",), "error: absent.ppm: No such file")]:
        result = run(tmp_path, *arguments)
        assert result.returncode == 2 and message in result.stderr


def test_the_demo_prints_boxes(tmp_path):
    detector, rgb = DETECTORS["diou"], photo(33, 150)
    model = detector.model(resize="letterbox", interpolation="darknet")
    build_demo(tmp_path, model, detector.outputs, rgb)
    printed = np.loadtxt(run(tmp_path, "photo.ppm", "0.6", "0.2").stdout.splitlines())
    np.testing.assert_allclose(
        printed, as_rows(ReferenceEngine(model).predict(rgb, score=0.6, iou=0.2).boxes), atol=0.06
    )
    assert "SCORE must be from 0 to 1" in run(tmp_path, "photo.ppm", "25").stderr


def test_the_demo_writes_a_mask_over_nothing_but_its_own(tmp_path):
    maps, rgb = np.random.default_rng(0).normal(size=(1, 1, 16, 24)).astype(np.float32), photo(130, 41)
    model = fixed_model([maps], Card(task="segment", labels=("\x1broad",), preprocessing=Preprocessing(resize="crop")))
    build_demo(tmp_path, model, [maps], rgb)
    expected = ReferenceEngine(model).predict(rgb).mask
    for _ in range(2):
        assert f"?road {(expected == 1).mean():.1%}" in run(tmp_path, "photo.ppm").stdout
    np.testing.assert_array_equal(Image.open(tmp_path / "mask.pgm"), expected)
    assert "it exists" in run(tmp_path, "photo.ppm", "photo.ppm").stderr
    np.testing.assert_array_equal(Image.open(tmp_path / "photo.ppm"), rgb)


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reader")
    write_entry(folder, fixed_model([LOGITS], Card(task="classify", preprocessing=Preprocessing())), [LOGITS])
    (folder / "reader.c").write_text(READER)
    compile_c(folder, *SANITIZED, "reader.c", "-o", "demo")
    return folder


IMAGES = [
    (b"P6\n1 1\n255\n\n #", "10 32 35 "),
    (b"P6 # by GIMP\n#more\n 1\t1 255 \x00\x80\xff", "0 128 255 "),
    (b"P5\r\n2 1\r\n255\r\n\x01\x02", "1 2 "),
    (b"P5\r2 1\r255\r\n\x02", "10 2 "),
    (b"P5 2 1 65535\n\xff\xff\x80\x00", "255 128 "),
    (b"P5 2 1 15\n\x0f\x01", "255 17 "),
    (b"P3\n1 1\n255\n1 2 # last\n3", "1 2 3 "),
    (b"\xef\xbb\xbfP2\r\n2 1\r\n1000\r\n1000\r\n 0\r\n", "255 0 "),
    (b"", "not a PPM"),
    (b"\xff\xd8\xff\xe0", "not a PPM"),
    (b"P6\n2 2\n255\nshort", "ends before its last pixel"),
    (b"P5 1 1 65535\n\xff", "ends before its last pixel"),
    (b"P6\n0 2\n255\n", "header is damaged"),
    (b"P6\n-2 2\n255\n", "header is damaged"),
    (b"P6\n99999999999999999999999 2\n255\n", "header is damaged"),
    (b"P6\n40000 2\n255\n", "more than 32768"),
    (b"P2 2 1 255 1 x 3", "not a number"),
    (b"P2 1 1 15 16", "above the header's"),
    (b"P6 32768 32768 65535 ", "ends before its last pixel"),
]


@pytest.mark.parametrize(("content", "expected"), IMAGES)
def test_images_are_read_or_refused_with_the_cause(reader, content, expected):
    (reader / "image.ppm").write_bytes(content)
    result = run(reader, "image.ppm")
    assert result.returncode == 0
    assert result.stdout == expected if expected[0].isdigit() else expected in result.stdout


def test_fuzzing_the_reader_finds_nothing(reader, tmp_path):
    """A fixed number of inputs, or as many as $NETKILN_FUZZ_SECONDS allow."""
    require("clang")
    harness = Path(__file__).with_name("fuzz_ppm.c")
    flags = ["-O1", "-g", *SANITIZED, "-fsanitize=fuzzer", "-I."]
    compile_c(reader, *flags, harness, "-o", tmp_path / "fuzz", compiler="clang")
    (tmp_path / "corpus").mkdir()
    for index, (content, _) in enumerate(IMAGES):
        (tmp_path / "corpus" / str(index)).write_bytes(content)
    seconds = os.environ.get("NETKILN_FUZZ_SECONDS")
    length = f"-max_total_time={max(1, round(float(seconds)))}" if seconds else "-runs=50000"
    # A child inherits the peak of its parent's resident memory, so only the limit on one allocation means anything.
    memory = ["-malloc_limit_mb=64", "-rss_limit_mb=0"]
    command = [*fixed_addresses(), "./fuzz", "corpus", "-seed=1", "-max_len=512", *memory, length]
    environment = {**os.environ, "ASAN_OPTIONS": "detect_leaks=0"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stderr[-3000:]
    assert int(re.search(r"Done (\d+) runs", result.stderr)[1]) > len(IMAGES)
