"""Counts the instructions that one INT8 run executes on a Cortex-M7, under QEMU. It says nothing about time."""

import argparse
import os
import re
import tempfile
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np

import netkiln
from benchmarks import networks
from benchmarks.workload import Workload
from netkiln.compiler import Goal, make_plan
from netkiln.compiler.emit import emit_artifact
from netkiln.compiler.targets import TARGETS, Target
from netkiln.engines.emulated import EmulatedCode

MOBILENET = networks.Network(
    "mobilenet-0.25",
    "",
    "models/onnx/mobilenet-v1-0.25-128/mobilenet_v1_0.25_128.onnx",
    {"mean": (127.5,), "std": (127.5,)},
)
_M7 = TARGETS["cortex-m7"]
_PLAIN_M7 = replace(TARGETS["portable"], flags=_M7.flags, features=_M7.features, foreign=_M7.foreign)
_HARNESS = re.compile(rb"watch_stack|transfer|main|board_|_start|_IO_|read|write")


def count(model: netkiln.Model, target: Target, goal: Goal) -> int:
    """QEMU logs each block of instructions when it translates it, and again each time that it runs."""
    plan, total = make_plan(model, target, goal), 0

    def tally(path: Path) -> None:
        nonlocal total
        lengths, block, has_begun = {}, [], False
        with path.open("rb") as log:
            for line in log:
                if line.startswith(b"0x"):
                    block.append(int(line[: line.index(b":")], 16))
                elif line.startswith(b"Trace"):
                    code, _, symbol = line.split(b" ", 4)[2:]
                    if block:
                        lengths[code], block = len(block), []
                    has_begun = symbol.startswith(b"nk_") or (has_begun and not _HARNESS.search(symbol))
                    total += lengths[code] * has_begun

    with tempfile.TemporaryDirectory() as folder:
        os.mkfifo(log := Path(folder, "log"))
        reader = threading.Thread(target=tally, args=(log,), daemon=True)
        reader.start()
        code = EmulatedCode(emit_artifact(plan, "net"), "-d", "in_asm,exec,nochain", "-D", str(log))
        code.run_integer(*(np.full(port.tensor.shape, 100, np.uint8) for port in plan.integer_inputs))
        code.close()
        reader.join()
    return total


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.instructions", description=__doc__)
    parser.add_argument("--optimize", choices=("speed", "size"), default="speed")
    goal, model = Goal(parser.parse_args().optimize), Workload(networks.load(MOBILENET)).quantized
    print("| Target | Instructions |\n| --- | ---: |")
    for target in (_M7, _PLAIN_M7):
        print(f"| {target.name} | {count(model, target, goal):,} |", flush=True)


if __name__ == "__main__":
    main()
