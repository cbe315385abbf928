"""The health of a network's weights: what would make it useless, and what will hurt at lower precision."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from netkiln.errors import ModelError, warn
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.model.graph import MISSING, Array, attribute, dtype_of, name_of, sole_consumer
from netkiln.ops import stored_form
from netkiln.ops.weights import filters_of, parameters_of, real_values
from netkiln.passes.seed import SEEDED
from netkiln.text import some

Kind = Literal[
    "missing",
    "non-finite",
    "negative-variance",
    "untrained",
    "seeded",
    "zero-variance",
    "dead-channels",
    "fp16-range",
    "int8-range",
]

FP16_LARGEST = 65504.0
FP16_SMALLEST_NORMAL = 2.0**-14

# A channel is dead when its weights are this small beside the layer's largest.
_DEAD = 1e-8
# A variance this small is all but lost beside any usual epsilon.
_NO_VARIANCE = 1e-12
# Beyond this ratio of widest to median channel, one INT8 scale leaves the median channel under 8 of its 127 levels.
_UNEVEN = 16
# The share of layers that must look drawn at random for the network to look untrained.
_MOSTLY = 0.8

_ADVICE: dict[Kind, str] = {
    "missing": "Give the weights with {}, or seed them with {}.",
    "non-finite": "Training diverged, or the file is damaged. Use an earlier checkpoint.",
    "negative-variance": "The file is damaged, or its weights belong to another network.",
    "untrained": "Use the weights that were saved after training.",
}
# Smaller layers cannot be told apart, and a sample of a larger one is enough.
_FEWEST_VALUES = 200
_MOST_VALUES = 200_000
# Standard errors by which a statistic may stray from what independent draws give.
_CHANCE = 4.0


@dataclass(frozen=True)
class WeightFinding:
    # None for the network as a whole.
    layer: str | None
    kind: Kind
    # An error stops `build` and `quantize`.
    severity: Literal["error", "warning"]
    message: str


def findings(model: Model) -> list[WeightFinding]:
    """Errors first, then warnings; each in the order of the layers."""
    found = []
    norms, filled, drawn = [], [], []
    with np.errstate(all="ignore"):
        for node in model.graph:
            if lacks := node.metadata_props.get(MISSING):
                found.append(WeightFinding(name_of(node), "missing", "error", f"its {lacks} are missing"))
            elif broken := _non_finite(node):
                found.append(broken)
            else:
                filters = filters_of(node)
                found += _fp16_range(node, filters)
                if filters is not None:
                    found += _channels(node, filters)
                    filled.append(bool(filters.any()))
                    drawn.append(looks_drawn(filters))
                elif norm := _batch_norm(node):
                    norms.append(norm)
        none_has_variance = not any(norm.variance.any() for norm in norms)
        for norm in norms:
            found += _variances(norm, none_has_variance)
    if not any(finding.kind == "untrained" for finding in found):
        found[:0] = _whole_network(model, filled, [verdict for verdict in drawn if verdict is not None])
    return sorted(found, key=lambda finding: finding.severity != "error")


def require_healthy(model: Model) -> None:
    """Raises ModelError if any finding is an error, and warns of weights that look untrained or left blank.

    It does not warn of ranges: the FP16 repair and INT8's equalising are their cures. Nor does it warn of dead channels
    and their zero variances, which weight decay leaves in sound networks.
    """
    found = findings(model)
    groups = grouped(found)
    if errors := [group for group in groups if group[0].severity == "error"]:
        options = Keyword("weights"), Keyword("random_weights", True)
        details = [line for group in errors for line in (summary(group), _ADVICE[group[0].kind].format(*options))]
        raise ModelError(f"{model.name} cannot be used: {details[0]}", *details[1:])
    for group in groups:
        if group[0].kind == "untrained":
            warn(f"{model.name}: {summary(group)}")
    dead = {finding.layer for finding in found if finding.kind == "dead-channels"}
    if blank := [name_of(node) for node in model.graph if node.name in dead and _is_blank(node)]:
        warn(f"{model.name}: every weight is zero in {some(blank)}\n  Check that the trained weights were saved whole.")


def _is_blank(node: ir.Node) -> bool:
    filters = filters_of(node)
    return filters is not None and not filters.any()


def grouped(found: Sequence[WeightFinding]) -> list[list[WeightFinding]]:
    """The findings of each kind and severity together, in order of first appearance."""
    groups: dict[tuple[str, str], list[WeightFinding]] = {}
    for finding in found:
        groups.setdefault((finding.kind, finding.severity), []).append(finding)
    return list(groups.values())


def summary(group: Sequence[WeightFinding]) -> str:
    """Findings of one kind in one line: the first in full, then the other layers' names."""
    first, *others = group
    line = first.message if first.layer is None else f"layer {first.layer}: {first.message}"
    return f"{line} (likewise {some([str(finding.layer) for finding in others])})" if others else line


@dataclass(frozen=True)
class _BatchNorm:
    node: ir.Node
    variance: Array
    epsilon: float
    # What each channel is multiplied by.
    gain: Array


def _batch_norm(node: ir.Node | None) -> _BatchNorm | None:
    if node is None or node.op_type != "BatchNormalization" or MISSING in node.metadata_props:
        return None
    scale, variance = real_values(node.inputs[1]), real_values(node.inputs[4])
    if scale is None or variance is None:
        return None
    epsilon = attribute(node, "epsilon", 1e-5)
    return _BatchNorm(node, variance, epsilon, scale / np.sqrt(variance + epsilon))


