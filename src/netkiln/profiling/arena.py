"""What the arena holds at each step, and its map for the pages of `profile` and `build`."""

from dataclasses import dataclass

from rich.filesize import decimal

from netkiln.compiler.plan import Plan
from netkiln.compiler.schedule.memory import lifetimes
from netkiln.compiler.tensor import aligned
from netkiln.report.charts import Columns, linear_scale, rectangle, spell_bytes
from netkiln.report.page import Section, Tone


@dataclass(frozen=True)
class Block:
    """A part of the arena that is in use during some steps."""

    steps: range
    offset: int
    bytes: int
    # A kernel's working memory, for all threads; otherwise a tensor.
    scratch: bool


@dataclass(frozen=True)
class ArenaUse:
    bytes: int
    # For each step: the first of its layers, and the bytes in use.
    names: tuple[str, ...]
    used: tuple[int, ...]
    blocks: tuple[Block, ...]

    @property
    def fullest(self) -> int:
        """The step that uses the most."""
        return self.used.index(max(self.used))


def arena_use(plan: Plan, threads: int) -> ArenaUse:
    blocks = [
        Block(steps, plan.offsets[buffer], aligned(buffer.nbytes), scratch=False)
        for buffer, steps in lifetimes(plan.steps).items()
    ]
    blocks += [
        Block(range(index, index + 1), plan.activation_bytes, threads * aligned(step.call.scratch_bytes), scratch=True)
        for index, step in enumerate(plan.steps)
        if step.call.scratch_bytes
    ]
    used = [0] * len(plan.steps)
    for block in blocks:
        for index in block.steps:
            used[index] += block.bytes
    names = tuple(step.layers[0] if step.layers else "outputs" for step in plan.steps)
    return ArenaUse(plan.arena_bytes(threads), names, tuple(used), tuple(blocks))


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
