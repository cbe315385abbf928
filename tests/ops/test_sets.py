"""Operators that one list of names had, and another with the same meaning lacked."""

import numpy as np
import pytest

import netkiln
from netkiln.compress.fp16 import plain_fp16
from netkiln.tasks.origins import holds_probabilities

from support.onnx_text import onnx_model, operators, simplified


@pytest.mark.parametrize("mover", ["DepthToSpace<blocksize = 2>(p)", "Tile(p, twice)", "ReduceMin(p, axes)"])
def test_probabilities_stay_so_through_any_mover(mover):
    model = netkiln.load(onnx_model((1, 4, 2, 2), f"p = Sigmoid(x); y = {mover}", twice=[1, 1, 2, 2], axes=[2]))
    assert holds_probabilities(model.graph.outputs[0])


def test_transposes_cancel_across_any_function():
    body = "t = Transpose<perm = [0, 2, 3, 1]>(x); s = Softsign(t); y = Transpose<perm = [0, 3, 1, 2]>(s)"
    assert operators(simplified(onnx_model((1, 4, 2, 3), body))) == ["Softsign"]


@pytest.mark.parametrize("addition", ["Add", "Sum"])
def test_a_tiny_term_still_guards_a_division_in_fp16(addition):
    model = plain_fp16(netkiln.load(onnx_model((1, 4), f"s = {addition}(x, tiny); y = Div(x, s)", tiny=1e-12)))
    assert (netkiln.compile(model, "reference")(np.zeros((1, 4), np.float32))[0] == 0).all()
