"""What the weights are held to after each step: a convolution's table of connections, and a Recipe's limits."""

from collections.abc import Sequence

import torch

from netkiln.engines.torch import TorchNetwork, Weight
from netkiln.model.recipe import Recipe
from netkiln.ops.weights import connection_mask
from netkiln.training.optimizers import rules_for


class Constraints:
    def __init__(self, network: TorchNetwork, trained: Sequence[Weight], recipe: Recipe) -> None:
        self._limits: list[tuple[torch.Tensor, tuple[float | None, float | None]]] = []
        self._masks: list[tuple[torch.Tensor, torch.Tensor]] = []
        for weight in trained:
            tensor = network.tensor(weight)
            limits = [rule.limits for rule in rules_for(weight, recipe) if rule.limits]
            if limits and limits[-1] != (None, None):
                self._limits.append((tensor, limits[-1]))
            if weight.role == "kernel" and (mask := connection_mask(weight.node)) is not None:
                self._masks.append((tensor, torch.tensor(mask, dtype=tensor.dtype, device=tensor.device)))

    def apply(self) -> None:
        for tensor, limits in self._limits:
            tensor.detach().clamp_(*limits)
        for tensor, mask in self._masks:
            tensor.detach().mul_(mask)
