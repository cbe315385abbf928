"""Depth-first rows change no result, and meet a budget of memory."""

import cProfile
import pstats
import re
from dataclasses import replace

import numpy as np
import pytest

import netkiln
from netkiln.compiler import Goal, choose_kernels, lower_model, make_plan, place
from netkiln.compiler.emit import emit_artifact
from netkiln.compiler.schedule import chains
from netkiln.compiler.schedule.memory import lifetimes
from netkiln.compiler.targets import find_target
from netkiln.engines.native import NativeEngine
from netkiln.errors import UsageError

from support import assert_close, odd_layers
from support.compiling import SEED, kernels_of, preferring
from support.onnx_text import onnx_model, run_onnx, weights
from support.small_networks import mobile, mobile_model, photos

HOST = find_target("host")


def links(plan):
    return max(len(step.call.chain.links) if step.call.chain else 1 for step in plan.steps)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_the_smallest_plan_gives_the_same_answers_on_any_number_of_threads(precision):
    model, (x,) = mobile_model(precision), photos(1)[1]
    engines = [NativeEngine(model, threads, goal=Goal("size")) for threads in (1, 2, 3, 7)]
    plan = engines[0].plan
    assert links(plan) >= 6
    assert plan.arena_bytes() < 0.6 * make_plan(model, HOST, fuse=True).arena_bytes()
    expected = netkiln.compile(model, "reference")(x)[0] if precision == "int8" else run_onnx(mobile(), x)[0]
    assert_close(engines[0](x)[0], expected, {"fp32": 1e-5, "fp16": 1e-2, "int8": 0}[precision])
    for engine in engines[1:]:
        np.testing.assert_array_equal(engine(x)[0], engines[0](x)[0])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_odd_chains_match_in_strips_of_any_height(seed):
    (proto,) = odd_layers.seeded(odd_layers.tower, 1, 3 * SEED + seed)
    model = netkiln.load(proto)
    x, context, target = weights(*model.input_shapes["x"]), lower_model(model), find_target("portable")
    steps = choose_kernels(context, target, Goal(), lean=True)
    steps = [replace(step, call=replace(step.call, cycles=1e6)) for step in steps]  # Worth any number of threads.
    assert chains.can_join(steps, range(len(steps) - 1), lifetimes(steps))
    for chunk_bytes in (0, 1000):
        plan = place(context, target, [chains.join(steps[:-1], chunk_bytes, exact=True)[0], steps[-1]])
        for threads in (1, 3, 64):
            engine = NativeEngine(model, threads, artifact=emit_artifact(plan, "net"))
            assert_close(engine(x)[0], run_onnx(proto, x)[0], 2e-5)


@pytest.mark.slow
def test_large_tensors_roll_through_line_buffers_for_speed():
    proto, (x,) = mobile(403, 160), photos(1, 403, 160)[1]
    alone, shared = (netkiln.compile(netkiln.load(proto), threads=threads) for threads in (1, 5))
    assert links(alone.plan) >= 3
    assert_close(alone(x)[0], run_onnx(proto, x)[0], 2e-5)
    np.testing.assert_array_equal(shared(x)[0], alone(x)[0])


def test_a_budget_is_met_at_the_least_cost_or_refused_with_one_that_works():
    model = mobile_model()
    with pytest.raises(UsageError, match=r"peak is at .*(stem|expand|depthwise)") as refusal:
        make_plan(model, HOST, Goal(ram=1000))
    smallest = int(re.search(r"ram=(\d+)", str(refusal.value))[1])
    with pytest.raises(UsageError):
        make_plan(model, HOST, Goal(ram=smallest - 1))
    fastest = make_plan(model, HOST)
    budgets = (smallest, (smallest + fastest.arena_bytes()) // 2, fastest.arena_bytes())
    plans = [make_plan(model, HOST, Goal(ram=budget)) for budget in budgets]
    assert all(plan.arena_bytes() <= budget for plan, budget in zip(plans, budgets, strict=True))
    assert links(plans[0]) > links(plans[1]) > links(plans[2]) == 1


@pytest.mark.slow
def test_planning_for_size_takes_work_in_proportion_to_the_depth():
    def calls(blocks):
        lines = [f"c{n} = Conv<pads=[1,1,1,1]>(x{n}, w); x{n + 1} = Add(c{n}, x{n})" for n in range(blocks)]
        body = f"x0 = Tanh(x); {'; '.join(lines)}; y = Tanh(x{blocks})"
        model = netkiln.load(onnx_model((1, 4, 32, 8), body, w=weights(4, 4, 3, 3)))
        with cProfile.Profile() as profile:
            make_plan(model, find_target("portable"), Goal("size"))
        return pstats.Stats(profile).total_calls

    assert calls(100) < 20 * calls(10)


@pytest.mark.slow
def test_arithmetic_works_in_place():
    proto = onnx_model((1, 16, 8, 8), "a = Tanh(x); b = Mul(a, a); c = Sub(b, x); y = ReduceMax(c)")
    engine, x = netkiln.compile(netkiln.load(proto), fuse=False), weights(1, 16, 8, 8)
    assert "elementwise" in kernels_of(engine.plan)
    assert engine.plan.activation_bytes == x.nbytes
    assert_close(engine(x)[0], run_onnx(proto, x)[0], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize(("pad", "form"), [(1, "F(4"), (3, "parts")])
def test_winograd_runs_in_chains_on_whole_tiles(precision, pad, form):
    body = f"a = Conv<pads=[{pad},0,{pad},0]>(x, w); b = Conv<pads=[0,1,0,1]>(a, k);"
    body += f"c = Conv<pads=[{pad},1,{pad},1]>(b, v); y = Add(c, a)"
    shapes = {"w": (32, 32, 2 * pad + 1, 1), "k": (32, 32, 1, 3), "v": (32, 32, 2 * pad + 1, 3)}
    constants = {name: weights(*shape) / 8 for name, shape in shapes.items()}
    proto, x = onnx_model((1, 32, 401, 45), body, **constants), weights(1, 32, 401, 45)
    model = (
        netkiln.load(proto) if precision == "fp32" else netkiln.quantize(netkiln.load(proto), "int8", [x], verify=False)
    )
    # The longest chain is made here, since whether the planner finds it worth while depends on the CPU.
    context = lower_model(model)
    steps = choose_kernels(context, HOST, preferring(model, "host", form))
    spans = (range(start, stop) for stop in range(len(steps) + 1) for start in range(stop))
    span = max((span for span in spans if chains.can_join(steps, span, lifetimes(steps))), key=len)
    steps[span.start : span.stop] = [chains.join(steps[span.start : span.stop], 32 * 1024, exact=True)[0]]
    library = emit_artifact(place(context, HOST, steps), "net")
    alone, shared = (NativeEngine(model, threads, artifact=library) for threads in (1, 5))
    chained = {call.kernel for step in alone.plan.steps if step.call.chain for call in step.call.parts()}
    assert any("winograd" in kernel for kernel in chained) or HOST.lanes == 1
    assert_close(alone(x)[0], netkiln.compile(model, "reference")(x)[0], 2e-5 * (precision == "fp32"))
    np.testing.assert_array_equal(shared(x)[0], alone(x)[0])
