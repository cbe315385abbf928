"""Near-ties: indices that differ between two engines only because two values are all but equal.

One such index moves a value to another pixel in an unpooling, or a whole row after a TopK, which no tolerance on the
outputs allows for. So both sides are compared on the same indices, and each that differs must be a near-tie.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from netkiln.engines.base import Engine
from netkiln.engines.integer import IntegerEngine
from netkiln.model import Model
from netkiln.model.graph import Array, attribute, name_of
from netkiln.ops import INDEXING, SELECTING, STEP_FUNCTIONS
from netkiln.passes.editor import is_used


def has_jumps(model: Model) -> bool:
    """Whether a near-tie, at any precision, can change some values wholly."""
    return bool(choosers_of(model)) or any(node.op_type in STEP_FUNCTIONS for node in model.graph)


def choosers_of(model: Model) -> dict[str, ir.Node]:
    """Each tensor of indices that is chosen by comparing computed values, with the node that chooses."""
    return {
        name_of(value): node
        for node in model.graph
        if node.op_type in SELECTING and node.inputs[0] and node.inputs[0].const_value is None
        for value in node.outputs[0 if node.op_type in INDEXING else 1 :][-1:]
        if is_used(value)
    }


def is_ranking(node: ir.Node | None) -> bool:
    return node is not None and node.op_type == "TopK"


def rankings_of(model: Model) -> dict[str, ir.Node]:
    """The choosers that put many values in order, among which some near-tie is all but certain."""
    return {name: node for name, node in choosers_of(model).items() if is_ranking(node)}


def traced(
    engine: Engine, inputs: Sequence[Array], names: Collection[str], replace: Mapping[str, Array] | None = None
) -> dict[str, Array]:
    """Those of these tensors that the engine shows, and its inputs."""
    found = dict(zip(engine.model.input_shapes, inputs, strict=True))
    return found | {name: array for name, array in engine.trace(*inputs, replace=replace) if name in names}


def on_same_ranking(
    reference: Engine, inputs: Sequence[Array], chosen: Mapping[str, Array]
) -> tuple[dict[str, Array], list[Array], list[Array]]:
    """The reference's outputs on another's rankings, however bad; and the scores that were ranked, for each side.

    The other's are the nearest to the reference's that give its ranking: what it chose has the score of that rank.
    """
    rankings = rankings_of(reference.model)
    sources = [name_of(node.inputs[0]) for node in rankings.values()]
    found = traced(reference, inputs, {*reference.model.output_shapes, *rankings, *sources}, chosen)
    implied = [found[source].copy() for source in sources]
    for scores, (name, node) in zip(implied, rankings.items(), strict=True):
        axis, own = attribute(node, "axis", -1), found[name]
        found[name] = chosen[name].reshape(own.shape)
        np.put_along_axis(scores, found[name].clip(0, scores.shape[axis] - 1), _picked(node, scores, own), axis)
    return found, implied, [found[source] for source in sources]


def near_ties(node: ir.Node, source: Array, actual: Array, expected: Array, tolerance: float) -> Array:
    """Where `actual` differs from `expected`, but picks from `source` a value that is as good.

    Each of the two values may be off by `tolerance` of the largest in `source`.
    """
    differing = actual != expected
    if not differing.any():
        return np.asarray(differing)
    source = source.astype(np.float32, copy=False)
    margin = 2 * tolerance * np.abs(source).max(initial=0, where=np.isfinite(source))
    with np.errstate(invalid="ignore"):
        close = np.abs(_picked(node, source, actual) - _picked(node, source, expected)) <= margin
    if node.op_type == "MaxPool":
        close &= _in_reach(node, source.shape, actual, expected)
    if is_ranking(node):
        axis = attribute(node, "axis", -1)
        close &= np.diff(np.sort(actual, axis), axis=axis).all(axis, keepdims=True)  # Nothing is chosen twice.
    return np.asarray(differing & close)


def trace_on_indices(
    reference: Engine, inputs: Sequence[Array], chosen: Mapping[str, Array], tolerance: float
) -> Iterator[tuple[str, Array]]:
    """The reference's trace, with every near-tie settled as in `chosen`, which holds indices or rounded integers."""
    choosers = {name: node for name, node in choosers_of(reference.model).items() if name in chosen}
    wanted = {name_of(node.inputs[0]) for node in choosers.values()}
    sources = dict(zip(reference.model.input_shapes, inputs, strict=True))
    # An engine reads a replacement only after it has yielded its own tensor, so these can be settled in between.
    settled = dict(chosen)
    for name, array in reference.trace(*inputs, replace=settled):
        if name in wanted:
            sources[name] = array
        if name in choosers:
            source = sources.get(name_of(choosers[name].inputs[0]))
            tied = False if source is None else near_ties(choosers[name], source, chosen[name], array, tolerance)
            settled[name] = np.where(tied, chosen[name], array).astype(array.dtype)
        elif name in chosen and not is_tipped(chosen[name], array):
            settled[name] = array
        yield name, settled.get(name, array)


