"""The C gives Python's image, and the trained networks give their makers'."""

import ctypes
import subprocess

import cv2
import numpy as np
import pytest
from PIL import Image

import netkiln
from netkiln.compiler.pixels import pixel_entry
from netkiln.data.images import read_image
from netkiln.engines.reference import ReferenceEngine
from netkiln.model import Card, ImageOutput, Preprocessing

from support import shared
from support.answers import demo_lines
from support.heads import fixed_model
from support.pictures import assert_within, network, scene, whole_pass
from support.pixel_entry import CImage, compile_c, write_entry

pytestmark = pytest.mark.slow

# The network is Python's, so that only the entry is compiled.
NETWORK = """
#include "net.h"
void (*net_callback)(const float *, float *);
int net_run(void *arena, const net_threads *threads, const float *input, float *output) {
    (void)arena, (void)threads;
    net_callback(input, output);
    return 0;
}
"""
FLOATS = ctypes.POINTER(ctypes.c_float)


def entry_of(folder, model):
    engine, ((_, shape),) = ReferenceEngine(model), model.input_shapes.items()
    write_entry(folder, model, [np.zeros(1)])
    (folder / "network.c").write_text(NETWORK)
    compile_c(folder, "-shared", "-fPIC", "net_pixels.c", "network.c", "-o", "net.so", "-lm")
    library = ctypes.CDLL(str(folder / "net.so"))
    memory = np.zeros(pixel_entry(model, "net").workspace_bytes + 64, np.uint8)

    @ctypes.CFUNCTYPE(None, FLOATS, FLOATS)
    def callback(given, taken):
        (output,) = engine(np.ctypeslib.as_array(given, shape))
        np.ctypeslib.as_array(taken, output.shape)[:] = output

    def make(rgb, capacity=1 << 20):
        ctypes.c_void_p.in_dll(library, "net_callback").value = ctypes.cast(callback, ctypes.c_void_p).value
        arena, pixels = memory.ctypes.data + -memory.ctypes.data % 64, np.full(capacity, 77, np.uint8)
        given, made = CImage(rgb.ctypes.data, *rgb.shape[1::-1], 0, 0 if rgb.ndim == 3 else 2), CImage()
        arguments = ctypes.byref(given), pixels.ctypes, ctypes.c_size_t(capacity), ctypes.byref(made)
        status = library.net_make_image(ctypes.c_void_p(arena), None, *arguments)
        shape = (made.height, made.width, 3)[: 2 if made.format else 3]
        return status or pixels[: np.prod(shape)].reshape(shape)

    return make


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("enlarger", {"channels": 1}),
        ("one short", {"channels": 1}),
        ("unpadded", {"channels": 1}),
        ("unet", {"preprocess": "caffe"}),
        ("global", {}),
    ],
)
def test_tiles_in_c_give_pythons_image(tmp_path, name, options):
    model = network(name, **options)
    make = entry_of(tmp_path, model)
    for size in [(32, 24), (107, 53), (21, 61), (33, 25), (5, 7)]:
        rgb = scene(0, *size)
        # The C blends in bytes, so where four tiles meet it rounds four times.
        assert_within(make(rgb), ReferenceEngine(model).predict(rgb, tile=True).image, 2 if name == "global" else 1)


def test_a_grey_image_stays_grey_and_what_does_not_fit_is_refused(tmp_path):
    make, grey = entry_of(tmp_path, network("unpadded", channels=1)), scene(0, 50, 40)[..., 0].copy()
    assert_within(make(grey, capacity=46 * 36), whole_pass("unpadded", grey)[..., 0], 0.51)
    assert make(grey, capacity=46 * 36 - 1) == -1
    assert make(grey[:4]) == -100


@pytest.mark.parametrize(
    ("shape", "image", "scores"),
    [
        ((1, 128, 192, 3), ImageOutput(range=(-2, 2), channels="bgr"), None),
        ((1, 16, 24), ImageOutput(), "logits"),
        ((1, 3, 32, 48), ImageOutput(range=(-2, 2)), None),
    ],
)
def test_the_demo_writes_the_image(tmp_path, shape, image, scores):
    output, rgb = np.random.default_rng(0).normal(size=shape).astype(np.float32), scene(0, 230, 141)
    model = fixed_model(
        [output], Card(task="image", image=image, scores=scores, preprocessing=Preprocessing(resize="crop"))
    )
    expected = ReferenceEngine(model).predict(rgb).image
    assert demo_lines(tmp_path, model, [output], rgb) == [f"{expected.shape[1]}x{expected.shape[0]}"]
    assert_within(np.array(Image.open(next(tmp_path.glob("result.p?m")))), expected, 2 if shape[-1] == 3 else 1)


def wechat_by_opencv(model, grey):
    net = cv2.dnn.readNet(
        *(str(shared("models", "caffe", "wechat-sr", f"sr.{end}")) for end in ("prototxt", "caffemodel"))
    )
    net.setInput(np.float32(grey[None, None] / 255))
    return net.forward()


def in_one_pass(model, grey):
    """OpenCV cannot run ESPCN. Loading it has compared its graph with TensorFlow's."""
    return ReferenceEngine(netkiln.load(model, size=grey.shape[::-1]))(np.float32(grey[None, None] / 255))[0]


@pytest.mark.parametrize(
    ("file", "oracle"),
    [("tensorflow/espcn/ESPCN_x2.pb", in_one_pass), ("caffe/wechat-sr/sr.prototxt", wechat_by_opencv)],
)
def test_trained_enlargers_give_the_image_of_one_pass_from_python_and_from_the_demo(tmp_path, file, oracle):
    model = netkiln.load(shared("models", file), size=96, task="image", preprocess="unit")
    netkiln.build(model, tmp_path / "net")
    subprocess.run(["make", "-s", "demo"], cwd=tmp_path / "net", check=True)
    engine = ReferenceEngine(model)
    skier = read_image(shared("data", "coco", "images", "val2017", "000000000785.jpg"))
    grey = cv2.cvtColor(skier, cv2.COLOR_RGB2GRAY)
    for part in (grey[:301, 200:], grey[40:131, 320:430]):
        expected = (255 * oracle(model, part)[0, 0]).clip(0, 255)
        assert_within(engine.predict(part).image, expected, 0.6)
        Image.fromarray(part).save(tmp_path / "photo.pgm")
        subprocess.run([tmp_path / "net" / "demo", "photo.pgm"], cwd=tmp_path, check=True)
        assert_within(np.array(Image.open(tmp_path / "result.pgm")), expected, 0.6)
