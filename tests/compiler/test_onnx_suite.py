"""The cases that the onnx package ships: each gives the package's own answer, or is refused and listed in the docs."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import netkiln
from netkiln.compiler import make_plan
from netkiln.compiler.targets import find_target

from support import ROOT, assert_close
from support.compiling import side_by_side
from support.onnx_suite import node_cases
from support.onnx_text import run_onnx, weights

DOCS = (ROOT / "docs/reference/operators.md").read_text(encoding="utf-8")
# The package's other networks are made of the same operators, and hold far more weights.
LIGHT = [
    Path(onnx.__file__).parent / "backend" / "test" / "data" / "light" / f"light_{name}.onnx"
    for name in ("bvlc_alexnet", "inception_v2", "shufflenet", "squeezenet")
]
BATCH = 150


@pytest.mark.slow
def test_each_node_case_passes_or_is_a_listed_refusal():
    accepted, faults = [], []
    for name, proto, first, outputs in node_cases():
        try:
            model = netkiln.load(proto)
            make_plan(model, find_target("host"))
        except netkiln.NetkilnError as error:
            if (
                not any(name.startswith(listed[:-1]) for listed in DOCS.split("`") if listed.endswith("*"))
                and f"`{name}`" not in DOCS
            ):
                faults.append(f"{name} is refused, and not listed: {error}")
        else:
            if list(model.input_shapes.values()) not in ([], [first.shape]):  # `load` made the batch one.
                first, outputs = first[:1], [output[:1] for output in outputs]
            accepted.append((name, model, first, outputs))
    assert len(accepted) > 400

    for start in range(0, len(accepted), BATCH):
        batch = accepted[start : start + BATCH]
        engine = netkiln.compile(side_by_side([model for _, model, _, _ in batch]))
        results = iter(engine(*(first for _, model, first, _ in batch if model.input_shapes)))
        for name, _, _, outputs in batch:
            for expected, actual in [(output, next(results)) for output in outputs]:
                same_form = (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
                # The package's own tolerances are 1e-3 and 1e-7.
                if not (same_form and np.allclose(actual, expected, rtol=1e-3, atol=1e-6, equal_nan=True)):
                    faults.append(f"{name} is wrong: {actual.ravel()[:6]} for {expected.ravel()[:6]}")
    assert not faults, "\n".join(faults)


@pytest.mark.slow
@pytest.mark.parametrize("path", LIGHT, ids=lambda path: path.stem)
def test_light_networks_match(path):
    """Their weights are all alike, so the last softmax is flat; the tensor before it is compared too."""
    proto = onnx.load(path)
    softmaxes = [node.input[0] for node in proto.graph.node if node.op_type == "Softmax"]
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in softmaxes)
    model = netkiln.load(path, outputs=[output.name for output in proto.graph.output])
    inputs = [weights(*shape, low=0) for shape in model.input_shapes.values()]
    for actual, expected in zip(netkiln.compile(model)(*inputs), run_onnx(proto, *inputs), strict=True):
        assert_close(actual, expected, 1e-3)
