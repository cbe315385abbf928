import colorsys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from netkiln.model import Preprocessing
from netkiln.model.recipe import Augmentation
from netkiln.tasks.preprocess import preprocess
from netkiln.training.augment import blurred, normalized, recolored
from netkiln.training.augment.window import draw_window

from support.toys import noise, plain

WILD = Augmentation(flip=0.5, flip_vertical=0.5, zoom=(0.4, 3), aspect=1.5, rotate=40, shift=0.3)


@pytest.mark.slow
@given(st.integers(0, 10_000), st.sampled_from(["stretch", "letterbox", "crop"]))
def test_a_mask_stays_on_its_photo_and_is_never_blended(seed, resize):
    # The photo's red and green give each pixel's column and row; the mask numbers the pixels, with gaps.
    rows, columns = np.mgrid[:24, :32]
    photo, mask = (
        np.dstack([8 * columns, 8 * rows, rows]).astype(np.uint8),
        (3 * (32 * rows + columns)).astype(np.int16),
    )
    preprocessing = Preprocessing(resize=resize)
    window = draw_window((32, 24), (40, 40), (28, 20), preprocessing, WILD, np.random.default_rng(seed))
    pixels, classes = window.of_photo(photo, preprocessing, padded=True), window.of_mask(mask)
    inside = classes >= 0
    assert inside.any() and not (classes[inside] % 3).any()
    assert (pixels[~inside] == 127).all()
    places = np.stack(np.divmod(classes[inside] // 3, 32)[::-1], axis=1)
    assert np.abs(pixels[inside][:, :2] / 8 - places).max() <= 0.63


@pytest.mark.parametrize("resize", ["stretch", "letterbox"])
@pytest.mark.parametrize(
    ("channels", "mean", "interpolation", "size"),
    [
        ("rgb", (10, 20, 30), "linear", (32, 32)),
        ("bgr", (10, 20, 30), "area", (4, 6)),
        ("gray", (5,), "linear", (16, 20)),
    ],
)
def test_without_augmentation_the_input_is_that_of_running(resize, channels, mean, interpolation, size):
    preprocessing = Preprocessing(
        channels=channels, mean=mean, std=(2,), resize=resize, interpolation=interpolation, pad_value=114
    )
    window = draw_window((16, 12), size, size, preprocessing, Augmentation(), np.random.default_rng(0))
    actual = normalized(window.of_photo(noise(0), preprocessing, padded=True), preprocessing)
    # OpenCV warps at 32 places per pixel.
    np.testing.assert_allclose(actual, preprocess(noise(0), preprocessing, size)[0][0], atol=2)


def test_a_crop_copies_pixels_and_reaches_every_place():
    photo, augment, seen = noise(1, 6, 5), Augmentation(canvas="photo", flip=0.5), set()
    crops = {
        photo[top : top + 4, left : left + 4][:, ::step].tobytes()
        for top in range(2)
        for left in range(3)
        for step in (1, -1)
    }
    for seed in range(100):
        window = draw_window((6, 5), (4, 4), (4, 4), Preprocessing(), augment, np.random.default_rng(seed))
        seen.add(window.of_photo(photo, Preprocessing(), padded=True).tobytes())
    assert seen == crops


def test_colours_change_within_their_limits():
    photo, (hue, saturation, value) = plain((200, 60, 50)), colorsys.rgb_to_hsv(200, 60, 50)
    augment, changes = Augmentation(hue=0.1, saturation=1.5, exposure=1.2), []
    for seed in range(60):
        h, s, v = colorsys.rgb_to_hsv(*recolored(photo, augment, np.random.default_rng(seed))[0, 0].tolist())
        changes.append([(h - hue + 0.5) % 1 - 0.5, s / saturation, v / value])
    np.testing.assert_allclose(np.min(changes, 0), [-0.1, 1 / 1.5, 1 / 1.2], atol=0.03)
    np.testing.assert_allclose(np.max(changes, 0), [0.1, 1 / saturation, 1.2], atol=0.03)
    assert (photo == plain((200, 60, 50))).all()


def test_gamma():
    assert recolored(plain(64), Augmentation(gamma=(2, 2)), np.random.default_rng(0))[0, 0, 0] == 128


@pytest.mark.parametrize("side", [3, 4])
def test_a_blur_moves_nothing(side):
    photo = plain(0, 9, 9)
    photo[4, 4] = 255
    result = blurred(photo, Augmentation(blur=1, blur_size=(side, side)), np.random.default_rng(0))
    assert result[4, 4, 0] == round(255 / side**2) and (result == result[::-1, ::-1]).all()


def test_a_deep_photo_is_recoloured_and_normalized_as_its_bytes_are():
    augment, preprocessing = Augmentation(hue=0.1, saturation=1.5, exposure=1.3), Preprocessing(channels="bgr")
    deep, plain_bytes = (
        normalized(recolored(pixels, augment, np.random.default_rng(1)), preprocessing)
        for pixels in (noise(0).astype(np.float32), noise(0))
    )
    np.testing.assert_allclose(deep, plain_bytes, atol=1.2)
    assert (deep != deep.round()).any()
