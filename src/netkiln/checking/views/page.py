"""The page of `check`."""

import math
from collections.abc import Iterator

import numpy as np

from netkiln.checking.agreement import Agreement
from netkiln.checking.results import CheckReport, Clipping, LayerCheck, Status
from netkiln.checking.views.terminal import verdict
from netkiln.data.images import read_image
from netkiln.inspection.health import FP16_LARGEST, FP16_SMALLEST_NORMAL
from netkiln.model import Model
from netkiln.report.charts import Columns, grid, line, log_scale, rectangle, text
from netkiln.report.page import Chart, Figure, Gallery, Multiples, Notes, Page, Section, Shape, Table, Tone
from netkiln.report.pictures import picture
from netkiln.report.text import shortened
from netkiln.tasks import task_of
from netkiln.tasks.draw import palette
from netkiln.tasks.results import Prediction

_TONES: dict[Status, Tone] = {"failed": "bad", "inherited": "warn", "harmless": "plain"}
_MOST_HISTOGRAMS = 18
_DIFFERENCE_COLORS = (0, 0, 0), (255, 255, 0)
_HEADINGS = (
    *(">#", "Layer", "Operator", "Status", ">Lowest", ">Highest", ">Non-finite", ">Own error", ">Accumulated"),
    *(">SNR, dB", ">Cosine", ">Max %", ">Mean %", ">Wrong %", ">L2 %", ">Sum", "NCSDK"),
)
_TABLE_NOTE = "The columns from SNR on describe the accumulated error. The last six are NCSDK's figures and verdict."


def check_page(report: CheckReport, model: Model) -> Page:
    """`model` gives the labels and colours of the worst images."""
    if not report.layers:
        return Page("check", report.subject, verdict(report), "warn", report.notes[1:])
    failure, agreement, layers = report.first_failure, report.agreement, report.layers
    details = [f"Worst image: {failure.worst_image}"] if failure else []
    details += [f"Answers, {agreement}"] if agreement else []
    details += [failure.advice] if failure and failure.advice else []
    figures = {
        "Precision": report.precision.upper(),
        "Images" if report.real_images else "Inputs": f"{report.samples:,}",
        "Layers": f"{len(layers):,}",
        "Layers at fault": f"{sum(layer.status == 'failed' for layer in layers):,}",
    }
    if agreement and agreement.comparer:
        figures[agreement.comparer.title] = agreement.comparer.shown(agreement.value)
        figures |= {more.words[0].upper() + more.words[1:]: f"{more.value:.2%}" for more in agreement.further}
    elif agreement:
        figures["Output SNR"] = f"{agreement.value:.1f} dB"
    if report.bit_exact is not None:
        figures["Integer reference"] = "every bit equal" if report.bit_exact else "bits differ"
    if runs := report.repeatability:
        figures[f"{runs.runs} repeats"] = "identical" if runs.identical else f"vary by {runs.largest_difference:.1e}"
    tones = {row: _TONES[layer.status] for row, layer in enumerate(layers) if layer.status in _TONES}
    worst = list(_worst_images(agreement, model)) if agreement else []
    return Page(
        verb="check",
        subject=f"{report.subject}, against {report.reference}",
        verdict=verdict(report),
        tone="good" if report.passed else "bad" if failure else "warn",
        details=details,
        command=(failure and failure.command) or "",
        figures=figures,
        sections=[
            Section(
                "What this does not cover", [Notes([(note, "warn") for note in report.notes])] * bool(report.notes)
            ),
            Section("Range by layer", [_range_chart(report)], "The largest magnitude in each tensor, on a log scale."),
            Section(
                "Error by layer",
                [_error_chart(report)] if any(map(_has_error, layers)) else [],
                "As a fraction of the layer's largest value. Its own error is the one that it makes from the "
                "reference's input.",
            ),
            _clipping_section(report),
            Section("Worst images", [Gallery(worst)] if worst else []),
            Section("Layers", [Table(_HEADINGS, [_cells(*row) for row in enumerate(layers)], tones)], _TABLE_NOTE),
        ],
    )


