"""Gives each channel a range of its own, as a gain that the weights on both sides will make up for."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from netkiln.compress.int8.channels import Channels
from netkiln.compress.int8.clipping import STEPS
from netkiln.compress.int8.statistics import Statistics
from netkiln.compress.int8.units import Unit
from netkiln.model.graph import Array, constant_of
from netkiln.ops.weights import input_channels, to_rows

# An output channel's range, over what calibration showed of it, where other channels need more than that.
_OUTPUT_ROOM = 3.0
# Gains stay above this, so that weights keep far from the ends of float32.
_LEAST_GAIN = 1e-8
_SLACKS = 2.0 ** (np.arange(-6, 7) / 3)
_ROUNDS = 2
# The share of channels whose weights are made equally large, and the least size that they count as having.
_EVENED, _LEAST_COLUMN = 0.9, 0.25
_TINY = 1e-20


def steps_for(low: Array, high: Array, zero: Array | int, steps: int = STEPS) -> Array:
    """The smallest step with which a grid of that zero point reaches both bounds."""
    return np.asarray(np.maximum(-low / np.maximum(zero, 1e-9), high / np.maximum(steps - zero, 1e-9)))


def column_sizes(units: Sequence[Unit], channels: Channels) -> Array:
    """How large the weights that read each channel are, beside the others in their filters. Zero where none do."""
    totals, counts = np.zeros((2, len(channels.ties)))
    for unit in (unit for unit in units if unit.kind == "product"):
        groups, rows = input_channels(unit.head), to_rows(unit.head, np.asarray(constant_of(unit.head.inputs[1])))
        numbers = channels.numbers[unit.inputs[0]]
        if groups.shape[1] == 1 or numbers.size != groups.size:
            continue
        squares = (
            np.square(rows, dtype="f8")
            .reshape(len(groups), -1, groups.shape[1], rows.shape[1] // groups.shape[1])
            .sum(axis=3)
        )
        shares = (squares / (squares.mean(axis=2, keepdims=True) + _TINY**2)).mean(axis=1).ravel()
        np.add.at(
            totals, numbers.ravel(), np.maximum(shares / (np.median(shares) + _TINY), _LEAST_COLUMN**2).clip(max=1e4)
        )
        np.add.at(counts, numbers.ravel(), 1)
    return np.asarray(np.sqrt(totals / np.maximum(1, counts)))


class Equaliser:
    def __init__(self, outputs: Sequence[ir.Value], channels: Channels, statistics: Statistics, importance: Array):
        self._channels, self._weights = channels, importance * statistics.activity
        self._given_out = np.zeros(len(importance), bool)
        for value in set(outputs) & channels.numbers.keys():
            self._given_out[channels.numbers[value]] = True
        low = np.concatenate([statistics.low, statistics.low.min(axis=0, keepdims=True)])
        high = np.concatenate([statistics.high, statistics.high.max(axis=0, keepdims=True)])
        # The step that each channel needs: by each half of the samples, and by all.
        self._needs = np.zeros_like(low)
        for numbers in (family.numbers for family in channels.families):
            zero = self._best_zero(numbers, low[-1, numbers], high[-1, numbers])
            self._needs[:, numbers] = steps_for(low[:, numbers], high[:, numbers], zero)
        self._slacks = self._find_slacks()

    def gains(self, floor: float, columns: Array | None) -> Array:
        """Each channel's range over the widest in its cluster, as found by each half of the samples and by all.

        No channel's steps are made so fine that its noise is less than `floor` times a typical channel's. Finer ones
        would gain little, risk clipping, and leave the next layer's weights for that channel with few levels.
        With `columns`, most channels' steps are widened until the next layer's weights for them are equally large.
        """
        needs, ties, clusters = self._needs.copy(), self._channels.ties, self._channels.clusters
        for numbers in (source.numbers for source in self._channels.sources):
            own, weights = needs[:, numbers], self._weights[numbers]
            lowest = floor * np.sqrt(np.mean(np.square(own) * weights, axis=1, keepdims=True) / weights)
            lowest = np.where(self._given_out[numbers], np.maximum(lowest, _OUTPUT_ROOM * own), lowest)
            needs[:, numbers] = np.clip(lowest, own, own.max(axis=1, keepdims=True))
        needs = np.stack([_largest(row / self._slacks, ties)[ties] for row in needs]) + _TINY
        if columns is not None:
            counts = np.bincount(ties, columns > 0)[ties]
            sizes = np.sqrt(np.bincount(ties, np.square(columns))[ties] / np.maximum(1, counts))
            for cluster in np.unique(clusters[counts > 0]):
                read = (clusters == cluster) & (counts > 0)
                level = np.quantile(needs[-1, read] * sizes[read], _EVENED)
                needs[:, read] = np.maximum(needs[:, read], level / sizes[read])
        return np.asarray(np.maximum(needs / _largest(needs[-1], clusters)[clusters], _LEAST_GAIN))

    def _best_zero(self, numbers: Array, low: Array, high: Array) -> int:
        _, tied = np.unique(self._channels.ties[numbers], return_inverse=True)
        steps = steps_for(-_largest(-low, tied), _largest(high, tied), np.arange(STEPS + 1)[:, None])
        return int((np.square(steps) @ np.bincount(tied, self._weights[numbers])).argmin())

    def _find_slacks(self) -> Array:
        """Tied families share their gains, but not their scale. This finds the scales that give least noise in all."""
        channels, slacks = self._channels, np.ones(len(self._weights))
        clusters: dict[int, list[Array]] = {}
        for numbers in (family.numbers for family in channels.families):
            clusters.setdefault(channels.clusters[numbers[0]], []).append(numbers)
        for members in (members for members in clusters.values() if len(members) > 1):
            ties = np.unique(channels.ties[np.concatenate(members)])
            places = [np.searchsorted(ties, channels.ties[numbers]) for numbers in members]
            pairs = list(zip(members, places, strict=True))
            needs = np.stack([_largest(self._needs[-1, numbers], at, len(ties)) for numbers, at in pairs]) + _TINY
            weights = np.stack([np.bincount(at, self._weights[numbers], len(ties)) for numbers, at in pairs])
            scales = needs.max(axis=1)
            for index in list(range(len(members))) * _ROUNDS:
                trials = np.tile(scales, (len(_SLACKS), 1))
                trials[:, index] *= _SLACKS
                gains = (needs / trials[:, :, None]).max(axis=1)
                scales = trials[(np.square(trials) * (np.square(gains) @ weights.T)).sum(axis=1).argmin()]
            for numbers, scale in zip(members, scales, strict=True):
                slacks[numbers] = scale / scales.max()
        return slacks


def _largest(values: Array, groups: Array, count: int | None = None) -> Array:
    largest = np.zeros(count or groups.max() + 1)
    np.maximum.at(largest, groups, values)
    return largest
