"""Measures batch-norm statistics that a model's files do not hold, as with SegNet's training snapshots.

Samples go through the network a batch at a time, layer by layer, and each layer without statistics normalizes by the
batch's own, as it did in training. Memory depends on the network, and not on the number of samples.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from netkiln.errors import DataError, ModelError
from netkiln.model import Model
from netkiln.model.graph import MISSING, Array, add_constant, constant_of, dtype_of, name_of, shape_of
from netkiln.ops.evaluate import evaluate
from netkiln.passes.editor import remove_dead
from netkiln.progress import Progress, no_progress
from netkiln.tasks.samples import Sample

_BATCH_BYTES = 512 * 2**20
# What SegNet was trained with. Fewer images would each be normalized by little more than themselves.
_SMALLEST_BATCH = 4
_MEAN, _VARIANCE = 3, 4  # inputs of BatchNormalization


@dataclass(frozen=True)
class _Moments:
    """Of `count` values in each channel. The variance is the population's."""

    count: int
    mean: Array
    variance: Array


def measure_statistics(model: Model, samples: Sequence[Sample], progress: Progress = no_progress) -> Model:
    """A copy in which every batch norm that lacked statistics has those of `samples`."""
    if "statistics" not in model.missing.values():
        return model
    if not samples:
        raise DataError(f"the batch-norm statistics of {model.name} cannot be measured on no images")
    model = model.copy()
    nodes = list(model.graph)
    lacking = [node for node in nodes if node.metadata_props.get(MISSING) == "statistics"]
    nodes = nodes[: nodes.index(lacking[-1]) + 1]
    steps = list(zip(nodes, _spent_after(nodes), strict=True))
    batches = math.ceil(len(samples) / max(_SMALLEST_BATCH, _BATCH_BYTES // _peak_bytes(model, steps)))

    totals: dict[ir.Node, _Moments] = {}
    done = 0
    for first in range(batches):
        # Neighbours in a list are often frames of one video, so each batch takes from all over it.
        indices = range(first, len(samples), batches)
        progress("Measuring statistics", done, len(samples))
        batch = [dict(zip(model.graph.inputs, samples[index].inputs, strict=True)) for index in indices]
        for node, moments in _measure_batch(steps, lacking, batch).items():
            totals[node] = _pooled([totals[node], moments]) if node in totals else moments
        done += len(indices)
    progress("Measuring statistics", done, len(samples))

    for node, moments in totals.items():
        _store(model, node, moments)
    remove_dead(model.graph)
    return model


def _measure_batch(
    steps: list[tuple[ir.Node, list[ir.Value]]], lacking: list[ir.Node], batch: list[dict[ir.Value, Array]]
) -> dict[ir.Node, _Moments]:
    """`batch` has each sample's live tensors, and is used up."""
    measured = {}
    for node, spent in steps:
        overrides = {}
        if node in lacking:
            source = node.inputs[0]
            assert source is not None
            moments = measured[node] = _pooled(_moments(live[source]) for live in batch)
            overrides = {_MEAN: moments.mean.astype(np.float32), _VARIANCE: moments.variance.astype(np.float32)}
        for live in batch:
            arrays = [None if value is None else live.get(value, constant_of(value)) for value in node.inputs]
            results = evaluate(node, [overrides.get(index, array) for index, array in enumerate(arrays)])
            live.update(zip(node.outputs, results, strict=True))
            for value in spent:
                live.pop(value, None)
    return measured


def _moments(array: Array) -> _Moments:
    channels = np.moveaxis(array, 1, 0).reshape(array.shape[1], -1)
    # Non-finite values are reported once, with the layer's name.
    with np.errstate(invalid="ignore", over="ignore"):
        mean = channels.mean(axis=1, dtype=np.float64)
        variance = np.square(channels - mean.astype(np.float32)[:, None]).mean(axis=1, dtype=np.float64)
    return _Moments(channels.shape[1], mean, variance)


def _pooled(moments: Iterable[_Moments]) -> _Moments:
    parts = list(moments)
    count = sum(part.count for part in parts)
    with np.errstate(invalid="ignore", over="ignore"):
        mean = np.sum([part.count * part.mean for part in parts], axis=0) / count
        spread = np.sum([part.count * (part.variance + (part.mean - mean) ** 2) for part in parts], axis=0)
    return _Moments(count, mean, spread / count)


def _store(model: Model, node: ir.Node, moments: _Moments) -> None:
    if not np.isfinite(moments.variance).all():
        raise ModelError(
            f"layer {node.name} of {model.name} gets values that are not finite, so it has no statistics",
            "The weights before it are probably damaged; `netkiln inspect` checks them.",
        )
    if moments.count < 2:
        raise DataError(f"layer {node.name} of {model.name} sees one value per image, so one image gives no variance")
    unbiased = moments.variance * moments.count / (moments.count - 1)
    for index, role, array in ((_MEAN, "mean", moments.mean), (_VARIANCE, "variance", unbiased)):
        node.replace_input_with(index, add_constant(model.graph, f"{name_of(node)}.{role}", array.astype(np.float32)))
    del node.metadata_props[MISSING]


def _spent_after(nodes: list[ir.Node]) -> list[list[ir.Value]]:
    """For each node, the computed values that no later one reads."""
    last = {value: node for node in nodes for value in (*node.inputs, *node.outputs) if value is not None}
    spent: dict[ir.Node, list[ir.Value]] = {node: [] for node in nodes}
    for value, node in last.items():
        if value.const_value is None:
            spent[node].append(value)
    return list(spent.values())


def _peak_bytes(model: Model, steps: list[tuple[ir.Node, list[ir.Value]]]) -> int:
    """The most that one sample holds between two layers."""

    def size(values: Iterable[ir.Value]) -> int:
        return sum(math.prod(shape_of(value)) * dtype_of(value).itemsize for value in values)

    peak = held = size(model.graph.inputs)
    for node, spent in steps:
        held += size(node.outputs) - size(spent)
        peak = max(peak, held)
    return peak
