import json
import re

import numpy as np
import pytest

import netkiln
from netkiln.engines.reference import ReferenceEngine
from netkiln.errors import ModelError, UsageError
from netkiln.model import Card, Preprocessing
from netkiln.model.card import PoseCoding

from support import shared
from support.answers import demo_lines, int8_verdict, saved_photos, verdict_on
from support.heads import HEIGHT, WIDTH, fixed_model, photo
from support.onnx_text import onnx_model

# In the input's pixels, with their scores.
POINTS = np.array([(21.0, 30.5, 0.9), (70.3, 11.0, 0.5), (48.0, 55.2, 0.7), (9.9, 9.1, 0.4)])
# A photo of 192x64 is halved, and gets 16 rows of padding above it.
IN_PHOTO = (POINTS - (0, 16, 0)) * (2, 2, 1)


def hills(places, scores, cells, offset):
    """Parabolas, whose tops are found exactly."""
    return scores[:, None] - 0.01 * (np.arange(cells) + offset - places[:, None]) ** 2


x, y, score = POINTS.T
MAPS = hills(y / 4, score, HEIGHT // 4, 0.5)[:, :, None] + hills(x / 4, 0 * score, WIDTH // 4, 0.5)[:, None]
BINS = [hills(2 * x, score, 2 * WIDTH, 0)[None], hills(2 * y, score + 0.05, 2 * HEIGHT, 0)[None]]
CODINGS = {
    "heat maps": ([MAPS[None]], {}),
    "channels last": ([MAPS.transpose(1, 2, 0)[None]], {}),
    "bins": (BINS, {}),
    "bins, y first": (BINS[::-1], {}),
    "fractions": (
        [np.stack([y / HEIGHT, x / WIDTH, score], 1)[None, None]],
        {"pose": PoseCoding(fields=("y", "x", "score"), units="fractions")},
    ),
    "flat logits": (
        [np.stack([x, y, x, np.log(score / (1 - score))], 1).reshape(1, -1)],
        {"pose": PoseCoding(fields=("x", "y", "other", "score"), units="pixels"), "scores": "logits"},
    ),
}


def coded(name):
    outputs, fields = CODINGS[name]
    outputs = [np.float32(output) for output in outputs]
    return fixed_model(outputs, Card(task="pose", preprocessing=Preprocessing(resize="letterbox"), **fields)), outputs


@pytest.mark.parametrize("name", CODINGS)
def test_keypoints_land_in_the_photo(name):
    found = ReferenceEngine(coded(name)[0]).predict(photo(192, 64)).keypoints
    np.testing.assert_allclose(found, IN_PHOTO, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["heat maps", "channels last", "bins, y first", "flat logits"])
def test_the_demo_prints_them(name, tmp_path):
    lines = demo_lines(tmp_path, *coded(name), photo(192, 64))
    np.testing.assert_allclose(
        np.loadtxt(re.sub("at|,", "", line) for line in lines)[:, [2, 3, 1]], IN_PHOTO, atol=0.06
    )


def centre_of_darkness(order, unit):
    """Gives the middle of the dark pixels as each of four points."""
    rows, columns = np.indices((HEIGHT, WIDTH)).reshape(2, -1)
    places = np.stack([{"x": columns / unit[0], "y": rows / unit[1]}[axis] for axis in order], 1)
    body = "g = ReduceMean(x, one); f = Flatten(g); n = Mul(f, k); p = Softmax(n); c = MatMul(p, w); y = Expand(c, s)"
    return onnx_model((1, 3, HEIGHT, WIDTH), body, one=[1], k=-0.1, w=places, s=[1, 4, 2])


@pytest.mark.parametrize(("order", "units"), [("xy", "pixels"), ("yx", "pixels"), ("yx", "fractions")])
def test_the_order_and_units_are_measured(order, units):
    model = netkiln.load(centre_of_darkness(order, (1, 1) if units == "pixels" else (WIDTH, HEIGHT)), preprocess="raw")
    assert (model.card.task, model.card.pose) == ("pose", PoseCoding(fields=tuple(order), units=units))
    rgb = np.full((HEIGHT, WIDTH, 3), 255, np.uint8)
    rgb[10, 70] = 0
    np.testing.assert_allclose(ReferenceEngine(model).predict(rgb).keypoints, [(70, 10, 1)] * 4, atol=0.01)


def test_a_table_that_does_not_follow_the_image_is_not_guessed():
    still = fixed_model([np.full((1, 17, 3), 0.5, np.float32)])
    assert netkiln.load(still, preprocess="raw").card.task == "raw"
    with pytest.raises(ModelError, match="how its keypoints are coded"):
        ReferenceEngine(netkiln.load(still, preprocess="raw", task="pose")).predict(photo(9, 9))


def test_maps_of_another_shape_than_the_input_are_refused():
    model = netkiln.load(fixed_model([np.zeros((1, 5, 16, 16), np.float32)]), preprocess="raw", task="pose")
    with pytest.raises(UsageError, match="not a heat map for each keypoint"):
        ReferenceEngine(model).predict(photo(9, 9))


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0)])
def test_nearly_as_many_points_as_cells_are_read_the_right_way_round(order):
    maps = np.zeros((17, 16, 16), np.float32)
    maps[:, 3, 9] = 1
    model = netkiln.load(fixed_model([maps.transpose(order)[None]], size=(64, 64)), preprocess="raw", task="pose")
    np.testing.assert_allclose(ReferenceEngine(model).predict(photo(64, 64)).keypoints, [(38, 14, 1)] * 17)


