"""What each network costs beside its time: a cold build, memory, and the choice of C compiler. One thread, FP32."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

import netkiln
from benchmarks import networks
from benchmarks.measure import time_in_turn
from benchmarks.table import cpu_name
from benchmarks.workload import Workload
from netkiln.compiler.targets import find_target
from netkiln.ops import flops
from netkiln.profiling.peaks import measure_peaks

COMPILERS = [name for name in ("gcc", "clang") if shutil.which(name)]


def cold_build(model: netkiln.Model, folder: Path) -> tuple[float, dict]:
    """The seconds of a whole `netkiln build` with an empty cache, and its report. The cache is then warm."""
    model.save(folder / "model.onnx")
    command = [sys.executable, "-m", "netkiln", "build", folder / "model.onnx", "-o", folder / "c", "--json"]
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if not done.stdout:
        raise SystemExit(done.stderr)
    return time.perf_counter() - start, json.loads(done.stdout)


def row(network: networks.Network, peak: float) -> list[str]:
    workload, calls = Workload(networks.load(network)), {}
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, NETKILN_CACHE=folder, CC=COMPILERS[0]):
        seconds, report = cold_build(workload.model, Path(folder))
        for compiler in COMPILERS:
            os.environ["CC"] = compiler
            calls[compiler] = partial(netkiln.compile(workload.model), *workload.inputs)
    times = time_in_turn(calls, rounds=15, seconds=0.04)
    share = sum(map(flops, workload.model.graph)) / times[COMPILERS[0]] / 1e6 / peak
    sizes = (f"{(report[key] or 0) / 1024:,.0f}" for key in ("arena_bytes", "weight_bytes", "code_bytes"))
    return [network.name, f"{seconds:.1f}", *sizes, *(f"{times[name]:.2f}" for name in COMPILERS), f"{share:.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.costs", description=__doc__)
    parser.add_argument("--networks", nargs="+", default=["main", "small"], help="as for benchmarks.speed")
    chosen, peak = (
        networks.select(parser.parse_args().networks),
        measure_peaks(find_target("host"), 1).gflops_per_second,
    )
    print(f"{cpu_name()}, whose core peaks at {peak:.0f} GFLOP/s. Winograd can pass 100%: it skips multiplications.\n")
    sizes = ("Arena, KiB", "Weights, KiB", "Code, KiB")
    headings = ["Network", "Cold build, s", *sizes, *(f"{name}, ms" for name in COMPILERS), "Of the peak"]
    print(f"| {' | '.join(headings)} |\n| --- |{' ---: |' * (len(headings) - 1)}")
    for network in chosen:
        print(f"| {' | '.join(row(network, peak))} |", flush=True)


if __name__ == "__main__":
    main()
