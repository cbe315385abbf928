"""What replaying a CUDA graph saves, for the network alone and from file to drawing."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from netkiln.data.images import read_image
from netkiln.errors import UnsupportedError, UsageError, warn
from netkiln.model.graph import Array
from netkiln.profiling.timing import Stopwatch, turns
from netkiln.progress import Progress
from netkiln.tasks import decoded_task_of, limits_for
from netkiln.tasks.draw import draw, palette

if TYPE_CHECKING:
    from netkiln.engines.cuda import CudaEngine

# Calls that are not timed: the warm-up, the capture and a first replay.
_SETTLING = 4
_FEWEST_RUNS = 3


@dataclass(frozen=True)
class CudaTimes:
    """One way of running: eagerly, or by replay. Times are medians."""

    # From inputs on the device to outputs on the device, and the part of that in which the CPU is queueing kernels.
    network_ms: float
    launch_ms: float
    # read; launch (staging the photo and queueing); gpu (waiting for the rest); finish (NMS or the mask); draw.
    stages: dict[str, float]
    # The sum of the stages; None without image files.
    end_to_end_ms: float | None
    peak_bytes: int


@dataclass(frozen=True)
class CudaLayer:
    name: str
    # Eager, with a wait after each layer, so their sum exceeds the network's time.
    ms: float


@dataclass(frozen=True)
class CudaProfile:
    model: str
    device: str
    precision: str
    seeded_weights: bool
    # The network's time: by replay, where there is one.
    total_ms: float
    eager: CudaTimes
    # None where graphs are off or could not be captured, for the reason given.
    replay: CudaTimes | None
    no_replay: str | None
    images: int
    layers: tuple[CudaLayer, ...]


def time_engine(
    engine: "CudaEngine", inputs: Sequence[Array], paths: Sequence[Path], seconds: float, progress: Progress
) -> CudaTimes:
    engine.gpu.forget_peak()
    network = _time_network(engine.resident(inputs), seconds)
    stages = _time_stages(engine, paths, progress) if paths else {}
    end_to_end = sum(stages.values()) or None
    return CudaTimes(network["network"], network["launch"], stages, end_to_end, engine.gpu.peak_bytes())


def time_layers(engine: "CudaEngine", inputs: Sequence[Array]) -> tuple[CudaLayer, ...]:
    times: dict[str, list[float]] = {}
    for _ in range(1 + _FEWEST_RUNS):
        start = time.perf_counter()
        for name, _nothing in engine.layers(inputs, None):
            end = time.perf_counter()
            times.setdefault(name, []).append(end - start)
            start = end
    return tuple(CudaLayer(name, statistics.median(runs[1:]) * 1e3) for name, runs in times.items())


def _time_network(launch: Callable[[], Callable[[], object]], seconds: float) -> dict[str, float]:
    for _ in range(_SETTLING):
        launch()()
    clock = Stopwatch()
    for _ in turns(seconds):
        with clock("network"):
            with clock("launch"):
                wait = launch()
            wait()
    return clock.medians_ms()


def _time_stages(engine: "CudaEngine", paths: Sequence[Path], progress: Progress) -> dict[str, float]:
    model = engine.model
    try:
        labels, limits = decoded_task_of(model).labels, limits_for(model)
    except (UnsupportedError, UsageError) as error:
        warn(f"the stages are not timed: {error}")
        return {}
    colors, timed = palette(len(labels), model.card.colors), Stopwatch()
    for done, path in enumerate(paths):
        progress("timing stages", done, len(paths))
        # Each photo may have a size of its own, and so a graph of its own.
        for clock in [Stopwatch()] * _SETTLING + [timed] * _FEWEST_RUNS:
            with clock("read"):
                rgb = read_image(path)
            with clock("launch"):
                pending = engine.submit(rgb, limits)
            with clock("gpu"):
                arrays = pending.wait()
            with clock("finish"):
                prediction = pending.finish(arrays)
            with clock("draw"):
                draw(rgb, prediction, labels, colors)
    return timed.medians_ms()
