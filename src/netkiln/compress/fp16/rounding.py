"""Rounds the weights of each filter so that their errors, and that of its bias, cancel on an average input.

Inputs after a ReLU are far from zero on average. Weights rounded to the nearest half therefore shift a whole channel,
and so does its rounded bias. No pooling averages such a shift away. Here a filter's weights are rounded in turn, and
each takes up a share of the shift so far: most where its input is large and steady.
"""

from collections.abc import Mapping

import numpy as np

from netkiln.compress.fp16.groups import Range
from netkiln.model import Model
from netkiln.model.graph import Array, attribute, constant_of, input_of, name_of
from netkiln.passes.editor import Editor, remove_dead

# The significant bits of a half, and the most that a weight moves before it is rounded, as a share of itself.
_BITS, _FURTHEST = 11, 2.0**-8
# A channel that was steady on the samples may vary on other images, by this share of its tensor's mean square.
_UNSEEN_VARIANCE = 0.01


def with_balanced_weights(model: Model, ranges: Mapping[str, Range]) -> Model:
    """An FP32 copy whose convolutions' weights have the bits of halves, at any scale. Shared weights stay shared."""
    model = model.copy()
    editor = Editor(model.graph)
    for node in model.graph:
        if node.op_type != "Conv" or (moments := ranges[name_of(node.inputs[0])].moments) is None:
            continue
        stored, added = node.inputs[1], input_of(node, 2)
        weights, bias = constant_of(stored), np.zeros(1) if added is None else constant_of(added)
        if stored is None or weights is None or bias is None or len(stored.uses()) > 1 or not moments[1].any():
            continue
        if np.isfinite(weights).all() and np.isfinite(bias).all():
            editor.set_input(node, 1, "weight", _balanced(weights, bias, moments, attribute(node, "group", 1)))
    remove_dead(model.graph)
    return model


def _rounded(values: Array) -> Array:
    fractions, exponents = np.frexp(values)
    return np.asarray(np.ldexp(np.rint(fractions * 2**_BITS), exponents - _BITS))


def _balanced(weights: Array, bias: Array, moments: Array, groups: int) -> Array:
    """Each move is the least-squares one, were the inputs independent and the later weights free to move too."""
    means, squares = moments
    variances = squares - np.square(means) + _UNSEEN_VARIANCE * squares.mean()
    # All as [weight of a filter][group][filter].
    columns = weights.reshape(groups, len(weights) // groups, -1).transpose(2, 0, 1).astype(np.float64, order="C")
    means, variances = (
        row.reshape(groups, -1).T.repeat(weights[0, 0].size, axis=0)[..., None] for row in (means, variances)
    )
    pulls = means / variances
    shares = pulls / (1 + np.cumsum((pulls * means)[::-1], axis=0)[::-1])
    shift = np.resize(bias - _rounded(bias), columns.shape[1:]).astype(np.float64)
    for column, share, mean in zip(columns, shares, means, strict=True):
        reach = np.abs(column) * _FURTHEST
        rounded = _rounded(column + np.minimum(np.maximum(shift * share, -reach), reach))
        shift += (column - rounded) * mean
        column[...] = rounded
    return columns.transpose(1, 2, 0).reshape(weights.shape).astype(np.float32)
