import numpy as np
import pytest

from netkiln.errors import ModelError, UsageError

from support.heads import predict

LOGITS = np.float32([[1, 3, -2, 0, 2, -1, 0.5]])
SOFTMAX = np.exp(LOGITS[0]) / np.exp(LOGITS).sum()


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


def test_maps_are_no_class_scores():
    with pytest.raises(UsageError, match="not a score for each class"):
        predict(np.zeros((1, 5, 16, 24), np.float32))
