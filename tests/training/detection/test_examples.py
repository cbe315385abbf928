"""Boxes must stay on their objects, whatever happens to the photo."""

import numpy as np
import pytest

from netkiln.data.datasets import TrueBox, Truth
from netkiln.model import Preprocessing
from netkiln.model.recipe import Augmentation
from netkiln.training.detection.examples import ExampleMaker
from netkiln.training.objective import Draw

SIZE = (96, 64)


def block(index, xyxy=(30, 20, 70, 50), **fields):
    """A black photo with one block, bright in the channel of its class."""
    photo = np.zeros((80, 100, 3), np.uint8)
    photo[xyxy[1] : xyxy[3], xyxy[0] : xyxy[2], index] = 255
    return photo, Truth(boxes=(TrueBox(index, xyxy, **fields),))


def example(seed=0, own=None, resize="stretch", **fields):
    maker = ExampleMaker(Preprocessing(resize=resize, pad_value=0), Augmentation(**fields), SIZE, SIZE)
    return maker(Draw(np.random.default_rng(seed), lambda: own or block(0), lambda: block(1)))


def painted(boxes, index):
    mask = np.zeros(SIZE[::-1], bool)
    for _, x, y, width, height in boxes[boxes[:, 0] == index] * (1, *SIZE, *SIZE):
        mask[round(y - height / 2) : round(y + height / 2), round(x - width / 2) : round(x + width / 2)] = True
    return mask


def test_without_augmentation_a_box_keeps_its_fractions():
    np.testing.assert_allclose(example()[1], [[0, 0.5, 35 / 80, 0.4, 30 / 80]], rtol=1e-6)
    # The photo is 80 of 96 pixels wide.
    np.testing.assert_allclose(example(resize="letterbox")[1], [[0, 0.5, 35 / 80, 32 / 96, 30 / 80]], rtol=1e-6)


@pytest.mark.parametrize("resize", ["stretch", "letterbox"])
@pytest.mark.parametrize(
    "fields",
    [
        {"flip": 0.5, "flip_vertical": 0.5},
        {"jitter": 0.3, "zoom": (0.6, 1.5), "aspect": 1.3},
        {"mosaic": 1, "jitter": 0.2, "flip": 0.5},
    ],
)
def test_boxes_cover_their_blocks(fields, resize):
    seen = set()
    for seed in range(20):
        pixels, boxes = example(seed, own=block(0, (10, 10, 55, 45)), resize=resize, **fields)
        seen.add(boxes.tobytes())
        for index in range(2):
            bright, boxed = pixels[..., index] > 200, painted(boxes, index)
            # A block's last pixel is blurred, and one that is cut to under a pixel has no box.
            assert (bright & ~boxed).sum() <= SIZE[0]
            assert not (boxed & (pixels[..., index] < 60)).any()
    assert len(seen) >= 4


def test_the_calm_end_of_a_run_has_no_mosaics():
    maker = ExampleMaker(Preprocessing(), Augmentation(mosaic=1, calm=0.2), SIZE, SIZE)

    def others_read(done):
        reads = []
        maker(Draw(np.random.default_rng(0), lambda: block(0), lambda: reads.append(1) or block(1), done))
        return len(reads)

    assert [others_read(done) for done in (0, 0.79, 0.81, 1)] == [3, 3, 0, 0]


def test_jitter_fills_with_the_mean_colour_and_moves_each_edge_on_its_own():
    photo, truth = block(0, (0, 0, 100, 80))
    photo[:, 50:] = (55, 200, 0)
    results = [example(seed, own=(photo, truth), jitter=0.3) for seed in range(30)]
    widths, heights = np.concatenate([boxes[:, 3:] for _, boxes in results]).T
    assert 1 / 1.6 <= widths.min() < 0.8
    assert abs(np.corrcoef(widths, heights)[0, 1]) < 0.6
    corners = {tuple(pixels[0, 0]) for pixels, boxes in results if boxes[0, 1] - boxes[0, 3] / 2 > 0.05}
    assert corners == {(155, 100, 0)}


def test_mixup_is_an_even_blend_with_the_boxes_of_both():
    pixels, boxes = example(mixup=1)
    assert sorted(boxes[:, 0]) == [0, 1]
    assert pixels[28, 48].tolist() == [128, 128, 0]


def test_a_mosaic_is_made_half_the_time():
    others = [(example(seed, mosaic=0.5)[0][..., 1] > 200).any() for seed in range(60)]
    assert 20 <= sum(others) <= 40


def test_slivers_crowds_and_surplus_boxes_are_dropped():
    areas = [example(seed, zoom=(2, 2), least_shown=0.9)[1][:, 3:].prod(axis=1) for seed in range(30)]
    assert 0 < sum(map(len, areas)) < 30
    assert np.concatenate(areas).min() >= 0.9 * 4 * 0.4 * 30 / 80
    assert example(own=block(0, crowd=True))[1].shape == (0, 5)
    assert example(own=block(0, (30, 20, 31, 50)))[1].shape == (0, 5)
    assert len(example(mixup=1, most_boxes=1)[1]) == 1


def test_noise_has_its_deviation_and_spares_the_photo():
    own = np.full((64, 96, 3), 128, np.uint8), Truth()
    deviations = {round(example(seed, own=own, noise=10)[0].std()) for seed in range(8)}
    assert deviations == {0, 10}
    assert (own[0] == 128).all()


def test_a_sensors_values_come_through_mosaic_mixup_and_colour():
    def warm(index):
        photo, truth = block(index)
        return 7700 + photo.astype(np.float32) / 2, truth

    augment = Augmentation(mosaic=0.5, mixup=0.5, exposure=1.5, hue=0.1, noise=1)
    maker = ExampleMaker(Preprocessing(mean=[7800], std=[50]), augment, SIZE, SIZE)
    for seed in range(6):
        pixels, _ = maker(Draw(np.random.default_rng(seed), lambda: warm(0), lambda: warm(1)))
        assert 7690 < pixels.min() < 7710 and 7750 < pixels.max() < 7840
