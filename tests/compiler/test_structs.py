"""The kernels' headers and their records in Python."""

import re
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import get_args

import pytest

from netkiln.compiler import c, structs

ROOT = Path(c.__file__).parent
HEADERS = [*ROOT.glob("kernels/*.h"), *ROOT.glob("isa/**/*.h")]
CODE = re.sub(r"/\*.*?\*/", "", "".join(path.read_text() for path in HEADERS), flags=re.S)
WITHOUT_STRUCT = structs.Layer, structs.Chain, structs.Walk, structs.Sliding, structs.Driver


@pytest.mark.parametrize("record", [r for r in vars(structs).values() if is_dataclass(r) and isinstance(r, type)])
def test_a_record_has_the_fields_of_its_struct(record):
    name = "_".join(re.findall("[A-Z][a-z]*", record.__name__)).lower() + "_layer" * issubclass(record, structs.Layer)
    bodies = re.findall(rf"typedef struct {{([^{{}}]*)}} nk_{name};", CODE)
    assert len(bodies) == (record not in WITHOUT_STRUCT)
    for body in bodies:
        body = re.sub(r"NK_WALK\b|NK_CONVOLUTION", lambda macro: re.search(rf"#define {macro[0]} (.*)", CODE)[1], body)
        declared = re.findall(r"(\w+)(?:\[\w+\]|\)\([^)]*\))?[,;]", body)
        assert sorted(declared) == sorted(field.name.rstrip("_") for field in fields(record) if field.compare)


@pytest.mark.parametrize(("members", "name"), [(structs.Operation, "nk_operation"), (structs.Product, "nk_product")])
def test_a_literal_has_the_members_of_its_enum(members, name):
    (body,) = re.findall(rf"typedef enum {{([^{{}}]*)}} {name};", CODE)
    assert re.findall(r"NK_(\w+)", body) == [member.upper() for member in get_args(members)]


def test_the_headers_fit_120_columns():
    assert [path.name for path in HEADERS if max(map(len, path.read_text().splitlines())) > 120] == []
