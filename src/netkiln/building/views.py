"""The result of `build`, in the terminal and as a page."""

import math
from collections.abc import Callable

from rich.filesize import decimal

from netkiln.building.faster import faster_precisions
from netkiln.building.results import BuildReport, VariantReport
from netkiln.checking.verify import IN_STEPS
from netkiln.compiler.targets import TARGETS
from netkiln.keywords import Keyword
from netkiln.passes.size import size_text
from netkiln.profiling.arena import arena_section, arena_use
from netkiln.report.page import Bar, Bars, Facts, Page, Section, Table, Tone
from netkiln.report.terminal import VERDICT_STYLES, say
from netkiln.report.text import shell_line
from netkiln.tasks.agreement import all_hold
from netkiln.text import counted

_ENTRIES = {
    "tensors": "tensors in and out",
    "integers": "bytes in and out",
    "int8": "int8 in and out",
    "pixels": "pixels in, answers out",
}
_TONES: dict[bool | None, Tone] = {True: "good", False: "bad", None: "warn"}


def verdict(report: BuildReport) -> str:
    word, _, rest = (on_code := _verdict_on_code(report)).partition(": ")
    check = report.package_check
    if check and check.passed is False and word != "FAILED":
        return f"FAILED: {check.finding}."
    if check and check.passed is None and word == "PASSED":
        return f"NOT RUN: {check.finding}. Before packaging, {rest}"
    return on_code


def _verdict_on_code(report: BuildReport) -> str:
    """Of several sizes, the one that fared worst speaks."""
    if not report.sizes:
        return _verdict(report)
    passed = all_hold(*(size.passed for size in report.sizes))
    deciding = [size for size in report.sizes if size.passed is passed]
    worst = max(deciding, key=lambda size: size.verification.error if size.verification else 0)
    word, _, rest = _verdict(worst).partition(": ")
    return f"{word}: at {'every size' if passed else _label(worst)}, {rest}"


def _label(report: BuildReport) -> str:
    return size_text(report.size) if report.size else ""


def _verdict(report: BuildReport) -> str:
    check = report.verification
    reference = "float64" if check and check.reference_error is not None else report.reference
    if check and not check.passed:
        failed = "".join(f"in {own.target}, " for own in report.variants if own.verification is check)
        if not math.isfinite(check.error):
            return f"FAILED: {failed}{check.worst_output} is not finite or cannot be compared, on {check.worst_sample}."
        return (
            f"FAILED: {failed}{check.worst_output} differs from {reference} by {check.error:.1e} of its largest value "
            f"(limit {check.tolerance:.1e}), on {check.worst_sample}."
        )
    if report.quantized and report.quantized.passed is False:
        return f"FAILED: in {report.precision.upper()} the answers are too far from FP32's; {report.quantized.finding}."
    if check is None and report.plan.target.is_wasm:
        return f"NOT RUN: {report.not_run}. With Node 18 or later and a compiler, `build` checks the code."
    if check is None:
        return f"NOT RUN: {report.not_run}. Run the folder's own test on the device, as its README.md says."
    inputs = counted(report.samples, "image" if report.inputs == "images" else "seeded photo-like input")
    scope = "each step's largest value" if report.precision in IN_STEPS else "the largest output"
    closeness = f"to {check.error:.1e} of {scope} (limit {check.tolerance:.0e})" if check.tolerance else "bit for bit"
    if check.reference_error is not None:
        closeness = f"to {check.error:.1e} of {scope} (ONNX Runtime's own rounding reaches {check.reference_error:.1e})"
    equals = f"the C equals {reference} {closeness}, on {inputs}{', under emulation' * report.emulated}"
    if report.variants:
        equals += f", as {', '.join(own.target for own in report.variants if own.verification)}"
    if not_run := [own.target for own in report.variants if not own.verification]:
        equals += f" (not run: {', '.join(not_run)})"
    if report.images_needed:
        needed = f"it takes about {report.images_needed} different images to tell whether FP32's answers hold"
        return f"CANNOT TELL: {equals}, but {needed}."
    return f"PASSED: {equals}."


def print_build(report: BuildReport) -> None:
    say(verdict(report), VERDICT_STYLES[report.passed])
    if _verdict_on_code(report).startswith("FAILED"):
        say("  `netkiln check` names the first layer that goes wrong.")
    say()
    for label, text in _facts(report):
        say(f"  {label:<8} {text}")


def _facts(report: BuildReport) -> list[tuple[str, str]]:
    weights = " (seeded weights)" if report.seeded_weights else ""
    steps, threads = counted(report.steps, "step"), counted(report.threads, "thread")
    how = f"{report.precision.upper()}, {steps}, {report.target}, {threads}"

    def for_each_size(label: str, describe: Callable[[BuildReport], str | None]) -> list[tuple[str, str]]:
        texts = ((f"{_label(size)}: " * bool(report.sizes), describe(size)) for size in report.sizes or (report,))
        return [(label, start + text) for start, text in texts if text]

    facts = [("model", f"{report.model}{weights}, {how}"), *_batch_and_sizes(report)]
    facts += [("variant", _variant(own)) for own in report.variants]
    facts += for_each_size("answers", lambda size: size.quantized.finding if size.quantized else None)
    if report.without_winograd:
        facts += [("kernels", "no Winograd: it is faster, but this network amplifies its rounding errors")]
    if report.quantized and report.quantized.fp16 and (kept := report.quantized.fp16.kept_in_fp32):
        facts += [("in FP32", ", ".join(layer.name for layer in kept))]
    facts += for_each_size("time", _time)
    if report.emulated:
        layers = ": the folder's program `layers` times each step on the device"
        facts += [("time", f"not measured{' under emulation' if report.package_check else layers}")]
    if advice := faster_precisions(report.plan, report.precision):
        facts += [("faster", advice)]
    alone = ", ".join(f"{_label(size)} alone {size.one_size_weight_bytes:,}" for size in report.sizes)
    shared = f" for all sizes ({alone})" if alone else " for all variants" * (len(report.variants) > 1)
    code = f", code {report.code_bytes:,}" if report.code_bytes else ""
    code += f", class names {report.label_bytes:,} if used" if report.label_bytes else ""
    facts += [*for_each_size("RAM", _ram), ("flash", f"weights {report.weight_bytes:,} bytes{shared}{code}")]
    entries = "; ".join(_ENTRIES[entry] for entry in report.entries)
    if "pixels" not in report.entries:
        entries += f" (the pixel entry needs {Keyword('preprocess')} or {Keyword('card')})"
    return [
        *facts,
        ("entries", entries),
        *_package(report),
        ("folder", f"{report.folder}; {'on the device, ' * _needs_device(report)}try: {shell_line(*report.command)}"),
    ]


