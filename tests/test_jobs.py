"""Without --force, a file is replaced only by the same job again."""

import shutil
from pathlib import Path

import onnx
import pytest

import netkiln
from netkiln import formats
from netkiln.errors import OutputError, UsageError

from support import contents, toys
from support.detectors import small_detector
from support.onnx_text import onnx_model, weights

TRAINED = Path(__file__).parent / "fixtures/v1/run/best.onnx"
PROTOTXT = """input: "x" input_dim: 1 input_dim: 3 input_dim: 4 input_dim: 4
layer { name: "c" type: "Convolution" bottom: "x" top: "c" convolution_param { num_output: 2 kernel_size: 1 } }"""
INI = "[sp]\nSizeX=4\nSizeY=4\n[fc]\nInput=sp\nType=Fc\nNbOutputs=2\nActivationFunction=Linear\n[fc.Target]\n"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


def export(name, seed=0):
    """As another tool would write it."""
    Path(name).parent.mkdir(exist_ok=True)
    onnx.save(onnx_model((1, 3, 4, 4), "y = Conv (x, w)", w=weights(2, 3, 1, 1, seed=seed)), name)
    return name


def assert_refused(cli, *command):
    before, outcome = contents(), cli(*command)
    assert outcome.code == 2 and "--force" in outcome.err and not outcome.out
    assert contents() == before
    return outcome.err


def test_trained_weights_are_not_replaced(cli):
    Path("run").mkdir()
    shutil.copy(TRAINED, "run/best.onnx")
    assert_refused(cli, "convert", export("other.onnx"), "-o", "run/best.onnx")
    assert cli("convert", "other.onnx", "-o", "run/best.onnx", "--force").code == 0


def test_the_model_that_training_began_with_does_not_replace_its_result():
    from netkiln.engines.torch import TorchNetwork

    start = netkiln.load(export("start.onnx"))
    TorchNetwork(start).to_model().save("best.onnx")
    with pytest.raises(OutputError):
        start.save("best.onnx")


@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_a_float_model_that_was_only_in_memory_is_not_replaced_by_its_reduced_form(precision):
    model = netkiln.load(onnx_model((1, 3, 4, 4), "y = Conv (x, w)", w=weights(2, 3, 1, 1)))
    small = netkiln.quantize(model, precision, [weights(1, 3, 4, 4, seed=seed) for seed in range(20)], verify=False)
    model.save("m.onnx")
    with pytest.raises(OutputError):
        small.save("m.onnx")
    for _ in range(2):
        small.save("small.onnx")
        model.save("m.onnx")


def test_a_model_is_not_saved_over_its_own_source(cli):
    assert cli("convert", export("a/m.onnx"), "-o", "m.onnx").code == 0
    before = contents()
    samples = [weights(1, 3, 4, 4, seed=seed) for seed in range(20)]
    small = netkiln.quantize(netkiln.load("m.onnx"), "int8", samples, verify=False)
    with pytest.raises(OutputError, match="being read"):
        small.save("m.onnx")
    assert contents() == before
    small.save("small.onnx")
    with pytest.raises(OutputError, match=r"made from .*m\.onnx"):
        netkiln.load(export("other.onnx")).save("small.onnx")


@pytest.mark.parametrize("options", [("convert", "-o"), ("inspect", "--html")])
def test_only_the_same_source_replaces_an_output(cli, options):
    (verb, flag), out = options, "out.onnx" if options[0] == "convert" else "out.html"
    for seed in (0, 0, 1):
        assert cli(verb, export("run1/best.onnx", seed), flag, out).code == 0
    assert "run1" in assert_refused(cli, verb, export("run2/best.onnx", 2), flag, out)
    Path(out).write_bytes(Path(out).read_bytes() + b"\n")
    assert_refused(cli, verb, "run1/best.onnx", flag, out)


def test_on_another_machine_the_stamp_decides(cli, tmp_path, monkeypatch):
    assert cli("convert", export("m.onnx"), "-o", "out.onnx").code == 0
    monkeypatch.chdir(shutil.copytree(".", tmp_path / "moved"))
    assert_refused(cli, "convert", export("other.onnx", 1), "-o", "out.onnx")
    assert cli("convert", export("m.onnx", 2), "-o", "out.onnx").code == 0


def test_what_is_saved_does_not_depend_on_where_its_source_lies():
    for folder in ("here", "there"):
        netkiln.load(export(f"{folder}/m.onnx")).save(f"{folder}.onnx")
    assert Path("here.onnx").read_bytes() == Path("there.onnx").read_bytes()


@pytest.mark.parametrize("suffix", [".cfg", ".prototxt", ".ini"])
def test_the_older_formats_keep_the_rule(cli, suffix, tmp_path, monkeypatch):
    text = {".prototxt": PROTOTXT, ".ini": INI}.get(suffix) or small_detector(tmp_path).read_text()
    for name in ("one", "two"):
        Path(name).mkdir()
        Path(name, name + suffix).write_text(text)

    def command(name, seed):
        return "convert", f"{name}/{name}{suffix}", "--random-weights", "--seed", seed, "-o", f"out{suffix}"

    assert cli(*command("one", 0)).code == cli(*command("one", 1)).code == 0
    assert_refused(cli, *command("two", 2))
    monkeypatch.chdir(shutil.copytree(".", tmp_path / "moved"))
    assert_refused(cli, *command("two", 2))
    assert cli(*command("one", 3)).code == 0


@pytest.mark.slow
def test_a_build_does_not_delete_another(cli, monkeypatch):
    for seed in (0, 1):
        assert cli("build", export("det.onnx", seed), "-o", "fw").code == 0
        Path("fw/notes.txt").write_text("mine")
    assert cli("build", export("elsewhere/det.onnx", 1), "-o", "again").code == 0
    assert contents("fw") == contents("again") | {Path("notes.txt"): b"mine"}

    monkeypatch.setattr("netkiln.api.build.compile_and_verify", None)
    assert "det.onnx" in assert_refused(cli, "build", export("cls.onnx"), "-o", "fw")
    edited = next(Path("fw").glob("det_*.c"))
    edited.write_text("/* mine */")
    assert edited.name in assert_refused(cli, "build", "det.onnx", "-o", "fw")


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [("check", "--engine", "reference", "--dump"), ("profile", "--seconds", "0", "--trace")]
)
def test_dumps_and_traces_keep_the_rule(cli, options):
    for seed in (0, 1):
        assert cli(options[0], export("m.onnx", seed), *options[1:], "out").code == 0
    assert_refused(cli, options[0], export("other.onnx"), *options[1:], "out")


def test_onnx_is_not_saved_under_another_formats_name():
    for row in formats.FORMATS[1:]:
        for suffix in (*row.suffixes, *row.weight_suffixes):
            with pytest.raises(UsageError, match="names another format"):
                toys.color_classifier().save(f"x{suffix.upper()}")
    assert not contents()
