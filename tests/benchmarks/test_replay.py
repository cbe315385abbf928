"""The replay shows a change of the generated C, and misses no file that netkiln carries."""

import json
from pathlib import Path

import pytest

import netkiln.compiler
from benchmarks import replay

from support import ROOT


def test_a_change_that_folders_share_is_shown_once_and_an_equal_file_not_at_all():
    old = {case: {"net.c": f"{case}\n", "conv.h": "a\nb\n"} for case in "xy"}
    new = {case: {**files, "conv.h": "a\nc\n"} for case, files in old.items()}
    assert not list(replay.differences(old, old))
    new["y"]["pool.h"] = "p\n"
    changed, added = replay.differences(old, new)
    assert "x/conv.h (and in 1 more)" in changed and changed.endswith(" a\n-b\n+c\n")
    assert added.startswith("--- /dev/null\n+++ y/pool.h")


@pytest.mark.slow
def test_the_cases_use_every_header_of_the_compiler():
    folders = json.loads(replay.emit(ROOT))
    emitted = {text for files in folders.values() for text in files.values()}
    headers = Path(netkiln.compiler.__file__).parent.rglob("*.h")
    assert [path.name for path in headers if path.read_text() not in emitted] == []