def _needs_device(report: BuildReport) -> bool:
    """The Makefiles for a microcontroller and for WebAssembly bring their own cross compiler and emulator."""
    is_self_contained = (target := TARGETS.get(report.target)) is not None and (target.is_bare_metal or target.is_wasm)
    return bool(report.emulated or report.not_run) and not is_self_contained


def _package(report: BuildReport) -> list[tuple[str, str]]:
    return [("package", f"{report.package}: {report.package_check.finding}")] if report.package_check else []


def _variant(report: VariantReport) -> str:
    fared = "NOT RUN" if report.passed is None else "passed" if report.passed else "FAILED"
    fared += " under emulation" * report.emulated + ", and chosen here" * report.chosen
    return f"{report.target}: reads {report.weight_bytes:,} bytes of weights; {fared}" + (
        f": {report.not_run}" if report.not_run else ""
    )


def _batch_and_sizes(report: BuildReport) -> list[tuple[str, str]]:
    facts = []
    if report.batch > 1:
        checked = report.verification and report.passed is not False
        alone = "; each gives the same bits as when it runs alone" if checked else ""
        facts += [("batch", f"{report.batch} samples per call{alone}")]
    if report.sizes:
        facts += [("sizes", ", ".join(f"{_label(size)} as {size.prefix}_run" for size in report.sizes))]
    return facts


def _time(report: BuildReport) -> str | None:
    if not report.time_ms:
        return None
    ours = f"{report.time_ms:.2f} ms{' a sample' * (report.batch > 1)}"
    if report.plan.target.is_wasm:
        return f"{ours} under Node"
    if not report.onnxruntime_ms:
        return f"{ours}; ONNX Runtime cannot optimise this model, and was not timed"
    peer = f"ONNX Runtime{' in FP32' if report.quantized else ''} {report.onnxruntime_ms:.2f} ms"
    return f"{ours}; {peer}, {report.onnxruntime_ms / report.time_ms:.2f} times as long"


def _ram(report: BuildReport) -> str:
    tensors = f"input {report.input_bytes:,}, output {report.output_bytes:,}, stack at most {report.stack_bytes:,}"
    if report.pixels_arena_bytes is None:
        return f"arena {report.arena_bytes:,} bytes; {tensors}"
    return f"arena {report.pixels_arena_bytes:,} bytes from pixels, {report.arena_bytes:,} from tensors; {tensors}"


def _sizes_section(report: BuildReport) -> Section:
    rows = [
        (
            _label(size),
            f"{size.prefix}_run",
            f"{size.time_ms:.2f} ms" if size.time_ms else "",
            decimal(size.pixels_arena_bytes or size.arena_bytes),
            decimal(size.one_size_weight_bytes),
            _verdict(size),
        )
        for size in report.sizes
    ]
    table = Table(["Size", "Entry", ">Time", ">Arena", ">Weights alone", "Check"], rows)
    return Section("Sizes", [table], "The rest of this page is about the first.")


def _variants_section(report: BuildReport) -> Section:
    facts = dict(_variant(own).split(": ", 1) for own in report.variants)
    return Section("Variants", [Facts(facts)], f"The time and the steps below are those of {report.plan.target.name}.")


def build_page(report: BuildReport) -> Page:
    figures = {
        "Arena": decimal(report.pixels_arena_bytes or report.arena_bytes),
        "Weights": decimal(report.weight_bytes),
    }
    times = []
    if report.time_ms and report.onnxruntime_ms:
        ratio = report.onnxruntime_ms / report.time_ms
        figures = {"Time": f"{report.time_ms:.2f} ms", "ONNX Runtime takes": f"{ratio:.2f}x as long", **figures}
        peer = "ONNX Runtime in FP32" if report.quantized else "ONNX Runtime"
        times = [Bar("this C", report.time_ms, f"{report.time_ms:.2f} ms")]
        times += [Bar(peer, report.onnxruntime_ms, f"{report.onnxruntime_ms:.2f} ms", "plain")]
    details = ["The weights are seeded: the speed is real, and the answers are not."] if report.seeded_weights else []
    details += ["netkiln check names the first layer that goes wrong."] if report.passed is False else []
    if report.agreement:
        details.append(f"Answers against FP32's, {report.agreement}")
    facts = {
        "folder": str(report.folder),
        "C prefix": report.name,
        "target": f"{report.target}, {counted(report.threads, 'thread')}",
        "entries": "; ".join(_ENTRIES[entry] for entry in report.entries),
        **dict(_batch_and_sizes(report) + _package(report)),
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
        command=shell_line(*report.command),
        figures={"Precision": report.precision.upper(), **figures},
        sections=[
            *([_sizes_section(report)] if report.sizes else []),
            *([_variants_section(report)] if report.variants else []),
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
