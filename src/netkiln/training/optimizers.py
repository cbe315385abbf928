"""A Recipe's optimizer, with each weight's own rate, decay and limits."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

import onnx_ir as ir
import torch

from netkiln.engines.torch import TorchNetwork, Weight
from netkiln.errors import UsageError
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.model.graph import layer_names, name_of
from netkiln.model.recipe import LayerRule, Optimizer, Recipe, Role
from netkiln.ops import NORMALISATIONS
from netkiln.ops.weights import connection_mask


def matching(model: Model, pattern: str) -> list[ir.Node]:
    return [node for node in model.graph if _matches(node, pattern)]


def frozen_layers(model: Model, patterns: Sequence[str]) -> Iterator[str]:
    for pattern in patterns:
        if not (nodes := matching(model, pattern)):
            raise UsageError(
                f"{Keyword('freeze', [pattern])} matches no layer of {model.name}",
                "Give names, or patterns such as 'layer1.*'. `netkiln inspect` lists the layers.",
            )
        yield from map(name_of, nodes)


def make_optimizer(network: TorchNetwork, weights: Sequence[Weight], recipe: Recipe) -> torch.optim.Optimizer:
    """Weights with the same settings share a group, whose "rate" is its rate before the schedule."""
    settings = recipe.optimizer
    members: dict[tuple[float, float, float], list[torch.Tensor]] = defaultdict(list)
    for weight in weights:
        members[settings_of(weight, recipe)].append(network.tensor(weight))
    groups = [
        {"params": tensors, "rate": rate, "lr": rate, "l1": 0.0, "weight_decay": 0.0}
        | {"l1" if settings.decay_norm == "l1" else "weight_decay": decay}
        | _momentum(settings, momentum)
        for (rate, decay, momentum), tensors in members.items()
    ]
    optimizer = _optimizer(groups, settings)
    if settings.decay_norm == "l1":
        optimizer.register_step_pre_hook(_add_l1_decay)
    return optimizer


def settings_of(weight: Weight, recipe: Recipe) -> tuple[float, float, float]:
    """Its rate, decay and momentum: the Recipe's rules come before what the Model's own file says."""
    optimizer, role = recipe.optimizer, _role(weight)
    rate, decay, momentum = weight.rate, weight.decay, optimizer.momentum
    for rule in rules_for(weight, recipe):
        rate = rate if rule.rate is None else rule.rate
        decay = decay if rule.decay is None else rule.decay
        momentum = momentum if rule.momentum is None else rule.momentum
    if decay is None:
        decay = float(optimizer.decay_on == "all" or role == "kernel")
    return rate * optimizer.rate, decay * optimizer.decay, momentum


def rules_for(weight: Weight, recipe: Recipe) -> list[LayerRule]:
    return [rule for rule in recipe.layers if rule.role in (None, _role(weight)) and _matches(weight.node, rule.match)]


def _matches(node: ir.Node, pattern: str) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for name in layer_names(node))


def _role(weight: Weight) -> Role:
    if weight.role == "bias":
        return "shift" if weight.node.op_type in NORMALISATIONS else "bias"
    return "kernel" if weight.role == "kernel" else "scale" if weight.role == "scale" else "other"


def _momentum(settings: Optimizer, momentum: float) -> dict[str, Any]:
    if settings.kind in ("adam", "adamw"):
        return {"betas": (momentum, settings.momentum2)}
    return {"momentum": momentum} if settings.kind in ("sgd", "nesterov", "rmsprop") else {}


def _optimizer(groups: list[dict[str, Any]], settings: Optimizer) -> torch.optim.Optimizer:
    match settings.kind:
        case "sgd" | "nesterov":
            return _Momentum(groups, nesterov=settings.kind == "nesterov", holds_rate=settings.rate_in_momentum)
        case "adam":
            return torch.optim.Adam(groups, eps=settings.epsilon, fused=True)
        case "adamw":
            return torch.optim.AdamW(groups, eps=settings.epsilon, fused=True)
        case "adagrad":
            return torch.optim.Adagrad(groups, eps=settings.epsilon)
        case "rmsprop":
            return torch.optim.RMSprop(groups, alpha=settings.momentum2, eps=settings.epsilon)
        case "adadelta":
            return torch.optim.Adadelta(groups, rho=settings.momentum2, eps=settings.epsilon)


def _add_l1_decay(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for group in optimizer.param_groups:
        for tensor in group["params"]:
            if tensor.grad is not None:
                tensor.grad.add_(tensor.detach().sign(), alpha=group["l1"])


class _Momentum(torch.optim.Optimizer):  # type: ignore[misc]
    """SGD in both its forms. Where the velocity holds the rate, as in Caffe, a change of rate fades in."""

    def __init__(self, groups: list[dict[str, Any]], *, nesterov: bool, holds_rate: bool) -> None:
        super().__init__(groups, {"nesterov": nesterov, "holds_rate": holds_rate})

    def step(self, closure: None = None) -> None:
        for group in self.param_groups:
            if not (tensors := [tensor for tensor in group["params"] if tensor.grad is not None]):
                continue
            for tensor in tensors:
                if not self.state[tensor]:
                    self.state[tensor]["velocity"] = torch.zeros_like(tensor)
            weights, gradients = [tensor.detach() for tensor in tensors], [tensor.grad for tensor in tensors]
            velocities = [self.state[tensor]["velocity"] for tensor in tensors]
            inner, outer = (group["lr"], 1.0) if group["holds_rate"] else (1.0, group["lr"])
            if group["weight_decay"]:
                torch._foreach_add_(gradients, weights, alpha=group["weight_decay"])
            torch._foreach_mul_(velocities, group["momentum"])
            torch._foreach_add_(velocities, gradients, alpha=inner)
            if group["nesterov"]:
                torch._foreach_add_(weights, gradients, alpha=-inner * outer)
            torch._foreach_add_(weights, velocities, alpha=-outer * (group["momentum"] if group["nesterov"] else 1))


class Constraints:
    """What the weights are held to after each step: a convolution's table of connections, and a Recipe's limits."""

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
