"""The C of each family agrees with Python, whose own tests hold it to the formulas."""

import subprocess

import cv2
import numpy as np
import pytest

import netkiln
from benchmarks.detectors import read_demo
from netkiln.engines.reference import ReferenceEngine
from netkiln.model import Card, Decoding
from netkiln.tasks import task_of

from support.families import FAMILIES
from support.heads import photo
from support.onnx_text import onnx_model, weights
from support.pixel_entry import SANITIZED, compile_c, write_entry

pytestmark = pytest.mark.slow

LETTERBOX, CROP = {"resize": "letterbox"}, {"resize": "crop", "crop_fraction": 0.8}
# Between them, these use every rule. The other families differ from one of them in constants alone.
FITS = {
    "yolov8-seg": LETTERBOX,
    "tflite-seg": CROP,
    "yolov8-obb": {},
    "end-to-end-obb": LETTERBOX,
    "end-to-end-pose": LETTERBOX,
    "heads-five": {},
    "yolov8-heads": CROP,
    "fastestdet": {},
    "detr": {},
    "yunet": LETTERBOX,
    "face-mask-ssd": {},
    "stored-priors": CROP,
}
DRAW = """
#include <stdio.h>
#include <string.h>
#include "net.h"
static _Alignas(64) unsigned char arena[NET_PIXELS_ARENA_BYTES];
static uint8_t pixels[70 * 150], mask[70 * 150];
int main(void) {
    net_image image = {pixels, 150, 70, 0, NET_GRAY}, empty = {pixels, 0, 70, 0, NET_GRAY};
    net_box boxes[5];
    const int count = net_detect(arena, NULL, &image, 0.25f, 0.45f, boxes, 5);
    for (int i = 0; i < count; i++) {
        memset(mask, 7, sizeof mask);
        if (net_box_mask(arena, &image, &boxes[i], mask) < 1 || !fwrite(mask, sizeof mask, 1, stdout)) return 1;
    }
    if (net_box_mask(arena, &empty, boxes, mask) != NET_BAD_IMAGE) return 2;
    boxes->cell = 126;
    return net_box_mask(arena, &image, boxes, mask) != NET_BAD_ARGUMENT;
}
"""


def built(folder, name, main, *flags):
    engine = ReferenceEngine(FAMILIES[name].model(**FITS[name]))
    write_entry(folder, engine.model, [np.float32(output) for output in FAMILIES[name].outputs])
    compile_c(folder, *flags, main, "net_pixels.c", "net_labels.c", "network.c", "-o", "program", "-lm")
    return engine


@pytest.mark.parametrize("name", FITS)
def test_the_demo_prints_what_python_finds(tmp_path, name):
    engine = built(tmp_path, name, "demo.c")
    for size, score, iou in (((200, 93), 0.3, 0.4), ((31, 77), 0.0, 0.7)):
        cv2.imwrite(str(tmp_path / "a.ppm"), photo(*size))
        printed = subprocess.check_output(["./program", "a.ppm", str(score), str(iou)], cwd=tmp_path, text=True)
        answer = engine.predict(photo(*size), score=score, iou=iou)
        expected = task_of(engine.model).summarize(answer).record["boxes"]
        assert len(expected) > 3
        for actual, wanted in zip(read_demo(printed), expected, strict=True):
            assert actual.keys() == wanted.keys() - {"index", "angle"} and actual.pop("label") == wanted["label"]
            for key, value in actual.items():
                np.testing.assert_allclose(value, wanted[key], atol={"score": 1e-3, "mask_pixels": 1}.get(key, 0.06))


def test_a_mask_is_drawn_into_the_callers_bytes(tmp_path):
    (tmp_path / "draw.c").write_text(DRAW)
    engine = built(tmp_path, "yolov8-seg", "draw.c", *SANITIZED)
    masks = np.frombuffer(subprocess.check_output(["./program"], cwd=tmp_path), np.uint8).reshape(-1, 70, 150)
    expected = np.array([box.mask for box in engine.predict(photo(150, 70), max_boxes=5).boxes])
    assert masks.shape == expected.shape and np.count_nonzero(masks != expected) <= 2


def test_each_size_of_a_build_has_its_own_mask_function(tmp_path):
    body = "head = Conv<strides=[8,8]>(x, w); maps = Conv<strides=[4,4]>(x, v)"
    proto = onnx_model("float[1,3,H,W] x", body, outputs="head, maps", w=weights(7, 3, 1, 1), v=weights(2, 3, 1, 1))
    fields = {"outputs": [["box", "classes", "mask"], ["prototypes"]], "grid": "strides", "strides": [8]}
    decoding = Decoding(layout="custom", boxes="center", units="strides", sizes="exp", activation="sigmoid", **fields)
    model = netkiln.load(proto, size=32, preprocess="unit", card=Card(decoding=decoding))
    netkiln.build(model, tmp_path / "out", sizes=[(32, 32), (64, 48)], name="net")
    calls = " + ".join(f"net_{size}_box_mask(0, 0, 0, 0)" for size in ("32x32", "64x48"))
    (tmp_path / "out" / "a.c").write_text(
        f'#include "net.h"\nint main(void) {{ return {calls} != 2 * NET_BAD_ARENA; }}\n'
    )
    subprocess.run(["make", "-s", "libnet.a", "CFLAGS=-O0"], cwd=tmp_path / "out", check=True)
    compile_c(tmp_path / "out", "a.c", "libnet.a", "-o", "a", "-lm")
    subprocess.run([tmp_path / "out" / "a"], check=True)
