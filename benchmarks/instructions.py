"""Instructions, RAM and flash of the MLPerf Tiny models on each microcontroller, under QEMU. These are not times."""

import argparse
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import numpy as np

import netkiln
from benchmarks import networks
from netkiln.compiler import Goal, cc, make_plan
from netkiln.compiler.emit import emit_artifact
from netkiln.compiler.targets import TARGETS, Target
from netkiln.compiler.toolchain import compiler_for
from netkiln.engines.emulated import EmulatedCode
from netkiln.errors import NetkilnError

MODELS = {"ResNet-8": "pretrainedResnet_quant", "Keywords": "kws_ref_model", "Anomaly": "ad01_int8"}
# CMSIS-NN's compiler, and its millions of instructions on those models under QEMU.
BASELINES = {"cortex-m4": ("gcc 12", (29.9, 7.84, 0.58)), "cortex-m55": ("clang 19", (4.57, 1.75, 0.062))}
_HARNESS = re.compile(r"(watch_stack|transfer|main|_start|board_\w+)\b")


@dataclass(frozen=True)
class Cost:
    """Of one call of the integer entry. RAM is the arena and the stack, and flash the weights and the code."""

    instructions: int
    ram: int
    flash: int
    answer: bytes


def build_counter(folder: Path) -> Path:
    source, plugin = Path(__file__).with_name("count_blocks.c"), folder / "count_blocks.so"
    cc.run((*cc.find_compiler(), "-O2", "-shared", "-fPIC", str(source), "-o", plugin.name), folder)
    return plugin


def measure(model: netkiln.Model, target: Target, goal: Goal, counter: Path) -> Cost:
    plan, blocks, random = make_plan(model, target, goal), counter.with_name("blocks"), np.random.default_rng(0)
    code = EmulatedCode(emit_artifact(plan, "net"), "-plugin", f"{counter},to={blocks}")
    inputs = (random.integers(256, size=port.tensor.shape).astype(port.tensor.dtype) for port in plan.integer_inputs)
    answer = b"".join(output.tobytes() for output in code.run_integer(*inputs))
    code.close()
    lines = map(str.split, blocks.read_text().splitlines())
    total = sum(int(runs) * int(length) for runs, length, _, function in lines if not _HARNESS.match(function))
    return Cost(total, plan.arena_bytes() + code.stack_bytes, plan.weight_bytes + (code.code_bytes or 0), answer)


def _with_gnu_libraries(clang: str, target: Target) -> str:
    """A value for CC. Debian's clang has no C library of its own for Cortex-M."""
    libc, libgcc = (
        cc.run(("arm-none-eabi-gcc", *target.flags, f"-print-file-name={name}"), None).strip()
        for name in ("libc.a", "libgcc.a")
    )
    folders = (f"-L{Path(library).parent}" for library in (libc, libgcc))
    return shlex.join([clang, "--target=arm-none-eabi", "-ffreestanding", "-nostdlib", *folders, "-lc", "-lgcc"])


def _compilers(target: Target, clang: str) -> Iterator[str]:
    """Values for CC: the user's, and clang too where the baseline was built with it."""
    yield os.environ.get("CC", "")
    if "clang" in BASELINES.get(target.name, ("",))[0] and shutil.which(clang):
        yield _with_gnu_libraries(clang, target)


def _compiler_name(target: Target) -> str:
    macros = cc.run((*compiler_for(target), "-dM", "-E", "-x", "c", os.devnull), None)
    clang, gcc = (re.search(rf"{name} (\d+)", macros) for name in ("__clang_major__", "__GNUC__"))
    return f"clang {clang[1]}" if clang else f"gcc {gcc[1]}" if gcc else "unknown"


def _print_row(*cells: str) -> None:
    print("|" + "".join(f" {cell} |" if cell else " |" for cell in cells), flush=True)


def main() -> None:
    names = [name for name, target in TARGETS.items() if target.board]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.instructions", description=__doc__)
    parser.add_argument("--optimize", choices=("speed", "size"), default="speed")
    parser.add_argument("--targets", nargs="+", choices=names, default=names)
    parser.add_argument("--clang", default="clang-19", help="the second compiler for cortex-m55, if it is installed")
    parser.add_argument("--flags", type=shlex.split, default=[], help="more for the compiler, as in --flags=-Og")
    options = parser.parse_args()
    paths = (f"models/tflite/mlperf-tiny/{file}.tflite" for file in MODELS.values())
    models, answers = [networks.load(networks.Network(path, "", path)) for path in paths], set()
    _print_row("Target", "Compiler", *(title for name in MODELS for title in (name, "RAM", "Flash")))
    print("|---|---|" + "---:|" * 3 * len(MODELS))
    with tempfile.TemporaryDirectory() as folder:
        counter = build_counter(Path(folder))
        for target in (replace(TARGETS[n], flags=(*TARGETS[n].flags, *options.flags)) for n in options.targets):
            for compiler in _compilers(target, options.clang):
                with mock.patch.dict(os.environ, CC=compiler):
                    costs = [measure(model, target, Goal(options.optimize), counter) for model in models]
                    cells = (
                        (f"{c.instructions / 1e6:#.3g}", f"{c.ram / 1024:.1f}", f"{c.flash / 1024:.0f}") for c in costs
                    )
                    _print_row(f"`{target.name}`", _compiler_name(target), *(cell for three in cells for cell in three))
                answers.add(tuple(cost.answer for cost in costs))
                if len(answers) > 1:
                    raise NetkilnError(f"{target.name} gives other answers than the rows above it")
            if target.name in BASELINES:
                compiler, millions = BASELINES[target.name]
                _print_row("CMSIS-NN, same core", compiler, *(cell for n in millions for cell in (str(n), "", "")))


if __name__ == "__main__":
    main()
