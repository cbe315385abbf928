"""Chooses how many channels each group keeps."""

from collections.abc import Callable, Sequence

import numpy as np

from netkiln.compress.prune.costs import Cost, Widths
from netkiln.model.graph import Array

# Each cost, with the share of it that may stay.
Aims = Sequence[tuple[Cost, float]]
# From what the loss of each channel would do, the count of each group's channels to keep.
Choose = Callable[[Widths, Array, Aims], Array]


def excess(aims: Aims, counts: Array) -> Array:
    """0 once all are met."""
    return np.asarray(sum(np.maximum(cost(counts) / share - 1, 0) for cost, share in aims))


def least_harm(widths: Widths, effects: Array, aims: Aims) -> Array:
    """Takes a tile at a time, from the group that loses least for the cost that it saves.

    It stops short of the aims before a group loses more than half: what is left of it then matters more than it did.
    """
    counts, each = widths.sizes.copy(), np.eye(len(widths.sizes), dtype=bool)
    # [group][count]: the effect of keeping only so many.
    lost = [np.append(np.sort(effects[group]).cumsum()[::-1], 0) for group in widths.groups.members]
    # To first order, layers that are sure of their answer seem not to matter. So a loss counts as the geometric mean of
    # its size and its share of the group's. Either alone scored below thinning all groups alike.
    lost = [own / np.sqrt(own[0] + 1e-30) for own in lost]
    while now := excess(aims, counts):
        fewer = widths.narrower(counts)
        saved = now - excess(aims, np.where(each, fewer, counts))
        harm = np.array([own[after] - own[before] for own, before, after in zip(lost, counts, fewer, strict=True)])
        # Where no single step saves anything, as between two equal peaks, the least harmful is taken.
        best = np.argmin(np.where(fewer < counts, (harm + 1e-30) / np.maximum(saved, 1e-12), np.inf))
        if fewer[best] == counts[best] or (2 * fewer[best] < widths.sizes[best] > counts[best]):
            break
        counts[best] = fewer[best]
    return counts


def weakest(widths: Widths, effects: Array, counts: Array) -> Array:
    """The channels that go."""
    groups = zip(widths.groups.members, counts, strict=True)
    return np.concatenate([group[np.argsort(-effects[group], kind="stable")[count:]] for group, count in groups])
