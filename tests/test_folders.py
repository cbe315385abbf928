"""A build that is killed, interrupted or out of room, at each of its file operations in turn."""

import errno
import gc
import itertools
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import netkiln
from netkiln.errors import OutputError
from netkiln.folders import write_folder

from support.small_networks import tiny

EARLIER = {"net.c": b"old code", "net.bin": b"old weights", "kernels/old.h": b"old kernel"}
LATER = {"net.c": b"new code", "net.bin": b"new weights", "programs/new.c": b"new program"}
MINE = {"notes.txt": b"mine"}
FINISHED, FAILED, UNDISTURBED = 10, 11, 12


def contents(folder, *, hidden=False):
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    return {name: data for name, data in files.items() if hidden or not name.startswith(".")}


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def fill_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


def interrupt():
    raise KeyboardInterrupt


def rebuilds(root, fault):
    """For each operation on a file: a folder in which a child process met the fault there, and how that ended."""
    if not hasattr(os, "fork"):
        pytest.skip("this system has no fork")
    for moment in itertools.count():
        folder = root / str(moment)
        write_folder(folder, EARLIER)
        (folder / "notes.txt").write_bytes(MINE["notes.txt"])
        if not (child := os.fork()):
            _rebuild(folder, fault, moment)
        if (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) == UNDISTURBED:
            assert moment > 20
            return
        yield folder, code


def _rebuild(folder, fault, moment):
    gc.disable()  # Other tests' garbage would wait for threads that a child does not have.
    seen, code = itertools.count(), 1
    events = ("open", "os.mkdir", "os.remove", "os.rename", "os.rmdir")
    sys.addaudithook(lambda event, _: event in events and next(seen) == moment and fault())
    try:
        write_folder(folder, LATER)
        code = FINISHED if next(seen) > moment else UNDISTURBED
    except (OutputError, KeyboardInterrupt):
        code = FAILED
    finally:
        os._exit(code)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [fill_disk, interrupt])
def test_a_failure_leaves_the_earlier_build_whole_or_else_the_new_one(fault, tmp_path):
    for folder, code in rebuilds(tmp_path, fault):
        assert code in (FINISHED, FAILED)
        assert contents(folder) == LATER | MINE or (code == FAILED and contents(folder) == EARLIER | MINE)
        write_folder(folder, LATER)


@pytest.mark.slow
def test_a_kill_loses_nothing_and_never_mixes_two_builds(tmp_path):
    for folder, code in rebuilds(tmp_path, kill):
        assert code == -signal.SIGKILL
        found = contents(folder)
        assert any(found.items() <= (build | MINE).items() for build in (EARLIER, LATER))
        assert found == LATER | MINE or set((EARLIER | MINE).values()) <= set(contents(folder, hidden=True).values())
        write_folder(folder, LATER)
        assert contents(folder, hidden=True).keys() == {*LATER, *MINE, ".netkiln.json"}


def test_builds_into_one_folder_take_turns(tmp_path):
    def build(number):
        write_folder(tmp_path, {f"{index}.c": bytes([number]) for index in range(20)})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(build, range(8)))
    assert len(contents(tmp_path)) == 20 and len(set(contents(tmp_path).values())) == 1


@pytest.mark.slow
def test_with_no_room_to_compile_the_error_says_so(tmp_path):
    resource = pytest.importorskip("resource")
    netkiln.build(netkiln.load(tiny(1)), tmp_path, target="portable")
    before, limits = contents(tmp_path, hidden=True), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OutputError, match="TMPDIR"):
            netkiln.build(netkiln.load(tiny(2)), tmp_path, target="portable")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path, hidden=True) == before
