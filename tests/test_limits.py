"""Past each limit the refusal names the file and the limit, and comes before the memory or the time is taken."""

import gzip
import json
import re
import struct
import subprocess
import sys
import zlib

import numpy as np
import onnx
import pytest
from onnx import helper

import netkiln
from netkiln import limits

from support import ROOT, caffe, n2d2

pytest.importorskip("resource")

# One process takes every case, as starting it costs more than they do. Each gets the same CPU time and memory afresh.
CHILD = """
import json, pathlib, resource, sys, time
import netkiln
from netkiln.data.images import read_image

def cap(kind, value):
    resource.setrlimit(kind, (value, resource.getrlimit(kind)[1]))

verbs = {
    "load": netkiln.load,
    "audit": netkiln.audit,
    "card": lambda path: netkiln.load(sys.argv[1], card=path),
    "labels": lambda path: netkiln.load(sys.argv[1], labels=path),
    "weights": lambda path: netkiln.load(sys.argv[1], weights=path),
    "size": lambda path: netkiln.load(path, size=(99999, 99999)),
    "batch": lambda path: netkiln.build(netkiln.load(path, random_weights=True), batch=10**9),
    "recipe": netkiln.Recipe.read,
    "image": read_image,
}
if sys.platform == "linux":
    mapped = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    cap(resource.RLIMIT_AS, mapped + 2**30)
for name, verb, path in json.load(sys.stdin):
    cap(resource.RLIMIT_CPU, int(time.process_time()) + 20)
    try:
        verbs[verb](pathlib.Path(path))
        outcome = "accepted"
    except netkiln.NetkilnError as error:
        outcome = str(error)
    except MemoryError:
        outcome = "out of memory"
    print(json.dumps([name, outcome]), flush=True)
"""

NET = "[net]\nwidth=8\nheight=8\nchannels=3\n"
SP = "[sp]\nSizeX=8\nSizeY=8\n"
# Each of nine levels repeats the one before it ten times.
LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 10)}]\n" for n in range(9))
MANY = limits.LAYERS.most + 1


def png(width, height):
    """A header that promises an image of this size."""
    chunks = [b"IHDR" + struct.pack(">2I5B", width, height, 8, 2, 0, 0, 0), b"IDAT" + zlib.compress(bytes(9)), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def onnx_file(nodes, shape=(1, 3, 8, 8), functions=(), **constants):
    x, y = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape), onnx.ValueInfoProto(name="y")
    tensors = [onnx.numpy_helper.from_array(np.array(array), name) for name, array in constants.items()]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("own", 1)]
    graph = helper.make_graph(nodes, "net", [x], [y], tensors)
    return helper.make_model(graph, opset_imports=opsets, functions=functions, ir_version=10).SerializeToString()


def doubling_functions():
    def call(level, source, result):
        return helper.make_node(f"f{level}" if level else "Relu", [source], [result], domain="own" if level else "")

    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("own", 1)]
    bodies = {level + 1: [call(level, "x", "t"), call(level, "t", "y")] for level in range(40)}
    functions = [helper.make_function("own", f"f{level}", ["x"], ["y"], body, opsets) for level, body in bodies.items()]
    return onnx_file([call(40, "x", "y")], functions=functions)


RELU = helper.make_node("Relu", ["x"], ["y"])
FILLED = [helper.make_node("ConstantOfShape", ["n"], ["c"]), helper.make_node("Add", ["x", "c"], ["y"])]
WIDE = n2d2.sections(fc="Input=sp | Type=Fc | NbOutputs=999999")
BONNET = "name: bonnet_mobilenets\ndropout: 0\nbn_decay: 0.9\nn_lyr: [1, 1, 1, 1, 1]\nn_k_lyr: "

