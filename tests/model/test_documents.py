import pytest

import netkiln
from netkiln.errors import DataError, NetkilnWarning
from netkiln.model.documents import read_yaml
from netkiln.ops.builder import GraphBuilder


@pytest.fixture
def yaml_file(tmp_path):
    def write(text):
        (tmp_path / "a.yaml").write_text(text, encoding="utf-8")
        return tmp_path / "a.yaml"

    return write


def test_aliases_tabs_and_no_break_spaces_are_read(yaml_file):
    path = yaml_file("a: &x\n\tb:\u00a01\nc: *x\nd: [no, 1.10]")
    assert read_yaml(path, DataError) == {"a": {"b": 1}, "c": {"b": 1}, "d": [False, 1.1]}
    assert read_yaml(path, DataError, as_text=True)["d"] == ["no", "1.10"]


def test_a_repeated_key_warns(yaml_file):
    with pytest.warns(NetkilnWarning, match="a.yaml line 3: a is given again") as caught:
        assert read_yaml(yaml_file("a: {b: b}\nc: [a, 1, a]\na: {b: 2}"), DataError)["a"] == {"b": 2}
    assert len(caught) == 1


@pytest.mark.parametrize("value", ["2020-13-45", "!!bool x", "!!int ''", "!!timestamp x", '"\\UFFFFFFFF"', "*x", "[1"])
def test_a_value_that_cannot_be_built_is_an_error(yaml_file, value):
    with pytest.raises(DataError, match=r"a.yaml (line 1 )?is not valid YAML"):
        read_yaml(yaml_file(f"a: {value}"), DataError)


def test_the_labels_of_a_yaml_card_stay_as_written(yaml_file):
    builder = GraphBuilder("net")
    model = builder.finish([builder.op("Relu", builder.input("x", (1, 4)), name="y")])
    assert netkiln.load(model, card=yaml_file("labels: [no, 010, 1.10, cat]")).card.labels == (
        "no",
        "010",
        "1.10",
        "cat",
    )
