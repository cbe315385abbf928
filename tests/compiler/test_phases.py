"""Winograd at stride 2, which only the Arm targets are offered."""

from dataclasses import replace

import pytest

from netkiln.compiler import Goal, lower_model, make_plan
from netkiln.compiler.convolution import Convolution
from netkiln.compiler.emit import emit_artifact
from netkiln.compiler.select import every_candidate
from netkiln.compiler.targets import TARGETS
from netkiln.engines.native import NativeEngine

from support import assert_close
from support.compiling import with_answers
from support.onnx_text import onnx_model, weights


@pytest.mark.slow
def test_layers_of_stride_2_by_phases_match_onnx_runtime():
    # The plan differs from an Arm target's only in its vectors, and runs anywhere.
    target = replace(TARGETS["portable"], holds_rows=True)
    cases = (
        ((7, 7), [3, 3, 3, 3], "Identity"),
        ((3, 3), [0, 1, 1, 1], "MaxPool<kernel_shape=[1,1]>"),
        ((4, 5), [2, 1, 0, 3], "Abs"),
    )
    layers = [
        onnx_model(
            (1, 3, 14, 18), f"i = {first}(x); y = Conv<strides=[2,2], pads={pads}>(i, w)", w=weights(5, 3, *kernel)
        )
        for kernel, pads, first in cases
    ]
    model, inputs, expected = with_answers(layers)
    convolutions = [work.task for work in lower_model(model).work if isinstance(work.task, Convolution)]
    choices = {
        one.signature: next(found.name for found in every_candidate(one, target, lean=False) if "phases" in found.name)
        for one in convolutions
    }
    plan = make_plan(model, target, Goal(choices=choices, weight_growth=100))
    assert sum("phases" in call.variant for step in plan.steps for call in step.call.parts()) == len(cases)
    for actual, (_, wanted) in zip(
        NativeEngine(model, artifact=emit_artifact(plan, "net"))(*inputs), expected, strict=True
    ):
        assert_close(actual, wanted, 2e-5)
