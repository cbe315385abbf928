import pytest

from netkiln.errors import DataError
from netkiln.model.names import read_class_names, read_labels

from support.toys import save


@pytest.mark.parametrize(
    ("text", "count", "labels"),
    [
        ("cat\ndog\n\n\n", None, "cat|dog"),
        ("cat\n\ndog\n", 2, "cat|dog"),
        ("cat\n\ndog\n\n", 3, "cat|1|dog"),
        ("\ncat\ndog", 3, "0|cat|dog"),
        ("# pets\ncat\ndog", 2, "cat|dog"),
        ("#\ncat", None, "#|cat"),
        ("cat\r\r\ndog\r\r\n", None, "cat|dog"),
        ("cat\n\ndog\n\nhen\n", None, "cat|dog|hen"),
        ("1 dog\n\n0 cat", None, "cat|dog"),
        ("0 person", 1, "person"),
        ("0  cat\n1  dog\n3  hen", 4, "cat|dog|2|hen"),
        ("1: cat\n2: dog", 3, "0|cat|dog"),
        ("1: cat\n2: dog", 2, "cat|dog"),
        ('id,name\n1,"dog, big"\n0,cat', None, "cat|dog, big"),
        ("dog,1\ncat,0", None, "cat|dog"),
        ("{0: 'tench, Tinca',\n 1: \"hen's egg\"}", 2, "tench, Tinca|hen's egg"),
        ("0 Class 1\n1 Class 2", 2, "Class 1|Class 2"),
        ("1 euro\n2 euro", 2, "1 euro|2 euro"),
        ("1 cent\n2 cent\n1 euro\n2 euro", 4, "1 cent|2 cent|1 euro|2 euro"),
        ("grade 1\ngrade 0", 2, "grade 1|grade 0"),
        ("1\n0", 2, "1|0"),
    ],
)
def test_each_name_gets_its_own_id(tmp_path, text, count, labels):
    assert read_labels(save(tmp_path / "a.txt", text), DataError, count) == tuple(labels.split("|"))


@pytest.mark.parametrize(
    ("text", "count", "cause"),
    [
        ("cat\n\ndog", None, "line 2 has no name, so dog may be class 1 or 2"),
        ("cat\n\n\ndog", 3, "line 2 has no name.*\n.*3 classes, and it has 2 names on 4 lines"),
        ("0 cat\n1 dog\nhen", 3, "line 3 has no id"),
        ("0 cat\n1 dog\n1 hen", 3, "line 3: id 1 is dog already"),
        ("0 cat\n999999999 dog", None, "a.txt"),
        ("cat\n行人".encode("gbk"), 2, "line 2 is not Unicode text\n.*save as UTF-8"),
    ],
)
def test_a_list_that_can_be_read_in_two_ways_is_refused(tmp_path, text, count, cause):
    with pytest.raises(DataError, match=cause):
        read_labels(save(tmp_path / "a.txt", text), DataError, count)


def test_the_ids_in_use_settle_a_blank_line(tmp_path):
    path = save(tmp_path / "a.txt", "cat\n\ndog\nhen")
    assert read_class_names(path, DataError, used=lambda: {0, 3}) == {0: "cat", 2: "dog", 3: "hen"}
    assert read_class_names(path, DataError, used=lambda: {1, 2}) == {0: "cat", 1: "dog", 2: "hen"}
    with pytest.raises(DataError, match="line 2"):
        read_class_names(path, DataError, used=lambda: {0, 2})
