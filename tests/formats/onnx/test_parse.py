import io
import pickle
import random
import zipfile

import onnx
import pytest

import netkiln
from netkiln.errors import ModelError, NetkilnError
from netkiln.passes import simplify

from support.onnx_text import assert_same, batch_norm, onnx_model, saved, weights


def network():
    body = """p = Pad<pads=[0, 0, 1, 1, 0, 0, 1, 1]>(x); c = Conv<strides=[2, 2]>(p, w);
        n = BatchNormalization(c, g, b, m, v); s = Constant<value=float[4] {1, 1, 2, 2}>(); u = Upsample(n, s);
        y = Softmax(u)"""
    return onnx_model((1, 1, 4, 4), body, 9, w=weights(2, 1, 3, 3), **batch_norm(2))


def archive(name):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as file:
        file.writestr(name, "")
    return content.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.onnx", b"", "is empty"),
        ("a.cfg", b"\n<!DOCTYPE html><html>", "HTML"),
        ("a.onnx", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        ("a.onnx", b"404: Not Found", "holds text.*Not Found"),
        ("a.onnx", b"\x89PNG\r\n", "an image"),
        ("a.onnx", archive("model.onnx"), "zip archive"),
        ("a.pt", archive("a/data.pkl"), "torch.onnx.export"),
        ("a.pth", pickle.dumps({}), "torch.onnx.export"),
        ("a.weights", b"\0\0\0\0", r"NETWORK\.cfg with `weights="),
        ("a.caffemodel", b"\n\0", r"NETWORK\.prototxt with `weights="),
        ("a.bin", b"\1\2\3", r"reads \.onnx, \.cfg"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_foreign_file_is_named_for_what_it_is(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(NetkilnError, match=f"(?s){name}.*{message}"):
        netkiln.load(tmp_path / name)


def test_a_file_cut_off_anywhere_is_called_truncated(tmp_path):
    proto, path = network(), tmp_path / "a.onnx"
    del proto.opset_import[1:]
    content = proto.SerializeToString()
    for length in range(2, len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(ModelError, match="truncated"):
            netkiln.load(path)


@pytest.mark.slow
def test_a_changed_byte_gives_a_model_or_one_of_our_errors(tmp_path):
    content, path, chance = network().SerializeToString(), tmp_path / "a.onnx", random.Random(0)
    refused = 0
    for _ in range(400):
        changed = bytearray(content)
        changed[chance.randrange(len(content))] = chance.choice([0, 1, 2, 7, 8, 120, 255])
        path.write_bytes(changed)
        try:
            simplify(netkiln.load(path))
        except NetkilnError:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize("name", ["Réseau 1.ONNX", "model.bin"])
def test_the_name_of_the_file_does_not_matter(name, tmp_path):
    (tmp_path / name).write_bytes(network().SerializeToString())
    assert_same(netkiln.load(str(tmp_path / name)), network())


@pytest.fixture
def external(tmp_path):
    (tmp_path / "model").mkdir()
    path = tmp_path / "model" / "a.onnx"
    return saved(network(), path, save_as_external_data=True, location="a.data", size_threshold=0)


def test_external_data_loads_even_through_the_links_of_a_download_cache(external, tmp_path):
    assert_same(netkiln.load(external), network())
    (tmp_path / "snapshot").mkdir()
    for name in ("a.onnx", "a.data"):
        (tmp_path / "snapshot" / name).symlink_to(external.with_name(name))
    assert_same(netkiln.load(tmp_path / "snapshot" / "a.onnx"), network())


def test_short_or_missing_external_data_is_named(external):
    data = external.with_name("a.data")
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(ModelError, match=r"a\.data is truncated"):
        netkiln.load(external)
    data.unlink()
    with pytest.raises(ModelError, match=r"a\.data, which is missing"):
        netkiln.load(external)


@pytest.mark.parametrize("location", ["../a.data", "{outside}", "link"])
def test_external_data_stays_in_the_folder(location, external, tmp_path):
    outside = external.with_name("a.data").rename(tmp_path / "a.data")
    external.with_name("link").symlink_to(outside)
    proto = onnx.load(external, load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = location.format(outside=outside)
    external.write_bytes(proto.SerializeToString())
    with pytest.raises(ModelError, match="outside the model's folder"):
        netkiln.load(external)
