"""Quantizes the weights layer by layer, each on what the quantized layers before it really give.

A bounded number of samples is held, at one cut through the network, both in float and quantized.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from netkiln.compress.int8.ranges import Encoding
from netkiln.compress.int8.rounding import Patches, borne_out, halves_of, positions_of, round_filters
from netkiln.compress.int8.statistics import Runner
from netkiln.compress.int8.units import Tensors, Unit, bias_slot
from netkiln.model.card import Quantization
from netkiln.model.graph import Array, attribute, constant_of, dtype_of, shape_of, sole_consumer
from netkiln.ops import ADDITIONS, CONVOLUTIONS
from netkiln.ops.weights import channel_axis, from_rows, input_channels, to_rows
from netkiln.passes.integer.grids import Grid, reachable_above
from netkiln.passes.integer.products import clip_bounds
from netkiln.progress import Progress
from netkiln.tasks.samples import Sample

# Output positions to fit on: for each weight of a filter, at the least, and in elements of input at the most.
_POSITIONS_PER_WEIGHT, _FEWEST_POSITIONS, _MOST_ELEMENTS = 32, 8192, 2**25
# Products and bias each keep within this, which leaves their sum within 32 bits.
_LARGEST_SUM = 2**29
# The shares of a filter's largest weight that its grid may end at, by the weights' bits.
_CLIPPINGS = {4: (1, 0.88, 0.77, 0.67, 0.58, 0.48, 0.38), 5: (1, 0.88, 0.75, 0.6), 6: (1, 0.8)}
# How many active positions a channel needs before its own correction counts for half.
_SURE_POSITIONS = 8
_HELD_BYTES = 400 * 2**20
_MOST_HELD, _FEWEST_HELD = 256, 4


@dataclass(frozen=True)
class Fitted:
    """Before its activation, a layer gives units * (rows @ (integers - zero) + bias), in true units."""

    rows: Array
    bias: Array
    units: Array
    # The power of the change that rounding makes to each channel.
    noise: Array
    # The weights and bias that do the same in float.
    constants: dict[ir.Value, Array]


@dataclass(frozen=True)
class _Seen:
    """At a sample of positions: the integers that the filters meet, less their zero point, and what they owe."""

    inputs: Array
    # What the output lacks, because of the error in the input and in a tensor that it is added to.
    missing: Array
    # That tensor.
    added: Array


def channel_steps(node: ir.Node, value: ir.Value, steps: Array) -> Array:
    """One for each channel of a layer's input or output."""
    return np.broadcast_to(steps.ravel(), shape_of(value)[channel_axis(node)])


def shares_units(node: ir.Node) -> bool:
    """In a grouped transposed convolution, no one axis of the weights runs along the output's channels."""
    return node.op_type == "ConvTranspose" and attribute(node, "group", 1) > 1 and shape_of(node.inputs[1])[1] > 1


