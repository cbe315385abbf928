"""What calibration measures: each channel's extremes and its histogram. Samples stream past once, and are not kept.

Even and odd samples are counted apart, so that a range fitted to one half can be tried on the other.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from netkiln.compress.int8.channels import ComputedTensor
from netkiln.compress.int8.known_ranges import read_only_by, useful_range
from netkiln.compress.int8.units import Bounds, Tensors, Unit
from netkiln.errors import DataError
from netkiln.model.graph import IR_VERSION, OPSET, Array, constant_of, dtype_of, name_of, shape_of
from netkiln.ops.evaluate import open_session
from netkiln.progress import Progress
from netkiln.tasks.samples import Sample

BINS = 128
_EDGES = np.linspace(0, 1, BINS + 1)
# A large map is thinned for its histogram, but never for its extremes: to the first in all, or the second a sample.
_COUNTED, _COUNTED_EACH = 2**22, 2**15
# A channel that was never active in calibration may be on other photos.
_LEAST_ACTIVE = 0.02
STEPS = 255
_TAIL = 1e-4
# The parts of the whole range that are tried.
_FRACTIONS = np.linspace(1, 0.15, 35)
_LARGEST_COPIED = 1024


@dataclass(frozen=True)
class Statistics:
    """Of one tensor, or of all in a row. The first axis is the half of the samples, and the second the channel."""

    low: Array
    high: Array
    # The share of elements in each bin between the channel's extremes. Zeros are left out, as every grid holds them.
    shares: Array

    @property
    def edges(self) -> Array:
        return _between(self.low.min(axis=0), self.high.max(axis=0), _EDGES)

    @property
    def centres(self) -> Array:
        return _between(self.low.min(axis=0), self.high.max(axis=0), _EDGES[1:] - 0.5 / BINS)

    @property
    def activity(self) -> Array:
        """The share of each channel's elements that are not zero."""
        return np.asarray(np.maximum(self.shares.sum(axis=(0, 2), dtype=np.float64), _LEAST_ACTIVE))

    def trimmed(self, clipping_weight: float) -> "Statistics":
        """With each channel's extremes moved in, as far as finer steps outweigh what is clipped."""
        edges, places = self.edges, np.arange(BINS + 1, dtype=np.float32)
        beyond = places[:-1, None] + 0.5 - places
        rounding = self.shares.sum(axis=2, keepdims=True) / (12 * STEPS**2)
        bounds = []
        for sign, widths in ((-1, BINS - places), (1, places)):
            errors = clipping_weight * self.shares @ np.square(np.maximum(sign * beyond, 0)) + rounding * widths**2
            best = np.take_along_axis(edges[None], errors.argmin(axis=2)[:, :, None], axis=2)[:, :, 0]
            bounds.append(np.where(rounding[:, :, 0] > 0, best, sign * np.inf))
        return Statistics(np.clip(bounds[0], self.low, 0), np.clip(bounds[1], 0, self.high), self.shares)

    def move_bounds(self, low: Array, high: Array) -> None:
        """Takes other extremes, and shares each bin out among the new ones. The outermost get what lies beyond."""
        old_low, old_high = self.low.min(axis=0), self.high.max(axis=0)
        new_low, new_high = low.min(axis=0), high.max(axis=0)
        self.low[:], self.high[:] = low, high
        moved = np.flatnonzero(((new_low != old_low) | (new_high != old_high)) & (old_high > old_low))
        if not moved.size:
            return
        ends = ((bound - old_low)[moved] * BINS / (old_high - old_low)[moved] for bound in (new_low, new_high))
        places = _between(next(ends), next(ends), _EDGES).clip(0, BINS)
        places[:, 0], places[:, -1] = 0, BINS
        bins = np.minimum(places.astype(np.intp), BINS - 1)
        shares, rest = self.shares[:, moved], bins + 1 - places
        bins += BINS * np.arange(len(moved))[:, None]
        below = shares.cumsum(axis=2, dtype=np.float64).reshape(2, -1).take(bins, axis=1)
        self.shares[:, moved] = np.maximum(np.diff(below - rest * shares.reshape(2, -1).take(bins, axis=1)), 0)

    def __getitem__(self, channels: Array) -> "Statistics":
        return Statistics(self.low[:, channels], self.high[:, channels], self.shares[:, channels])


def _between(low: Array, high: Array, fractions: Array) -> Array:
    return np.asarray(low[:, None] + (high - low)[:, None] * fractions)


