"""A CudaProfile in the terminal and as a page."""

from rich.filesize import decimal

from netkiln.keywords import Keyword
from netkiln.profiling.cuda import CudaProfile, CudaTimes
from netkiln.report.charts import bar_chart
from netkiln.report.page import Page, Section, Table
from netkiln.report.terminal import print_table, say

_STAGES = {
    "read": "read and decode the file (CPU)",
    "launch": "stage the photo, queue the kernels (CPU)",
    "gpu": "wait for the GPU",
    "finish": "NMS or mask (CPU)",
    "draw": "draw (CPU)",
}
# With launches under this share of an eager run, the GPU has work queued nearly all the time.
_KEEPS_AHEAD = 0.8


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
