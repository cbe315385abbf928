"""What the docs have shown stays: tests/fixtures/interface shrinks only with an entry in the changelog."""

import pytest

from support.interface import PARTS, pinned

BUILDS = ("json", "header")


@pytest.mark.parametrize("part", [pytest.param(part, marks=[pytest.mark.slow] * (part in BUILDS)) for part in PARTS])
def test_nothing_that_was_released_is_gone(part, tmp_path):
    assert pinned(part)
    assert sorted(pinned(part) - set(PARTS[part](tmp_path))) == []
