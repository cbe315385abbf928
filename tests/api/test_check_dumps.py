import numpy as np
import pytest

import netkiln
from netkiln.compress.fp16 import plain_fp16, repair_fp16
from netkiln.errors import DataError, OutputError
from netkiln.model import Card
from netkiln.ops.builder import GraphBuilder
from netkiln.tasks.samples import open_samples

from support import assert_close
from support.checking import (
    Faulty,
    arrays,
    blamed,
    chain,
    first_index_set_to,
    network,
    statuses,
    unpooling,
    with_a_near_tie,
)
from support.rescaled import tensors


def device_dump(folder, engine, x, convert=lambda array: array, only=None):
    folder.mkdir(exist_ok=True)
    for name, array in [("x", x), *engine.trace(x)]:
        if name == "x" or only is None or name in only:
            np.save(folder / f"{name}.npy", convert(array))
    return folder


def test_a_dump_holds_every_tensor_in_its_true_scale_and_reads_back(tmp_path):
    model, samples = chain(100, 200, 1e-3), arrays(2)
    repaired = repair_fp16(model, open_samples(samples, model)).model
    netkiln.check(repaired, samples, dump=tmp_path)
    expected = tensors(model, samples[1])
    for name in ("r", "c", "s", "p", "y"):
        assert_close(np.load(tmp_path / "0001-array_1" / f"{name}.npy"), expected[name], 3e-3)
    assert netkiln.check(model, against_dump=tmp_path, precision="fp16").passed
    report = netkiln.check(model, against_dump=tmp_path)
    assert report.samples == 2 and "`precision`" in report.first_failure.advice


def test_a_devices_scaled_tensors_are_unscaled(tmp_path):
    model, (x,) = chain(100, 200, 1e-3), arrays(1)
    repaired = repair_fp16(model, open_samples([x], model)).model
    device_dump(tmp_path, netkiln.compile(repaired, "reference"), x, np.float32)
    report = netkiln.check(repaired, reference=model, against_dump=tmp_path)
    assert not report.first_failure and report.layers[2].scale < 1 and report.layers[2].range[1] > 65504


@pytest.mark.parametrize(
    "convert",
    [
        np.float64,
        lambda a: a[0],
        lambda a: a[0].transpose(1, 2, 0),
        np.ravel,
        lambda a: a.transpose(0, 2, 3, 1).ravel(),
    ],
)
def test_the_culprit_is_found_in_any_layout(tmp_path, convert):
    (x,) = arrays(1)
    device_dump(tmp_path, Faulty(chain(), "c", lambda c: c + 1), x, convert)
    report = netkiln.check(chain(), [x], against_dump=tmp_path)
    assert blamed(report) == ("second", "mismatch")
    assert list(statuses(report).values()) == ["passed"] * 3 + ["failed"] + ["inherited"] * 3


def test_files_may_be_few_and_named_after_layers(tmp_path):
    (x,) = arrays(1)
    traced = dict(Faulty(chain(), "c", lambda c: c + 1).trace(x))
    for file, name in {"ACT.NPY": "r", "second-relu_0.npy": "s", "notes.npy": "a"}.items():
        with (tmp_path / file).open("wb") as opened:
            np.save(opened, traced[name])
    report = netkiln.check(chain(), [x], against_dump=tmp_path)
    assert statuses(report) == {"act": "passed", "second/Relu": "failed"} and report.agreement is None
    assert "lacks 5 tensors" in report.notes[0] and "notes.npy" in report.notes[1]


@pytest.mark.parametrize(("limit", "cause"), [(np.inf, "overflow"), (65504, "saturation")])
def test_an_fp16_device_that_overflows_or_clamps(tmp_path, limit, cause):
    model, (x,) = chain(100, 200, 1e-3), arrays(1)
    engine = netkiln.compile(plain_fp16(model), "reference")
    device_dump(tmp_path, engine, x, lambda array: array.clip(-limit, limit), only=("r", "s"))
    report = netkiln.check(model, against_dump=tmp_path)
    assert blamed(report) == ("second/Relu", cause) and "quantize" in report.first_failure.command


def test_a_near_tie_on_a_device_that_keeps_its_indices_to_itself(tmp_path):
    shape = (1, 3, 64, 64)
    model, x = unpooling(shape).with_card(Card(task="segment")), with_a_near_tie(*arrays(1, shape=shape))

    def nudged(a):
        a.flat[1] += 2e-6
        return a

    assert netkiln.check(model, against_dump=device_dump(tmp_path, Faulty(model, "a", nudged), x, only="apy")).passed
    device_dump(tmp_path, Faulty(model, "i", first_index_set_to(64)), x, only="apy")
    assert blamed(netkiln.check(model, against_dump=tmp_path)) == ("unpool", "mismatch")


def test_an_input_that_was_preprocessed_otherwise_is_pointed_out(tmp_path):
    (x,) = arrays(1)
    device_dump(tmp_path, netkiln.compile(chain(), "reference"), x[:, ::-1].copy())
    report = netkiln.check(chain(), [x], against_dump=tmp_path)
    assert report.passed and "check the preprocessing" in report.notes[0]


def test_a_dump_replaces_only_its_own_files(tmp_path):
    def dump(count=1, **options):
        return netkiln.check(chain(), arrays(count), engine="reference", dump=tmp_path, **options)

    dump(2)
    assert "0001-array_1" in dump().notes[0]
    edited = tmp_path / "0000-array_0" / "y.npy"
    edited.write_bytes(b"from the device")
    with pytest.raises(OutputError, match=r"y\.npy"):
        dump()
    assert edited.read_bytes() == b"from the device"
    assert dump(force=True).passed


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "holds no .npy"),
        ({"y": np.zeros((1, 4, 6, 5))}, "lacks the input, x.npy"),
        ({"x": arrays(1)[0]}, "has the name of a layer"),
        ({"x": arrays(1)[0], "y": np.zeros((4, 7))}, r"y.npy has shape \(4, 7\)"),
        ({"x": arrays(1)[0], "y": np.array([{}])}, "y.npy is not"),
        ({"x": arrays(1)[0], "y": np.array(["text"])}, "y.npy is not"),
    ],
)
def test_dumps_that_cannot_be_used(tmp_path, files, message):
    for name, array in files.items():
        np.save(tmp_path / name, array)
    with pytest.raises(DataError, match=message):
        netkiln.check(chain(), against_dump=tmp_path)


def test_a_tensor_that_is_absent_does_not_take_its_neighbours_file(tmp_path):
    model, (x,) = network("[one] a = Abs(x); [two] a_0 = Neg(a); y = Exp(a_0)"), arrays(1)
    device_dump(tmp_path, netkiln.compile(model, "reference"), x, only=("a_0", "y"))
    report = netkiln.check(model, against_dump=tmp_path)
    assert report.passed and [layer.tensor for layer in report.layers] == ["a_0", "y"]


def test_every_name_becomes_a_file_that_windows_allows_too(tmp_path):
    net = GraphBuilder("net")
    x = net.input("x", (1, 3, 12, 10))
    for name in ("aux", "NUL.1", "層" * 100, "a" + "." + "b" * 119):
        x = net.op("Neg", x, name=name)
    model = net.finish([x])
    netkiln.check(model, arrays(1), engine="reference", dump=tmp_path)
    assert not {path.name.partition(".")[0].lower() for path in tmp_path.glob("*/*.npy")} & {"aux", "nul", ""}
    assert len(netkiln.check(model, against_dump=tmp_path).layers) == 4
