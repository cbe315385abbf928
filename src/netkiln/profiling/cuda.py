"""What replaying a CUDA graph saves, for the network alone and from file to drawing, and how that is shown."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from rich.filesize import decimal

from netkiln.data.images import read_image
from netkiln.errors import UnsupportedError, UsageError, warn
from netkiln.keywords import Keyword
from netkiln.model.graph import Array
from netkiln.profiling.timing import Stopwatch, turns
from netkiln.progress import Progress
from netkiln.report.charts import bar_chart
from netkiln.report.page import Page, Section, Table
from netkiln.report.terminal import print_table, say
from netkiln.tasks import decoded_task_of, limits_for
from netkiln.tasks.draw import draw, palette

if TYPE_CHECKING:
    from netkiln.engines.cuda import CudaEngine

# Calls that are not timed: the warm-up, the capture and a first replay.
_SETTLING = 4
_FEWEST_RUNS = 3
_STAGES = {
    "read": "read and decode the file (CPU)",
    "launch": "stage the photo, queue the kernels (CPU)",
    "gpu": "wait for the GPU",
    "finish": "NMS or mask (CPU)",
    "draw": "draw (CPU)",
}
# With launches under this share of an eager run, the GPU has work queued nearly all the time.
_KEEPS_AHEAD = 0.8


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


def print_cuda_profile(result: CudaProfile) -> None:
    print_table(*table(result))
    say()
    say(verdict(result), "bold")
    for line in explanation(result):
        say(f"  {line}")


def table(result: CudaProfile) -> tuple[list[str], list[list[str]]]:
    ways = [result.eager, *([result.replay] if result.replay else [])]

    def row(name: str, times: list[float]) -> list[str]:
        return [name, *(f"{ms:.3f}" for ms in times), *([f"{1 - times[1] / times[0]:.0%}"] if result.replay else [])]

    rows = [
        row("Network alone", [way.network_ms for way in ways]),
        row("  of which queueing kernels (CPU)", [way.launch_ms for way in ways]),
    ]
    if result.eager.stages:
        rows.append(row("End to end", [sum(way.stages.values()) for way in ways]))
        rows += [row(f"  {words}", [way.stages[name] for way in ways]) for name, words in _STAGES.items()]
    rows.append(["Peak GPU memory", *(decimal(way.peak_bytes) for way in ways), *([""] if result.replay else [])])
    return ["Stage", ">Eager ms", *([">Replay ms", ">Saved"] if result.replay else [])], rows


def verdict(result: CudaProfile) -> str:
    return f"{result.model}: {result.total_ms:.3f} ms on {result.device}, {result.precision.upper()}"


def explanation(result: CudaProfile) -> list[str]:
    lines = _gains(result.eager, result.replay) if result.replay else [f"There is no replay: {result.no_replay}."]
    if not result.images:
        lines.append(f"Add {Keyword('samples')} to see how much of that is left from file to drawing.")
    if result.seeded_weights:
        lines.append("The weights are seeded. The network's time is real, but NMS and drawing depend on the answers.")
    return lines


def _gains(eager: CudaTimes, replay: CudaTimes) -> list[str]:
    launching = eager.launch_ms / eager.network_ms
    lines = [f"Replay saves {1 - replay.network_ms / eager.network_ms:.0%} of the network's time."]
    if launching < _KEEPS_AHEAD:
        lines.append(
            f"A graph only spares the CPU its launches. Eagerly they end {launching:.0%} into the run, so the GPU "
            "seldom waits for them: its own arithmetic sets the time."
        )
    else:
        lines.append(f"Eagerly the CPU is launching for {launching:.0%} of the run, and the GPU waits for it.")
    if eager.end_to_end_ms and replay.end_to_end_ms:
        others = {name: eager.stages[name] for name in ("read", "finish", "draw")}
        lines.append(
            f"End to end it saves {1 - replay.end_to_end_ms / eager.end_to_end_ms:.0%}, because "
            f"{sum(others.values()) / eager.end_to_end_ms:.0%} of an image's time goes to stages that no graph "
            f"reaches, most to {max(others, key=others.__getitem__)}."
        )
    return lines


def cuda_profile_page(result: CudaProfile) -> Page:
    names, times = [layer.name for layer in result.layers], [layer.ms for layer in result.layers]
    by_layer = bar_chart(names, times, "{:.3g} ms".format, "Time by layer")
    return Page(
        verb="profile",
        subject=result.model,
        verdict=verdict(result),
        tone="main",
        details=explanation(result),
        sections=[
            Section("Time by stage", [Table(*table(result))]),
            Section("Time by layer", [by_layer], "Eager, with a wait after each layer, which adds to its time."),
        ],
    )
