import json

import cv2
import numpy as np
import pytest
from PIL import Image

import netkiln
from netkiln.data.video import VideoWriter, read_video
from netkiln.engines.reference import ReferenceEngine
from netkiln.errors import DataError, FreeSizeError, NetkilnWarning, UnsupportedError, UsageError
from netkiln.model import Card, ImageOutput
from netkiln.tasks.samples import prepare_image

from support.answers import int8_verdict, verdict_on
from support.onnx_text import onnx_model
from support.pictures import assert_within, network, proto_of, scene, whole_pass
from support.toys import save

ROUNDING = 0.51


def predict(model, rgb, **options):
    return ReferenceEngine(model).predict(rgb, **options).image


def pointwise(body, channels=3, card=None, preprocess="unit", **options):
    constants = {"k": 255.0, "zero": 0.0, "one": 1.0, "half": 0.5, "red": np.eye(3)[:1, :, None, None]}
    proto = onnx_model((1, channels, 8, 12), body, **{key: constants[key] for key in constants if key in body})
    return netkiln.load(proto, task="image", preprocess=preprocess, card=card, **options)


@pytest.mark.parametrize("name", ["denoiser", "enlarger", "unet", "unpadded", "one short"])
@pytest.mark.parametrize("size", [(32, 24), (104, 52), (20, 60), (28, 20)])
def test_tiles_give_what_one_pass_over_the_photo_gives(name, size):
    rgb = scene(0, *size)
    assert_within(predict(network(name), rgb, tile=True), whole_pass(name, rgb), ROUNDING)


@pytest.mark.parametrize(("name", "size"), [("global", (77, 45)), ("denoiser", (3, 2)), ("enlarger", (101, 9))])
def test_where_tiles_would_differ_the_network_takes_the_photos_size(name, size):
    rgb = scene(0, *size)
    assert_within(predict(network(name), rgb), whole_pass(name, rgb), ROUNDING)


def test_a_photo_that_is_no_multiple_of_the_stride_is_mirrored_up_to_one():
    rgb = scene(0, 61, 43)
    expected = whole_pass("unet", np.pad(rgb, ((0, 1), (0, 3), (0, 0)), "symmetric"))[:43, :61]
    assert_within(predict(network("unet"), rgb), expected, ROUNDING)


def test_tiles_that_differ_fade_into_each_other():
    ramp = np.tile(np.arange(200, dtype=np.uint8)[None, :, None], (70, 1, 3))
    made = predict(network("global"), ramp, tile=True).astype(int)
    # Tiles laid edge to edge would jump by their width.
    assert np.abs(np.diff(made, axis=1)).max() <= 2 and np.ptp(made, axis=0).max() <= 1


def test_a_photo_too_large_for_one_pass_goes_in_tiles(monkeypatch):
    monkeypatch.setattr("netkiln.tasks.image.whole._MOST_VALUES", 3 * 64 * 64)
    rgb = scene(0, 150, 90)
    with pytest.warns(NetkilnWarning, match="too much memory"):
        np.testing.assert_array_equal(
            predict(network("global"), rgb), predict(network("global", (64, 64)), rgb, tile=True)
        )


def test_a_photo_that_the_network_cuts_to_nothing_is_refused():
    with pytest.raises(DataError, match="4x9 is smaller than the border"):
        predict(network("unpadded"), scene(0, 4, 9))


def test_a_free_size_needs_no_flag_where_the_answer_does_not_depend_on_it():
    proto = proto_of("denoiser", (8, 8))
    for side, name in zip(proto.graph.input[0].type.tensor_type.shape.dim[2:], "hw", strict=True):
        side.dim_param = name
    assert netkiln.load(proto, task="image").size == (256, 256)
    for options in ({"task": "segment"}, {"card": Card(image=ImageOutput(resolution="network"))}):
        with pytest.raises(FreeSizeError):
            netkiln.load(proto, **options)


@pytest.mark.parametrize(("name", "scale", "first"), [("enlarger", 3, 0), ("one short", 2, 0), ("unpadded", 1, 2)])
def test_a_network_for_luma_keeps_the_photos_colour(name, scale, first):
    rgb = scene(0, 70, 50) // 4 + 90
    grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
    luma = whole_pass(name, grey)[..., 0]
    planes = cv2.resize(cv2.cvtColor(np.float32(rgb / 255), cv2.COLOR_RGB2YCrCb), None, fx=scale, fy=scale)
    planes = planes[first : first + luma.shape[0], first : first + luma.shape[1]].copy()
    planes[..., 0] = luma / 255
    model = network(name, channels=1)
    assert_within(predict(model, rgb), (255 * cv2.cvtColor(planes, cv2.COLOR_YCrCb2RGB)).clip(0, 255), 1.6)
    assert_within(predict(model, grey), luma, ROUNDING)


@pytest.mark.parametrize("preprocess", ["unit", "signed", "imagenet", "caffe"])
def test_the_output_is_read_as_the_inverse_of_the_preprocessing(preprocess):
    rgb = scene(0, 30, 20)
    np.testing.assert_array_equal(predict(pointwise("y = Identity(x)", preprocess=preprocess), rgb), rgb)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Sigmoid(x)", lambda x: 255 / (1 + np.exp(-x))),
        ("y = Clip(x, zero, one)", lambda x: 255 * x.clip(0, 1)),
        ("t = Tanh(x); a = Add(t, one); b = Mul(a, half); y = Mul(b, k)", lambda x: 127.5 * (np.tanh(x) + 1)),
        ("y = Tanh(x)", lambda x: 127.5 * (np.tanh(x) + 1)),
    ],
)
def test_the_last_layers_show_the_range(body, expected):
    rgb = scene(0, 12, 8)
    assert_within(predict(pointwise(body, preprocess="signed"), rgb), expected(rgb / 127.5 - 1), ROUNDING)


