"""An Inspection in the terminal. The totals and findings come last, where they stay in view."""

from collections.abc import Sequence

from rich.filesize import decimal

from netkiln.inspection.health import grouped, summary
from netkiln.inspection.results import Inspection
from netkiln.report.terminal import print_table, say

HEADINGS = (">#", "Layer", "Operator", "Output", ">Parameters", ">MFLOPs", ">Output size")
HEALTHY = "The weights look healthy."


def print_inspection(result: Inspection) -> None:
    print_table(HEADINGS[1:], (layer_cells(result, number)[1:] for number in range(len(result.layers))), one_line=True)
    say()
    say(f"{result.name}: {len(result.layers):,} layers" + (f", task {result.task}" if result.task else ""), "bold")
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
