from pathlib import Path

import pytest

from netkiln.data.datasets import Classes, Dataset
from netkiln.errors import DataError
from netkiln.tasks.matching import match_classes


def match(labels, classes, task="classify"):
    named = not isinstance(labels, int)
    labels = labels if named else [str(index) for index in range(labels)]
    return match_classes("net", labels, Dataset(Path("data"), "", task, classes, ()), named=named).tolist()


def test_imagenet_names_match_with_or_without_wordnet_ids_and_other_names():
    data = Classes.listed(("n02012849 crane", "n01440764 tench, Tinca tinca", "n03126707 crane"))
    assert match(("background", "crane", "Tench", "crane"), data) == [-1, 0, 1, 2]
    assert match(("n03126707", "n01440764"), data) == [2, 1]


def test_an_exact_name_beats_a_synonym():
    assert match(("person", "pedestrian"), Classes.listed(("pedestrian", "person"))) == [1, 0]


def test_a_model_without_names_takes_category_ids_with_or_without_their_gaps():
    data = Classes(("a", "b", "c"), (1, 2, 4))
    assert match(3, data) == [0, 1, 2]
    assert match(5, data) == [-1, 0, 1, -1, 2]


def test_a_name_is_not_matched_by_its_place_in_the_list():
    assert match(("a", "b", "cat", "d"), Classes.listed(("a", "b", "bus", "d"))) == [0, 1, -1, 3]
    assert match(("a", "b", "hair drier", "d"), Classes.listed(("a", "b", "hair dryer", "d"))) == [0, 1, 2, 3]
    with pytest.raises(DataError, match="helmet and no helmet"):
        match(("a", "b", "helmet", "d"), Classes.listed(("a", "b", "no helmet", "d")))


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (20, Classes.numbered(80)),
        (1001, Classes.numbered(1000)),
        (80, Classes.numbered(3)),
        (80, Classes.listed(("rbc", "wbc"))),
        (3, Classes.listed(("cat", "dog"))),
        (("background", "cat", "dog"), Classes.numbered(2)),
        (("background", "person"), Classes.listed(("background", "cat"))),
    ],
)
def test_a_doubtful_match_is_refused(labels, classes):
    with pytest.raises(DataError):
        match(labels, classes)