# The limit, the verb, the file's name, and its content, or its size if it is all zeros. Then any other files.
CASES = [
    (limits.DESCRIPTION_FILE, "load", "net.cfg", 2**33),
    (limits.DESCRIPTION_FILE, "load", "net.prototxt", 8_000_001),
    (limits.DESCRIPTION_FILE, "load", "net.ini", 2**33),
    (limits.DESCRIPTION_FILE, "card", "card.json", 2**33),
    (limits.DESCRIPTION_FILE, "recipe", "recipe.yaml", 2**33),
    (limits.DESCRIPTION_FILE, "labels", "net.names", 2**33),
    (limits.LABEL_FILE, "audit", "instances.json", 2**33),
    (limits.LABEL_FILE, "audit", "train.txt", 2**33),
    (
        limits.LABEL_FILE,
        "audit",
        "images-idx3-ubyte.gz",
        gzip.compress(struct.pack(">4I", 2051, 10**9, 28, 28)),
        {"labels-idx1-ubyte": ""},
    ),
    (limits.WEIGHT_FILE, "weights", "net.weights", 2**33),
    (limits.WEIGHT_FILE, "load", "net.onnx", 2**33),
    (limits.TENSOR_VALUES, "load", "net.cfg", NET + "[upsample]\nstride=99999\n"),
    (limits.TENSOR_VALUES, "size", "net.cfg", NET + "[avgpool]\n"),
    (limits.TENSOR_VALUES, "load", "net.prototxt", caffe.data(1, 2**62, 4, 4) + caffe.layer("ReLU", "y", "data")),
    (limits.TENSOR_VALUES, "load", "net.onnx", onnx_file([RELU], (1, 3, 2**20, 2**20))),
    (limits.TENSOR_VALUES, "size", "net.onnx", onnx_file([RELU])),
    (limits.WEIGHTS, "load", "net.cfg", NET + "[conv]\nfilters=8000\n[conv]\nfilters=8000\nsize=3\npad=1\n"),
    (limits.WEIGHTS, "load", "net.prototxt", caffe.data(1, 8000, 4, 4) + caffe.conv("y", "data", 8000)),
    (limits.WEIGHTS, "load", "net.ini", "[sp]\nSizeX=99\nSizeY=99\n" + WIDE),
    (limits.WEIGHTS, "load", "net.onnx", onnx_file(FILLED, (1,), n=[2**30])),
    (limits.LAYERS, "load", "net.cfg", NET + "[avgpool]\n" * MANY),
    (limits.LAYERS, "load", "net.prototxt", "layer {}\n" * MANY),
    (limits.LAYERS, "load", "net.ini", SP + "".join(f"[c{index}]\nInput=sp\n" for index in range(MANY))),
    (limits.LAYERS, "load", "net.onnx", doubling_functions()),
    (limits.CLASSES, "audit", "data.yaml", "train: all.txt\nnc: 9999999999\n", {"all.txt": "a.png\n"}),
    (limits.NESTING, "load", "net.prototxt", "a {" * 99999),
    (limits.NESTING, "load", "net.ini", "[sp]\nSizeX=[sp]SizeX\n"),
    (limits.NESTING, "card", "card.yaml", "labels: " + "[" * 99999),
    (limits.NESTING, "recipe", "recipe.yaml", "optimizer: &a {rate: *a}"),
    (limits.JSON_NESTING, "card", "card.json", "[" * 99999),
    (limits.JSON_NESTING, "audit", "instances.json", "[" * 99999),
    (limits.EXPANDED_CHARACTERS, "card", "card.yaml", LAUGHS),
    (limits.EXPANDED_CHARACTERS, "recipe", "recipe.yaml", LAUGHS),
    (limits.EXPANDED_CHARACTERS, "audit", "data.yaml", LAUGHS),
    (
        limits.EXPANDED_CHARACTERS,
        "load",
        "net.ini",
        "[a@net.ini.tpl]\nA=1\n",
        {"net.ini.tpl": "{% for I in range(99) %}{% set A %}{{A}}{{A}}{% endset %}{% endfor %}"},
    ),
    (
        limits.TEMPLATE_STEPS,
        "load",
        "net.ini",
        "[a@net.ini.tpl]\n",
        {"net.ini.tpl": "{% for I in range(999999999999) %}{% endfor %}"},
    ),
    (
        limits.INI_ENTRIES,
        "load",
        "net.ini",
        "[b]\n" + "".join(f"K{n}=1\n" for n in range(999)) + "".join(f"[s{n}] b\n" for n in range(999)),
    ),
    (
        limits.INI_WORK,
        "load",
        "net.ini",
        "$A0=1\n" + "".join(f"$A{n + 1}={f'${{A{n}}}' * 10}\n" for n in range(12)) + "[sp]\nSizeX=${A12}",
    ),
    (limits.BATCH, "batch", "net.cfg", NET + "[conv]\n"),
    (limits.IMAGE_PIXELS, "image", "large.png", png(60000, 60000)),
]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    (small := tmp_path_factory.mktemp("small") / "small.cfg").write_text(NET + "[conv]\n")
    jobs, sparse = [], []
    for index, (_, verb, name, content, *others) in enumerate(CASES):
        folder = tmp_path_factory.mktemp("limit")
        for each, held in {name: content, **(others[0] if others else {})}.items():
            with (folder / each).open("wb") as file:
                if isinstance(held, int):
                    file.truncate(held)
                    sparse.append(folder / each)
                else:
                    file.write(held.encode() if isinstance(held, str) else held)
        jobs.append((index, verb, str(folder / name)))
    child = subprocess.run([sys.executable, "-c", CHILD, small], input=json.dumps(jobs), capture_output=True, text=True)
    for path in sparse:
        path.unlink()
    found = dict(map(json.loads, child.stdout.splitlines()))
    return [found.get(index, f"the process ended with {child.returncode}: {child.stderr}") for index, *_ in jobs]


