"""The page of `build`."""

from rich.filesize import decimal

from netkiln.api.build import BuildReport
from netkiln.building.views import ENTRIES, verdict
from netkiln.profiling.arena import arena_section, arena_use
from netkiln.report.html.blocks import Bar, Bars, Facts, Page, Section, Table, Tone
from netkiln.report.text import shell_line

_TONES: dict[bool | None, Tone] = {True: "good", False: "bad", None: "warn"}


def build_page(report: BuildReport) -> Page:
    figures = {"Arena": decimal(report.arena_bytes), "Weights": decimal(report.weight_bytes)}
    times = []
    if report.time_ms and report.onnxruntime_ms:
        ratio = report.onnxruntime_ms / report.time_ms
        figures = {"Time": f"{report.time_ms:.2f} ms", "ONNX Runtime takes": f"{ratio:.2f}x as long", **figures}
        times = [
            Bar("this C", report.time_ms, f"{report.time_ms:.2f} ms"),
            Bar(
                "ONNX Runtime in FP32" if report.quantized else "ONNX Runtime",
                report.onnxruntime_ms,
                f"{report.onnxruntime_ms:.2f} ms",
                "plain",
            ),
        ]
    details = ["The weights are seeded: the speed is real, and the answers are not."] if report.seeded_weights else []
    details += ["netkiln check names the first layer that goes wrong."] if report.passed is False else []
    if report.agreement:
        details.append(f"Answers against FP32's, {report.agreement}")
    facts = {
        "folder": str(report.folder),
        "C prefix": report.name,
        "target": f"{report.target}, {report.threads} thread{'s' if report.threads > 1 else ''}",
        "entries": "; ".join(ENTRIES[entry] for entry in report.entries),
    }
    arena = arena_use(report.plan, report.threads)
    steps = [
        (str(index), " + ".join(step.layers), f"{step.call.kernel} {step.call.variant}", decimal(arena.used[index]))
        for index, step in enumerate(report.plan.steps)
    ]
    return Page(
        verb="build",
        subject=report.model,
        verdict=verdict(report),
        tone=_TONES[report.passed],
        details=details,
        command=shell_line("make", "-C", report.folder, "test"),
        figures={"Precision": report.precision.upper(), **figures},
        sections=[
            Section("Time for one run", [Bars(times)] if times else [], "netkiln profile times each layer."),
            Section("What was written", [Facts(facts)]),
            Section("Memory", [_memory_bars(report)]),
            arena_section(arena),
            Section("Steps", [Table([">#", "Layers", "Kernel", ">Arena in use"], steps)]),
        ],
    )


def _memory_bars(report: BuildReport) -> Bars:
    ram = {"arena": report.arena_bytes, "input": report.input_bytes, "output": report.output_bytes}
    ram["stack, at most"] = report.stack_bytes
    flash = {"weights": report.weight_bytes, "code": report.code_bytes}
    bars = [Bar(f"RAM: {name}", size, f"{size:,} bytes") for name, size in ram.items()]
    bars += [Bar(f"flash: {name}", size, f"{size:,} bytes", "second") for name, size in flash.items() if size]
    return Bars(bars)
