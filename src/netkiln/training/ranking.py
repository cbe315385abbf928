"""Ranks channels by what their removal would do to the loss.

A channel's effect on one image is taken to first order: its distance from its mean times the loss's gradient, where
layers read it. That is squared, and summed over the images (Molchanov and others, 2019).
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from netkiln.compress.prune.groups import Groups
from netkiln.compress.prune.redundancy import Moments, joint_effects
from netkiln.compress.prune.thinning import with_gates
from netkiln.engines.torch import TorchNetwork
from netkiln.errors import TrainingError
from netkiln.model.graph import Array, name_of
from netkiln.ops.weights import channel_axis
from netkiln.text import some
from netkiln.training.loop.loader import Batch
from netkiln.training.objective import Objective
from netkiln.training.teacher import Teacher, batch_loss

# Moments are taken at so many positions of each batch, and only of tensors with at most so many channels.
_POSITIONS, _MOST_CHANNELS = 2048, 4096


@dataclass(frozen=True)
class Ranking:
    # By a channel's number.
    effects: Array
    # By a tensor's name.
    moments: dict[str, Moments]


class _Tally:
    """Of one tensor that layers read."""

    def __init__(self, line: Array, axis: int, device: torch.device) -> None:
        self.line, self._axis, self.effects = line, axis, np.zeros(len(line))
        self._sum, self._images = torch.zeros(len(line), device=device), 0
        self._products, self._count = torch.zeros((), device=device), 0
        self._sampled = torch.zeros((), device=device)

    def add(self, tensor: torch.Tensor, gradient: torch.Tensor, images: int) -> None:
        values, slopes = (x.movedim(self._axis, -1).reshape(images, -1, len(self.line)) for x in (tensor, gradient))
        self._sum, self._images = self._sum + values.mean(1).sum(0), self._images + images
        if len(self.line) <= _MOST_CHANNELS:
            rows = values.flatten(0, 1)
            rows = rows[np.random.default_rng(self._images).choice(len(rows), min(len(rows), _POSITIONS), False)]
            self._products, self._count = self._products + rows.T @ rows, self._count + len(rows)
            self._sampled = self._sampled + rows.sum(0)
        changes = ((values - self._sum / self._images) * slopes).sum(1)
        self.effects += np.square(changes.cpu().numpy(), dtype=float).sum(0)

    @property
    def moments(self) -> Moments | None:
        return Moments(self._products.cpu().numpy(), self._sampled.cpu().numpy(), self._count) if self._count else None


def rank(
    groups: Groups, objective: Objective, teacher: Teacher | None, batches: Iterable[Batch], device: torch.device
) -> Ranking:
    """`teacher` stands in for the labels, where there are none."""
    gated, gates = with_gates(groups, np.zeros(0, int))
    network = TorchNetwork(gated, (*objective.outputs, *gates.values())).eval().requires_grad_(False).to(device)
    axes = {node.inputs[0]: channel_axis(node) for node in groups.readers}
    tallies = {name_of(source): _Tally(groups.lines[source], axes[source], device) for source in gates}
    first = len(objective.outputs)
    for batch in batches:
        images, *targets = (torch.from_numpy(array).to(device) for array in (batch.images, *batch.targets))
        outputs = network(images.requires_grad_())
        loss = batch_loss(objective, teacher, outputs[:first], images, targets, hard=True)
        gradients = torch.autograd.grad(loss, outputs[first:], materialize_grads=True)
        for tally, tensor, gradient in zip(tallies.values(), outputs[first:], gradients, strict=True):
            tally.add(tensor.detach(), gradient, len(images))
        if not all(np.isfinite(tally.effects).all() for tally in tallies.values()):
            raise TrainingError(
                f"the channels of {gated.name} cannot be ranked: its gradients are not finite on {some(batch.names)}",
                "`netkiln check` finds the first layer that is not finite.",
            )
    effects = joint_effects(groups, [(tally.line, tally.effects, tally.moments) for tally in tallies.values()])
    return Ranking(effects, {name: moments for name, tally in tallies.items() if (moments := tally.moments)})
