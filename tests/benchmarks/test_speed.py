"""The benchmark's own logic. Nothing here depends on how long anything takes."""

import json
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest

from benchmarks import measure, workload
from benchmarks.engines import ENGINES, Engine
from benchmarks.measure import Row, Timing
from benchmarks.pnnx_rewrites import for_pnnx
from benchmarks.table import Results, markdown, means_of
from netkiln.ops.builder import GraphBuilder

from support import ROOT, assert_close


def scaling(factor):
    net = GraphBuilder("scaling")
    return workload.Workload(net.finish([net.op("Mul", net.input("x", (1, 3, 4, 4)), factor, name="y")]))


@pytest.fixture(autouse=True)
def no_pause(monkeypatch):
    monkeypatch.setattr(measure, "_PAUSE_SECONDS", 0)


def test_only_engines_that_match_are_timed_and_the_others_are_shown():
    def broken(*_):
        raise RuntimeError("no such layer")

    engines = [
        Engine("netkiln", "netkiln", "fp32", lambda *_: lambda x: [2.001 * x]),
        Engine("close", "peer", "fp32", lambda *_: lambda x: [2.001 * x]),
        Engine("nan", "peer", "fp32", lambda *_: lambda x: [np.nan * x]),
        Engine("broken", "peer", "fp32", broken),
    ]
    timings = measure.measure(scaling(2.0), engines, threads=1, rounds=1, seconds=0)
    assert [timing.problem for timing in timings.values()] == ["wrong", None, "wrong", "cannot run"]
    assert [name for name, timing in timings.items() if timing.ms] == ["close"]
    assert measure.lead_of(timings, engines) is None
    table = markdown(Results("a CPU", "fp32", {}, [Row("net", "main", 1, 1.0, timings)], []))
    assert "| wrong | cannot run | - |" in table
    assert "broken on net: RuntimeError: no such layer" in table


def test_an_inaccurate_int8_peer_is_still_timed():
    engines = [Engine(name, name, "int8", lambda *_: lambda x: [0.1 * x]) for name in ("netkiln", "peer")]
    ours, peer = measure.measure(scaling(2.0), engines, threads=1, rounds=1, seconds=0).values()
    assert (ours.problem, ours.ms, peer.problem, peer.ms is None) == ("wrong", None, "inaccurate", False)


def test_the_rewrites_for_pnnx_keep_the_outputs():
    random = np.random.default_rng(0)
    net = GraphBuilder("focus")
    x = net.input("x", (1, 3, 8, 8))
    corners = [
        net.op("Slice", x, *map(np.array, (start, [8, 8], [2, 3], [2, 2])), name="slice")
        for start in ([0, 0], [1, 0], [1, 1], [0, 1])
    ]
    x = net.op("Conv", net.op("Concat", *corners, name="focus", axis=1), random.normal(size=(4, 12, 1, 1)), name="conv")
    x = net.op("ConvTranspose", x, random.normal(size=(4, 2, 3, 3)), name="up", strides=[2, 2], pads=[0, 1, 1, 0])
    model = net.finish([x])
    rewritten = for_pnnx(model)
    assert [node.op_type for node in rewritten.graph][-4:] == ["SpaceToDepth", "Conv", "ConvTranspose", "Slice"]
    assert_close(workload.Workload(rewritten).expected[0], workload.Workload(model).expected[0])


def test_engines_take_turns_and_the_order_rotates():
    order = []
    measure.time_in_turn({name: lambda name=name: order.append(name) for name in "abc"}, rounds=2, seconds=0)
    assert "".join(order[::2]) == "abcbca"


def test_lead_is_over_the_fastest_peer_and_never_over_our_own_fp32():
    times = {"netkiln": 4.0, "netkiln FP32": 5.0, "ONNX Runtime": 12.0, "OpenVINO": 6.0, "ncnn": 7.0, "LiteRT": 8.0}
    assert measure.lead_of({name: Timing(ms) for name, ms in times.items()}, ENGINES["int8"]) == 1.5


def test_the_mean_is_geometric_and_says_how_many_networks_it_covers():
    (mean,) = means_of([Row("net", "main", 1, lead=lead) for lead in (0.5, 8.0, None)])
    assert (mean.lead, mean.worst, mean.measured, mean.networks) == (pytest.approx(2), 0.5, 2, 3)


def test_conversions_are_cached_by_content(monkeypatch, tmp_path):
    monkeypatch.setattr(workload, "user_cache_path", lambda _: tmp_path)
    calls = []
    first, again, other = (scaling(factor).converted("numpy", calls.append) for factor in (2.0, 2.0, 3.0))
    assert first == again != other
    assert len(calls) == 2


@pytest.mark.slow
@pytest.mark.skipif(not all(map(find_spec, ["openvino", "ncnn", "pnnx"])), reason="needs the bench extra")
def test_every_engine_matches_the_reference():
    command = [sys.executable, "-m", "benchmarks.speed", "--networks", "unet-4-bn", "--rounds", "0", "--json"]
    command += ["--engines", "netkiln", "onnxruntime", "openvino", "ncnn"]
    (row,) = json.loads(subprocess.check_output(command, cwd=ROOT))["rows"]
    assert [timing["error"] < 1e-4 for timing in row["engines"].values()] == [True] * 4
