"""The page of `profile --engine cuda`."""

from netkiln.profiling.cuda import CudaProfile
from netkiln.report.html.blocks import Page, Section, Table
from netkiln.report.html.charts import bar_chart
from netkiln.report.profile_cuda import explanation, table, verdict


def cuda_profile_page(result: CudaProfile) -> Page:
    names, times = [layer.name for layer in result.layers], [layer.ms for layer in result.layers]
    by_layer = bar_chart(names, times, "{:.3g} ms".format, "Time by layer")
    return Page(
        verb="profile",
        subject=result.model,
        verdict=verdict(result),
        tone="main",
        details=explanation(result),
        sections=[
            Section("Time by stage", [Table(*table(result))]),
            Section("Time by layer", [by_layer], "Eager, with a wait after each layer, which adds to its time."),
        ],
    )
