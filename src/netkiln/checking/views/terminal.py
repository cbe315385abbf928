"""The result of `check` in the terminal."""

import math
import shutil
import sys
from collections.abc import Iterator, Sequence
from itertools import compress

from netkiln.checking.results import CheckReport, LayerCheck
from netkiln.report.terminal import VERDICT_STYLES, print_table, say
from netkiln.text import counted

# A longer table scrolls the verdict out of sight.
_ROWS_IN_SIGHT = 25
_NOISIEST_SHOWN = 3
_WIDE, _ONLY_IF_WIDE = 135, (">lowest", ">highest", ">error", ">cosine", ">own error")


def verdict(report: CheckReport) -> str:
    if not report.layers:
        return f"NOT RUN: {report.notes[0]}."
    if failure := report.first_failure:
        return f"FAILED: {failure.cause} in layer {failure.name}: {failure.detail}."
    inputs = counted(report.samples, "image" if report.real_images else "seeded input")
    if report.passed is None:
        needed = f"it takes about {report.images_needed} different real images to tell whether the answers hold"
        return f"CANNOT TELL: no layer is at fault on {inputs}, but {needed}."
    if report.tolerance is not None:
        return f"PASSED: no fault in {counted(len(report.layers), 'layer')}, on {inputs}."
    held = ["every bit equals the integer reference's"] * bool(report.bit_exact)
    held += ["the answers agree with the reference's"] * (report.agreement is not None)
    return f"PASSED: {' and '.join(held or ['every value is finite'])}, on {inputs}."


def print_check(report: CheckReport, *, ncsdk: bool = False) -> None:
    """NCSDK's figures are shown for the first failure and the last layer; with `ncsdk`, for every layer."""
    if not report.layers:
        say(" ".join((verdict(report), *report.notes[1:])), "bold yellow")
        return
    _print_verdict(report)
    say()
    for label, text in _facts(report):
        say(f"  {label:<10} {text}")
    say()
    _print_layers(report)
    say("A layer's own figures leave out the error that earlier layers pass on to it.")
    say()
    first = next((layer for layer in report.layers if layer.status == "failed"), None)
    _print_ncsdk([layer for layer in report.layers if ncsdk or layer is first or layer is report.layers[-1]])
    # NCSDK's limits are not ours, so its "fail" must not be the last word on a model that passed.
    if len(report.layers) > _ROWS_IN_SIGHT or (report.passed and not report.layers[-1].accumulated.ncsdk_passed):
        say()
        _print_verdict(report)


def _print_verdict(report: CheckReport) -> None:
    say(verdict(report), VERDICT_STYLES[report.passed])
    if failure := report.first_failure:
        say(f"  Worst image: {failure.worst_path or failure.worst_image}")
        say(f"  {failure.advice}")
        if failure.command:
            say(f"    {failure.command}", "bold")
    for note in report.notes:
        say(f"  {note}", "yellow")


def _facts(report: CheckReport) -> Iterator[tuple[str, str]]:
    if report.agreement:
        yield "answers", str(report.agreement)
    yield "subject", report.subject + ("" if report.engine == "dump" else f", on the {report.engine} engine")
    yield "reference", report.reference
    if report.tolerance is not None:
        yield "limit", f"a layer's own error may be {report.tolerance:g} of its largest value"
    elif report.agreement:
        finite = (layer for layer in report.layers if math.isfinite(layer.own.snr_db))
        noisiest = sorted(finite, key=lambda layer: layer.own.snr_db)
        yield "noisiest", ", ".join(f"{layer.name} ({layer.own.snr_db:.1f} dB)" for layer in noisiest[:_NOISIEST_SHOWN])
    if report.bit_exact is not None:
        yield "bits", f"{'equal' if report.bit_exact else 'differ from'} those of the integer reference"
    if report.unfused_difference is not None:
        gap = report.unfused_difference
        outputs = f"differ by {gap:.1e}" if math.isfinite(gap) else "cannot be compared"
        yield "fused (*)", f"read from an unfused build of the same kernels, whose outputs {outputs}"
    if ties := sum(layer.near_ties for layer in report.layers):
        yield (
            "near-ties",
            f"{counted(ties, 'index', 'indices')} chose another of nearly equal values, which is no fault",
        )
    if runs := report.repeatability:
        varied = f"vary by up to {runs.largest_difference:.1e} of the largest output, first on {runs.image}"
        yield "repeats", f"{runs.runs} runs of each sample {'give the same bits' if runs.identical else varied}"


def _print_layers(report: CheckReport) -> None:
    clips = any(layer.clipping for layer in report.layers)
    headings = ("layer", ">ref. peak", ">lowest", ">highest", ">clipped" if clips else ">NaN/inf")
    rows = (
        (
            layer.name + "*" * layer.fused,
            f"{max(map(abs, layer.reference_range)):.5g}",
            *(f"{end:.5g}" for end in layer.range),
            (f"{layer.clipping.clipped:.2%}" if layer.clipping else "") if clips else f"{layer.non_finite:,}",
            f"{layer.accumulated.relative_error:.1e}",
            f"{layer.accumulated.snr_db:.1f}",
            f"{layer.accumulated.cosine:.5f}",
            f"{layer.own.relative_error:.1e}",
            f"{layer.own.snr_db:.1f}",
            _status(layer),
        )
        for layer in report.layers
    )
    is_narrow = sys.stdout.isatty() and shutil.get_terminal_size().columns < _WIDE
    columns = (*headings, ">error", ">dB", ">cosine", ">own error", ">own dB", "status")
    shown = [not (is_narrow and heading in _ONLY_IF_WIDE) for heading in columns]
    print_table(list(compress(columns, shown)), (list(compress(row, shown)) for row in rows))


def _status(layer: LayerCheck) -> str:
    if layer.status == "failed":
        return str(layer.cause).upper()
    return f"harmless {layer.cause}" if layer.status == "harmless" else layer.status


def _print_ncsdk(layers: Sequence[LayerCheck]) -> None:
    headings = ("NCSDK's figures", ">max (2%)", ">mean (1%)", ">wrong (0%)", ">L2 (1%)", ">sum", "by its limits")
    rows = []
    for layer in layers:
        errors = layer.accumulated
        shares = errors.max_error, errors.mean_error, errors.wrong_values, errors.l2_error
        figures = *(f"{share:.3g}%" for share in shares), f"{errors.sum_difference:.4g}"
        rows.append((layer.name, *figures, "pass" if errors.ncsdk_passed else "fail"))
    print_table(headings, rows)
