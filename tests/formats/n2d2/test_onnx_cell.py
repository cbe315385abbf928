import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

import netkiln
from netkiln.errors import ModelError
from netkiln.formats.n2d2.writer import write_weights

from support import assert_close
from support.n2d2 import sections, write_color_classes, write_ini, write_numbers

RANDOM = np.random.default_rng(0)
X, W, B = (RANDOM.standard_normal(shape, np.float32) for shape in ((1, 1, 2, 3), (6, 4), (4,)))
B[0] = 1  # Without one unit that the ReLU lets through, nothing could learn.
HIDDEN = np.maximum(X.reshape(1, 6) @ W + B, 0)
CELLS = {"sp": "SizeX=3 | SizeY=2", "onnx": "Input=sp | Type=ONNX | File=inner.onnx"}


def write_onnx(folder, nodes, shapes, **arrays):
    ports = [helper.make_tensor_value_info(name, 1, shape) for name, shape in shapes.items()]
    constants = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    graph = helper.make_graph(nodes, "inner", ports[:1], ports[1:], constants)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), folder / "inner.onnx"
    )


@pytest.fixture
def run(tmp_path):
    nodes = [
        helper.make_node("Flatten", ["x"], ["rows"]),
        helper.make_node("MatMul", ["rows", "w"], ["dense/product:0"]),
        helper.make_node("Add", ["dense/product:0", "b"], ["sum"]),
        helper.make_node("Relu", ["sum"], ["hidden"]),
        helper.make_node("Softmax", ["hidden"], ["scores"]),
    ]
    write_onnx(tmp_path, nodes, {"x": X.shape, "scores": (1, 4)}, w=W, b=B)

    def run(cells, weights=None):
        model = netkiln.load(write_ini(tmp_path, sections(**CELLS | cells)), weights=weights)
        return netkiln.compile(model, engine="reference")(X)[0]

    return run


def test_quantizers_in_the_sections_of_a_layer_apply(run):
    keys = "QWeight=SAT | QWeight.Range=1 | QAct=SAT | QAct.Range=4 | QAct.Alpha=2"
    wanted = np.rint(2 * np.clip(X.reshape(1, 6) @ np.sign(W) + B, 0, 2)) / 2
    assert_close(run({"onnx:Fc_def": keys, "hidden.Target": ""}), wanted)


def test_a_graph_that_computes_with_its_size_keeps_that_size(tmp_path):
    nodes = [
        helper.make_node("Size", ["x"], ["count"]),
        helper.make_node("Cast", ["count"], ["divisor"], to=1),
        helper.make_node("Div", ["x", "divisor"], ["y"]),
    ]
    write_onnx(tmp_path, nodes, {"x": X.shape, "y": X.shape})
    model = netkiln.load(write_ini(tmp_path, sections(**CELLS)))
    with pytest.raises(ModelError, match="was fixed at 3x2"):
        netkiln.load(model, size=(6, 4))


def test_a_transposed_graph_takes_a_transposed_image_and_weights_folder(tmp_path, cli):
    network = torch.nn.Sequential(torch.nn.Conv2d(1, 2, (2, 3)), torch.nn.Flatten(), torch.nn.Linear(12, 3))
    kernel, bias, dense, offsets = (tensor.detach().numpy() for tensor in network.parameters())
    nodes = [
        helper.make_node("Conv", ["x", "k", "b"], ["c"]),
        helper.make_node("Flatten", ["c"], ["rows"]),
        helper.make_node("Gemm", ["rows", "w", "o"], ["y"], transB=1),
    ]
    write_onnx(tmp_path, nodes, {"x": (1, 1, 3, 5), "y": (1, 3)}, k=kernel, b=bias, w=dense, o=offsets)
    x, inner = torch.rand(1, 1, 3, 5), "Type=ONNX | File=inner.onnx | Transpose=1"

    def run(image, weights="/dev/null", **cells):
        path = write_ini(tmp_path, sections(sp=f"SizeX={image.shape[3]} | SizeY={image.shape[2]}", **cells))
        assert cli("n2d2", path, "-w", weights).code == 0
        return netkiln.compile(netkiln.load(path, weights=weights), engine="reference")(image.numpy())[0]

    wanted = network(x).detach().numpy()
    turn = "Input=sp | Type=Transpose | NbOutputs=1 | Perm=1 0 2 3"
    assert_close(run(x, turn=turn, onnx=f"Input=turn | {inner}"), wanted)
    assert_close(run(x.mT, onnx=f"Input=sp | {inner}", **{"c.Target": ""}), network[0](x).mT.detach().numpy())
    files = {"c_weights": kernel.swapaxes(2, 3), "y_weights": 2 * dense.reshape(3, 2, 2, 3).swapaxes(2, 3)}
    write_numbers(tmp_path / "w", **files, c_biases=bias, y_biases=2 * offsets)
    assert_close(run(x.mT, tmp_path / "w", onnx=f"Input=sp | {inner}"), 2 * wanted)
    write_weights(netkiln.load(tmp_path / "net.ini", weights=tmp_path / "w"), tmp_path / "again")
    for name, array in files.items():
        assert np.allclose(np.loadtxt(tmp_path / f"again/{name}.syntxt").ravel(), array.ravel())


def test_the_whole_file(run):
    assert_close(run({}, "/dev/null"), np.exp(HIDDEN) / np.exp(HIDDEN).sum())


def test_a_target_on_a_layer_includes_its_bias_and_activation(run):
    assert_close(run({"dense/product:0.Target-Top5": "TopN=5"}), HIDDEN)


def test_ignored_layers_are_dropped(run):
    assert_close(run({"onnx": CELLS["onnx"] + " | Ignore=scores"}), HIDDEN)
    with pytest.raises(ModelError, match="is a target on scores, and there is no such"):
        run({"onnx": CELLS["onnx"] + " | Ignore=hidden", "scores.Target": ""})


def test_cells_follow_a_tensor_and_a_weights_folder_covers_both(run, tmp_path):
    head = "Input=onnx,hidden | Type=Fc | NbOutputs=[hidden]_NbOutputs | NoBias=1 | ActivationFunction=Linear"
    write_numbers(tmp_path / "w", fc_weights=2 * np.eye(4))
    assert_close(run({"fc": head}, tmp_path / "w"), 2 * HIDDEN)
    write_numbers(tmp_path / "w", dense_product_0_weights=3 * W.T, dense_product_0_biases=3 * B)
    assert_close(run({"fc": head}, tmp_path / "w"), 6 * HIDDEN)


@pytest.mark.parametrize(("setting", "is_kept"), [("BackPropagate=0", True), ("BackPropagate=1", False)])
def test_transfer_learning_comes_back_from_its_weights_folder(run, tmp_path, setting, is_kept):
    head = {"fc": f"Input=onnx,hidden | Type=Fc | NbOutputs=3 | {setting}", "onnx:Fc_def": "Solvers.LearningRate=0.5"}
    path = write_ini(tmp_path, sections(**CELLS | head))
    netkiln.train(path, write_color_classes(tmp_path / "photos", count=2), tmp_path / "run", steps=4, threads=1)
    trained = netkiln.load(tmp_path / "run/last.onnx")
    write_weights(trained, tmp_path / "w")
    assert np.array_equal(run(head, tmp_path / "w"), netkiln.compile(trained, engine="reference")(X)[0])
    assert np.allclose(np.loadtxt(tmp_path / "w/dense_product_0_weights.syntxt"), W.T) == is_kept
