"""Times each layer's forward and backward pass in the torch engine, as training runs it."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# This import says how to install torch where it is absent, so it comes first.
from netkiln.engines.torch import TorchNetwork

# isort: split

import torch

from netkiln.model import Model
from netkiln.model.graph import name_of
from netkiln.progress import Progress, no_progress
from netkiln.report.terminal import print_table, say
from netkiln.tasks.samples import seeded_samples
from netkiln.text import counted


@dataclass(frozen=True)
class LayerPasses:
    name: str
    op: str
    forward_ms: float
    backward_ms: float


@dataclass(frozen=True)
class TrainingProfile:
    """Every time is the mean over the iterations, for one batch."""

    model: str
    batch: int
    iterations: int
    threads: int
    forward_ms: float
    backward_ms: float
    total_ms: float
    layers: tuple[LayerPasses, ...]


def profile_training(
    model: Model,
    *,
    batch: int = 1,
    iterations: int = 10,
    threads: int = 1,
    live: bool = True,
    progress: Progress = no_progress,
) -> TrainingProfile:
    """With `live`, batch norm and dropout act as in training. One pass before the timed ones is not counted."""
    network = TorchNetwork(model).train(live)
    samples = [sample.inputs for sample in seeded_samples(model, batch)]
    inputs = [torch.from_numpy(np.concatenate(arrays)) for arrays in zip(*samples, strict=True)]
    inputs = [x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x for x in inputs]
    seconds: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        _one_iteration(network, inputs, defaultdict(lambda: [0.0, 0.0]))
        for done in range(iterations):
            progress("timing", done, iterations)
            _one_iteration(network, inputs, seconds)
    finally:
        torch.set_num_threads(before)
    operators = {name_of(node): node.op_type for node in model.graph}
    layers = tuple(
        LayerPasses(name, operators[name], 1e3 * forward / iterations, 1e3 * backward / iterations)
        for name, (forward, backward) in seconds.items()
    )
    forward_ms, backward_ms = sum(layer.forward_ms for layer in layers), sum(layer.backward_ms for layer in layers)
    return TrainingProfile(
        model.name, batch, iterations, threads, forward_ms, backward_ms, forward_ms + backward_ms, layers
    )


def _one_iteration(network: TorchNetwork, inputs: Sequence[torch.Tensor], seconds: dict[str, list[float]]) -> None:
    """Adds each layer's two times. Later layers read a detached copy of its result, so it goes backward alone."""
    copies: dict[str, torch.Tensor] = {"": torch.empty(0)}
    results = []
    network.zero_grad()
    steps = network.layers(*inputs, replace=copies)
    start = time.perf_counter()
    for node, name, tensor in steps:
        seconds[name_of(node)][0] += time.perf_counter() - start
        if tensor.requires_grad:
            copies[name] = tensor.detach().requires_grad_()
            results.append((name_of(node), tensor, copies[name]))
        start = time.perf_counter()
    noise = torch.Generator().manual_seed(0)
    while results:
        layer, tensor, copy = results.pop()
        # An output has no gradient of its own. A constant one would vanish in a softmax, into slow subnormals.
        gradient = torch.randn(tensor.shape, generator=noise) if copy.grad is None else copy.grad
        start = time.perf_counter()
        tensor.backward(gradient, retain_graph=bool(results) and results[-1][0] == layer)
        seconds[layer][1] += time.perf_counter() - start
        copy.grad = None


def print_training_profile(result: TrainingProfile) -> None:
    rows = ([layer.name, layer.op, f"{layer.forward_ms:,.3f}", f"{layer.backward_ms:,.3f}"] for layer in result.layers)
    print_table(["Layer", "Operator", ">Forward ms", ">Backward ms"], rows)
    say()
    passes = f"{result.forward_ms:,.2f} ms forward and {result.backward_ms:,.2f} ms backward"
    say(f"{result.model}: {passes}, for a batch of {result.batch} on {counted(result.threads, 'thread')}", "bold")
