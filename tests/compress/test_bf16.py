"""BF16 Models, and the verbs that make and take them."""

import json

import numpy as np
import onnx
import pytest

import netkiln
from netkiln.building.faster import faster_precisions
from netkiln.checking.sides import precision_of
from netkiln.checking.verify import verify
from netkiln.compiler import Goal, make_plan
from netkiln.compiler.targets import TARGETS
from netkiln.compiler.tuning import tuning_bytes, with_tuning
from netkiln.errors import NetkilnWarning, OutputError, UnsupportedError, UsageError
from netkiln.model import Card
from netkiln.model.bfloat16 import unrounded
from netkiln.ops.builder import GraphBuilder
from netkiln.tasks.samples import open_samples

from support import assert_close
from support.compiling import make_test, run
from support.onnx_text import batch_norm, onnx_model, run_onnx, weights
from support.toys import PRIMARIES, UNIT, plain, save

pytestmark = pytest.mark.filterwarnings("ignore:.*looks untrained")


def nearest(array):
    """The nearest number of eight significant bits, ties to even."""
    fraction, exponent = np.frexp(np.float64(array))
    return np.ldexp(np.rint(fraction * 256) / 256, exponent)


def rounding_layers(model):
    return [node.name for node in model.graph if node.op_type != "Cast" and unrounded(node.inputs[0])]