def outputs_on_same_indices(
    engine: Engine, reference: Engine, inputs: Sequence[Array], tolerance: float
) -> list[Array]:
    """The reference's outputs, with every near-tie settled as `engine` settles it.

    An index that differs by more than a near-tie stays the reference's, so that the fault shows in the outputs.
    """
    names = set(choosers_of(reference.model))
    if isinstance(reference, IntegerEngine):
        names = {name_of(node.outputs[0]) for node in reference.integer.graph if node.op_type == "QuantizeLinear"}
        names |= rankings_of(reference.model).keys()
    chosen = {name: array for name, array in engine.trace(*inputs) if name in names} if names else {}
    return outputs_on_indices(reference, inputs, chosen, tolerance)


def outputs_on_indices(
    reference: Engine, inputs: Sequence[Array], chosen: Mapping[str, Array], tolerance: float
) -> list[Array]:
    wanted = reference.model.output_shapes
    found = dict(zip(reference.model.input_shapes, inputs, strict=True))
    found.update(item for item in trace_on_indices(reference, inputs, chosen, tolerance) if item[0] in wanted)
    return [found[name] for name in wanted]


def _picked(node: ir.Node, source: Array, indices: Array) -> Array:
    """The values that the indices stand for; NaN for one that is out of bounds."""
    if node.op_type == "MaxPool":
        if attribute(node, "storage_order"):
            source = source.transpose(0, 1, *range(source.ndim - 1, 1, -1))
        limit, values = source.size, source.take(indices, mode="clip")
    else:
        axis = attribute(node, "axis", -1 if is_ranking(node) else 0) % source.ndim
        kept = indices if indices.ndim == source.ndim else np.expand_dims(indices, axis)
        limit = source.shape[axis]
        values = np.take_along_axis(source, kept.clip(0, limit - 1), axis).reshape(indices.shape)
    return np.where((indices >= 0) & (indices < limit), values, np.nan)


def _in_reach(node: ir.Node, shape: tuple[int, ...], actual: Array, expected: Array) -> Array:
    """Whether two pooling indices can lie in one window. Equal values elsewhere in the image are no tie."""
    kernel = attribute(node, "kernel_shape")
    dilations = attribute(node, "dilations", (1,) * len(kernel))
    axes = [(length, (size - 1) * gap) for length, size, gap in zip(shape[2:], kernel, dilations, strict=True)]
    near = np.ones(actual.shape, bool)
    for length, reach in axes if attribute(node, "storage_order") else reversed(axes):
        near &= np.abs(actual % length - expected % length) <= reach
        actual, expected = actual // length, expected // length
    return np.asarray(near & (actual == expected))


def is_tipped(actual: Array, expected: Array) -> bool:
    """Whether few integers differ, and by one, as when a float layer's last bit tips them over a rounding."""
    gaps = np.abs(actual.astype(np.int32) - expected)
    return bool(gaps.max(initial=0) <= 1 and np.count_nonzero(gaps) <= 1 + gaps.size // 100)
