"""A Profile in the terminal, where the totals come last to stay in view, as a page, and as a Chrome trace."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from netkiln import __version__
from netkiln.files import StrPath
from netkiln.jobs import Job, blank_stamp, write_outputs
from netkiln.keywords import Keyword
from netkiln.profiling.arena import arena_section
from netkiln.profiling.layers import LayerProfile, Profile
from netkiln.report.charts import Columns, bar_chart, linear_scale
from netkiln.report.page import Bar, Bars, Chart, Facts, Notes, Page, Section, Table, Tone
from netkiln.report.terminal import plain, print_table, say
from netkiln.text import counted

HEADINGS = (">#", "Layers", "Kernel", ">MFLOPs", ">Bytes", ">ms", ">Time", ">GFLOP/s", ">Of peak", ">GB/s", ">Arena")
# The share by which the layers' sum may miss the whole run's time before the report warns.
_AGREEMENT = 0.1
_SLOWEST = 8
_TRACKS = ("stages", "layers", "steps")


def print_profile(result: Profile) -> None:
    # The numbers and the arena are left to the page, so that the rest fits a terminal.
    rows = [[group_name(layer), *layer_cells(result, number)[2:-1]] for number, layer in enumerate(result.layers)]
    print_table(HEADINGS[1:-1], rows, one_line=True)
    say()
    if result.stages:
        whole = sum(result.stages.values())
        stages = ((name, f"{ms:.2f}", f"{ms / whole:.0%}") for name, ms in result.stages.items())
        print_table(("Stage", ">ms", ">Time"), stages)
        say()
    say(verdict(result), "bold")
    for heading, line in summary(result).items():
        say(f"  {heading:<9}{line}")
    for line in cautions(result):
        say(line, "yellow")


def group_name(layer: LayerProfile) -> str:
    return layer.name + (f" + {len(layer.layers) - 1} fused" if len(layer.layers) > 1 else "")


def layer_cells(result: Profile, number: int) -> list[str]:
    layer = result.layers[number]
    rate = layer.gflops_per_second or 0
    of_peak = rate / result.peaks.gflops_per_second
    return [
        str(number),
        " + ".join(layer.layers) or layer.name,
        layer.kernel,
        f"{layer.mflops:,.1f}" if layer.mflops else "",
        decimal(layer.bytes),
        f"{layer.ms:.3f}",
        f"{layer.ms / result.layers_ms:.1%}",
        f"{rate:.1f}" if rate else "",
        f"{'*' if _is_above_peak(layer, result) else ''}{of_peak:.0%}" if rate else "",
        f"{layer.gb_per_second:.1f}" if layer.gb_per_second else "",
        decimal(max(step.arena_bytes for step in layer.steps)),
    ]


def verdict(result: Profile) -> str:
    threads = counted(result.threads, "thread")
    return f"{result.model}: {result.total_ms:.3f} ms on {result.target}, {threads}"


def summary(result: Profile) -> dict[str, str]:
    slowest, peaks = max(result.layers, key=lambda layer: layer.ms), result.peaks
    rate = result.mflops / result.total_ms
    fullest = result.arena.names[result.arena.fullest]
    return {
        "slowest": f"{group_name(slowest)}, {slowest.ms / result.layers_ms:.0%} of the network's time",
        "stages": _bottleneck(result),
        "layers": f"sum to {result.layers_ms:.3f} ms, {result.layers_ms / result.total_ms:.1%} of a run without timers "
        f"(the fastest quarter of {counted(result.runs, 'run')})",
        "work": f"{result.mflops:,.1f} MFLOPs at {rate:.1f} GFLOP/s, {rate / peaks.gflops_per_second:.0%} of the peak",
        "peaks": f"{peaks.gflops_per_second:.1f} GFLOP/s in FP32; {peaks.cache_gb_per_second:.1f} GB/s from cache, "
        f"{peaks.memory_gb_per_second:.1f} GB/s from memory",
        "memory": f"arena {result.arena_bytes:,} bytes, fullest at {fullest}; weights {result.weight_bytes:,} bytes",
    }


def cautions(result: Profile) -> list[str]:
    lines = []
    above = [layer for layer in result.layers if _is_above_peak(layer, result)]
    if savings := [layer.winograd_saving for layer in above if layer.winograd_saving > 1]:
        lines.append(
            f"* Winograd puts {counted(len(savings), 'layer')} above the peak: MFLOPs count a direct convolution, "
            f"which has up to {max(savings):.1f} times as many multiplications."
        )
    if any(layer.integer for layer in above):
        lines.append("* Integer layers can exceed the peak, which is that of FP32.")
    if any(
        not layer.integer and (layer.gflops_per_second or 0) / layer.winograd_saving > result.peaks.gflops_per_second
        for layer in above
    ):
        lines.append(
            "* Some layers beat the measured peak: the compiler left them less work than their MFLOPs count, or the "
            "machine was slower while the peak was measured."
        )
    if result.disturbed:
        lines.append("Other programs held up even the fastest runs, so these times are too long.")
    elif abs(result.layers_ms / result.total_ms - 1) > _AGREEMENT:
        lines.append(
            f"The layers' sum is over {_AGREEMENT:.0%} off the time without timers. Either the machine's speed varies, "
            "or the steps are too short to be timed one by one."
        )
    if result.seeded_weights:
        decoding = ", but decode and draw depend on the answers" if "decode" in result.stages else ""
        lines.append(f"The weights are seeded. The network's time is real{decoding}.")
    return lines


def _is_above_peak(layer: LayerProfile, result: Profile) -> bool:
    return (layer.gflops_per_second or 0) > result.peaks.gflops_per_second


def _bottleneck(result: Profile) -> str:
    if not result.stages:
        return f"add {Keyword('samples')} to time reading, preprocessing, decoding and drawing too"
    whole, slowest = sum(result.stages.values()), max(result.stages, key=result.stages.__getitem__)
    images = counted(result.images, "image")
    share = f"{result.stages[slowest] / whole:.0%} of {whole:.2f} ms per image (medians over {images})"
    if slowest == "network":
        return f"the network is the bottleneck, with {share}"
    return f"the network is not the bottleneck: {slowest} takes {share}"


def profile_page(result: Profile) -> Page:
    layers, facts = result.layers, summary(result)
    stages = [
        Bar(name, ms, f"{ms:.2f} ms", "main" if name == "network" else "plain") for name, ms in result.stages.items()
    ]
    slowest = [
        Bar(group_name(layer), layer.ms, f"{layer.ms:.3f} ms, {layer.ms / result.layers_ms:.0%}")
        for layer in sorted(layers, key=lambda layer: -layer.ms)[:_SLOWEST]
    ]
    names, times = [layer.name for layer in layers], [layer.ms for layer in layers]
    return Page(
        verb="profile",
        subject=result.model,
        verdict=verdict(result),
        tone="main",
        details=[f"Slowest layer: {facts.pop('slowest')}.", f"Stages: {facts.pop('stages')}."],
        figures={
            "Runs a second": f"{1e3 / result.total_ms:,.1f}",
            "MFLOPs": f"{result.mflops:,.1f}",
            "GFLOP/s": f"{result.mflops / result.total_ms:.1f}",
            "Arena": decimal(result.arena_bytes),
            "Weights": decimal(result.weight_bytes),
        },
        sections=[
            Section("Time by stage", [Bars(stages)] if stages else []),
            Section("Time by layer", [bar_chart(names, times, "{:.3g} ms".format, "Time by layer"), Bars(slowest)]),
            Section("Speed by layer", [_speed_chart(result)], "GFLOP/s, against this machine's measured peak."),
            Section("Traffic by layer", [_traffic_chart(result)], "GB/s, counting each operand once."),
            arena_section(result.arena),
            Section("Measurement", [Facts(facts), Notes([(line, "warn") for line in cautions(result)])]),
            Section("Layers", [Table(HEADINGS, [layer_cells(result, number) for number in range(len(layers))])]),
        ],
    )


def _speed_chart(result: Profile) -> Chart:
    layers, peak = result.layers, result.peaks.gflops_per_second
    rates = [layer.gflops_per_second or 0 for layer in layers]
    scale = linear_scale(max(1.05 * peak, *rates))
    columns = Columns([layer.name for layer in layers], scale)
    shapes = [
        columns.bar(column, rates[column], "second" if layer.winograd_saving > 1 else "main")
        for column, layer in enumerate(layers)
    ]
    shapes += columns.limit(peak, f"FP32 peak, {peak:.1f}", "plain")
    tooltips = (row.kernel + f", {rate:.1f} GFLOP/s" * bool(rate) for row, rate in zip(layers, rates, strict=True))
    legend: dict[str, Tone] = {"Winograd, which multiplies less than is counted": "second", "other kernels": "main"}
    has_winograd = any(layer.winograd_saving > 1 for layer in layers)
    return columns.chart("GFLOP/s by layer", shapes, tooltips, legend if has_winograd else {})


def _traffic_chart(result: Profile) -> Chart:
    rates, peaks = [layer.gb_per_second or 0 for layer in result.layers], result.peaks
    columns = Columns([layer.name for layer in result.layers], linear_scale(max(peaks.cache_gb_per_second, *rates)))
    shapes = [columns.bar(column, rate, "main") for column, rate in enumerate(rates)]
    for source, peak in (("cache", peaks.cache_gb_per_second), ("memory", peaks.memory_gb_per_second)):
        shapes += columns.limit(peak, f"peak from {source}, {peak:.1f}", "plain")
    return columns.chart(
        "GB/s by layer", shapes, (f"{rate:.1f} GB/s" if rate else "too short to time" for rate in rates), {}
    )


def write_trace(result: Profile, path: StrPath, job: Job, *, force: bool = False) -> None:
    """The measured times, laid end to end, for Perfetto and chrome://tracing."""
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
