"""Random graphs in each precision, on a dirty arena. NETKILN_TEST_GRAPHS=FIRST:END chooses the slow tier's seeds."""

import os
from functools import lru_cache

import numpy as np
import onnx_ir as ir
import pytest

import netkiln
from netkiln.compiler import Goal
from netkiln.compiler.targets import TARGETS
from netkiln.engines.native import NativeEngine

from support import assert_close
from support.compiling import side_by_side
from support.onnx_text import run_onnx
from support.random_graphs import Graph

pytestmark = pytest.mark.filterwarnings("ignore::netkiln.NetkilnWarning")

HERE = [name for name, target in TARGETS.items() if target.runs_here]
SEEDS = range(*map(int, os.environ.get("NETKILN_TEST_GRAPHS", "10:20").split(":")))
NEAR_FLOAT = {"fp32": 1e-5, "fp16": 0.01, "bf16": 0.03, "int8": 0.1}
INT8_OPTIONS = ({}, {}, {"calibration": "minmax"}, {}, {"rescale": "double-shift"}, {}, {"rescale": "shift"})
# So many graphs share one run of the C compiler.
BATCH = 10
BATCHES = [range(3), *(pytest.param(SEEDS[n : n + BATCH], marks=pytest.mark.slow) for n in range(0, len(SEEDS), BATCH))]


@lru_cache(BATCH)
def drawn(seed):
    """A graph, its Model, samples to calibrate on, and ONNX Runtime's outputs for the first of them."""
    graph = Graph(seed)
    samples = graph.samples(16)
    return graph, netkiln.load(graph.proto), samples, run_onnx(graph.proto, *samples[0])


def run_compiled(models, inputs, seeds):
    """Each model's outputs. Batches take turns at the targets, the goals and the numbers of threads."""
    turn = seeds[0] // BATCH
    target, goal = HERE[-1 - turn % len(HERE)], Goal("size" if turn % 3 == 2 else "speed")
    engine = NativeEngine(side_by_side(models), 2 if turn % 11 in (3, 7) else 1, target=target, goal=goal)
    runs = []
    for dirt in (0xFF, 0x5A):  # NaN, and a large number
        engine._arena.fill(dirt)
        outputs = iter(engine(*(array for arrays in inputs for array in arrays)))
        runs.append([[next(outputs) for _ in model.output_shapes] for model in models])
    return zip(*runs, strict=True)


def assert_near(actual, expected, share):
    """The error's root mean square is within a share of the values', which count as at least 0.25."""
    error, size = (np.sqrt(np.mean(np.square(array))) for array in (actual - expected, expected))
    assert error <= share * max(size, 0.25), f"the error is {error:.3g}, in values of {size:.3g}"


def follows_floats(value):
    """Whether a layer of an INT8 Model's integer form computes in float on the way to this value."""
    node = value and value.producer()
    return bool(node) and (
        (value.dtype == ir.DataType.FLOAT and node.op_type != "DequantizeLinear")
        or any(map(follows_floats, node.inputs))
    )


def reduced(model, precision, samples, options):
    try:
        return netkiln.quantize(model, precision, samples, verify=False, **options)
    except netkiln.NetkilnError as error:
        assert "no layer that BF16 would make faster" in str(error)
        return model


def assert_right(precision, compiled, reference, exact, is_integer):
    if precision == "fp32":
        assert_close(compiled, exact, 1e-4)
    elif is_integer:
        np.testing.assert_array_equal(compiled, reference)
    else:
        assert_near(compiled, reference, 0.004)
    assert_near(reference, exact, NEAR_FLOAT[precision])


@pytest.mark.parametrize("precision", NEAR_FLOAT)
@pytest.mark.parametrize("seeds", BATCHES, ids=lambda seeds: f"{seeds.start}:{seeds.stop}")
def test_random_graphs_are_right(seeds, precision, monkeypatch):
    monkeypatch.setattr("netkiln.compress.bf16._LEAST_WIDTH", 1)  # These layers are narrow.
    graphs, models, samples, answers = zip(*map(drawn, seeds), strict=True)
    if precision != "fp32":
        how = INT8_OPTIONS[seeds[0] // BATCH % len(INT8_OPTIONS)] if precision == "int8" else {}
        models = [reduced(model, precision, own, how) for model, own in zip(models, samples, strict=True)]
    inputs, faults = [own[0] for own in samples], []
    results = run_compiled(models, inputs, seeds)
    for graph, model, given, exact, (first, again) in zip(graphs, models, inputs, answers, results, strict=True):
        engine = netkiln.compile(model, "reference")
        reference = engine(*given)
        for index, name in enumerate(graph.outputs):
            is_integer = precision == "int8" and not follows_floats(engine.integer.graph.outputs[index])
            try:
                np.testing.assert_array_equal(first[index], again[index], "the result depends on the arena")
                assert_right(precision, first[index], reference[index], exact[index], is_integer)
            except AssertionError as error:
                faults.append(f"output {name} of {graph}\n{error}")
    assert not faults, "\n\n".join(faults)
