import json

import onnx
import pytest

import netkiln
from netkiln.errors import ModelError, OutputError
from netkiln.model import Card, Preprocessing
from netkiln.model.graph import unique_name

from support.onnx_text import saved
from support.small_networks import tiny

CARD = Card(task="segment", labels=("a", "ü", "c", "d"), preprocessing=Preprocessing(channels="bgr", mean=(1, 2, 3)))


def test_a_saved_model_is_standard_onnx_and_keeps_its_card(tmp_path):
    netkiln.load(tiny()).with_card(CARD).save(tmp_path / "net.onnx")
    onnx.checker.check_model(tmp_path / "net.onnx", full_check=True)
    (stored,) = onnx.load(tmp_path / "net.onnx").metadata_props
    assert json.loads(stored.value)["version"] == 2
    assert netkiln.load(tmp_path / "net.onnx").card == CARD


def test_a_label_from_a_folder_name_in_another_encoding_can_be_saved():
    name = b"caf\xe9".decode(errors="surrogateescape")
    assert json.loads(Card(labels=(name,)).to_json())["labels"] == ["caf?"]


def test_repeated_names_are_numbered_in_order():
    names = []
    for _ in range(40):
        names.append(unique_name("a", names))
    assert names == ["a", *(f"a_{number}" for number in range(1, 40))]


def test_saving_replaces_only_netkilns_own_files(tmp_path):
    model, theirs = netkiln.load(tiny()), saved(tiny(1), tmp_path / "theirs.onnx")
    before = theirs.read_bytes()
    with pytest.raises(OutputError, match="force=True"):
        model.save(theirs)
    assert theirs.read_bytes() == before
    model.save(theirs, force=True)
    model.with_card(CARD).save(theirs)
    assert netkiln.load(theirs).card == CARD


@pytest.mark.parametrize(
    ("text", "cause"),
    [('{"version": 99}', "version 99"), ("{", "not valid JSON"), ('{"task": "paint"}', "task"), ("[]", "not valid")],
)
def test_a_card_that_cannot_be_read_is_named_with_the_cause(text, cause):
    with pytest.raises(ModelError, match=rf"(?s)net\.onnx.*{cause}"):
        Card.from_json(text, "net.onnx")