def fit_layer(
    unit: Unit, held: Sequence[tuple[Tensors, Tensors]], encodings: Mapping[ir.Value, Encoding], settings: Quantization
) -> Fitted:
    """`held` has each sample's tensors, in float and as integers."""
    node, (source,), (output,), slot = unit.head, unit.inputs, unit.outputs, bias_slot(unit.head)
    assert slot is not None
    weights_value, bias_value = node.inputs[1], slot[0].inputs[slot[1]]
    assert weights_value is not None and bias_value is not None
    groups, rows = input_channels(node), to_rows(node, np.asarray(constant_of(weights_value)))
    steps = channel_steps(node, source, encodings[source].grid.scale)[groups]
    steps = np.repeat(steps, rows.shape[1] // groups.shape[1], axis=1).astype("f4")[:, None]
    filters = rows.reshape(len(groups), -1, rows.shape[1]) * steps
    bias = np.asarray(constant_of(bias_value), np.float64).reshape(len(groups), -1)
    output_steps = channel_steps(node, output, encodings[output].grid.scale).reshape(bias.shape)

    partner, last = _partner(unit, held[0][0], encodings)
    seen = _observe(unit, filters, partner, held, encodings)
    means = seen.inputs.mean(axis=2, keepdims=True, dtype=np.float64)
    seen.inputs[:] -= means.astype("f4")
    high = 2 ** (settings.weight_bits - 1) - 1
    low = -high if settings.weight_bits == 8 else -high - 1
    whole = np.maximum(filters.max(axis=2) / high, filters.min(axis=2) / low)
    clippings = (1,) if shares_units(node) else _CLIPPINGS.get(settings.weight_bits, (1,))
    offered = np.stack([_workable(node, whole * part, filters, bias, output_steps, settings) for part in clippings])
    rounded, units = round_filters(filters, offered, seen.inputs, seen.missing, low, high)

    change = (rounded * units.astype("f4")[:, :, None] - filters) @ seen.inputs
    level = bias + (filters @ means)[:, :, 0]
    varying = filters @ seen.inputs + change
    rectified = (bounds := clip_bounds(last)) is not None and bounds[0] == 0
    active = (
        varying + (seen.missing - change) / 2 + level[:, :, None].astype("f4") + seen.added > 0 if rectified else None
    )
    stretches = rectified and settings.rescale == "fixed" and not shares_units(node)
    gains, shifts = _correction(varying, seen.missing - change, active, output_steps, stretches=stretches)
    units = units * gains
    sums = np.rint((level + shifts) / units - (rounded @ means)[:, :, 0]).clip(-2 * _LARGEST_SUM, 2 * _LARGEST_SUM)

    real = (rounded * units.astype("f4")[:, :, None] / steps).reshape(rows.shape)
    constants = {
        weights_value: np.ascontiguousarray(from_rows(node, real)),
        bias_value: (sums * units).astype("f4").ravel(),
    }
    noise = np.square(change).mean(axis=2).ravel()
    return Fitted(rounded.reshape(rows.shape), sums.astype(np.int32).ravel(), units.ravel(), noise, constants)


def _partner(unit: Unit, ready: Tensors, encodings: Mapping[ir.Value, Encoding]) -> tuple[ir.Value | None, ir.Node]:
    """The tensor that a convolution's output is added to, if that is ready, and the last layer that follows at once."""
    (output,), add = unit.outputs, sole_consumer(unit.outputs[0])
    if add is None or add.op_type not in ADDITIONS or unit.nodes[-1].op_type not in CONVOLUTIONS:
        return None, unit.nodes[-1]
    other = add.inputs[int(add.inputs[0] is output)]
    if other is None or other not in ready or other not in encodings or shape_of(other) != shape_of(output):
        return None, unit.nodes[-1]
    return other, sole_consumer(add.outputs[0]) or add


def _observe(
    unit: Unit,
    filters: Array,
    partner: ir.Value | None,
    held: Sequence[tuple[Tensors, Tensors]],
    encodings: Mapping[ir.Value, Encoding],
) -> _Seen:
    node, (source,), (groups, count, length) = unit.head, unit.inputs, filters.shape
    wanted = max(_FEWEST_POSITIONS, _POSITIONS_PER_WEIGHT * length)
    wanted = min(wanted, _MOST_ELEMENTS // (groups * max(length, 4 * count)))
    each = int(np.clip(wanted // len(held), 1, positions_of(node)))
    seen = _Seen(*(np.zeros((groups, size, each * len(held)), "f4") for size in (length, count, count)))
    random = np.random.default_rng(0)

    def both(value: ir.Value, index: int, gather: Patches) -> tuple[Array, Array, Array]:
        """Gathered: the integers less their zero point, what they lack in steps, and the step of each row."""
        (floats, integers), grid = held[index], encodings[value].grid
        stored = gather(integers[value], int(grid.zero))
        steps = np.repeat(channel_steps(node, value, grid.scale), len(stored) // shape_of(value)[channel_axis(node)])
        steps = steps.astype("f4")[:, None]
        return stored, gather(floats[value]) / steps - stored, steps

    for index in range(len(held)):
        positions = np.sort(random.choice(positions_of(node), each, replace=False, shuffle=False))
        part = slice(index * each, (index + 1) * each)
        stored, lacking, _ = both(source, index, Patches(node, positions))
        seen.inputs[:, :, part] = stored.reshape(groups, length, -1)
        seen.missing[:, :, part] = filters @ lacking.reshape(groups, length, -1)
        if partner is not None:
            stored, lacking, steps = both(partner, index, Patches(node, positions, of_output=True))
            seen.added[:, :, part] = (stored * steps).reshape(groups, count, -1)
            seen.missing[:, :, part] += (lacking * steps).reshape(groups, count, -1)
    return seen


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
    count = min(len(samples), _MOST_HELD, max(_FEWEST_HELD, _HELD_BYTES // _bytes_held(runners)))
    exact = [dict(zip(inputs, samples[n * len(samples) // count].inputs, strict=True)) for n in range(count)]
    stored = [store(tensors, encodings) for tensors in exact]
    readers = Counter(value for runner in runners for value in runner.inputs)
    fitted: dict[Unit, Fitted] = {}
    last = max((index for index, runner in enumerate(runners) if runner.unit.kind == "product"), default=-1)
    for index, runner in enumerate(runners[: last + 1]):
        progress("Fitting weights", index, last + 1)
        unit, quantized = runner.unit, runner
        if unit.kind == "product":
            fitted[unit] = fit_layer(unit, list(zip(exact, stored, strict=True)), encodings, settings)
            quantized = Runner(unit, fitted[unit].constants)
        readers.subtract(runner.inputs)
        for floats, integers in zip(exact, stored, strict=True):
            floats |= runner(floats)
            integers |= store(
                quantized(restore({value: integers[value] for value in runner.inputs}, encodings)), encodings
            )
            for value in [value for value in floats if not readers[value]]:
                del floats[value], integers[value]
    return fitted


def store(tensors: Tensors, encodings: Mapping[ir.Value, Encoding]) -> Tensors:
    def integers(array: Array, grid: Grid) -> Array:
        steps = np.rint(array / grid.scale.astype("f4")) + np.float32(grid.zero)
        return np.asarray(np.clip(steps, 0, np.iinfo(grid.dtype).max), grid.dtype)

    return {value: integers(a, encodings[value].grid) if value in encodings else a for value, a in tensors.items()}


def restore(tensors: Tensors, encodings: Mapping[ir.Value, Encoding]) -> Tensors:
    def real(array: Array, grid: Grid) -> Array:
        return np.asarray((array.astype("f4") - np.float32(grid.zero)) * grid.scale.astype("f4"))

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
