"""One step of training, which lets nothing that is not finite reach the weights."""

import copy
import math
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import pairwise

import numpy as np
import torch
from accelerate import Accelerator

from netkiln.engines.torch import TorchNetwork, Weight
from netkiln.errors import UsageError
from netkiln.model.graph import name_of
from netkiln.training.loop.loader import Batch
from netkiln.training.objective import Objective
from netkiln.training.optimizers import Constraints, frozen_layers, make_optimizer, settings_of
from netkiln.training.teacher import Teacher, batch_loss

Tensors = dict[str, torch.Tensor]


def make_network(objective: Objective) -> tuple[TorchNetwork, list[Weight]]:
    """The network up to the Objective's outputs, and those of its weights that training changes."""
    model, recipe = objective.model, objective.recipe
    network = TorchNetwork(model, objective.outputs)
    network.freeze(frozen_layers(model, recipe.freeze))
    needed = set(objective.outputs)
    for node in reversed(network.model.graph):
        if any(value.name in needed for value in node.outputs):
            needed.update(name_of(value) for value in node.inputs if value is not None)
    at_rate_one = recipe.replace(optimizer=recipe.optimizer.replace(rate=1))
    for weight in network.weights:
        if weight.name not in needed or not settings_of(weight, at_rate_one)[0]:
            network.tensor(weight).requires_grad_(False)
    if not (trained := [weight for weight in network.weights if network.tensor(weight).requires_grad]):
        raise UsageError(f"{model.name} has no weights to train", "Every layer is frozen, or has no weights.")
    generator = torch.Generator().manual_seed(recipe.seed)
    for weight in trained:
        # From the middles of their steps, Adam would bring all integers to the next one at the same moment.
        if weight.integers and weight.role == "kernel":
            tensor = network.tensor(weight).detach()
            tensor += torch.empty_like(tensor).uniform_(-0.49, 0.49, generator=generator) / weight.integers.per_unit
    return network, trained


