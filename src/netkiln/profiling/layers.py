"""Where a compiled network's time goes."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from netkiln.compiler.plan import Call, Plan
from netkiln.compiler.structs import Winograd
from netkiln.engines.native import NativeEngine
from netkiln.model import Model
from netkiln.model.graph import Array, name_of
from netkiln.ops import flops
from netkiln.profiling.arena import ArenaUse
from netkiln.profiling.peaks import Peaks
from netkiln.profiling.timing import turns

_MOST_RUNS = 2000
_SHORTEST = 1e-9
# The cost of a call from Python, which is taken off each time, varies by about half of this.
_RESOLUTION_MS = 1e-3
_DISTURBED = 1.15


@dataclass(frozen=True)
class StepProfile:
    """One kernel call. `index` is its place in the generated C."""

    index: int
    kernel: str
    # Of its operands, weights included, each element once.
    bytes: int
    ms: float
    # In use while it runs.
    arena_bytes: int


@dataclass(frozen=True)
class LayerProfile:
    """Layers that were fused, with the steps that compute them. Most have one step."""

    # The first of `layers`.
    name: str
    layers: tuple[str, ...]
    kernel: str
    mflops: float
    # The same, for each of `layers`.
    layer_mflops: tuple[float, ...]
    bytes: int
    ms: float
    # None where the time is too short to be measured.
    gflops_per_second: float | None
    gb_per_second: float | None
    # `mflops` counts a direct convolution. Winograd multiplies this many times less; 1 for other kernels.
    winograd_saving: float
    # Its arithmetic is on integers, which the FP32 peak does not bound.
    integer: bool
    steps: tuple[StepProfile, ...]


@dataclass(frozen=True)
class Profile:
    model: str
    target: str
    threads: int
    seeded_weights: bool
    # From the fastest quarter of `runs`: the network run in one call, and the sum of its steps run one by one.
    total_ms: float
    layers_ms: float
    runs: int
    # Even those runs were held up by other programs.
    disturbed: bool
    mflops: float
    arena_bytes: int
    weight_bytes: int
    peaks: Peaks
    # Milliseconds for read, preprocess, network, decode and draw: medians of `images`. Empty without image files.
    stages: dict[str, float]
    images: int
    layers: tuple[LayerProfile, ...]
    arena: ArenaUse = field(repr=False, metadata={"json": False})


@dataclass(frozen=True)
class Times:
    total_ms: float
    step_ms: list[float]
    runs: int
    disturbed: bool


def time_network(engine: NativeEngine, inputs: Sequence[Array], seconds: float) -> Times:
    """Whole runs and runs step by step take turns, so that a change in the machine's speed meets both alike."""
    engine(*inputs)
    wholes: list[list[float]] = []
    steps = []
    for _ in turns(seconds, _MOST_RUNS):
        wholes.append([engine.time_run(*inputs)])
        steps.append(engine.time_steps(*inputs))
    total, by_step = (np.maximum(_undisturbed(runs), _SHORTEST) * 1e3 for runs in (wholes, steps))
    # Another program rarely lands in the same step twice, so each step's median is free of it.
    disturbed = _undisturbed(steps).sum() > _DISTURBED * np.median(steps, axis=0).sum()
    return Times(total.item(), by_step.tolist(), len(wholes), bool(disturbed))


def _undisturbed(runs: Sequence[Sequence[float]]) -> Array:
    """Each part's mean over the fastest quarter of the runs. Unlike medians, these add up to a real run."""
    return np.asarray(np.mean(sorted(runs, key=sum)[: math.ceil(len(runs) / 4)], axis=0))


def layer_profiles(model: Model, plan: Plan, step_ms: Sequence[float], arena: ArenaUse) -> tuple[LayerProfile, ...]:
    uncounted = {name_of(node): flops(node) for node in model.graph}
    layers = []
    for names, group in itertools.groupby(enumerate(plan.steps), key=lambda item: item[1].layers):
        calls = {index: step.call for index, step in group}
        steps = [
            StepProfile(index, f"{call.kernel} {call.variant}".strip(), _bytes(call), step_ms[index], arena.used[index])
            for index, call in calls.items()
        ]
        counts = [uncounted.pop(name, 0) for name in names]
        operations = sum(counts)
        moved, ms = sum(step.bytes for step in steps), sum(step.ms for step in steps)
        parts = [part for call in calls.values() for part in call.parts()]
        kernels = Counter(step.kernel for step in steps)
        layers.append(
            LayerProfile(
                name=arena.names[steps[0].index],
                layers=names,
                kernel=" + ".join(name if count == 1 else f"{count} x {name}" for name, count in kernels.items()),
                mflops=operations / 1e6,
                layer_mflops=tuple(count / 1e6 for count in counts),
                bytes=moved,
                ms=ms,
                gflops_per_second=operations / ms / 1e6 if ms >= _RESOLUTION_MS else None,
                gb_per_second=moved / ms / 1e6 if ms >= _RESOLUTION_MS else None,
                winograd_saving=max(call.layer.saving if isinstance(call.layer, Winograd) else 1.0 for call in parts),
                integer=any(call.arithmetic == "integer" for call in parts),
                steps=tuple(steps),
            )
        )
    return tuple(layers)


def _bytes(call: Call) -> int:
    total = 0
    for tensor in set(filter(None, call.operands)):
        # An axis of stride 0 repeats its elements.
        distinct = (size for size, stride in (*tensor.batch, *zip(tensor.shape, tensor.strides, strict=True)) if stride)
        total += math.prod(distinct) * tensor.dtype.itemsize
    return total
