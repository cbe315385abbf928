"""Estimates, from the graph alone, how much memory a training step takes."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir
import psutil
import torch

from netkiln.model import Model
from netkiln.model.graph import shape_of
from netkiln.model.recipe import Recipe
from netkiln.ops import operator_of, stored_form

_INDEX_BYTES = 8
# The backward pass holds this many tensors as large as the largest, and the loss this many as large as its input.
_WORKING_TENSORS = 3
_LOSS_TENSORS = 6
# Batches that wait in the loader, as examples and stacked.
_WAITING_BATCHES = 4
_STATES = {"sgd": 1, "nesterov": 1, "adagrad": 1}
# The allocator's gaps, and libraries' own buffers.
_SLACK = 1.25
_LIBRARY_BYTES = 150 << 20
_CGROUP_FILES = (("memory.max", "memory.stat"), ("memory/memory.limit_in_bytes", "memory/memory.stat"))


@dataclass(frozen=True)
class Need:
    """In bytes, beyond what the process holds before step one."""

    fixed: int
    per_image: int

    def at(self, batch: int) -> int:
        return self.fixed + batch * self.per_image

    def largest_batch(self, available: int) -> int:
        return max(0, (available - self.fixed) // self.per_image)


def estimate(model: Model, recipe: Recipe, parameters: int, trained: int) -> Need:
    """`model` is at the size that it is trained at."""
    kept: set[ir.Value] = set()
    indices = 0
    layers = [node for node in model.graph if stored_form(node.outputs[0]) is None]
    for node in layers:
        if operator_of(node).backward == "inputs":
            kept.update(value for value in node.inputs if value is not None and stored_form(value) is None)
        if operator_of(node).backward == "output":
            kept.add(node.outputs[0])
        if node.op_type == "MaxPool":
            indices += _count(node.outputs[0])
    activations = sum(map(_count, kept)) + _WORKING_TENSORS * max(_count(node.outputs[0]) for node in layers)
    floats = _LOSS_TENSORS * sum(map(_count, model.graph.outputs)) + _WAITING_BATCHES * _count(model.graph.inputs[0])
    per_image = activations * (4 if recipe.precision == "fp32" else 2) + indices * _INDEX_BYTES + 4 * floats
    # Of every weight: the copy that is scored, the Model that is saved, and its bytes. Of trained ones: the gradient,
    # and the optimizer's state with its copy in a checkpoint.
    copies = parameters * (4 if recipe.average else 3) + trained * (1 + 2 * _STATES.get(recipe.optimizer.kind, 2))
    return Need(_LIBRARY_BYTES + 4 * copies, math.ceil(_SLACK * per_image))


def with_teacher(need: Need, teacher: Model) -> Need:
    """`teacher` is at the size that it runs at. It keeps nothing for a backward pass."""
    largest = max(_count(node.outputs[0]) for node in teacher.graph if stored_form(node.outputs[0]) is None)
    floats = _WORKING_TENSORS * largest + _LOSS_TENSORS * sum(map(_count, teacher.graph.outputs))
    # Its weights, and those of a layer as they are converted for the arithmetic.
    weights = [_count(value) for value in teacher.graph.initializers.values()]
    return Need(
        need.fixed + 4 * (sum(weights) + max(weights, default=0)), need.per_image + math.ceil(_SLACK * 4 * floats)
    )


def available_bytes(device: torch.device) -> int:
    """What is free on a GPU; for the CPU, what is free in the machine and within a container's limit."""
    if device.type == "cuda":
        return int(torch.cuda.mem_get_info(device)[0])
    if device.type == "mps":
        return min(host_bytes(), int(torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()))
    return host_bytes()


def host_bytes() -> int:
    return min([int(psutil.virtual_memory().available), *_container_headroom()])


def _container_headroom() -> Iterator[int]:
    for limit, usage in _CGROUP_FILES:
        with suppress(OSError, ValueError, KeyError):
            counts = dict(line.split() for line in Path("/sys/fs/cgroup", usage).read_text().splitlines())
            # Cached files count as used, but give way.
            yield int(Path("/sys/fs/cgroup", limit).read_text()) - int(counts.get("anon") or counts["total_rss"])


def _count(value: ir.Value) -> int:
    return math.prod(shape_of(value))
