"""The docstrings that docs/reference/api.md is made from name every argument and field, and no others."""

import dataclasses
import inspect
import re

import pytest

import netkiln
from netkiln.engines.base import Engine

from support import ROOT

PUBLIC = [getattr(netkiln, name) for name in netkiln.__all__]
FUNCTIONS = [
    *filter(inspect.isfunction, PUBLIC),
    *(getattr(netkiln.Model, name) for name in ("save", "with_card", "copy", "to_proto")),
    *(Engine.__call__, Engine.predict, Engine.trace, netkiln.Card.replace, netkiln.Preprocessing.replace),
]
RECORDS = [item for item in PUBLIC if inspect.isclass(item) and not issubclass(item, Exception)]
INTERNAL_FIELDS = {"Model": ("source", "origin"), "Box": ("cutout",)}


def names_under(title, item):
    section = re.search(rf"(?m)^{title}:\n((?:    .*\n?)+)", inspect.getdoc(item))
    return re.findall(r"(?m)^    \**(\w+)", section[1]) if section else []


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__qualname__)
def test_every_argument_is_explained(function):
    assert names_under("Args", function) == [name for name in inspect.signature(function).parameters if name != "self"]


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record.__name__)
def test_every_field_is_explained(record):
    fields = getattr(record, "model_fields", None) or [field.name for field in dataclasses.fields(record)]
    internal = INTERNAL_FIELDS.get(record.__name__, ())
    assert names_under("Attributes", record) == [name for name in fields if name not in internal]


def test_the_reference_shows_every_public_name():
    shown = re.findall(r"(?m)^::: (\S+)", (ROOT / "docs/reference/api.md").read_text("utf-8"))
    assert {f"{item.__module__}.{item.__name__}" for item in PUBLIC} - set(shown) == set()
