"""Times netkiln beside ONNX Runtime, OpenVINO, ncnn and LiteRT, and prints Markdown tables. Run it on a quiet machine.

The peers come with `pip install -e '.[bench]'`; those that are not installed are left out. The exit code is 1 if
netkiln fails on a network or is wrong.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from importlib.metadata import PackageNotFoundError, version

from benchmarks import networks
from benchmarks.engines import ENGINES, Engine
from benchmarks.measure import Row, Timing, lead_of, measure
from benchmarks.table import Results, cpu_name, markdown, means_of, system
from benchmarks.workload import Workload
from netkiln.errors import NetkilnError
from netkiln.ops import flops
from netkiln.report.terminal import print_json

_ABSENT = "not installed"


def main(arguments: list[str] | None = None) -> int:
    packages = [engine.package for engine in ENGINES["fp32"]]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add(
        "--networks",
        nargs="+",
        default=["main", "small"],
        help="rows, groups (main, today, small, other, all) or models",
    )
    add("--threads", nargs="+", type=int, default=[1], choices=range(1, 65), metavar="N", help="default: 1")
    add("--precision", nargs="+", choices=ENGINES, default=["fp32"], help="a table for each")
    add("--engines", nargs="+", choices=packages, default=[p for p in packages if _version(p) != _ABSENT])
    add("--rounds", type=int, default=21, help="turns for each engine; 0 only converts and compares (default: 21)")
    add("--seconds", type=float, default=0.04, help="the length of a turn (default: 0.04)")
    add("--json", action="store_true", help="print JSON in place of the table")
    options = parser.parse_args(arguments)
    try:
        chosen = networks.select(options.networks)
    except NetkilnError as error:
        parser.error(str(error))
    return max([_report(chosen, precision, options) for precision in options.precision])


def _report(chosen: Sequence[networks.Network], precision: str, options: argparse.Namespace) -> int:
    engines = [engine for engine in ENGINES[precision] if engine.package in options.engines]

    with redirect_stdout(sys.stderr):  # The peers' converters print.
        rows = [row for network in chosen for row in _rows(network, engines, options)]
    rows.sort(key=lambda row: row.threads)
    versions = {engine.package: _version(engine.package) for engine in engines}
    results = Results(cpu_name(), precision, versions, rows, means_of(rows), system())
    if options.json:
        print_json(results)
    else:
        print(markdown(results), end="\n\n", flush=True)
    return int(any(row.engines.get("netkiln", Timing()).problem for row in rows))


def _rows(network: networks.Network, engines: Sequence[Engine], options: argparse.Namespace) -> Iterator[Row]:
    print(f"{network.name}...", flush=True)
    try:
        workload = Workload(networks.load(network))
        workload.expected  # noqa: B018 (without a reference, no engine can be checked)
    except NetkilnError as error:
        absent = {engine.name: Timing(problem="cannot run", reason=error.message) for engine in engines}
        yield from (Row(network.name, network.group, threads, engines=absent) for threads in options.threads)
        return
    gflop = sum(map(flops, workload.model.graph)) / 1e9
    for threads in options.threads:
        timings = measure(workload, engines, threads, options.rounds, options.seconds)
        yield Row(network.name, network.group, threads, gflop, timings, lead_of(timings, engines))


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return _ABSENT


if __name__ == "__main__":
    sys.exit(main())
