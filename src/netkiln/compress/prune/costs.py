"""What a Model would cost with fewer channels, from the compiler's Plan for it as it is.

Each call's cycles, weights and tensors are charged to a layer, and shrink with that layer's widths. This steers the
choice. Whether a budget is met is for the thinned Model's own Plan to say.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from netkiln.compiler.plan import Call, Plan
from netkiln.compiler.schedule.memory import lifetimes
from netkiln.compiler.targets import Target
from netkiln.compress.prune.groups import Groups
from netkiln.model.graph import Array
from netkiln.ops import PRODUCTS, flops

# The arena is as large as its fullest moment. A norm of this power also sees the moments that would be next.
_PEAK_POWER = 8
_NARROWEST_TILE = 4


def tile_of(target: Target, precision: str) -> int:
    """The channels that a convolution computes, or reads, at once."""
    lanes = target.lanes * (2 if precision == "fp16" and target.has_half_arithmetic else 1)
    return max(lanes, target.dot.depth if precision == "int8" else 1, _NARROWEST_TILE)


class Widths:
    """The tensors' widths, given how many channels each group keeps."""

    def __init__(self, groups: Groups, tile: int) -> None:
        self.groups, self.tile = groups, tile
        self.sizes = np.array([len(group) for group in groups.members], int)
        self._places = {value: place for place, value in enumerate(groups.lines)}
        # The last place stands for all tensors that stay as they are.
        lines = [*groups.lines.values(), np.zeros(0, int)]
        firsts = [group[0] for group in groups.members]
        # [group][tensor]: the positions that one channel takes.
        self.positions = np.stack([np.bincount(line, minlength=groups.count)[firsts] for line in lines], axis=1)
        self._whole = np.array([len(line) or tile for line in lines])
        made = [self.place(node.outputs[0]) for node in groups.model.graph if node.op_type in PRODUCTS]
        # The count of each group's channels that fills whole tiles in every layer that makes them.
        self.steps = tile // np.gcd(np.gcd.reduce(self.positions[:, made], axis=1), tile)

    def place(self, value: ir.Value | None) -> int:
        return -1 if value is None else self._places.get(value, -1)

    def narrower(self, counts: Array) -> Array:
        """Each group's next count. It is the same where there is none."""
        return np.asarray(np.where(counts > self.steps, (counts - 1) // self.steps * self.steps, counts))

    def shares(self, counts: Array, *, in_tiles: bool) -> Array:
        """[..., tensor] from [..., group]."""
        widths, unit = self._whole - (self.sizes - counts).astype(float) @ self.positions, self.tile if in_tiles else 1
        return np.asarray(np.ceil(widths / unit) / np.ceil(self._whole / unit))


@dataclass(frozen=True)
class Cost:
    widths: Widths
    # [moment][charge]. Time and weights have one moment.
    amounts: Array
    # For each charge, the places of the tensors that it grows with.
    made: Sequence[int]
    read: Sequence[int]
    in_tiles: bool = False

    def __call__(self, counts: Array) -> Array:
        """As a share of the cost with all channels."""
        return np.asarray(self._total(counts) / self._total(self.widths.sizes))

    def _total(self, counts: Array) -> Array:
        factors = self.widths.shares(counts, in_tiles=self.in_tiles)[..., self.made]
        factors = factors * self.widths.shares(counts, in_tiles=False)[..., self.read]
        return np.asarray(np.linalg.norm(factors @ self.amounts.T, _PEAK_POWER, axis=-1))


def cycles_of(plan: Plan) -> float:
    return sum(call.cycles * call.batch for call, _ in _calls(plan))


def time_cost(widths: Widths, plan: Plan) -> Cost:
    return _by_call(widths, plan, [call.cycles * call.batch for call, _ in _calls(plan)], in_tiles=True)


def weights_cost(widths: Widths, plan: Plan) -> Cost:
    buffers = ({tensor.buffer for tensor in call.operands if tensor} for call, _ in _calls(plan))
    return _by_call(widths, plan, [sum(b.nbytes for b in own if b.space == "weights") for own in buffers])


def arena_cost(widths: Widths, plan: Plan) -> Cost:
    nodes, charges = _nodes(widths), []
    for buffer, life in lifetimes(plan.steps).items():
        writers = [step for step in plan.steps if step.call.out.buffer is buffer]
        layers = [name for step in writers for name in step.layers[-1:]] or [""]
        charges += [(name, buffer.nbytes / len(layers), life) for name in layers]
    for moment, step in enumerate(plan.steps):
        charges += [
            (name, step.call.scratch_bytes / len(step.layers), range(moment, moment + 1)) for name in step.layers
        ]
    amounts = np.zeros((len(plan.steps), len(charges)))
    for place, (_, amount, life) in enumerate(charges):
        amounts[life.start : life.stop, place] = amount
    made = [widths.place(nodes[name].outputs[0] if name in nodes else None) for name, _, _ in charges]
    return Cost(widths, amounts, made, [-1] * len(made))


def _by_call(widths: Widths, plan: Plan, amounts: Sequence[float], *, in_tiles: bool = False) -> Cost:
    nodes, readers, made, read = _nodes(widths), set(widths.groups.readers), [], []
    for _, layers in _calls(plan):
        own = [nodes[name] for name in layers if name in nodes]
        main = max(own, key=lambda node: flops(node) if node.op_type in PRODUCTS else 0, default=None)
        made.append(widths.place(main.outputs[0] if main else None))
        read.append(widths.place(main.inputs[0] if main in readers else None))
    return Cost(widths, np.array([amounts], float), made, read, in_tiles)


def _nodes(widths: Widths) -> dict[str | None, ir.Node]:
    return {node.name: node for node in widths.groups.model.graph}


def _calls(plan: Plan) -> Iterator[tuple[Call, tuple[str, ...]]]:
    for step in plan.steps:
        yield from ((part.call, part.layers) for part in (step.call.chain.links if step.call.chain else [step]))
