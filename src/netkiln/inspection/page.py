"""The page of `inspect`."""

from rich.filesize import decimal

from netkiln.inspection.health import FP16_LARGEST, grouped, summary
from netkiln.inspection.results import Inspection
from netkiln.inspection.views import HEADINGS, HEALTHY, layer_cells, spell_shape
from netkiln.report.html.blocks import Facts, Notes, Page, Section, Table, Tone
from netkiln.report.html.charts import Columns, bar_chart, log_scale, spell_bytes

_TONES: dict[str, Tone] = {"error": "bad", "warning": "warn"}


def inspect_page(result: Inspection) -> Page:
    layers, groups = result.layers, grouped(result.findings)
    names = [layer.name for layer in layers]
    # Errors come first, and a layer takes the tone of its first finding.
    by_name = {finding.layer: _TONES[finding.severity] for finding in reversed(result.findings)}
    tones = {row: by_name[name] for row, name in enumerate(names) if name in by_name}
    notes = [(f"{group[0].kind}: {summary(group)}", _TONES[group[0].severity]) for group in groups]
    ports = {f"in: {name}": spell_shape(shape) for name, shape in result.inputs.items()}
    ports |= {f"out: {name}": spell_shape(shape) for name, shape in result.outputs.items()}
    arithmetic = bar_chart(names, [(layer.flops or 0) / 1e6 for layer in layers], "{:,g}".format, "MFLOPs by layer")
    weights = bar_chart(names, [layer.weight_bytes for layer in layers], spell_bytes, "Weights by layer")
    outputs = bar_chart(names, [layer.output_bytes for layer in layers], spell_bytes, "Output size by layer")
    warned = f"The weights can be used, with {len(groups)} warning{'s' if len(groups) > 1 else ''}."
    health = HEALTHY if not groups else warned if result.healthy else f"It cannot be used: {summary(groups[0])}"
    refusal, *reasons = (result.unsupported or "").split("\n  ")
    return Page(
        verb="inspect",
        subject=result.name,
        verdict=f"It cannot be compiled to C: {refusal}." if refusal else health,
        tone="bad" if refusal else notes[0][1] if notes else "good",
        details=[*reasons, f"{len(layers):,} layers" + (f", task {result.task}." if result.task else ".")],
        figures={
            "Parameters": f"{result.parameters:,}",
            "MFLOPs": f"{result.flops / 1e6:,.1f}",
            "Weights": decimal(result.weight_bytes),
            "Activations, unfused": decimal(result.peak_activation_bytes),
        },
        sections=[
            Section("Findings", [Notes(notes)] if notes else []),
            Section("Inputs and outputs", [Facts(ports)]),
            _range_section(result, tones),
            Section("MFLOPs by layer", [arithmetic]),
            Section("Weights by layer", [weights]),
            Section("Output size by layer", [outputs]),
            Section("Layers", [Table(HEADINGS, [layer_cells(result, row) for row in range(len(layers))], tones)]),
        ],
    )


def _range_section(result: Inspection, tones: dict[int, Tone]) -> Section:
    largest = {row: layer.largest_weight for row, layer in enumerate(result.layers) if layer.largest_weight}
    columns = Columns([layer.name for layer in result.layers], log_scale([FP16_LARGEST, *largest.values()]))
    shapes = [columns.bar(row, value, tones.get(row, "main")) for row, value in largest.items()]
    shapes += columns.limit(FP16_LARGEST, "FP16 limit, 65,504", "bad")
    tooltips = (f"{largest[row]:.4g}" if row in largest else "no weights" for row in range(len(result.layers)))
    legend: dict[str, Tone] = {f"has {'an' if name == 'error' else 'a'} {name}": tone for name, tone in _TONES.items()}
    legend = {name: tone for name, tone in legend.items() if tone in tones.values()}
    chart = columns.chart("Largest weight by layer", shapes, tooltips, legend)
    note = "As stored, on a log scale. netkiln check measures the activations."
    return Section("Largest weight by layer", [chart] if largest else [], note)
