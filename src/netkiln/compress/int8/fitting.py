"""Quantizes the weights layer by layer, each on what the quantized layers before it really give.

A bounded number of samples is held, at one cut through the network, both in float and quantized.
"""

import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from netkiln.compress.int8.pairs import excess_of, finest_units
from netkiln.compress.int8.ranges import Encoding
from netkiln.compress.int8.rounding import Patches, borne_out, halves_of, positions_of, round_filters
from netkiln.compress.int8.runner import Runner
from netkiln.compress.int8.units import Tensors, Unit, bias_slot
from netkiln.model.card import Quantization
from netkiln.model.graph import Array, attribute, constant_of, dtype_of, shape_of, sole_consumer
from netkiln.ops import ADDITIONS, flops
from netkiln.ops.weights import channel_axis, from_rows, input_channels, to_rows
from netkiln.passes.integer.epilogues import clip_bounds
from netkiln.passes.integer.grids import Grid, reachable_above
from netkiln.progress import Progress
from netkiln.tasks.samples import Sample

_FEWEST_POSITIONS = 8192
# Products and bias each keep within this, which leaves their sum within 32 bits.
_LARGEST_SUM = 2**29
# The shares of a filter's largest weight that its grid may end at, by the weights' bits.
_CLIPPINGS = {4: (1, 0.88, 0.77, 0.67, 0.58, 0.48, 0.38), 5: (1, 0.88, 0.75, 0.6), 6: (1, 0.8)}
# How many active positions a channel needs before its own correction counts for half.
_SURE_POSITIONS = 8
_TINY = 1e-20
# What the samples that are held may take, and may cost to pass through the network.
_HELD_BYTES, _HELD_FLOPS = 400 * 2**20, 1e12
_MOST_HELD, _FEWEST_HELD = 256, 4
_MOST_THREADS = 4


@dataclass(frozen=True)
class _Effort:
    # The most weights of a filter that are rounded together.
    longest: int
    # Output positions to fit on: for each weight of a filter, and in elements of input at the most.
    positions_per_weight: int
    most_elements: int


# With 8 bits the weights' own rounding is a small part of the error, and more effort gains nothing.
_FOR_FULL_WEIGHTS, _FOR_NARROW_WEIGHTS = _Effort(640, 12, 2**24), _Effort(4608, 32, 2**25)


@dataclass(frozen=True)
class Fitted:
    """Before its activation, a layer gives units * (rows @ (integers - zero) + bias), in true units."""

    rows: Array
    bias: Array
    units: Array
    # The power of the change that rounding makes to each channel.
    noise: Array


