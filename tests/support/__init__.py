"""Helpers that tests share."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]


def lacking(reason):
    """Ends a test that needs what this machine lacks. It skips, but fails under CI, which must have everything."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require(*programs):
    for program in programs:
        if not (shutil.which(program) or Path(program).is_file()):
            lacking(f"{program} is not installed")


def shared(*parts):
    """A path among other people's models and data."""
    path = Path(os.environ.get("NETKILN_TEST_DATA", ROOT.parent / "shared")).joinpath(*parts)
    if not path.exists():
        lacking(f"{path} is absent; set NETKILN_TEST_DATA")
    return path


def contents(folder="."):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_close(actual, expected, tolerance=1e-4):
    """Equal in shape, and to within `tolerance` of the largest finite expected value."""
    assert np.shape(actual) == np.shape(expected)
    finite = np.asarray(expected, np.float64)[np.isfinite(expected)]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(finite).max(initial=0))
