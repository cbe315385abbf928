"""Every published prototxt, with seeded weights at a small size, against OpenCV or PyTorch."""

import pytest

from netkiln.formats import caffe
from netkiln.inspection.statistics import measure_statistics
from netkiln.passes.sampling import can_sample
from netkiln.tasks.samples import open_samples

from support import assert_close, shared
from support.caffe import caffemodel, noise, opencv, read, run
from support.caffe_torch import TorchCaffe, pooling_masks

pytestmark = pytest.mark.filterwarnings("error::netkiln.errors.NetkilnWarning")

SEGNETS = ["segnet_basic", "bayesian_segnet_basic", "segnet", "bayesian_segnet"]
# Odd at most levels, unlike the 480x360 that the files spell out.
SIZE = (70, 45)


def seeded(folder, name, x):
    """The prototxt's path, and PyTorch's version of it, whose weights are saved in `folder`."""
    path = shared("formats", "caffe", f"{name}.prototxt")
    oracle = TorchCaffe(path.read_text())
    oracle(x)
    (folder / "seeded.caffemodel").write_bytes(caffemodel(oracle.weights))
    return path, oracle


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "side"),
    [
        ("bvlc_alexnet", 67),
        ("bvlc_reference_caffenet", 67),
        ("bvlc_reference_rcnn_ilsvrc13", 67),
        ("finetune_flickr_style", 67),
        ("bvlc_googlenet", 224),
    ],
)
def test_bvlc_network_matches_opencv(tmp_path, name, side):
    x = noise(1, 3, side, side)
    path, _ = seeded(tmp_path, name, x)
    model = read(path, weights=tmp_path / "seeded.caffemodel", size=(side, side))
    # A softmax can hide differences, so the scores before it are compared too.
    scores = [node for node in model.graph if node.op_type == "Gemm"][-1].outputs[0]
    if not scores.is_graph_output():
        model.graph.outputs.append(scores)
    expected = opencv(path, x, tmp_path / "seeded.caffemodel", list(model.output_shapes))
    for ours, theirs in zip(run(model, x), expected, strict=True):
        assert_close(ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize("name", SEGNETS)
def test_segnet_inference_file_matches_pytorch_and_folds(tmp_path, name):
    x = noise(1, 3, *SIZE[::-1])
    path, oracle = seeded(tmp_path, f"{name}_inference", x)
    # Seeded weights do not normalize, which is how a snapshot is known.
    with pytest.warns(UserWarning, match="looks like a training snapshot"):
        model = read(path, weights=tmp_path / "seeded.caffemodel", size=SIZE)
    assert can_sample(model) == name.startswith("bayesian")
    folded, _ = caffe.write(model, tmp_path / "folded.prototxt", fold=True)
    assert '"BN"' not in folded.read_text()
    for version in (model, read(folded)):
        logits = version.graph[-1].inputs[0]
        version.graph.outputs.append(logits)
        expected = oracle(x, pooling_masks(version, x))
        for ours, blob in zip(run(version, x), ["prob", logits.name], strict=True):
            assert_close(ours, expected[blob])


@pytest.mark.slow
@pytest.mark.parametrize("name", SEGNETS)
def test_segnet_train_file_matches_pytorch(tmp_path, name):
    x = noise(1, 3, *SIZE[::-1])
    path, oracle = seeded(tmp_path, f"{name}_train", x)
    snapshot = read(path, weights=tmp_path / "seeded.caffemodel", size=SIZE)
    assert set(snapshot.missing.values()) == {"statistics"}
    model = measure_statistics(snapshot, open_samples(x, snapshot))
    statistics = {
        node.name: [value.const_value.numpy() for value in node.inputs[3:]]
        for node in model.graph
        if node.op_type == "BatchNormalization"
    }
    first = next(iter(statistics))
    assert_close(statistics[first], oracle.statistics[first])
    ((blob, _),) = model.output_shapes.items()
    assert_close(run(model, x)[0], oracle(x, pooling_masks(model, x), statistics)[blob])


@pytest.mark.parametrize("name", SEGNETS[:2] + [pytest.param(name, marks=pytest.mark.slow) for name in SEGNETS[2:]])
def test_a_solver_leads_to_its_train_file(name):
    model = read(shared("formats", "caffe", f"{name}_solver.prototxt"), size=(480, 360))
    assert model.name == f"{name}_train"
    assert list(model.output_shapes.values()) == [(1, 11, 360, 480)]
