import json

import numpy as np
import pytest

import netkiln
from netkiln.errors import DataError, ModelError, QuantizationError, UnsupportedError, UsageError
from netkiln.model import Card
from netkiln.ops.builder import GraphBuilder
from netkiln.quantizing.calibration import hold_out
from netkiln.tasks.samples import open_samples

from support.onnx_text import batch_norm, onnx_model, weights
from support.qdq import inputs, network
from support.toys import PRIMARIES, UNIT, noise, plain, save


def classifier(faint=False):
    """Class 0, 1 or 2 by the strongest channel. If `faint`, that is the small difference of two large sums."""
    builder, eye = GraphBuilder("colors"), np.eye(3, dtype=np.float32)
    lift = np.full((3, 3), 300 * faint, np.float32)
    x = builder.op("Conv", builder.input("image", (1, 3, 8, 8)), eye[:, :, None, None], name="first")
    x = builder.op("Conv", x, np.concatenate([lift + eye, lift])[:, :, None, None], name="lift")
    x = builder.op("Conv", x, np.concatenate([eye, -eye], axis=1)[:, :, None, None], name="cancel")
    x = builder.op("Flatten", builder.op("GlobalAveragePool", x, name="pool"), name="flat")
    scores = builder.op("Gemm", x, eye, name="scores")
    return builder.finish([scores], Card(task="classify", labels=tuple(PRIMARIES), preprocessing=UNIT))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    for index, name in enumerate(list(PRIMARIES) * 10):
        save(tmp_path / "data" / name / f"{index}.png", plain(name) // 8 + np.uint8(random.integers(200)))
    classifier().save("sound.onnx")
    classifier(faint=True).save("faint.onnx")
    return tmp_path


@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_a_sound_model_passes_on_images_kept_back(cli, folder, precision):
    done = cli("quantize", "sound.onnx", "-o", "small.onnx", "--images", "data", "--precision", precision, "--json")
    report = json.loads(done.out)
    assert (done.code, report["passed"], report["precision"]) == (0, True, precision)
    assert (report["calibration_samples"], report["agreement"]["samples"], report["agreement"]["value"]) == (24, 6, 1)
    assert netkiln.compile(netkiln.load("small.onnx"), "reference").predict(plain("blue")).classes[0].label == "blue"


def test_settings_go_into_the_card(cli, folder):
    flags = "--rescale", "shift", "--weight-bits", 5, "--calibration", "mse", "--keep-float", "first,lift"
    done = cli("quantize", "sound.onnx", "-o", "small.onnx", "--images", "data", *flags)
    assert done.out.startswith("PASSED") and "Conv, kept: first, lift" in done.out
    settings = netkiln.load("small.onnx").card.quantization
    assert (settings.rescale, settings.weight_bits, settings.calibration) == ("shift", 5, "mse")
    assert (settings.images, settings.kept_float) == (24, ("first", "lift"))


@pytest.mark.slow
def test_max_drop_keeps_only_the_layers_that_lose_the_answer(cli, folder):
    command = "quantize", "faint.onnx", "-o", "small.onnx", "--data", "data", "--engine", "reference", "--json"
    assert json.loads(cli(*command).out)["accuracy"]["quantized"] < 0.8
    done = cli(*command, "--max-drop", 0.01)
    report = json.loads(done.out)
    assert (done.code, report["accuracy"]["fp32"], report["accuracy"]["quantized"]) == (0, 1, 1)
    assert [layer["name"] for layer in report["int8"]["float_layers"] if layer["kept"]] == ["lift", "cancel"]
    assert netkiln.evaluate(netkiln.load("small.onnx"), "data", engine="reference").metrics["top1"] == 1


def test_max_drop_keeps_nothing_in_float_where_nothing_is_lost(folder):
    model = netkiln.quantize(classifier(), "int8", max_drop=0, data="data", engine="reference")
    assert model.card.quantization.kept_float == ()


def test_lost_answers_fail_and_say_what_to_do(cli, folder):
    for index in range(150):
        save(folder / "more" / f"{index}.png", plain(list(PRIMARIES)[index % 3]) // 64 + np.uint8(index))
    done = cli("quantize", "faint.onnx", "-o", "small.onnx", "--images", "more")
    assert done.code == 1 and done.out.startswith("FAILED") and "--max-drop" in done.out


def test_the_function_raises_on_lost_answers_and_hands_the_model_over_on_request(folder):
    with pytest.raises(QuantizationError, match="verify=False") as raised:
        netkiln.quantize(classifier(faint=True), "int8", "data")
    assert raised.value.model.card.quantization.images == 24 and raised.value.report.agreement.value < 0.8
    assert netkiln.quantize(classifier(faint=True), "int8", "data", verify=False).card.quantization.images == 30


def test_a_model_that_cannot_be_compiled_is_refused_before_any_sample_is_read():
    model = netkiln.load(onnx_model((1, 8), "a = Atan(x); y = Hardmax(a)"))
    with pytest.raises(UnsupportedError, match=r"(?s)Atan.*Hardmax"):
        netkiln.quantize(model, "int8", "a folder that does not exist")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "needs calibration images"),
        (("--images", "empty"), "empty"),
        (("--images", "data", "--max-drop", 0.01), "--data"),
        (("--data", "data", "--max-drop", 1), "One point of accuracy is 0.01"),
        (("--images", "data", "--keep-float", "lif"), "Did you mean lift"),
        (("--images", "data", "--precision", "fp16", "--weight-bits", 4), "only to --precision int8"),
        (("--images", "data", "-o", "sound.onnx"), "is the model itself"),
        (("--images", "data", "-o", "notes.txt"), "netkiln did not write it"),
    ],
)
def test_bad_usage_is_named_and_writes_nothing(cli, folder, flags, message):
    (folder / "empty").mkdir()
    save(folder / "notes.txt", "mine")
    before = {path: path.read_bytes() for path in folder.glob("*.*")}
    done = cli("quantize", "sound.onnx", "-o", "small.onnx", *flags)
    assert done.code == 2 and message in done.err
    assert {path: path.read_bytes() for path in folder.glob("*.*")} == before


