"""Deep, transparent and four-channel photos, from the file to the network's input."""

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

import netkiln
from netkiln.errors import DataError
from netkiln.model import Card, Preprocessing
from netkiln.ops.builder import GraphBuilder
from netkiln.tasks.samples import open_samples, prepare_image, seeded_samples

from support.toys import noise, save

WIDTH, HEIGHT = 16, 12


def network(channels, **preprocessing):
    """Its two scores are the input's mean, negated and as it is."""
    builder = GraphBuilder("level")
    image = builder.input("image", (1, channels, HEIGHT, WIDTH))
    weight = np.ones((2, channels, 1, 1), np.float32) * np.array([-1, 1], np.float32).reshape(2, 1, 1, 1) / channels
    pooled = builder.op("GlobalAveragePool", builder.op("Conv", image, weight, name="conv"), name="pool")
    kind = {1: "gray", 3: "rgb", 4: "rgba"}[channels]
    card = Card(task="classify", labels=("cold", "hot"), preprocessing=Preprocessing(channels=kind, **preprocessing))
    return builder.finish([builder.op("Flatten", pooled, name="scores")], card)


def seen(image, channels, **preprocessing):
    return prepare_image(image, network(channels, **preprocessing))[0][0].transpose(1, 2, 0)


def deep(channels, most=65535, least=0):
    return np.random.default_rng(0).integers(least, most, (HEIGHT, WIDTH, channels), np.uint16, endpoint=True)