class _Seen:
    """What a layer meets and owes at a sample of its output's positions, gathered one sample at a time."""

    def __init__(self, unit: Unit, partner: ir.Value | None, samples: int, effort: _Effort) -> None:
        """`partner` is a tensor that the output is added to."""
        node, groups = unit.head, len(input_channels(unit.head))
        count, length = to_rows(node, np.asarray(constant_of(node.inputs[1]))).shape
        wanted = max(_FEWEST_POSITIONS, effort.positions_per_weight * length)
        wanted = min(wanted, effort.most_elements // max(groups * length, 2 * count))
        self._unit, self._partner = unit, partner
        self._each = int(np.clip(wanted // samples, 1, positions_of(node)))
        # The integers that the filters meet, less their zero point.
        self.inputs = np.empty((groups, length, self._each * samples), "f4")
        # The float layer's sums, and the error of the partner, which this layer may make up for.
        self.owed = np.empty((groups, count // groups, self._each * samples), "f4")
        self.added = np.zeros_like(self.owed) if partner else np.zeros((), "f4")

    def add(self, index: int, floats: Tensors, integers: Tensors, encodings: Mapping[ir.Value, Encoding]) -> None:
        node, (source,), shape = self._unit.head, self._unit.inputs, (*self.owed.shape[:2], self._each)
        random = np.random.default_rng(index)
        positions = np.sort(random.choice(positions_of(node), self._each, replace=False, shuffle=False))
        part, at_output = slice(index * self._each, (index + 1) * self._each), Patches(node, positions, of_output=True)
        met = Patches(node, positions)(integers[source], int(encodings[source].grid.zero))
        self.inputs[:, :, part] = met.reshape(*self.inputs.shape[:2], -1)
        self.owed[:, :, part] = at_output(floats[sums_of(self._unit)]).reshape(shape)
        if partner := self._partner:
            added = at_output(restore({partner: integers[partner]}, encodings)[partner])
            self.added[:, :, part] = added.reshape(shape)
            self.owed[:, :, part] += (at_output(floats[partner]) - added).reshape(shape)


def sums_of(unit: Unit) -> ir.Value:
    """A product with its bias, before any activation."""
    slot = bias_slot(unit.head)
    assert slot is not None
    return slot[0].outputs[0]


def channel_steps(node: ir.Node, value: ir.Value, steps: Array) -> Array:
    """One for each channel of a layer's input or output."""
    return np.broadcast_to(steps.ravel(), shape_of(value)[channel_axis(node)])


def shares_units(node: ir.Node) -> bool:
    """In a grouped transposed convolution, no one axis of the weights runs along the output's channels."""
    return node.op_type == "ConvTranspose" and attribute(node, "group", 1) > 1 and shape_of(node.inputs[1])[1] > 1


def _fit_layer(
    unit: Unit, seen: _Seen, last: ir.Node, encodings: Mapping[ir.Value, Encoding], settings: Quantization
) -> tuple[Fitted, Tensors]:
    """Also gives the weights and bias that do the same in float. `last` is the last layer that follows at once."""
    node, (source,), (output,), slot = unit.head, unit.inputs, unit.outputs, bias_slot(unit.head)
    assert slot is not None
    weights_value, bias_value = node.inputs[1], slot[0].inputs[slot[1]]
    assert weights_value is not None and bias_value is not None
    groups, rows = input_channels(node), to_rows(node, np.asarray(constant_of(weights_value)))
    steps = channel_steps(node, source, encodings[source].grid.scale)[groups]
    taps = rows.shape[1] // groups.shape[1]
    steps = np.repeat(steps, taps, axis=1).astype("f4")[:, None]
    filters = rows.reshape(len(groups), -1, rows.shape[1]) * steps
    bias = np.asarray(constant_of(bias_value), np.float64).reshape(len(groups), -1)
    if output in encodings:
        output_steps = channel_steps(node, output, encodings[output].grid.scale).reshape(bias.shape)
    else:
        output_steps = np.maximum(np.abs(seen.owed).max(axis=2), np.abs(bias)) / 255 + _TINY
        if shares_units(node):
            # Floats have no gain that could make up for units that differ between the groups.
            output_steps = np.broadcast_to(output_steps.max(axis=0), bias.shape)

    means = seen.inputs.mean(axis=2, keepdims=True, dtype=np.float64)
    seen.inputs -= means.astype("f4")
    level, varying, missing = bias + (filters @ means)[:, :, 0], filters @ seen.inputs, seen.owed
    missing -= level[:, :, None].astype("f4")
    missing -= varying
    high = 2 ** (settings.weight_bits - 1) - 1
    low = -high if settings.weight_bits == 8 else -high - 1
    whole = np.maximum(filters.max(axis=2) / high, filters.min(axis=2) / low)
    whole = np.maximum(whole, finest_units(filters, taps))
    clippings = (1,) if shares_units(node) else _CLIPPINGS.get(settings.weight_bits, (1,))
    offered = np.stack([_workable(node, whole * part, filters, bias, output_steps, settings) for part in clippings])
    rounded, units, change = round_filters(filters, offered, seen.inputs, missing, low, high, _effort(settings).longest)
    if (excess := excess_of(rounded, taps)).any():
        rounded -= excess
        change -= (excess * units[:, :, None]).astype("f4") @ seen.inputs

    varying += change
    missing -= change
    rectified = (bounds := clip_bounds(last)) is not None and bounds[0] == 0
    active = varying + missing / 2 + seen.added > -level[:, :, None].astype("f4") if rectified else None
    stretches = rectified and settings.rescale == "fixed" and not shares_units(node)
    gains, shifts = _correction(varying, missing, active, output_steps, stretches=stretches)
    units = units * gains
    sums = np.rint((level + shifts) / units - (rounded @ means)[:, :, 0]).clip(-2 * _LARGEST_SUM, 2 * _LARGEST_SUM)

    real = (rounded * units.astype("f4")[:, :, None] / steps).reshape(rows.shape)
    constants = {
        weights_value: np.ascontiguousarray(from_rows(node, real)),
        bias_value: (sums * units).astype("f4").ravel(),
    }
    noise = np.square(change).mean(axis=2).ravel()
    return Fitted(rounded.reshape(rows.shape), sums.astype(np.int32).ravel(), units.ravel(), noise), constants


def _effort(settings: Quantization) -> _Effort:
    return _FOR_FULL_WEIGHTS if settings.weight_bits == 8 else _FOR_NARROW_WEIGHTS


def _partner(unit: Unit, ready: Tensors) -> tuple[ir.Value | None, ir.Node]:
    """The tensor that a product's sums are added to, if that is ready, and the last layer that follows at once."""
    (output,), add = unit.outputs, sole_consumer(unit.outputs[0])
    if add is None or add.op_type not in ADDITIONS or output is not sums_of(unit):
        return None, unit.nodes[-1]
    other = add.inputs[int(add.inputs[0] is output)]
    if other is None or other not in ready or shape_of(other) != shape_of(output):
        return None, unit.nodes[-1]
    return other, sole_consumer(add.outputs[0]) or add


def _correction(
    given: Array, lacking: Array, active: Array | None, steps: Array, *, stretches: bool
) -> tuple[Array, Array]:
    """A gain and a shift that restore each channel's spread and mean, where it is `active`.

    Least squares pulls an output towards its mean, which behind a ReLU wipes out the rare peaks that it lets through.
    """
    weights = np.ones_like(given) if active is None else active.astype("f4")
    totals = weights.sum(axis=2) + _SURE_POSITIONS * (active is not None)
    middle = given + lacking / 2
    centres = np.einsum("gop,gop->go", weights, middle) / np.maximum(1, weights.sum(axis=2))
    middle -= centres[:, :, None]
    spreads = np.einsum("gop,gop,gop->go", weights, middle, middle) / np.maximum(1, weights.sum(axis=2))
    spreads = np.sqrt(spreads) + steps

    def estimate(factors: Array) -> Array:
        # Scaled by the root of the count, so that channels with few active positions do not drown the others.
        halves = (factors[:, :, half] * lacking[:, :, half] for half in halves_of(given.shape[2]))
        roots = np.sqrt(totals)
        return np.asarray(borne_out(*(2 * half.sum(axis=2) / roots / spreads for half in halves)) / roots)

    stretch = estimate(weights * middle / spreads[:, :, None].astype("f4")).clip(-0.3, 0.5) if stretches else 0 * steps
    return 1 + stretch, estimate(weights) * spreads - stretch * centres


def _workable(
    node: ir.Node, units: Array, filters: Array, bias: Array, output_steps: Array, settings: Quantization
) -> Array:
    """Units coarse enough that no sum overflows, that the rescale mode can apply, and that the file can hold."""
    reach = np.maximum(255 * np.abs(filters).sum(axis=2), np.abs(bias))
    # A dead filter has no size to go by, and a tiny one beside a large bias must not set the bias's unit.
    factors = np.maximum(np.maximum(units, reach / _LARGEST_SUM) / output_steps, 2.0**-21 / math.sqrt(filters.shape[2]))
    if shares_units(node):
        factors = np.broadcast_to(factors.max(axis=0), factors.shape)
    return np.asarray(reachable_above(factors, settings.rescale) * output_steps)


def fit_weights(
    inputs: Sequence[ir.Value],
    runners: Sequence[Runner],
    encodings: Mapping[ir.Value, Encoding],
    samples: Sequence[Sample],
    settings: Quantization,
    progress: Progress,
) -> dict[Unit, Fitted]:
    cost = 1 + sum(flops(runner.unit.head) for runner in runners if runner.unit.kind == "product")
    affordable = min(_HELD_BYTES // _bytes_held(runners), int(_HELD_FLOPS / cost))
    count = min(len(samples), _MOST_HELD, max(_FEWEST_HELD, affordable))
    exact = [dict(zip(inputs, samples[n * len(samples) // count].inputs, strict=True)) for n in range(count)]
    stored = [store(tensors, encodings) for tensors in exact]
    readers = Counter(value for runner in runners for value in runner.inputs)
    fitted: dict[Unit, Fitted] = {}
    last = max((index for index, runner in enumerate(runners) if runner.unit.kind == "product"), default=-1)

    def pass_floats(runner: Runner, seen: _Seen | None, number: int) -> None:
        exact[number] |= runner(exact[number])
        if seen:
            seen.add(number, exact[number], stored[number], encodings)
        _forget_unread(exact[number], readers)

    def pass_integers(runner: Runner, integers: Tensors) -> None:
        integers |= store(runner(restore({value: integers[value] for value in runner.inputs}, encodings)), encodings)
        _forget_unread(integers, readers)

    # Each sample has tensors and positions of its own, so the count of threads changes no result.
    with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as pool:
        for index, runner in enumerate(runners[: last + 1]):
            progress("Fitting weights", index, last + 1)
            unit, seen = runner.unit, None
            readers.subtract(runner.inputs)
            if unit.kind == "product":
                partner, follower = _partner(unit, exact[0])
                seen, runner = _Seen(unit, partner, count, _effort(settings)), Runner(unit, also=sums_of(unit))
            list(pool.map(partial(pass_floats, runner, seen), range(count)))
            if seen:
                fitted[unit], constants = _fit_layer(unit, seen, follower, encodings, settings)
                runner, seen = Runner(unit, constants), None
            list(pool.map(partial(pass_integers, runner), stored))
    return fitted


def _forget_unread(tensors: Tensors, readers: Counter[ir.Value]) -> None:
    for value in [value for value in tensors if not readers[value]]:
        del tensors[value]


def store(tensors: Tensors, encodings: Mapping[ir.Value, Encoding]) -> Tensors:
    def integers(array: Array, grid: Grid) -> Array:
        steps = np.asarray(array / grid.scale.astype("f4"))
        np.rint(steps, out=steps)
        steps += np.float32(grid.zero)
        return np.asarray(np.clip(steps, 0, np.iinfo(grid.dtype).max, out=steps), grid.dtype)

    return {value: integers(a, encodings[value].grid) if value in encodings else a for value, a in tensors.items()}


def restore(tensors: Tensors, encodings: Mapping[ir.Value, Encoding]) -> Tensors:
    def real(array: Array, grid: Grid) -> Array:
        steps = array.astype("f4")
        steps -= np.float32(grid.zero)
        steps *= grid.scale.astype("f4")
        return steps

    return {value: real(a, encodings[value].grid) if value in encodings else a for value, a in tensors.items()}


def _bytes_held(runners: Sequence[Runner]) -> int:
    """The most that one sample takes between two units."""
    live: dict[ir.Value, int] = {}
    most = 1
    for runner in reversed(runners):
        live = {value: size for value, size in live.items() if value not in runner.outputs}
        live |= {value: math.prod(shape_of(value)) * (dtype_of(value).itemsize + 1) for value in runner.inputs}
        most = max(most, sum(live.values()))
    return most
