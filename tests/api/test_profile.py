import json
from collections import Counter

import numpy as np
import pytest

import netkiln
from netkiln.compiler import make_plan
from netkiln.compiler.targets import find_target
from netkiln.engines.native import NativeEngine
from netkiln.ops.builder import GraphBuilder
from netkiln.profiling.layers import layer_profiles

from support.compiling import preferring
from support.onnx_text import onnx_model, weights
from support.toys import color_segmenter, noise, save

# NCSDK's MFLOPs for the U-Net of width 8. It gives the transposed convolutions 0.
NCSDK = {
    **{f"conv2d_{number}": 18.9 for number in range(1, 18, 2)},
    **{f"conv2d_{number}": 9.4 for number in range(2, 10, 2)},
    **{f"conv2d_{number}": 37.7 for number in range(10, 18, 2)},
    "conv2d": 7.1,
    "max_pooling2d/MaxPool": 0.1,
    "output": 0.8,
}


def test_a_path_in_place_of_a_model_is_named():
    with pytest.raises(netkiln.NetkilnError, match="takes a Model, not a str"):
        netkiln.profile("model.onnx")


@pytest.fixture(scope="module")
def unet():
    with pytest.warns(netkiln.NetkilnWarning, match="seeded"):
        return netkiln.profile(netkiln.load("unet-8-bn"), seconds=0)


@pytest.mark.slow
def test_mflops_are_ncsdks_plus_the_transposed_convolutions(unet):
    by_layer = Counter()
    for row in unet.layers:  # A layer has two rows where a chain computes it and another step reorders its result.
        by_layer.update(dict(zip(row.layers, row.layer_mflops, strict=True)))
    assert {name: round(by_layer[name], 1) for name in NCSDK} == NCSDK
    transposed = sum(mflops for name, mflops in by_layer.items() if "transpose" in name)
    assert (round(transposed, 1), round(unet.mflops - transposed, 1)) == (16.8, 366.7)


@pytest.mark.slow
def test_every_step_is_in_one_row_and_fits_the_arena(unet):
    steps = [step for row in unet.layers for step in row.steps]
    assert [step.index for step in steps] == list(range(len(steps)))
    assert unet.layers_ms == pytest.approx(sum(row.ms for row in unet.layers))
    # While the last skip is joined, 16 channels of 128x128 floats are read and 8 are written.
    assert 24 * 128 * 128 * 4 <= max(step.arena_bytes for step in steps) <= unet.arena_bytes


@pytest.mark.slow
def test_bytes_count_each_operand_once_and_too_short_a_time_gives_no_rate():
    net = GraphBuilder("sum")
    total = net.op("Add", net.input("a", (1, 1000)), net.input("b", (1, 1000)), name="sum")
    model = net.finish([total])
    result = netkiln.profile(model, [(np.ones((1, 1000), np.float32),) * 2], seconds=0)
    assert [(row.name, row.bytes) for row in result.layers] == [("sum", 3 * 4000)]
    assert result.stages == {}
    plan = NativeEngine(model).plan
    rows = [layer_profiles(model, plan, [ms], result.arena)[0] for ms in (1e-6, 1.0)]
    assert [row.gb_per_second for row in rows] == [None, pytest.approx(12_000 / 1e6)]


@pytest.mark.slow
@pytest.mark.parametrize(("form", "per_output"), [("F(2x1) tile", 8 / 2), ("F(5x1) in 2 parts", 2 * 8 / 5)])
def test_the_winograd_saving_counts_every_part_of_a_window(form, per_output, unet):
    body = "i = Conv(x, k); y = Conv<pads=[3,0,3,0]>(i, w)"
    model = netkiln.load(onnx_model((1, 3, 20, 12), body, k=weights(32, 3, 1, 1), w=weights(32, 32, 7, 1)))
    plan = make_plan(model, find_target("host"), preferring(model, "host", form))
    rows = layer_profiles(model, plan, [1.0] * len(plan.steps), unet.arena)
    assert max(row.winograd_saving for row in rows) == pytest.approx(7 / per_output)


@pytest.mark.slow
def test_images_give_stages_and_the_trace_lays_steps_end_to_end(cli, tmp_path):
    model, trace = tmp_path / "model.onnx", tmp_path / "trace.json"
    color_segmenter(blur=3).save(model)
    save(tmp_path / "photos" / "a.png", noise(0))
    outcome = cli("profile", model, "--images", tmp_path / "photos", "--seconds", 0, "--trace", trace, "--json")
    result = json.loads(outcome.out)
    assert list(result["stages"]) == ["read", "preprocess", "network", "decode", "draw"]
    assert result["total_ms"] > 0
    events = json.loads(trace.read_text())["traceEvents"]
    stages, steps = ([event for event in events if event.get("cat") == track] for track in ("stages", "steps"))
    assert steps[0]["ts"] == stages[2]["ts"]
    assert steps[-1]["ts"] + steps[-1]["dur"] - steps[0]["ts"] == pytest.approx(1e3 * result["layers_ms"], abs=0.01)


@pytest.mark.parametrize("flag", ["--html", "--trace"])
def test_another_programs_file_is_refused_before_the_work(cli, tmp_path, flag):
    mine = save(tmp_path / "mine.txt", "notes")
    outcome = cli("profile", tmp_path / "absent.onnx", flag, mine)
    assert (outcome.code, mine.read_text()) == (2, "notes")
    assert "--force" in outcome.err
