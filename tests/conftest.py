import os
import shutil
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from netkiln.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")
# A shell starts background jobs with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure(config):
    """The tests keep compiled C between runs, in a cache that is not the user's."""
    cache = config.rootpath / ".pytest_cache" / "netkiln"
    os.environ["NETKILN_CACHE"] = str(cache)
    if not hasattr(config, "workerinput"):
        # These record who wrote each file, and the names of temporary folders come round again.
        shutil.rmtree(cache / "jobs", ignore_errors=True)


@dataclass
class Outcome:
    code: int
    out: str
    err: str


@pytest.fixture
def stand_in_gpus(monkeypatch):
    """The machine seems to have GPUs. This lists each that an engine takes."""
    from support.gpu import StandInGpu

    taken = []
    monkeypatch.setattr("netkiln.engines.cuda.Gpu", lambda index=None: taken.append(StandInGpu(index)) or taken[-1])
    return taken


@pytest.fixture
def activated(monkeypatch):
    """A shell finds this environment's `python` and `netkiln`, as a user's does."""
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


@pytest.fixture
def cli(capfd):
    """Runs the command line in this process."""

    def run(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Outcome(stop.value.code or 0, *capfd.readouterr())

    return run