def spot_finder():
    """A heat map for each of red, green and blue."""
    weights = np.eye(3)[..., None, None] * np.ones((4, 4)) / 16
    proto = onnx_model((1, 3, HEIGHT, WIDTH), "c = Conv<strides=[4,4]>(x, w); y = Relu(c)", w=weights)
    return netkiln.load(proto, task="pose", preprocess="unit")


PLACES = np.random.default_rng(0).uniform(12, (WIDTH - 12, HEIGHT - 12), (24, 3, 2))
ROWS, COLUMNS = np.indices((HEIGHT, WIDTH))[..., None] + 0.5
SPOTS = [np.uint8(255 * np.exp(-((COLUMNS - at[:, 0]) ** 2 + (ROWS - at[:, 1]) ** 2) / 72)) for at in PLACES]


def test_a_sound_int8_model_passes_and_keypoints_that_are_off_fail(tmp_path):
    sound = int8_verdict(spot_finder(), SPOTS, tmp_path)
    assert (sound.measure, sound.passed) == ("oks", True)
    # Three keypoints get a wide tolerance, and 16 pixels is about a third of the subject.
    assert verdict_on(spot_finder(), SPOTS, lambda maps: np.roll(maps, 4, axis=3)).passed is False
    assert verdict_on(spot_finder(), SPOTS, lambda maps: np.roll(maps, 1, axis=3), "fp32").passed is False
    assert verdict_on(spot_finder(), SPOTS, lambda maps: maps * 0.6).passed is False


def test_it_is_scored_on_the_photos_with_one_subject(tmp_path):
    saved_photos(tmp_path / "val2017", SPOTS[:3])
    images = [{"id": n, "file_name": f"{n:03}.png", "width": WIDTH, "height": HEIGHT} for n in range(3)]
    # The second is labelled 20 pixels off, and the third has two subjects.
    labelled = [(0, PLACES[0]), (1, PLACES[1] + (0, 20)), (2, PLACES[2]), (2, PLACES[3])]
    box = {"category_id": 1, "bbox": [0, 0, WIDTH, HEIGHT], "area": 900}
    objects = [
        {"id": number, "image_id": image, "keypoints": np.c_[places, [2] * 3].ravel().tolist(), **box}
        for number, (image, places) in enumerate(labelled)
    ]
    data = {"images": images, "annotations": objects, "categories": [{"id": 1, "name": "a", "keypoints": list("rgb")}]}
    (tmp_path / "person_keypoints_val2017.json").write_text(json.dumps(data))
    result = netkiln.evaluate(spot_finder(), tmp_path / "person_keypoints_val2017.json", engine="reference")
    assert (result.task, result.samples) == ("pose", 2)
    assert result.metrics["oks"] == pytest.approx((1 + np.exp(-(20**2) / (2 * 900 * (2 / 3) ** 2))) / 2, abs=0.01)


@pytest.mark.slow
def test_movenet_needs_no_flags():
    pytest.importorskip("tensorflow")
    model = netkiln.load(shared("models", "tflite", "movenet", "movenet_single_pose_lightning_ptq.tflite"))
    found = ReferenceEngine(model).predict(shared("data", "coco", "images", "val2017", "000000000785.jpg")).keypoints
    # LiteRT's own answers move this far when a tenth of the pixels change by one level.
    np.testing.assert_allclose(found[[0, 5, 15], :2], [(370, 80), (404, 113), (475, 362)], atol=13)