def test_the_card_has_the_last_word_and_is_saved(tmp_path):
    rgb, card = scene(0, 12, 8), Card(image=ImageOutput(range=(1, 0), channels="bgr"))
    pointwise("y = Clip(x, zero, one)", card=card).save(tmp_path / "a.onnx")
    np.testing.assert_array_equal(predict(netkiln.load(tmp_path / "a.onnx"), rgb), 255 - rgb[..., ::-1])


@pytest.mark.parametrize(
    ("body", "options", "cause"),
    [
        ("y = Conv(x, red)", {}, "black and white"),
        ("y = Tanh(x)", {"preprocess": "raw"}, "black and white"),
        ("s = Sigmoid(x); y = Concat<axis=1>(s, s, s)", {"channels": 1}, "red or blue"),
        ("y = Concat<axis=1>(x, x)", {}, "not a grey or colour image"),
    ],
)
def test_what_nothing_shows_is_not_guessed(body, options, cause):
    with pytest.raises(UsageError, match=cause):
        predict(pointwise(body, **options), scene(0, 12, 8))


@pytest.mark.parametrize(("last", "card"), [("Sigmoid", None), ("Identity", Card(scores="logits"))])
def test_a_matte_is_of_the_whole_photo_and_has_its_size(last, card):
    rgb, model = scene(0, 50, 31), pointwise(f"c = Conv(x, red); y = {last}(c)", card=card)
    small = 255 / (1 + np.exp(-(cv2.resize(rgb, (12, 8))[..., 0] / 255)))
    assert_within(predict(model, rgb), cv2.resize(small, (50, 31)), ROUNDING)
    with pytest.raises(UsageError, match="resolution: photo"):
        predict(model, rgb, tile=True)


def test_calibration_sees_the_photos_own_pixels():
    rgb = scene(0, 52, 44)
    tensor, _ = prepare_image(rgb, network("denoiser"))
    assert_within(255 * tensor[0].transpose(1, 2, 0), rgb[10:34, 10:42], 0.01)


def test_run_writes_the_image_or_a_video_of_it(tmp_path):
    rgb, engine = scene(0, 40, 30), ReferenceEngine(network("enlarger"))
    writer = VideoWriter(tmp_path / "clip.mp4", rgb, 10)
    writer.write(rgb, repeats=3)
    writer.close()
    inputs = [save(tmp_path / "a.png", rgb), tmp_path / "clip.mp4"]
    for _ in range(2):
        list(netkiln.run(engine, inputs, tmp_path / "out"))
    line = json.loads((tmp_path / "out" / "results.jsonl").read_text().splitlines()[0])
    assert (line["result"], line["result_width"]) == (str(tmp_path / "out" / "a.result.png"), 120)
    assert_within(np.array(Image.open(line["result"])), whole_pass("enlarger", rgb), ROUNDING)
    assert [frame.shape for frame, _ in read_video(tmp_path / "out" / "clip.result.mp4")] == [(90, 120, 3)] * 3
    assert len(list((tmp_path / "out").glob("[!.]*"))) == 3
    list(netkiln.run(engine, inputs[0], tmp_path / "one.jpg"))
    assert [Image.open(path).size for path in tmp_path.glob("one*")] == [(120, 90)]


PHOTOS = [scene(seed, 32, 24) for seed in range(24)]


@pytest.mark.parametrize(
    "spoil", [lambda y: y + 5 / 255, lambda y: np.roll(y, 1, axis=3), lambda y: np.round(y * 15) / 15]
)
def test_a_slightly_spoilt_image_fails_the_verdict(spoil):
    found = verdict_on(network("denoiser"), PHOTOS, spoil)
    assert (found.measure, found.passed) == ("psnr_db", False)
    assert found.value > 22


def test_the_agreement_is_the_psnr():
    found = verdict_on(network("denoiser"), PHOTOS[:4], lambda y: y + 2 / 255)
    assert found.passed and found.value == pytest.approx(20 * np.log10(255 / 2), abs=0.1)
    assert "PSNR: 42.1 dB (needs" in str(found)


def test_a_sound_int8_model_passes(tmp_path):
    assert int8_verdict(network("enlarger"), PHOTOS, tmp_path).passed


def test_int8_has_room_for_white_that_calibration_did_not_show(tmp_path):
    model = netkiln.load(
        onnx_model((1, 3, 24, 32), "y = Conv(x, w)", w=np.eye(3)[..., None, None]), task="image", std=255
    )
    dark = [np.float32(rgb.transpose(2, 0, 1) / 255 / 3) for rgb in PHOTOS]
    quantized = netkiln.quantize(model, "int8", dark, verify=False)
    assert_within(predict(quantized, PHOTOS[0]), PHOTOS[0], 2)


def test_train_refuses_the_task(tmp_path):
    pytest.importorskip("torch")
    with pytest.raises(UnsupportedError, match="cannot train an image-to-image network"):
        netkiln.train(network("denoiser"), tmp_path, tmp_path / "run")
