import cv2
import numpy as np
import pytest

from netkiln.engines.reference import ReferenceEngine
from netkiln.errors import UsageError
from netkiln.model import Card, Preprocessing

from support.heads import fixed_model, photo, predict

MAPS = np.random.default_rng(0).normal(size=(1, 5, 16, 24)).astype(np.float32)


@pytest.mark.parametrize(
    ("output", "last"),
    [
        (MAPS, ()),
        (MAPS.transpose(0, 2, 3, 1), ()),
        (MAPS, [("ArgMax", {"axis": 1, "keepdims": 0})]),
        (MAPS, [("ArgMax", {"axis": 1}), ("Cast", {"to": 1})]),
        (MAPS.argmax(axis=1)[..., None].astype(np.int32), ()),
    ],
)
def test_a_mask_holds_the_best_class_in_every_layout(output, last):
    mask = predict(output, last, task="segment").mask
    assert mask.dtype == np.uint8
    if last or output.dtype == np.int32:
        np.testing.assert_array_equal(mask, np.kron(MAPS[0].argmax(axis=0), np.ones((8, 8))))
    else:
        np.testing.assert_array_equal(mask, np.argmax([cv2.resize(plane, (192, 128)) for plane in MAPS[0]], axis=0))


def test_maps_of_the_inputs_size_give_each_pixel_its_nearest_cell():
    maps = np.random.default_rng(0).normal(size=(1, 3, 64, 96)).astype(np.float32)
    np.testing.assert_array_equal(predict(maps, task="segment").mask, np.kron(maps[0].argmax(axis=0), np.ones((2, 2))))


def test_a_class_that_is_ruled_out_does_not_spoil_the_resizing():
    ruled_out = np.concatenate([np.full_like(MAPS[:, :1], -np.inf), MAPS], axis=1)
    np.testing.assert_array_equal(predict(ruled_out, task="segment").mask, predict(MAPS, task="segment").mask + 1)


def test_a_class_that_is_ruled_out_does_not_spoil_tiles():
    def tiled(maps):
        model = fixed_model([maps], Card(task="segment", preprocessing=Preprocessing()))
        return ReferenceEngine(model).predict(photo(192, 128), tile=True).mask

    ruled_out = np.concatenate([np.full_like(MAPS[:, :1], -np.inf), MAPS], axis=1)
    np.testing.assert_array_equal(tiled(ruled_out), tiled(MAPS) + 1)


@pytest.mark.parametrize(
    ("last", "score", "cut"), [((), None, 0), ((), 0.75, np.log(3)), ([("Sigmoid", {})], None, 0.5)]
)
def test_one_map_is_resized_and_then_cut(last, score, cut):
    values = 1 / (1 + np.exp(-MAPS[0, 0])) if last else MAPS[0, 0]
    mask = predict(MAPS[:, :1], last, size=(131, 77), score=score, task="segment").mask
    assert (mask != (cv2.resize(values, (131, 77)) > cut)).sum() <= 1


@pytest.mark.parametrize("maps", [1, 5])
def test_a_letterbox_is_undone(maps):
    letterbox = Preprocessing(resize="letterbox")
    mask = predict(MAPS[:, :maps], size=(24, 8), preprocessing=letterbox, task="segment").mask
    np.testing.assert_array_equal(mask, (MAPS[0, 0] > 0 if maps == 1 else MAPS[0].argmax(axis=0))[4:12])


@pytest.mark.parametrize("interpolation", ["linear", "darknet"])
def test_pixels_that_a_crop_hid_are_marked_unseen(interpolation):
    crop = Preprocessing(resize="crop", interpolation=interpolation)
    mask = predict(MAPS, size=(40, 16), preprocessing=crop, task="segment").mask
    np.testing.assert_array_equal(mask, np.pad(MAPS[0].argmax(axis=0), ((0, 0), (8, 8)), constant_values=255))


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0)])
def test_nearly_as_many_classes_as_cells_are_read_the_right_way_round(order):
    """As SegFormer's 150 classes on 128x128 cells."""
    maps = np.zeros((19, 16, 16), np.float32)
    maps[18] = 1
    card = Card(task="segment", preprocessing=Preprocessing())
    engine = ReferenceEngine(fixed_model([maps.transpose(order)[None]], card, size=(64, 64)))
    assert (engine.predict(photo(64, 64)).mask == 18).all()


def test_many_classes_get_a_wider_mask():
    maps = np.zeros((1, 300, 2, 3), np.float32)
    maps[:, 299] = 1
    assert set(predict(maps, task="segment").mask.flat) == {299}


def test_class_scores_are_no_mask():
    with pytest.raises(UsageError, match="not a mask"):
        predict(np.zeros((1, 7), np.float32), task="segment")
