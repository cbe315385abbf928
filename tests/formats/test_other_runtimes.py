"""A file that netkiln does not read is named for what it is."""

import pytest

import netkiln
from netkiln.errors import NetkilnError

FILES = {
    "ir.xml": (b'<?xml version="1.0"?>\n<net name="m" version="11">\n<layers>', "OpenVINO"),
    "saved.xml": (b'\xef\xbb\xbf<?xml version="1.0" ?>\r\n<!-- mine -->\r\n<net name="m">', "OpenVINO"),
    "faces.xml": (b'<?xml version="1.0"?>\n<!-- licence -->\n<opencv_storage>', "OpenCV"),
    "licensed.xml": (b'<?xml version="1.0"?>\n<!--' + b" licence" * 200 + b"-->\n<opencv_storage>", "XML document"),
    "boxes.xml": (b"<annotation><folder>VOC</folder>", "XML document"),
    "m.param": (b"7767517\n3 3\nInput data 0 1 data\n", "ncnn"),
    "model.json": (b'{"format": "graph-model", "generatedBy": "2.4"', "TensorFlow.js"),
    "m-symbol.json": (b'{\n  "nodes": [\n    {\n      "op": "null"', "MXNet"),
    "m.mlmodel": (b"\x08\x04\x12\x20" + bytes(32), "Core ML"),
    "m.engine": (b"ftrt\0\0\0\0", "TensorRT"),
}


@pytest.mark.parametrize("name", FILES)
def test_it_is_no_failed_download(tmp_path, name):
    content, kind = FILES[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(NetkilnError, match=kind) as caught:
        netkiln.load(tmp_path / name)
    assert "download" not in " ".join(caught.value.details)


def test_a_servers_error_still_is(tmp_path):
    (tmp_path / "m.onnx").write_bytes(b'<?xml version="1.0" encoding="UTF-8"?>\n<Error><Code>AccessDenied</Code>')
    with pytest.raises(NetkilnError) as caught:
        netkiln.load(tmp_path / "m.onnx")
    assert "download" in " ".join(caught.value.details)
