"""Compares the engines' outputs, then times them in turn."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from benchmarks.engines import Engine
from benchmarks.workload import Run, Workload
from netkiln.checking.ties import outputs_on_same_indices
from netkiln.engines.native import NativeEngine
from netkiln.engines.reference import ReferenceEngine
from netkiln.model.graph import Array

_OUR_LIMIT = 1e-4
# Peers approximate some activations, and leaving a peer out would flatter netkiln.
_PEER_LIMIT = 1e-2
# A near-tie in a pooling index moves a few outputs far, and a peer's indices cannot be read. So this is for the norm.
_UNPOOLING_LIMIT = 2e-2
# These only show that the same network ran; accuracy is measured on real photos, elsewhere.
_REDUCED_LIMITS = {"fp16": 0.05, "bf16": 0.1, "int8": 0.5}

# Threads spin for a while after a call, and would slow the next engine. One thread needs no pause.
_PAUSE_SECONDS = 0.2
_WARM_CALLS = 1
_FEWEST_CALLS = 1


@dataclass(frozen=True)
class Timing:
    # The median; None if the engine was not timed.
    ms: float | None = None
    # Against ONNX Runtime's unoptimised FP32: see `difference`.
    error: float | None = None
    # "cannot run", "wrong" or "inaccurate", and why. An inaccurate peer of reduced precision is still timed.
    problem: str | None = None
    reason: str | None = None


@dataclass(frozen=True)
class Row:
    network: str
    group: str
    threads: int
    gflop: float | None = None
    engines: dict[str, Timing] = field(default_factory=dict)
    # The fastest peer's time over netkiln's.
    lead: float | None = None


def difference(outputs: Sequence[Array], expected: Sequence[Array], order: float = np.inf) -> float:
    """The worst output's largest difference over its largest value. With order 2: the ratio of norms, over them all."""
    if [np.shape(array) for array in outputs] != [array.shape for array in expected]:
        return float("inf")
    if order == 2:
        # Alone, an output that is nearly zero, such as the scores of an empty scene, would be all rounding.
        outputs, expected = ([np.concatenate(arrays, axis=None)] for arrays in (outputs, expected))
    errors = []
    for actual, wanted in zip(outputs, expected, strict=True):
        values = wanted.astype(np.float64).ravel()
        errors.append(np.linalg.norm(np.ravel(actual) - values, order) / (np.linalg.norm(values, order) or 1))
    return float(np.nan_to_num(np.max(errors), nan=np.inf, posinf=np.inf))


def measure(
    workload: Workload, engines: Sequence[Engine], threads: int, rounds: int, seconds: float
) -> dict[str, Timing]:
    """A Timing for every engine. One that fails or gives wrong outputs has its problem in place of a time."""
    timings, calls = {}, {}
    for engine in engines:
        try:
            # Its own copy, so that an engine that writes to its input cannot harm another.
            run = engine.open(workload, threads)
            call = partial(run, *(array.copy() for array in workload.inputs))
            expected, order, limit = _standard(workload, engine, run)
            error = max(difference(call(), expected, order) for _ in range(2))
        except Exception as cause:  # Every peer has its own errors.
            reason = " ".join(f"{type(cause).__name__}: {cause}".split())
            timings[engine.name] = Timing(problem="cannot run", reason=reason[:300])
            continue
        reason = f"its outputs differ from the reference's by {error:.2g}, and the limit is {limit:g}"
        if error <= limit:
            timings[engine.name], calls[engine.name] = Timing(error=error), call
        elif engine.precision != "fp32" and engine.package != "netkiln" and np.isfinite(error):
            # Better ranges would mend its answers and leave its speed as it is.
            timings[engine.name], calls[engine.name] = Timing(error=error, problem="inaccurate", reason=reason), call
        else:
            timings[engine.name] = Timing(error=error, problem="wrong", reason=reason)
    medians = time_in_turn(calls, rounds, seconds, _PAUSE_SECONDS * (threads > 1))
    return {name: replace(timing, ms=medians.get(name)) for name, timing in timings.items()}


def time_in_turn(
    calls: dict[str, Callable[[], object]], rounds: int, seconds: float, pause: float = 0
) -> dict[str, float]:
    """Median milliseconds. Turns are short and count alike, so that a slow spell falls on every engine equally."""
    samples: dict[str, list[float]] = {}
    names = list(calls)
    for _ in range(rounds):
        for name in names:
            time.sleep(pause)
            samples.setdefault(name, []).append(statistics.median(_turn(calls[name], seconds)))
        names = names[1:] + names[:1]
    return {name: 1000 * statistics.median(times) for name, times in samples.items()}


def lead_of(timings: dict[str, Timing], engines: Sequence[Engine]) -> float | None:
    ours = timings.get("netkiln", Timing()).ms
    peers = [timings[engine.name].ms for engine in engines if engine.package != "netkiln"]
    fastest = min(filter(None, peers), default=None)
    return fastest / ours if ours and fastest else None


def _turn(call: Callable[[], object], seconds: float) -> list[float]:
    for _ in range(_WARM_CALLS):
        call()
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < _FEWEST_CALLS or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


def _standard(workload: Workload, engine: Engine, run: Run) -> tuple[list[Array], float, float]:
    """The outputs that an engine should give, the order of the norm that compares them, and the limit."""
    if engine.precision in _REDUCED_LIMITS:
        return workload.expected, 2, _REDUCED_LIMITS[engine.precision]
    if not any(node.op_type == "MaxUnpool" for node in workload.model.graph):
        return workload.expected, np.inf, _OUR_LIMIT if engine.package == "netkiln" else _PEER_LIMIT
    if not isinstance(run, NativeEngine):
        return workload.expected, 2, _UNPOOLING_LIMIT
    settled = outputs_on_same_indices(run, ReferenceEngine(workload.model), workload.inputs, _OUR_LIMIT)
    return settled, np.inf, _OUR_LIMIT
