"""What holds for every kind of package."""

import sys

import pytest

import netkiln
from netkiln.errors import UsageError
from netkiln.packaging import PACKAGES, kind_named
from netkiln.packaging.kind import PackageCheck

from support import toys


@pytest.mark.parametrize("package", PACKAGES)
def test_each_kind_takes_its_own_default_target(package):
    kind = kind_named(package)
    assert kind.accepts(kind.target_for(package, None, None))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"package": "deb"}, "The kinds are folder, "),
        ({"package": "wheel", "target": "cortex-m4"}, "Its targets are portable, .*avx2"),
        ({"package": "shared", "target": "wasm"}, "cannot be built for"),
        ({"platform": "linux-aarch64"}, "not built for an operating system"),
        ({"package": "shared", "platform": "amiga"}, "The platforms are linux-x86_64"),
        ({"package": "shared", "platform": "macos-arm64", "target": "avx2"}, "give `target='arm64'`"),
        ({"package": "wheel", "test_vectors": 3}, "no program to score"),
    ],
)
def test_what_a_kind_cannot_do_is_refused_before_any_work(options, words, tmp_path):
    stages = []
    with pytest.raises(UsageError, match=words):
        netkiln.build(toys.color_classifier(), tmp_path / "out", progress=lambda *now: stages.append(now), **options)
    assert not stages and not (tmp_path / "out").exists()


def test_the_size_with_the_largest_error_speaks_for_all(tmp_path):
    lines = [f"PASSED: net differs by {error:.1e} of the largest" for error in (0, 3e-8, 2e-7)]
    check = PackageCheck.of_selftest("it", (sys.executable, "-c", f"print(*{lines}, sep=chr(10))"), tmp_path)
    assert check == PackageCheck(True, "it differs by 2.0e-07 of the largest", 2e-7)


def test_a_failure_outranks_a_size_that_was_not_run():
    failed = PackageCheck(False, "it differs", 1e-3)
    assert PackageCheck.worst([PackageCheck(True, "close", 1e-2), PackageCheck(None, "not run"), failed]) is failed