def _empty(channels: int) -> Statistics:
    return Statistics(np.zeros((2, channels)), np.zeros((2, channels)), np.zeros((2, channels, BINS), np.float32))


def in_a_row(parts: Sequence[Statistics]) -> Statistics:
    return Statistics(*(np.concatenate([getattr(p, key) for p in parts], axis=1) for key in ("low", "high", "shares")))


class Runner:
    """Runs a unit in float, through ONNX Runtime."""

    def __init__(self, unit: Unit, constants: Tensors | None = None, also: ir.Value | None = None) -> None:
        """`constants` stand in for the unit's own. It `also` gives a tensor from inside the unit."""
        self.unit, self.inputs = unit, unit.inputs
        self.outputs = list(dict.fromkeys([*unit.outputs, *filter(None, [also])]))
        own = ((value, constant_of(value)) for node in unit.nodes for value in node.inputs if value)
        weights = {value: array for value, array in own if array is not None} | dict(constants or {})
        # Large weights are fed like inputs, so that the session holds no copy. Shapes and axes must be constants.
        # So must a convolution's weights, for its own layout, which is 1.5 to 8 times as fast.
        convolves = unit.kind == "product" and unit.head.op_type == "Conv"
        large = [value for value, array in weights.items() if array.size > _LARGEST_COPIED and array.dtype == "f4"]
        fed = [] if convolves else large
        self._weights = {name_of(value): weights.pop(value) for value in fed}
        graph = onnx.helper.make_graph(
            [ir.serde.serialize_node(node) for node in unit.nodes],
            f"layer {unit.name}",
            [_declared(value) for value in (*self.inputs, *fed)],
            [_declared(value) for value in self.outputs],
            [onnx.numpy_helper.from_array(array, name_of(value)) for value, array in weights.items()],
        )
        opsets = [onnx.helper.make_opsetid("", OPSET)]
        proto = onnx.helper.make_model(graph, ir_version=IR_VERSION, opset_imports=opsets)
        self._session = open_session(proto, optimize=convolves, lean=True)

    def __call__(self, tensors: Mapping[ir.Value, Array]) -> Tensors:
        feeds = {name_of(value): tensors[value] for value in self.inputs}
        return dict(zip(self.outputs, self._session.run(None, feeds | self._weights), strict=True))


def _declared(value: ir.Value) -> onnx.ValueInfoProto:
    element = onnx.helper.np_dtype_to_tensor_dtype(dtype_of(value))
    return onnx.helper.make_tensor_value_info(name_of(value), element, [None] * len(shape_of(value)))


