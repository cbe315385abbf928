"""The records against the engines' tables, the docs, the rest of the source, and ONNX Runtime."""

import ast
import runpy

import numpy as np
import onnx
import pytest

import netkiln
from netkiln.compiler.lower import OPERATORS as LOWERINGS
from netkiln.engines.integer import OPERATORS as INTEGER_FUNCTIONS
from netkiln.engines.torch.operators import OPERATORS as TORCH_FUNCTIONS
from netkiln.errors import UnsupportedError
from netkiln.model.graph import constant_of, dtype_of, shape_of
from netkiln.ops import OPERATORS, flops, of_kind
from netkiln.ops.evaluate import evaluate

from support import ROOT
from support.onnx_suite import node_cases
from support.onnx_text import onnx_model, weights

SOURCE = ROOT / "src" / "netkiln"
NAMES = {schema.name for schema in onnx.defs.get_all_schemas()} | OPERATORS.keys()
MAY_LIST_OPERATORS = (
    "ops/",
    # Importers and writers.
    *("formats/caffe/", "formats/darknet/", "formats/n2d2/", "formats/onnx/", "formats/tensorflow/"),
    # An engine's own functions, and what it fuses.
    *("compiler/lower", "engines/torch/activations.py", "engines/torch/layer.py", "engines/torch/operators.py"),
    *("engines/reference.py", "engines/integer.py", "passes/integer/tables.py"),
    "compress/int8/importance.py",
    # Patterns that a pass looks for.
    *("passes/constants.py", "passes/identities.py", "passes/seed.py", "passes/transposes.py"),
    *(
        "passes/integer/movers.py",
        "passes/channels.py",
        "training/labelling/logits.py",
        "training/detection/anchored/heads.py",
    ),
    *("passes/gelu.py", "passes/layer_norms.py", "passes/patterns.py", "passes/economy/rows.py"),
    *("tasks/detect/evidence.py", "tasks/embed/__init__.py", "tasks/image/levels.py"),
)


def test_every_table_is_complete():
    compiled, integer = OPERATORS.keys(), of_kind("integer")
    gaps = {
        "no record in ops/table.py": {*LOWERINGS, *TORCH_FUNCTIONS, *INTEGER_FUNCTIONS} - compiled,
        "no lowering in the compiler": compiled - LOWERINGS.keys(),
        "no function in engines/torch": compiled - integer - TORCH_FUNCTIONS.keys(),
        "no function in the integer reference": integer - INTEGER_FUNCTIONS.keys(),
    }
    assert not [f"{name} has {what}" for what, names in gaps.items() for name in sorted(names)]


def test_the_docs_follow_the_records():
    script = runpy.run_path(str(ROOT / "docs/reference/operators.py"))
    assert script["PAGE"].read_text("utf-8") == script["page"](), "Run `python docs/reference/operators.py`."


def listed_in(text):
    """The lines on which a collection, a call or a `case` names several operators."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Set | ast.List | ast.Tuple | ast.Dict | ast.Call | ast.MatchOr):
            parts = [part.value if isinstance(part, ast.MatchValue) else part for part in ast.iter_child_nodes(node)]
            if sum(isinstance(part, ast.Constant) and part.value in NAMES for part in parts) > 1:
                yield node.lineno


def test_no_other_code_lists_operators():
    assert list(listed_in('a = {"Relu", "Tanh"}\nmatch a:\n  case "Add" | "Sub": f("Relu", "x")')) == [1, 3]
    files = {path.relative_to(SOURCE).as_posix(): path for path in SOURCE.rglob("*.py")}
    others = [name for name in files if not name.startswith(MAY_LIST_OPERATORS)]
    found = [f"{name}:{line}" for name in others for line in listed_in(files[name].read_text("utf-8"))]
    assert not found, "Use a set from netkiln.ops, or give the records a trait."
    assert not [place for place in MAY_LIST_OPERATORS if not any(name.startswith(place) for name in files)]


def test_an_operator_without_a_record_is_not_free():
    model = netkiln.load(onnx_model((1, 4), "[odd] y = Hardmax(x)"))
    with pytest.raises(UnsupportedError, match="layer odd is a Hardmax"):
        flops(model.graph.node(0))
    assert netkiln.inspect(model).layers[0].flops is None


def test_the_least_costs_as_much_as_the_largest():
    model = netkiln.load(onnx_model((2, 5), "y = ReduceMax(x); z = ReduceMin(x)", outputs="y, z"))
    assert [flops(node) for node in model.graph] == [10, 10]


def test_weights_behind_any_reshaping_are_counted():
    body = "w = DequantizeLinear(q, s); u = Unsqueeze(w, a); y = Conv(x, u)"
    proto = onnx_model((1, 3, 4, 4), body, q=np.ones((2, 3, 1), np.int8), s=0.5, a=[3])
    assert netkiln.inspect(netkiln.load(proto)).parameters == 6


@pytest.mark.slow
def test_scale_and_axes_are_as_onnx_runtime_has_them():
    """On ONNX's own cases. Reversing an axis that an operator leaves alone reverses its output, if no weight varies."""
    scaled, flipped = set(), set()
    for name, proto, _, _ in node_cases():
        try:
            (node,) = netkiln.load(proto).graph
            record, x = OPERATORS[node.op_type], weights(*shape_of(node.inputs[0]), low=0.1)
            others = [constant_of(value) for value in node.inputs[1:]]
            y = evaluate(node, [x, *others])[0]
        except (netkiln.NetkilnError, ValueError, KeyError):
            continue
        if dtype_of(node.inputs[0]) != np.float32 or "extrapolation_value" in node.attributes or not y.size:
            continue
        if record.scale in ("first", "all", "ignored"):
            more = [4 * a if record.scale == "all" and a is not None and a.dtype.kind == "f" else a for a in others]
            wanted = y if record.scale == "ignored" else 4 * y
            np.testing.assert_allclose(evaluate(node, [4 * x, *more])[0], wanted, 1e-5, err_msg=name)
            scaled.add(node.op_type)
        if y.ndim == x.ndim and record.kind != "reshape" and all(a is None or a.ndim < 2 for a in others):
            is_plain = record.channels in ("kept", "moved") or not others
            for axis in set(range(x.ndim)) - set(record.axes(node)) if is_plain else ():
                if node.op_type != "Concat":
                    actual = evaluate(node, [np.flip(x, axis), *others])[0]
                    np.testing.assert_allclose(actual, np.flip(y, axis), 1e-4, 1e-6, err_msg=name)
                    flipped.add(node.op_type)
    assert len(scaled) > 30 and len(flipped) > 50
