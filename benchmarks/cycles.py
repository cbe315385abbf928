"""Modelled cycles on Arm cores, from the rig in the test data folder's tools/arm. They are never times.

The rig runs a program under QEMU, and weighs each block of instructions that ran with llvm-mca.
"""

import bisect
import json
import re
import subprocess
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from elftools.elf.elffile import ELFFile

from benchmarks.networks import shared_path
from netkiln.compiler.emit import Artifact
from netkiln.compiler.toolchain import compile_library, link


@dataclass(frozen=True)
class Core:
    # netkiln's target for it, and the model of llvm-mca that the rig takes.
    target: str
    model: str


CORES = {
    "a72": Core("neon", "cortex-a72"),
    "a76": Core("neon-dot", "neoverse-n1"),
    "a710": Core("neon-i8mm", "neoverse-n2"),
}

# The rig counts between two calls of getppid. It then deletes its list of blocks, so that gets a second name.
_MAIN = """
#define _POSIX_C_SOURCE 200809L
#include <stdlib.h>
#include <unistd.h>
#include "net.h"
static _Alignas(NET_ARENA_ALIGNMENT) char arena[NET_ARENA_BYTES];
int main(int count, char **arguments) {
    const void *const inputs[] = {%s};
    void *const outputs[] = {%s};
    getppid();
    const int status = net_run_steps(arena, NULL, inputs, outputs, 0, NET_STEPS);
    getppid();
    return status || count != 2 || link(getenv("COUNT_BLOCKS"), arguments[1]);
}
"""
_ARCHITECTURE = "-mattr=+v8.6a,+fullfp16,+fp16fml"
_PASSES = 20
# The rest of the blocks are too many and too rare to be worth modelling.
_LISTED_SHARE = 0.998


@dataclass(frozen=True)
class Block:
    function: str
    runs: int
    # Of one run.
    cycles: float
    lines: list[str]


def count(core: str, *command: object) -> int:
    """The cycles of one inference. `command` is as the rig's `cycles` takes it."""
    return json.loads(_output(shared_path("tools/arm/cycles"), core, *command))["cycles"]


def count_ours(core: str, artifact: Artifact, folder: Path) -> int:
    """Leaves the program and its list of blocks in the empty folder."""
    sides = artifact.plan.inputs, artifact.plan.outputs
    buffers = tuple(", ".join(f"calloc({port.tensor.buffer.nbytes}, 1)" for port in ports) for ports in sides)
    objects = compile_library(artifact, folder, {"main.c": (_MAIN % buffers).encode()})
    program = link(artifact, list(objects.values()), folder / "program", "-static", "-lm", "-pthread")
    return count(core, program, folder / "blocks")


def costliest(core: str, artifact: Artifact, folder: Path, shown: int) -> Iterator[str]:
    """Where the cycles of `count_ours` went: by kernel, and then the instructions of some blocks."""
    blocks = sorted(_blocks(core, folder), key=lambda block: -block.runs * block.cycles)
    kernels = {name: (fields, title) for fields, (name, title) in artifact.fields["tables"].functions.items()}
    totals: Counter[str] = Counter()
    for block in blocks:
        totals[block.function] += block.runs * block.cycles
    for function, cycles in totals.most_common():
        fields, title = kernels.get(function, ("", ""))
        shapes = re.findall(r"\.h = (\d+), \.w = (\d+), \.c = (\d+)", fields)[:2]
        tile = re.findall(r"\.rows = (\d+), \.vectors = (\d+)", fields)
        sizes = " ".join("x".join(numbers) for numbers in (*shapes, *tile))
        yield f"{cycles / 1e6:8.3f}  {function:14} {fields.partition(',')[0]} {sizes}  {title[:50]}"
    for block in blocks[:shown]:
        yield f"\n{block.runs * block.cycles / 1e6:8.3f}  {block.function}: {block.runs:,} runs of {block.cycles:.1f}"
        yield from (f"{'':10}{line}" for line in block.lines)


def _blocks(core: str, folder: Path) -> Iterator[Block]:
    rows = [(int(runs), int(at, 16), bytes.fromhex(code)) for runs, at, code in _words(folder / "blocks")]
    rows.sort(key=lambda row: -row[0] * len(row[2]))
    rare = (1 - _LISTED_SHARE) * sum(runs * len(code) for runs, _, code in rows)
    while (rare := rare - rows[-1][0] * len(rows[-1][2])) > 0:
        rows.pop()
    encoded = " ".join(f"{byte:#x}" for *_, code in rows for byte in code)
    listing = _output("llvm-mc-19", "--disassemble", "-triple=aarch64", _ARCHITECTURE, text=encoded)
    instructions = iter(re.findall(r"(?m)^\t([a-z][^/\n]*)", listing))
    bodies = [[next(instructions).expandtabs(10).strip() for _ in code[::4]] for *_, code in rows]
    # llvm-mca gives every call 100 cycles.
    regions = (re.sub(r"(?m)^(blr?|ret)\b.*", "nop", "\n".join(body)) for body in bodies)
    source = "".join(f"# LLVM-MCA-BEGIN\n{region}\n# LLVM-MCA-END\n" for region in regions)
    options = f"-mcpu={CORES[core].model}", f"-iterations={_PASSES}", "-skip-unsupported-instructions=any"
    report = _output("llvm-mca-19", "-mtriple=aarch64", *options, "-all-views=0", "-summary-view", text=source)
    with (folder / "program").open("rb") as file:
        symbols = ELFFile(file).get_section_by_name(".symtab").iter_symbols()
        functions = sorted((s["st_value"], s.name) for s in symbols if s["st_info"]["type"] == "STT_FUNC")
    for (runs, at, _), body, total in zip(rows, bodies, re.findall(r"Total Cycles: +(\d+)", report), strict=True):
        name = functions[bisect.bisect(functions, at, key=lambda function: function[0]) - 1][1]
        yield Block(name, runs, int(total) / _PASSES, body)


def _words(path: Path) -> Iterator[list[str]]:
    return map(str.split, path.read_text().splitlines())


def _output(*command: object, text: str = "") -> str:
    done = subprocess.run(list(map(str, command)), input=text, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed: {done.stderr.strip()[-500:]}")
    return done.stdout
