"""The result of `quantize` in the terminal."""

from pathlib import Path
from typing import Any

from netkiln.api.quantize import Accuracy, QuantizeReport
from netkiln.compress.int8 import Summary
from netkiln.report.check import VERDICT_STYLES
from netkiln.report.fp16 import print_repair
from netkiln.report.terminal import plain, say
from netkiln.report.text import shell_line


def quantized_as_json(report: QuantizeReport, output: Path) -> dict[str, Any]:
    return {**plain(report), "model": report.model.name, "output": output, "bytes": output.stat().st_size}


def verdict(report: QuantizeReport) -> str:
    word = {True: "PASSED", False: "FAILED", None: "CANNOT TELL"}[report.passed]
    return f"{word}: {report.finding}."


def print_quantized(report: QuantizeReport, output: Path) -> None:
    say(verdict(report), VERDICT_STYLES[report.passed])
    if report.passed is False:
        say(f"  `netkiln check {shell_line(output)} --against MODEL --images ...` shows the loss by layer.")
        if report.int8:
            say("  --max-drop with --data, or --keep-float, leaves the most sensitive layers in float.")
    say()
    say(f"  model     {report.model.name}, calibrated on {report.calibration_samples:,} image(s)")
    if report.accuracy:
        say(f"  accuracy  {_accuracy_line(report.accuracy, report.precision)}")
    if report.int8:
        _print_summary(report.int8)
    if report.fp16:
        print_repair(report.fp16)
    say(f"  file      {output}, {output.stat().st_size:,} bytes")


def _accuracy_line(accuracy: Accuracy, precision: str) -> str:
    limit = "" if accuracy.max_drop is None else f" (may fall by {accuracy.max_drop:g})"
    scores = f"{accuracy.fp32:.4f} in FP32, {accuracy.quantized:.4f} in {precision.upper()}"
    return f"{accuracy.metric} {scores}{limit}, on {accuracy.samples:,} image(s)"


def _print_summary(summary: Summary) -> None:
    methods = ", ".join(f"{method} {count}" for method, count in summary.methods.items())
    say(f"  weights   {summary.weight_bits} bits, {summary.rescale} rescaling")
    say(f"  tensors   clipped by {methods}; {summary.equalised} with a range for each channel")
    say(f"  in float  {len(summary.float_layers) or 'no'} layer(s)")
    for layer in summary.float_layers:
        say(f"    {layer.name} ({layer.operator}){': kept' * layer.kept}")
