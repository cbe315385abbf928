import cv2
import numpy as np
import pytest

from netkiln.engines.reference import ReferenceEngine
from netkiln.errors import ModelError, UsageError
from netkiln.model import Card, Preprocessing

from support.heads import fixed_model, photo

LOGITS = np.float32([[1, 3, -2, 0, 2, -1, 0.5]])
SOFTMAX = np.exp(LOGITS[0]) / np.exp(LOGITS).sum()
MAPS = np.random.default_rng(0).normal(size=(1, 5, 16, 24)).astype(np.float32)


def predict(output, last=(), size=(192, 128), score=None, preprocessing=None, task="classify", **card):
    model = fixed_model([output], Card(task=task, preprocessing=preprocessing or Preprocessing(), **card), last)
    return ReferenceEngine(model).predict(photo(*size), score=score)


@pytest.mark.parametrize(
    ("output", "last"),
    [
        (LOGITS, ()),
        (LOGITS.reshape(1, 7, 1, 1), ()),
        (LOGITS, [("Softmax", {}), ("Flatten", {})]),
        (LOGITS, [("LogSoftmax", {})]),
        (SOFTMAX[None], ()),
    ],
)
def test_classes_get_exactly_one_softmax(output, last):
    prediction = predict(output, last, labels=tuple("abcdefg"))
    assert [entry.label for entry in prediction.classes] == list("beagd")
    assert [entry.score for entry in prediction.classes] == pytest.approx(SOFTMAX[[1, 4, 0, 6, 3]], rel=1e-5)
    assert prediction.probabilities == pytest.approx(SOFTMAX, rel=1e-5)


def test_independent_sigmoids_stay_as_they_are():
    assert predict(LOGITS, [("Sigmoid", {})]).classes[0].score == pytest.approx(1 / (1 + np.exp(-3)))


def test_the_card_overrules_the_graph_on_what_scores_are():
    assert predict(LOGITS / 4, scores="probabilities").classes[0].score == 0.75
    assert predict(np.float32([[0, 1]]), scores="logits").classes[0].score == pytest.approx(1 / (1 + np.exp(-1)))


def test_a_lone_logit_stands_for_two_classes():
    first, second = predict(np.float32([[-np.log(3)]]), task="classify", labels=("cracked",)).classes
    assert (first.label, second.label, second.score) == ("other", "cracked", pytest.approx(0.25))


def test_labels_of_the_wrong_length_are_refused():
    with pytest.raises(UsageError, match="7 classes and 1 labels"):
        predict(LOGITS, labels=("a",))


@pytest.mark.parametrize(("value", "fault"), [(np.nan, "NaN"), (np.inf, "infinity")])
def test_an_overflowed_output_is_never_decoded(value, fault):
    with pytest.raises(ModelError, match=f"holds {fault}"):
        predict(np.float32([[1, value, 0]]))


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
    np.testing.assert_array_equal(mask, np.kron(MAPS[0].argmax(axis=0), np.ones((8, 8))))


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


def test_many_classes_get_a_wider_mask():
    maps = np.zeros((1, 300, 2, 3), np.float32)
    maps[:, 299] = 1
    assert set(predict(maps, task="segment").mask.flat) == {299}


@pytest.mark.parametrize(
    ("output", "task", "message"),
    [
        (MAPS, "classify", "not a score for each class"),
        (LOGITS, "segment", "not a mask"),
        (MAPS, None, "what its task is"),
    ],
)
def test_outputs_that_do_not_fit_the_task_are_refused(output, task, message):
    with pytest.raises(UsageError, match=message):
        assert predict(output, task=task).boxes
