"""How a positive scale passes through each operator."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from netkiln.compress.fp16.ranges import Range
from netkiln.model.graph import attribute, constant_of, name_of, shape_of
from netkiln.ops import OPERATORS, PRODUCTS


@dataclass(frozen=True)
class Rule:
    """Inputs by position. A float input that is in none of these must be in its true scale."""

    # These have the output's scale. If there is neither one of them nor a source, the output is in its true scale.
    shared: tuple[int, ...] = ()
    # This one may have any scale, because the constant `weights` make up the difference, or it makes none.
    source: int | None = None
    weights: int | None = None


def is_float(value: ir.Value | None) -> bool:
    return value is not None and value.dtype == ir.DataType.FLOAT


def rule_of(node: ir.Node, ranges: Mapping[str, Range]) -> Rule:
    floats = [index for index, value in enumerate(node.inputs) if is_float(value)]
    if not floats or node.op_type not in OPERATORS:
        return Rule()
    scale = OPERATORS[node.op_type].scale
    if scale == "ignored":
        return Rule(source=0)
    if scale in ("first", "all") and not attribute(node, "extrapolation_value"):
        # A constant among them, such as ReLU6's bound, is scaled too.
        return Rule(shared=tuple(floats if scale == "all" else floats[:1]))
    if scale != "product" or (node.op_type == "BatchNormalization" and not _is_scale_and_shift(node)):
        return Rule()
    bias = tuple(floats[2:3])
    for source, weights in ((0, 1), (1, 0)):
        if constant_of(node.inputs[weights]) is not None and constant_of(node.inputs[source]) is None:
            return Rule(bias, source, weights)
    # Of two computed factors the one further from 1 carries the scale. The other is a gate, as in SiLU.
    distances = [abs(math.log(ranges[name_of(value)].peak or 1)) for value in node.inputs[:2]]
    return Rule(shared=(distances.index(max(distances)), *bias))


def tied_by(node: ir.Node, rule: Rule) -> list[ir.Value]:
    """The computed tensors that the layer makes share one scale."""
    tied = [*(node.inputs[index] for index in rule.shared), *node.outputs] if rule.shared else []
    return [value for value in tied if value and is_float(value) and value.const_value is None]


def terms_of(node: ir.Node, weights: int) -> float:
    """About how many products each output value sums."""
    if node.op_type == "MatMul":
        return shape_of(node.inputs[0])[-1]
    return math.prod(shape_of(node.inputs[weights])) / shape_of(node.outputs[0])[1] if node.op_type in PRODUCTS else 1


def _is_scale_and_shift(norm: ir.Node) -> bool:
    mean = constant_of(norm.inputs[3])
    return mean is not None and not mean.any() and not attribute(norm, "training_mode")
