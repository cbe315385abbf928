""".npy and .npz files as inputs, four-channel networks, and raw outputs."""

import json

import numpy as np
import pytest

import netkiln
from netkiln.model import Card
from netkiln.ops.builder import GraphBuilder
from netkiln.tasks.samples import open_samples

from support.toys import UNIT, color_classifier, jpeg, noise, plain, save

RANDOM = np.random.default_rng(0)
WEIGHT = RANDOM.normal(size=(5, 4, 1, 1)).astype(np.float32)
TENSORS = RANDOM.normal(size=(24, 4, 6, 8)).astype(np.float32)


def mixer(card=Card(task="raw")):  # noqa: B008
    builder = GraphBuilder("mixer")
    return builder.finish([builder.op("Conv", builder.input("image", (1, 4, 6, 8)), WEIGHT, name="file")], card)


def mixed(tensors):
    return np.einsum("oc,nchw->nohw", WEIGHT[..., 0, 0], tensors)


def run_all(model, inputs, output=None):
    return list(netkiln.run(model, inputs, output, engine="reference"))


@pytest.fixture(params=["folder", "list", "batch", "npz"])
def arrays(request, tmp_path):
    (tmp_path / "in").mkdir()
    for index, tensor in enumerate(TENSORS):
        np.save(tmp_path / "in" / f"{index:02}.npy", tensor[None] if index % 2 else tensor.astype(np.float64))
    np.save(tmp_path / "all.npy", TENSORS)
    np.savez(tmp_path / "all.npz", image=TENSORS, labels=np.arange(24))
    save(tmp_path / "list.txt", "".join(f"in/{index:02}.npy\n" for index in range(24)))
    return tmp_path / {"folder": "in", "list": "list.txt", "batch": "all.npy", "npz": "all.npz"}[request.param]


def test_arrays_are_samples_as_they_are(arrays):
    np.testing.assert_array_equal([sample.inputs[0][0] for sample in open_samples(arrays, mixer())], TENSORS)


def test_arrays_run_and_each_gets_an_npz(arrays, tmp_path):
    written = [np.load(result.files["npz"])["file"][0] for result in run_all(mixer(), arrays, tmp_path / "out")]
    np.testing.assert_allclose(written, mixed(TENSORS), atol=1e-5)


def test_several_inputs_are_found_by_name(tmp_path):
    builder = GraphBuilder("less")
    model = builder.finish(
        [builder.op("Sub", builder.input("a", (1, 2)), builder.input("b", (1, 2)), name="c")], Card()
    )
    np.savez(tmp_path / "x.npz", b=[[1.0, 2.0]], a=[[5.0, 9.0]])
    (result,) = run_all(model, tmp_path / "x.npz")
    assert result.outputs["c"].tolist() == [[4, 7]]


def test_integers_in_an_array_file_are_a_photo(tmp_path):
    np.save(tmp_path / "a.npy", plain("green"))
    (result,) = run_all(color_classifier(), tmp_path / "a.npy")
    assert (result.prediction.classes[0].label, result.to_record()["width"]) == ("green", 16)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (np.array([{}]), "pickled"),
        (TENSORS[0].transpose(1, 2, 0), "channels first"),
        (TENSORS[0] * np.nan, "NaN"),
        (b"text", "not a NumPy file"),
        (b"\x93NUMPY\x01\x00", "damaged"),
    ],
)
def test_a_bad_array_is_named_and_the_rest_go_on(tmp_path, content, cause):
    save(tmp_path / "a.npy", content) if isinstance(content, bytes) else np.save(tmp_path / "a.npy", content)
    np.save(tmp_path / "b.npy", TENSORS[0])
    bad, good = run_all(mixer(), tmp_path)
    assert "a.npy" in bad.error.message and cause in str(bad.error) and good.error is None


def test_raw_outputs_are_printed_and_written_for_photos_and_frames(tmp_path, cli):
    builder = GraphBuilder("same")
    depth = builder.op("Relu", builder.input("image", (1, 3, 12, 16)), name="depth")
    builder.finish([depth], Card(preprocessing=UNIT)).save(tmp_path / "net.onnx")
    photo, clip = save(tmp_path / "a.png", plain((51, 102, 204))), save(tmp_path / "b.mjpeg", jpeg(noise(0)) * 2)
    line = ("run", tmp_path / "net.onnx", "--engine", "reference", photo)
    assert cli(*line, "-o", tmp_path / "one.npz").out.splitlines()[1] == "  depth 1x3x12x16, from 0.2 to 0.8"
    np.testing.assert_allclose(np.load(tmp_path / "one.npz")["depth"][0, :, 0, 0], [0.2, 0.4, 0.8])
    records = [json.loads(text) for text in cli(*line, clip, "-o", tmp_path / "out", "--json").out.splitlines()]
    assert [record["outputs"] for record in records] == [{"depth": [1, 3, 12, 16]}] * 3
    names = ["a.outputs.npz", "b.outputs/000000.npz", "b.outputs/000001.npz"]
    assert [record["npz"] for record in records] == [str(tmp_path / "out" / name) for name in names]


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["npy", "png"])
def test_a_four_channel_network_is_checked_calibrated_and_built(tmp_path, cli, suffix):
    mean, std = np.array([100, 110, 120, 130]), np.array([50, 60, 70, 80])
    photos = np.random.default_rng(1).integers(0, 256, (24, 6, 8, 4), np.uint8)
    tensors = ((photos - mean) / std).transpose(0, 3, 1, 2).astype(np.float32)
    (tmp_path / "in").mkdir()
    for index in range(24):
        path = tmp_path / "in" / f"{index}.{suffix}"
        np.save(path, tensors[index]) if suffix == "npy" else save(path, photos[index])
    mixer().save(tmp_path / "net.onnx")
    flags = ["--mean", "100,110,120,130", "--std", "50,60,70,80"] if suffix == "png" else []
    for verb in (
        ["check"],
        ["quantize", "-o", tmp_path / "q.onnx"],
        ["build", "--precision", "int8", "-o", tmp_path / "c"],
    ):
        outcome = cli(*verb, tmp_path / "net.onnx", "--images", tmp_path / "in", *flags)
        assert outcome.code == 0, outcome.err
    found = [result.outputs["file"][0] for result in run_all(netkiln.load(tmp_path / "q.onnx"), tmp_path / "in")]
    assert np.abs(found - mixed(tensors)).mean() < 0.05
