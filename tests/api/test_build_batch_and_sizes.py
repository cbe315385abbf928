"""`build` with a batch, and with several sizes, against ONNX Runtime and against builds that have neither."""

import json
import re

import numpy as np
import pytest

import netkiln
from netkiln.building.sizes import at_sizes
from netkiln.compiler import Goal, make_plan
from netkiln.compiler.emit import emit_artifact
from netkiln.compiler.sizes import plan_sizes
from netkiln.compiler.targets import TARGETS
from netkiln.engines.loaded import LoadedCode
from netkiln.errors import ModelError, UnsupportedError, UsageError
from netkiln.model import Card
from netkiln.quantizing import quantize_if_asked
from netkiln.tasks.samples import at_size_of, open_samples

from support import require
from support.checking import arrays, network
from support.compiling import make_test, run
from support.onnx_text import onnx_model, run_onnx, saved, weights
from support.small_networks import PIXELS, photos, tiny

pytestmark = pytest.mark.filterwarnings("ignore::netkiln.errors.NetkilnWarning")
PORTABLE = TARGETS["portable"]

# Each line is a result. With ALONE it is built on a header that has neither a batch nor sizes.
PROGRAM = """
#include <stdio.h>
#include "net.h"

#ifdef ALONE
#define NET_BATCH 1
#endif
#ifdef WIDE
#define OF(name) NET_14X6_##name
#define of(name) net_14x6_##name
#else
#define OF(name) NET_##name
#define of(name) net_##name
#endif

static _Alignas(NET_ARENA_ALIGNMENT) unsigned char arena[OF(PIXELS_ARENA_BYTES)], pixels[3 * OF(INPUT0_COUNT)];
static float input[3 * OF(INPUT0_COUNT)], output[OF(OUTPUT0_COUNT)];

int main(void) {
    for (unsigned i = 0; i < sizeof pixels; i++) input[i] = (pixels[i] = i * i % 251) / 100.0f - 1;
    for (int call = 0; call < 3 / NET_BATCH; call++) {
        if (of(run)(arena, NULL, input + call * OF(INPUT0_COUNT), output)) return 1;
        for (unsigned i = 0; i < OF(OUTPUT0_COUNT); i++) printf("%a\\n", output[i]);
    }
#ifdef NET_HAS_INTEGER_ENTRY
    for (int call = 0; call < 3 / NET_BATCH; call++) {
        unsigned char bytes[OF(OUTPUT0_COUNT)];
        if (of(run_integer)(arena, NULL, pixels + call * OF(INPUT0_COUNT), (void *)bytes)) return 1;
        for (unsigned i = 0; i < sizeof bytes; i++) printf("%a\\n", (double)bytes[i]);
    }
#endif
    net_class top;
    if (of(classify)(arena, NULL, &(net_image){pixels, 9, 7, 0, NET_RGB}, &top, 1) != 1) return 1;
    printf("%a\\n%a\\n", (double)top.index, top.score);
    return of(run)(arena, NULL, NULL, output) != NET_BAD_ARGUMENT;
}
"""


def sorter(height=8, width=8):
    body = "a = Conv<pads=[1,1,1,1]>(x, w); r = Relu(a); c = Conv(r, v); g = GlobalAveragePool(c); y = Flatten(g)"
    return onnx_model((1, 3, height, width), body, w=weights(8, 3, 3, 3), v=weights(5, 8, 1, 1))


def sorter_model():
    return netkiln.load(sorter()).with_card(Card(task="classify", labels=tuple("abcde"), preprocessing=PIXELS))


def measuring():
    """It divides by its input's width, which loading folds into a constant."""
    body = """
        c = Conv(x, w); r = Relu(c); d = Conv(r, v);
        s = Shape<start=3>(x); width = Cast<to=1>(s); grid = Tile(width, s); y = Div(d, grid)
    """
    return onnx_model("float[1, 3, height, width_] x", body, w=weights(8, 3, 1, 1), v=weights(4, 8, 1, 1))


def printed(folder, *flags):
    (folder / "mine.c").write_text(PROGRAM)
    run("make", "-s", "libnet.a", "CFLAGS=-O0", cwd=folder)
    run("cc", "-std=c11", "-Wall", "-Werror", *flags, "mine.c", "libnet.a", "-lm", "-o", "mine", cwd=folder)
    return [float.fromhex(line) for line in run(folder / "mine").stdout.split()]