def write(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    assert cv2.imwrite(str(path), pixels[..., [2, 1, 0, 3][: pixels.shape[2]]] if pixels.shape[2] > 1 else pixels)
    return path


FILES = [("png", 1), ("png", 3), ("png", 4), ("tif", 1), ("tif", 3), ("tif", 4), ("pgm", 1), ("ppm", 3)]


@pytest.mark.parametrize(("suffix", "channels"), FILES)
def test_a_network_in_the_sensors_units_sees_the_stored_values(tmp_path, suffix, channels):
    pixels = deep(channels, 7900, 7700)
    found = seen(write(tmp_path / f"a.{suffix}", pixels), channels, mean=[7800], std=[50])
    np.testing.assert_allclose(found, (pixels - 7800.0) / 50, atol=1e-4)


@pytest.mark.parametrize(("suffix", "channels"), FILES)
def test_a_network_for_bytes_sees_16_bits_scaled_to_255(tmp_path, suffix, channels):
    found = seen(write(tmp_path / f"a.{suffix}", deep(channels)), channels, std=[255])
    np.testing.assert_allclose(found, deep(channels) / 65535, atol=1e-6)


@pytest.mark.parametrize(("magic", "channels"), [(b"P5", 1), (b"P6", 3)])
def test_a_pnm_says_which_value_is_white(tmp_path, magic, channels):
    pixels = deep(channels, 4095)
    path = save(tmp_path / "a.pnm", magic + b"\n16 12\n4095\n" + pixels.astype(">u2").tobytes())
    np.testing.assert_allclose(seen(path, channels, std=[255]), pixels / 4095, atol=1e-6)
    np.testing.assert_allclose(seen(path, channels, mean=[2000]), pixels - 2000.0, atol=1e-2)


def test_12_bits_stop_a_network_for_bytes_until_it_is_told_their_white(tmp_path, cli):
    network(3, mean=[127.5], std=[127.5]).save(tmp_path / "net.onnx")
    line = ("run", tmp_path / "net.onnx", write(tmp_path / "a.png", deep(3, 4095, 3000)), "--engine", "reference")
    refused = cli(*line)
    assert refused.code == 2 and not refused.out and "--white-level 4095" in refused.err
    assert cli(*line, "--white-level", "4095").out.split()[1] == "hot"


def test_a_dark_photo_that_was_made_from_bytes_needs_no_white_level():
    dark = noise(0) // 8
    np.testing.assert_array_equal(seen(dark.astype(np.uint16) * 257, 3), dark)


def test_mean_0_and_std_1_do_not_say_their_units():
    with pytest.raises(DataError, match=r"white_level=.keep"):
        seen(deep(3), 3)
    np.testing.assert_array_equal(seen(deep(3), 3, white_level="keep"), deep(3))
    np.testing.assert_allclose(seen(deep(3), 3, white_level="auto"), deep(3) / 257, atol=1e-4)


@pytest.mark.parametrize(
    ("image", "preprocessing", "cause"),
    [
        (noise(0), {"mean": [7800], "std": [50]}, "has 8 bits"),
        (noise(0) / 255, {"std": [65535]}, "from 0 to 1"),
        (noise(0) / 127.5 - 1, {"std": [255]}, "which value is white"),
        (noise(0) * np.nan, {"std": [255]}, "NaN"),
        (deep(3), {"std": [255], "white_level": 4095}, "beyond the white level"),
    ],
)
def test_values_that_do_not_fit_the_networks_units_are_refused(image, preprocessing, cause):
    with pytest.raises(DataError, match=cause):
        seen(image, 3, **preprocessing)


@pytest.mark.parametrize("scale", [1, 255])
def test_floats_up_to_1_or_255_are_a_photo(scale):
    np.testing.assert_allclose(seen(noise(0) / scale, 3, std=[255]), noise(0) / 255, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_predict_tells_apart_values_that_share_their_high_byte(dtype):
    engine = netkiln.compile(network(1, mean=[7800], std=[50]), "reference")
    answers = [engine.predict(np.full((30, 40), value, dtype)).classes[0] for value in (7700, 7900)]
    assert [answer.label for answer in answers] == ["cold", "hot"]
    assert [answer.score for answer in answers] == pytest.approx([1 / (1 + np.exp(-4))] * 2, abs=1e-4)


def thermal_set(root):
    for split in ("train", "val"):
        for label, level in (("cold", 7700), ("hot", 7900)):
            for index in range(4):
                write(root / split / label / f"{index}.png", deep(1, 10) + level + index + 5 * (split == "val"))
    return root


def test_eval_and_calibration_keep_the_depth(tmp_path):
    model, data = network(1, mean=[7800], std=[50]), thermal_set(tmp_path)
    assert netkiln.evaluate(model, data, engine="reference").metrics["top1"] == 1
    np.testing.assert_allclose(
        open_samples(data / "train", model)[0].inputs[0].ravel(), deep(1, 10).ravel() / 50 - 2, 1e-4
    )
    assert np.abs(seeded_samples(model, 1)[0].inputs[0]).max() < 3


@pytest.mark.slow
def test_training_keeps_the_depth(tmp_path, cli):
    network(1, mean=[7800], std=[50]).save(tmp_path / "net.onnx")
    data = thermal_set(tmp_path / "data")
    outcome = cli("train", tmp_path / "net.onnx", "--data", data, "-o", tmp_path / "run", "--epochs", "2")
    assert outcome.code == 0, outcome.err
    assert netkiln.evaluate(netkiln.load(tmp_path / "run" / "best.onnx"), data, engine="reference").metrics["top1"] == 1


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize(("photometric", "extra"), [("minisblack", [0] * 3), ("rgb", [0]), ("rgb", [2])])
def test_four_bands_come_in_their_stored_order(tmp_path, dtype, planar, photometric, extra):
    pixels, mean, std = deep(4, 255).astype(dtype), [10, 20, 30, 40], [2, 3, 4, 5]
    options = {"photometric": photometric, "extrasamples": extra, "planarconfig": "separate" if planar else "contig"}
    tifffile.imwrite(tmp_path / "a.tif", pixels.transpose(2, 0, 1) if planar else pixels, **options)
    found = seen(tmp_path / "a.tif", 4, mean=mean, std=std, white_level="keep")
    np.testing.assert_allclose(found, (pixels - np.array(mean)) / std, atol=1e-4)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("photometric", ["rgb", "minisblack"])
def test_a_deep_tiff_is_turned_as_one_of_bytes_is(tmp_path, orientation, photometric):
    tags = [(274, "H", 1, orientation)]
    tifffile.imwrite(tmp_path / "8.tif", noise(0), extratags=tags)
    options = {"photometric": photometric, "planarconfig": "contig", "extratags": tags}
    tifffile.imwrite(tmp_path / "16.tif", noise(0).astype(np.uint16) * 257, **options)
    np.testing.assert_allclose(seen(tmp_path / "16.tif", 3), seen(tmp_path / "8.tif", 3), atol=1)


def test_a_photo_without_a_fourth_channel_is_not_given_one():
    with pytest.raises(DataError, match="has 3 channel"):
        seen(noise(0), 4, std=[255])


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "16 bits"])
@pytest.mark.parametrize(("ink", "paper"), [(0, 255), (255, 0)])
def test_ink_on_transparency_can_be_seen(tmp_path, mode, ink, paper):
    is_ink = noise(0)[..., :1] > 128
    pixels = np.dstack([np.full((HEIGHT, WIDTH, 3), ink), is_ink * 255]).astype(np.uint8)
    if mode == "16 bits":
        write(tmp_path / "a.png", pixels.astype(np.uint16) * 257)
    else:
        save(tmp_path / "a.png", Image.fromarray(pixels).convert(mode))
    np.testing.assert_allclose(seen(tmp_path / "a.png", 1, std=[255]), np.where(is_ink, ink, paper) / 255, atol=1e-5)


@pytest.mark.parametrize("suffix", ["png", "tif", "ppm"])
def test_a_truncated_deep_image_is_named(tmp_path, suffix):
    path = write(tmp_path / f"a.{suffix}", deep(3))
    with pytest.raises(DataError, match=f"a.{suffix} "):
        seen(save(path, path.read_bytes()[:600]), 3, std=[255])
