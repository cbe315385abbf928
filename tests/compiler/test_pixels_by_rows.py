"""The pixel entry of builds that save memory, and the budget that covers it."""

import re

import numpy as np
import pytest
from PIL import Image

import netkiln
from netkiln.building.entries import fault_in_frame
from netkiln.compiler import Goal, make_plan, pixels
from netkiln.compiler.emit import emit_artifact
from netkiln.compiler.targets import Target, find_target
from netkiln.engines.native import NativeEngine
from netkiln.errors import UsageError
from netkiln.tasks.preprocess import preprocess

from support import require, shared
from support.compiling import run
from support.every_task import network_for
from support.heads import photo
from support.small_networks import mobile_model
from support.tensorflow import tf  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::netkiln.errors.NetkilnWarning")]
CAMERA = """
#include "net.h"
static const uint8_t frame[] = {%s};
static _Alignas(NET_ARENA_ALIGNMENT) unsigned char arena[NET_PIXELS_ARENA_BYTES];
_Static_assert(sizeof arena + NET_STACK_BYTES <= 48 * 1024, "RAM");
net_class top[5];
int look(void) { return net_classify(arena, NULL, &(net_image){frame, 320, 240, 0, NET_RGB565}, top, 5); }
"""
PRINTER = """
#include <stdio.h>
#include "net.h"
extern net_class top[];
int look(void);
int main(void) {
    for (int i = 0, count = look(); i < count; i++) printf("%d %.9g\\n", top[i].index, top[i].score);
    return 0;
}
"""


def in_int8(model):
    photos = [photo(60 + index, 45) for index in range(4)]
    samples = [preprocess(rgb, model.card.preprocessing, model.size)[0] for rgb in photos]
    return netkiln.quantize(model, "int8", samples, verify=False, calibration="minmax", integer_only=True)


def test_mobilenet_goes_from_a_frame_to_a_class_in_48_kib_of_a_cortex_m0(tf, tmp_path):  # noqa: F811
    require("arm-none-eabi-gcc", "qemu-system-arm")
    model = netkiln.load(
        shared("models", "tflite", "mobilenet-v1-0.25-128", "mbnet128_0.25_q.tflite"), preprocess="unit"
    )
    report = netkiln.build(model, tmp_path, target="cortex-m0", ram=48 * 1024, name="net")
    assert report.passed and report.pixels_arena_bytes <= 48 * 1024
    source = sorted(shared("data", "imagenet", "images").glob("*/*"))[72]
    red, green, blue = np.moveaxis(np.asarray(Image.open(source).convert("RGB").resize((320, 240)), "<u2"), 2, 0)
    red, green, blue = red >> 3, green >> 2, blue >> 3
    (tmp_path / "camera.c").write_text(CAMERA % ",".join(map(str, (red << 11 | green << 5 | blue).tobytes())))
    (tmp_path / "programs" / "demo.c").write_text(PRINTER)
    printed = run("make", "-s", "run", "LDFLAGS=camera.c", cwd=tmp_path).stdout

    rgb = np.dstack([red << 3 | red >> 2, green << 2 | green >> 4, blue << 3 | blue >> 2]).astype(np.uint8)
    scores = netkiln.compile(model, "reference")(preprocess(rgb, model.card.preprocessing, model.size)[0])[0].ravel()
    indices, found = np.array(printed.split(), np.float32).reshape(5, 2).T
    # OpenCV's builds differ by a level in some pixels.
    assert indices[0] == scores.argmax() and found == pytest.approx(scores[indices.astype(int)], abs=0.02)

    flags = ["-mcpu=cortex-m0", "-mthumb", "-Ilibrary", "-nostartfiles", "-Wl,--gc-sections,-e,look"]
    run("arm-none-eabi-gcc", *flags, "camera.c", "libnet.a", cwd=tmp_path)
    symbols = run("arm-none-eabi-nm", "a.out", cwd=tmp_path).stdout
    assert "net_weights" in symbols
    assert not re.findall(r"__aeabi_(?:c?[fd]|.*2[fd]).*|__\w+[sd]f\d?\b|\b(?:exp|log|rint)f?\b", symbols)


@pytest.mark.parametrize("kind", ["image", "masks"])
def test_answers_by_rows_are_those_through_floats(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(Target, "is_for_microcontrollers", False)
    model = in_int8(network_for(kind, tmp_path))
    Image.fromarray(photo(71, 39)).save(tmp_path / "photo.ppm")
    answers, arenas = [], []
    for optimize in ("speed", "size"):
        report = netkiln.build(model, folder := tmp_path / optimize, optimize=optimize, target="portable", threads=2)
        run("make", "-s", "demo", "CFLAGS=-O0 -Wall -Wextra -Werror -fsanitize=address", cwd=folder)
        printed = run("./demo", "../photo.ppm", cwd=folder).stdout
        answers.append([printed, *(path.read_bytes() for path in sorted(folder.glob("*.p?m")))])
        arenas.append(report.pixels_arena_bytes)
    assert answers[0] == answers[1] and any(answers[0]) and report.passed
    assert arenas[1] < arenas[0]


@pytest.mark.parametrize("options", [{"package": "arduino"}, {"target": "portable"}], ids=str)
def test_a_chip_without_a_target_of_its_own_holds_no_float_input(options, tmp_path):
    report = netkiln.build(in_int8(network_for("classify", tmp_path)), tmp_path / "c", **options)
    assert report.passed and report.pixels_arena_bytes - report.arena_bytes < 3 * 16 * 24


def test_a_build_fails_if_its_pixel_entry_differs_from_python(tmp_path, monkeypatch):
    model = in_int8(network_for("classify", tmp_path))
    model = model.with_card(model.card.replace(preprocessing=model.card.preprocessing.replace(resize="letterbox")))
    assert netkiln.build(model, tmp_path / "right", optimize="size", batch=2).passed
    text = pixels.source_text
    monkeypatch.setattr(pixels, "source_text", lambda *path: text(*path).replace("= row.margin[c]", "= 0"))
    report = netkiln.build(model, tmp_path / "wrong", optimize="size", batch=2)
    assert (report.passed, report.reference) == (False, "the Python pipeline")


def test_the_stack_holds_a_pixel_entry_that_runs_inside_a_chain(tmp_path):
    require("arm-none-eabi-gcc", "qemu-system-arm")
    model = mobile_model("int8")
    model = model.with_card(
        model.card.replace(task="segment", preprocessing=model.card.preprocessing.replace(interpolation="area"))
    )
    plan = make_plan(model, find_target("cortex-m0"), Goal("size"))
    entry = pixels.pixel_entry(model, "net", plans=[plan])
    engine = NativeEngine(model, artifact=(artifact := emit_artifact(plan, "net", pixels=entry)))
    assert plan.steps[0].call.chain and fault_in_frame(model, engine, entry) is None
    assert 0 < engine.code.stack_bytes <= artifact.stack_bytes


def test_the_budget_covers_an_entry_that_goes_through_floats(tmp_path):
    model = network_for("segment", tmp_path)
    with pytest.raises(UsageError, match="the pixel entry takes") as refusal:
        netkiln.build(model, tmp_path / "c", ram=4 * 3 * 16 * 24, name="net")
    least = int(re.search(r"ram=(\d+)", str(refusal.value))[1])
    assert netkiln.build(model, tmp_path / "c", ram=least, name="net").pixels_arena_bytes == least
    (tmp_path / "fits.c").write_text(f'#include "net.h"\n_Static_assert(NET_PIXELS_ARENA_BYTES == {least}, "");\n')
    run("cc", "-fsyntax-only", "-Ic", "fits.c", cwd=tmp_path)