@pytest.mark.slow
@pytest.mark.parametrize("index", range(len(CASES)), ids=[f"{name} {limit.unit}" for limit, _, name, *_ in CASES])
def test_past_a_limit_the_refusal_is_clear_and_quick(outcomes, index):
    limit, _, name, *_ = CASES[index]
    assert f"limit of {limit.most:,} {limit.unit}" in outcomes[index]
    assert (name.partition(".")[0] if limit is limits.BATCH else name) in outcomes[index]  # A Model has no file.


def test_every_limit_is_tested_and_documented():
    known = {limit for limit in vars(limits).values() if isinstance(limit, limits.Limit)}
    assert known == {limit for limit, *_ in CASES}
    stated = re.findall(
        r"^\|[^|]+\| ([\d,]+) \|", (ROOT / "docs/reference/limits.md").read_text(encoding="utf-8"), re.MULTILINE
    )
    assert sorted(stated) == sorted(f"{limit.most:,}" for limit in known)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("net.cfg", NET + "[conv]\nfilters=12\n" * 9),
        ("net.prototxt", caffe.data(1, 12, 4, 4) + "".join(caffe.conv(f"c{n}", "data", 2) for n in range(9))),
        ("net.ini", SP + n2d2.sections(**{f"c{n}": "Input=sp | Type=Fc | NbOutputs=4" for n in range(9)})),
        ("net.yaml", BONNET + "[4, 1, 5, 1, 6, 1, 5, 1, 4, 1, 4, 1]"),
    ],
    ids=lambda item: item[:12],
)
@pytest.mark.filterwarnings("ignore::netkiln.NetkilnWarning")
def test_the_weights_of_all_layers_count_together(tmp_path, monkeypatch, name, text):
    (tmp_path / name).write_text(text)
    sizes = [value.const_value.size for value in netkiln.load(tmp_path / name).graph.initializers.values()]
    monkeypatch.setattr(limits, "WEIGHTS", limits.Limit(2 * max(sizes), "weights"))
    with pytest.raises(netkiln.NetkilnError, match=f"{name}.* passes the limit"):
        netkiln.load(tmp_path / name)


@pytest.mark.parametrize("kept", [False, True])
def test_folded_constants_count_while_something_reads_them(monkeypatch, kept):
    nodes = [helper.make_node("Neg", [f"c{n}"], [f"c{n + 1}"]) for n in range(9)]
    nodes.append(helper.make_node("Sum", ["x", *(f"c{n}" for n in range(0 if kept else 9, 10))], ["y"]))
    proto = onnx.load_from_string(onnx_file(nodes, (100,), c0=np.ones(100, np.float32)))
    monkeypatch.setattr(limits, "WEIGHTS", limits.Limit(250, "weights"))
    if kept:
        with pytest.raises(netkiln.NetkilnError, match="limit of 250 weights"):
            netkiln.load(proto)
    else:
        assert netkiln.load(proto).graph.initializers["c9"].const_value.numpy().tolist() == [-1] * 100
