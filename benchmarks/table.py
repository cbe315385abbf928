"""The results as a Markdown table."""

import platform
import statistics
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.measure import Row, Timing
from netkiln.compiler import cc
from netkiln.compiler.targets import find_target
from netkiln.text import counted


@dataclass(frozen=True)
class Mean:
    group: str
    threads: int
    # Geometric, over the `measured` of the group's `networks` that have a lead.
    lead: float
    worst: float
    measured: int
    networks: int


@dataclass(frozen=True)
class Results:
    cpu: str
    precision: str
    versions: dict[str, str]
    rows: list[Row]
    means: list[Mean]
    system: str = ""


def means_of(rows: Sequence[Row]) -> list[Mean]:
    groups: dict[tuple[str, int], list[float | None]] = {}
    for row in rows:
        groups.setdefault((row.group, row.threads), []).append(row.lead)
    return [
        Mean(group, threads, statistics.geometric_mean(leads), min(leads), len(leads), len(members))
        for (group, threads), members in groups.items()
        if (leads := list(filter(None, members)))
    ]


def markdown(results: Results) -> str:
    engines = list(dict.fromkeys(name for row in results.rows for name in row.engines))
    versions = ", ".join(f"{package} {version}" for package, version in results.versions.items())
    lines = [f"{results.precision.upper()}, batch 1, median milliseconds on {results.cpu}. {versions}."]
    lines += [results.system, ""]
    lines += [_line("Network", "GFLOP", "Threads", *engines, "Lead"), _line("---", *["---:"] * (len(engines) + 3))]
    for row in results.rows:
        fastest = min(filter(None, (timing.ms for timing in row.engines.values())), default=None)
        cells = [_cell(row.engines[name], fastest) for name in engines]
        lines.append(_line(row.network, _number(row.gflop), str(row.threads), *cells, _number(row.lead)))
    lines += ["", "Lead is the fastest peer's time over netkiln's.", ""]
    for mean in results.means:
        scope = f"{mean.group} networks ({mean.measured} of {mean.networks}), {counted(mean.threads, 'thread')}"
        lines.append(f"- Geometric mean, {scope}: **{mean.lead:.2f}**; worst {mean.worst:.2f}.")
    notes = (
        f"- {name} on {row.network}: {timing.reason}"
        for row in results.rows
        for name, timing in row.engines.items()
        if timing.problem
    )
    return "\n".join([*lines, *dict.fromkeys(notes)]).rstrip()


def cpu_name() -> str:
    if platform.system() == "Darwin":
        return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    # Arm's cores have no names there, but their board has.
    if (board := Path("/proc/device-tree/model")).exists():
        return board.read_text().strip("\0\n")
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def system() -> str:
    """The rest of what a reader needs to repeat a run."""
    name = platform.freedesktop_os_release()["PRETTY_NAME"] if Path("/etc/os-release").exists() else platform.system()
    compiler = cc.run((*cc.find_compiler(), "--version"), None).splitlines()[0]
    machine = f"{platform.machine()}, {platform.architecture()[0]} Python {platform.python_version()}"
    return f"{name} ({platform.release()}) on {machine}. Target {find_target('host').name}, with {compiler}."


def _cell(timing: Timing, fastest: float | None) -> str:
    if timing.ms is None:
        return timing.problem or "matches"
    return f"**{timing.ms:.2f}**" if timing.ms == fastest else f"{timing.ms:.2f}"


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def _line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