def _magnitude(span: tuple[float, float]) -> float:
    return max((abs(end) for end in span if math.isfinite(end)), default=0)


def _range_chart(report: CheckReport) -> Chart:
    layers = report.layers
    true = [_magnitude(layer.reference_range) for layer in layers]
    stored = [value * layer.scale for value, layer in zip(true, layers, strict=True)]
    columns = Columns([layer.name for layer in layers], log_scale([FP16_LARGEST, *true, *stored]))
    shapes = _mark_failure(report, columns)
    kinds = [_range_kind(report, layer, value) for layer, value in zip(layers, stored, strict=True)]
    shapes += [columns.bar(column, stored[column], tone) for column, (_, tone) in enumerate(kinds)]
    legend = dict(kinds)
    if true != stored:
        shapes += columns.dots(true, "second", joined=True)
        legend["true value, before the repair's scale"] = "second"
    shapes += columns.limit(FP16_LARGEST, "FP16 limit, 65,504", "bad")
    if columns.scale.low < FP16_SMALLEST_NORMAL:
        shapes += columns.limit(FP16_SMALLEST_NORMAL, "FP16 loses digits below this", "warn")
    tooltips = (
        f"{layer.reference_range[0]:.4g} to {layer.reference_range[1]:.4g}"
        + (f", stored times {layer.scale:g}" if layer.scale != 1 else "")
        for layer in layers
    )
    return columns.chart("Range by layer", shapes, tooltips, legend)


def _range_kind(report: CheckReport, layer: LayerCheck, stored: float) -> tuple[str, Tone]:
    if stored <= FP16_LARGEST:
        return "fits FP16", "main"
    if report.precision == "fp16" and layer.status == "passed":
        return "stored as float32", "plain"
    return "past its limit", "bad" if report.precision == "fp16" else "warn"


def _error_kind(layer: LayerCheck) -> tuple[str, Tone]:
    if layer.status == "failed":
        return "own error, at fault", "bad"
    if not math.isfinite(layer.own.relative_error):
        return "its true input overflows already", "plain"
    return "own error", "main"


def _has_error(layer: LayerCheck) -> bool:
    """A log scale has no place for a chart of zeros."""
    return bool(layer.own.relative_error or layer.accumulated.relative_error)


def _error_chart(report: CheckReport) -> Chart:
    layers = report.layers
    own = [layer.own.relative_error for layer in layers]
    accumulated = [layer.accumulated.relative_error for layer in layers]
    finite = all(map(math.isfinite, (*own, *accumulated)))
    scale = log_scale([report.tolerance or 0, 0 if finite else 1, *own, *accumulated])
    columns = Columns([layer.name for layer in layers], scale)
    shapes = _mark_failure(report, columns)
    kinds = [_error_kind(layer) for layer in layers]
    shapes += [
        columns.bar(column, own[column], f"{tone} faint" if tone == "plain" else tone)
        for column, (_, tone) in enumerate(kinds)
    ]
    legend = dict(kinds)
    shapes += columns.dots(accumulated, "second", joined=True)
    legend["accumulated error" + ("" if finite else "; NaN and infinity lie at the top")] = "second"
    if report.tolerance:
        shapes += columns.limit(report.tolerance, f"tolerance, {report.tolerance:g}", "plain")
    tooltips = (f"own {mine:.2g}, accumulated {total:.2g}" for mine, total in zip(own, accumulated, strict=True))
    return columns.chart("Error by layer", shapes, tooltips, legend)


def _mark_failure(report: CheckReport, columns: Columns) -> list[Shape]:
    name = report.first_failure.name if report.first_failure else None
    return columns.mark(columns.names.index(name), "bad") if name in columns.names else []


