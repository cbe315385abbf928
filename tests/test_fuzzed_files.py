"""A damaged file gives a result or a NetkilnError, and nothing else.

With NETKILN_FUZZ_SECONDS=N each parser runs for N seconds of CPU time, and NETKILN_TEST_SEED draws other cases.
"""

import dataclasses
import itertools
import os
import random
import re
import shutil
import signal
import sys
import time
import traceback
from collections import Counter
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest

from netkiln import NetkilnError, limits
from netkiln.files import write_files

from support.fuzz_seeds import PARSERS
from support.mutation import mutated_bytes, mutated_text

SECONDS = float(os.environ.get("NETKILN_FUZZ_SECONDS", 0))
SEED = os.environ.get("NETKILN_TEST_SEED", "0")
USUAL_CASES = 48
HANG_SECONDS = 5
SPARE_BYTES = 2**30
BINARY = (".weights", ".caffemodel", ".binaryproto")


class Hang(BaseException):
    pass


@contextmanager
def capped():
    """Makes an exception of a hang and of a huge allocation."""
    import resource

    def stop(*_):
        raise Hang

    before = resource.getrlimit(resource.RLIMIT_AS)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + SPARE_BYTES, before[1]))
    signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, HANG_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, before)


def damaged(seed, seeds, generator):
    name = generator.choice(seed.targets)
    suffix, content = Path(name).suffix, seed.files[name]
    others = [text for each in seeds for other, text in each.files.items() if Path(other).suffix == suffix]
    for _ in range(generator.choice((1, 1, 1, 2, 2, 3, 6))):
        content = (mutated_bytes if suffix in BINARY else mutated_text)(content, others, generator)
    return {name: content}


@pytest.mark.filterwarnings("ignore::netkiln.NetkilnWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize("parser", PARSERS)
def test_damaged_files_are_read_or_refused(parser, tmp_path, monkeypatch):
    # With these lowered, whatever still takes much time or memory has escaped them.
    for name in ("WEIGHTS", "TENSOR_VALUES"):
        monkeypatch.setattr(limits, name, dataclasses.replace(getattr(limits, name), most=2**24))
    seeds = PARSERS[parser]()
    # Paths in files are also looked for in the working folder and in those above the file.
    folders = [tmp_path / str(index) / "a" / "b" / "c" / "d" for index in range(len(seeds))]
    for seed, folder in zip(seeds, folders, strict=True):
        write_files(folder, seed.fixed | seed.files)
        monkeypatch.chdir(folder)
        seed.read(folder)

    outcomes, faults, start = Counter(), {}, time.process_time()
    for case in itertools.count() if SECONDS else range(USUAL_CASES):
        if SECONDS and time.process_time() - start > SECONDS:
            break
        seed, folder = seeds[case % len(seeds)], folders[case % len(seeds)]
        write_files(folder, changed := damaged(seed, seeds, random.Random(f"{SEED} {case}")))
        try:
            with capped() if sys.platform == "linux" else nullcontext():
                seed.read(folder)
            outcomes["read"] += 1
        except NetkilnError:
            outcomes["refused"] += 1
        except (Exception, Hang) as fault:
            outcomes["faulty"] += 1
            frames = traceback.extract_tb(fault.__traceback__)
            last = [frame for frame in frames if "netkiln" in Path(frame.filename).parts][-1:] or frames
            kind = f"{type(fault).__name__} at {last[-1].filename}:{last[-1].lineno}"
            if kind not in faults:
                faults[kind] = f"{kind}: {str(fault)[:150]!r} from {shutil.copytree(folder, tmp_path / f'case{case}')}"
                print(faults[kind], flush=True)
        write_files(folder, {name: seed.files[name] for name in changed})
    print(f"{parser}: {time.process_time() - start:.0f} s, {outcomes.total():,} cases, {dict(outcomes)}")
    assert not faults, "\n".join(faults.values())
    assert outcomes["read"] and outcomes["refused"]


LONG = "x" * 300


@pytest.mark.filterwarnings("ignore::netkiln.NetkilnWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("parser", "old", "new", "outcome"),
    [
        ("cfg", "num=1\n", "num=999999999\n", "must be at most 1,000"),
        ("cfg", "b 0", f"b {'9' * 5000}", "index of an earlier class"),
        ("prototxt", "pad: 0", f"pad: {2**62}", "line .* out of range"),
        (
            "prototxt",
            "kernel_size: 2\nstride: 2\nbias",
            "kernel_size: 999999\nstride: 2\nbias",
            "weights in one network",
        ),
        ("prototxt", 'layer {\nname: "l5"', '2 {\nname: "l5"', "^read$"),
        ("prototxt", "dim: 1\ndim: 4\n}", "dim: 1\ndim: 0\n}", "gives data a dim of 0"),
        ("ini", "SecondValue=2", "SecondValue=1e-320", "(?s)net.ini gives settings that are not valid.*finite"),
        ("card", "  - a\n", '  - "\\ud800"\n', "^read$"),
        ("ini", "SizeX=12", "SIZEX=12", "Is SIZEX a misspelling"),
        ("labels", "path: set\ntrain: images\nnc: 2", "", "data.yaml is empty"),
        ("ini", "default 1", "\f\ndefault 1", "^read$"),
        ("prototxt", "mean.binaryproto", LONG, "^read$"),
        ("ini", "SizeY=3\n[fc]", f"SizeY=3\n[{LONG}]", "^read$"),
        ("labels", "c.png 1", f"c.png {'9' * 5000}", "is not one of the 2 class numbers"),
        ("labels", "a.png 0", f"{LONG}.png 0", "name too long|does not exist|cannot be read"),
        ("labels", '"category_id": 3', '"category_id": Infinity', "needs a category_id"),
        ("labels", "<annotation>", '<!DOCTYPE a [<!ENTITY e "e">]><annotation>', "declares the entity e"),
        ("labels", "<size>", "<a>" * 99, "64 levels of nesting"),
        ("labels", "sky,", f"{LONG * 500},", "line 2 cannot be read"),
    ],
    ids=lambda item: item[:20],
)
def test_kinds_of_damage_that_are_easily_missed(parser, old, new, outcome, tmp_path):
    old, new = old.encode(), new.encode()
    seed = next(seed for seed in PARSERS[parser]() if any(old in content for content in seed.files.values()))
    write_files(tmp_path, seed.fixed | {name: content.replace(old, new) for name, content in seed.files.items()})
    try:
        said = "\n".join(map(str, getattr(seed.read(tmp_path), "findings", ["read"])))
    except NetkilnError as error:
        said = str(error)
    assert re.search(outcome, said)
