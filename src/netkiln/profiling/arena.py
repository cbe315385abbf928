"""What the arena holds at each step."""

from dataclasses import dataclass

from netkiln.compiler.memory import aligned, lifetimes
from netkiln.compiler.plan import Plan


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