def constants_of(header):
    return dict(re.findall(r"^#define NET_(\w+) (.+?)(?: /\*.*)?$", header, re.M))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_each_place_and_size_gives_the_bits_of_a_plain_build(precision, tmp_path):
    model, options = sorter_model(), {"name": "net", "target": "portable"}
    if precision != "fp32":
        model = netkiln.quantize(model, precision, photos(16, 8, 8)[1], verify=False)
    report = netkiln.build(model, tmp_path / "all", batch=3, sizes=[8, (14, 6)], threads=2, **options)
    plain = netkiln.build(netkiln.load(model, size=(14, 6)), tmp_path / "plain", **options)
    assert report.passed and [size.prefix for size in report.sizes] == ["net", "net_14x6"]
    assert report.weight_bytes == plain.weight_bytes == report.sizes[1].one_size_weight_bytes
    assert (report.sizes[1].steps, report.sizes[1].input_bytes) == (plain.steps, 3 * plain.input_bytes)

    wide = printed(tmp_path / "all", "-DWIDE")
    assert wide == printed(tmp_path / "plain", "-DALONE")
    if precision == "fp32":
        values = (np.arange(3 * 3 * 8 * 8) ** 2 % 251 / 100 - 1).astype(np.float32).reshape(3, 1, 3, 8, 8)
        expected = np.concatenate([run_onnx(sorter(), sample)[0] for sample in values])
        np.testing.assert_allclose(printed(tmp_path / "all")[:15], expected.ravel(), atol=1e-5)
        said = make_test(tmp_path / "all", "CFLAGS=-O0 -Wall -Wextra -Werror").stdout
        assert said.count("PASSED") == said.count("Each of the 3 places") == 2


@pytest.mark.slow
def test_a_board_runs_every_place_and_size(tmp_path):
    require("arm-none-eabi-gcc", "qemu-system-arm")
    samples = photos(16, 8, 8)[1]
    options = {"precision": "int8", "target": "cortex-m4", "ram": 2048, "batch": 2, "sizes": [8, (14, 6)]}
    report = netkiln.build(sorter_model(), tmp_path, samples, **options)
    assert report.emulated and all(size.verification.passed and size.arena_bytes <= 2048 for size in report.sizes)
    assert make_test(tmp_path).stdout.count("Each of the 2 places") == 2


@pytest.mark.slow
def test_two_places_that_are_swapped_fail_the_build(tmp_path, monkeypatch):
    run_batch = LoadedCode.run_batch

    def swapping(code, arena, inputs, outputs):
        return run_batch(code, arena, [inputs[0][[0, 1, 4, 3, 2]]], outputs)

    monkeypatch.setattr(LoadedCode, "run_batch", swapping)
    report = netkiln.build(netkiln.load(tiny()), tmp_path, batch=5, target="portable")
    assert report.passed is False and report.verification.worst_sample == "place 2 of the batch"


@pytest.mark.slow
def test_the_command_loads_a_network_again_where_loading_fixes_its_size(cli, tmp_path):
    file = saved(measuring(), tmp_path / "net.onnx")
    outcome = cli("build", file, "--size", "4,6", "--target", "portable", "-o", tmp_path / "c", "--json")
    report = json.loads(outcome.out)
    assert "two square sizes, 4x4 and 6x6" in outcome.err
    assert report["passed"] and [size["size"] for size in report["sizes"]] == [[4, 4], [6, 6]]
    assert {size["reference"] for size in report["sizes"]} == {"ONNX Runtime on the untouched file"}


def test_a_first_axis_that_is_no_batch_stays_inside_the_sample():
    model = network("t = Transpose<perm=[1,0,2,3]>(x); y = Softmax<axis=0>(t); z = Relu(x)", outputs="y, z")
    plan = make_plan(model, PORTABLE)
    one, four = (constants_of(emit_artifact(plan, "net", batch=n).files["net.h"].decode()) for n in (1, 4))
    assert {name: value for name, value in four.items() if one.get(name) != value} == {
        "BATCH": "4",
        **dict.fromkeys(("INPUT0_SHAPE", "OUTPUT1_SHAPE"), "{4, 3, 12, 10}"),
        "OUTPUT0_SHAPE": "{4, 3, 1, 12, 10}",
        **dict.fromkeys(("INPUT0_COUNT", "OUTPUT0_COUNT", "OUTPUT1_COUNT"), "1440u"),
    }


def test_sizes_share_a_packing_that_each_alone_would_not_choose():
    body = "a = Conv<pads=[1,1,1,1]>(x, w); y = Conv<pads=[1,1,1,1]>(a, v)"
    model = network(body, (1, 32, 8, 8), w=weights(32, 32, 3, 3), v=weights(32, 32, 3, 3, seed=1))
    models, goal = at_sizes(model, [8, 24]), Goal(weight_growth=9)
    alone = [make_plan(one, TARGETS["avx2"], goal).weight_bytes for one in models]
    assert alone[0] != alone[1]
    assert plan_sizes(models, TARGETS["avx2"], goal)[0].weight_bytes <= max(alone)


