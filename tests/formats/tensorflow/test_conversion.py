"""What happens around the converting process. Only the last test needs TensorFlow."""

import subprocess

import numpy as np
import onnx.parser
import pytest

import netkiln
from netkiln.errors import ModelError, UsageError
from netkiln.formats import ReadOptions
from netkiln.formats.tensorflow import conversion
from netkiln.formats.tensorflow.exchange import RESULT, Conversion
from netkiln.formats.tensorflow.locate import request_for

from support import shared
from support.tensorflow import assert_computes, pixels, require_tensorflow

LITE = b"\x1c\0\0\0TFL3"
X = pixels(1, 6, 5, 3)


class Converter:
    """Stands in for the process, and answers that the model is a ReLU."""

    def __init__(self):
        self.calls, self.expected = 0, np.maximum(X, 0)

    def __call__(self, folder):
        self.calls += 1
        text = '<ir_version: 8, opset_import: ["" : 17]> g (float[1,6,5,3] x) => (float[1,6,5,3] y) { y = Relu(x) }'
        proto = onnx.parser.parse_model(text).SerializeToString()
        Conversion(proto, {"image": X}, {"out": self.expected}).save(folder / RESULT)


@pytest.fixture
def converter(monkeypatch, tmp_path):
    monkeypatch.setenv("NETKILN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(conversion, "find_spec", lambda name: True)
    monkeypatch.setattr(conversion, "run_worker", stand_in := Converter())
    (tmp_path / "net.tflite").write_bytes(LITE)
    return stand_in


def test_without_the_extra_the_error_gives_the_install_command(cli, converter, monkeypatch, tmp_path):
    monkeypatch.setattr(conversion, "find_spec", lambda name: None)
    result = cli("inspect", tmp_path / "net.tflite")
    assert result.code == 2
    assert 'pip install ".[tensorflow]"' in result.err


def test_a_conversion_is_kept_for_the_same_bytes_and_options_only(converter, tmp_path):
    path = tmp_path / "net.tflite"
    assert_computes(netkiln.load(path), X, converter.expected)
    path = path.rename(tmp_path / "other.bin")
    assert netkiln.load(path).name == "other"
    assert converter.calls == 1
    netkiln.load(path, outputs=["out"])
    path.write_bytes(LITE + b"changed")
    netkiln.load(path)
    assert converter.calls == 3
    for kept in (tmp_path / "cache" / "tensorflow").iterdir():
        kept.write_bytes(kept.read_bytes().replace(b"Relu", b"Tanh"))
    assert_computes(netkiln.load(path), X, converter.expected)
    assert converter.calls == 4


def test_a_conversion_that_differs_from_its_source_is_refused(converter, tmp_path):
    converter.expected = X
    with pytest.raises(ModelError, match="of output out differs from TensorFlow's own answer"):
        netkiln.load(tmp_path / "net.tflite")


def test_a_crash_becomes_an_error_that_names_the_file(converter, monkeypatch, tmp_path):
    monkeypatch.setattr(conversion, "run_worker", lambda folder: "It was ended by signal 11.")
    with pytest.raises(ModelError, match=r"stopped while reading .*net\.tflite\n  It was ended by signal 11"):
        netkiln.load(tmp_path / "net.tflite")


@pytest.mark.parametrize(("code", "words"), [(-11, "by signal 11."), (0xC0000005, "by fault 0xc0000005.")])
def test_a_crash_is_told_from_a_failure_on_every_system(monkeypatch, tmp_path, code, words):
    monkeypatch.setattr(subprocess, "run", lambda command, **_: subprocess.CompletedProcess(command, code, b"", b"log"))
    assert words in conversion.run_worker(tmp_path)


def checkpoint(folder, *names):
    for name in names:
        for suffix in (".index", ".data-00000-of-00001"):
            (folder / f"{name}{suffix}").write_bytes(b"x")
    (folder / "model.meta").write_bytes(b"\n\x02ab")
    return folder / "model.meta"


def test_a_checkpoint_is_found_beside_its_graph(tmp_path):
    meta = checkpoint(tmp_path, "model-100")
    assert request_for(meta, ReadOptions()).weights == str(tmp_path / "model-100")
    checkpoint(tmp_path, "model-200")
    with pytest.raises(UsageError, match="model-100, model-200"):
        request_for(meta, ReadOptions())
    assert request_for(meta, ReadOptions(weights=tmp_path / "model-200.index")).weights == str(tmp_path / "model-200")
    checkpoint(tmp_path, "model")
    assert request_for(meta, ReadOptions()).weights == str(tmp_path / "model")


@pytest.mark.parametrize("name", ["model.index", "model.data-00000-of-00001"])
def test_a_checkpoint_part_given_as_the_model_points_to_the_graph(tmp_path, name):
    checkpoint(tmp_path, "model")
    with pytest.raises(UsageError, match=r"Write: .*model\.meta"):
        netkiln.load(tmp_path / name)


def test_a_git_lfs_pointer_is_named_before_tensorflow_starts(converter, tmp_path):
    (tmp_path / "net.pb").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ModelError, match="Git LFS pointer"):
        netkiln.load(tmp_path / "net.pb")
    assert not converter.calls


@pytest.mark.slow
def test_the_real_process_keeps_its_noise_to_itself(cli, monkeypatch, tmp_path):
    require_tensorflow()
    monkeypatch.setenv("NETKILN_CACHE", str(tmp_path))
    path = shared("models", "tensorflow", "face-mask-ssd", "face_mask_detection.pb")
    result = cli("convert", path, "--outputs", "conv2d_0_activation_1/Relu", "-o", tmp_path / "part.onnx")
    assert (result.code, result.err) == (0, "")
    assert list(netkiln.load(tmp_path / "part.onnx").output_shapes.values()) == [(1, 260, 260, 32)]
