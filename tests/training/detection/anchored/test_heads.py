import numpy as np
import pytest

import netkiln
from netkiln.data.datasets import Classes
from netkiln.errors import UnsupportedError
from netkiln.formats import darknet
from netkiln.tasks.samples import seeded_samples
from netkiln.training.detection.anchored.heads import fit_heads

from support import assert_close, toys
from support.detectors import small_detector


def fields(model):
    """Of the first head: anchors x fields x cells."""
    (x,) = seeded_samples(model, 1)[0].inputs
    return netkiln.compile(model, "reference")(x)[0].reshape(2, -1, 16)


@pytest.fixture
def pets(tmp_path):
    cfg = small_detector(tmp_path, head="counters_per_class=5,9")
    return netkiln.load(cfg, labels=["cat", "dog"], random_weights=True)


def test_boxes_and_known_classes_keep_their_weights_and_the_cfg_follows(pets, tmp_path):
    fitted, (notice,) = fit_heads(pets, Classes.listed(("Dog", "emu", "fox", "gnu")))
    assert "had 2 classes and are resized to the data's 4: conv_4 has filters=18" in notice
    assert notice.endswith("for boxes and for Dog.")
    assert_close(fields(fitted)[:, :6], fields(pets)[:, [0, 1, 2, 3, 4, 6]])
    np.testing.assert_allclose(1 / (1 + np.exp(-fields(fitted)[:, 6:])), 1 / 4, rtol=1e-5)
    assert fields(pets).shape[1] == 7

    cfg, *_ = darknet.write(fitted, tmp_path / "out" / "new.cfg")
    again = netkiln.load(cfg)
    assert (again.card.labels, again.card.decoding) == (fitted.card.labels, fitted.card.decoding)
    assert_close(fields(again), fields(fitted))
    assert "counters_per_class" not in cfg.read_text()


def test_the_same_classes_in_another_order_are_sorted(pets):
    fitted, _ = fit_heads(pets, Classes.listed(("dog", "cat")))
    assert_close(fields(fitted), fields(pets)[:, [0, 1, 2, 3, 4, 6, 5]])


@pytest.mark.parametrize(
    ("labels", "names", "order"),
    [(("A", "a"), ("A", "a"), [5, 6]), (("A", "a"), ("a", "A"), [6, 5]), (("crane",) * 2, ("crane",) * 2, [5, 6])],
)
def test_classes_with_nearly_the_same_name_keep_their_own_weights(pets, labels, names, order):
    fitted, _ = fit_heads(pets.with_card(pets.card.replace(labels=labels)), Classes.listed(names))
    assert_close(fields(fitted), fields(pets)[:, [0, 1, 2, 3, 4, *order]])


@pytest.mark.parametrize("classes", [Classes.numbered(2), Classes.listed(("cat", "dog"))])
def test_classes_that_fit_change_nothing(pets, classes):
    fitted, notices = fit_heads(pets, classes)
    assert (fitted.card.labels, notices) == (("cat", "dog"), [])
    np.testing.assert_array_equal(fields(fitted), fields(pets))


def test_an_untrained_head_starts_by_expecting_nothing(tmp_path):
    fitted, _ = fit_heads(netkiln.load(small_detector(tmp_path)), Classes.numbered(2))
    objectness = fields(netkiln.load(fitted, random_weights=True))[:, 4]
    assert 0.005 < np.median(1 / (1 + np.exp(-objectness))) < 0.02


def test_a_detector_of_another_family_is_refused():
    with pytest.raises(UnsupportedError, match="not a whole Darknet detector"):
        fit_heads(toys.fixed_detector([], ("cat",)), Classes.numbered(1))