def test_the_budget_that_is_advised_does_for_every_size():
    models = at_sizes(sorter_model(), [8, 24, 16])
    with pytest.raises(UsageError) as caught:
        plan_sizes(models, PORTABLE, Goal(ram=64))
    least = int(re.search(r"ram=(\d+)", str(caught.value))[1])
    assert max(plan.arena_bytes() for plan in plan_sizes(models, PORTABLE, Goal(ram=least))) == least


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_one_calibration_serves_sizes_whose_constants_differ(precision):
    first, other = (netkiln.load(measuring(), size=size) for size in ((4, 4), (10, 6)))
    samples = open_samples(arrays(20, shape=(1, 3, 4, 4)), first)
    report = quantize_if_asked(first, precision, samples, {}, lambda *_: None, [other], TARGETS["neon-dot"])
    (made,) = report.at_other_sizes
    assert report.passed and made.passed
    x = at_size_of(other, samples)[0].inputs[0]
    (expected,), (found,) = run_onnx(measuring(), x), netkiln.compile(made.model, "reference")(x)
    assert np.abs(found - expected).max() < 0.03 * np.abs(expected).max()
    together = plan_sizes([report.model, made.model], PORTABLE, Goal())[0].weight_bytes
    assert together <= make_plan(report.model, PORTABLE).weight_bytes + 4 * 10  # and the other size's row of widths


@pytest.mark.parametrize("layout", [[1, -1], [1, -1, 4]])
def test_int8_steps_follow_their_channels_into_a_detectors_joined_maps(layout):
    def detector(height, width):
        body = """
            c = Conv(x, w); r = Relu(c); near = Conv(r, u); far = Conv<strides=[2,2]>(r, v);
            a = Transpose<perm=[0,2,3,1]>(near); b = Transpose<perm=[0,2,3,1]>(far);
            d = Reshape(a, layout); e = Reshape(b, layout); y = Concat<axis=1>(d, e)
        """
        u, v = weights(4, 8, 1, 1) * np.reshape([1, 3, 0.2, 1], (4, 1, 1, 1)), 20 * weights(4, 8, 1, 1, seed=1)
        return onnx_model((1, 3, height, width), body, w=weights(8, 3, 1, 1), u=u, v=v, layout=layout)

    first, other = at_sizes(netkiln.load(detector(4, 4)), [4, (10, 6)])
    report = quantize_if_asked(
        first, "int8", arrays(20, shape=(1, 3, 4, 4)), {}, lambda *_: None, [other], TARGETS["neon-dot"]
    )
    (x,) = arrays(1, shape=(1, 3, 6, 10))
    (expected,), (found,) = (
        run_onnx(detector(6, 10), x),
        netkiln.compile(report.at_other_sizes[0].model, "reference")(x),
    )
    for part in (slice(0, 4 * 60), slice(4 * 60, None)):
        assert np.abs(found - expected).ravel()[part].max() < 0.1 * np.abs(expected).ravel()[part].max()


def test_int8_is_refused_where_the_sizes_have_different_layers():
    first = network("[conv] y = Conv(x, w)", w=weights(4, 3, 1, 1))
    other = network("[conv] c = Conv(x, w); [more] y = Relu(c)", (1, 3, 8, 8), w=weights(4, 3, 1, 1))
    with pytest.raises(UnsupportedError, match="10x12 and 8x8: they differ at layer more"):
        netkiln.build(first, None, arrays(16), precision="int8", sizes=[first, other])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sizes": [8, (8, 8)]}, "8x8 more than once"),
        ({"sizes": (8, 6)}, "one size or two"),
        ({"sizes": []}, "not a list of sizes"),
        ({"sizes": [8, 2]}, "cannot run at 2x2"),
        ({"batch": 0}, "not a count"),
        ({"batch": 10**9}, "largest that works is `batch=1560671`"),  # 2**30 / (4 * (108 + 64))
    ],
)
def test_what_cannot_be_built_is_refused_before_the_work(options, message, tmp_path):
    with pytest.raises((UsageError, ModelError), match=message):
        netkiln.build(netkiln.load(tiny()), tmp_path, **options)
    assert not any(tmp_path.iterdir())


def test_a_model_that_loading_fixed_must_be_given_at_each_size():
    with pytest.raises(ModelError, match="put that Model in `sizes`"):
        at_sizes(netkiln.load(measuring(), size=4), [4, 6])


def test_only_build_takes_a_list_of_sizes(cli, tmp_path):
    outcome = cli("inspect", saved(tiny(), tmp_path / "net.onnx"), "--size", "8,6")
    assert outcome.code == 2 and "is not one size" in outcome.err


def test_a_model_that_is_loaded_again_gets_the_first_ones_seeded_weights(tmp_path):
    (file := tmp_path / "net.cfg").write_text("[net]\nwidth=8\nheight=8\nchannels=3\n[conv]\nfilters=4\nsize=3\n")
    first = netkiln.load(file, random_weights=True)
    _, other = at_sizes(first, [first, netkiln.load(file, size=12)])
    (x,) = arrays(1, shape=(1, 3, 12, 12))
    (small,), (large,) = netkiln.compile(first, "reference")(x[..., :8, :8]), netkiln.compile(other, "reference")(x)
    assert small.any()
    np.testing.assert_allclose(large[..., :6, :6], small, atol=1e-5)
