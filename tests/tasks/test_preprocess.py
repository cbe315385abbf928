from functools import partial

import cv2
import numpy as np
import pytest

from netkiln.errors import UsageError
from netkiln.model import Preprocessing
from netkiln.tasks.preprocess import preprocess

from support.heads import photo

RGB = photo(64, 43)


def pixels(image, size, **fields):
    return preprocess(image, Preprocessing(**fields), size)[0][0].transpose(1, 2, 0)


def corner_aligned(image, width, height):
    for axis, count in enumerate((height, width)):
        known = np.arange(image.shape[axis])
        wanted = np.linspace(0, known[-1], count)
        image = np.apply_along_axis(partial(np.interp, wanted, known), axis, image)
    return image


def test_mean_and_std_are_in_the_networks_channel_order():
    expected = (cv2.resize(RGB, (20, 30))[..., ::-1] - np.float32([1, 2, 3])) / (4, 5, 6)
    np.testing.assert_allclose(pixels(RGB, (20, 30), channels="bgr", mean=(1, 2, 3), std=(4, 5, 6)), expected, 1e-6)


def test_gray_is_the_usual_luma():
    np.testing.assert_allclose(pixels(RGB, (64, 43), channels="gray")[..., 0], RGB @ (0.299, 0.587, 0.114), atol=0.51)


def test_darknet_aligns_the_corners():
    np.testing.assert_allclose(pixels(RGB, (20, 90), interpolation="darknet"), corner_aligned(RGB, 20, 90), atol=2e-3)


def test_darknet_crops_after_resizing():
    cropped = pixels(RGB, (20, 20), interpolation="darknet", resize="crop")
    np.testing.assert_allclose(cropped, corner_aligned(RGB, 29, 20)[:, 4:24], atol=2e-3)


@pytest.mark.parametrize(
    ("fields", "rows"),
    [({}, range(4, 26)), ({"pad_anchor": "top-left"}, range(21)), ({"interpolation": "darknet"}, range(4, 25))],
)
def test_each_family_rounds_and_places_its_letterbox(fields, rows):
    # 43 * 32 / 64 = 21.5 rows.
    expected = np.full((30, 32, 3), 114)
    expected[rows] = 7
    np.testing.assert_array_equal(pixels(RGB * 0 + 7, (32, 30), resize="letterbox", pad_value=114, **fields), expected)


def test_a_crop_keeps_its_share_of_the_short_side():
    image = photo(40, 32)
    cropped = pixels(image, (7, 7), resize="crop", crop_fraction=0.875, interpolation="area")
    np.testing.assert_allclose(cropped, image[2:30, 6:34].reshape(7, 4, 7, 4, 3).mean(axis=(1, 3)), atol=0.5)


def test_gray_rgba_and_reversed_arrays_work_like_rgb():
    gray = RGB[..., 0]
    np.testing.assert_array_equal(pixels(gray, (9, 9)), pixels(np.dstack([gray] * 3), (9, 9)))
    np.testing.assert_array_equal(pixels(np.dstack([RGB, gray | 255]), (9, 9)), pixels(RGB, (9, 9)))
    np.testing.assert_array_equal(pixels(RGB[..., ::-1], (9, 9)), pixels(RGB, (9, 9), channels="bgr"))


@pytest.mark.parametrize("array", [RGB > 0, RGB.transpose(2, 0, 1), RGB[None], RGB[:0]])
def test_arrays_that_are_not_photos_are_refused(array):
    with pytest.raises(UsageError, match="is not a photo"):
        pixels(array, (9, 9))
