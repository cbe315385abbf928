"""What netkiln knows of each operator. Other code asks here, and lists no operators of its own."""

import onnx_ir as ir

from netkiln.errors import UnsupportedError
from netkiln.ops.shapes import infer_with_onnx
from netkiln.ops.table import CARRIERS, OPERATORS, Operator, of_kind, stored_form, where

__all__ = ["CARRIERS", "OPERATORS", "Operator", "of_kind", "stored_form", "where"]

PRODUCTS = of_kind("product")
CONVOLUTIONS = frozenset({"Conv", "ConvTranspose"})
NORMALISATIONS = of_kind("normalisation")
QUANTIZATION = of_kind("quantization")
INDEXING = of_kind("index")
RESHAPES = of_kind("reshape")
VIEWS = of_kind("reshape", "transpose")
ARITHMETIC = of_kind("arithmetic")
ELEMENTWISE = of_kind("function", "arithmetic", "logic")
# Sums of tensors, with no term negated or divided.
ADDITIONS = frozenset({"Add", "Sum"})
SCATTERS = frozenset({"ScatterElements", "ScatterND"})
SOFTMAXES = of_kind("softmax")
# What a network ends in to give scores from 0 to 1, or a mask by a threshold.
THRESHOLDS = frozenset({"Greater", "GreaterOrEqual"})
PROBABILITIES = THRESHOLDS | {"Softmax", "Sigmoid", "HardSigmoid"}
TABULATED = where(lambda record: "table" in record.int8)
SELECTING = where(lambda record: record.values == "selected")
STEP_FUNCTIONS = where(lambda record: record.values == "stepped")
# A product can take these into its own loop: scales and shifts, and the kinds of ReLU.
EPILOGUES = where(lambda record: "epilogue" in record.int8)
RECTIFIERS = EPILOGUES & of_kind("function")
# What comes out of these means what went into their first input, be it pixels or probabilities.
KEEP_MEANING = where(lambda record: record.values not in ("computed", "stepped")) - ELEMENTWISE - INDEXING


def operator_of(node: ir.Node) -> Operator:
    if node.op_type not in OPERATORS:
        raise UnsupportedError(f"layer {node.name} is a {node.op_type}, an operator that netkiln does not take")
    return OPERATORS[node.op_type]


def flops(node: ir.Node) -> int:
    return operator_of(node).flops(node)


def infer_shapes(node: ir.Node) -> None:
    """Sets the type and shape of a node's outputs from its inputs. Raises ShapeError unless they are static."""
    infer_with_onnx(node)
    # Any ONNX operator loads, so that it can be folded, cut off or run by the reference.
    if node.op_type in OPERATORS and node.outputs[0].name:
        operator_of(node).shape(node)
