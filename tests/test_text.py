"""Text that is not Unicode does no harm in comments and paths, and is never misread as a name. Counts are English."""

import ast
import json
import os
import re

import pytest

import netkiln
from netkiln import formats
from netkiln.data.datasets import open_dataset
from netkiln.data.listing import find_images
from netkiln.errors import DataError, NetkilnError
from netkiln.text import counted

from support import ROOT
from support.toys import noise, save, stripes, voc_xml

ROW = "1 0.5 0.5 0.5 0.5"
YOLO = {"images/val/a.jpg": noise(0), "labels/val/a.txt": ROW}
COCO = {"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": [], "categories": [{"id": 1, "name": "NAME"}]}
NAMES = {"gbk": "行人", "shift_jis": "歩行者", "cp1251": "пешеход", "cp1252": "piéton"}


def write(root, files):
    for name, content in files.items():
        save(root / name, content)
    return root


@pytest.mark.parametrize("encoding", NAMES)
@pytest.mark.parametrize(
    ("name", "text", "files"),
    [
        ("classes.txt", "cat\nNAME", YOLO),
        ("data.yaml", "val: images/val\nnames: [cat, NAME]", YOLO),
        ("instances.json", "\n" + json.dumps(COCO), {}),
        ("class_dict.csv", "sky,0,0,0\nNAME,1,1,1", {"images/a.jpg": noise(0), "masks/a.png": stripes(0, 1)}),
    ],
)
def test_a_name_in_another_encoding_is_refused_with_its_line(tmp_path, encoding, name, text, files):
    write(tmp_path, {**files, name: text.replace("NAME", NAMES[encoding]).encode(encoding)})
    with pytest.raises(DataError, match=rf"(?s){name} line 2 .*save as UTF-8"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("encoding", [*NAMES, "utf-16", "utf-8"])
def test_xml_is_read_in_the_encoding_that_it_declares(tmp_path, encoding):
    name = NAMES.get(encoding, "行人")
    text = f'<?xml version="1.0" encoding="{encoding}"?>' + voc_xml((name, 1, 1, 5, 5))
    dataset = open_dataset(write(tmp_path, {"a.jpg": noise(0), "a.xml": text.encode(encoding)}))
    assert dataset.classes.names == (name,)


def test_xml_in_an_encoding_that_it_does_not_declare_is_a_finding(tmp_path):
    write(tmp_path, {"a.jpg": noise(0), "a.xml": voc_xml(("行人", 1, 1, 5, 5)).encode("gbk")})
    (finding,) = open_dataset(tmp_path).samples[0].read()[1].findings
    assert "line 3" in finding.problem and "save as UTF-8" in finding.problem


def test_a_comment_in_yaml_does_no_harm(tmp_path):
    text = "# 数据\nval: images/val  # 验证\nnames: [cat, dog] # 类别".encode("gbk")
    assert open_dataset(write(tmp_path, {**YOLO, "data.yaml": text})).classes.names == ("cat", "dog")


def test_a_listed_path_keeps_its_bytes(tmp_path):
    name = "行人.jpg".encode("gbk")
    image = save(tmp_path / os.fsdecode(name), b"")
    assert find_images(save(tmp_path / "list.txt", name)) == [image]


DESCRIPTIONS = {
    "a.cfg": "# NOTE\n[net]\nwidth=4\nheight=4\nchannels=3\n[connected]\n# NOTE\noutput=2\n",
    "a.prototxt": '# NOTE\ninput: "x" input_shape { dim: 1 dim: 3 dim: 4 dim: 4 }\n'
    'layer { name: "LAYER" type: "InnerProduct" bottom: "x" top: "y" inner_product_param { num_output: 2 } }'
    " # NOTE\n",
    "a.ini": "; NOTE\n[sp]\nSizeX=4\nSizeY=4\nNbChannels=1\n[LAYER]\nInput=sp\nType=Fc\nNbOutputs=2 ; NOTE\n",
}


@pytest.mark.filterwarnings("ignore::netkiln.errors.NetkilnWarning")
@pytest.mark.parametrize("name", DESCRIPTIONS)
def test_a_description_with_such_a_comment_is_stored_and_written_back(tmp_path, name):
    file = save(tmp_path / name, DESCRIPTIONS[name].replace("NOTE", "行人").encode("gbk"))
    netkiln.load(file, random_weights=True).save(tmp_path / "a.onnx")
    formats.write(netkiln.load(tmp_path / "a.onnx"), tmp_path / "out" / name)
    assert netkiln.load(tmp_path / "out" / name).output_shapes == netkiln.load(tmp_path / name).output_shapes


@pytest.mark.parametrize("name", ["a.prototxt", "a.ini"])
def test_a_layers_name_in_another_encoding_is_refused(tmp_path, name):
    with pytest.raises(NetkilnError, match=r"(?s)line \d.*save as UTF-8"):
        netkiln.load(save(tmp_path / name, DESCRIPTIONS[name].replace("LAYER", "行人").encode("gbk")))


def test_only_one_takes_the_singular():
    assert [counted(count, "image") for count in (0, 1, 2048)] == ["0 images", "1 image", "2,048 images"]
    assert [counted(count, "box", "boxes") for count in (1, 2)] == ["1 box", "2 boxes"]


def texts_in(path):
    """Of Python only the strings, since code may call len(s)."""
    text = path.read_text("utf-8")
    if path.suffix != ".py":
        return [text]
    return [str(node.value) for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Constant)]


def test_no_message_leaves_its_plural_to_the_reader():
    paths = [path for path in (ROOT / "src" / "netkiln").rglob("*") if path.suffix in (".py", ".jinja", ".js")]
    texts = [(path.name, text) for path in paths for text in texts_in(path)]
    assert texts and [(name, word) for name, text in texts for word in re.findall(r"\w+\(e?s\)", text)] == []
