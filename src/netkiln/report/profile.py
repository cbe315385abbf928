"""A Profile in the terminal, and the words that its page shares. The totals come last, where they stay in view."""

from rich.filesize import decimal

from netkiln.profiling.layers import LayerProfile, Profile
from netkiln.report.terminal import print_table, say

HEADINGS = (">#", "Layers", "Kernel", ">MFLOPs", ">Bytes", ">ms", ">Time", ">GFLOP/s", ">Of peak", ">GB/s", ">Arena")
# The share by which the layers' sum may miss the whole run's time before the report warns.
_AGREEMENT = 0.1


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
    threads = f"{result.threads} thread{'s' if result.threads > 1 else ''}"
    return f"{result.model}: {result.total_ms:.3f} ms on {result.target}, {threads}"


def summary(result: Profile) -> dict[str, str]:
    slowest, peaks = max(result.layers, key=lambda layer: layer.ms), result.peaks
    rate = result.mflops / result.total_ms
    fullest = result.arena.names[result.arena.fullest]
    return {
        "slowest": f"{group_name(slowest)}, {slowest.ms / result.layers_ms:.0%} of the network's time",
        "stages": _bottleneck(result),
        "layers": f"sum to {result.layers_ms:.3f} ms, {result.layers_ms / result.total_ms:.1%} of the unprofiled time "
        f"(the fastest quarter of {result.runs:,} runs)",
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
            f"* Winograd puts {len(savings)} layer(s) above the peak: MFLOPs count a direct convolution, and "
            f"Winograd multiplies up to {max(savings):.1f} times less."
        )
    if any(layer.integer for layer in above):
        lines.append("* Integer layers can pass the peak, which is that of FP32.")
    if any(
        not layer.integer and (layer.gflops_per_second or 0) / layer.winograd_saving > result.peaks.gflops_per_second
        for layer in above
    ):
        lines.append("* Some layers beat the measured peak: the machine was slower while the peak was measured.")
    if result.disturbed:
        lines.append("Other programs held up even the fastest runs, so these times are too long.")
    elif abs(result.layers_ms / result.total_ms - 1) > _AGREEMENT:
        lines.append(
            f"The layers' sum is over {_AGREEMENT:.0%} from the unprofiled time. Either the machine's speed varies, or "
            "the steps are too short to be timed one by one."
        )
    if result.seeded_weights:
        decoding = ", but decode and draw depend on the answers" if "decode" in result.stages else ""
        lines.append(f"The weights are seeded. The network's time is real{decoding}.")
    return lines


def _is_above_peak(layer: LayerProfile, result: Profile) -> bool:
    return (layer.gflops_per_second or 0) > result.peaks.gflops_per_second


def _bottleneck(result: Profile) -> str:
    if not result.stages:
        return "add --images to time reading, preprocessing, decoding and drawing too"
    whole, slowest = sum(result.stages.values()), max(result.stages, key=result.stages.__getitem__)
    share = f"{result.stages[slowest] / whole:.0%} of {whole:.2f} ms an image (medians of {result.images})"
    if slowest == "network":
        return f"the network is the bottleneck, with {share}"
    return f"the network is not the bottleneck: {slowest} takes {share}"
