"""A Profile as a Chrome trace, for Perfetto and chrome://tracing."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from netkiln import __version__
from netkiln.files import StrPath
from netkiln.jobs import Job, blank_stamp, write_outputs
from netkiln.profiling.layers import Profile
from netkiln.report.terminal import plain

_TRACKS = ("stages", "layers", "steps")


def write_trace(result: Profile, path: StrPath, job: Job, *, force: bool = False) -> None:
    """The measured times, laid end to end."""
    about = {"generator": f"netkiln {__version__}", "stamp": blank_stamp()}
    trace = {"otherData": about, "traceEvents": list(_events(result))}
    write_outputs({Path(path): json.dumps(plain(trace)).encode()}, job, force=force)


def _events(result: Profile) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": result.model}}
    for number, track in enumerate(_TRACKS, start=1):
        yield {"ph": "M", "pid": 1, "tid": number, "name": "thread_name", "args": {"name": track}}
    starts, now = {}, 0.0
    for name, ms in (result.stages or {"network": result.total_ms}).items():
        yield _slice("stages", name, now, ms, {})
        starts[name], now = now, now + ms
    now = starts["network"]
    for layer in result.layers:
        fields = ("layers", "kernel", "mflops", "bytes", "gflops_per_second", "gb_per_second")
        yield _slice("layers", layer.name, now, layer.ms, {name: getattr(layer, name) for name in fields})
        for step in layer.steps:
            yield _slice("steps", step.kernel, now, step.ms, {"step": step.index, "bytes": step.bytes})
            yield _arena(now, step.arena_bytes)
            now += step.ms
    yield _arena(now, 0)


def _slice(track: str, name: str, start_ms: float, ms: float, details: dict[str, Any]) -> dict[str, Any]:
    # Viewers work in whole nanoseconds, and drop a slice that overlaps the next by one.
    start, end = round(start_ms * 1e6), round((start_ms + ms) * 1e6)
    place = {"pid": 1, "tid": _TRACKS.index(track) + 1, "ts": start / 1e3, "dur": max(end - start - 1, 0) / 1e3}
    return {"ph": "X", "name": name, "cat": track, **place, "args": details}


def _arena(at_ms: float, used: int) -> dict[str, Any]:
    return {"ph": "C", "pid": 1, "name": "arena", "ts": round(at_ms * 1e3, 3), "args": {"bytes": used}}
