import subprocess

import numpy as np
import pytest

import netkiln
from netkiln.checking.agreement import measure_agreement
from netkiln.checking.ties import choosers_of, near_ties, outputs_on_same_indices
from netkiln.checking.verify import verify
from netkiln.compiler import make_plan
from netkiln.compiler.emit import emit_artifact
from netkiln.compiler.targets import find_target
from netkiln.engines.reference import ReferenceEngine
from netkiln.files import write_files
from netkiln.formats.onnx.original import run_original
from netkiln.packaging.folder import emit_folder
from netkiln.tasks.samples import Sample

from support.checking import Faulty, arrays, first_index_set_to, network, unpooling, with_a_near_tie
from support.onnx_text import onnx_model, saved, weights


@pytest.mark.parametrize(("index", "is_tie"), [(1, True), (10, False)])
def test_only_a_near_tie_is_taken_over(index, is_tie):
    model, x = unpooling(), with_a_near_tie(arrays(1)[0])
    engine, reference = Faulty(model, "i", first_index_set_to(index)), ReferenceEngine(model)
    assert not np.array_equal(engine(x)[0], reference(x)[0])
    (settled,) = outputs_on_same_indices(engine, reference, [x], 1e-4)
    assert np.array_equal(settled, (engine if is_tie else reference)(x)[0])


@pytest.mark.parametrize(("index", "is_tie"), [(1, True), (10, False)])
def test_step_by_step_a_wrong_index_fails_though_the_next_step_never_sees_it(index, is_tie):
    model, x = unpooling(), with_a_near_tie(arrays(1)[0])
    engine = Faulty(model, "i", first_index_set_to(index))
    assert verify(engine, ReferenceEngine(model), [Sample("x", [x])], "fp16").passed == is_tie


def test_an_equal_value_outside_the_window_or_the_tensor_is_no_tie():
    node, flat = choosers_of(unpooling())["i"], np.ones((1, 3, 12, 10), np.float32)
    picked = np.array([1, 11, 2, 20, 120, -1, 10_000])
    assert near_ties(node, flat, picked, np.zeros_like(picked), 1e-4).tolist() == [True, True] + [False] * 5


@pytest.mark.parametrize("keepdims", [0, 1])
def test_classes_tie_along_the_axis(keepdims):
    model = network(f"y = ArgMax<axis=1, keepdims={keepdims}>(x)", (2, 3))
    scores = np.array([[1, 0.99999, 0], [0, 0.9, 1]], np.float32)
    ours, theirs = (np.reshape(indices, model.output_shapes["y"]) for indices in ([1, 1], [0, 2]))
    assert near_ties(choosers_of(model)["y"], scores, ours, theirs, 1e-4).ravel().tolist() == [True, False]


def best_rows(**attributes):
    """The 3 best of 8 rows, by their first value."""
    options = "".join(f", {name}={value}" for name, value in attributes.items())
    body = f"""t = Tanh(x); s = Gather<axis=2>(t, zero); [rank] v, i = TopK<axis=1{options}>(s, three);
        g = Gather<axis=1>(t, i); y = Identity(g)"""
    return onnx_model((1, 8, 4), body, zero=0, three=[3])


def rows_with_scores(*scores):
    x = weights(1, 8, 4)
    x[0, :, 0] = scores
    return x


def picking(*indices):
    return lambda _: np.array([indices])


@pytest.mark.parametrize(
    ("indices", "passes"), [((1, 0, 2), True), ((0, 1, 3), True), ((0, 2, 1), False), ((0, 0, 2), False)]
)
def test_rows_may_change_places_only_through_a_near_tie(indices, passes):
    model, x = netkiln.load(best_rows()), rows_with_scores(0.9, 0.9 - 1e-6, 0.5, 0.5 - 1e-6, 0, 0, 0, 0)
    engine = Faulty(model, "i", picking(*indices))
    assert verify(engine, ReferenceEngine(model), [Sample("x", [x])], "fp32").passed == passes


def test_a_file_that_leaves_the_order_open_is_its_own_reference(tmp_path):
    path = saved(best_rows(sorted=0), tmp_path / "net.onnx")
    model, x = netkiln.load(path), rows_with_scores(0.7, 0.9, 0.1, 0.8, 0, 0, 0, 0)
    assert run_original(path, model)([x])["i"].tolist() == [[1, 3, 0]]
    np.testing.assert_allclose(ReferenceEngine(model)(x)[0][0, 0], np.tanh(x[0, [1, 3, 0]]), atol=1e-6)


def test_the_file_and_the_loaded_graph_may_settle_a_near_tie_differently():
    model, x = netkiln.load(best_rows()), rows_with_scores(0.9, 0.9 - 1e-6, 0.5, 0, 0, 0, 0, 0)
    reference, file = ReferenceEngine(model), Faulty(model, "i", picking(1, 0, 2))
    assert verify(reference, reference, [Sample("x", [x])], "fp32", lambda inputs: dict(file.trace(*inputs))).passed


@pytest.mark.parametrize(("indices", "passes"), [((2, 0, 1), True), ((5, 6, 7), False)])
def test_reduced_precision_is_judged_on_the_same_rows_and_by_its_ranking(indices, passes):
    model = netkiln.load(best_rows())
    samples = [Sample(f"{n}", [weights(1, 8, 4, seed=n)]) for n in range(16)]
    for sample, best in zip(samples, np.linspace(0.2, 0.9, 16), strict=True):
        sample.inputs[0][0, :, 0] = [best, best - 0.01, best - 0.02, 0, 0, 0, 0, 0]
    agreement = measure_agreement(Faulty(model, "i", picking(*indices)), ReferenceEngine(model), samples, "int8")
    assert agreement.passed is passes and agreement.part.startswith("s")


@pytest.mark.slow
def test_make_test_settles_a_near_tie_as_the_stored_outputs_do(tmp_path):
    """The stored scores are those of another build, in which the second row wins by a millionth."""
    model, x = netkiln.load(best_rows()), rows_with_scores(0.9, 0.9 - 1e-6, 0.5, 0, 0, 0, 0, 0)
    scores, library = np.tanh(x[..., 0]), emit_artifact(make_plan(model, find_target("portable")), "net")
    vector = [x, np.tanh(x[:, None, [1, 0, 2]])]
    for change, verdict in ((2e-6, "PASSED"), (0, "FAILED"), (0.01, "FAILED")):
        stored = {"s": scores + np.eye(8)[1] * change}
        files = emit_folder(library, [vector], 1e-4, ranked=[stored])
        write_files(tmp_path, files if verdict == "PASSED" else {"test_vectors.bin": files["test_vectors.bin"]})
        assert (
            verdict
            in subprocess.run(["make", "-s", "test", "CFLAGS=-O0"], cwd=tmp_path, capture_output=True, text=True).stdout
        )
