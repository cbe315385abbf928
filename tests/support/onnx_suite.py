"""The cases of single operators that the onnx package ships."""

import warnings
from functools import cache

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from netkiln.compiler.lower import OPERATORS

SUPPORTED = {*OPERATORS, "Attention", "Einsum", "GlobalLpPool", "RMSNormalization", "Upsample"}
TYPES = onnx.TensorProto.FLOAT, onnx.TensorProto.INT32, onnx.TensorProto.INT64


def as_array(item):
    return onnx.numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else np.asarray(item)


def _in_single_precision(case):
    for declared in (*case.model.graph.input, *case.model.graph.output):
        if declared.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE:
            declared.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    case.data_sets[0] = [
        [x.astype("f4") if x.dtype == "f8" else x for x in map(as_array, side)] for side in case.data_sets[0]
    ]


@cache
def node_cases():
    """(name, model, first input, outputs) for each case of one supported operator; the other inputs are constant."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    found = []
    for case in cases:
        graph = case.model.graph
        if len(graph.node) != 1 or graph.node[0].op_type not in SUPPORTED or "expanded" in case.name:
            continue
        if graph.node[0].op_type in ("CumSum", "Einsum"):
            _in_single_precision(case)
        if graph.input[0].type.tensor_type.elem_type not in TYPES:
            continue
        inputs, outputs = ([as_array(item) for item in side] for side in case.data_sets[0])
        for declared, array in zip(graph.input[1:], inputs[1:], strict=True):
            graph.initializer.append(onnx.numpy_helper.from_array(array, declared.name))
        del graph.input[1:]
        found.append((case.name.removeprefix("test_"), case.model, inputs[0], outputs))
    return found