def _clipping_section(report: CheckReport) -> Section:
    tensors = [(layer, layer.clipping) for layer in report.layers if layer.clipping]
    shown = sorted(tensors, key=lambda pair: (pair[0].status != "failed", -pair[1].clipped))[:_MOST_HISTOGRAMS]
    charts = [_clipping_chart(layer.name, clipping) for layer, clipping in shown]
    note = "The reference's values, counted on a log scale, and between dashed lines the range that INT8 holds. "
    note += "The most clipped come first" + (f": {len(shown)} of {len(tensors):,}." if tensors[len(shown) :] else ".")
    return Section("Clipping", [Multiples(charts)] if charts else [], note)


def _worst_images(agreement: Agreement, model: Model) -> Iterator[Figure]:
    for sample in agreement.worst:
        subject, reference = sample.answers or (None, None)
        if not (known := reference or subject):
            continue
        task = task_of(model)
        differing = task.differing_pixels(subject or known, known)
        if sample.path:
            rgb = read_image(sample.path)
        elif differing is not None:
            rgb = np.full((*differing.shape, 3), 128, np.uint8)
        else:
            continue
        labels, colors = task.labels, palette(len(task.labels), model.card.colors)
        pictures = [
            picture(side if answer else f"{side}: outputs not finite", rgb, answer, labels, colors)
            for side, answer in (("Reference", reference), ("Subject", subject))
        ]
        if subject and reference and differing is not None:
            marked = Prediction("segment", mask=differing.astype(np.uint8))
            pictures.append(picture("Where they differ", rgb // 2, marked, ("", "differs"), _DIFFERENCE_COLORS))
        comparer = agreement.comparer
        value = comparer.caption(sample.value) if comparer else f"output snr {sample.value:.1f} dB"
        yield Figure(f"{sample.name}: {value}", pictures)


def _cells(number: int, layer: LayerCheck) -> list[str]:
    errors = layer.accumulated
    ncsdk = errors.max_error, errors.mean_error, errors.wrong_values, errors.l2_error, errors.sum_difference
    return [
        str(number),
        layer.name,
        layer.op,
        layer.cause if layer.cause and layer.status == "failed" else layer.status,
        *(f"{end:.4g}" for end in layer.range),
        f"{layer.non_finite:,}" if layer.non_finite else "",
        f"{layer.own.relative_error:.1e}",
        f"{errors.relative_error:.1e}",
        f"{errors.snr_db:.1f}",
        f"{errors.cosine:.5f}",
        *(f"{figure:.2g}" for figure in ncsdk),
        "pass" if errors.ncsdk_passed else "fail",
    ]


def _clipping_chart(name: str, clipping: Clipping) -> Chart:
    """Counts are on a log scale, because the rare large values are what decides the clipping."""
    histogram = clipping.histogram
    low, high = min(histogram.low, clipping.low), max(histogram.high, clipping.high)
    scale = log_scale([1, *histogram.counts], most_ticks=4)

    def across(value: float) -> float:
        return 100 * (value - low) / (high - low) if 0 < high - low < math.inf else 50

    shapes = list(grid(scale))
    step = (histogram.high - histogram.low) / len(histogram.counts)
    for number, count in enumerate(histogram.counts):
        start = histogram.low + number * step
        if count:
            tone = "bad" if start >= clipping.high or start + step <= clipping.low else "main"
            width = max(across(start + step) - across(start), 0.3)
            shapes.append(rectangle(across(start), width, scale.place(count), 100, f"bin {tone}"))
    for bound, anchor in ((clipping.low, "start"), (clipping.high, "end")):
        shapes.append(line((across(bound), 0), (across(bound), 100), "limit second"))
        # Each number lies inside the range, unless the range is too narrow to hold both.
        narrow = across(clipping.high) - across(clipping.low) < 35
        side = {"start": "end", "end": "start"}[anchor] if narrow else anchor
        shapes.append(text(across(bound), 0, f"{bound:.3g}", "label second", side, 4))
    shapes += [text(0, 100, f"{low:.3g}", "below"), text(100, 100, f"{high:.3g}", "below")]
    share = f"{100 * clipping.clipped:.2g}% clipped" if clipping.clipped else "nothing clipped"
    return Chart(f"The values of {name}", shapes, caption=f"{shortened(name)}: {share}")
