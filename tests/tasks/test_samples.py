import numpy as np
import pytest
from PIL import Image

from netkiln.errors import DataError, UsageError
from netkiln.model import Card, Preprocessing
from netkiln.tasks.samples import open_samples, seeded_samples

from support.heads import fixed_model

BARE = fixed_model([np.zeros((1, 4), np.float32)])
CARDED = BARE.with_card(Card(preprocessing=Preprocessing(mean=(100,), std=(50,))))


@pytest.fixture
def folder(tmp_path):
    for name, value in (("a.png", 150), ("b.png", 0)):
        Image.new("RGB", (30, 20), (value,) * 3).save(tmp_path / name)
    return tmp_path


def test_photos_are_read_only_when_asked_for(folder):
    samples = open_samples(folder, CARDED)
    (folder / "b.png").write_bytes(b"")
    assert (len(samples), len(samples[1:]), samples[0].name, samples[0].path) == (2, 1, "a.png", folder / "a.png")
    np.testing.assert_array_equal(samples[0].inputs[0], np.ones((1, 3, 64, 96)))
    with pytest.raises(DataError, match=r"b\.png"):
        samples[1]


def test_photos_need_known_preprocessing(folder):
    with pytest.raises(UsageError, match="does not say how its pixels are scaled"):
        open_samples([folder / "a.png"], BARE)


def test_arrays_come_as_a_batch_or_one_by_one():
    batch = np.random.default_rng(0).random((3, 3, 64, 96))
    for source in (batch, list(batch), [(array[None],) for array in batch], open_samples(batch, BARE)):
        inputs = np.concatenate([sample.inputs[0] for sample in open_samples(source, BARE)])
        np.testing.assert_array_equal(inputs, batch.astype(np.float32), strict=True)


@pytest.mark.parametrize("array", [np.zeros((64, 96, 3), np.float32), np.zeros((1, 3, 64, 96), np.uint8)])
def test_arrays_that_are_not_preprocessed_are_refused(array):
    with pytest.raises(UsageError, match="must be preprocessed"):
        open_samples([array], BARE)


def test_an_empty_list_is_refused():
    with pytest.raises(DataError, match="no samples"):
        open_samples([], BARE)


def test_seeded_samples_are_repeatable_smooth_and_in_the_cards_range():
    first, second = (sample.inputs[0] for sample in seeded_samples(CARDED, 2, seed=1))
    np.testing.assert_array_equal(first, seeded_samples(CARDED, 1, seed=1)[0].inputs[0])
    assert not np.array_equal(first, second)
    assert -2 <= first.min() < 0 < first.max() <= 3.1
    assert np.corrcoef(first[..., 1:].ravel(), first[..., :-1].ravel())[0, 1] > 0.9