@pytest.mark.parametrize(("seeds", "message"), [([0], "only 1 "), ([0] * 20, "are identical"), ([0, 1] * 10, "only 2")])
def test_few_or_identical_images_warn(cli, folder, seeds, message):
    for index, seed in enumerate(seeds):
        save(folder / "few" / f"{index}.png", noise(seed))
    done = cli("quantize", "sound.onnx", "-o", "small.onnx", "--images", "few", "--json")
    assert message in done.err
    report = json.loads(done.out)
    assert (done.code, report["passed"], report["images_needed"]) == (0, None, 20)


def test_photos_are_refused_where_the_preprocessing_is_unknown(folder):
    with pytest.raises(UsageError, match=r"preprocess=.unit"):
        netkiln.quantize(classifier().with_card(Card()), "int8", "data")


def test_an_untrained_network_is_named_before_any_sample_is_read():
    constants = {"w": weights(6, 4, 1, 1), **batch_norm(6), "v": np.zeros(6, np.float32)}
    proto = onnx_model((1, 4, 9, 11), "a = Conv(x, w); [norm] y = BatchNormalization(a, g, b, m, v)", **constants)
    with pytest.raises(ModelError, match="layer norm: it is untrained"):
        netkiln.quantize(netkiln.load(proto), "int8", "a folder that does not exist")


@pytest.mark.filterwarnings("ignore::netkiln.NetkilnWarning")
def test_samples_that_are_not_finite_and_models_that_are_int8_are_refused():
    model, arrays = netkiln.load(network("residual")), inputs(16)
    with pytest.raises(UsageError, match="INT8 already"):
        netkiln.quantize(netkiln.quantize(model, "int8", arrays), "int8", arrays)
    arrays[3][0, 1, 2, 3] = np.nan
    with pytest.raises(DataError, match="array 3 holds NaN"):
        netkiln.quantize(model, "int8", arrays)


@pytest.mark.parametrize(("count", "kept_back"), [(1, 0), (6, 0), (7, 2), (100, 20), (1000, 100)])
def test_held_out_samples_are_apart_from_the_rest(count, kept_back):
    samples = open_samples(np.random.default_rng(0).random((count, 3, 8, 8), np.float32), classifier())
    calibration, held_out = ({sample.name for sample in part} for part in hold_out(samples))
    assert (len(calibration | held_out), len(calibration), len(held_out)) == (count, count - kept_back, kept_back)