def _non_finite(node: ir.Node) -> WeightFinding | None:
    if stored_form(node.outputs[0]) is not None:
        return None  # The layer that reads the converted constant reports it.
    learned = parameters_of(node)
    count = 0
    for value in node.inputs:
        values = real_values(value)
        if values is None or np.isfinite(values).all():
            continue
        # Infinity is a fair bound or padding value, and adding minus infinity is how attention is masked.
        bad = ~np.isfinite(values) if value in learned else np.isnan(values)
        count += int(np.count_nonzero(bad & (values != -np.inf) if node.op_type == "Add" else bad))
    message = f"{count:,} of its weights {'is' if count == 1 else 'are'} NaN or infinite"
    return WeightFinding(name_of(node), "non-finite", "error", message) if count else None


def _variances(norm: _BatchNorm, none_has_variance: bool) -> Iterator[WeightFinding]:
    name, channels = name_of(norm.node), norm.variance.size
    source = norm.node.inputs[0].producer() if norm.node.inputs[0] else None
    filters = None if source is None else filters_of(source)
    # Weight decay can kill a whole branch of a trained network; its variances are then rightly zero.
    is_dead = not norm.gain.any() or (filters is not None and np.abs(filters).max() < _DEAD)
    if not norm.variance.any() and (none_has_variance or (channels > 1 and not is_dead)):
        yield WeightFinding(name, "untrained", "error", "it is untrained: every batch-norm variance is zero")
    elif count := np.count_nonzero(norm.variance + norm.epsilon <= 0):
        message = f"variance plus epsilon is not positive in {count} of {channels} channels, so they give NaN"
        yield WeightFinding(name, "negative-variance", "error", message)
    elif count := np.count_nonzero(norm.variance < _NO_VARIANCE):
        yield WeightFinding(name, "zero-variance", "warning", f"zero variance in {count} of {channels} channels")


def _channel_ranges(node: ir.Node, filters: Array) -> Array:
    """Each output channel's largest weight, as it will be once a following batch norm is folded in."""
    ranges: Array = np.abs(filters).max(axis=1)
    norm = _batch_norm(sole_consumer(node.outputs[0]))
    if (
        norm
        and norm.gain.shape == ranges.shape
        and np.isfinite([norm.gain, norm.variance]).all()
        and norm.variance.any()
    ):
        ranges = ranges * np.abs(norm.gain)
    return ranges


def _channels(node: ir.Node, filters: Array) -> Iterator[WeightFinding]:
    ranges = _channel_ranges(node, filters)
    live = ranges[ranges > _DEAD * ranges.max()]
    if dead := ranges.size - live.size:
        message = f"dead channels, which ignore their input: {dead} of {ranges.size}"
        yield WeightFinding(name_of(node), "dead-channels", "warning", message)
    is_quantized = np.issubdtype(dtype_of(stored_form(node.inputs[1])), np.integer)
    if live.size and not is_quantized and (ratio := live.max() / np.median(live)) > _UNEVEN:
        message = f"its widest channel has {ratio:,.0f} times the median's range, which hurts INT8 with a shared scale"
        yield WeightFinding(name_of(node), "int8-range", "warning", message)


def _fp16_range(node: ir.Node, filters: Array | None) -> Iterator[WeightFinding]:
    arrays = [values for value in parameters_of(node) if (values := real_values(value)) is not None]
    stored = max((np.abs(values).max(initial=0, where=np.isfinite(values)) for values in arrays), default=0)
    folded = 0 if filters is None else _channel_ranges(node, filters).max()
    if max(stored, folded) > FP16_LARGEST:
        when = "" if stored >= folded else " once batch norm is folded in"
        message = f"a weight reaches {max(stored, folded):,.6g}{when}, past FP16's largest value of 65,504"
        yield WeightFinding(name_of(node), "fp16-range", "warning", message)


def _whole_network(model: Model, filled: list[bool], drawn: list[bool]) -> Iterator[WeightFinding]:
    if SEEDED in model.graph.metadata_props:
        yield WeightFinding(None, "seeded", "warning", "it has seeded weights, so its answers mean nothing")
    elif filled and not any(filled):
        yield WeightFinding(None, "untrained", "error", "it is untrained: every weight is zero")
    elif drawn and sum(drawn) >= _MOSTLY * len(drawn):
        message = f"it looks untrained: the weights of {sum(drawn)} of {len(drawn)} layers look freshly initialised"
        yield WeightFinding(None, "untrained", "warning", message)


def looks_drawn(filters: Array) -> bool | None:
    """Whether the weights, one row to a filter, pass for independent draws; None if they are too few to say.

    Training gives each filter and each input its own mean and strength, and makes neighbouring taps alike.
    """
    if filters.size < _FEWEST_VALUES:
        return None
    sample = filters[: max(2, _MOST_VALUES // filters.shape[1])].astype(np.float64)
    if sample.min() == sample.max():
        return True
    sample = (sample - sample.mean()) / sample.std()
    flat = sample.ravel()
    neighbours = abs(np.mean(flat[1:] * flat[:-1])) * flat.size**0.5
    spreads = [_excess_spread(rows) for moment in (sample, sample**2) for rows in (moment, moment.T)]
    return bool(max(neighbours, *spreads) < _CHANCE)


def _excess_spread(rows: Array) -> float:
    """How much more the rows' means differ than chance explains, in standard errors of a chi-squared statistic."""
    count, length = rows.shape
    if count < 2 or length < 2 or not rows.var():
        return 0.0
    ratio = rows.mean(axis=1).var(ddof=1) * length / rows.var()
    return float((ratio - 1) * ((count - 1) / 2) ** 0.5)
