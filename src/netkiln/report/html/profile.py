"""The page of `profile`."""

from rich.filesize import decimal

from netkiln.profiling.layers import Profile
from netkiln.report.html.arena import arena_section
from netkiln.report.html.blocks import Bar, Bars, Chart, Facts, Notes, Page, Section, Table, Tone
from netkiln.report.html.charts import Columns, bar_chart, linear_scale
from netkiln.report.profile import HEADINGS, cautions, group_name, layer_cells, summary, verdict

_SLOWEST = 8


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
