"""An Inspection in the terminal, where totals and findings come last to stay in view, and as a page."""

from collections.abc import Sequence

from rich.filesize import decimal

from netkiln.inspection.health import FP16_LARGEST, grouped, summary
from netkiln.inspection.results import Inspection
from netkiln.report.charts import Columns, bar_chart, log_scale, spell_bytes
from netkiln.report.page import Facts, Notes, Page, Section, Table, Tone
from netkiln.report.terminal import print_table, say
from netkiln.text import counted

HEADINGS = (">#", "Layer", "Operator", "Output", ">Parameters", ">MFLOPs", ">Output size")
HEALTHY = "The weights look healthy."
_TONES: dict[str, Tone] = {"error": "bad", "warning": "warn"}


def print_inspection(result: Inspection) -> None:
    print_table(HEADINGS[1:], (layer_cells(result, number)[1:] for number in range(len(result.layers))), one_line=True)
    say()
    say(f"{result.name}: {_extent(result)}", "bold")
    for heading, shapes in (("Input", result.inputs), ("Output", result.outputs)):
        for name, shape in shapes.items():
            say(f"{heading:<12}{name}  {spell_shape(shape)}")
    statistics = f" ({result.running_statistics:,} are running statistics)" if result.running_statistics else ""
    say(f"Parameters  {result.parameters:,}{statistics}")
    bound = "at least " * any(layer.flops is None for layer in result.layers)
    say(f"Arithmetic  {bound}{result.flops / 1e6:,.1f} MFLOPs")
    activations = decimal(result.peak_activation_bytes)
    say(f"Memory      {decimal(result.weight_bytes)} of weights, {activations} of activations before fusing")
    if counts := result.n2d2:
        synapses = f"{counts.synapses:,} synapses, {counts.virtual_synapses:,} virtual synapses"
        links = f"{synapses}, {counts.connections:,} connections"
        say(f"N2D2        {counts.neurons:,} neurons, {counts.nodes:,} nodes, {links}")
    say()
    if not result.findings:
        say(HEALTHY, "green")
    for group in grouped(result.findings):
        severity, kind = group[0].severity, group[0].kind
        say(f"{severity} [{kind}] {summary(group)}", "red" if severity == "error" else "yellow")
    if result.unsupported:
        for line in f"It cannot be compiled to C: {result.unsupported}".splitlines():
            say(line, "red")


def _extent(result: Inspection) -> str:
    return counted(len(result.layers), "layer") + (f", task {result.task}" if result.task else "")


def layer_cells(result: Inspection, number: int) -> list[str]:
    layer = result.layers[number]
    return [
        str(number),
        layer.name,
        layer.op,
        spell_shape(layer.shape),
        f"{layer.parameters:,}" if layer.parameters else "",
        f"{layer.flops / 1e6:,.1f}" if layer.flops else "?" * (layer.flops is None),
        decimal(layer.output_bytes),
    ]


def spell_shape(shape: Sequence[int | None]) -> str:
    return "x".join("?" if length is None else str(length) for length in shape) or "scalar"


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
    warned = f"The weights can be used, with {counted(len(groups), 'warning')}."
    health = HEALTHY if not groups else warned if result.healthy else f"It cannot be used: {summary(groups[0])}"
    refusal, *reasons = (result.unsupported or "").split("\n  ")
    return Page(
        verb="inspect",
        subject=result.name,
        verdict=f"It cannot be compiled to C: {refusal}." if refusal else health,
        tone="bad" if refusal else notes[0][1] if notes else "good",
        details=[*reasons, f"{_extent(result)}."],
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
