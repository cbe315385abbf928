"""The files that the benchmarks write for peers give the network's outputs."""

from importlib.util import find_spec

import pytest

import netkiln
from benchmarks import workload
from benchmarks.engines import ENGINES
from benchmarks.measure import measure

from support.onnx_text import onnx_model, weights

pytestmark = pytest.mark.skipif(
    not all(map(find_spec, ["ai_edge_litert", "ncnn", "pnnx"])), reason="needs the bench extra"
)


def network():
    body = """
        a = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w); r = Relu(a); d = Conv<group=8, pads=[1,1,1,1]>(r, e);
        s = Sigmoid(d); j = Concat<axis=1>(r, s); c = Conv(j, k); y = Reshape(c, cells)
    """
    constants = {"w": weights(8, 3, 3, 3), "e": weights(8, 1, 3, 3), "k": weights(4, 16, 1, 1), "cells": [1, 4, 36]}
    return netkiln.load(onnx_model((1, 3, 12, 12), body, **constants))


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "limit"), [("fp32", 1e-5), ("int8", 0.05)])
def test_ncnn_and_litert_match_the_reference(precision, limit, monkeypatch, tmp_path):
    monkeypatch.setattr(workload, "user_cache_path", lambda _: tmp_path)
    engines = [engine for engine in ENGINES[precision] if engine.name in ("ncnn", "LiteRT")]
    timings = measure(workload.Workload(network()), engines, threads=1, rounds=0, seconds=0).values()
    assert [timing.reason for timing in timings] == [None, None]
    assert max(timing.error for timing in timings) < limit


def test_litert_transposes_only_for_the_output():
    from benchmarks.litert_graph import graph_of

    names = " ".join(operator.name for operator in graph_of(network()).operators)
    assert names == "PAD CONV_2D DEPTHWISE_CONV_2D LOGISTIC CONCATENATION CONV_2D RESHAPE TRANSPOSE"