def measure(
    inputs: Sequence[ir.Value],
    runners: Sequence[Runner],
    sources: Sequence[ComputedTensor],
    samples: Sequence[Sample],
    progress: Progress,
) -> dict[ir.Value, Statistics]:
    by_value = {source.value: source for source in sources}
    found = {source.value: _empty(len(source.numbers)) for source in sources}
    most = max(_COUNTED // len(samples), _COUNTED_EACH)
    for index, sample in enumerate(samples):
        progress("Measuring ranges", index, len(samples))
        for value, array in trace(runners, dict(zip(inputs, sample.inputs, strict=True))):
            if (source := by_value.get(value)) is None:
                continue
            entry, rows, half = found[value], source.rows(array), index % 2
            low, high = entry.low.copy(), entry.high.copy()
            low[half], high[half] = np.minimum(low[half], rows.min(axis=1)), np.maximum(high[half], rows.max(axis=1))
            if not math.isfinite(low.min() + high.max()):
                raise _not_finite(sample, source)
            entry.move_bounds(low, high)
            entry.shares[half] += _shares(rows, low.min(axis=0), high.max(axis=0), most, index) / len(samples)

    units = [runner.unit for runner in runners]
    for unit in (unit for unit in units if unit.kind == "table"):
        for entry in (found[value] for value in read_only_by(unit, units) if value in found):
            entry.move_bounds(*useful_range(unit, entry.low, entry.high))
    if len(samples) == 1:
        for entry in found.values():
            entry.low[1], entry.high[1] = entry.low[0], entry.high[0]
    return found


def _shares(rows: Array, low: Array, high: Array, most: int, turn: int) -> Array:
    # An odd stride does not fall in step with the rows of a map.
    stride = min(rows.size // most | 1, rows.shape[1])
    rows = rows[:, turn % stride :: stride]
    widths = np.maximum(high - low, 1e-30) / BINS
    bins = (rows - low.astype("f4")[:, None]) / widths.astype("f4")[:, None]
    places = (np.clip(bins, 0, BINS - 1).astype(np.intp) + 1) * (rows != 0)
    places += (BINS + 1) * np.arange(len(rows))[:, None]
    counts = np.bincount(places.ravel(), minlength=len(rows) * (BINS + 1)).reshape(len(rows), -1)
    return np.asarray(counts[:, 1:] / rows.shape[1], np.float32)


def _not_finite(sample: Sample, source: ComputedTensor) -> DataError:
    if source.unit is None:
        return DataError(f"calibration sample {sample.name} holds NaN or infinity", "Leave it out, or mend it.")
    return DataError(
        f"layer {source.unit.name} gives NaN or infinity in FP32, on calibration sample {sample.name}",
        "`netkiln check` traces it. Check the preprocessing first.",
    )


def minmax(shares: Array, edges: Array) -> Bounds:
    return float(edges[0]), float(edges[-1])


def percentile(shares: Array, edges: Array) -> Bounds:
    """Leaves out 0.01% of the values at each end."""
    below = np.concatenate([[0], np.cumsum(shares) / shares.sum()])
    low, high = edges[np.searchsorted(below, _TAIL, "right") - 1], edges[np.searchsorted(below, 1 - _TAIL)]
    return min(0, float(low)), max(0, float(high))


def mse(shares: Array, edges: Array) -> Bounds:
    """The least squared error, of clipping and rounding together."""
    lows, highs = edges[0] * _FRACTIONS, edges[-1] * _FRACTIONS
    errors = squared_errors((edges[1:] + edges[:-1]) / 2, shares, lows, highs)
    low, high = np.unravel_index(errors.argmin(), errors.shape)
    return float(lows[low]), float(highs[high])


def squared_errors(values: Array, weights: Array, lows: Array, highs: Array, clipping_weight: float = 1.0) -> Array:
    """The error for each pair of a lower and an upper bound."""

    def beyond(sign: int, bounds: Array) -> Array:
        outside = sign * values > (sign * bounds).min()
        return np.asarray(np.square(np.maximum(sign * (values[outside] - bounds[:, None]), 0)) @ weights[outside])

    rounding = weights.sum() * np.square((highs - lows[:, None]) / STEPS) / 12
    return np.asarray(rounding + clipping_weight * (beyond(-1, lows)[:, None] + beyond(1, highs)))


def kl(shares: Array, edges: Array) -> Bounds:
    """The least Kullback-Leibler divergence between the clipped histogram and its 256 levels."""
    limits = max(-edges[0], edges[-1]) * _FRACTIONS
    starts, stops = np.searchsorted(edges, -limits * (1 + 1e-9)), np.searchsorted(edges, limits * (1 + 1e-9)) - 1
    best = int(np.argmin([_divergence(shares, start, stop) for start, stop in zip(starts, stops, strict=True)]))
    return min(0, float(edges[starts[best]])), max(0, float(edges[stops[best]]))


def _divergence(shares: Array, start: int, stop: int) -> float:
    kept = shares[start:stop]
    if len(kept) <= STEPS or not kept.any():
        return np.inf
    clipped = kept.copy()
    clipped[[0, -1]] += shares[:start].sum(), shares[stop:].sum()
    levels, filled = np.arange(len(kept)) * (STEPS + 1) // len(kept), clipped > 0
    coarse = (np.bincount(levels, kept) / np.maximum(1, np.bincount(levels, filled)))[levels]
    p, q = clipped[filled] / clipped.sum(), np.maximum(coarse[filled] / kept.sum(), 1e-12)
    return float(p @ np.log(p / q))


# The four ways to choose where a histogram is clipped. Each takes the bins' shares and edges, and gives two bounds.
METHODS: dict[str, Callable[[Array, Array], Bounds]] = {
    "minmax": minmax,
    "percentile": percentile,
    "mse": mse,
    "kl": kl,
}


def trace(runners: Sequence[Runner], given: Mapping[ir.Value, Array]) -> Iterator[tuple[ir.Value, Array]]:
    """Yields what is given, then each unit's outputs. Holds only what is still to be read."""
    yield from given.items()
    live, readers = dict(given), Counter(value for runner in runners for value in runner.inputs)
    for runner in runners:
        results = runner(live)
        yield from results.items()
        readers.subtract(runner.inputs)
        live = {value: array for value, array in (live | results).items() if readers[value]}
