"""The arena's map over time, for the pages of `profile` and `build`."""

from rich.filesize import decimal

from netkiln.profiling.arena import ArenaUse
from netkiln.report.html.blocks import Section, Tone
from netkiln.report.html.charts import Columns, linear_scale, rectangle, spell_bytes


def arena_section(arena: ArenaUse) -> Section:
    columns = Columns(arena.names, linear_scale(arena.bytes * 1.05, spell_bytes))
    shapes = columns.mark(arena.fullest, "plain")
    for block in arena.blocks:
        top, bottom = map(columns.scale.place, (block.offset + block.bytes, block.offset))
        left, width = block.steps.start * columns.width, len(block.steps) * columns.width
        shapes.append(rectangle(left, width, top, bottom, f"block soft {'second' if block.scratch else 'main'}"))
    shapes += columns.limit(arena.bytes, f"arena, {decimal(arena.bytes)}", "plain")
    legend: dict[str, Tone] = {"tensor": "main", "kernel's scratch": "second"}
    chart = columns.chart("The arena's map", shapes, (f"{decimal(used)} in use" for used in arena.used), legend)
    note = (
        "Each box lies at its address, across the steps that need it. The most in use at once is "
        f"{decimal(max(arena.used))}, at {arena.names[arena.fullest]}."
    )
    return Section("Arena over time", [chart], note)
