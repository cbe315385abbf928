import numpy as np
import pytest

from netkiln.checking.ties import choosers_of, near_ties, outputs_on_same_indices
from netkiln.engines.reference import ReferenceEngine

from support.checking import Faulty, arrays, first_index_set_to, network, unpooling, with_a_near_tie


@pytest.mark.parametrize(("index", "is_tie"), [(1, True), (10, False)])
def test_only_a_near_tie_is_taken_over(index, is_tie):
    model, x = unpooling(), with_a_near_tie(arrays(1)[0])
    engine, reference = Faulty(model, "i", first_index_set_to(index)), ReferenceEngine(model)
    assert not np.array_equal(engine(x)[0], reference(x)[0])
    (settled,) = outputs_on_same_indices(engine, reference, [x], 1e-4)
    assert np.array_equal(settled, (engine if is_tie else reference)(x)[0])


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
