"""Quantizes the weights layer by layer, each on what the quantized layers before it really give.

A bounded number of samples is held, at one cut through the network, both in float and quantized.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from netkiln.compress.int8.layer_fit import Fitted, fit_layer
from netkiln.compress.int8.ranges import Choice
from netkiln.compress.int8.runner import Runner, Tensors
from netkiln.compress.int8.units import Unit
from netkiln.model.card import Quantization
from netkiln.model.graph import Array, dtype_of, shape_of
from netkiln.passes.integer.grids import Grid
from netkiln.progress import Progress
from netkiln.tasks.samples import Sample

_HELD_BYTES = 400 * 2**20
_MOST_HELD, _FEWEST_HELD = 256, 4


def fit_weights(
    inputs: Sequence[ir.Value],
    runners: Sequence[Runner],
    choices: Mapping[ir.Value, Choice],
    samples: Sequence[Sample],
    settings: Quantization,
    progress: Progress,
) -> dict[Unit, Fitted]:
    count = min(len(samples), _MOST_HELD, max(_FEWEST_HELD, _HELD_BYTES // _bytes_held(runners)))
    exact = [dict(zip(inputs, samples[n * len(samples) // count].inputs, strict=True)) for n in range(count)]
    stored = [store(tensors, choices) for tensors in exact]
    readers = Counter(value for runner in runners for value in runner.inputs)
    fitted: dict[Unit, Fitted] = {}
    last = max((index for index, runner in enumerate(runners) if runner.unit.kind == "product"), default=-1)
    for index, runner in enumerate(runners[: last + 1]):
        progress("Fitting weights", index, last + 1)
        unit, quantized = runner.unit, runner
        if unit.kind == "product":
            fitted[unit] = fit_layer(unit, list(zip(exact, stored, strict=True)), choices, settings)
            quantized = Runner(unit, fitted[unit].constants)
        readers.subtract(runner.inputs)
        for floats, integers in zip(exact, stored, strict=True):
            floats |= runner(floats)
            integers |= store(quantized(restore({value: integers[value] for value in runner.inputs}, choices)), choices)
            for value in [value for value in floats if not readers[value]]:
                del floats[value], integers[value]
    return fitted


def store(tensors: Tensors, choices: Mapping[ir.Value, Choice]) -> Tensors:
    def integers(array: Array, grid: Grid) -> Array:
        steps = np.rint(array / grid.scale.astype("f4")) + np.float32(grid.zero)
        return np.asarray(np.clip(steps, 0, np.iinfo(grid.dtype).max), grid.dtype)

    return {value: integers(a, choices[value].grid) if value in choices else a for value, a in tensors.items()}


def restore(tensors: Tensors, choices: Mapping[ir.Value, Choice]) -> Tensors:
    def real(array: Array, grid: Grid) -> Array:
        return np.asarray((array.astype("f4") - np.float32(grid.zero)) * grid.scale.astype("f4"))

    return {value: real(a, choices[value].grid) if value in choices else a for value, a in tensors.items()}


def _bytes_held(runners: Sequence[Runner]) -> int:
    """The most that one sample takes between two units."""
    live: dict[ir.Value, int] = {}
    most = 1
    for runner in reversed(runners):
        live = {value: size for value, size in live.items() if value not in runner.outputs}
        live |= {value: math.prod(shape_of(value)) * (dtype_of(value).itemsize + 1) for value in runner.inputs}
        most = max(most, sum(live.values()))
    return most