class Learner:
    def __init__(
        self,
        network: TorchNetwork,
        trained: list[Weight],
        objective: Objective,
        accelerator: Accelerator,
        teacher: Teacher | None = None,
    ) -> None:
        self.recipe, self.network = objective.recipe, network.to(accelerator.device).train()
        # With its number, which Accelerate's may lack: other threads have another current GPU.
        self.device = network.tensor(trained[0]).device
        for tensor in network.parameters():
            # Before macOS 15, some updates in place leave a tensor of another layout as it was.
            if tensor.dim() == 4 and self.device.type != "mps":
                tensor.data = tensor.data.contiguous(memory_format=torch.channels_last)
        self.average = copy.deepcopy(network).requires_grad_(False) if self.recipe.average else None
        self.objective, self._accelerator, self._trained = objective, accelerator, trained
        self._teacher = teacher and teacher.to(self.device)
        self._optimizer = make_optimizer(network, trained, self.recipe)
        self._prepared, self._stepper = accelerator.prepare(network, self._optimizer)
        self._parameters = [network.tensor(weight) for weight in trained]
        held = set(frozen_layers(objective.model, self.recipe.hold))
        self._held = [network.tensor(weight) for weight in trained if weight.node.name in held]
        self._constraints = Constraints(network, trained, self.recipe)
        self._statistics = list(network.buffers())
        self._sound_statistics = [tensor.clone() for tensor in self._statistics]

    def step(self, batch: Batch, number: int, factor: float, passes: int) -> float | None:
        """The batch's loss; None if that or a gradient was not finite, and then nothing has changed."""
        accelerator, clip = self._accelerator, self.recipe.optimizer.clip
        _copy(self._sound_statistics, self._statistics)
        try:
            loss = self._backward(batch, number, passes)
        except BaseException:
            self._undo()
            raise
        accelerator.unscale_gradients(self._stepper)
        norm = _norm([tensor.grad for tensor in self._parameters if tensor.grad is not None])
        # Every process must come to the same verdict.
        figures = torch.stack([loss, norm.to(loss.device), _norm(self._statistics).to(loss.device)])
        mean_loss, gradient_norm, statistics_norm = accelerator.reduce(figures, "mean").tolist()
        if not math.isfinite(mean_loss + gradient_norm + statistics_norm):
            self._undo()
            if scaler := accelerator.scaler:
                scaler.update()
                # In fp16, this is how the loss scale finds its level.
                if math.isfinite(mean_loss) and scaler.get_scale() >= 1:
                    return float(mean_loss)
            return None
        if clip and gradient_norm > clip:
            torch.nn.utils.clip_grads_with_norm_(self._parameters, clip, norm)
        for group in self._optimizer.param_groups:
            group["lr"] = group["rate"] * factor
        for tensor in self._held if number < self.recipe.hold_steps else ():
            tensor.grad = None
        self._stepper.step()
        self._constraints.apply()
        self._optimizer.zero_grad()
        if self.average is not None:
            # At first the average is short, so that the starting weights soon leave it.
            kept = min(self.recipe.average, (1 + number) / (10 + number))
            torch._foreach_lerp_([*self.average.state_dict().values()], [*self.network.state_dict().values()], 1 - kept)
        return float(mean_loss)

    def first_fault(self, batch: Batch, number: int, passes: int) -> str | None:
        """Repeats a step that failed, and says where a value first was not finite."""
        self._seed(number)
        try:
            for images, targets in self._passes(batch, passes):
                if fault := self._fault_in(images, targets):
                    return fault
            return None
        finally:
            self._undo()

    def is_finite(self) -> bool:
        return all(bool(tensor.isfinite().all()) for tensor in self.network.state_dict().values())

    def tensors(self) -> Tensors:
        """All that a checkpoint must hold. These are the live tensors, not copies."""
        tensors: Tensors = {}
        for part, network in (("weights", self.network), ("average", self.average)):
            if network is not None:
                tensors |= {f"{part}/{weight.name}": network.tensor(weight).detach() for weight in network.weights}
        for weight, parameter in zip(self._trained, self._parameters, strict=True):
            state = self._optimizer.state.get(parameter, {})
            tensors |= {f"optimizer/{key}/{weight.name}": tensor for key, tensor in state.items()}
        return tensors

    def restore(self, saved: Tensors) -> None:
        """The caller has seen to it that every weight is there, in its shape."""
        for name, tensor in self.tensors().items():
            if not name.startswith("optimizer/"):
                tensor.copy_(saved.get(name, saved[f"weights/{name.partition('/')[2]}"]))
        parameters = {weight.name: tensor for weight, tensor in zip(self._trained, self._parameters, strict=True)}
        for name, tensor in saved.items():
            part, _, rest = name.partition("/")
            key, _, weight = rest.partition("/")
            if part == "optimizer" and (parameter := parameters.get(weight)) is not None:
                # Fused optimizers need their state laid out in memory as its parameter is, and their count beside it.
                count = tensor.to(parameter.device if self._optimizer.defaults.get("fused") else "cpu", copy=True)
                state = count if key == "step" else torch.empty_like(parameter).copy_(tensor)
                self._optimizer.state[parameter][key] = state

    def _backward(self, batch: Batch, number: int, passes: int) -> torch.Tensor:
        self._seed(number)
        accelerator, parts = self._accelerator, list(self._passes(batch, passes))
        total = torch.zeros((), device=accelerator.device)
        for place, (images, targets) in enumerate(parts, 1):
            with nullcontext() if place == len(parts) else accelerator.no_sync(self._prepared):
                # Accelerate takes the mean over the processes.
                share = len(images) * accelerator.num_processes / self.recipe.batch
                loss = share * self._loss(self._prepared(images), images, targets)
                accelerator.backward(loss)
            total += loss.detach()
        return total

    def _loss(self, outputs: list[torch.Tensor], images: torch.Tensor, targets: list[torch.Tensor]) -> torch.Tensor:
        return batch_loss(self.objective, self._teacher, outputs, images, targets)

    def _passes(self, batch: Batch, passes: int) -> Iterator[tuple[torch.Tensor, list[torch.Tensor]]]:
        # A step waits for its loss, so a pinned batch outlives its copy.
        count, later = len(batch.images), self.device.type == "cuda"
        for start, stop in pairwise(dict.fromkeys(count * part // passes for part in range(passes + 1))):
            arrays = (array[start:stop] for array in (batch.images, *batch.targets))
            images, *targets = (torch.from_numpy(array).to(self.device, non_blocking=later) for array in arrays)
            yield images, targets

    def _fault_in(self, images: torch.Tensor, targets: list[torch.Tensor]) -> str | None:
        if not images.isfinite().all():
            return "The input itself is not finite."
        if self._teacher and not all((output < math.inf).all() for output in self._teacher(images)):
            return f"The answer of the teacher {self._teacher.name} is not finite."
        outputs = {}
        with self._accelerator.autocast():
            for node, name, tensor in self.network.layers(images):
                if tensor.is_floating_point() and not tensor.isfinite().all():
                    return f"The first layer whose output is not finite is {node.name} ({node.op_type})."
                if name in self.objective.outputs:
                    outputs[name] = tensor
        for weight in self.network.weights:
            if not _norm([self.network.tensor(weight).detach()]).isfinite():
                return f"The first layer whose {weight.role}s are out of range is {weight.node.name}."
        loss = self._loss([outputs[name] for name in self.objective.outputs], images, targets)
        if not loss.isfinite():
            largest = max(float(tensor.detach().abs().max()) for tensor in outputs.values())
            return f"Every layer is finite, but the loss is not: layer {', '.join(outputs)} reaches {largest:.3g}."
        gradients = torch.autograd.grad(loss, self._parameters, allow_unused=True)
        for weight, gradient in reversed(list(zip(self._trained, gradients, strict=True))):
            if gradient is not None and not _norm([gradient]).isfinite():
                node = weight.node
                return f"Going backwards, the first layer whose gradient is not finite is {node.name} ({node.op_type})."
        return None

    def _seed(self, number: int) -> None:
        """Dropout depends on the step alone, so that a resumed run drops the same values."""
        seed = int(
            np.random.SeedSequence([self.recipe.seed, number, self._accelerator.process_index]).generate_state(1)[0]
        )
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def _undo(self) -> None:
        self._optimizer.zero_grad()
        _copy(self._statistics, self._sound_statistics)


def _norm(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.nn.utils.get_total_norm(tensors)


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)
