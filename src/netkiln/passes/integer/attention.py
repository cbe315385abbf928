"""Two products around a Softmax, on quantized queries, keys and values, as one integer operator.

Constant factors may stand on the scores, and on the columns of each operand. Never with a bias or a mask. A file asks
for this by storing the probabilities in 16 bits, over their whole range; without that, attention stays in float.
"""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from netkiln.model.graph import Array, attribute, constant_of, dtype_of, shape_of, sole_consumer
from netkiln.ops import ARITHMETIC, where
from netkiln.passes.integer.epilogues import linear_step
from netkiln.passes.integer.grids import Grid, activation, along, stored
from netkiln.passes.integer.rewriter import Rewriter

PROBABILITIES = Grid(np.array(np.float32(1 / 65535), np.float64), np.array(0), np.dtype(np.uint16))
# Along which the queries, the transposed keys and the values have their columns.
COLUMN_AXES = -1, -2, -1
# The difference of two scores fits 31 bits, and so does the sum of a row's weights.
_MOST_COLUMNS, _MOST_KEYS = 128, 2**16
_LONGEST_SHIFT = 26
_FACTORS = ARITHMETIC & where(lambda record: record.scale in ("product", "first"))


@dataclass(frozen=True)
class AttentionLayers:
    # In an order in which they can run. The last is the second product.
    nodes: list[ir.Node]
    operands: list[ir.Value]
    # For each column: the factor of its part of the scores, and that of the values.
    factors: Array
    scales: Array


def find_attention(product: ir.Node, probabilities: ir.Value | None) -> AttentionLayers | None:
    """The layers of the attention that ends in this product, whose first operand stands for these probabilities."""
    softmax = probabilities.producer() if probabilities else None
    if product.op_type != "MatMul" or softmax is None or softmax.op_type != "Softmax":
        return None
    shape = shape_of(probabilities)
    scores, on_scores, scaling = _unscaled(softmax.inputs[0], None)
    first = scores.producer()
    if first is None or first.op_type != "MatMul" or len(shape) < 2 or dtype_of(scores) != np.float32:
        return None
    given = *first.inputs, product.inputs[1]
    if any(len(shape_of(value)) != len(shape) or shape_of(value)[:-2] != shape[:-2] for value in given):
        return None
    if attribute(softmax, "axis", -1) % len(shape) != len(shape) - 1 or shape[-1] > _MOST_KEYS:
        return None
    operands, factors, layers = zip(*map(_unscaled, given, COLUMN_AXES), strict=True)
    if len(factors[0]) > _MOST_COLUMNS or any(constant_of(v) is not None or 0 in shape_of(v) for v in operands):
        return None
    nodes = [*dict.fromkeys(node for part in layers for node in part), first, *scaling, softmax, product]
    return AttentionLayers(nodes, list(operands), on_scores * factors[0] * factors[1], factors[2])


def is_private(layers: AttentionLayers) -> bool:
    """Whether nothing else reads what is computed on the way."""
    return all(sole_consumer(node.outputs[0]) in layers.nodes for node in layers.nodes[:-1])


def _unscaled(value: ir.Value | None, axis: int | None) -> tuple[ir.Value, Array, list[ir.Node]]:
    """What a value is a multiple of, the factor along an axis or else overall, and the layers that apply it."""
    assert value is not None
    factors, layers = np.ones(1 if axis is None else shape_of(value)[axis]), list[ir.Node]()
    while (node := value.producer()) and node.op_type in _FACTORS and (step := linear_step(node)):
        found = (
            step[1].ravel() if step[1].size == 1 else None if axis is None else along(step[1], shape_of(value), axis)
        )
        if found is None:
            break
        value, factors, layers = step[0], factors * found, [node, *layers]
    return value, factors, layers


def match_attention(rewriter: Rewriter, product: ir.Node) -> None:
    weights = stored(product.inputs[0]) if product.op_type == "MatMul" else None
    quantize = weights.value.producer() if weights and weights.grid.same_as(PROBABILITIES) else None
    if quantize is None or quantize.op_type != "QuantizeLinear":
        return
    layers = find_attention(product, quantize.inputs[0])
    operands = [found for found in map(activation, layers.operands) if found] if layers else []
    if layers is None or len(operands) < 3:
        return
    # Scores count in powers of two, with as many bits of fraction as the queries' 16 allow.
    factors = layers.factors * operands[0].grid.scale * operands[1].grid.scale * math.log2(math.e)
    shift = min(7 - math.frexp(np.abs(factors).max())[1], _LONGEST_SHIFT)
    if shift >= 0:
        rewriter.replace(
            product,
            layers.nodes,
            "IntegerAttention",
            [operand.value for operand in operands],
            zeros=[int(operand.grid.zero) for operand in operands],
            factors=np.ldexp(factors, shift).astype(np.float32),
            scales=(layers.scales * operands[2].grid.scale).astype(np.float32),
            shift=shift,
        )