def classifier(lift=0, gain=1):
    """Class 0, 1 or 2 by the strongest channel. With `lift`, that is the small difference of two large values."""
    builder, eye = GraphBuilder("colors"), np.eye(16, dtype=np.float32)[:, :, None, None]
    image, bias = builder.input("image", (1, 3, 8, 8)), np.full(16, lift, np.float32)
    x = builder.op("Relu", builder.op("Conv", image, eye[:, :3], bias, name="first"), name="relu")
    x = builder.op("Abs", builder.op("Conv", x, eye * np.float32(gain), -bias, name="cancel"), name="abs")
    x = builder.op(
        "Flatten", builder.op("GlobalAveragePool", builder.op("Conv", x, eye, name="wide"), name="pool"), name="flat"
    )
    scores = builder.op("Gemm", x, eye[:, :3, 0, 0], name="scores")
    return builder.finish([scores], Card(task="classify", labels=tuple(PRIMARIES), preprocessing=UNIT))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index, name in enumerate(list(PRIMARIES) * 4):
        save(tmp_path / "data" / name / f"{index}.png", plain(name) // 8 + np.uint8(17 * index))
    classifier().save("sound.onnx")
    classifier(lift=100).save("faint.onnx")
    return tmp_path


def test_the_file_is_standard_onnx_that_rounds_both_operands_and_nothing_else(tmp_path):
    x, w, bias = weights(5, 64), weights(64, 48), weights(48)
    model = netkiln.load(onnx_model((5, 64), "y = Gemm(x, w, bias)", w=w, bias=bias))
    netkiln.quantize(model, "bf16", verify=False).save(tmp_path / "small.onnx")
    proto, again = onnx.load(tmp_path / "small.onnx"), netkiln.load(tmp_path / "small.onnx")
    onnx.checker.check_model(proto, full_check=True)
    for actual in (run_onnx(proto, x)[0], netkiln.compile(again, "reference")(x)[0]):
        assert_close(actual, nearest(x) @ nearest(w) + bias, 1e-6)
    assert precision_of(again) == "bf16"
    assert max(len(proto.SerializeToString()), len(again.to_proto().SerializeToString())) < 0.7 * w.nbytes


def test_narrow_layers_stay_fp32_and_batch_norm_is_folded_before_rounding():
    body = """
        [first] a = Conv(x, stem); [wide] c = Conv(a, w); n = BatchNormalization(c, g, b, m, v);
        [depthwise] d = Conv<group=32>(n, k); [grouped] e = Conv<group=8>(d, few); [bottleneck] f = Conv(e, less);
        [short] h = Conv(f, more); [distances] y = Conv(h, bins)
    """
    shapes = {"stem": (32, 3, 4, 4), "w": (32, 32, 1, 1), "k": (32, 1, 6, 6), "few": (32, 4, 3, 3)}
    shapes |= {"less": (24, 32, 1, 1), "more": (32, 24, 1, 1), "bins": (1, 32, 1, 1)}
    proto = onnx_model(
        (1, 3, 12, 12), body, **{name: weights(*shape) for name, shape in shapes.items()}, **batch_norm(32)
    )
    model = netkiln.quantize(netkiln.load(proto), "bf16", verify=False)
    assert rounding_layers(model) == ["wide"]
    assert "BatchNormalization" not in {node.op_type for node in model.graph}


@pytest.mark.parametrize(("side", "rounded"), [(56, ["wide"]), (112, ["narrow", "wide"])])
def test_a_narrow_layer_is_rounded_too_on_a_large_map(side, rounded):
    body = "a = Conv(x, stem); r = Relu(a); [narrow] b = Conv(r, more); s = Relu(b); [wide] y = Conv(s, w)"
    arrays = {"stem": weights(16, 3, 1, 1), "more": weights(96, 16, 1, 1), "w": weights(32, 96, 1, 1)}
    model = netkiln.load(onnx_model((1, 3, side, side), body, **arrays))
    assert rounding_layers(netkiln.quantize(model, "bf16", verify=False)) == rounded


def test_every_image_judges_it_and_without_any_there_is_no_verdict(cli, folder):
    done = cli("quantize", "sound.onnx", "-o", "small.onnx", "--images", "data", "--precision", "bf16", "--json")
    report = json.loads(done.out)
    assert (done.code, report["passed"], report["calibration_samples"]) == (0, True, 0)
    assert report["agreement"]["samples"] == 12
    done = cli("quantize", "sound.onnx", "-o", "small.onnx", "--precision", "bf16")
    assert done.code == 0 and done.out.startswith("CANNOT TELL") and "--images" in done.out
    with pytest.warns(NetkilnWarning, match="was not judged"):
        model = netkiln.quantize(netkiln.load("sound.onnx"), "bf16")
    netkiln.load("sound.onnx").save("copy.onnx")
    with pytest.raises((OutputError, UsageError), match=r"copy\.onnx"):
        model.save("copy.onnx")


def test_a_network_that_needs_more_bits_fails_and_check_names_the_layer_to_keep(cli, folder):
    command = "quantize", "faint.onnx", "-o", "small.onnx", "--images", "data", "--precision", "bf16"
    assert cli(*command).code == 1
    report = netkiln.check(netkiln.load("faint.onnx"), "data", precision="bf16", engine="reference")
    assert (report.passed, report.first_failure.name) == (False, "cancel")
    assert cli(*command, "--keep-float", "cancel").code == 0
    assert rounding_layers(netkiln.load("small.onnx")) == ["wide"]


def test_what_cannot_be_done_is_refused(folder):
    model = classifier()
    with pytest.raises(UsageError, match="Did you mean cancel"):
        netkiln.quantize(model, "bf16", keep_float=["cancle"])
    with pytest.raises(UsageError, match="apply only to"):
        netkiln.quantize(model, "bf16", weight_bits=4)
    with pytest.raises(UnsupportedError, match="no layer left"):
        netkiln.quantize(model, "bf16", keep_float=["cancel", "wide"])


@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_it_can_be_taken_to_another_precision(precision, folder):
    rounded = netkiln.quantize(classifier(), "bf16", verify=False)
    model = netkiln.quantize(rounded, precision, [weights(1, 3, 8, 8, seed=n, low=0) for n in range(16)], verify=False)
    assert (precision_of(model), rounding_layers(model)) == (precision, [])
    assert netkiln.compile(model, "reference").predict(plain("blue")).classes[0].label == "blue"


@pytest.mark.slow
def test_a_build_passes_its_own_test_and_its_dump_is_checked(cli, folder):
    done = cli("build", "sound.onnx", "--precision", "bf16", "--images", "data", "-o", "c")
    assert done.code == 0 and done.out.startswith("PASSED: the C equals the BF16 reference")
    make_test(folder / "c", "layers", "CFLAGS=-O1 -Wall -Wextra -Werror")
    (folder / "dump").mkdir()
    run("./layers", "--dump", folder / "dump", cwd=folder / "c")
    model = netkiln.quantize(netkiln.load("sound.onnx"), "bf16", verify=False)
    assert netkiln.check(model, against_dump="dump").first_failure is None
    np.testing.assert_array_equal(stored := np.load(folder / "dump" / "abs.npy"), nearest(stored))
    assert stored.any()


def test_code_that_is_a_few_percent_off_fails_its_reference(folder):
    sound, off = (netkiln.quantize(classifier(gain=gain), "bf16", verify=False) for gain in (1, 1.04))
    reference, samples = netkiln.compile(sound, "reference"), open_samples("data", sound)[:2]
    assert not verify(netkiln.compile(off, "reference"), reference, samples, "bf16").passed


def test_a_build_names_the_precisions_that_its_target_runs_faster():
    model = netkiln.load(onnx_model((1, 64, 9, 9), "y = Conv(x, w)", w=weights(64, 64, 1, 1)))

    def advice(target, precision="fp32"):
        return faster_precisions(make_plan(model, TARGETS[target]), precision) or ""

    assert "bf16" in advice("avx512-bf16") and "int8" in advice("avx512-bf16")
    assert "bf16" not in advice("avx512-vnni") and "int8" in advice("avx512-vnni")
    assert advice("portable") == advice("avx512-bf16", "bf16") == ""
    assert "no BF16 instructions" in advice("avx2", "bf16")


def test_a_tuning_file_for_avx512_vnni_serves_avx512_bf16(tmp_path):
    (path := tmp_path / "tuning.json").write_bytes(tuning_bytes({"layer": "tile 6x4"}, TARGETS["avx512-vnni"]))
    assert with_tuning(Goal(), path, TARGETS["avx512-bf16"]).choices == {"layer": "tile 6x4"}
