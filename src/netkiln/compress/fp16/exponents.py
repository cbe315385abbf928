"""Chooses the power of two that each tensor is stored at.

Tensors that must share a scale form a group. Each wish is a bound on a group's exponent, or on the difference between
two, and the wishes are granted in order of importance. A tensor that has no need to move stays in its true scale.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from netkiln.compress.fp16.groups import Range, ScaleRule, is_float, peak_of, rule_of, terms_of, tied_by
from netkiln.compress.fp16.indices import layers_on_indices
from netkiln.compress.fp16.record import LARGEST_EXPONENT
from netkiln.inspection.health import FP16_LARGEST
from netkiln.model.graph import constant_of, name_of
from netkiln.ops import ELEMENTWISE, SELECTING
from netkiln.ops.channels import Coupling

# Unseen images may give values this many times the largest seen: at the least, and where that costs nothing.
HEADROOM, _ROOMY_HEADROOM = 8, 64
# The least root mean square of a tensor, and of the weights that matter: what is needed (FP16's smallest normal
# value), and what leaves room for dim images and for devices that flush subnormal values to zero.
_NEEDED = (2.0**-14, 2.0**-14)
_ROOMY = (2.0**-8, 2.0**-12)
# Where a tensor that has to move puts its peak.
_PEAK_AFTER_MOVING = 256
# Their constants are bounds, which may become infinite.
_BOUNDED = SELECTING & ELEMENTWISE


class DifferenceBounds:
    """Unknown 0 is zero itself, so a difference from it is a plain bound.

    The tightest bound on every difference is kept (all-pairs shortest paths), so a contradiction shows at once, and
    any value within an unknown's bounds leaves the others solvable.
    """

    def __init__(self, unknowns: int) -> None:
        self._most = np.full((unknowns, unknowns), np.inf)
        np.fill_diagonal(self._most, 0)

    def limit(self, first: int, second: int, most: float) -> bool:
        """Requires first - second <= most, unless earlier bounds rule that out. Returns whether it now holds."""
        if most >= self._most[first, second]:
            return True
        most = math.floor(most)
        if most + self._most[second, first] < 0:
            return False
        # Only paths that now reach `second` sooner, and leave `first` sooner, can change. That is rarely many of both.
        arriving, leaving = self._most[:, first] + most, self._most[second]
        rows, columns = np.ix_(arriving < self._most[:, second], most + leaving < self._most[first])
        self._most[rows, columns] = np.minimum(self._most[rows, columns], arriving[rows] + leaving[columns])
        return True

    def allows(self, unknown: int, value: int) -> bool:
        return bool(-self._most[0, unknown] <= value <= self._most[unknown, 0])

    def settle(self, unknown: int, wanted: int) -> int:
        """Fixes an unknown as near to `wanted` as its bounds allow."""
        value = int(np.clip(wanted, -self._most[0, unknown], self._most[unknown, 0]))
        self.limit(unknown, 0, value)
        self.limit(0, unknown, -value)
        return value


@dataclass(frozen=True)
class Scaling:
    exponents: Mapping[ir.Value, int]
    rules: Mapping[ir.Node, ScaleRule]
    # Layers that compute in FP32 and in the true scale, with the reason.
    kept: Mapping[ir.Node, str]


def choose_exponents(graph: ir.Graph, ranges: Mapping[str, Range]) -> Scaling:
    rules = {node: rule_of(node, ranges) for node in graph}
    groups = _groups(graph, rules)
    peaks = [0.0] * (1 + max(groups.values(), default=0))
    for value, group in groups.items():
        peaks[group] = max(peaks[group], ranges[name_of(value)].peak)

    bounds = DifferenceBounds(len(peaks))
    for group, peak in enumerate(peaks):
        bounds.limit(0, group, LARGEST_EXPONENT)
        bounds.limit(group, 0, min(LARGEST_EXPONENT, _octaves(FP16_LARGEST / HEADROOM, peak)))
    kept = {
        node: "its constants do not fit FP16 at any scale"
        for node, rule in rules.items()
        if not _fit_constants(bounds, groups, node, rule)
    } | layers_on_indices(graph)
    _lift(bounds, groups, rules, ranges, *_NEEDED)
    for node, rule in rules.items():
        unscaled = list(_in_true_scale(node, rule))
        if misfit := next((value for value in unscaled if not bounds.allows(groups[value], 0)), None):
            kept[node] = _reason(node, misfit, ranges[name_of(misfit)])
        # Settling one may rule out the next.
        elif moved := next((value for value in unscaled if bounds.settle(groups[value], 0)), None):
            kept[node] = _reason(node, moved, ranges[name_of(moved)])
    _lift(bounds, groups, rules, ranges, *_ROOMY)
    for group, peak in enumerate(peaks):
        bounds.limit(group, 0, _octaves(FP16_LARGEST / _ROOMY_HEADROOM, peak))

    chosen = [
        bounds.settle(group, 0 if bounds.allows(group, 0) or not peak else round(_octaves(_PEAK_AFTER_MOVING, peak)))
        for group, peak in enumerate(peaks)
    ]
    return Scaling({value: chosen[group] for value, group in groups.items()}, rules, kept)


def _groups(graph: ir.Graph, rules: Mapping[ir.Node, ScaleRule]) -> dict[ir.Value, int]:
    """A number from 1 for each computed float tensor, in the order of computing."""
    values = [value for value in (*graph.inputs, *(out for node in graph for out in node.outputs)) if is_float(value)]
    coupling = Coupling()
    numbers = {value: coupling.start(value, None) for value in values}
    for node, rule in rules.items():
        coupling.join_all(*(numbers[value] for value in tied_by(node, rule)))
    return dict(zip(values, (np.unique(coupling.roots(), return_inverse=True)[1] + 1).tolist(), strict=True))


def _fit_constants(bounds: DifferenceBounds, groups: Mapping[ir.Value, int], node: ir.Node, rule: ScaleRule) -> bool:
    for index, value in enumerate(node.inputs):
        array = constant_of(value)
        if array is None or not is_float(value) or node.op_type in _BOUNDED:
            continue
        output = groups[node.outputs[0]] if index in (*rule.shared, rule.weights) else 0
        source = groups[_source_of(node, rule)] if index == rule.weights else 0
        if not bounds.limit(output, source, _octaves(FP16_LARGEST, peak_of(array))):
            return False
    return True


def _lift(
    bounds: DifferenceBounds,
    groups: Mapping[ir.Value, int],
    rules: Mapping[ir.Node, ScaleRule],
    ranges: Mapping[str, Range],
    least_value: float,
    least_weight: float,
) -> None:
    """Keeps tensors and weights clear of underflow. One that cannot be lifted is negligible beside its group."""
    for value, group in groups.items():
        if rms := ranges[name_of(value)].rms:
            bounds.limit(0, group, _octaves(rms, least_value))
    for node, rule in rules.items():
        if rule.weights is None:
            continue
        source, output = _source_of(node, rule), node.outputs[0]
        source_rms, output_rms = ranges[name_of(source)].rms, ranges[name_of(output)].rms
        if source_rms and output_rms:
            # The size of weight that would explain the output. Unlike the weights' own size, it is small where
            # small weights meet large inputs, and is not small where a dead layer gives only its bias.
            telling = output_rms / (source_rms * math.sqrt(terms_of(node, rule.weights)))
            bounds.limit(groups[source], groups[output], _octaves(telling, least_weight))


def _in_true_scale(node: ir.Node, rule: ScaleRule) -> Iterator[ir.Value]:
    """The tensors that the layer needs unscaled to compute in FP16."""
    for index, value in enumerate(node.inputs):
        if value and is_float(value) and value.const_value is None and index not in (*rule.shared, rule.source):
            yield value
    if not rule.shared and rule.source is None:
        yield from filter(is_float, node.outputs)


def _source_of(node: ir.Node, rule: ScaleRule) -> ir.Value:
    source = None if rule.source is None else node.inputs[rule.source]
    assert source is not None
    return source


def _reason(node: ir.Node, value: ir.Value, size: Range) -> str:
    side = "output" if value.producer() is node else "input"
    if size.peak * HEADROOM > FP16_LARGEST or size.rms < _NEEDED[0]:
        return f"scale cannot pass through {node.op_type}, and its {side} peaks at {size.peak:,.6g}"
    return f"scale cannot pass through {node.op_type}, and its {side} is tied to tensors or weights that need one"


def _octaves(high: float, low: float) -> float:
    return math.log2(high / low) if low else math.inf
