"""The result of `quantize` in the terminal."""

import math
from pathlib import Path
from typing import Any

from netkiln.compress.fp16 import Repair
from netkiln.compress.int8 import Summary
from netkiln.keywords import Keyword
from netkiln.quantizing.half_sums import summing_in_fp32
from netkiln.quantizing.results import Accuracy, QuantizeReport
from netkiln.report.terminal import VERDICT_STYLES, plain, print_table, say
from netkiln.report.text import shell_line
from netkiln.text import counted, some


def quantized_as_json(report: QuantizeReport, output: Path) -> dict[str, Any]:
    return {**plain(report), "model": report.model.name, "output": output, "bytes": output.stat().st_size}


def verdict(report: QuantizeReport) -> str:
    word = {True: "PASSED", False: "FAILED", None: "CANNOT TELL"}[report.passed]
    return f"{word}: {report.finding}."


def print_quantized(report: QuantizeReport, output: Path) -> None:
    say(verdict(report), VERDICT_STYLES[report.passed])
    if report.passed is False:
        say(f"  To see the loss by layer, check {shell_line(output)} with {Keyword('reference', 'MODEL')}.")
        if report.int8:
            ways = f"{Keyword('max_drop')} with {Keyword('data')}, or {Keyword('keep_float')}"
            say(f"  To leave the most sensitive layers in float, use {ways}.")
    say()
    calibrated = f", calibrated on {counted(report.calibration_samples, 'image')}" * bool(report.calibration_samples)
    say(f"  model     {report.model.name}{calibrated}")
    if report.accuracy:
        say(f"  accuracy  {_accuracy_line(report.accuracy, report.precision)}")
    if report.int8:
        _print_summary(report.int8)
    if report.fp16:
        _print_repair(report.fp16)
    say(f"  file      {output}, {output.stat().st_size:,} bytes")


def _accuracy_line(accuracy: Accuracy, precision: str) -> str:
    limit = "" if accuracy.max_drop is None else f" (allowed to worsen by {accuracy.max_drop:g})"
    scores = f"{accuracy.fp32:.4f} in FP32, {accuracy.quantized:.4f} in {precision.upper()}"
    return f"{accuracy.metric} {scores}{limit}, on {counted(accuracy.samples, 'image')}"


def _print_summary(summary: Summary) -> None:
    methods = ", ".join(f"{method} for {counted(count, 'tensor')}" for method, count in summary.methods.items())
    say(f"  weights   {summary.weight_bits} bits, {summary.rescale} rescaling")
    say(f"  ranges    {methods}; {summary.equalised} with a range for each channel")
    say(f"  in float  {counted(len(summary.float_layers), 'layer')}")
    kinds: dict[str, list[str]] = {}
    for layer in summary.float_layers:
        kinds.setdefault(f"{layer.operator}{', kept' * layer.kept}", []).append(layer.name)
    for kind, names in kinds.items():
        say(f"    {kind}: {some(names)}")


def _print_repair(repair: Repair) -> None:
    seen = f"on {counted(repair.samples, 'image')}"
    if repair.overflowing:
        layers = counted(len(repair.overflowing), "layer")
        say(f"  overflow  before the repair, {layers} exceeded 65,504 {seen}, first {repair.overflowing[0]}")
    else:
        say(f"  overflow  none {seen}")
    say(f"  scaled    {counted(len(repair.scaled), 'tensor')}, by powers of two")
    if repair.headroom is not None:
        say(f"  headroom  values can grow {repair.headroom:,.0f} times as large before one overflows")
    say(f"  in FP32   {counted(len(repair.kept_in_fp32), 'layer')}")
    for kept in repair.kept_in_fp32:
        say(f"    {kept.name}: {kept.reason}")
    wide = summing_in_fp32(repair.model)
    say(f"  sums      in FP16 where the CPU has such arithmetic{f', but in FP32 for {some(wide)}' * bool(wide)}")
    if repair.scaled:
        say()
        rows = (
            (layer.name, f"{layer.peak:,.6g}", f"2^{math.log2(layer.scale):.0f}", f"{layer.peak * layer.scale:,.4g}")
            for layer in repair.scaled
        )
        print_table(("layer", ">true peak", ">scale", ">stored peak"), rows)
