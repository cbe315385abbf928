import json

import cv2
import numpy as np
import pytest
from PIL import Image

import netkiln
from netkiln.engines.reference import ReferenceEngine
from netkiln.errors import UsageError
from netkiln.model import Card, Preprocessing

from support.answers import demo_lines, int8_verdict, verdict_on
from support.heads import fixed_model, photo, predict
from support.onnx_text import onnx_model, weights
from support.pictures import scene
from support.toys import save

MAP = np.random.default_rng(0).uniform(1, 9, (16, 24)).astype(np.float32)
PHOTOS = [scene(seed, 32, 24) for seed in range(24)]


def estimator():
    """Its depths span three powers of ten."""
    body = "a = Conv<pads=[1,1,1,1]>(x, w); r = Relu(a); b = Conv(r, v); y = Exp(b)"
    proto = onnx_model((1, 3, 24, 32), body, w=weights(8, 3, 3, 3), v=weights(1, 8, 1, 1))
    return netkiln.load(proto, task="depth", preprocess="signed")


@pytest.mark.parametrize("output", [MAP[None], MAP[None, None], MAP[None, ..., None]])
def test_depth_is_resized_to_the_photo(output):
    depth = predict(output, size=(131, 77), task="depth").depth
    assert depth.dtype == np.float32
    np.testing.assert_allclose(depth, cv2.resize(MAP, (131, 77)), atol=1e-4)


def test_a_letterbox_is_undone_and_what_a_crop_hid_is_nan():
    boxed = predict(MAP[None], size=(24, 8), preprocessing=Preprocessing(resize="letterbox"), task="depth")
    np.testing.assert_allclose(boxed.depth, MAP[4:12], atol=1e-5)
    cropped = predict(MAP[None], size=(40, 16), preprocessing=Preprocessing(resize="crop"), task="depth")
    np.testing.assert_allclose(cropped.depth, np.pad(MAP, ((0, 0), (8, 8)), constant_values=np.nan), atol=1e-5)


def test_several_maps_are_no_depth():
    with pytest.raises(UsageError, match="not one map of depth"):
        predict(np.stack([MAP, MAP])[None], task="depth")


def test_run_writes_the_depth_and_a_picture_that_brightens_with_it(tmp_path):
    ramp = np.tile(np.linspace(2, 5, 24, dtype=np.float32), (1, 16, 1))
    engine = ReferenceEngine(fixed_model([ramp], Card(task="depth", preprocessing=Preprocessing())))
    save(tmp_path / "a.png", photo(240, 160))
    for _ in range(2):
        (_,) = netkiln.run(engine, tmp_path, tmp_path)
    line = json.loads((tmp_path / "results.jsonl").read_text())
    assert line["depth_range"] == [2, 5]
    np.testing.assert_allclose(np.load(line["depth"]), cv2.resize(ramp[0], (240, 160)), atol=1e-4)
    assert (np.diff(np.array(Image.open(line["overlay"]).convert("L"), int)[40, 10:-10:20]) > 0).all()


@pytest.mark.parametrize("spoil", [lambda y: y * 1.08, lambda y: y + 0.08 * y.mean(), lambda y: np.roll(y, 1, axis=3)])
def test_slightly_spoilt_depth_fails_the_verdict(spoil):
    assert verdict_on(estimator(), PHOTOS, spoil).passed is False


def test_the_agreement_is_the_relative_error():
    found = verdict_on(estimator(), PHOTOS[:6], lambda y: y * 1.02)
    assert found.passed and found.value == pytest.approx(0.98, abs=1e-4)


def test_a_sound_int8_model_passes(tmp_path):
    assert int8_verdict(estimator(), PHOTOS, tmp_path).passed


def test_int8_depth_has_more_steps_than_a_byte_and_room_beyond_calibration():
    model = netkiln.load(
        onnx_model((1, 3, 24, 32), "y = Conv(x, w)", w=weights(1, 3, 1, 1, low=0.5)), task="depth", std=255
    )
    near = [np.float32(rgb.transpose(2, 0, 1) / 255 / 3) for rgb in PHOTOS]
    depth = ReferenceEngine(netkiln.quantize(model, "int8", near, verify=False)).predict(PHOTOS[0]).depth
    np.testing.assert_allclose(depth, ReferenceEngine(model).predict(PHOTOS[0]).depth, rtol=0.01)
    assert len(np.unique(depth)) > 500


@pytest.mark.slow
@pytest.mark.parametrize("resize", ["letterbox", "crop"])
def test_the_demo_gives_pythons_depth(tmp_path, resize):
    model = fixed_model([MAP[None]], Card(task="depth", preprocessing=Preprocessing(resize=resize)))
    rgb = photo(130, 41)
    expected = ReferenceEngine(model).predict(rgb).depth
    low, high = map(float, demo_lines(tmp_path, model, [MAP], rgb)[0].split())
    found = low + np.array(Image.open(tmp_path / "depth.pgm")) / 65535 * (high - low)
    np.testing.assert_allclose(found, np.nan_to_num(expected, nan=np.nanmin(expected)), atol=2e-4)
