"""Rewrites a node of any opset as nodes of ours that compute the same.

onnx's own converter works on whole models, stops at the first custom operator, and changes what Upsample and
Resize-10 compute. This one works node by node, once the shapes and constants that a node reads are known.
"""

from typing import Any, cast

import numpy as np
import onnx
import onnx_ir as ir

from netkiln.formats.onnx.opset_rules import RULES, NotConvertible
from netkiln.formats.onnx.parse import FILE_OPSET
from netkiln.model.graph import OPSET, Array, attribute, dtype_of, set_attributes
from netkiln.passes.editor import Editor

_OLDEST_OPSET = 7

_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")

# The opset at which attributes became inputs, and those attributes in the order of the inputs after the first.
_BECAME_INPUTS: dict[str, tuple[int, tuple[str, ...]]] = {
    "Clip": (11, ("min", "max")),
    "Dropout": (12, ("ratio",)),
    "Pad": (11, ("pads", "value")),
    "ReduceSum": (13, ("axes",)),
    "Slice": (10, ("starts", "ends", "axes")),
    "Split": (13, ("split",)),
    "Squeeze": (13, ("axes",)),
    "TopK": (10, ("k",)),
    "Unsqueeze": (13, ("axes",)),
    "Upsample": (9, ("scales",)),
    **{f"Reduce{kind}": (18, ("axes",)) for kind in _REDUCTIONS},
}


def schema_of(node: ir.Node) -> onnx.defs.OpSchema:
    """The operator's definition in the node's own opset. Raises NotConvertible if netkiln can have no use for it."""
    opset = node.meta.get(FILE_OPSET, OPSET)
    if node.domain:
        raise NotConvertible("a custom operator, outside standard ONNX")
    if not isinstance(node.op_type, str) or not onnx.defs.has(node.op_type, opset):
        raise NotConvertible(f"not an operator of ONNX opset {opset}")
    schema: Any = onnx.defs.get_schema(node.op_type, opset)  # onnx's type stubs lack its members for functions.
    if (
        opset < _OLDEST_OPSET
        and schema.since_version != onnx.defs.get_schema(node.op_type, _OLDEST_OPSET).since_version
    ):
        raise NotConvertible(f"opset {opset} is too old; export the model with opset {_OLDEST_OPSET} or later")
    if not onnx.defs.has(node.op_type, OPSET) and not (schema.has_function or schema.has_context_dependent_function):
        raise NotConvertible(f"it has no counterpart in opset {OPSET}")
    if node.op_type in ("Loop", "Scan", "SequenceMap"):
        raise NotConvertible("loops cannot be compiled")
    if "Optional" in node.op_type or ("Sequence" in node.op_type and node.op_type != "ReverseSequence"):
        raise NotConvertible("only plain tensors can be compiled")
    if node.op_type in ("NonMaxSuppression", "NonZero", "Unique", "Compress") and not _reads_constants(node):
        raise NotConvertible("the shape of its output depends on the data")
    return cast(onnx.defs.OpSchema, schema)


def _reads_constants(node: ir.Node) -> bool:
    return all(value is None or value.const_value is not None for value in node.inputs)


def convert(editor: Editor, node: ir.Node, schema: onnx.defs.OpSchema) -> None:
    """Edits the node in place. Nodes that it needs besides are put before or after it."""
    opset = node.meta.pop(FILE_OPSET, OPSET)
    since, moved = _BECAME_INPUTS.get(node.op_type, (0, ()))
    if opset < since:
        for index, name in enumerate(moved, start=1):
            if (value := attribute(node, name)) is not None:
                editor.set_input(node, index, name, _as_input(node, name, value))
                set_attributes(node, **{name: None})
    if rule := RULES.get(node.op_type):
        rule(editor, node, opset)
    if opset > OPSET:
        for name in set(node.attributes) - set(onnx.defs.get_schema(node.op_type, OPSET).attributes):
            if name in schema.attributes and not _is_default(node, schema, name):
                raise NotConvertible(f"its attribute {name} has no counterpart in opset {OPSET}")
            del node.attributes[name]


def _is_default(node: ir.Node, schema: onnx.defs.OpSchema, name: str) -> bool:
    default = schema.attributes[name].default_value
    return bool(default.type) and attribute(node, name) == ir.serde.deserialize_attribute(default).value


def _as_input(node: ir.Node, name: str, value: Any) -> Array:
    if name in ("min", "max", "value"):
        with np.errstate(over="ignore"):  # Clip's "no limit" is the largest float32, which is infinity in FP16.
            return np.array(value, dtype_of(node.inputs[0]))
    return np.array([value] if name == "k" else value, np.float32 if name in ("ratio", "scales") else np.int64)
