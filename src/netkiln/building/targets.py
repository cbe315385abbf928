"""`targets`: the CPUs that netkiln compiles for, and how this machine can run each."""

from dataclasses import dataclass
from typing import Literal

from netkiln.compiler.targets import TARGETS, find_target
from netkiln.engines.emulated import why_not_run


@dataclass(frozen=True)
class TargetInfo:
    name: str
    devices: str
    # Whether `host` stands for it here.
    host: bool
    runs: Literal["natively", "emulated", "no"]
    why_not: str | None


def targets() -> list[TargetInfo]:
    found, host = [], find_target("host")
    for target in TARGETS.values():
        reason = why_not_run(target)
        runs: Literal["natively", "emulated", "no"] = "natively" if target.runs_here else "no" if reason else "emulated"
        found.append(TargetInfo(target.name, target.devices, target is host, runs, reason))
    return found
