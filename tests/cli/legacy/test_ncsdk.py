import re
from pathlib import Path

import numpy as np
import pytest

import netkiln
from netkiln.compress.fp16 import is_fp16
from netkiln.ops.builder import GraphBuilder

from support import assert_close
from support.tensorflow import tf  # noqa: F401
from support.toys import plain, save

pytestmark = pytest.mark.slow

LINE = re.compile(r"^Obtained (.+): ([^%\s]+)(?:% \(max allowed=(\d)%\), (Pass|Fail))?$", re.MULTILINE)
LABELS = ["Min Pixel Accuracy", "Average Pixel Accuracy", "Percentage of wrong values", "Pixel-wise L2 error"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Three layers that multiply by 1,000, by 1,000 and by 0.001. The second overflows FP16."""
    monkeypatch.chdir(tmp_path)
    net = GraphBuilder("net")
    x = net.input("data", (1, 3, 4, 4))
    for name, factor in (("a", 1e3), ("b", 1e3), ("c", 1e-3)):
        kernel = (factor * np.eye(3)).reshape(3, 3, 1, 1)
        x = net.op("Relu", net.op("Conv", x, kernel, name=name), name=f"{name}/Relu")
    net.finish([x]).save("net.onnx")


def test_a_layer_in_range_passes_with_figures_that_follow_from_rounding(cli):
    result = cli("mvNCCheck", "net.onnx", "-s", 12, "-on=a/Relu")
    assert result.code == 0
    assert "note: -s 12 is passed over" in result.err
    assert "+ netkiln check net.onnx --outputs a/Relu --precision fp16" in result.err
    lines = LINE.findall(result.out)
    assert [(line[0], *line[2:]) for line in lines] == [
        *((label, limit, "Pass") for label, limit in zip(LABELS, "2101", strict=True)),
        ("Global Sum Difference", "", ""),
    ]
    x = np.random.default_rng(0).random(48, np.float32)
    error = np.abs((x.astype(np.float16).astype(np.float32) * 1000).astype(np.float16) - x * 1000)
    shares = np.array([error.max(), error.mean(), 0, np.sqrt(np.mean(error**2))]) / (x.max() * 10)
    assert [float(line[1]) for line in lines] == pytest.approx([*shares, error.sum()], rel=1e-3)
    assert f"Expected:  (3, 4, 4)\n1) {x.argmax()} {x.max() * 1000:.6g}\n" in result.out


def test_overflow_fails_all_four_and_is_named(cli):
    result = cli("mvNCCheck", "net.onnx")
    assert result.code == 1
    assert [line[3] for line in LINE.findall(result.out)] == ["Fail"] * 4 + [""]
    assert re.search(r"\bb\b.*overflow|overflow.*\bb\b", result.out)


@pytest.mark.parametrize(("order", "first"), [("2,1,0", 32), ("0,1,2", 0)])
def test_an_image_is_scaled_shifted_and_ordered(cli, order, first):
    save(Path("red.png"), plain((255, 0, 0)))
    result = cli("mvNCCheck", "net.onnx", "-on", "a", "-i", "red.png", "-S", 4, "-M", 1, "-cs", order, "-id", 0)
    assert f"Expected:  (3, 4, 4)\n1) {first + 15} 3000\n" in result.out
    assert (f"Top-1 is {first} (expected 0)" in result.out, result.code) == (True, bool(first))


def test_the_first_node_is_run(cli):
    result = cli("mvNCCheck", "net.onnx", "-in", "b", "-on", "b/Relu")
    assert "--inputs a/Relu --outputs b/Relu" in result.err
    assert result.code == 0


def test_profile_has_ncsdks_table(cli):
    result = cli("mvNCProfile", "net.onnx", "-s", 12, "-is", 100, 200)
    assert result.out.startswith("Detailed Per Layer Profile\n")
    rows = re.findall(r"^\d+ +(\w).*/Relu +([\d.]+) +\d+\.\d +\d+\.\d{3}$", result.out, re.MULTILINE)
    # Whether the layers run as one chain depends on this CPU's cache.
    assert (rows[0][0], rows[-1][0]) == ("a", "c")
    assert sum(float(mflops) for _, mflops in rows) == pytest.approx(3 * 2 * 100 * 200 * 9 / 1e6, abs=0.15)
    assert "Total inference time" in result.out
    assert Path("output_report.html").is_file()


@pytest.mark.parametrize("photos", [(), ("--images", "red.png", "-S", 255)])
def test_compile_repairs_and_says_that_it_is_no_blob(cli, photos):
    save(Path("red.png"), plain((255, 255, 255)))
    result = cli("mvNCCompile", "net.onnx", "-s", 12, *photos)
    assert result.code == 0, result.err
    assert "graph.onnx is a repaired FP16 ONNX model. It is not a Myriad blob" in result.out
    model, x = netkiln.load("graph.onnx"), np.random.default_rng(0).random((1, 3, 4, 4), np.float32) * 255
    assert is_fp16(model)
    assert_close(netkiln.compile(model, "reference")(x)[0], 1000 * x, 2e-3)


def test_the_reported_checkpoint_line(cli, tf):  # noqa: F811
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, (None, 8, 8, 3), "input")
        for index in range(8):
            with v1.name_scope("conv2d"):
                kernel = v1.Variable(np.full((1, 1, 3, 3), 5.5 / 3, np.float32), name="kernel")
                x = tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, kernel, 1, "SAME"), [0.0, 0.0, index * 1e-3]))
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, "./deployfinal.ckpt")
    # 5.5 ** 6 fits FP16, and 5.5 ** 7 does not.
    assert cli(*["mvNCCheck", "deployfinal.ckpt.meta", "-s", "12", "-on", "conv2d_5/Relu"]).code == 0
    result = cli(*["mvNCCheck", "deployfinal.ckpt.meta", "-s", "12", "-on", "conv2d_6/Relu"])
    assert (result.code, len(LINE.findall(result.out))) == (1, 5)
    assert "Result:  (8, 8, 3)" in result.out
    assert re.search(r"conv2d_6/.*overflow|overflow.*conv2d_6/", result.out)


def test_a_layer_too_short_to_time_has_a_row(cli, monkeypatch):
    monkeypatch.setattr("netkiln.profiling.layers._RESOLUTION_MS", 1e9)
    result = cli("mvNCProfile", "net.onnx")
    assert result.code == 0 and re.search(r"c/Relu +0\.0 +0\.0 ", result.out)
