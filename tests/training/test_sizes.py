"""The size that the zoo's detector takes, and the window that a letterboxed one is trained on."""

import pytest

from netkiln import zoo
from netkiln.data.datasets import open_dataset
from netkiln.passes.size import set_size
from netkiln.progress import no_progress
from netkiln.training.data import gather
from netkiln.training.sizes import size_for, window_without_margins

from support import toys


@pytest.fixture(scope="module")
def detector():
    return zoo.create("mobilenetv4-det", pretrained=False)


def data_of(folder, sizes, share=0.2):
    """Each photo has one box, with this share of its width and height."""
    toys.save(folder / "classes.txt", "thing")
    for number, size in enumerate(sizes):
        toys.save(folder / "images" / "train" / f"{number}.jpg", toys.noise(number, *size))
        toys.save(folder / "labels" / "train" / f"{number}.txt", f"0 0.5 0.5 {share} {share}")
    return gather(open_dataset(folder, task="detect"), None, None, skip_bad=False, progress=no_progress)


@pytest.mark.parametrize(("share", "expected"), [(0.2, (416, 320)), (0.022, (512, 384)), (0.01, (640, 480))])
def test_the_input_grows_until_boxes_are_a_stride_wide(detector, tmp_path, share, expected):
    assert size_for(detector, data_of(tmp_path, [(800, 600)], share)) == expected


def test_one_odd_photo_sets_neither_the_size_nor_a_window(detector, tmp_path):
    mixed, square = data_of(tmp_path / "a", [(200, 40), (322, 256), (320, 258)]), set_size(detector, (320, 320))
    assert size_for(detector, mixed) == (320, 256)
    assert window_without_margins(square, mixed) is None
    assert window_without_margins(square, data_of(tmp_path / "b", [(400, 250)])) == (320, 224)
